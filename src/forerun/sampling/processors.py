"""Logits processors. Each is called once per emitted token, in order, so none ever rolls back."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from forerun.sampling.options import Options

Floats = NDArray[np.float32]

# Takes the prompt and reply so far, and the next token's logits, which it may change in place.
Processor = Callable[[list[int], Floats], Floats]


def processors_for(options: Options, prompt_length: int) -> list[Processor]:
    """Returns the processors for these options, except the repetition penalty."""
    # The target applies that one first, since a jury applies it to each member.
    processors: list[Processor] = []
    if options.logit_bias:
        ids, values = zip(*options.logit_bias.items(), strict=True)
        processors.append(partial(_add_bias, np.array(ids), np.array(values, np.float32)))
    if options.presence_penalty or options.frequency_penalty:
        processors.append(CountPenalty(options, prompt_length))
    return processors


def _add_bias(ids: NDArray[np.intp], values: Floats, tokens: list[int], logits: Floats) -> Floats:
    logits[ids] += values
    return logits


class _Counting:
    def __init__(self, start: int) -> None:
        self._read = start
        self._counts: Counter[int] = Counter()

    def _count(self, tokens: list[int]) -> NDArray[np.intp]:
        """Counts the new tokens, and returns the distinct ids so far."""
        self._counts.update(tokens[self._read :])
        self._read = len(tokens)
        return np.fromiter(self._counts, np.intp, len(self._counts))


class RepetitionPenalty(_Counting):
    """Scales the logit of every token in the prompt or the reply."""

    def __init__(self, penalty: float) -> None:
        super().__init__(start=0)
        self._penalty = penalty

    def __call__(self, tokens: list[int], logits: Floats) -> Floats:
        ids = self._count(tokens)
        logits, seen = logits.copy(), logits[ids]
        logits[ids] = np.where(seen > 0, seen / self._penalty, seen * self._penalty)
        return logits


class CountPenalty(_Counting):
    """Applies the presence and frequency penalties, which count only the reply's tokens."""

    def __init__(self, options: Options, prompt_length: int) -> None:
        super().__init__(start=prompt_length)
        self._presence, self._frequency = options.presence_penalty, options.frequency_penalty

    def __call__(self, tokens: list[int], logits: Floats) -> Floats:
        ids = self._count(tokens)
        counts = np.fromiter(self._counts.values(), np.float32, len(ids))
        logits[ids] -= self._presence + self._frequency * counts
        return logits
