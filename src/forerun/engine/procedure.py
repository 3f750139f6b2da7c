"""Work that takes several rounds of requests, each chosen from the results of the last."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from forerun.engine.events import Event
from forerun.engine.request import Request

T = TypeVar("T")


class Round(NamedTuple):
    requests: list[Request]
    shown: bool = False  # a stream gets their events, as `Progress`


Rounds = Generator[Round, list[list[Event]], T]  # each round is answered with its requests' events


@dataclass(frozen=True)
class Procedure:
    """Stands in for a request. It advances between passes, so it shares them like any other."""

    request: Request  # the one that it answers
    rounds: Rounds[list[Event]]  # returns the events of its reply
    width: int  # the most requests in a round
    may_be_slow: bool  # then it advances on another thread, and holds up no pass


@dataclass(frozen=True, kw_only=True)
class Progress(Event):
    place: int  # of the request in its round
    event: Event


Work = Request | Procedure
