"""Stores the target's replies on disk, and batches them. The files are memory-mapped."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch.nn.utils.rnn import pad_sequence

from forerun.common.errors import ForerunError, first_line
from forerun.common.prefixes import common_length
from forerun.common.storage import write_whole
from forerun.training.data_generation import Example

_HELD_OUT_SHARE = 16
_MOST_HELD_OUT = 32


@dataclass(frozen=True)
class Text:
    tokens: torch.Tensor
    prompt_length: int
    states: torch.Tensor


@dataclass(frozen=True)
class Batch:
    """Several texts, padded to the shape [text, position]."""

    tokens: torch.Tensor
    states: torch.Tensor
    scored: torch.Tensor  # true where the target's prediction from the hidden state counts


def write_shard(path: Path, examples: list[Example], seconds: float) -> None:
    tensors = {
        "tokens": torch.tensor([token for example in examples for token in example.tokens]),
        "lengths": torch.tensor([[len(e.tokens), e.prompt_length] for e in examples]),
        "states": torch.cat([torch.from_numpy(example.states).bfloat16() for example in examples]),
        "seconds": torch.tensor(seconds),
    }
    write_whole(path, lambda to: safetensors.torch.save_file(tensors, to))


class Corpus:
    def __init__(self, shards: list[Path]) -> None:
        self.seconds = 0.0  # spent on generating the replies
        texts = [text for shard in shards for text in self._read(shard)]
        self.count = len(texts)
        self.reply_tokens = sum(len(text.tokens) - text.prompt_length for text in texts)
        # The split is by prompt, and stays the same when more replies are added.
        texts = [text for text in texts if len(text.tokens) > text.prompt_length + 1]
        prompts = list(dict.fromkeys(map(_prompt, texts)))
        held = set(prompts[1::_HELD_OUT_SHARE][:_MOST_HELD_OUT])
        self.held_out = [text for text in texts if _prompt(text) in held][:_MOST_HELD_OUT]
        self.training = [text for text in texts if _prompt(text) not in held]
        # What all prompts start with, such as a system message, would be learnt by heart.
        self.shared_length = common_length([*min(prompts)], [*max(prompts)]) if prompts else 0

    def _read(self, shard: Path) -> Iterator[Text]:
        try:
            tensors = safetensors.torch.load_file(shard)
        except safetensors.SafetensorError as error:
            raise ForerunError(f"{shard} is damaged ({first_line(error)}): delete it") from None
        self.seconds += float(tensors["seconds"])
        lengths, prompt_lengths = tensors["lengths"].T.tolist()
        states = tensors["states"].split([length - 1 for length in lengths])
        yield from map(Text, tensors["tokens"].split(lengths), prompt_lengths, states)


def batches(texts: list[Text], rows: int, seed: int) -> list[list[Text]]:
    """Returns one epoch's batches. Texts of like length go together, to save padding."""
    shuffler = random.Random(seed)
    groups: list[list[Text]] = [[]]
    for text in sorted(texts, key=lambda text: len(text.tokens) * shuffler.uniform(0.9, 1.1)):
        if groups[-1] and len(text.tokens) * (len(groups[-1]) + 1) > rows:
            groups.append([])
        groups[-1].append(text)
    shuffler.shuffle(groups)
    return groups


def collate(texts: list[Text], device: str, start: int = 0) -> Batch:
    """Scores the replies, and with `start` the prompts too from there on."""
    starts = (min(text.prompt_length - 1, start or text.prompt_length) for text in texts)
    scored = [torch.arange(len(text.states)) >= at for text, at in zip(texts, starts, strict=True)]
    parts = [text.tokens for text in texts], [text.states for text in texts], scored
    return Batch(*(pad_sequence(part, batch_first=True).to(device) for part in parts))


def _prompt(text: Text) -> tuple[int, ...]:
    return tuple(text.tokens[: text.prompt_length].tolist())
