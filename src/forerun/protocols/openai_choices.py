"""Translates one request's events into a choice of an OpenAI response, streamed or whole."""

import math
import secrets
from abc import ABC, abstractmethod
from collections import Counter
from functools import cache

from forerun.chat.call_reader import Piece
from forerun.chat.output_parser import OutputParser
from forerun.engine.events import Event, Logprob, Reply, Stats
from forerun.engine.request import Request
from forerun.protocols.bodies import Json
from forerun.protocols.call import details_of
from forerun.reasoning.scoring import Conclusion, verdict_of
from forerun.tokenizer.tokenizer import Tokenizer

_VERY_UNLIKELY = -9999.0  # JSON has no infinity
_RUN = 3  # tokens. Shorter ones occur in any two texts.
_TEXT_FIELDS = {"thought": "reasoning_content", "content": "content"}


class Choice(ABC):
    thought_tokens = predicted = 0
    stats: Stats  # once the reply has ended
    _empty: Json  # a chunk's content when it adds nothing

    def __init__(self, index: int, request: Request, opening: Json | None, content: Json) -> None:
        self.index, self.request = index, request
        self.opening = opening and self._choice(opening, None)  # the first chunk, if it has one
        self._content = content  # of the whole choice, which `_read` adds to
        self._logprobs: list[Logprob] = []
        self._ending: Json = {}

    def take(self, event: Event, stream: bool) -> list[Json]:
        """Records the event. With `stream`, returns its chunks; a finish reason gets its own."""
        logprob = event.logprob
        # A scorer cuts the generated token off by its place, so then even an end token is listed.
        is_listed = self.request.options.prompt_logprobs is not None
        is_listed = bool(logprob and (is_listed or logprob.token_id not in self.request.end_tokens))
        logprobs = [logprob] if logprob and is_listed else []
        if event.prompt_logprobs is not None and self.request.options.logprobs is not None:
            first = Logprob(self.request.prompt[0], math.nan, [])  # nothing predicts it
            logprobs = [first, *event.prompt_logprobs, *logprobs]
        self._logprobs += logprobs
        change, chunks = self._read(event), []
        if reply := event.reply:
            self.stats, self.predicted = reply.stats, _predicted(self.request, reply)
            self._ending = {
                "finish_reason": self._reason(reply),
                "forerun": self._details(event, reply),
            }
        if not stream:
            return []
        if change or logprobs or self.request.show_drafts:
            chunks.append(self._choice(change or self._empty, logprobs or None))
        if self.request.show_drafts:
            marks = {"text": event.text, "accepted": event.accepted, "rejected": event.rejected}
            chunks[0]["forerun"] = marks
        if event.reply:
            chunks.append(self._choice(self._empty, None) | self._ending)
        return chunks

    def whole(self) -> Json:
        wanted = self.request.options.logprobs is not None
        return self._choice(self._content, self._logprobs if wanted else None) | self._ending

    def _choice(self, content: Json, logprobs: list[Logprob] | None) -> Json:
        tokenizer = self.request.tokenizer
        spelt = self._spell(logprobs, tokenizer) if logprobs is not None and tokenizer else None
        return {"index": self.index, **content, "logprobs": spelt, "finish_reason": None}

    def _details(self, event: Event, reply: Reply) -> Json:
        return details_of(reply)

    def _reason(self, reply: Reply) -> str:
        return "content_filter" if reply.finish_reason == "abstain" else reply.finish_reason

    @abstractmethod
    def _read(self, event: Event) -> Json | None: ...

    @abstractmethod
    def _spell(self, logprobs: list[Logprob], tokenizer: Tokenizer) -> Json: ...


