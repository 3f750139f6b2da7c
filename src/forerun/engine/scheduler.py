"""Which requests run in the next pass, and how much of each prompt."""

from collections.abc import Callable

from forerun.backends.prefix_cache import common_length
from forerun.engine.request import Job
from forerun.engine.target import Target

MAX_RUNNING = 64
_WORTH_SHARING = 16  # tokens of a common prefix that are worth waiting a pass for
_PASSES_PER_TURN = 3
_ROOM_TO_GROW = 128  # tokens: a request that started without it would soon be evicted
_ROOM_FOR_A_PASS = 64  # tokens: a tree's rows, and the rest of a page


def admit(jobs: list[Job], bytes_per_token: int, budget: float) -> tuple[list[Job], float]:
    """The oldest jobs whose caches fit the budget, and the bytes that they leave.

    The first runs whatever its size, so every job finishes in the end.
    """
    for index, job in enumerate(jobs):
        needed = (len(job.context.tokens) + _ROOM_FOR_A_PASS) * bytes_per_token
        growth = 0 if job.sequence else min(job.remaining, _ROOM_TO_GROW) * bytes_per_token
        if index and needed + growth > budget:
            return jobs[:index], budget
        budget -= needed
    return jobs, budget


def schedule(
    running: list[Job], target: Target, reusable: Callable[[Job], int]
) -> tuple[list[Job], list[tuple[Job, int]]]:
    """Returns the jobs that decode, and those that prefill with their numbers of rows."""
    decoding = [job for job in running if job.decoding]
    # A long prompt must not stall the replies that are under way.
    budget = target.model.prefill_rows // (4 if decoding else 1)
    prefilling: list[tuple[Job, int]] = []
    waiting = [job for job in running if not job.decoding]
    for job in _in_turn(waiting):
        if budget == 0:
            break
        if job.sequence is None:
            if any(_can_fork_soon(job, other) for other in waiting if other.sequence):
                continue
            _open(job, target, reusable(job))
        # Equal chunks, since a short last one would read all the weights for a few rows.
        chunks = -(-job.to_prefill // budget)
        rows = -(-job.to_prefill // chunks)
        if not target.model.shares_prefixes:  # an evicted reply is read as it was written
            rows = min(
                rows, max(1, job.context.prompt_length - len(job.context.tokens) + job.unread)
            )
        prefilling.append((job, rows))
        job.prefill_passes += 1
        budget = budget - rows if chunks == 1 else 0
    return decoding, prefilling


def _in_turn(waiting: list[Job]) -> list[Job]:
    """The oldest first. But now and then a long prompt lets the short ones behind it go ahead."""
    if not waiting or waiting[0].prefill_passes % _PASSES_PER_TURN < _PASSES_PER_TURN - 1:
        return waiting
    waiting[0].prefill_passes += 1
    return sorted(waiting, key=lambda job: job.to_prefill)


def _open(job: Job, target: Target, reusable: int) -> None:
    context = job.context
    job.sequence = target.sequences.open(context.tokens[: job.to_prefill], context.scope, reusable)
    if not job.stats.tokens:
        job.stats.cached_tokens = len(job.sequence.tokens)


def _can_fork_soon(job: Job, other: Job) -> bool:
    if job.context.scope != other.context.scope:
        return False
    computed = len(other.context.tokens) - other.unread
    return common_length(job.context.tokens, other.context.tokens) - computed >= _WORTH_SHARING
