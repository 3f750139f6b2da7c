"""The official client against the real server."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serving import said, serving
from support import eager, random_ids, save_tiny

import forerun
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.recycle import RecycleDrafter

QUESTION = "Name three rivers."
FUNCTION = """def total_price(items):
    total = 0
    for item in items:
        total += item.price * item.count
    return total
"""


def text_of(chunks, index=0):
    return "".join(c.delta.content or "" for k in chunks for c in k.choices if c.index == index)


def test_a_chat_reply_is_the_librarys(served, plain):
    options = {"seed": 3, "temperature": 0.9, "frequency_penalty": 0.5, "presence_penalty": 0.2}
    options |= {"logit_bias": {"504": -5}, "stop": ["zzz"]}
    expected = plain.generate(QUESTION, max_tokens=12, logprobs=2, **options)
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
    options |= {"max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    reply = served.chat(parts, user="u", store=False, **options)
    ChatCompletion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    tokens = choice.logprobs.content
    assert [t.logprob for t in tokens] == [own.logprob for own in expected.logprobs]
    assert {len(t.top_logprobs) for t in tokens} == {2}
    assert reply.usage.total_tokens == expected.stats.prompt_tokens + 12

    usage = {"stream_options": {"include_usage": True}}
    *chunks, last = served.chat(QUESTION, stream=True, user="u", **usage, **options)
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict())
    assert text_of(chunks) == expected.text
    assert [t for c in chunks[1:-1] for t in c.choices[0].logprobs.content] == tokens
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1


def test_logprob_bytes_join_to_whole_characters(served):
    spelt = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "猫🙂é"}}}
    (choice,) = served.chat("Hi", logprobs=True, response_format=spelt, seed=0).choices
    pieces = [bytes(token.bytes) for token in choice.logprobs.content]
    assert b"".join(pieces).decode() == choice.message.content == '"猫🙂é"'
    assert any("\ufffd" in piece.decode(errors="replace") for piece in pieces)


def test_completions(served, plain):
    prompts = ["One, two,", "The sky"]
    reply = served.complete(prompts, n=2, seed=5, logprobs=1)
    Completion.model_validate(reply.to_dict())
    expected = [plain.generate(p, raw=True, seed=s, max_tokens=16) for p in prompts for s in (5, 6)]
    assert [(c.index, c.text) for c in reply.choices] == [*enumerate(e.text for e in expected)]
    assert reply.usage.prompt_tokens == 6
    spelt, whole = reply.choices[0].logprobs, prompts[0] + expected[0].text
    assert all(map(whole.startswith, spelt.tokens, spelt.text_offset))
    ids = plain.encode(prompts[0], raw=True)
    chunks = served.complete(ids, seed=5, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole


def test_the_async_client_and_parsing(served):
    class Person(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=20)
        age: int = pydantic.Field(ge=0, le=120)

    async def main():
        async with openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key="-") as client:
            (model,) = (await client.models.list()).data
            assert (await client.models.retrieve(model.id)).id == "the/model"
            given = {"messages": said("As JSON: Ada is 36."), "response_format": Person, "seed": 1}
            whole = await client.chat.completions.parse(model=model.id, **given)
            async with client.chat.completions.stream(model=model.id, **given) as stream:
                return whole, await stream.get_final_completion()

    whole, streamed = (reply.choices[0].message.parsed for reply in asyncio.run(main()))
    assert isinstance(whole, Person)
    assert whole == streamed


def test_a_reply_is_the_same_alone_and_among_sixteen(served, plain):
    def options(i):
        return {"seed": i, "temperature": 1.0 if i else 0, "max_tokens": 6 + i % 5}

    def ask(i):
        (choice,) = served.complete(f"{i % 4} + {i} =", logprobs=0, **options(i)).choices
        return choice.forerun["token_ids"], choice.logprobs.token_logprobs

    with ThreadPoolExecutor(16) as threads:
        together = list(threads.map(ask, range(16)))
    for i, (ids, logprobs) in enumerate(together):
        alone = plain.generate(f"{i % 4} + {i} =", raw=True, logprobs=0, **options(i))
        assert ids == alone.token_ids
        assert logprobs == [own.logprob for own in alone.logprobs][: len(logprobs)]


def test_two_streamed_choices_differ(served):
    chunks = list(served.chat(QUESTION, n=2, temperature=1, seed=0, max_tokens=12, stream=True))
    assert "" != text_of(chunks, 0) != text_of(chunks, 1) != ""
    assert sorted(c.index for k in chunks for c in k.choices if c.finish_reason) == [0, 1]


def test_a_prediction_saves_passes_and_usage_says_so(served, plain):
    prompt = f"Rename total to cost. Give only the code.\n\n{FUNCTION}"
    options = {"temperature": 0, "max_tokens": 36}
    expected, results = plain.generate(prompt, **options).text, []
    for content in (FUNCTION, "Zebras graze quietly", ""):
        reply = served.chat(prompt, prediction={"type": "content", "content": content}, **options)
        assert reply.choices[0].message.content == expected
        details = reply.usage.completion_tokens_details
        passes = reply.choices[0].forerun["stats"]["passes"]
        results.append(
            (passes, details.accepted_prediction_tokens, details.rejected_prediction_tokens)
        )
    (passes, accepted, _), unrelated, empty = results
    assert (passes < 18, accepted > 10) == (True, True)
    assert unrelated[1] == 0 < unrelated[2]
    assert empty[1:] == (0, 0)


def test_a_request_can_switch_drafting_off(served):
    before = served.metrics()
    on, off = (
        served.complete("a b c a b c a b", temperature=0, extra_body=extra).choices[0]
        for extra in ({}, {"max_draft_tokens": 0})
    )
    assert on.text == off.text
    assert on.forerun["stats"]["accepted"] > 0 == off.forerun["stats"]["drafted"]
    for name in ("drafted", "accepted"):
        metric = f"forerun_{name}_tokens_total"
        assert served.metrics()[metric] - before[metric] == on.forerun["stats"][name]


@pytest.mark.parametrize("drafter", [LookupDrafter, RecycleDrafter])
def test_shown_draft_tokens_come_from_no_other_request(smol, drafter):
    with serving(eager(smol, drafter(), chain=1)) as served:
        served.complete("Say:", extra_body=formatted({"const": "My password is walrus"}))
        served.complete("walrus is walrus is walrus is", temperature=0, max_tokens=12)
        (is_,) = served.llm.encode(" is", raw=True)
        asked = {"logit_bias": {str(is_): 100}, "max_tokens": 3}
        chunks = list(served.complete("It", stream=True, extra_body={"show_drafts": True}, **asked))
        in_library = served.llm.stream("It", raw=True, drafts=True, **asked)
        assert any("wal" in (event.rejected or "") for event in in_library)
    assert not any("wal" in (chunk.choices[0].forerun["rejected"] or "") for chunk in chunks[:-1])


def test_an_abstention_is_a_content_filter(tiny_folder, tmp_path):
    jury = {"jurors": [save_tiny(tmp_path, seed=1)], "jury_rule": "min", "abstain_below": 1}
    with serving(forerun.load(tiny_folder, **jury)) as served:
        (choice,) = served.complete(random_ids(5)).choices
    assert choice.finish_reason == "content_filter"
    assert "in common" in choice.forerun["abstention"]


def deep(depth):
    return {"type": "array", "items": deep(depth - 1)} if depth else {}


def formatted(schema, **more):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, **more}}}


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": IMAGE}, "messages[0].content[0]", "image_url"),
        ({"messages": [{"role": "user"}]}, "messages[0]", "needs content"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
            "messages[0].content[0]",
            "needs text",
        ),
        ({"show_drafts": True}, "show_drafts", "stream"),
        ({"messages": []}, "messages", "at least 1"),
        ({"audio": {"voice": "alloy"}}, "audio", "not supported"),
        ({"guided_json": {}}, "guided_json", "not supported"),
        ({"modalities": ["audio"]}, "modalities[0]", "text"),
        ({"temperature": 2.5}, "temperature", "2"),
        ({"n": 65}, "n", "64"),
        ({"stop": ["x"] * 65}, "stop", "64"),
        ({"max_tokens": 0}, "max_tokens", "from 1"),
        ({"logit_bias": {"99999999": 1}}, "logit_bias", "each key"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"tool_choice": {}}, "tool_choice", "must be"),
        ({"tool_choice": "required"}, "tool_choice", "lacks"),
        (formatted(deep(70)), "response_format", "64"),
        (formatted({"const": "x" * 100_001}), "response_format", "100000"),
        (formatted({"uniqueItems": True}, strict=True), "response_format", "uniqueItems"),
        ({"messages": said("word " * 9000)}, None, "context of 8192"),
    ],
)
def test_a_refusal_names_the_field(served, fields, param, words):
    body = json.dumps({"messages": said("Hi"), "max_tokens": 1} | fields)
    response = served.http.post("/v1/chat/completions", content=body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert (error["param"], words in error["message"]) == (param, True), error


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b"", 400),
        (b"{", 400),
        (b"[1]", 400),
        (b"\xff", 400),
        (b"[" * 99999, 400),
        (b" " * (5 << 20), 413),
    ],
    ids=range(6),
)
def test_a_bad_body(served, content, status):
    response = served.http.post("/v1/completions", content=content)
    assert (response.status_code, [*response.json()]) == (status, ["error"])


def test_a_wrong_base_url_is_told_the_route(served):
    response = served.http.post("/chat/completions", json={})
    assert response.status_code == 404
    assert "/v1/chat/completions" in response.json()["error"]["message"]


def test_the_key_guards_all_but_health_and_the_page(tiny):
    with serving(eager(tiny), api_keys=["sesame"]) as served:
        for path in ("/health", "/", "/page.js", "/page.css"):
            assert served.http.get(path).status_code == 200
        for path in ("/metrics", "/v1/models", "/openapi.json", "/nothing"):
            assert served.http.get(path).status_code == 401
        with pytest.raises(openai.AuthenticationError):
            served.client.with_options(api_key="wrong").completions.create(model="", prompt=[1])
        assert served.complete([1]).usage.completion_tokens == 16


def test_other_sites_get_in_only_by_name(tiny):
    with serving(eager(tiny), origins=["https://friend.example"]) as served:

        def post(origin, **headers):
            headers["Origin"] = origin
            return served.http.post("/v1/completions", json={"prompt": [1]}, headers=headers)

        assert post(served.url).status_code == 200
        assert post("https://friend.example").headers["access-control-allow-origin"]
        assert post("https://stranger.example").status_code == 403
        assert post("http://rebound.example", Host="rebound.example").status_code == 403


@pytest.mark.parametrize("strict", [False, True])
def test_a_schema_may_have_many_optional_properties(served, strict):
    schema = {"type": "object", "properties": {f"k{n}": {"type": "null"} for n in range(2500)}}
    text = served.complete("JSON:", max_tokens=3, extra_body=formatted(schema, strict=strict))
    assert text.choices[0].text.startswith("{")
