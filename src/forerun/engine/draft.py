"""One request's tree of guesses while it grows, as the drafters see it."""

from collections.abc import Callable

import numpy as np

from forerun.backends.model import Floats
from forerun.engine.drafter import Context, Drafter
from forerun.engine.planner.calibration import Confidences
from forerun.engine.tree import Tree
from forerun.sampling.accept import DRAFT_STREAM
from forerun.sampling.grammar import Grammar, Mask, masked
from forerun.sampling.sampler import Sampler

MAX_NODES = 1024
_CHILDREN_PER_NODE = 6


class Draft:
    """Nodes are numbers. Node 0 stands for the last of `context.tokens`."""

    def __init__(
        self,
        context: Context,
        tree: Tree,
        sampler: Sampler,
        calibrate: Callable[[Confidences], dict[int, float]],
        vocab_size: int,
        max_depth: int,
        draws: bool = False,
        grammar: Grammar | None = None,
    ) -> None:
        self.context = context
        self.frontier: list[int] = []
        self._tree = tree
        self._sampler = sampler
        self._calibrate = calibrate
        self.vocab_size = vocab_size
        self._max_depth = max_depth
        self._draws = draws  # the accept rule wants guesses drawn at random from the drafter
        self._grammar = grammar
        self._masks: dict[int, Mask | None] = {}
        self._drafter = 0
        self._min_path_prob = 0.0
        self._uncalibrated: set[int] = set()

    def path(self, node: int) -> list[int]:
        """The guesses that lead from the context to this node, its own included."""
        return self._tree.path(node)

    def depth(self, node: int) -> int:
        return self._tree.nodes[node].depth

    def token(self, node: int) -> int:
        return self._tree.nodes[node].token

    def parent(self, node: int) -> int:
        return self._tree.nodes[node].parent

    def add(self, parent: int, token: int, confidence: float = 0.5) -> int:
        """Guesses that `token` follows `parent`, and returns its node.

        The confidence is a rough probability; the planner learns what it is really worth.
        """
        nodes = self._tree.nodes
        if not 0 <= parent < len(nodes):
            raise ValueError(f"there is no node {parent!r:.40}")
        if not 0 <= token < self.vocab_size or token != int(token):
            raise ValueError(f"{token!r:.40} is not a token of the target's")
        if not 0 <= confidence <= 1:
            raise ValueError(f"the confidence {confidence!r:.40} is not from 0 to 1")
        if len(nodes) >= MAX_NODES * 2:
            raise ValueError(f"a draft has at most {MAX_NODES * 2} nodes")
        nodes[parent].confidences.setdefault(self._drafter, {})[int(token)] = float(confidence)
        nodes[parent].asked |= 1 << self._drafter
        self._uncalibrated.add(parent)
        return self._tree.child(parent, int(token))

    def add_logits(self, parent: int, logits: Floats) -> list[int]:
        """Guesses from a drafter's logits for the token after `parent`; returns nodes, best first.

        This beats adding the likeliest tokens, because it knows the noise that the target will get.
        """
        logits = np.ascontiguousarray(logits[: self.vocab_size], np.float32)
        logits = masked(logits, self._allowed(parent))
        position = len(self.context.tokens) - self.context.prompt_length
        position += self._tree.nodes[parent].depth
        if not self._draws:
            draft_tokens = self._sampler.draft_tokens(logits, position, _CHILDREN_PER_NODE)
            return [self.add(parent, token, accept_prob) for token, accept_prob in draft_tokens]
        # An end token gets no row, and dropping a guess after drawing it would bias the text.
        logits = logits.copy()
        logits[[token for token in self._tree.end_tokens if token < len(logits)]] = -np.inf
        if not np.isfinite(logits.max()):
            return []
        distribution = self._sampler.distribution(logits)
        node = self.add(parent, self._sampler.draw(distribution, position, DRAFT_STREAM))
        self._tree.nodes[node].drawn_from = distribution
        return [node]

    def wants(self, node: int) -> bool:
        """Whether guesses below this node could still earn their place in the pass."""
        self._settle()
        found = self._tree.nodes[node]
        has_room = found.depth < self._max_depth and len(self._tree.nodes) < MAX_NODES
        return has_room and found.path_prob > self._min_path_prob

    def _open(
        self, index: int, drafter: Drafter, min_path_prob: float, among: list[int] | None = None
    ) -> float:
        """Sets the frontier for a drafter's turn, and returns the most that it could add."""
        self._drafter, self._min_path_prob = index, min_path_prob
        nodes, bit = self._tree.nodes, 1 << index
        candidates = [
            i
            for i in (range(len(nodes)) if among is None else among)
            if nodes[i].depth < drafter.max_depth
            and (i == 0 or not drafter.by_levels or index in nodes[nodes[i].parent].confidences)
        ]
        self.frontier = [
            i
            for i in candidates
            if nodes[i].path_prob > min_path_prob and not nodes[i].asked & bit and self.wants(i)
        ]
        # What other drafters' guesses already earn is not there to be won.
        unclaimed = (
            nodes[i].path_prob - sum(nodes[child].path_prob for child in nodes[i].children.values())
            for i in self.frontier
        )
        return sum(max(path_prob - min_path_prob, 1e-3) for path_prob in unclaimed)

    def _close(self, frontier: list[int]) -> None:
        for node in frontier:
            self._tree.nodes[node].asked |= 1 << self._drafter
        self._settle()

    def _settle(self) -> None:
        while self._uncalibrated:
            parent = self._uncalibrated.pop()
            accept_probs = self._calibrate(self._tree.nodes[parent].confidences)
            if (allowed := self._allowed(parent)) is not None:
                accept_probs = {
                    token: c if allowed[token] else 0.0 for token, c in accept_probs.items()
                }
            self._tree.set_accept_probs(parent, accept_probs)

    def _allowed(self, parent: int) -> Mask | None:
        if self._grammar and parent not in self._masks:
            self._masks[parent] = self._grammar.allowed_after(self.path(parent))
        return self._masks.get(parent)
