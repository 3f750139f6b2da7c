"""Drafts with Qwen3.5's layer for multi-token prediction (MTP), which works as an EAGLE head does.

It scores a trimmed vocabulary with the target's output matrix.
"""

import numpy as np

from forerun.backends.model import FINAL, Floats, Model
from forerun.drafters.eagle import EagleDrafter
from forerun.drafters.trimming import TrimmedVocabulary
from forerun.engine.context import Context


class MtpDrafter(EagleDrafter):
    def __init__(self, layer: Model, vocab_size: int) -> None:
        super().__init__(layer, None, (FINAL,), None)
        self._vocabulary = TrimmedVocabulary(vocab_size)

    def release(self, context: Context) -> None:
        try:
            super().release(context)
        finally:
            self._vocabulary.release(context)

    def _inputs(self, context: Context, states: Floats) -> Floats:
        return np.hstack([states, self._vocabulary.clusters(context, len(states))])