class ChatChoice(Choice):
    def __init__(self, index: int, request: Request, parser: OutputParser) -> None:
        self._parser, self._empty = parser, {"delta": {}}
        self._message: Json = {"role": "assistant", "content": ""}
        super().__init__(index, request, {"delta": {**self._message}}, {"message": self._message})
        self._message["refusal"] = None

    def _read(self, event: Event) -> Json | None:
        delta: Json = {}
        for piece in self._parser.take(event):
            if field := _TEXT_FIELDS.get(piece.kind):
                for texts in (delta, self._message):
                    texts[field] = (texts.get(field) or "") + piece.text
            else:
                self._add_to_call(piece, delta.setdefault("tool_calls", []))
        self.thought_tokens = self._parser.thought_tokens
        return {"delta": delta} if delta else None

    def _add_to_call(self, piece: Piece, deltas: list[Json]) -> None:
        calls = self._message.setdefault("tool_calls", [])
        if piece.kind == "call":
            self._message["content"] = self._message["content"] or None
            call: Json = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            function = {"name": piece.text, "arguments": ""}
            deltas.append({"index": len(calls), **call, "function": dict(function)})
            calls.append({**call, "function": function})
            return
        if not deltas:
            deltas.append({"index": len(calls) - 1, "function": {"arguments": ""}})
        for call in (deltas[-1], calls[-1]):
            call["function"]["arguments"] += piece.text

    def _reason(self, reply: Reply) -> str:
        called = "tool_calls" in self._message and not self._parser.inside_call
        return "tool_calls" if called and reply.finish_reason == "stop" else super()._reason(reply)

    def _spell(self, logprobs: list[Logprob], tokenizer: Tokenizer) -> Json:
        def entry(token: int, logprob: float, own: Logprob) -> Json:
            opens = own is self._logprobs[0] and not self.request.continues_prompt
            data = tokenizer.token_bytes(token, [] if opens else None)
            return {"token": _name(data), "logprob": _finite(logprob), "bytes": list(data)}

        content = [
            entry(own.token_id, own.logprob, own)
            | {"top_logprobs": [entry(*top, own) for top in own.top]}
            for own in logprobs
        ]
        return {"content": content, "refusal": None}


class BranchedChoice(ChatChoice):
    """The winning branch. The others' tokens count as reasoning tokens."""

    def _details(self, event: Event, reply: Reply) -> Json:
        assert isinstance(event, Conclusion)
        self.stats = event.spent
        self.thought_tokens += event.spent.tokens - reply.stats.tokens
        return super()._details(event, reply) | verdict_of(event.reasoning)


class TextChoice(Choice):
    def __init__(self, index: int, request: Request, echoed: str, prompt_length: int) -> None:
        """`prompt_length`, in characters, is the first token's `text_offset`."""
        super().__init__(index, request, {"text": echoed} if echoed else None, {"text": echoed})
        self._offset = prompt_length if request.options.prompt_logprobs is None else 0
        self._empty = {"text": ""}
        self._offsets: list[int] = []
        self._bytes = cache(request.tokenizer.token_bytes) if request.tokenizer else bytes

    def _read(self, event: Event) -> Json | None:
        for own in self._logprobs[len(self._offsets) :] if self.request.tokenizer else ():
            self._offsets.append(self._offset)
            data = self._bytes(own.token_id)
            self._offset += sum(byte >> 6 != 2 for byte in data)  # those that start a character
        self._content["text"] += event.text
        return {"text": event.text} if event.text else None

    def _spell(self, logprobs: list[Logprob], tokenizer: Tokenizer) -> Json:
        def named(own: Logprob) -> dict[str, float] | None:
            # Where two tokens have one name, the likelier one stays.
            pairs = [(own.token_id, own.logprob), *reversed(own.top)]
            values = {_name(self._bytes(token)): _finite(value) for token, value in pairs}
            return None if math.isnan(own.logprob) else dict(reversed(values.items()))

        return {
            "tokens": [_name(self._bytes(own.token_id)) for own in logprobs],
            "token_logprobs": [
                None if math.isnan(own.logprob) else _finite(own.logprob) for own in logprobs
            ],
            "top_logprobs": [named(own) for own in logprobs],
            "text_offset": self._offsets[len(self._offsets) - len(logprobs) :],
        }


def _predicted(request: Request, reply: Reply) -> int:
    """Counts the prediction's tokens that the reply has, in runs of a few, whoever drafted them."""
    if not (request.prediction and request.tokenizer):
        return 0
    size = min(_RUN, len(request.prediction))

    def runs(ids: list[int]) -> list[tuple[int, ...]]:
        return list(zip(*(ids[at:] for at in range(size)), strict=False))

    # A model may spell a text in other tokens than the tokenizer does.
    unused, covered = Counter(runs(request.tokenizer.encode(reply.text))), set[int]()
    for at, run in enumerate(runs(request.prediction)):
        if unused[run]:
            unused[run] -= 1
            covered.update(range(at, at + size))
    return len(covered)


def _name(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _VERY_UNLIKELY
