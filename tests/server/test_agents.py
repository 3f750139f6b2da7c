"""Real clients, with their defaults, against granite-4.0-350m."""

import asyncio
import json
import socket

import agents
import openai
import pytest
from serving import said, serving
from support import engine_of, eventually

from forerun.api.loading import load_target

QUESTION = "What is the weather in Paris?"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Gets the current weather in a city."}
RESULT = "It is 17 degrees and cloudy."
PREFIX, SUFFIX = "def mean(numbers):\n    total =", "\n    return total / len(numbers)\n"


@pytest.fixture(scope="module")
def granite():
    return load_target("ibm-granite/granite-4.0-350m")


@pytest.fixture(scope="module")
def served(granite):
    with serving(granite.with_draft("lookup"), defaults={"temperature": 0}) as running:
        yield running


def by_chat(client, stream):
    tools = [{"type": "function", "function": {**WEATHER, "parameters": CITY}}]

    def ask(messages):
        fields = {"model": "", "messages": messages, "tools": tools}
        if not stream:
            (choice,) = client.chat.completions.create(**fields).choices
            return choice, choice.forerun
        with client.chat.completions.stream(**fields) as events:
            *_, last = (event.chunk for event in events if event.type == "chunk")
            return events.get_final_completion().choices[0], last.choices[0].forerun

    (call,) = (first := ask(said(QUESTION))[0]).message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second, details = ask([*said(QUESTION), first.message, result])
    return json.loads(call.function.arguments), second.message.content, details["token_ids"]


def by_responses(client, stream):
    fields = {"model": "", "tools": [{"type": "function", **WEATHER, "parameters": CITY}]}

    def ask(**own):
        if not stream:
            return client.responses.create(**fields, **own)
        with client.responses.stream(**fields, **own) as events:
            return events.get_final_response()

    (call,) = (first := ask(input=QUESTION)).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = ask(input=[result], previous_response_id=first.id)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    return json.loads(call.arguments), second.output_text, second.forerun["token_ids"]


def by_messages(client, stream):
    fields = {"model": "", "max_tokens": 200, "tools": [{**WEATHER, "input_schema": CITY}]}

    def ask(messages):
        if not stream:
            return (whole := client.messages.create(messages=messages, **fields)), whole.forerun
        with client.messages.stream(messages=messages, **fields) as events:
            (details,) = [event.forerun for event in events if event.type == "message_delta"]
            return events.get_final_message(), details

    (call,) = ask(said(QUESTION))[0].content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    second, details = ask([*said(QUESTION), *turns])
    return call.input, second.content[0].text, details["token_ids"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_gives_the_same_tokens_in_all_three_protocols(served, stream):
    arguments, text, _ = expected = by_chat(served.client, stream)
    assert (arguments, "17" in text) == ({"city": "Paris"}, True)
    assert by_responses(served.client, stream) == by_messages(served.anthropic, stream) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_the_agents_sdk_finishes_a_tool_loop(served, stream):
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Gets the current weather in a city."""
        asked.append(city)
        return RESULT

    async def main():
        async with openai.AsyncOpenAI(base_url=f"{served.url}/v1", api_key="-") as client:
            provider = agents.OpenAIProvider(openai_client=client)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            agent = agents.Agent(name="Forecaster", tools=[get_weather])
            if not stream:
                return await agents.Runner.run(agent, QUESTION, run_config=config)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    agents.set_tracing_disabled(True)
    assert "17" in asyncio.run(main()).final_output
    assert asked == ["Paris"]


def test_what_the_grammar_forces_is_drafted(granite):
    keys = {"a_rather_long_first_key": {"const": "with its only value"}, "another": {"const": 3}}
    schema = {
        "type": "object",
        "properties": keys,
        "required": [*keys],
        "additionalProperties": False,
    }
    fields = {"response_format": {"schema": schema, "strict": True}, "raw": True, "temperature": 0}
    llm = granite.with_draft("recycle", draft_tokens=8)  # which has seen none of this
    reply, plain = (llm.generate("JSON:", **fields, max_draft_tokens=n) for n in (8, 0))
    assert reply.token_ids == plain.token_ids
    assert reply.stats.passes <= 2 + len(reply.token_ids) // 8


def test_the_middle_is_the_same_from_the_library_and_both_routes(served):
    reply = served.llm.generate(PREFIX, suffix=SUFFIX, temperature=0, max_tokens=20)
    spelt = f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>"
    assert served.llm.encode(PREFIX, suffix=SUFFIX) == served.llm.encode(spelt, raw=True)
    assert "total +=" in reply.text
    assert served.complete(PREFIX, suffix=SUFFIX, max_tokens=20).choices[0].text == reply.text
    body = {"input_prefix": PREFIX, "input_suffix": SUFFIX, "n_predict": 20}
    assert served.http.post("/infill", json=body).json()["content"] == reply.text
    lines = served.http.post("/infill", json=body | {"stream": True}).text.split("\n\n")[:-1]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert ("".join(chunk["content"] for chunk in chunks), chunks[-1]["stop"]) == (reply.text, True)


def test_a_keystroke_cancels_the_last_request_and_reuses_its_prefix(served):
    text = "".join(f"value_{n} = {n}\n" for n in range(100))
    body = {"input_prefix": text, "input_suffix": SUFFIX, "ignore_eos": True}
    with socket.create_connection(("127.0.0.1", served.http.base_url.port)) as connection:
        data = json.dumps(body)
        head = f"POST /infill HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall((head + data).encode())
        requests = engine_of(served.llm).requests
        eventually(lambda: any(req.stats.tokens for req in list(requests)))
    eventually(lambda: not requests)
    after = served.http.post("/infill", json=body | {"input_prefix": text + "v", "n_predict": 1})
    assert after.json()["tokens_cached"] > len(served.llm.encode(text, raw=True))
