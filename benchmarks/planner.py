"""What each of the planner's constants is worth. A real machine's noise hides effects of a few
percent, so this runs the real loop and planner on a simulated model, drafter and clock."""

import math
import random
from dataclasses import dataclass, fields, replace
from functools import cache

import numpy as np

from benchmarks.settings import Settings
from benchmarks.table import Figure, Table
from forerun import Drafter
from forerun.backends.function import FunctionModel
from forerun.backends.model import Output
from forerun.engine.loop import Engine
from forerun.engine.planner import settings as constants
from forerun.engine.planner.planner import Planner
from forerun.engine.request import Request, RequestState
from forerun.engine.target import Target
from forerun.sampling.options import Options

# For each constant, the value that takes it out of the rule. For an average it is a plain mean.
WITHOUT = {
    "min_path_prob": 0,
    "rows_ahead": 1,
    "long_draft": 10**9,
    "rest": 0,
    "least_batch_gain": 1e9,
    "lone_rest": 0,
    "losing": 1e9,
    "least_loss": 1e9,
    "exploration_share": 0,
    "small_backlog": 1,
    "catch_up_tokens": 10**9,
    "horizon": 1e9,
    "expected_share": 1,
    "max_profit": 1e9,
    "outlier": 1e9,
    "timing_memory": 1e9,
    "speedup": (1, 1e9, 1e9),
    "usual_min_path_prob": (0, 1e9, 1e9),
    "efficiency": (1, 1e9, 1e9),
    "profit": (1e9, 1e9, 1e9),
    "blind_profit": (-1, 1e9, 1e9),
}
_VOCABULARY = 16
_LOGITS = np.eye(_VOCABULARY, dtype=np.float32)


@dataclass(frozen=True)
class Scenario:
    """Times are in plain passes."""

    acceptance: tuple[float, ...] = (0.7,)  # it goes through these as the requests go by
    row: float = 0.06  # for each row, paid a tile at a time, once it outweighs reading the weights
    tile: int = 2
    call: float = 0.08
    prefill: float = 0.015  # for each token that the drafter prefills
    node: float = 0.002  # Python's time for each node that the drafter extends
    prompt: int = 150
    reply: int = 100
    limit: int = 100_000  # the request's max_tokens
    batch: int = 1
    requests: int = 12


SCENARIOS = {
    "cheap rows": Scenario(limit=100),
    "dear rows": Scenario(row=0.15, tile=4),
    "free rows": Scenario(acceptance=(0.5,), row=0.002, call=0.005, prefill=0.0, node=0.01),
    "useless drafter": Scenario(acceptance=(0.02,), prompt=40),
    "slow drafter": Scenario(row=0.3, call=0.7, prefill=0.2),
    "short replies": Scenario(prompt=1500, reply=24, limit=24, requests=20),
    "early ends": Scenario(prompt=1500, reply=60, acceptance=(0.3,), prefill=0.03),
    "changing text": Scenario(acceptance=(0.02, 0.85, 0.85), requests=18),
    "late start": Scenario(
        acceptance=(0.02, 0.85), prompt=600, prefill=0.004, reply=400, requests=4
    ),
    "small batch": Scenario(batch=4, requests=16, reply=60),
    "full batch": Scenario(batch=16, row=0.12, requests=48, reply=40),
}


@cache
def _position(seed: int, position: int, acceptance: float) -> tuple[int, list[tuple[int, float]]]:
    """Returns the target's token, and the drafter's tokens with their confidences."""
    rng = random.Random(seed << 20 | position)
    right = rng.betavariate(2 * acceptance, 2 * (1 - acceptance))
    tokens, shares = rng.sample(range(1, _VOCABULARY), 4), [right, (1 - right) * acceptance / 2]
    truth = rng.choices(tokens[:3], [*shares, 1 - sum(shares)])[0]
    return truth, [(tokens[0], 0.1 + 0.8 * shares[0]), (tokens[1], 0.8 * shares[1])]


