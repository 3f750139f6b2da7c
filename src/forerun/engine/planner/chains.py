"""Drafts chains without pricing them: those of a fixed length, and those that are only shown."""

from collections.abc import Callable

from forerun.engine.drafter_runner import DrafterRunner
from forerun.engine.planner.selection import Chosen, Drafts, PlannedDraft, take_turn
from forerun.engine.request import RequestState


def grow_chains(
    drafters: DrafterRunner,
    drafts: Drafts,
    is_ready: Callable[[int, RequestState], bool],
    min_path_prob: float = 0.0,
    interrupted: Callable[[], bool] = lambda: False,
) -> Chosen:
    """Returns for each request a chain from the first drafter that has anything to propose.

    `is_ready` gets a drafter's index, and may have it catch up.
    """

    def grows(index: int, draft: PlannedDraft) -> bool:
        drafter, leaf = drafters.all[index], draft.tree.best_chain()[-1:] or [0]
        serves = drafters.serves(index, draft.context)
        return serves and bool(draft.start_turn(index, drafter, min_path_prob, leaf))

    for index in range(len(drafters.all)):
        growing = [
            draft
            for req, draft in drafts.items()
            if draft.max_depth and not draft.tree.nodes[0].children and is_ready(index, req)
        ]
        while growing := [draft for draft in growing if grows(index, draft)]:
            take_turn(drafters, index, growing)
            if interrupted():
                break
    return {req: draft.tree.best_chain()[: draft.max_depth] for req, draft in drafts.items()}
