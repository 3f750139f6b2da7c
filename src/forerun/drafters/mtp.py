"""Drafts with Qwen3.5's layer for multi-token prediction (MTP), which works as an EAGLE head does.

It scores tokens with the target's output matrix, which is several times the layer's own size. So it
reads only the rows of frequent tokens, of special tokens, and of the context's neighbours.
"""

from dataclasses import dataclass, field

import numpy as np

from forerun.backends.model import FINAL, Floats, Model
from forerun.drafters.eagle import EagleDrafter
from forerun.engine.context import Context
from forerun.models.own_drafter_graphs import MTP_CLUSTER, mtp_clusters

FREQUENT_TOKENS = 65536  # a BPE vocabulary starts with them
SPECIAL_TOKENS = 512  # and ends with these
# Neighbours in the vocabulary are mostly of one script, and about as frequent in it.
MOST_RARE_CLUSTERS = 256


@dataclass
class _Vocabulary:
    chosen: Floats  # by cluster: 0, or -inf if it gets no logits
    rare: dict[int, None] = field(default_factory=dict)  # chosen for this context, oldest first
    read: int = 0  # of the context's tokens


class MtpDrafter(EagleDrafter):
    def __init__(self, layer: Model, vocab_size: int) -> None:
        super().__init__(layer, None, (FINAL,), None)
        self._always = np.zeros(mtp_clusters(vocab_size), np.float32)
        special = max(0, vocab_size - SPECIAL_TOKENS)
        self._always[FREQUENT_TOKENS // MTP_CLUSTER : special // MTP_CLUSTER] = -np.inf
        self._vocabularies: dict[Context, _Vocabulary] = {}

    def release(self, context: Context) -> None:
        try:
            super().release(context)
        finally:
            self._vocabularies.pop(context, None)

    def _inputs(self, context: Context, states: Floats) -> Floats:
        own = self._vocabularies.get(context) or _Vocabulary(self._always.copy())
        for cluster in (token // MTP_CLUSTER for token in context.tokens[own.read :]):
            if self._always[cluster]:
                own.rare[cluster], own.chosen[cluster] = own.rare.pop(cluster, None), 0
            if len(own.rare) > MOST_RARE_CLUSTERS:
                del own.rare[oldest := next(iter(own.rare))]
                own.chosen[oldest] = -np.inf
        own.read, self._vocabularies[context] = len(context.tokens), own
        return np.hstack([states, np.broadcast_to(own.chosen, (len(states), len(own.chosen)))])
