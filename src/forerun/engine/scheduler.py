"""Which requests run in the next pass, and how much of each prompt."""

from collections.abc import Callable

from forerun.backends.prefixes import common_length
from forerun.engine.job import Job
from forerun.targets.target import Target

MAX_RUNNING = 64
_WORTH_SHARING = 16  # tokens of a common prefix that are worth waiting a pass for


def schedule(
    jobs: list[Job], target: Target, reusable: Callable[[Job], int]
) -> tuple[list[Job], list[tuple[Job, int]]]:
    """Returns the jobs that decode, and those that prefill with their numbers of rows."""
    running = jobs[:MAX_RUNNING]
    decoding = [job for job in running if job.decoding]
    # A long prompt must not stall the replies that are under way.
    budget = target.model.prefill_rows // (4 if decoding else 1)
    prefilling: list[tuple[Job, int]] = []
    for job in running:
        if job.decoding or budget == 0:
            continue
        if job.sequence is None:
            if any(_can_fork_soon(job, other) for other, _ in prefilling):
                continue
            job.sequence = target.sequences.open(job.context.tokens, reusable(job))
            job.stats.cached_tokens = len(job.sequence.tokens)
        # Equal chunks, since a short last one would read all the weights for a few rows.
        chunks = -(-job.unread // budget)
        rows = -(-job.unread // chunks)
        prefilling.append((job, rows))
        budget = budget - rows if chunks == 1 else 0
    return decoding, prefilling


def _can_fork_soon(job: Job, other: Job) -> bool:
    computed = len(other.context.tokens) - other.unread
    return common_length(job.context.tokens, other.context.tokens) - computed >= _WORTH_SHARING
