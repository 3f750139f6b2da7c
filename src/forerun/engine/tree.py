"""Trees of draft tokens. Node 0 is the root: the last emitted token, not yet in the KV cache."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from forerun.sampling.accept import DraftToken
from forerun.sampling.sampler import Distribution

Confidences = dict[int, dict[int, float]]  # drafter: token: confidence


@dataclass(slots=True)
class Node:
    token: int
    parent: int
    depth: int
    accept_prob: float = 1.0  # that this token is accepted, given that its parent is
    path_prob: float = 1.0  # that the whole path to it is accepted, which gains one token
    children: dict[int, int] = field(default_factory=dict)  # token: node
    confidences: Confidences = field(default_factory=dict)  # in the children
    asked: int = 0  # a bit for each drafter that has had its say on the children
    drawn_from: Distribution | None = None


class Tree:
    def __init__(self, root: int, end_tokens: frozenset[int] = frozenset()) -> None:
        self.nodes = [Node(root, -1, 0)]
        self.end_tokens = end_tokens

    def child(self, parent: int, token: int) -> int:
        """Finds or adds a child. Equal tokens from different drafters are one node."""
        above = self.nodes[parent]
        if token not in above.children:
            above.children[token] = len(self.nodes)
            self.nodes.append(Node(token, parent, above.depth + 1))
        return above.children[token]

    def path(self, node: int) -> list[int]:
        """Returns the tokens after the root, down to this node's."""
        tokens = []
        while node > 0:
            tokens.append(self.nodes[node].token)
            node = self.nodes[node].parent
        return tokens[::-1]

    def set_accept_probs(self, parent: int, accept_probs: dict[int, float]) -> None:
        above = self.nodes[parent]
        for token, accept_prob in accept_probs.items():
            self.nodes[above.children[token]].accept_prob = accept_prob
        stale = list(above.children.values())
        while stale:
            node = self.nodes[stale.pop()]
            # Drafting an end token gains nothing: nothing follows it that a row could tell.
            ends = node.token in self.end_tokens
            node.path_prob = 0.0 if ends else self.nodes[node.parent].path_prob * node.accept_prob
            stale += node.children.values()

    def best_chain(self) -> list[int]:
        """Returns the nodes that are reached by always following the likeliest child."""
        chain, children = [], self.nodes[0].children
        while children:
            best = max(children.values(), key=lambda child: self.nodes[child].path_prob)
            if self.nodes[best].path_prob == 0:
                break
            chain.append(best)
            children = self.nodes[best].children
        return chain


class VerifyTree:
    """The part of a tree that a pass verifies, as rows. Row 0 is the root.

    Rows run depth first and best first, so that the likeliest path needs no moving in the cache.
    """

    def __init__(self, tree: Tree, chosen: Iterable[int] = ()) -> None:
        self.tree = tree
        self.nodes: list[int] = []  # each row's node
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.children: list[dict[int, int]] = []  # token: row, best first
        included, stack = set(chosen), [(0, -1)]
        while stack:
            index, parent = stack.pop()
            node, row = tree.nodes[index], len(self.nodes)
            self.nodes.append(index)
            self.tokens.append(node.token)
            self.parents.append(parent)
            self.children.append({})
            if row:
                self.children[parent][node.token] = row
            below = [child for child in node.children.values() if child in included]
            below.sort(key=lambda child: tree.nodes[child].path_prob)
            stack += [(child, row) for child in below]

    def best_draft_token(self, row: int) -> DraftToken | None:
        if not self.children[row]:
            return None
        node = self.tree.nodes[self.nodes[row + 1]]
        return DraftToken(node.token, node.drawn_from)

    def best_draft_tokens(self) -> list[int]:
        leaf = next(row for row, below in enumerate(self.children) if not below)
        return self.tokens[1 : leaf + 1]

    def size_of(self, row: int) -> int:
        """Counts the rows in this row's subtree."""
        return 1 + sum(self.size_of(child) for child in self.children[row].values())
