"""Chooses which requests run in the next pass, and how much of each prompt is prefilled."""

from collections.abc import Callable

from forerun.common.prefixes import common_length
from forerun.engine.cache_manager import CacheManager
from forerun.engine.request import RequestState

MAX_RUNNING = 64
_WORTH_SHARING = 16  # tokens of a common prefix that are worth waiting a pass for
_PASSES_PER_TURN = 3
_SCORED_ROWS = 64  # of a prompt in one pass, since each one has logits for the whole vocabulary


def schedule(
    reqs: list[RequestState], cache: CacheManager, reusable: Callable[[RequestState], int]
) -> tuple[list[RequestState], dict[RequestState, int]]:
    """Returns the requests that decode, and those that prefill with their numbers of rows.

    A request starts when its turn comes and its cache fits. With nothing else running it starts
    whatever its size, so every request finishes in the end.
    """
    model, running = cache.target.model, [req for req in reqs if req.sequence]
    decoding = [req for req in running if req.decoding and not req.is_parked]
    waiting = [req for req in reqs if not (req.decoding or req.is_parked)]
    # A long prompt must not stall the replies that are under way.
    budget, full = model.prefill_rows // (4 if decoding else 1), False
    prefilling: dict[RequestState, int] = {}
    for req in _in_turn(waiting):
        if budget == 0:
            break
        if req.sequence is None:
            if full or any(_can_fork_soon(req, other) for other in waiting if other.sequence):
                continue
            if full := bool(running) and not cache.fits(running, req):
                continue
            prompt = req.context.tokens[: req.to_prefill]
            scope, header = req.context.scope, req.context.header_start
            req.sequence = cache.target.open(prompt, scope, reusable(req), header)
            if not req.stats.tokens:
                req.stats.cached_tokens = len(req.sequence.tokens)
            running.append(req)
        # Equal chunks, since a short last one would read all the weights for a few rows.
        chunks = -(-req.to_prefill // budget)
        rows = -(-req.to_prefill // chunks)
        if not model.shares_prefixes:  # a preempted reply is recomputed as it was written
            rows = min(rows, max(1, req.context.prompt_length - len(req.sequence.tokens)))
        if req.is_scoring:  # the last token stays, to be the root of the first tree
            rows = min(rows, req.to_prefill - 1, _SCORED_ROWS if model.verifies_drafts else 1)
        prefilling[req] = rows
        req.prefill_passes += 1
        budget = budget - rows if chunks == 1 else 0
    cache.make_room(running)  # only now, since new requests may have forked idle sequences
    return decoding, prefilling


def _in_turn(waiting: list[RequestState]) -> list[RequestState]:
    """Puts the oldest first, but now and then lets short prompts go ahead of a long one."""
    if not waiting or waiting[0].prefill_passes % _PASSES_PER_TURN < _PASSES_PER_TURN - 1:
        return waiting
    waiting[0].prefill_passes += 1
    return sorted(waiting, key=lambda req: req.to_prefill)


def _can_fork_soon(req: RequestState, other: RequestState) -> bool:
    if req.context.scope != other.context.scope:
        return False
    computed = len(other.context.tokens) - other.num_uncomputed_tokens
    return common_length(req.context.tokens, other.context.tokens) - computed >= _WORTH_SHARING
