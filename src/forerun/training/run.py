"""Runs training: generates replies, trains, exports and measures. It resumes where it stopped."""

import hashlib
import itertools
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from forerun.api import fingerprints, trained_heads
from forerun.api.auto_drafts import AutoDrafts
from forerun.api.loading import Loaded, load_target
from forerun.api.workload import read_cases
from forerun.backends.model import FINAL, ForwardInput
from forerun.backends.source import Source
from forerun.backends.torch.device import usable_device
from forerun.common.errors import ForerunError, first_line, log
from forerun.common.storage import write_whole
from forerun.formats.config import Config
from forerun.models.head_graphs import TargetShape, design_of
from forerun.tokenizer.prompts import Prompt, PromptTooLongError
from forerun.training.corpus import Corpus, write_shard
from forerun.training.data_generation import MAX_PROMPT_TOKENS, Example, Replies
from forerun.training.eagle3 import Eagle3, InductionEagle3
from forerun.training.export import write_card, write_head
from forerun.training.folder import Folder, write_json
from forerun.training.heads import Medusa, Speculator, TrainableHead
from forerun.training.measuring import Speeds, measure
from forerun.training.trainer import Trainer

HEADS: dict[str, type[TrainableHead]] = {
    "eagle3": InductionEagle3,
    "mlp": Speculator,
    "medusa": Medusa,
}
MAX_PROMPTS = 1_000_000
_CLOSING_SHARE, _MOST_CLOSING_S = 0.12, 45  # for exporting and measuring
_SAVE_EVERY_S = 30
_SHARD_BYTES = 256 << 20
_MOST_EPOCHS = 8
_EVALUATIONS = 5
_MOST_SURPRISE = 1.5  # nats per token, beyond the entropy
_MOST_STATE_ERROR = 0.05  # what another machine's rounding can explain


@dataclass(frozen=True)
class Result:
    out: Path
    speeds: Speeds
    acceptance: list[float]
    steps: int
    is_automatic: bool = False  # `--draft auto` now takes it


def train(
    kind: str,
    out: Path | None,
    minutes: float,
    loading: dict[str, Any],
    data: Path | None = None,
    seed: int = 0,
    report: Callable[[str], None] = lambda line: None,
) -> Result:
    """Trains a head. `minutes` counts all attempts, and `loading` has load_target's arguments.

    Without `out`, the head goes where `--draft auto` finds it.
    """
    cases = read_cases(data, MAX_PROMPTS) if data else None
    prompts = [case.prompt for case in cases] if cases else None
    bare = repr([case.bare for case in cases or ()])
    source = hashlib.sha256(bare.encode()).hexdigest() if cases else "self-written"
    model = Path(loading["model"])
    name = str(model.resolve()) if os.path.exists(model) else str(loading["model"])
    device = loading.get("device")
    if device and Source.of(loading["model"], "model", None, loading.get("revision")).gguf:
        usable_device(device)  # only the trainer uses it, and a mistake should not wait for that
        loading = {**loading, "device": None}
    target = load_target(**loading)
    assert target.source
    weights = fingerprints.of_weights(target.source)
    described = {"kind": kind, "model": name, "data": source, "weights": weights}
    folder = Folder(out or trained_heads.folder_for(name, described))
    run = _Run(kind, target, folder, 60 * minutes, seed, report)
    with folder.claimed(described, run.head_config, run.has_the_targets_states):
        corpus = run.write_replies(prompts)
        trainer = run.train(corpus, usable_device(device))
        origin = "a file's prompts" if prompts else "its own prompts"
        if out is not None:
            return run.publish(trainer, corpus, origin, with_rival=False)
        # An earlier record is of the weights that are about to go, and would make them the rival.
        (path := folder.out / trained_heads.RECORD).unlink(missing_ok=True)
        result = run.publish(trainer, corpus, origin, with_rival=True)
        write_json(path, trained_heads.Record.of(target.source, result.speeds.is_fastest).as_json())
        auto = AutoDrafts.beside(target.model, target.placement, target.tokenizer, fetches=False)
        first = next(auto.of(target.source), None)
        return replace(result, is_automatic=first is not None and first.draft == folder.out)


