"""Chooses the nodes that drafters may extend, and those that the pass verifies."""

from collections.abc import Sequence

from forerun.backends.model import KVSequence
from forerun.engine.draft import Draft
from forerun.engine.drafter import Drafter
from forerun.engine.drafter_runner import DrafterRunner
from forerun.engine.planner.settings import Settings
from forerun.engine.request import RequestState
from forerun.engine.tree import Tree

_LEAST_GAIN = 1e-3  # so that a frontier is never taken for an empty one


class PlannedDraft(Draft):
    """A draft with the methods that the planner needs and users' drafters do not."""

    @property
    def tree(self) -> Tree:
        return self._tree

    @property
    def target_sequence(self) -> KVSequence:
        """The target's KV cache, which has all of the context but the root."""
        assert self._target_sequence
        return self._target_sequence

    @property
    def max_depth(self) -> int:
        return self._max_depth

    def start_turn(
        self, index: int, drafter: Drafter, min_path_prob: float, among: Sequence[int] = ()
    ) -> float:
        """Sets the frontier for a drafter's call, and returns the most tokens it could gain."""
        self._drafter, self._min_path_prob = index, min_path_prob
        nodes = self._tree.nodes
        self.frontier = [
            i
            for i in among or range(len(nodes))
            if nodes[i].path_prob > min_path_prob
            and not nodes[i].asked & 1 << index
            and nodes[i].depth < drafter.max_depth
            and (i == 0 or not drafter.by_levels or index in nodes[nodes[i].parent].confidences)
            and self.wants(i)
        ]
        # What other drafters' tokens already gain is not there to be won.
        unclaimed = (
            nodes[i].path_prob - sum(nodes[child].path_prob for child in nodes[i].children.values())
            for i in self.frontier
        )
        return sum(max(prob - min_path_prob, _LEAST_GAIN) for prob in unclaimed)

    def end_turn(self, frontier: list[int]) -> None:
        for node in frontier:
            self._tree.nodes[node].asked |= 1 << self._drafter
        self._settle()

    def candidates(self, takes_trees: bool, min_path_prob: float) -> list[tuple[float, int]]:
        """Returns the nodes that may get a row, each with its negated path_prob, best first."""
        nodes = self._tree.nodes
        return sorted(
            (-nodes[i].path_prob, i)
            for i in (range(1, len(nodes)) if takes_trees else self._tree.best_chain())
            if nodes[i].path_prob > min_path_prob and nodes[i].depth <= self._max_depth
        )

    def surplus(self, min_path_prob: float) -> float:
        """Returns the tokens that its nodes would gain beyond the price of their rows."""
        return sum(max(node.path_prob - min_path_prob, 0.0) for node in self._tree.nodes)


Drafts = dict[RequestState, PlannedDraft]
Chosen = dict[RequestState, list[int]]


def take_turn(drafters: DrafterRunner, index: int, drafts: list[PlannedDraft]) -> None:
    """Has a drafter extend these drafts, whose frontiers `start_turn` has set."""
    frontiers = [list(draft.frontier) for draft in drafts]
    drafters.propose(index, drafts)
    for draft, frontier in zip(drafts, frontiers, strict=True):
        draft.end_turn(frontier)


def select(
    drafts: Drafts, prices: list[float], takes_trees: bool, settings: Settings
) -> tuple[Chosen, float]:
    """Returns the k best nodes, for the k that maximises Σ path_prob - prices[k].

    It also returns the path_prob that a further node would need to join them. No child is likelier
    than its parent, so the best nodes always form trees.
    """
    ranked: list[tuple[float, int, RequestState]] = []
    for req, draft in drafts.items():
        own = draft.candidates(takes_trees, settings.min_path_prob)
        ranked += [(*node, req) for node in own[: req.request.options.max_draft_tokens]]
    ranked.sort(key=lambda entry: entry[:2])

    # Every size is tried, since costs rise in steps. In a batch that arithmetic limits, this
    # overrates a token a little: it only ends one reply early, leaving the last passes half empty.
    count, best, gained = 0, -prices[0], 0.0
    for size, (negated, _, _) in enumerate(ranked[: len(prices) - 1], 1):
        gained -= negated
        if gained - prices[size] > best:
            count, best = size, gained - prices[size]
    chosen: Chosen = {req: [] for req in drafts}
    for _, node, req in ranked[:count]:
        chosen[req].append(node)
    needed = min(row_price(prices, count, settings), -ranked[count - 1][0] if count else 1.0)
    return chosen, max(needed, settings.min_path_prob)


def expected_gain(drafts: Drafts, chosen: Chosen) -> float:
    """Returns how many of the chosen draft tokens are expected to be accepted."""
    return sum(drafts[req].tree.nodes[i].path_prob for req, nodes in chosen.items() for i in nodes)


def row_price(curve: Sequence[float], rows: int, settings: Settings) -> float:
    """Returns the least mean cost of a further row, for a pass that has this many."""
    ahead = enumerate(curve[rows + 1 : rows + 1 + settings.rows_ahead], 1)
    return min(((cost - curve[rows]) / extra for extra, cost in ahead), default=1.0)
