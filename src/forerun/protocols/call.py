"""Defines `Call`, which translates one call of a protocol to requests, and their events back."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Generic, TypeVar

from forerun.api.service import Service
from forerun.engine.events import Event, Reply
from forerun.engine.procedure import Work
from forerun.protocols.bodies import Body, Json
from forerun.protocols.errors import ApiError

B = TypeVar("B", bound=Body)


class Call(ABC, Generic[B]):
    """The texts that its methods return are server-sent events, and empty without `stream`.

    The constructor, `requests` and `whole` may take long, so the server runs them on threads.
    """

    schema: type[B]
    size = 1  # its places in the queue
    keep_alive = ": keep-alive\n\n"  # for a stream that has had nothing else for a while

    def __init__(
        self, service: Service, model: str, value: Any, defaults: Mapping[str, Any] | None = None
    ) -> None:
        """`value` is the body, and `defaults` has request options for it to override."""
        self._service, self._model, self._defaults = service, model, defaults or {}
        self._body = self.schema.model_validate(value)
        self.stream = bool(getattr(self._body, "stream", False))

    def requests(self, key_number: int | None) -> list[Work]:
        """`key_number` says which of several API keys the client has."""
        return []

    def opening(self) -> str:
        return ""

    def take(self, index: int, event: Event) -> str:
        return ""

    def closing(self) -> str:
        return ""

    def failure(self, error: ApiError) -> str:
        return ""

    @abstractmethod
    def whole(self) -> Json: ...


def data_event(value: Json) -> str:
    """Returns a server-sent event that has no name."""
    return f"data: {json.dumps(value)}\n\n"


def details_of(reply: Reply) -> Json:
    """Returns the object `forerun`, which every protocol's finished reply has."""
    details = {"seed": reply.seed, "token_ids": reply.token_ids, "stats": asdict(reply.stats)}
    return details | ({"abstention": reply.abstention} if reply.abstention else {})
