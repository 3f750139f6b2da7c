"""Runs one call of `generate` on the engine, with one request for each row of the batch.

Rows advance at their own pace. transformers' stopping criteria and streamers expect whole columns,
so they get each column once every row has reached it.
"""

import copy
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from forerun.backends.model import Floats, ForwardInput, KVSequence
from forerun.common.forks import forks_allowed, forks_wait
from forerun.common.prefixes import common_length
from forerun.engine.events import Event
from forerun.engine.loop import Engine
from forerun.engine.request import Request, RequestState
from forerun.hf.caches import sequence_from
from forerun.sampling.options import Options

_PADDING_ROWS = 128  # per pass


class Run:
    def __init__(
        self,
        engine: Engine,
        input_ids: torch.Tensor,
        mask: torch.Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
    ) -> None:
        self.sequences, self.mask = input_ids, mask
        self.scores: list[torch.Tensor] = []  # by column, if they are to be returned
        self.logits: list[torch.Tensor] = []
        self.caches: dict[int, KVSequence] = {}  # by row
        self._engine, self._input_ids = engine, input_ids
        self._criteria, self._config = criteria, config
        self._processors = [_for_row(processors, row) for row in range(len(input_ids))]
        self._temperature = float(config.temperature or 1.0) if config.do_sample else 0.0
        self._unfinished = torch.ones(len(input_ids), dtype=torch.bool, device=input_ids.device)
        self._failure: Exception | None = None
        self._streamer: Any = None
        # As in transformers, a row that has stopped is padded only if there is an end token.
        ends = [
            criterion.eos_token_id for criterion in criteria if hasattr(criterion, "eos_token_id")
        ]
        self._pads = bool(ends)
        self._end_tokens = frozenset(token for ids in ends for token in ids.flatten().tolist())
        self.requests = [self._request_state(row) for row in range(len(input_ids))]

    def finish(self, cache: Any, streamer: Any) -> None:
        target, self._streamer = self._engine.target, streamer
        for row, req in enumerate(self.requests):
            self._engine.submit(req)
            if cache is not None and cache.get_seq_length():
                req.sequence = sequence_from(cache, row, self._input_ids, self.mask, target.model)
                req.stats.cached_tokens = len(req.sequence.tokens)
                self._engine.cache.target.adopt(req.sequence)
        while self._unfinished.any() and self._engine.requests:
            with forks_wait():
                self._engine.step()
            if self._failure:
                raise self._failure
            self._catch_up()
            for req, unfinished in zip(self.requests, self._unfinished.tolist(), strict=True):
                if not unfinished and (self._pads or not self._unfinished.any()):
                    self._engine.cancel(req)

    def read_padding(self) -> None:
        """Feeds padding to finished rows, so that their scores and KV cache match transformers'."""
        model, start = self._engine.target.model, self._input_ids.shape[1]
        for row, req in enumerate(self.requests):
            tokens = req.request.prompt + self.sequences[row, start:-1].tolist()
            known = common_length(self.caches[row].tokens, tokens)
            if known == len(tokens):
                continue
            ended, sequence = self.caches[row], self.caches[row].fork(known)
            self.caches[row] = sequence
            ended.release()
            while (at := len(sequence.tokens)) < len(tokens):
                chunk = tokens[at : at + _PADDING_ROWS]
                (output,) = model.forward([ForwardInput.chain(sequence, chunk, len(chunk))])
                sequence.commit(list(range(len(chunk))))
                for end, logits in enumerate(output.logits, at + 1):
                    self._process(row, len(req.request.prompt), tokens[:end], logits)

    def close(self) -> None:
        for req in self.requests:
            with suppress(Exception):  # after a pass that failed, its cache may be half written
                self._engine.cancel(req)
        for sequence in self.caches.values():
            sequence.release()
        self._engine.cache.target.clear()  # the weights may change before the next call

    def _request_state(self, row: int) -> RequestState:
        prompt = self._input_ids[row][self.mask[row]].tolist()
        limit = self._config.max_length - self._input_ids.shape[1]
        seed = int(torch.randint(2**31, ())) if self._config.do_sample else 0
        request = Request(
            prompt,
            Options(max_tokens=limit, temperature=self._temperature, seed=seed),
            self._end_tokens,
            processors=(partial(self._process_in_turn, row, len(prompt)),),
            before_release=partial(self._hold_cache, row),
        )
        return RequestState(request, self._listen, len(prompt) + limit)

    def _listen(self, event: Event | Exception) -> None:
        if isinstance(event, Exception):
            self._failure = event

    def _hold_cache(self, row: int, sequence: KVSequence) -> None:
        self.caches[row] = sequence.fork(len(sequence.tokens))

    def _process_in_turn(
        self, row: int, prompt_length: int, tokens: list[int], logits: Floats
    ) -> Floats:
        """Runs the processors once the criteria and the streamer have seen all earlier tokens."""
        # A user's processor may share state with them. Only a batch of one row can have one.
        with forks_allowed():
            if len(self.requests) == 1:
                self._catch_up()
                if not self._unfinished.any():
                    return logits
            return self._process(row, prompt_length, tokens, logits)

    def _catch_up(self) -> None:
        while self._unfinished.any() and (column := self._next_column()) is not None:
            self._append(column)

    def _process(self, row: int, prompt_length: int, tokens: list[int], logits: Floats) -> Floats:
        config, reply = self._config, self._input_ids.new_tensor(tokens[prompt_length:])
        scores = torch.from_numpy(logits)[None].to(reply.device)
        if config.return_dict_in_generate and config.output_logits:
            self._record(self.logits, row, len(reply), scores)
        scores = self._processors[row](torch.cat([self._input_ids[row], reply])[None], scores)
        if config.return_dict_in_generate and config.output_scores:
            self._record(self.scores, row, len(reply), scores)
        # The processors have divided by the temperature. Our sampler does too, since the drafters
        # need to know it.
        return (scores[0].float() * (self._temperature or 1.0)).cpu().numpy()  # type: ignore[no-any-return]

    def _record(self, table: list[torch.Tensor], row: int, column: int, of: torch.Tensor) -> None:
        if column == len(table):
            table.append(of.new_zeros(len(self._input_ids), of.shape[1]))
        table[column][row] = of[0]

    def _next_column(self) -> list[int] | None:
        index, column = self.sequences.shape[1] - self._input_ids.shape[1], []
        for req, unfinished in zip(self.requests, self._unfinished.tolist(), strict=True):
            if self._pads and not unfinished:
                column.append(int(self._config._pad_token_tensor))
            elif index < req.stats.tokens:
                column.append(req.context.tokens[req.context.prompt_length + index])
            else:
                return None
        return column

    def _append(self, column: list[int]) -> None:
        tokens = self.sequences.new_tensor(column)
        self.sequences = torch.cat([self.sequences, tokens[:, None]], dim=1)
        if self._streamer is not None:
            self._streamer.put(tokens.cpu())
        scores = tuple(self.scores[: self.sequences.shape[1] - self._input_ids.shape[1]])
        self._unfinished &= ~self._criteria(self.sequences, scores or None)


def _for_row(processors: Any, row: int) -> Any:
    """Returns one row's processors. The repetition penalty holds every row's padding length."""
    own = copy.copy(processors)
    for index, processor in enumerate(processors):
        lengths = getattr(processor, "prompt_ignore_length", None)
        if isinstance(lengths, torch.Tensor) and len(lengths) > 1:
            own[index] = copy.copy(processor)
            own[index].prompt_ignore_length = lengths[row : row + 1]
    return own
