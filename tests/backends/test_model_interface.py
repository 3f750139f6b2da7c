"""What every back end owes the loop."""

import contextlib

import numpy as np
import pytest
import torch
from devices import DEVICES, load_on, on_triton
from support import eager, engine_of, logits_of, random_ids, save_tiny, tiny_model

from forerun.api.loading import load_target
from forerun.backends.model import ATTENTION, FINAL, ForwardInput
from forerun.backends.torch.model import ChainModel, TreeModel
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter

SETTINGS = {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}
PROMPT = random_ids(70)
OTHER_WAYS = {"chains": ChainModel, "one mask": TreeModel}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("mixed"), "qwen2", **SETTINGS)


@pytest.fixture(
    scope="module", params=["native", *OTHER_WAYS, *DEVICES, on_triton("triton", slow=False)]
)
def model(request, folder):
    model = load_on("cpu" if request.param in OTHER_WAYS else request.param, folder).model
    assert model.takes_trees
    assert getattr(model, "attends", True)
    return OTHER_WAYS[request.param](model.module) if request.param in OTHER_WAYS else model


@pytest.fixture(scope="module")
def check():
    reference = tiny_model("qwen2", **SETTINGS)

    def check_logits(logits, tokens):
        expected = reference(torch.tensor([tokens])).logits[0, -len(logits) :]
        np.testing.assert_allclose(np.asarray(logits), expected, atol=1e-4)

    return check_logits


def prefilled(model, tokens):
    sequence = model.new_sequence()
    model.prefill(sequence, tokens)
    return sequence


def test_a_chain(model, check):
    check(logits_of(model, PROMPT), PROMPT)


def test_dropped_rows_leave_no_trace(model, check):
    sequence = prefilled(model, PROMPT)
    model.forward([ForwardInput.chain(sequence, [1, 2], 0)])
    model.forward([ForwardInput.chain(sequence, [3, 4], 1)])
    sequence.commit([0, 1, 2])
    check(
        model.forward([ForwardInput.chain(sequence, [5, 6], 2)])[0].logits, [*PROMPT, 1, 2, 3, 5, 6]
    )


def test_a_tree_grown_over_two_passes_and_its_last_branch(model, check):
    if not model.takes_trees:
        pytest.skip("chains only")
    sequence = prefilled(model, PROMPT)
    (first,) = model.forward([ForwardInput(sequence, [1, 2, 3], [-1, 0, 0], 3)])
    (second,) = model.forward([ForwardInput(sequence, [4, 5], [1, 2], 2)])
    paths = [[1], [1, 2], [1, 3], [1, 2, 4], [1, 3, 5]]
    for logits, path in zip([*first.logits, *second.logits], paths, strict=True):
        check(logits[None], PROMPT + path)
    with pytest.raises(ValueError, match="not a path"):
        sequence.commit([0, 1, 4])
    sequence.commit([0, 2, 4])
    check(model.forward([ForwardInput.chain(sequence, [6], 1)])[0].logits, [*PROMPT, 1, 3, 5, 6])


def test_forks_and_strangers_share_a_pass(model, check):
    source, unused = prefilled(model, PROMPT), prefilled(model, random_ids(300, 1))
    sequences = [source.fork(70), source.fork(30), prefilled(model, [9]), model.new_sequence()]
    source.release()
    batch = [ForwardInput.chain(sequence, [n, 8], n % 3) for n, sequence in enumerate(sequences, 1)]
    for rows, output in zip(batch, model.forward(batch), strict=True):
        assert len(output.logits) == rows.num_logits
        if rows.num_logits:
            check(output.logits, rows.sequence.tokens + rows.tokens)
    unused.release()


def test_attention_entropies(model):
    reference = tiny_model("qwen2", **SETTINGS)
    reference.set_attn_implementation("eager")
    weights = reference(torch.tensor([PROMPT]), output_attentions=True).attentions[-1][0]
    expected = -torch.xlogy(weights, weights).sum(-1).T / np.log(2)
    batch = [
        ForwardInput.chain(prefilled(model, PROMPT[:length]), PROMPT[length:], 1)
        for length in (5, 68)
    ]
    for rows, output in zip(batch, model.forward(batch, (ATTENTION,)), strict=True):
        np.testing.assert_allclose(
            output.states[ATTENTION], expected[-len(rows.tokens) :], atol=1e-4
        )


def test_hidden_states_and_tables(model):
    reference = tiny_model("qwen2", **SETTINGS)
    expected = reference(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    batch = [ForwardInput.chain(model.new_sequence(), PROMPT[:length], 1) for length in (5, 70)]
    states = model.forward(batch, (FINAL, 1))[1].states
    for layer_id in (FINAL, 1):
        np.testing.assert_allclose(states[layer_id], expected[layer_id][0], atol=1e-4)
    assert np.array_equal(model.tables()[1].floats(), reference.lm_head.weight)


@pytest.mark.parametrize("device", DEVICES)
def test_the_back_ends_sample_the_same_tokens(folder, device):
    native = eager(load_target(folder, backend="native"))
    target = load_target(folder, backend="torch", device=device)
    draft = load_target(folder, "bf16", backend="torch", device=device).model
    llm = eager(target, ModelDrafter(draft), LookupDrafter(), rows=16)
    for seed in range(5):
        reply = llm.generate(PROMPT, seed=seed, max_tokens=40)
        assert reply.token_ids == native.generate(PROMPT, seed=seed, max_tokens=40).token_ids
        assert min(reply.stats.accepted, reply.stats.rejected) > 0
    assert reply.stats.cached_tokens == len(PROMPT) - 1
    engine_of(llm).cache.clear()
    assert not target.model.slots.holders.any()


def test_a_finished_sequences_pages_serve_the_next_up_to_a_limit(tiny_folder):
    (pool,) = load_target(tiny_folder).model.pools
    pool.give_back(first := [pool.take() for _ in range(40)])

    def is_kept(page):
        with contextlib.suppress(ValueError):
            return pool.cache.fill(page, 0) is None
        return False

    kept = set(filter(is_kept, first))
    assert len(kept) == 32
    assert {pool.take() for _ in kept} == kept
