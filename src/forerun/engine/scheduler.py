"""Which requests run in the next pass, and how much of each prompt."""

from collections.abc import Callable

from forerun.backends.prefix_cache import common_length
from forerun.engine.request import RequestState
from forerun.engine.target import Target

MAX_RUNNING = 64
_WORTH_SHARING = 16  # tokens of a common prefix that are worth waiting a pass for
_PASSES_PER_TURN = 3
_ROOM_TO_GROW = 128  # tokens: a request that started without it would soon be evicted
_ROOM_FOR_A_PASS = 64  # tokens: a tree's rows, and the rest of a page


def admit(
    reqs: list[RequestState], bytes_per_token: int, budget: float
) -> tuple[list[RequestState], float]:
    """The oldest jobs whose caches fit the budget, and the bytes that they leave.

    The first runs whatever its size, so every job finishes in the end.
    """
    for index, req in enumerate(reqs):
        needed = (len(req.context.tokens) + _ROOM_FOR_A_PASS) * bytes_per_token
        growth = 0 if req.sequence else min(req.remaining, _ROOM_TO_GROW) * bytes_per_token
        if index and needed + growth > budget:
            return reqs[:index], budget
        budget -= needed
    return reqs, budget


def schedule(
    running: list[RequestState], target: Target, reusable: Callable[[RequestState], int]
) -> tuple[list[RequestState], list[tuple[RequestState, int]]]:
    """Returns the jobs that decode, and those that prefill with their numbers of rows."""
    decoding = [req for req in running if req.decoding]
    # A long prompt must not stall the replies that are under way.
    budget = target.model.prefill_rows // (4 if decoding else 1)
    prefilling: list[tuple[RequestState, int]] = []
    waiting = [req for req in running if not req.decoding]
    for req in _in_turn(waiting):
        if budget == 0:
            break
        if req.sequence is None:
            if any(_can_fork_soon(req, other) for other in waiting if other.sequence):
                continue
            _open(req, target, reusable(req))
        # Equal chunks, since a short last one would read all the weights for a few rows.
        chunks = -(-req.to_prefill // budget)
        rows = -(-req.to_prefill // chunks)
        if not target.model.shares_prefixes:  # an evicted reply is read as it was written
            rows = min(
                rows,
                max(
                    1,
                    req.context.prompt_length - len(req.context.tokens) + req.num_uncomputed_tokens,
                ),
            )
        prefilling.append((req, rows))
        req.prefill_passes += 1
        budget = budget - rows if chunks == 1 else 0
    return decoding, prefilling


def _in_turn(waiting: list[RequestState]) -> list[RequestState]:
    """The oldest first. But now and then a long prompt lets the short ones behind it go ahead."""
    if not waiting or waiting[0].prefill_passes % _PASSES_PER_TURN < _PASSES_PER_TURN - 1:
        return waiting
    waiting[0].prefill_passes += 1
    return sorted(waiting, key=lambda req: req.to_prefill)


def _open(req: RequestState, target: Target, reusable: int) -> None:
    context = req.context
    if req.request.max_cached_tokens is not None:
        reusable = min(reusable, req.request.max_cached_tokens)
    req.sequence = target.sequences.open(context.tokens[: req.to_prefill], context.scope, reusable)
    if not req.stats.tokens:
        req.stats.cached_tokens = len(req.sequence.tokens)


def _can_fork_soon(req: RequestState, other: RequestState) -> bool:
    if req.context.scope != other.context.scope:
        return False
    computed = len(other.context.tokens) - other.num_uncomputed_tokens
    return common_length(req.context.tokens, other.context.tokens) - computed >= _WORTH_SHARING
