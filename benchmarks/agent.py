"""A scripted coding agent, through Forerun's three protocols and beside llama-server binaries."""

import time
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.processes import progress
from benchmarks.race import Field, peers_of
from benchmarks.settings import Settings, defaults, from_tests
from benchmarks.table import Figure, Table

_PATH, _TEXT = {"path": {"type": "string"}}, {"content": {"type": "string"}}
_TOOLS = {
    "read_file": ("Returns the text of a file.", _PATH),
    "write_file": ("Replaces the whole text of a file.", _PATH | _TEXT),
}
_FUNCTIONS = [
    {
        "name": name,
        "description": description,
        "parameters": {
            "type": "object",
            "properties": own,
            "required": [*own],
            "additionalProperties": False,
        },
    }
    for name, (description, own) in _TOOLS.items()
]
_FILE = """import csv


def read_items(path):
    with open(path, newline='') as file:
        return [dict(row) for row in csv.DictReader(file)]


def total_price(items):
    total = 0
    for item in items:
        total += float(item['price']) * int(item['count'])
    return total


def by_shelf(items):
    groups = {}
    for item in items:
        groups.setdefault(item['shelf'], []).append(item['name'])
    return groups


def low_stock(items, least=5):
    return [item['name'] for item in items if int(item['count']) < least]


def report(path):
    items = read_items(path)
    print('Total:', round(total_price(items), 2))
    for shelf, names in sorted(by_shelf(items).items()):
        print(shelf, ', '.join(names))
    for name in low_stock(items):
        print('Order more of', name)
"""
_RENAMINGS = {
    "read_items": "load_items",
    "total_price": "stock_value",
    "by_shelf": "shelves",
    "low_stock": "running_out",
    "report": "summary",
}
_HEAD = 16  # tokens of Forerun's reply that a peer is given, so that it calls the same tool


class Turn(NamedTuple):
    seconds: float
    stats: dict
    token_ids: list[int]
    prompt: list[int]


class Client(ABC):
    """Holds one conversation, in which each reply is a call of the tool that the script names."""

    path: str

    def __init__(self, served, system: str, max_tokens: int) -> None:
        self.served, self.system, self.messages, self.turns = served, system, [], []
        self.common = {"temperature": 0, "max_tokens": max_tokens, "cache_salt": self.path}
        self.call_id = None

    def turn(self, result: str, question: str, tool: str) -> None:
        self.messages += [self.result(result)] if self.call_id else []
        self.messages += [{"role": "user", "content": question}] if question else []
        started = time.perf_counter()
        response = self.served.http.post(self.path, json=self.body(tool) | self.common, timeout=900)
        seconds = time.perf_counter() - started
        details = self.take(response.raise_for_status().json())
        self.turns.append(
            Turn(seconds, details["stats"], details["token_ids"], self.served.prompts[-1])
        )

    def beyond_the_new(self) -> int:
        """Counts the tokens read again. A reply's last token is new, since no pass has read it."""
        known = [len(turn.prompt) + len(turn.token_ids) - 1 for turn in self.turns]
        pairs = zip(known, self.turns[1:], strict=False)
        return sum(max(0, length - turn.stats["cached_tokens"]) for length, turn in pairs)

    @abstractmethod
    def body(self, tool: str) -> dict: ...

    @abstractmethod
    def take(self, answer: dict) -> dict: ...

    @abstractmethod
    def result(self, text: str) -> dict: ...


class Chat(Client):
    path = "/v1/chat/completions"

    def body(self, tool):
        return {
            "messages": [{"role": "system", "content": self.system}, *self.messages],
            "tools": [{"type": "function", "function": function} for function in _FUNCTIONS],
            "tool_choice": {"type": "function", "function": {"name": tool}},
        }

    def take(self, answer):
        self.messages.append(message := answer["choices"][0]["message"])
        self.call_id = message.get("tool_calls", [{}])[0].get("id")
        return answer["choices"][0]["forerun"]

    def result(self, text):
        return {"role": "tool", "tool_call_id": self.call_id, "content": text}


