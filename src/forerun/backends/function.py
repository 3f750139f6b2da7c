"""Runs the user's function as the model. It gets the whole text each time, and returns one of:

- logits as [positions, vocabulary], which lets a call verify a chain of draft tokens;
- several models' logits as [models, positions, vocabulary];
- the next token's probabilities, as a vector or a mapping from ids;
- the text that comes next, which is empty at the end.
"""

import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from forerun.backends.callables import Call, Caller, Tokens
from forerun.backends.model import (
    NO_LOGITS,
    Floats,
    ForwardInput,
    KVSequence,
    Layers,
    Model,
    Output,
    Pending,
)
from forerun.common.errors import ForerunError, log
from forerun.common.validation import MAX_VOCABULARY, whole_number
from forerun.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class StackedOutput(Output):
    stack: list[Floats] = field(default_factory=list)  # each model's logits


class _Text(KVSequence):
    def __init__(self, tokens: list[int]) -> None:
        super().__init__(tokens)
        self.foretold: list[int] = []  # the text and the tokens that the function said would follow

    def _commit(self, path: list[int]) -> None:
        pass

    def fork(self, length: int) -> "_Text":
        return _Text(self.tokens[:length])

    def pages(self) -> dict[Hashable, int]:
        return {}

    def release(self) -> None:
        pass


class FunctionModel(Model):
    backend = "a function"
    weights = "unknown weights"
    bytes_per_token = 0
    context_length = prefill_rows = 1 << 15
    takes_trees = False

    def __init__(
        self,
        function: Callable[[Tokens], Any],
        tokenizer: Tokenizer | None,
        caller: Caller,
        least_width: int = 0,
    ) -> None:
        """Logits must cover at least `least_width` tokens."""
        torch = sys.modules.get("torch")  # without it, this is no torch module
        if torch and isinstance(function, torch.nn.Module):
            function = partial(_run_module, function, threading.Lock())
        self._function, self._tokenizer, self._caller = function, tokenizer, caller
        self._least_width, self._noticed = least_width, False
        self.vocab_size = tokenizer.size if tokenizer else least_width or MAX_VOCABULARY
        self.verifies_drafts = False  # until it has returned logits

    def new_sequence(self) -> KVSequence:
        return _Text([])

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        return [self._start(rows) if rows.num_logits else Output(NO_LOGITS) for rows in batch]

    def _start(self, rows: ForwardInput) -> Output:
        sequence = rows.sequence
        assert isinstance(sequence, _Text)
        tokens = sequence.tokens + sequence.pending + rows.tokens
        known = len(sequence.foretold) > len(tokens) and sequence.foretold[: len(tokens)] == tokens
        if known and rows.num_logits == 1:
            return Output(self._from_probs({sequence.foretold[len(tokens)]: 1.0}))
        call = self._caller.start(self._function, Tokens(tokens, self._tokenizer))
        finish = partial(self._output, call, sequence, tokens, rows.num_logits)
        return Output(NO_LOGITS, pending=Pending([call], finish))

    def _output(self, call: Call, sequence: _Text, tokens: list[int], num_logits: int) -> Output:
        if isinstance(result := call.result(), str):
            sequence.foretold = tokens + self._continuation(tokens, result)
            result = {sequence.foretold[len(tokens)]: 1.0}
        if not isinstance(result, Mapping) and (result := _array(result)).ndim == 3:
            return self._from_logits(result, len(tokens), num_logits)
        if num_logits > 1:
            raise _misfit("logits at first, and now only what comes next")
        if not self._noticed:
            log.warning("the target gives only what comes next, so drafting can gain it no speed")
        self.verifies_drafts, self._noticed = False, True
        return Output(self._from_probs(result))

    def _from_logits(self, logits: Any, positions: int, num_logits: int) -> Output:
        _, rows, width = logits.shape
        if rows != positions:
            raise _misfit(f"{rows} rows of logits for {positions} tokens")
        if width < self._least_width:
            raise _misfit(f"logits for {width} tokens, of a vocabulary of {self._least_width}")
        self.vocab_size, self.verifies_drafts = width, not self._noticed
        stack = [np.array(own[-num_logits:], np.float32, order="C") for own in logits]
        return StackedOutput(stack[0], stack=stack) if stack[1:] else Output(stack[0])

    def _continuation(self, tokens: list[int], text: str) -> list[int]:
        if self._tokenizer is None or self._tokenizer.eos_id is None:
            raise _misfit('text, which needs a tokenizer with an end token, such as "bytes"')
        return self._tokenizer.encode_after(tokens, text) or [self._tokenizer.eos_id]

    def _from_probs(self, given: Any) -> Floats:
        probs = given
        if isinstance(given, Mapping):
            ids = [whole_number("each token id", i, 0, self.vocab_size - 1) for i in given]
            is_known = self.vocab_size < MAX_VOCABULARY
            probs = np.zeros(self.vocab_size if is_known else max(ids, default=0) + 1)
            probs[ids] = list(given.values())
        if not ((probs >= 0).all() and 0 < probs.sum() <= 1.01):
            raise _misfit("a vector that is not probabilities")
        with np.errstate(divide="ignore"):
            return np.log(probs, dtype=np.float32)[None]  # type: ignore[no-any-return]


def _run_module(module: Any, lock: threading.Lock, tokens: Tokens) -> Any:
    """Calls a torch module on a batch of one. Calls take turns, since each one uses every core."""
    import torch

    device = next((each.device for each in module.parameters()), None)
    with lock, torch.no_grad():
        result = module(torch.tensor([list(tokens)], device=device))
    return getattr(result, "logits", result)


def _array(result: Any) -> Any:
    """Returns a vector as it is, and logits as [models, positions, vocabulary]."""
    try:
        array = np.asarray(result.detach().float().cpu() if hasattr(result, "detach") else result)
    except (TypeError, ValueError, RuntimeError):
        array = np.zeros(0)
    array = array[:, 0] if array.ndim == 4 and array.shape[1] == 1 else array  # a batch of one
    if array.ndim not in (1, 2, 3) or array.dtype.kind not in "fiu" or not array.size:
        raise _misfit(f"{result!r:.40}".replace("\n", " "))
    return array[None] if array.ndim == 2 else array


def _misfit(what: str) -> ForerunError:
    return ForerunError(
        f"the target function returned {what}: it should return logits for each position, "
        "the next token's probabilities, or text"
    )