class _Run:
    def __init__(
        self,
        kind: str,
        target: Loaded,
        folder: Folder,
        seconds: float,
        seed: int,
        report: Callable[[str], None],
    ) -> None:
        self._kind, self._target, self._folder = kind, target, folder
        self._seed, self._report = seed, report
        self._closing_s = min(_CLOSING_SHARE * seconds, _MOST_CLOSING_S)
        self._working_s = seconds - self._closing_s
        model = target.model
        self._shape = TargetShape(model.vocab_size, model.hidden_size, model.layers)
        self._head_type = Eagle3 if (kind, folder.format) == ("eagle3", 2) else HEADS[kind]
        self.head_config = self._head_type.config(self._shape, "")
        config = Config(f"a {kind} head", self.head_config)
        self._layers = design_of(
            kind, config, {"0.0.linear.weight"}, self._shape
        ).hidden_state_layers

    def has_the_targets_states(self, shard: Path) -> bool:
        """Returns whether this target reproduces the hidden states stored for one of the texts."""
        corpus, model = Corpus([shard]), self._target.model
        for text in [*corpus.training, *corpus.held_out][:1]:
            tokens, sequence = text.tokens[:-1].tolist(), model.new_sequence()
            reply = text.tokens[text.prompt_length :]
            if text.tokens.max() >= model.vocab_size or len(tokens) > model.context_length:
                return False
            (output,) = model.forward([ForwardInput.chain(sequence, tokens, len(reply))], (FINAL,))
            sequence.release()
            found = torch.from_numpy(output.states[FINAL])
            stored = text.states[:, -model.hidden_size :]
            if found.shape != stored.shape:
                return False
            errors = (found - stored).norm(dim=1) / found.norm(dim=1)
            # The states say nothing of the output layer, but the reply was drawn from it.
            scores = torch.distributions.Categorical(
                logits=torch.from_numpy(np.asarray(output.logits))
            )
            surprise = (-scores.log_prob(reply) - scores.entropy()).mean()
            return bool(errors.median() < _MOST_STATE_ERROR and surprise < _MOST_SURPRISE)
        return True

    def write_replies(self, prompts: list[Prompt] | None) -> Corpus:
        folder, corpus = self._folder, Corpus(self._folder.shards())
        allowed = self._working_s * self._head_type.writing_share
        if corpus.seconds < 0.98 * allowed and folder.has_room():
            ids = self._encoded(prompts, corpus.count) if prompts else None
            replies = Replies(self._target, self._layers, self._seed + len(folder.shards()))
            with closing(replies.write(ids)) as examples:
                self._store(replies, examples, corpus, allowed)
            corpus = Corpus(folder.shards())
        if not (corpus.training and corpus.held_out):
            raise ForerunError(
                "too few replies to train on: give more --minutes, or more different prompts"
            )
        return corpus

    def _encoded(self, prompts: list[Prompt], used: int) -> Iterator[list[int]]:
        llm, fitting = self._target.with_draft("none"), []
        for number, prompt in enumerate(prompts, 1):
            try:
                fitting += [ids] if len(ids := llm.encode(prompt)) <= MAX_PROMPT_TOKENS else []
            except PromptTooLongError:
                continue
            except ForerunError as error:
                raise ForerunError(f"prompt {number}: {error}") from None
        if not fitting:
            raise ForerunError(f"every prompt is longer than {MAX_PROMPT_TOKENS} tokens")
        if skipped := len(prompts) - len(fitting):
            log.warning(f"left out {skipped} prompts of more than {MAX_PROMPT_TOKENS} tokens")
        random.Random(self._seed).shuffle(fitting)
        return itertools.islice(itertools.cycle(fitting), used, None)

    def _store(
        self, replies: Replies, examples: Iterator[Example | None], earlier: Corpus, allowed: float
    ) -> None:
        spent, tokens, over = earlier.seconds, earlier.reply_tokens, False
        while not over and self._folder.has_room():
            started, shard, size = time.monotonic(), [], 0
            try:
                for example in examples:
                    if example:
                        shard.append(example)
                        size += example.states.nbytes
                    seconds = time.monotonic() - started
                    over = spent + seconds >= allowed
                    if over or size > _SHARD_BYTES or (shard and seconds > _SAVE_EVERY_S):
                        break
                shard += replies.cut_short() if over else []
            finally:  # on Ctrl-C too
                if shard:
                    write_shard(self._folder.next_shard(), shard, time.monotonic() - started)
            spent += time.monotonic() - started
            tokens += sum(len(example.tokens) - example.prompt_length for example in shard)
            self._report(f"writing replies: {tokens} tokens, {spent:.0f} of {allowed:.0f} s")

    def train(self, corpus: Corpus, device: str) -> Trainer:
        path = self._folder.checkpoint
        trainer = Trainer(
            self._kind, self._head_type, self._target.model, corpus, device, self._seed
        )
        if path.is_file():
            try:
                trainer.restore(torch.load(path, device, weights_only=True))
            except Exception as error:  # a pickle can fail in any way
                raise ForerunError(f"{path} is damaged ({first_line(error)}): delete it") from None
            self._report(f"resuming at step {trainer.steps}")
        started = time.monotonic() - trainer.seconds
        allowed = max(self._working_s - corpus.seconds, 1e-9)
        saved_at, evaluations = time.monotonic(), -1
        losses: list[float] = []
        while True:
            trainer.seconds = time.monotonic() - started
            epochs = trainer.steps / trainer.steps_per_epoch
            progress = min(1.0, max(trainer.seconds / allowed, epochs / _MOST_EPOCHS))
            evaluates = int(progress * _EVALUATIONS) > evaluations
            if evaluates or time.monotonic() - saved_at > _SAVE_EVERY_S:
                line = f"training: step {trainer.steps}, {progress:.0%}"
                line += f", loss {sum(losses) / len(losses):.2f}" if losses else ""
                if evaluates:
                    line += f", held-out acceptance {_by_depth(trainer.held_out_acceptance())}"
                write_whole(path, lambda to: torch.save(trainer.state(), to))
                self._report(line)
                saved_at, evaluations, losses = time.monotonic(), int(progress * _EVALUATIONS), []
            if progress == 1:
                return trainer
            losses.append(trainer.step(progress))

    def publish(self, trainer: Trainer, corpus: Corpus, prompts: str, with_rival: bool) -> Result:
        out = self._folder.out
        name, repository = _public_names(self._target)
        trainer.head.load_state_dict(trainer.best)
        acceptance = trainer.held_out_acceptance()
        write_head(out, trainer.head, self._shape, name)
        held_out = (text.tokens[: text.prompt_length].tolist() for text in corpus.held_out)
        speeds = measure(self._target, out, with_rival, held_out, 0.4 * self._closing_s)
        facts = [
            f"Data: {corpus.reply_tokens} tokens of the model's replies to {prompts}.",
            f"Training: {trainer.steps} steps; {(corpus.seconds + trainer.seconds) / 60:.0f} "
            "minutes with the writing of the replies.",
            f"Held-out acceptance of the first choice: {_by_depth(acceptance)}.",
            f"Tokens per pass on held-out prompts, greedy: {speeds.tokens_per_pass:.2f}.",
        ]
        write_card(self._folder, self._kind, name, repository, facts)
        return Result(out, speeds, acceptance, trainer.steps)


def _public_names(target: Loaded) -> tuple[str, str | None]:
    """Returns the target's name without local folders, and its repository if it is on the hub."""
    source, name = target.source, target.name
    if source and source.gguf:
        if os.path.exists(os.path.expanduser(name)):
            return source.gguf.paths[0].name, None
        return name, None if source.ollama else re.split("[:@]", name)[0]
    if source and source.checkpoint and source.checkpoint.on_hub:
        return name, name
    return Path(name).resolve().name, None


def _by_depth(shares: list[float]) -> str:
    return f"{' '.join(f'{share:.0%}' for share in shares)} by depth"
