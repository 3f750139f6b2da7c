"""Runs the user's function as the model. It gets the whole text each time, and returns one of:

- logits for each position, as [positions, vocabulary], which lets a call verify a chain of draft
tokens; - the next token's probabilities, as a vector or a mapping from ids; - the text that comes
next, which is empty at the end.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from forerun.backends.callables import Caller, Tokens
from forerun.backends.model import Floats, ForwardInput, KVSequence, Layers, Model, Output
from forerun.common.errors import ForerunError, log
from forerun.common.validation import MAX_VOCABULARY, whole_number
from forerun.tokenizer.tokenizer import Tokenizer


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
        self, function: Callable[[Tokens], Any], tokenizer: Tokenizer | None, caller: Caller
    ) -> None:
        self._function, self._tokenizer, self._caller = function, tokenizer, caller
        self.vocab_size = tokenizer.size if tokenizer else MAX_VOCABULARY

    def new_sequence(self) -> KVSequence:
        return _Text([])

    def _forward(self, batch: list[ForwardInput], hidden_state_layers: Layers) -> list[Output]:
        outputs, nothing = [], np.zeros((0, 0), np.float32)
        for rows in batch:
            try:
                outputs.append(Output(self._logits(rows) if rows.num_logits else nothing))
            except Exception as error:
                outputs.append(Output(nothing, failure=error))
        return outputs

    def _logits(self, rows: ForwardInput) -> Floats:
        sequence = rows.sequence
        assert isinstance(sequence, _Text)
        tokens = sequence.tokens + sequence.pending + rows.tokens
        if len(sequence.foretold) > len(tokens) and sequence.foretold[: len(tokens)] == tokens:
            return self._from_chances({sequence.foretold[len(tokens)]: 1.0})
        result = self._caller.call(self._function, Tokens(tokens, self._tokenizer))
        if isinstance(result, str):
            sequence.foretold = tokens + self._continuation(tokens, result)
            result = {sequence.foretold[len(tokens)]: 1.0}
        if not isinstance(result, Mapping):
            result = _array(result)
            if result.ndim == 2:
                if len(result) != len(tokens):
                    raise _misfit(f"{len(result)} rows of logits for {len(tokens)} tokens")
                self.vocab_size = result.shape[1]
                return np.ascontiguousarray(result[-rows.num_logits :], np.float32)
        if rows.num_logits > 1:
            raise _misfit("logits at first, and now only what comes next")
        if self.verifies_drafts:
            self.verifies_drafts = False
            log.warning("the target gives only what comes next, so drafting can gain it no speed")
        return self._from_chances(result)

    def _continuation(self, tokens: list[int], text: str) -> list[int]:
        if self._tokenizer is None or self._tokenizer.eos_id is None:
            raise _misfit('text, which needs a tokenizer with an end token, such as "bytes"')
        return self._tokenizer.encode_after(tokens, text) or [self._tokenizer.eos_id]

    def _from_chances(self, given: Any) -> Floats:
        chances = given
        if isinstance(given, Mapping):
            ids = [whole_number("each token id", i, 0, self.vocab_size - 1) for i in given]
            chances = np.zeros(self.vocab_size if self._tokenizer else max(ids, default=0) + 1)
            chances[ids] = list(given.values())
        if not ((chances >= 0).all() and 0 < chances.sum() <= 1.01):
            raise _misfit("a vector that is not probabilities")
        with np.errstate(divide="ignore"):
            return np.log(chances, dtype=np.float32)[None]  # type: ignore[no-any-return]


def _array(result: Any) -> Any:
    try:
        array = np.asarray(result.detach().float().cpu() if hasattr(result, "detach") else result)
    except (TypeError, ValueError):
        array = np.zeros(0)
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.ndim not in (1, 2) or array.dtype.kind not in "fiu" or not array.size:
        raise _misfit(f"{result!r:.40}".replace("\n", " "))
    return array


def _misfit(what: str) -> ForerunError:
    return ForerunError(
        f"the target function returned {what}: it should return logits for each position, "
        "the next token's probabilities, or text"
    )
