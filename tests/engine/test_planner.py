"""The planner's choices, on a simulated clock."""

from itertools import count

import numpy as np
import pytest
from support import Oracle, eager, engine_of, random_ids

from forerun.api.loading import load_target
from forerun.engine.drafter import Drafter
from forerun.engine.loop import Engine
from forerun.engine.planner.calibration import Calibration, new_request_bias
from forerun.engine.planner.cost_model import MeasuredCosts
from forerun.engine.planner.planner import Planner
from forerun.engine.request import RequestState

OPTIONS = {"max_tokens": 300, "seed": 1, "temperature": 2.0}


class World:
    """A pass costs 1 up to `free_rows` rows, and rises in proportion from there."""

    def __init__(self, folder, free_rows, call_cost, others=(), intercept=0):
        self.now = 0.0
        target = load_target(folder, threads=1)
        self._replies = {(p,): eager(target).generate([p], **OPTIONS).token_ids for p in range(16)}
        forward = target.model.forward

        def timed_forward(batch, hidden_state_layers):
            self.now += intercept + max(1, sum(len(rows.tokens) for rows in batch) / free_rows)
            return forward(batch, hidden_state_layers)

        def timed_propose(drafts):
            self.now += call_cost
            self.oracle.propose(drafts)

        target.model.forward = timed_forward
        drafter = Oracle({})
        drafter.propose = timed_propose
        self.llm = eager(target)
        self.engine = Engine(
            target.target, Planner(target.model, [*others, drafter], clock=lambda: self.now)
        )
        self._free_rows = free_rows

    def run(self, right, sequences=1, depth=20):
        """The speed-up over plain decoding, and the replies."""
        self.oracle = Oracle(self._replies, right, depth=depth)
        requests = [self.llm._request([p], OPTIONS, False, True, False) for p in range(sequences)]
        reqs, started = (
            [RequestState(request, lambda event: None, 512) for request in requests],
            self.now,
        )
        for req in reqs:
            self.engine.submit(req)
        while self.engine.requests:
            self.engine.step()
        plain = OPTIONS["max_tokens"] * max(1, sequences / self._free_rows)
        return plain / (self.now - started), [req.reply(self.engine.target) for req in reqs]


@pytest.mark.parametrize("free_rows", [4, 12])
def test_the_draft_fits_the_machine(tiny_folder, free_rows):
    speedup, (reply,) = World(tiny_folder, free_rows, call_cost=0.1).run(right=0.8)
    assert abs(np.median([len(step.draft) + 1 for step in reply.trace]) - free_rows) <= 2
    assert speedup > 0.8 * (1 - 0.8**free_rows) / 0.2 / 1.1
    assert reply.stats.estimated_speedup == pytest.approx(speedup, rel=0.15)


def test_the_tree_grows_to_the_32_rows_that_amx_makes_free(tiny_folder):
    speedup, (reply,) = World(tiny_folder, 32, call_cost=0.1).run(right=0.97, depth=60)
    assert 26 <= np.median([len(step.draft) + 1 for step in reply.trace[3:]]) <= 38
    assert speedup > 9


class Boaster(Drafter):
    """Is sure of a long chain of wrong tokens, as lookup can be, and takes no time."""

    def propose(self, drafts):
        for draft in drafts:
            node = 0
            for _ in range(40 * (len(draft.context.tokens) < 5 and 0 in draft.frontier)):
                node = draft.add(node, 0, 1.0)


def test_a_drafter_is_not_blamed_for_exposing_anothers_wrong_tokens(tiny_folder):
    honest = World(tiny_folder, 8, call_cost=0.4).run(right=0.9, depth=3)[0]
    world = World(tiny_folder, 8, call_cost=0.4, others=[Boaster()])
    assert world.run(right=0.9, depth=3)[0] > 0.9 * honest > 1.5


def test_drafting_stops_when_it_does_not_pay_and_resumes_when_it_does(tiny_folder):
    world = World(tiny_folder, free_rows=8, call_cost=0.2)
    assert world.run(right=0)[0] > 0.95
    assert world.run(right=0)[0] > 0.97
    assert world.run(right=0.9)[0] > 1.5


def test_a_drafter_that_is_right_but_too_slow_is_left_alone(tiny_folder):
    assert World(tiny_folder, free_rows=2, call_cost=3).run(right=1)[0] > 0.95


