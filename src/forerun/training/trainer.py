"""Distils the target into a head, which learns the target's whole distribution at each depth."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional

from forerun.backends.model import Model
from forerun.backends.torch.evaluation import Feed, evaluate, masked_attention
from forerun.formats.config import Config
from forerun.models.head_graphs import TargetShape, design_of
from forerun.models.operations import Attend
from forerun.training.corpus import Batch, Corpus, Text, batches, collate
from forerun.training.heads import DEPTH, HEADS
from forerun.training.muon import Muon

Tensor = torch.Tensor

BATCH_ROWS = 1536
_LEARNING_RATE = 3e-3
_WARMUP_STEPS = 10
_DEPTH_WEIGHT = 0.7
_TEACHER_TEMPERATURE = 0.7
# A step scores only the commonest tokens, the batch's own, and a few at random.
_COMMON_TOKENS, _RANDOM_TOKENS = 3072, 512


class Trainer:
    def __init__(self, kind: str, target: Model, corpus: Corpus, device: str, seed: int) -> None:
        self.steps = 0
        self.seconds = 0.0
        self.best_score = -1.0
        self._corpus, self._device, self._seed = corpus, device, seed
        self._cap = target.logit_cap
        shape = TargetShape(target.vocab_size, target.hidden_size, target.layers)
        replies = torch.cat([text.tokens[text.prompt_length :] for text in corpus.training])
        counts = torch.bincount(replies, minlength=target.vocab_size)
        self._common = counts.topk(min(_COMMON_TOKENS, len(counts))).indices.to(device)
        sample = torch.cat([text.states[text.prompt_length :] for text in corpus.training[:32]])
        scales = sample.float().square().mean(0).sqrt()
        embedding, output = (torch.from_numpy(t.floats()).to(device) for t in target.tables())
        output = output if target.logit_scale == 1 else output * target.logit_scale
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            head = HEADS[kind](shape, (embedding, output), scales.clamp(scales.median()), counts)
        self.head = head.to(device)
        self.best = copy.deepcopy(head.state_dict())
        names = head.tensors(self._common[:1], self._common[:1])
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
        batch = collate(self._epoch[1][index % len(self._epoch[1])], self._device)
        ids, generator = self.head.ids, torch.Generator().manual_seed(self.steps)
        chosen = ids[torch.randint(len(ids), [_RANDOM_TOKENS], generator=generator).to(ids.device)]
        scored = torch.cat([self._common, batch.tokens.flatten(), chosen]).unique()
        scored = scored[torch.isin(scored, ids)]
        with self._autocast:
            teacher = self._teacher(batch, scored).float().div(_TEACHER_TEMPERATURE).softmax(-1)
            losses = [
                _DEPTH_WEIGHT**depth * functional.cross_entropy(logits.float(), teacher[rows])
                for depth, (logits, rows) in enumerate(self._unroll(batch, scored))
            ]
        loss = torch.stack(losses).sum() / sum(_DEPTH_WEIGHT**d for d in range(len(losses)))
        self.head.zero_grad()
        loss.backward()
        self.steps += 1
        rate = _LEARNING_RATE * min(self.steps / _WARMUP_STEPS, 1, max(0.02, 1.4 * (1 - progress)))
        if torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0).isfinite():
            for optimizer in self._optimizers:
                optimizer.param_groups[0]["lr"] = rate
                optimizer.step()
        return loss.item()

    def held_out_acceptance(self) -> list[float]:
        """Returns, by depth, how often the head's top token is the target's on held-out texts.

        The head is given the true earlier tokens. This also records the best weights so far.
        """
        hits, counts = [0] * DEPTH, [0] * DEPTH
        ids = self.head.ids
        with torch.no_grad(), self._autocast:
            for texts in batches(self._corpus.held_out, BATCH_ROWS, 0):
                batch = collate(texts, self._device)
                choices = self._teacher(batch, slice(None)).argmax(-1)
                for depth, (logits, rows) in enumerate(self._unroll(batch, ids)):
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

    def _teacher(self, batch: Batch, scored: Tensor | slice) -> Tensor:
        final = batch.states[batch.replying][:, -self.head.hidden_size :]
        logits = functional.linear(final.float(), self.head.output[scored])
        return self._cap * (logits / self._cap).tanh() if self._cap else logits

    def _unroll(self, batch: Batch, scored: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each depth's logits, and the rows of the target's that they should match.

        As in decoding, each depth is fed the head's own hidden state from the depth before.
        """
        design, length = self._design, batch.states.shape[1]
        read, tokens = batch.tokens.unique(return_inverse=True)
        weights = self.head.tensors(read, scored)
        tokens = functional.pad(tokens, (0, DEPTH))
        replying = functional.pad(batch.replying, (0, DEPTH))
        teacher_rows = replying.flatten().cumsum(0).view_as(replying) - 1
        positions = torch.arange(length, device=self._device)[None]
        state = batch.states[..., : len(design.hidden_state_layers) * self.head.hidden_size].float()
        kv_cache = _UnrolledKVCache(length, self._device)
        if design.encoder:
            (state,) = evaluate(
                design.encoder, weights, Feed(tokens, state, positions, replying, kv_cache)
            )
        for depth in range(DEPTH):
            ahead = slice(depth + 1, depth + 1 + length)
            has_logits = batch.replying & replying[:, ahead]
            if not has_logits.any():
                return
            feed = Feed(tokens[:, ahead], state, positions + depth, has_logits, kv_cache)
            logits, state = evaluate(design.stages[depth % len(design.stages)], weights, feed)
            yield logits, teacher_rows[:, ahead][has_logits]


class _UnrolledKVCache:
    """The KV cache of training, which grows by one part for each depth.

    A row sees the first depth's rows up to its own position, and of later depths only that
    position.
    """

    def __init__(self, length: int, device: str) -> None:
        self._own = torch.eye(length, dtype=torch.bool, device=device)
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []

    def __call__(self, attend: Attend, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self._parts.append((keys, values, self._own if self._parts else self._own.cumsum(0).bool()))
        all_keys, all_values, masks = zip(*self._parts, strict=True)
        held = torch.cat(all_keys, 2), torch.cat(all_values, 2), torch.cat(masks, 1)
        return masked_attention(query, *held, attend.scale)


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
