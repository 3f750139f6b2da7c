import json
import re
from dataclasses import astuple

from support import FreeRows, eager, engine_of

import forerun
from forerun.api.llm import LLM
from forerun.api.service import Service
from forerun.bench.drafters import drafter_results
from forerun.engine.loop import Engine
from forerun.engine.planner.planner import Planner

OPTIONS = {"max_tokens": 8, "temperature": 0}


class Knowing(forerun.Drafter):
    """Proposes `depth` true tokens, and a hopeless one."""

    def __init__(self, text, depth):
        self.text, self.depth = text, depth

    def propose(self, drafts):
        for draft in drafts:
            if 0 in draft.frontier:
                node, future = 0, self.text[len(draft.context.tokens) - 1 :]
                draft.add(0, (future[0] + self.depth) % draft.vocab_size, 0)
                for token in future[: self.depth]:
                    node = draft.add(node, token, 0.9)


def test_each_drafter_is_credited_with_its_tokens(tiny):
    text = eager(tiny).generate([1], **OPTIONS | {"max_tokens": 9}).token_ids
    drafters = Knowing(text, 1), Knowing(text, 3)
    planner = Planner(tiny.model, drafters, None, FreeRows(4), lambda: 0.0, names="ab")
    llm = LLM(Service(Engine(tiny.target, planner), None, tiny.generation_config), "")
    reply = llm.generate([1], trace=True, **OPTIONS | {"max_tokens": 9})
    counts = {name: astuple(own)[:4] for name, own in drafter_results([reply]).items()}
    assert counts == {"a": (4, 2, 2, 0), "b": (8, 6, 6, 4)}

    cut = llm.generate([1], trace=True, stop_token_ids=[text[2]], **OPTIONS)
    own = drafter_results([cut])["b"]
    assert (own.verified, own.accepted) == (cut.stats.drafted, cut.stats.accepted)


def test_all_methods_are_timed_and_the_prefill_is_not_decoding(tiny):
    class Slow(forerun.Drafter):
        reads, now = (-1,), 0.0

        def backlog(self, context):
            return 1000

        def spend(self, *arguments):
            self.now += 1

        propose = catch_up = read = observe = spend

    slow = Slow()
    planner = Planner(tiny.model, [slow], 1, FreeRows(), lambda: slow.now)
    llm = LLM(Service(Engine(tiny.target, planner), None, tiny.generation_config), "")
    (own,) = drafter_results([llm.generate([1] * 9, trace=True, **OPTIONS)]).values()
    spent = {method: seconds for method, seconds in own.seconds.items() if seconds}
    assert spent == {"propose": 6, "catch_up": 6, "read": 8, "observe": 8}
    assert (own.calls, own.ms_per_pass, own.decode_share) == (28, 28_000 / 8, 1)
    assert not engine_of(llm).drafters._accounts


def test_the_prediction_shows_only_if_it_drafts():
    llm = forerun.load(
        lambda tokens: [[0.0] * 257] * len(tokens), "bytes", draft="lookup", draft_tokens=2
    )
    replies = [
        llm.generate("a", trace=True, **OPTIONS | more) for more in ({}, {"prediction": "bc"})
    ]
    names = [list(drafter_results([reply])) for reply in replies]
    assert names == [["lookup"], ["the prediction", "lookup"]]


def test_the_command_shows_them(run, tiny_folder, tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": [1]}')
    options = "bench", "--model", tiny_folder, "--prompts", tmp_path / "p.jsonl", "--max-tokens=9"
    options += "--draft", tiny_folder, "--draft-weights=f32", "--draft-tokens=3"
    plain, drafted = json.loads(run(*options, "--json")[1])["overall"].values()
    ((name, own),) = drafted["drafters"].items()
    assert (plain["drafters"], name.endswith("(f32)"), own["accepted"]) == ({}, True, 6)
    assert re.search(
        rf" {own['proposed']} +6 +6 +6 +{own['calls']} +[\d.]+ +[\d.]+%", run(*options)[1]
    )