def test_sequences_share_the_rows_of_a_pass(tiny_folder):
    assert World(tiny_folder, 16, call_cost=0.05).run(right=0.8, sequences=4)[0] > 2
    assert World(tiny_folder, 8, call_cost=0.05).run(right=0.8, sequences=16)[0] > 0.95


@pytest.mark.parametrize(("right", "rests"), [(0, True), (1, False)])
def test_a_full_batch_is_planned_only_now_and_then_unless_that_pays(tiny_folder, right, rests):
    world = World(tiny_folder, free_rows=4, call_cost=0, intercept=1)
    world.run(1, sequences=8, depth=1)  # shows what rows cost
    planner, plans = world.engine.planner, count()
    grow = planner._grow
    planner._grow = lambda *arguments: (next(plans), grow(*arguments))[1]
    passes = world.run(right, sequences=8)[1][0].stats.passes
    assert (next(plans) < passes / 4) == rests


def test_a_batch_rests_where_rows_are_cheap_but_planning_is_not(tiny_folder):
    world = World(tiny_folder, free_rows=64, call_cost=0)
    planner, plans = world.engine.planner, count()
    ready = planner._ready

    def slow_ready(*arguments):
        next(plans)
        world.now += 0.2
        return ready(*arguments)

    planner._ready = slow_ready
    assert world.run(right=0, sequences=8)[0] > 0.95
    assert next(plans) < 300 / 4
    assert world.run(right=1, sequences=8)[0] > 3


def test_a_lone_request_rests_only_while_planning_slows_it(tiny_folder):
    world = World(tiny_folder, free_rows=64, call_cost=0)
    ready = world.engine.planner._ready

    def slow_ready(*arguments):
        world.now += 0.25
        return ready(*arguments)

    world.engine.planner._ready = slow_ready
    assert world.run(right=0)[0] > 0.92
    assert world.run(right=0.8)[0] > 2


def test_the_time_that_drafters_spend_on_each_row_counts_as_its_cost(tiny_folder):
    world = World(tiny_folder, free_rows=64, call_cost=0)

    def observe(context, outcome):
        world.now += 0.5 * (len(outcome.tokens) - 1)

    world.engine.drafters.all[0].observe = observe
    assert world.run(right=0.3)[0] > 0.9


def test_the_estimated_speed_up_allows_for_the_time_of_sampling(tiny_folder):
    world = World(tiny_folder, free_rows=64, call_cost=0)
    score = world.engine.target.score

    def slow_score(*arguments):
        world.now += 1
        return score(*arguments)

    world.engine.target.score = slow_score
    for sequences in (1, 4):
        estimate = world.run(right=0, sequences=sequences)[1][0].stats.estimated_speedup
        assert estimate == pytest.approx(1, abs=0.05)


def test_short_passes_of_one_size_share_an_update():
    costs = MeasuredCosts()
    for rows in (1, 8):
        costs.record(rows, 0.002, prefill=False)
    before = costs.expected(8)
    costs.record(8, 0.003, prefill=False)
    assert costs.expected(8) == before
    for _ in range(40):
        costs.record(8, 0.003, prefill=False)
    assert costs.expected(8) == pytest.approx(0.003, rel=0.1)


def test_only_the_requests_that_gained_little_rest(tiny_folder):
    world = World(tiny_folder, free_rows=4, call_cost=0, intercept=1)
    world.run(1, sequences=8, depth=1)
    planner, planned = world.engine.planner, []
    grow = planner._grow
    planner._grow = lambda drafts, *others: (planned.append(set(drafts)), grow(drafts, *others))[1]
    world.oracle = Oracle(world._replies, right=0)
    requests = [world.llm._request([p], OPTIONS, False, True, False) for p in range(9)]
    *batch, newcomer = (RequestState(request, lambda event: None, 512) for request in requests)
    for req in batch:
        world.engine.submit(req)
    while not planned or planned[-1]:  # until a pass has no plan
        planned += [None] * bool(planned)
        world.engine.step()
    planned.clear()
    world.engine.submit(newcomer)
    for _ in range(2):
        world.engine.step()
    assert planned == [{newcomer}]


