"""The Responses and Messages APIs, through their own SDKs, against scripted models."""

import json
import logging

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from scripted_chats import scripted_model
from serving import said, serving

from forerun.protocols import bodies, responses_store
from forerun.protocols.errors import ApiError
from forerun.protocols.openai_bodies import Tool, chat_toolbox
from forerun.protocols.responses_bodies import ResponsesBody

TEMPLATE = (
    "{{ reasoning_effort }}{{ 'off' if enable_thinking is false }}{{ tools | tojson if tools }}"
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}|{{ m.content }}{{ m.name }}"
    '{% for c in m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}</tool_call>{% endfor %}{% endfor %}<|im_start|>"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Of a city"}
FUNCTION = {"type": "function", **WEATHER, "parameters": CITY}
TOOL = {**WEATHER, "input_schema": CITY}


def call_of(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


FULL = f"<think>Hm.</think>Let me see.{call_of('weather', city='Rome')}\n{call_of('weather')}"


def scripted(script, source=TEMPLATE, **settings):
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    return serving(scripted_model(script, markers, source=source), record=True, **settings)


def prompts(served):
    return list(map(served.llm.decode, served.prompts))


def events_of(served, path, body):
    lines = served.http.post(path, json=body | {"stream": True}).text.split("\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [line[7:] for line in lines if line.startswith("event: ")] == [e["type"] for e in events]
    return events


def without_ids(value):
    if isinstance(value, dict):
        dropped = ("id", "call_id", "parsed", "parsed_arguments", "parsed_output")
        return {k: without_ids(v) for k, v in value.items() if k not in dropped and v is not None}
    return [without_ids(item) for item in value] if isinstance(value, list) else value


def test_a_response_is_the_same_whole_and_streamed():
    fields = {"model": "", "input": "Hi", "tools": [FUNCTION]}
    with scripted(FULL) as served:
        whole = Response.model_validate(served.http.post("/v1/responses", json=fields).json())
        with served.client.responses.stream(**fields) as stream:
            streamed = stream.get_final_response()
        events = events_of(served, "/v1/responses", fields)
    thought, message, first, second = whole.output
    assert (thought.content[0].text, whole.output_text) == ("Hm.", "Let me see.")
    assert (first.name, first.arguments, second.arguments) == ("weather", '{"city": "Rome"}', "{}")
    assert (whole.status, message.status, first.call_id != second.call_id) == ("completed",) * 2 + (
        True,
    )
    assert whole.usage.output_tokens > whole.usage.output_tokens_details.reasoning_tokens >= 3
    assert without_ids(streamed.to_dict()["output"]) == without_ids(whole.to_dict()["output"])
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    deltas = [e["delta"] for e in events if e["type"] == "response.function_call_arguments.delta"]
    assert ("".join(deltas), len(deltas) > 8) == ('{"city": "Rome"}{}', True)


def test_a_message_is_the_same_whole_and_streamed():
    fields = {"model": "", "messages": said("Hi"), "tools": [TOOL], "max_tokens": 500}
    with scripted(FULL) as served:
        whole = Message.model_validate(served.http.post("/v1/messages", json=fields).json())
        with served.anthropic.messages.stream(**fields) as stream:
            streamed = stream.get_final_message()
        events = events_of(served, "/v1/messages", fields)
        del fields["max_tokens"]
        counted = served.anthropic.messages.count_tokens(**fields).input_tokens
    thought, text, first, second = whole.content
    assert (thought.thinking, text.text, whole.stop_reason) == ("Hm.", "Let me see.", "tool_use")
    assert (first.name, first.input, second.input) == ("weather", {"city": "Rome"}, {})
    assert without_ids(streamed.to_dict()["content"]) == without_ids(whole.to_dict()["content"])
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    assert streamed.usage.cache_read_input_tokens == counted - streamed.usage.input_tokens > 0


def test_one_conversation_gives_the_same_prompt_through_all_three():
    with scripted(FULL) as served:
        tools = [{"type": "function", "function": {**WEATHER, "parameters": CITY}}]
        chat = [{"role": "system", "content": "Be brief."}, *said("Hi")]
        reply = served.chat(chat, tools=tools).choices[0].message
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "17"} for c in reply.tool_calls
        ]
        served.chat([*chat, reply, *results], tools=tools)

        fields = {"model": "", "instructions": "Be brief.", "tools": [FUNCTION]}
        first = served.client.responses.create(input="Hi", **fields)
        kind = {"type": "function_call_output", "output": "17"}
        results = [kind | {"call_id": call.call_id} for call in first.output[2:]]
        served.client.responses.create(input=[*said("Hi"), *first.output, *results], **fields)
        served.client.responses.create(input=results, previous_response_id=first.id, **fields)

        system = ["x-anthropic-billing-header: cch=1f2e", "Be brief."]
        fields = {"model": "", "max_tokens": 500, "tools": [TOOL]}
        fields["system"] = [{"type": "text", "text": text} for text in system]
        blocks = served.anthropic.messages.create(messages=said("Hi"), **fields).content
        results = [
            {"type": "tool_result", "tool_use_id": b.id, "content": "17"} for b in blocks[2:]
        ]
        turns = [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
        served.anthropic.messages.create(messages=[*said("Hi"), *turns], **fields)
    one, two = prompts(served)[:2]
    assert prompts(served) == [one, two, one, two, two, one, two]
    assert f"[assistant]Hm.|Let me see.{call_of('weather', city='Rome')}" in two
    assert two.endswith("[tool]|17weather" * 2 + "<|im_start|>")


def test_stored_responses_are_a_keys_own_and_bounded(monkeypatch):
    monkeypatch.setattr(responses_store, "MAX_RESPONSES", 2)
    monkeypatch.setattr(responses_store, "MAX_BYTES", 20_000)
    with scripted("Yes.", api_keys=["sesame", "other"]) as served:
        mine, theirs = (
            served.client.responses,
            served.client.with_options(api_key="other").responses,
        )
        first = mine.create(model="", input="Secret", instructions="Once.")
        for attempt in (theirs.retrieve, theirs.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(first.id)
        with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
            theirs.create(model="", input="Say it", previous_response_id=first.id)
        others = [theirs.create(model="", input="Hi").id for _ in range(3)]
        second = mine.create(model="", input="Go on", previous_response_id=first.id)
        assert prompts(served)[-1] == "[user]|Secret[assistant]|Yes.[user]|Go on<|im_start|>"
        assert mine.retrieve(second.id).output_text == theirs.retrieve(others[1]).output_text
        unstored = mine.create(model="", input="Hi", store=False).id
        mine.create(model="", input="x" * 19_000)
        for client, name in ((theirs, others[0]), (mine, unstored), (mine, second.id)):
            with pytest.raises(openai.NotFoundError):
                client.retrieve(name)


class Age(pydantic.BaseModel):
    age: int


def test_both_sdks_parse_json():
    with scripted('{"age": 3}') as served:
        response = served.client.responses.parse(model="", input="Hi", text_format=Age)
        fields = {"model": "", "messages": said("Hi"), "max_tokens": 50, "output_format": Age}
        message = served.anthropic.messages.parse(**fields)
    assert response.output_parsed == message.parsed_output == Age(age=3)
    assert all('"age"' in prompt for prompt in prompts(served))


def test_how_a_reply_ends():
    with scripted(f"One. Two{call_of('weather', city='Rome')}") as served:

        def message(**fields):
            fields = {"model": "", "messages": said("Hi"), "max_tokens": 500} | fields
            reply = served.anthropic.messages.create(**fields)
            return reply.stop_reason, reply.stop_sequence, reply.content[0].text

        assert message(stop_sequences=["x", ". T"]) == ("stop_sequence", ". T", "One")
        assert message(max_tokens=3) == ("max_tokens", None, "One")
        assert message(max_tokens=52, tools=[TOOL])[0] == "max_tokens"
        assert message()[0] == "end_turn"
        assert not served.anthropic.messages.create(
            model="", messages=said("Hi"), max_tokens=0
        ).content
        fields = {"input": "Hi", "tools": [FUNCTION], "max_output_tokens": 52}
        last = events_of(served, "/v1/responses", fields)[-1]
    cut = Response.model_validate(last["response"])
    assert (last["type"], cut.incomplete_details.reason) == (
        "response.incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in cut.output] == ["completed", "incomplete"]


def test_a_failure_in_a_stream_has_each_protocols_shape():
    with scripted("No call") as served:
        body = {"input": "Hi", "tools": [FUNCTION], "tool_choice": "required"}
        failed = Response.model_validate(events_of(served, "/v1/responses", body)[-1]["response"])
        assert "forbidden" in failed.error.message
        fields = {"model": "", "messages": said("Hi"), "max_tokens": 9, "tools": [TOOL]}
        with pytest.raises(anthropic.APIStatusError, match="forbidden"):
            list(
                served.anthropic.messages.create(tool_choice={"type": "any"}, stream=True, **fields)
            )


def test_custom_tools_and_namespaces_come_back_as_they_were_given():
    script = call_of("patch", input='a\n"b"') + call_of("sky.weather")
    tools = [{"type": "custom", "name": "patch"}]
    tools += [{"type": "namespace", "name": "sky", "description": "-", "tools": [FUNCTION]}]
    with scripted(script) as served:
        events = events_of(served, "/v1/responses", {"input": "Hi", "tools": tools})
        pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
        custom, inner = events[-1]["response"]["output"]
        served.client.responses.create(model="", input=[*said("Hi"), custom, inner], tools=tools)
    assert (custom["type"], custom["input"]) == ("custom_tool_call", 'a\n"b"')
    assert (inner["namespace"], inner["name"]) == ("sky", "weather")
    assert script in prompts(served)[-1]


NAMESPACE = {"type": "namespace", "name": "a"}
NAMESPACE["tools"] = [{"type": "function", "name": f"f{n}"} for n in range(100)]
BEGUN = [*said("Hi"), {"role": "assistant", "content": "{"}]
IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("messages", {"messages": [{"role": "user", "content": [IMAGE]}]}, "'image'"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "Anthropic's own"),
        ("messages", {"tool_choice": {"type": "tool", "name": "x"}}, "lacks"),
        ("messages", {"messages": said("x" * 40_000)}, "prompt is too long"),
        ("messages/count_tokens", {"messages": 3}, "messages"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "image"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "whole"),
        ("responses", {"tools": [{"type": "file_search"}]}, "OpenAI's own"),
        ("responses", {"tools": [{"type": "function", "function": WEATHER}]}, "needs a name"),
        ("responses", {"background": True}, "background"),
        ("responses", {"metadata": {"a": [1.5] * 50_000}}, "100000"),
        ("responses", {"tools": [NAMESPACE, NAMESPACE | {"name": "b"}]}, "128"),
        (
            "messages",
            {"messages": BEGUN, "output_config": {"format": {"type": "object"}}},
            "continue",
        ),
        ("responses", {"input": []}, "input"),
        ("responses", {"input": "x" * 40_000}, "maximum context length"),
    ],
)
def test_a_refusal_says_why_in_the_protocols_shape(path, fields, words):
    body = {"input": "Hi"} if path == "responses" else {"messages": said("Hi")}
    with scripted("Yes.") as served:
        response = served.http.post(f"/v1/{path}", json=body | fields)
    answer = response.json()
    assert (response.status_code, answer["error"]["type"]) == (400, "invalid_request_error")
    assert words in answer["error"]["message"]
    assert answer.get("type") == (None if path == "responses" else "error")


def test_what_clients_send_unasked_is_skipped_with_one_notice(caplog, monkeypatch):
    monkeypatch.setattr(bodies, "_noticed", set())
    result = {"type": "tool_result", "tool_use_id": "x", "content": [IMAGE], "is_error": True}
    with scripted("Yes.") as served, caplog.at_level(logging.WARNING):
        for _ in range(2):
            tools = [{"type": "web_search"}, FUNCTION]
            served.client.responses.create(model="", input="Hi", tools=tools, extra_body={"odd": 1})
            turn = {"role": "user", "content": [result]}
            served.anthropic.messages.create(model="", messages=[turn], max_tokens=9)
    assert [caplog.text.count(name) for name in ("'web_search'", "'odd'", "'image'")] == [1, 1, 1]
    assert "Error: [This result had a part of type image" in prompts(served)[-1]


def test_anthropics_key_and_errors():
    fields = {"model": "", "messages": said("Hi"), "max_tokens": 9}
    with scripted("Yes.", api_keys=["sesame"]) as served:
        assert served.anthropic.messages.create(**fields).content[0].text == "Yes."
        assert served.anthropic.models.list().data[0].display_name == "the/model"
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            served.anthropic.with_options(api_key="wrong").messages.create(**fields)
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_each_protocols_user_has_a_cache_of_its_own():
    with scripted("Yes.") as served:

        def response(**fields):
            usage = served.client.responses.create(model="", input="My PIN", **fields).usage
            return usage.input_tokens_details.cached_tokens > 0

        def message(user):
            fields = {"messages": said("My PIN"), "metadata": {"user_id": user}, "max_tokens": 9}
            usage = served.anthropic.messages.create(model="", **fields).usage
            return usage.cache_read_input_tokens > 0

        assert [message(user) for user in "aab"] == [False, True, False]
        for field in ("user", "safety_identifier", "prompt_cache_key"):
            assert [response(**{field: user}) for user in "ccd"] == [False, True, False]


def test_effort_and_thinking_reach_the_template():
    with scripted("Yes.") as served:
        fields = {"model": "", "messages": said("Hi"), "max_tokens": 9}
        served.chat("Hi", reasoning_effort="low", verbosity="low")
        served.client.responses.create(model="", input="Hi", reasoning={"effort": "none"})
        served.anthropic.messages.create(output_config={"effort": "max"}, **fields)
        served.anthropic.messages.create(thinking={"type": "disabled"}, **fields)
    assert [prompt.partition("[")[0] for prompt in prompts(served)] == ["low", "off", "high", "off"]


def test_the_servers_options_are_defaults_in_every_protocol():
    defaults = {"max_tokens": 2, "chat_template_kwargs": {"reasoning_effort": "mine"}}
    with scripted("Yes.", defaults=defaults) as served:
        other = {"chat_template_kwargs": {"other": 1}}
        assert served.chat("Hi", extra_body=other).choices[0].message.content == "Ye"
        assert served.chat("Hi", max_tokens=-1).choices[0].message.content == "Yes."
        assert (
            served.client.responses.create(model="", input="Hi", extra_body=other).output_text
            == "Ye"
        )
        body = {"messages": said("Hi")}
        assert served.http.post("/v1/messages", json=body).json()["content"][0]["text"] == "Ye"
    assert all(prompt.startswith("mine") for prompt in prompts(served))


def test_an_agents_messages_fit_a_template_that_insists_on_turns():
    strict = (
        "{% for m in messages[1:] %}{% if m.role in ('system', messages[loop.index0].role) %}"
        "{{ raise_exception('turns') }}{% endif %}{% endfor %}"
    )
    roles = ["developer", "user", "user", "assistant", "developer", "user"]
    with scripted("Yes.", strict + TEMPLATE) as served:
        items = [{"role": role, "content": str(n)} for n, role in enumerate(roles)]
        served.client.responses.create(model="", input=items, instructions="a")
    expected = "[system]|a\n\n0[user]|1\n\n2[assistant]|3[user]|4\n\n5<|im_start|>"
    assert prompts(served) == [expected]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/v1/embeddings", "embedding model"),
        ("/api/chat", "OpenAI-compatible"),
        ("/v1/v1/messages", "base URL"),
        ("/v1/messages/batches", "forerun batch"),
        ("/v1/responses/compact", "creates, retrieves"),
    ],
)
def test_a_route_that_we_lack_says_what_to_use(path, words):
    with scripted("") as served:
        response = served.http.post(path, json={})
    assert (response.status_code, words in response.json()["error"]["message"]) == (404, True)


