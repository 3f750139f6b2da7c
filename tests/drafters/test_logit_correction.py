"""The correction of a draft model by its latest error."""

import numpy as np
import pytest
import torch
from support import VOCABULARY, eager, save_tiny

from forerun.api.loading import load_target
from forerun.backends.model import Output
from forerun.backends.torch import logits
from forerun.backends.torch.logits import TensorLogits
from forerun.drafters import logit_correction as correction
from forerun.drafters.model import ModelDrafter


@pytest.mark.parametrize("chain", [1, 3])
def test_a_lasting_error_is_partly_undone(tiny, tiny_folder, monkeypatch, chain):
    draft = load_target(tiny_folder).model
    forward, error = draft.forward, np.random.default_rng(0).normal(0, 0.6, VOCABULARY).astype("f")
    draft.forward = lambda batch: [Output(output.logits + error) for output in forward(batch)]
    llm = eager(tiny, ModelDrafter(draft), chain=chain)

    def rejected():
        replies = llm.generate_many([[n] for n in range(20)], max_tokens=50, seed=0)
        return sum(reply.stats.rejected for reply in replies)

    corrected = rejected()
    monkeypatch.setattr(correction, "_SHARE", 0)
    assert corrected < 0.9 * rejected()


def test_a_perfect_draft_stays_perfect(tiny):
    """Any logits that were paired with the wrong position's would spoil it."""
    llm = eager(tiny, ModelDrafter(tiny.model), chain=3)
    reply = llm.generate([1, 2], max_tokens=90, temperature=0)
    assert reply.stats.accepted > 60
    assert reply.stats.rejected == 0


def test_a_gpus_candidates_undo_it_too_and_no_row_is_fetched(tmp_path, monkeypatch):
    folder = save_tiny(tmp_path, vocab_size=2000)
    target, draft = load_target(folder), load_target(folder).model
    error, fetched = np.random.default_rng(0).normal(0, 0.6, 2000).astype("f"), []

    def on_a_device(forward, added):
        return lambda *given: [
            Output(TensorLogits(torch.from_numpy(each.logits + added))) for each in forward(*given)
        ]

    target.model.forward = on_a_device(target.model.forward, 0)
    draft.forward = on_a_device(draft.forward, error)
    monkeypatch.setattr(logits, "to_host", lambda x: fetched.append(x.shape) or x.numpy())
    llm = eager(target, ModelDrafter(draft), chain=1)

    def rejected():
        replies = llm.generate_many([[n] for n in range(20)], max_tokens=50, temperature=0)
        return sum(reply.stats.rejected for reply in replies)

    corrected = rejected()
    assert fetched.count((2000,)) == 20 * 50  # a row for each token that is sampled
    monkeypatch.setattr(correction, "_SHARE", 0)
    assert corrected < 0.95 * rejected()
