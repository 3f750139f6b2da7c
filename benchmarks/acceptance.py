"""Records how a real draft model fares, and replays that on models with random weights.

`python -m benchmarks.acceptance` records it again. For each token of a greedy reply, the record has
the draft model's six highest probabilities and the rank of the right token. It holds no text.
"""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.settings import SMALL, Settings
from forerun.backends.logits import Candidates
from forerun.backends.model import ForwardInput
from forerun.drafters.model import ModelDrafter

RECORD = Path(__file__).with_suffix(".jsonl")
_RANKS = 6  # which is also the rank of a token that is not among them


@dataclass(frozen=True)
class Recorded:
    prompt_tokens: int
    ranks: list[int]
    per_mille: list[list[int]]

    def guesses(self, position: int, truth: int, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the draft model's tokens and probabilities, best first, for another text."""
        ids = (truth + np.arange(1, _RANKS + 1, dtype=np.int32)) % vocab_size
        ids[self.ranks[position] : self.ranks[position] + 1] = truth
        return ids, np.maximum(np.array(self.per_mille[position], np.float32), 0.1) / 1000


def read() -> list[Recorded]:
    return [Recorded(**json.loads(line)) for line in RECORD.read_text().splitlines()]


class ReplayDrafter(ModelDrafter):
    """Does all of a draft model's work, and then proposes what the record says."""

    __module__ = ModelDrafter.__module__  # a user's own drafter costs more to call

    def __init__(self, model, replies: dict[tuple[int, ...], tuple[list[int], Recorded]]):
        super().__init__(model)
        self._replies = replies  # by prompt

    def propose(self, drafts):
        for draft in drafts:
            if "add_logits" not in vars(draft):
                context = draft.context
                known = self._replies[tuple(context.tokens[: context.prompt_length])]
                draft.add_logits = partial(_add_recorded, draft, *known)
        super().propose(drafts)


def _add_recorded(draft, reply, recorded, node, logits):
    position = len(draft.context.tokens) - draft.context.prompt_length + draft.depth(node)
    ids, shares = recorded.guesses(position, reply[position], draft.vocab_size)
    return type(draft).add_logits(
        draft, node, Candidates(ids, np.log(shares), draft.vocab_size, None)
    )


def record(settings: Settings) -> None:
    llm, draft = settings.load().with_draft("auto"), settings.load(model=SMALL).model
    lines = []
    for prompt in settings.prompts():
        ids, sequence = llm.encode(prompt), draft.new_sequence()
        reply = llm.generate(ids, **settings.greedy).token_ids
        rows = ForwardInput.chain(sequence, ids + reply[:-1], len(reply))
        logits = np.asarray(draft.forward([rows])[0].logits)
        sequence.release()
        shares = np.exp(logits - logits.max(1, keepdims=True))
        shares /= shares.sum(1, keepdims=True)
        ranks = (logits > logits[range(len(reply)), reply][:, None]).sum(1).clip(max=_RANKS)
        best = np.rint(1000 * -np.sort(-shares)[:, :_RANKS]).astype(int)
        own = Recorded(len(ids), ranks.tolist(), best.tolist())
        lines.append(json.dumps(vars(own), separators=(",", ":")) + "\n")
    RECORD.write_text("".join(lines))


if __name__ == "__main__":
    record(Settings(max_tokens=128))
