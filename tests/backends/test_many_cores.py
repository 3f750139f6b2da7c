"""How a pass is cut up for more threads than this machine may have. Time shows nothing here, so
these tests count the parallel regions and their items."""

import pytest
from support import Oracle, eager, random_ids, save_tiny

from forerun._native import Work
from forerun.api.loading import load_target
from forerun.backends.model import ForwardInput

LAYERS = 2
SHAPES = {  # the width and heads of SmolLM2-1.7B with Llama 3's KV heads, and of SmolLM2-135M
    "wide": {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 8},
    "narrow": {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3},
}
every_team = pytest.mark.parametrize("threads", [8, 16, 64])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    rest = {"num_hidden_layers": LAYERS, "intermediate_size": 1024, "head_dim": 64}
    rest |= {"max_position_embeddings": 8192, "dtype": "bfloat16"}
    return {n: save_tiny(tmp_path_factory.mktemp(n), **own, **rest) for n, own in SHAPES.items()}


def regions_of(model, rows, context=0):
    """Returns the items of each region of a pass, by the kind of work."""
    sequence = model.new_sequence()
    sequence.reserve(context)  # what the pages hold does not matter
    sequence.tokens += [0] * context
    model.forward([ForwardInput.chain(sequence, random_ids(rows), rows)])
    sequence.release()
    return {work: [r.items for r in model.regions() if r.work == work] for work in Work}


@every_team
def test_a_pass_has_few_regions_and_each_has_work_for_all_threads(folders, threads):
    model = load_target(folders["wide"], "int4", threads).model
    for rows in (1, 8, 128):
        found = regions_of(model, rows, context=4000)
        assert len(found[Work.matmul]) == 4 * LAYERS + 1
        assert min(found[Work.matmul][:-1]) >= threads  # the last is a tiny vocabulary's
        # Where threads share a head's queries, a region before them stores the keys and values.
        assert len(found[Work.attention]) == LAYERS * (1 + (rows * threads >= 8 * 64))
        assert found[Work.attention][-1] >= threads
        assert len(found[Work.rows]) == 5 * LAYERS + 2
        assert found[Work.rows][0] >= min(rows, threads)


@every_team
def test_a_narrow_model_shares_out_rows_and_queries(folders, threads):
    model = load_target(folders["narrow"], "int8", threads).model
    found = regions_of(model, 128)
    assert min(*found[Work.matmul][:-1], found[Work.attention][-1]) >= threads
    assert min(regions_of(model, 1)[Work.matmul][:-1]) == 576 // 32
    assert regions_of(model, 1, context=100)[Work.attention][-1] == 9  # one for each head


@pytest.mark.parametrize(("weights", "cache_type"), [("stored", "auto"), ("int4", "int8")])
def test_the_text_is_the_same_on_any_number_of_threads(folders, weights, cache_type):
    prompt, options = random_ids(1015), {"max_tokens": 24, "seed": 1, "logprobs": 0}
    alone = load_target(folders["narrow"], weights, 1, cache_type=cache_type)
    plain = eager(alone).generate(prompt, **options)
    for threads in (8, 16, 64):
        loaded = load_target(folders["narrow"], weights, threads, cache_type=cache_type)
        drafter = Oracle({tuple(prompt): plain.token_ids}, right=0.8, width=2)
        reply = eager(loaded, drafter).generate(prompt, **options)
        assert (reply.token_ids, reply.logprobs) == (plain.token_ids, plain.logprobs)
        assert min(reply.stats.accepted, reply.stats.rejected) > 0