def test_a_slow_first_pass_is_forgotten_at_the_next():
    costs = MeasuredCosts()
    costs.record(8, 0.27, prefill=True)
    costs.record(8, 0.06, prefill=False)
    assert costs.expected(8) == pytest.approx(0.06, rel=0.2)


class Reader(Drafter):
    """Must prefill 100 tokens before it can draft, which is all that takes time."""

    def __init__(self):
        self.caught_up = set()

    def backlog(self, context):
        return 1 if context in self.caught_up else 100

    def catch_up(self, context, tokens):
        self.caught_up.add(context)

    def propose(self, drafts):
        pass


@pytest.mark.parametrize("chain", [None, 3])
def test_a_drafter_reads_the_prompt_only_after_the_first_token(tiny, chain):
    engine, events = engine_of(llm := eager(tiny, reader := Reader(), chain=chain)), []
    request = llm._request(random_ids(300), {"max_tokens": 100}, False, False, False)
    engine.submit(RequestState(request, events.append, 512))
    while not events:
        engine.step()
    assert not reader.caught_up
    engine.step()
    assert reader.caught_up


def test_a_drafters_prefill_does_not_change_the_trees_that_follow(tiny_folder):
    def trees(prefill_cost):
        def catch_up(context, tokens):
            reader.caught_up.add(context)
            world.now += prefill_cost

        (reader := Reader()).catch_up = catch_up
        world = World(tiny_folder, free_rows=2, call_cost=0.1, others=[reader], intercept=2)
        trace = world.run(right=0.8)[1][0].trace
        assert reader.caught_up
        return [len(step.draft) for step in trace]

    assert trees(500) == trees(0)


@pytest.mark.parametrize(("free_rows", "read"), [(64, 8), (4, 2)])
def test_a_batch_is_read_only_if_it_has_rows_to_spare(tiny, free_rows, read):
    """Two are always read, which shows what reading costs: the first call may be a slow one."""
    engine = engine_of(llm := eager(tiny, reader := Reader(), rows=free_rows))
    engine.planner.clock = lambda: 0.6 * len(reader.caught_up)
    for prompt in range(8):
        request = llm._request([prompt], {"max_tokens": 100}, False, False, False)
        engine.submit(RequestState(request, lambda event: None, 512))
    for _ in range(3):
        engine.step()
    assert len(reader.caught_up) == read


def test_costs_are_learnt_through_noise_and_follow_a_change_of_speed():
    costs, random = MeasuredCosts(), np.random.default_rng(0)
    for level in (0.01, 0.03):
        for rows in random.integers(1, 25, 200).tolist():
            hiccup = 20 if random.random() < 0.02 else 1
            costs.record(rows, level * max(1, rows / 8) * random.lognormal(0, 0.05) * hiccup, False)
        learnt = [costs.expected(rows) / level for rows in (1, 8, 16, 24)]
        assert learnt == pytest.approx([1, 1, 2, 3], rel=0.15)


def test_confidences_are_corrected_by_experience():
    calibration, random = Calibration(), np.random.default_rng(0)
    confidences = {0: {5: 0.9}, 1: {6: 0.1}}  # a boaster, and a modest drafter
    for truth in random.choice([5, 6, 7], 600, p=[0.2, 0.6, 0.2]).tolist():
        calibration.learn(confidences, new_request_bias(), truth)
    assert calibration.accept_probs(confidences, new_request_bias()) == pytest.approx(
        {5: 0.2, 6: 0.6}, abs=0.08
    )


def test_a_new_drafter_that_boasts_is_found_out_in_a_few_passes():
    calibration, request_bias, confidences = Calibration(), new_request_bias(), {0: {5: 0.9}}
    for _ in range(5):
        calibration.learn(confidences, request_bias, 7)
    assert calibration.accept_probs(confidences, request_bias)[5] < 0.2


@pytest.mark.parametrize("slow_call", [0, 1, 20])
def test_one_slow_call_does_not_condemn_a_drafter(tiny_folder, slow_call):
    world = World(tiny_folder, free_rows=8, call_cost=0.1)
    drafter, calls = world.engine.drafters.all[0], count()
    usual = drafter.propose

    def propose(drafts):
        world.now += 50 * (next(calls) == slow_call)
        usual(drafts)

    drafter.propose = propose
    (reply,) = world.run(right=1)[1]
    assert reply.stats.tokens / reply.stats.passes > 5