def test_a_system_prompt_that_is_one_text_is_never_dropped():
    system = "x-anthropic-billing-header: cch=1f2e\nBe brief."
    with scripted("Yes.") as served:
        served.anthropic.messages.create(model="", system=system, messages=said("Hi"), max_tokens=9)
    assert "Be brief." in prompts(served)[0]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_both_of_openais_routes_can_allow_some_tools(mode):
    def chat_tool(name):
        return {"type": "function", "function": {"name": name}}

    tools = [{"type": "function", "name": name} for name in "ab"]
    choice = {"type": "allowed_tools", "mode": mode, "tools": tools[1:]}
    flat = ResponsesBody.model_validate({"tools": tools, "tool_choice": choice}).toolbox()[0]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [chat_tool("b")]}}
    nested = chat_toolbox([Tool.model_validate(chat_tool(name)) for name in "ab"], choice, None)
    assert flat == nested
    with pytest.raises(ApiError, match="tool_choice must be"):  # each route has its own shape
        chat_toolbox([], choice["allowed_tools"] | {"type": "allowed_tools"}, None)
    other = {"allowed_tools": {"mode": mode, "tools": tools}}
    with pytest.raises(ApiError, match="tool_choice must be"):
        ResponsesBody.model_validate({"tools": tools, "tool_choice": other}).toolbox()
    assert (len(flat.tools), flat.names, flat.required) == (2, ["b"], mode == "required")
