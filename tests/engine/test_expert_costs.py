"""The planner knows that each further row reads more experts, and learns how many more."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from support import FreeRows, eager, random_ids, save_tiny
from tiny_families import QWEN3_MOE

from forerun.api.llm import LLM
from forerun.api.loading import load_target
from forerun.api.service import Service
from forerun.backends.model import ForwardInput, Sparsity
from forerun.drafters.lookup import LookupDrafter
from forerun.engine.context import Context
from forerun.engine.drafter import Drafter
from forerun.engine.loop import Engine
from forerun.engine.planner.cost_model import MeasuredCosts
from forerun.engine.planner.expert_reads import ExpertReads
from forerun.engine.planner.planner import Planner
from forerun.engine.planner.settings import Settings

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


class Hinting(Drafter):
    """Is right, and says so, on one stretch of the reply. Elsewhere it has nothing."""

    def __init__(self, reply, stretch, confidence=0.95):
        self.reply, self.stretch, self.confidence, self.calls = reply, stretch, confidence, 0

    def is_promising(self, context):
        return len(context.tokens) - 1 in self.stretch

    def propose(self, drafts):
        for draft in (draft for draft in drafts if 0 in draft.frontier):
            self.calls, at, node = self.calls + 1, len(draft.context.tokens) - 1, 0
            while at in self.stretch and draft.wants(node):
                node, at = draft.add(node, self.reply[at], self.confidence), at + 1


def run_with_dear_rows(folder, stretch, planning_s, confidence=0.95):
    """A pass takes 0.7 s and 0.3 s for each row. Returns the reply, and the number of plans."""
    target, options = load_target(folder), {"max_tokens": 300, "seed": 1, "trace": True}
    drafter = Hinting(eager(target).generate([1], **options).token_ids, stretch, confidence)
    costs, looks, passes = FreeRows(), count(), [0.0]
    costs._curve = [0.7 + 0.3 * rows for rows in range(len(costs._curve))]
    planner = Planner(
        target.model,
        [drafter],
        costs=costs,
        settings=Settings(losing=0),
        clock=lambda: passes[0] + planning_s * next(looks),
    )
    forward = target.model.forward

    def timed_forward(batch, layers):
        passes[0] += costs.expected(len(batch[0].tokens))
        return forward(batch, layers)

    target.model.forward = timed_forward
    plans, grow = [], planner._grow
    planner._grow = lambda *arguments: plans.append(None) or grow(*arguments)
    llm = LLM(Service(Engine(target.target, planner), None, target.generation_config), "")
    return llm.generate([1], **options), len(plans)


def test_plans_that_gain_nothing_are_rare_until_a_drafter_is_promising(tiny_folder):
    free, dear = (run_with_dear_rows(tiny_folder, range(203, 211), s) for s in (0, 0.01))
    assert free[1] > 250
    assert dear[1] < 50
    assert dear[0].stats.accepted == free[0].stats.accepted > 5


def test_a_long_draft_is_verified_in_parts_where_rows_are_dear(tiny_folder):
    reply, _ = run_with_dear_rows(tiny_folder, range(200, 290), 0, confidence=0.98)
    first = next(len(step.draft) for step in reply.trace if step.draft)
    assert 8 < first < 30


def test_lookup_is_promising_after_three_tokens_that_it_has_seen():
    drafter = LookupDrafter()
    for tokens, expected in (([1, 2, 3, 4, 9, 2, 3], False), ([1, 2, 3, 4, 1, 2, 3], True)):
        assert drafter.is_promising(Context(tokens, 4, [], False, 0, "")) == expected
