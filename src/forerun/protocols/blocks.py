"""The part of a `Call` that is shared by protocols whose reply is a list of blocks."""

import secrets
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from forerun.chat.tools import Toolbox
from forerun.engine.events import Event, Reply
from forerun.engine.procedure import Work
from forerun.protocols.bodies import Json, notice_skipped, overriding
from forerun.protocols.call import B, Call, data_event, details_of


@dataclass
class Block:
    """A run of thoughts or of content, or one tool call."""

    index: int
    kind: str
    name: str  # of a call's tool
    parts: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    key: str = field(default_factory=lambda: secrets.token_hex(12))  # for its ids
    is_cut: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockCall(Call[B]):
    _reply: Reply  # once it has ended

    @abstractmethod
    def _chat(self, key_number: int | None) -> tuple[list[Json], Json, Toolbox]:
        """Returns the messages, the request options and the tools that the body has."""

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    def requests(self, key_number: int | None) -> list[Work]:
        messages, options, toolbox = self._chat(key_number)
        options = overriding(self._defaults, options)
        self._request, make_parser = self._service.chat(messages, options, toolbox)
        self._parser = make_parser()
        self._blocks: list[Block] = []
        return [self._request]

    def take(self, index: int, event: Event) -> str:
        blocks, steps = self._blocks, list[Json]()
        for piece in self._parser.take(event):
            if piece.kind == "call" or not (
                blocks and piece.kind in ("arguments", blocks[-1].kind)
            ):
                steps += self._closed(blocks[-1]) if blocks else ()
                blocks.append(Block(len(blocks), piece.kind, piece.text * (piece.kind == "call")))
                steps += self._opened(blocks[-1])
            if piece.kind != "call":
                blocks[-1].parts.append(piece.text)
                steps += self._grown(blocks[-1], piece.text)
        if event.reply:
            self._reply = event.reply
            for last in blocks[-1:]:
                is_cut = event.reply.finish_reason != "stop"
                last.is_cut = self._parser.inside_call if last.kind == "call" else is_cut
                steps += self._closed(last)
        return self._events(*steps) if self.stream else ""

    def _events(self, *events: Json) -> str:
        return "".join(f"event: {each['type']}\n{data_event(each)}" for each in events)

    def _details(self) -> dict[str, Any]:
        return {"forerun": details_of(self._reply)}


def left_out(kind: str) -> str:
    """Returns what stands for an image in a tool's result. An error would recur at each turn."""
    notice_skipped("tool result of type", kind)
    return f"[This result had a part of type {kind[:40]}, which you cannot see.]"