class World(FunctionModel, Drafter):
    """Is both the model and its drafter. A request's first token is its number."""

    takes_trees, shares_prefixes, prefill_rows = True, False, 128
    name = "simulation"

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.vocab_size, self.now, self._scenario, self._seed = _VOCABULARY, 0.0, scenario, seed
        self._rng, self._prefilled, self.pause = random.Random(seed), {}, 0.0

    def _spend(self, passes: float) -> None:
        """The machine is noisy, changes its speed now and then, and has hiccups."""
        level = 1 + 0.5 * (self.now // 400 % 2)
        hiccup = 20 * (self._rng.random() < 0.002)
        self.now += level * passes * self._rng.lognormvariate(0, 0.05) + hiccup

    def _at(self, number: int, position: int):
        rates = self._scenario.acceptance
        acceptance = rates[number * len(rates) // self._scenario.requests]
        return _position(self._seed << 10 | number, position, acceptance)

    def _forward(self, batch, hidden_state_layers):
        scenario, outputs = self._scenario, []
        count = sum(len(rows.tokens) for rows in batch)
        self._spend(max(1, 0.4 + scenario.row * scenario.tile * math.ceil(count / scenario.tile)))
        for rows in batch:
            number, depths = (rows.sequence.tokens or rows.tokens)[0], []
            for parent in rows.parents:
                depths.append(depths[parent] + 1 if parent >= 0 else len(rows.sequence.tokens) + 1)
            scored = depths[len(depths) - rows.num_logits :]
            end = scenario.prompt + scenario.reply - 1
            outputs.append(Output(_LOGITS[[self._at(number, p)[0] * (p < end) for p in scored]]))
        return outputs

    def backlog(self, context):
        return len(context.tokens) - self._prefilled.get(context, 0)

    def catch_up(self, context, tokens):
        self._prefilled[context] = self._prefilled.get(context, 0) + tokens
        self._spend(passes := max(self._scenario.call, self._scenario.prefill * tokens))
        self.pause = max(self.pause, passes * (len(context.tokens) > context.prompt_length + 2))

    def propose(self, drafts):
        rows = sum(
            len(draft.frontier) + max(0, self.backlog(draft.context) - 1) for draft in drafts
        )
        self._spend(
            self._scenario.call + (self._scenario.prefill / 2 + self._scenario.node) * (rows - 1)
        )
        for draft in drafts:
            tokens = draft.context.tokens
            self._prefilled[draft.context] = len(tokens)
            for node in draft.frontier:
                for proposal in self._at(tokens[0], len(tokens) + draft.depth(node))[1]:
                    draft.add(node, *proposal)

    def observe(self, context, outcome):
        if self.backlog(context) == len(outcome.path):  # it has computed the accepted tokens
            self._prefilled[context] = len(context.tokens) - 1


def _simulate(scenario: Scenario, settings: constants.Settings, seed: int) -> tuple[float, float]:
    """Returns the time that all requests take, and the longest that catching up holds a reply."""
    world = World(scenario, seed)
    engine = Engine(Target(world), Planner(world, [world], None, None, lambda: world.now, settings))
    for number in range(scenario.requests):
        prompt, options = [number] * scenario.prompt, Options(max_tokens=scenario.limit)
        engine.submit(RequestState(Request(prompt, options, frozenset([0])), _ignore, 1 << 20))
        while len(engine.requests) >= scenario.batch:
            engine.step()
    while engine.requests:
        engine.step()
    return world.now, world.pause


def _ignore(event) -> None:
    if isinstance(event, Exception):
        raise event


def planner(settings: Settings) -> Table:
    """Takes each of the planner's constants out in turn, and simulates what that costs."""
    seeds = range(max(1, round(3 * settings.scale)))
    scenarios = {
        name: replace(
            each, requests=settings.scaled(each.requests), reply=settings.scaled(each.reply)
        )
        for name, each in SCENARIOS.items()
    }

    def run(**changes):
        own = constants.Settings(**changes)
        runs = np.array([[_simulate(s, own, seed) for seed in seeds] for s in scenarios.values()])
        return runs[..., 0].sum(axis=1), runs[..., 1].max()

    usual, pause = run()
    rows = {"Nothing": ["", "", "", Figure(pause)]}
    for field in fields(constants.Settings):
        times, pause = run(**{field.name: WITHOUT[field.name]})
        added = times / usual - 1
        shares = (Figure(share, "+.1%") for share in (added.mean(), added.max()))
        rows[field.name] = [*shares, list(scenarios)[added.argmax()], Figure(pause)]
    columns = "Without", "Mean time", "Worst time", "Worst scenario", "Longest pause, in passes"
    return Table(rows, columns)
