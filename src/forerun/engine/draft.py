"""One request's tree of draft tokens, as the drafters see it while it grows."""

import math
from collections.abc import Callable

import numpy as np

from forerun.backends.logits import Candidates, DraftLogits, top_k, whole_row
from forerun.engine.request import RequestState
from forerun.engine.tree import Confidences, Tree
from forerun.sampling.accept import DRAFT_STREAM
from forerun.sampling.grammar import Mask, masked

MAX_NODES = 1024
_CHILDREN_PER_NODE = 6

Calibrate = Callable[[Confidences], dict[int, float]]  # to each token's acceptance probability


class Draft:
    """A tree that all drafters add to. Nodes are numbers, and 0 is the last of `context.tokens`."""

    def __init__(
        self, req: RequestState, calibrate: Calibrate, vocab_size: int, depth: int
    ) -> None:
        self.context, self.vocab_size = req.context, vocab_size
        self.frontier: list[int] = []
        self.patience_s = math.inf  # how long it is worth waiting for draft tokens from elsewhere
        self._tree = Tree(req.context.tokens[-1], req.request.end_tokens)
        self._sampler, self._grammar = req.sampler, req.grammar
        self._target_sequence = req.sequence
        self._calibrate, self._max_depth = calibrate, depth
        self._draws = req.request.options.accept == "rejection"  # which needs random draft tokens
        self._masks: dict[int, Mask | None] = {}
        self._drafter = 0
        self._min_path_prob = 0.0
        self._uncalibrated: set[int] = set()

    def path(self, node: int) -> list[int]:
        """Returns the draft tokens that lead from the context to this node, its own included."""
        return self._tree.path(node)

    def depth(self, node: int) -> int:
        return self._tree.nodes[node].depth

    def token(self, node: int) -> int:
        return self._tree.nodes[node].token

    def parent(self, node: int) -> int:
        return self._tree.nodes[node].parent

    def add(self, parent: int, token: int, confidence: float = 0.5) -> int:
        """Proposes that `token` follows `parent`, and returns its node.

        The confidence is a rough probability; the planner learns what it is really worth.
        """
        nodes = self._tree.nodes
        if not 0 <= parent < len(nodes):
            raise ValueError(f"there is no node {parent!r:.40}")
        if isinstance(token, str) or not 0 <= token < self.vocab_size or token != int(token):
            raise ValueError(f"{token!r:.40} is not one of the target's token ids")
        if not 0 <= confidence <= 1:
            raise ValueError(f"the confidence {confidence!r:.40} is not from 0 to 1")
        if len(nodes) >= MAX_NODES * 2:
            raise ValueError(f"a draft has at most {MAX_NODES * 2} nodes")
        nodes[parent].confidences.setdefault(self._drafter, {})[int(token)] = float(confidence)
        nodes[parent].asked |= 1 << self._drafter
        self._uncalibrated.add(parent)
        return self._tree.child(parent, int(token))

    def add_logits(self, parent: int, logits: DraftLogits) -> list[int]:
        """Proposes tokens after `parent` from a drafter's logits. Returns their nodes, best first.

        This beats adding the likeliest tokens, because it knows the noise that the target will get.
        """
        allowed = self._allowed(parent)
        # A grammar may allow none of the candidates, and a random draw needs all tokens.
        if isinstance(logits, Candidates) and allowed is None and not self._draws:
            logits = logits.below(self.vocab_size)
        else:
            logits = np.ascontiguousarray(whole_row(logits)[: self.vocab_size], np.float32)
            logits = masked(logits, allowed)
        position = len(self.context.tokens) - self.context.prompt_length
        position += self._tree.nodes[parent].depth
        if not self._draws:
            ids, values = top_k(logits, self._sampler.draft_candidates)
            draft_tokens = self._sampler.draft_tokens(ids, values, position, _CHILDREN_PER_NODE)
            return [self.add(parent, token, accept_prob) for token, accept_prob in draft_tokens]
        # An end token gets no row, and dropping a token after drawing it would bias the text.
        logits = whole_row(logits).copy()
        logits[[token for token in self._tree.end_tokens if token < len(logits)]] = -np.inf
        if not np.isfinite(logits.max()):
            return []
        distribution = self._sampler.distribution(logits)
        node = self.add(parent, self._sampler.draw(distribution, position, DRAFT_STREAM))
        self._tree.nodes[node].drawn_from = distribution
        return [node]

    def wants(self, node: int) -> bool:
        """Returns whether draft tokens below this node could still earn a row in the pass."""
        self._settle()
        found = self._tree.nodes[node]
        has_room = found.depth < self._max_depth and len(self._tree.nodes) < MAX_NODES
        return has_room and found.path_prob > self._min_path_prob

    def _settle(self) -> None:
        while self._uncalibrated:
            parent = self._uncalibrated.pop()
            probs = self._calibrate(self._tree.nodes[parent].confidences)
            if (allowed := self._allowed(parent)) is not None:
                probs = {token: c if allowed[token] else 0.0 for token, c in probs.items()}
            self._tree.set_accept_probs(parent, probs)

    def _allowed(self, parent: int) -> Mask | None:
        if self._grammar and parent not in self._masks:
            self._masks[parent] = self._grammar.allowed_after(self.path(parent))
        return self._masks.get(parent)