class Responses(Client):
    path, previous = "/v1/responses", None

    def body(self, tool):
        return {
            "instructions": self.system,
            "input": self.messages or "Go on.",
            "previous_response_id": self.previous,
            "tools": [{"type": "function", **function} for function in _FUNCTIONS],
            "tool_choice": {"type": "function", "name": tool},
        }

    def take(self, answer):
        self.messages, self.previous = [], answer["id"]
        self.call_id = next((item.get("call_id") for item in answer["output"][-1:]), None)
        return answer["forerun"]

    def result(self, text):
        return {"type": "function_call_output", "call_id": self.call_id, "output": text}


class Messages(Client):
    path = "/v1/messages"

    def body(self, tool):
        tools = [{**own, "input_schema": own["parameters"]} for own in _FUNCTIONS]
        choice = {"type": "tool", "name": tool}
        return {
            "system": self.system,
            "messages": self.messages,
            "tools": tools,
            "tool_choice": choice,
        }

    def take(self, answer):
        self.messages.append({"role": "assistant", "content": answer["content"]})
        self.call_id = next((block.get("id") for block in answer["content"][-1:]), None)
        return answer["forerun"]

    def result(self, text):
        return {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": self.call_id, "content": text}],
        }


def _script(settings: Settings):
    """Yields each turn's tool result, question and tool."""
    text = "".join(_FILE.splitlines(keepends=True)[: settings.scaled(40)])
    for old, new in _RENAMINGS.items():
        yield "The file was written.", f"Read stock.py, so that you can rename {old}.", "read_file"
        yield (
            text,
            f"Write the complete code of stock.py again, with {old} renamed to {new}.",
            "write_file",
        )
        text = text.replace(old, new)


@defaults(max_tokens=600)
def agent(settings: Settings) -> Table:
    """Races ten turns of an agent against each --llama-server, on the first of the --files."""
    field = Field(settings, settings.gguf_files()[0], peers_of(settings, needs_draft=False))
    field.enter_long_lookups()
    material = settings.long_prompts(field.llm, 4000)[0].rpartition("\n\n")[0]
    system = f"You edit the user's files with tools. Here is some background.\n\n{material}"
    with ExitStack() as stack:
        served = stack.enter_context(from_tests("serving.py", "serving")(field.llm, record=True))
        peers = stack.enter_context(
            field.servers([[0] * min(field.llm.context_length, settings.scaled(11_000))])
        )
        clients = [
            kind(served, system, settings.max_tokens) for kind in (Chat, Responses, Messages)
        ]
        served.complete(field.warm_up, max_tokens=8)
        seconds = dict.fromkeys(peers, 0.0)
        for step in _script(settings):
            for client in clients:
                client.turn(*step)
            ours = clients[0].turns[-1]
            progress(f"Forerun: {ours.seconds:.1f} s, {ours.stats}")
            for name, peer in peers.items():
                seconds[name] += (own := _peers_seconds(peer, ours))
                progress(f"{name}: {own:.1f} s")
    fastest = min(seconds, key=seconds.get)
    totals = {
        type(client).__name__: sum(turn.seconds for turn in client.turns) for client in clients
    }
    texts = [[turn.token_ids for turn in client.turns] for client in clients]
    rows = {f"Forerun through {name}, s": Figure(total) for name, total in totals.items()}
    rows |= {
        "Protocols whose tokens differ from the first's": Figure(
            sum(t != texts[0] for t in texts), ".0f"
        ),
        "Tokens that later turns read again": Figure(
            max(c.beyond_the_new() for c in clients), ".0f"
        ),
        "The fastest peer": fastest,
        "That peer, s": Figure(seconds[fastest]),
        "The slowest protocol, relative to that peer": max(totals.values()) / seconds[fastest],
    }
    flags = field.flags()
    return Table(
        rows, notes=[f"{name}: {own:.1f} s with {flags[name]}" for name, own in seconds.items()]
    )


def _peers_seconds(peer, ours: Turn) -> float:
    """Times a peer on Forerun's ids, with no grammar. Engines round differently, so its reply may
    differ, and its time is scaled to the tokens that Forerun read and wrote."""
    head = ours.token_ids[: min(_HEAD, len(ours.token_ids) - 1)]
    run = peer(ours.prompt + head, len(ours.token_ids) - len(head), reuse=True)
    read = len(ours.prompt) - ours.stats["cached_tokens"] + len(head)
    written = len(ours.token_ids) - len(head) - 1
    prefill = run["first_token_s"] * min(1, read / (run["prompt_tokens"] - run["cached_tokens"]))
    return prefill + run["decode_s"] * written / max(run["tokens"] - 1, 1)
