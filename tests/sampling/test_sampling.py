"""The sampler follows the target's distribution, under the rules that claim to."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chi2
from support import eager, logits_of, save_tiny, slow

from forerun import ForerunError, _native
from forerun.api.loading import load_target
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.recycle import RecycleDrafter
from forerun.sampling.options import Options
from forerun.sampling.processors import RepetitionPenalty, processors_for
from forerun.sampling.sampler import Sampler

PROMPT, LENGTH, DRAWS = [0, 1, 2, 3, 1, 0, 2, 1, 3, 3, 0], 4, 2500


def reference(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """Returns the probabilities that come from transformers' processors, in its order."""
    scores = torch.tensor(logits, dtype=torch.float64)[None] / temperature
    for value, warper in (
        (top_k, transformers.TopKLogitsWarper),
        (top_p % 1, transformers.TopPLogitsWarper),
        (min_p, transformers.MinPLogitsWarper),
    ):
        scores = warper(value)(None, scores) if value else scores
    return scores.softmax(-1)[0].numpy()


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    folders = (save_tiny(tmp_path_factory.mktemp("toy"), seed=s, vocab_size=4) for s in (3, 4))
    return [load_target(folder, threads=1) for folder in folders]


def goodness_of_fit(toys, drafter, **options):
    """Returns the G-test's p-value over whole replies."""
    target, draft = toys
    drafters = {
        "model": ModelDrafter(draft.model),
        "lookup": LookupDrafter(),
        "recycle": RecycleDrafter(),
    }
    llm = eager(target, drafters[drafter], rows=8)
    replies = [llm.generate(PROMPT, max_tokens=LENGTH, seed=s, **options) for s in range(DRAWS)]
    assert sum(reply.stats.accepted for reply in replies) > DRAWS / 50
    assert sum(reply.stats.rejected for reply in replies) > DRAWS / 50
    counts = Counter(tuple(reply.token_ids) for reply in replies)
    cells = []
    for text in itertools.product(range(4), repeat=LENGTH):
        rows = logits_of(target.model, PROMPT + list(text[:-1]))[-LENGTH:]
        chances = [reference(row, options["temperature"], top_p=options["top_p"]) for row in rows]
        cells.append(
            (counts[text], DRAWS * np.prod([p[t] for p, t in zip(chances, text, strict=True)]))
        )
    cells = np.array(cells)
    if cells[cells[:, 1] == 0, 0].any():
        return 0.0
    rare = cells[:, 1] < 5
    observed, expected = np.vstack([cells[~rare], cells[rare].sum(0)]).T
    assert len(observed) > 10
    seen = observed > 0
    statistic = 2 * np.sum(observed[seen] * np.log(observed[seen] / expected[seen]))
    return chi2.sf(statistic, len(observed) - 1)


@pytest.mark.parametrize("top_p", [slow(1.0), 0.8])
def test_exact_is_unbiased(toys, top_p):
    assert goodness_of_fit(toys, "model", temperature=1.3, top_p=top_p, top_k=0) > 1e-4


@pytest.mark.parametrize("drafter", ["model", "lookup", slow("recycle")])
def test_rejection_is_unbiased(toys, drafter):
    assert goodness_of_fit(toys, drafter, temperature=0.7, top_p=0.8, accept="rejection") > 1e-4


@pytest.mark.parametrize("rule", ["threshold", slow("typical")])
def test_lossy_rules_fail_that_test_and_say_so(toys, rule, caplog):
    assert goodness_of_fit(toys, "model", temperature=0.7, top_p=0.8, accept=rule) < 1e-4
    assert ["lossy" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("rule", ["rejection", "typical", "threshold"])
def test_seed_and_drafter_fix_the_reply_under_any_rule(tiny, tiny_folder, rule):
    llm = tiny.with_draft([tiny_folder, "lookup", "recycle"], "int4")
    first, _, again = (llm.generate([1, 2], max_tokens=60, seed=s, accept=rule) for s in (1, 2, 1))
    assert first.token_ids == again.token_ids
    assert first.stats.accepted == again.stats.accepted > 0


@settings(max_examples=150)
@given(
    seed=st.integers(0, 99),
    size=st.sampled_from([3, 100, 5000]),
    temperature=st.sampled_from([0.05, 0.7, 3.0]),
    top_k=st.sampled_from([0, 1, 50, 2000]),
    top_p=st.sampled_from([1.0, 0.01, 0.9, 0.999]),
    min_p=st.sampled_from([0.0, 0.05]),
)
def test_truncation_matches_transformers(seed, size, **options):
    logits = np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)
    logits[1] = -np.inf
    expected, sampler = reference(logits, **options), Sampler(Options(seed=seed, **options))
    distribution, found = sampler.distribution(logits), np.zeros(size)
    found[distribution.ids] = distribution.probabilities
    np.testing.assert_allclose(found, expected, atol=1e-5)
    with np.errstate(divide="ignore"):
        scores = np.log(expected) + _native.gumbel(seed, 5, np.arange(size, dtype=np.int32))
    assert sampler.pick(logits, 5) == scores.argmax()


def test_the_noise_is_the_documented_hash():
    assert _native.gumbel(0, 0, np.int32([0]))[0] == pytest.approx(-0.680758, abs=1e-6)
    assert _native.gumbel(42, 7, np.int32([1000]))[0] == pytest.approx(0.599908, abs=1e-6)


def test_ties_go_to_the_lowest_id_and_top_k_keeps_them():
    logits = np.float32([0, 2, 1, 2, 2])
    assert Sampler(Options()).pick(logits, 0) == 1
    assert Sampler(Options(temperature=1, top_k=2)).distribution(logits).ids.tolist() == [1, 3, 4]


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_without_a_number_are_an_error(temperature):
    with pytest.raises(ForerunError, match="finite"):
        Sampler(Options(temperature=temperature)).pick(np.full(9, np.nan, np.float32), 0)


def test_penalties():
    options = Options(presence_penalty=0.5, frequency_penalty=0.25, logit_bias={3: 1})
    logits = RepetitionPenalty(2)([0, 1, 2, 2], np.float32([4, -4, 4, 4]))
    for processor in processors_for(options, prompt_length=1):
        logits = processor([0, 1, 2, 2], logits)
    assert logits.tolist() == [2, -8.75, 1, 5]
