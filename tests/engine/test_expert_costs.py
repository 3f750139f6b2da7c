"""The planner knows that each further row reads more experts, and learns how many more."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import eager, random_ids, save_tiny
from tiny_families import QWEN3_MOE

from forerun.api.loading import load_target
from forerun.backends.model import ForwardInput, Sparsity
from forerun.engine.planner.cost_model import MeasuredCosts
from forerun.engine.planner.expert_reads import ExpertReads
from forerun.engine.planner.planner import Planner

SPARSITY = Sparsity(chosen=8 / 128, weight=0.6)


def seconds(read):
    return 0.05 * (0.4 + 0.6 * read / SPARSITY.chosen)


def test_a_pass_reads_each_chosen_expert_once(tmp_path):
    model = load_target(save_tiny(tmp_path, "qwen3_moe", **QWEN3_MOE)).model
    assert model.sparsity.chosen == 3 / 7

    def read(tokens, parents):
        model.forward([ForwardInput(model.new_sequence(), tokens, parents, len(tokens))])
        return model.experts_read

    assert read([5], [-1]) == read([5] * 9, [-1] * 9) == 3 / 7
    assert 3 / 7 < read([5, 6], [-1, -1]) <= 6 / 7
    assert read(random_ids(200), list(range(-1, 199))) == 1


def test_further_rows_are_dear_before_any_has_been_tried(tmp_path, tiny):
    sizes = QWEN3_MOE | {"num_experts": 64, "moe_intermediate_size": 512}
    sparse = load_target(save_tiny(tmp_path, "qwen3_moe", **sizes))
    eager(sparse).generate([1], max_tokens=1)
    ratios = []
    for model in (tiny.model, sparse.model):
        (costs := Planner(model, []).costs).record(1, 0.05, prefill=False)
        ratios.append(costs.curve()[4] / costs.curve()[1])
    assert ratios[0] < 1.3
    assert ratios[1] > 2


@pytest.mark.parametrize("spread", [0.3, 1.0])
def test_how_many_more_is_learnt_from_short_trees_and_holds_for_longer_ones(spread):
    def read_by(rows):
        return 1 - (1 - SPARSITY.chosen) ** rows**spread

    model, random = SimpleNamespace(experts_read=0), np.random.default_rng(0)
    experts = ExpertReads(model, SPARSITY)
    costs = MeasuredCosts(experts)
    for rows in random.integers(1, 4, 200).tolist():
        model.experts_read = read_by(rows)
        costs.record(rows, seconds(model.experts_read), prefill=False)
        costs.curve()
    for rows in (2, 3, 4):
        assert costs.expected(rows) == pytest.approx(seconds(read_by(rows)), rel=0.08)
    assert 0.05 * np.exp(experts.expected(np.array(16.0))) == pytest.approx(
        seconds(read_by(16)), rel=0.05
    )


def test_a_pass_that_was_lucky_in_its_routing_makes_no_size_look_cheap():
    model = SimpleNamespace(experts_read=0)
    costs = MeasuredCosts(ExpertReads(model, SPARSITY))
    for rows, read in [(1, 1 / 16), (4, 3 / 16)] * 30 + [(4, 1 / 16)] * 2:
        model.experts_read = read
        costs.record(rows, seconds(read), prefill=False)
    costs.curve()
    assert costs.expected(4) == pytest.approx(seconds(3 / 16), rel=0.1)
    assert costs.expected(1) == pytest.approx(seconds(1 / 16), rel=0.03)
