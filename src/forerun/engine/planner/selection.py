"""Which of the drafted guesses get a row in the pass."""

from collections.abc import Sequence

from forerun.engine.draft import Draft
from forerun.engine.request import RequestState

_LEAST_VALUE = 0.02


def select(
    drafts: dict[RequestState, Draft], prices: list[float], takes_trees: bool
) -> tuple[dict[RequestState, list[int]], float]:
    """The guesses that earn the most, and the value that another would need to join them.
    `prices` has the cost of the pass, in tokens, for each number of guesses.

    No child is worth more than its parent, so the best n guesses always form trees.
    """
    ranked: list[tuple[float, int, RequestState]] = []
    for req, draft in drafts.items():
        tree = draft._tree
        nodes = range(1, len(tree.nodes)) if takes_trees else tree.best_chain()
        usable = [
            (tree.nodes[i].path_prob, i, req)
            for i in nodes
            if tree.nodes[i].path_prob > _LEAST_VALUE and tree.nodes[i].depth <= draft._max_depth
        ]
        ranked += sorted(usable, key=_by_value)[: req.request.options.max_draft_tokens]
    ranked.sort(key=_by_value)

    # Every size is tried, since costs rise in steps.
    count, best, earned = 0, -prices[0], 0.0
    for size, (path_prob, _, _) in enumerate(ranked[: len(prices) - 1], 1):
        earned += path_prob
        if earned - prices[size] > best:
            count, best = size, earned - prices[size]
    chosen: dict[RequestState, list[int]] = {req: [] for req in drafts}
    for _, node, req in ranked[:count]:
        chosen[req].append(node)

    floors = row_costs(prices[count : count + 9])
    if count:
        floors.append(ranked[count - 1][0])
    return chosen, max(min(floors, default=1.0), _LEAST_VALUE)


def row_costs(curve: Sequence[float]) -> list[float]:
    """The mean cost of a further row, for each number of rows added to the curve's first size."""
    return [(cost - curve[0]) / extra for extra, cost in enumerate(curve[1:], 1)]


def _by_value(draft_token: tuple[float, int, RequestState]) -> tuple[float, int]:
    return -draft_token[0], draft_token[1]


def surplus(drafts: list[Draft], min_path_prob: float) -> float:
    """What the guesses would earn beyond the price of their rows."""
    return sum(
        n.path_prob - min_path_prob
        for draft in drafts
        for n in draft._tree.nodes
        if n.path_prob > min_path_prob
    )
