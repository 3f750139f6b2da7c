"""Distils the target into a head, which learns the target's whole distribution at each depth."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from forerun.backends.model import Model
from forerun.backends.torch.evaluation import Feed, evaluate, masked_attention
from forerun.formats.config import Config
from forerun.models.head_graphs import TargetShape, design_of
from forerun.models.operations import Attend
from forerun.training.corpus import Batch, Corpus, Text, batches, collate
from forerun.training.heads import DEPTH, TrainableHead
from forerun.training.muon import Muon

Tensor = torch.Tensor

BATCH_ROWS = 2048
_WARMUP_STEPS = 10
_DEPTH_WEIGHT = 0.7
_DEEPER_SHARE = 0.3  # of the positions, from which a step goes on past the first depth
_TEACHER_TEMPERATURE = 0.7
# The head also learns the target's final hidden state, which says far more than its logits do.
_STATE_WEIGHT = 8.0
# A step scores only the commonest tokens, the batch's own, and a few at random.
_COMMON_TOKENS, _RANDOM_TOKENS = 2048, 256


class Trainer:
    def __init__(
        self,
        kind: str,
        head_type: type[TrainableHead],
        target: Model,
        corpus: Corpus,
        device: str,
        seed: int,
    ) -> None:
        self.steps = 0
        self.seconds = 0.0
        self.best_score = -1.0
        self._corpus, self._device, self._seed = corpus, device, seed
        self._cap = target.logit_cap
        shape = TargetShape(target.vocab_size, target.hidden_size, target.layers)
        tokens = torch.cat([text.tokens for text in corpus.training])
        counts = torch.bincount(tokens, minlength=target.vocab_size)
        self._common = counts.topk(min(_COMMON_TOKENS, len(counts))).indices.to(device)
        sample = torch.cat([text.states[text.prompt_length :] for text in corpus.training[:32]])
        sizes = sample.float().square().mean(0).sqrt().view(-1, target.hidden_size)
        scales = sizes.maximum(sizes.median(dim=1, keepdim=True).values).flatten()
        embedding, output = (torch.from_numpy(t.floats()).to(device) for t in target.tables())
        output = output if target.logit_scale == 1 else output * target.logit_scale
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            head = head_type(shape, (embedding, output), scales, counts)
        self.head = head.to(device)
        self.best = copy.deepcopy(head.state_dict())
        # The graphs stop at a hidden state, to which the target's output matrix is applied here.
        names, shape = head.tensors(self._common[:1]), replace(shape, vocab_size=shape.hidden_size)
        self._design = design_of(kind, Config(kind, head.config(shape, "")), names, shape)
        self._autocast = torch.autocast(
            torch.device(device).type, torch.bfloat16, _has_bf16(device)
        )
        self._optimizers = _optimizers(list(head.parameters()), device)
        self._epoch: tuple[int, list[list[Text]]] = -1, []
        self.steps_per_epoch = len(batches(corpus.training, BATCH_ROWS, seed))

    def step(self, progress: float) -> float:
        """Takes one step and returns the loss. `progress`, from 0 to 1, sets the learning rate."""
        epoch, index = divmod(self.steps, self.steps_per_epoch)
        if self._epoch[0] != epoch:
            self._epoch = epoch, batches(self._corpus.training, BATCH_ROWS, self._seed + epoch)
        start = max(1, self._corpus.shared_length)
        batch = collate(self._epoch[1][index % len(self._epoch[1])], self._device, start)
        ids, generator = self.head.ids, torch.Generator().manual_seed(self.steps)
        chosen = ids[torch.randint(len(ids), [_RANDOM_TOKENS], generator=generator).to(ids.device)]
        scored = torch.cat([self._common, batch.tokens.flatten(), chosen]).unique()
        output, final = self.head.output[scored[torch.isin(scored, ids)]], self._final(batch)
        length, scales, losses = batch.states.shape[1], self.head.final_scales, []
        deeper = torch.randperm(length, generator=generator)[: math.ceil(_DEEPER_SHARE * length)]
        with self._autocast:
            teacher = self.logits(final, output).float().div(_TEACHER_TEMPERATURE).softmax(-1)
            for depth, (states, rows) in enumerate(self.unroll(batch, deeper.to(ids.device))):
                logits = functional.linear(states, output).float()
                error = functional.smooth_l1_loss(states / scales, final[rows] / scales)
                loss = functional.cross_entropy(logits, teacher[rows]) + _STATE_WEIGHT * error
                losses.append(_DEPTH_WEIGHT**depth * loss)
        loss = torch.stack(losses).sum() / sum(_DEPTH_WEIGHT**d for d in range(len(losses)))
        self.head.zero_grad()
        loss.backward()
        self.steps += 1
        schedule = min(self.steps / _WARMUP_STEPS, 1, max(0.02, 1.4 * (1 - progress)))
        if torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0).isfinite():
            for optimizer in self._optimizers:
                optimizer.param_groups[0]["lr"] = self.head.learning_rate * schedule
                optimizer.step()
        return loss.item()

    def held_out_acceptance(self) -> list[float]:
        """Returns, by depth, how often the head's top token is the target's on held-out texts.

        The head is given the true earlier tokens. This also records the best weights so far.
        """
        hits, counts = [0] * DEPTH, [0] * DEPTH
        ids, output = self.head.ids, self.head.output[self.head.ids]
        with torch.no_grad(), self._autocast:
            for texts in batches(self._corpus.held_out, BATCH_ROWS, 0):
                batch = collate(texts, self._device)
                choices = self.logits(self._final(batch), self.head.output).argmax(-1)
                for depth, (states, rows) in enumerate(self.unroll(batch)):
                    logits = functional.linear(states, output)
                    hits[depth] += int((ids[logits.argmax(-1)] == choices[rows]).sum())
                    counts[depth] += len(rows)
        shares = [hit / max(count, 1) for hit, count in zip(hits, counts, strict=True)]
        score = sum(_DEPTH_WEIGHT**depth * share for depth, share in enumerate(shares))
        if score >= self.best_score:
            self.best_score, self.best = score, copy.deepcopy(self.head.state_dict())
        return shares

    def state(self) -> dict[str, Any]:
        return {
            "student": self.head.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            **{name: getattr(self, name) for name in ("steps", "seconds", "best", "best_score")},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.head.load_state_dict(state.pop("student"))
        for optimizer, saved in zip(self._optimizers, state.pop("optimizers"), strict=True):
            optimizer.load_state_dict(saved)
        vars(self).update(state)

    def logits(self, final: Tensor, output: Tensor) -> Tensor:
        """Returns the target's logits for these final states and rows of its output matrix."""
        logits = functional.linear(final, output)
        return self._cap * (logits / self._cap).tanh() if self._cap else logits

    def unroll(self, batch: Batch, deeper: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each depth's predicted final states, and the scored rows that they are for.

        As in decoding, each depth is fed the head's own hidden state from the depth before. Only
        the positions in `deeper`, if it is given, go on past the first depth.
        """
        design = self._design
        read, tokens = batch.tokens.unique(return_inverse=True)
        weights = self.head.tensors(read)
        tokens, scored = (functional.pad(part, (0, DEPTH)) for part in (tokens, batch.scored))
        teacher_rows = scored.flatten().cumsum(0).view_as(scored) - 1
        roots = torch.arange(batch.states.shape[1], device=self._device)
        state = batch.states[..., : len(design.hidden_state_layers) * self.head.hidden_size].float()
        kv_cache = _UnrolledKVCache()
        if design.encoder:
            feed = Feed(tokens, state, roots[None], scored, partial(kv_cache.attend, roots))
            (state,) = evaluate(design.encoder, weights, feed)
        for depth in range(DEPTH):
            if depth == 1 and deeper is not None:
                roots, state = deeper, state[:, deeper]
            ahead = roots + depth + 1
            has_logits = scored[:, roots] & scored[:, ahead]
            if not has_logits.any():
                return
            attend = partial(kv_cache.attend, roots)
            feed = Feed(tokens[:, ahead], state, roots[None] + depth, has_logits, attend)
            predicted, state = evaluate(design.stages[depth % len(design.stages)], weights, feed)
            yield predicted, teacher_rows[:, ahead][has_logits]

    def _final(self, batch: Batch) -> Tensor:
        return batch.states[..., -self.head.hidden_size :][batch.scored].float()


class _UnrolledKVCache:
    """The KV cache of training, which grows by one part for each depth.

    A row sees the first depth's rows up to its root's position, and of later depths only those from
    the same root.
    """

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []

    def attend(
        self, roots: Tensor, operation: Attend, query: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        self._parts.append((keys, values, roots))
        all_keys, all_values, (first, *later) = zip(*self._parts, strict=True)
        mask = torch.cat([roots[:, None] >= first, *(roots[:, None] == own for own in later)], 1)
        held = torch.cat(all_keys, 2), torch.cat(all_values, 2), mask
        return masked_attention(query, *held, operation.scale)


def _has_bf16(device: str) -> bool:
    if torch.device(device).type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def _optimizers(parameters: list[Any], device: str) -> list[torch.optim.Optimizer]:
    matrices, others = ([p for p in parameters if (p.ndim == 2) == kind] for kind in (True, False))
    return [
        torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0),
        Muon(matrices, torch.bfloat16 if _has_bf16(device) else torch.float32),
    ]
