"""Chooses the tokens that a drafter scores with the target's output matrix.

That matrix can be several times the drafter's own size. So a drafter reads only the rows of
frequent tokens, of special tokens, and of the context's neighbours.
"""

from dataclasses import dataclass, field

import numpy as np

from forerun.backends.model import Floats
from forerun.engine.context import Context
from forerun.models.own_drafter_graphs import CLUSTER_SIZE, cluster_count

FREQUENT_TOKENS = 65536  # a BPE vocabulary starts with them
SPECIAL_TOKENS = 512  # and ends with these
# Neighbours in the vocabulary are mostly of one script, and about as frequent in it.
MOST_RARE_CLUSTERS = 256


@dataclass
class _Choice:
    chosen: Floats  # by cluster: 0, or -inf if it gets no logits
    rare: dict[int, None] = field(default_factory=dict)  # chosen for this context, oldest first
    read: int = 0  # of the context's tokens


class TrimmedVocabulary:
    def __init__(self, vocab_size: int) -> None:
        self._always = np.zeros(cluster_count(vocab_size), np.float32)
        special = max(0, vocab_size - SPECIAL_TOKENS)
        self._always[FREQUENT_TOKENS // CLUSTER_SIZE : special // CLUSTER_SIZE] = -np.inf
        self._choices: dict[Context, _Choice] = {}

    def clusters(self, context: Context, rows: int) -> Floats:
        """Returns for each of these rows a value per cluster: 0, or -inf if it gets no logits."""
        own = self._choices.get(context) or _Choice(self._always.copy())
        for cluster in (token // CLUSTER_SIZE for token in context.tokens[own.read :]):
            if self._always[cluster]:
                own.rare[cluster], own.chosen[cluster] = own.rare.pop(cluster, None), 0
            if len(own.rare) > MOST_RARE_CLUSTERS:
                del own.rare[oldest := next(iter(own.rare))]
                own.chosen[oldest] = -np.inf
        own.read, self._choices[context] = len(context.tokens), own
        return np.tile(own.chosen, (rows, 1))

    def release(self, context: Context) -> None:
        self._choices.pop(context, None)
