"""Whatever one scope has sent, another's reply, counts and drafts are those of a fresh engine."""

import asyncio
import re
import runpy
import socket
from dataclasses import replace

import httpx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from serving import serving, serving_command
from support import ROOT, SMOL, Oracle, eager, engine_of, random_ids, shared_data, state_of

import forerun
from forerun.api.drafter_loading import Drafting
from forerun.api.llm import service_of
from forerun.api.loading import load_target
from forerun.drafters import lookup
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.model import ModelDrafter
from forerun.drafters.recycle import RecycleDrafter
from forerun.engine import scopes
from forerun.engine.scopes import PerScope
from forerun.server import listening

Bigrams = runpy.run_path(ROOT / "examples/bigram_drafter.py")["Bigrams"]

# Few prompts and seeds, so that the scopes often send the same text, or a prefix of it.
SCOPES = ["", "a", "b"]
requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda n, seed: random_ids(n, seed, 32), st.sampled_from([3, 20, 40]), st.integers(0, 1)
        ),
        "cache_salt": st.sampled_from(SCOPES),
        "temperature": st.sampled_from([0, 1]),
        "seed": st.integers(0, 1),
        "max_tokens": st.sampled_from([4, 16]),
    }
)


def sent(length, prompt_seed, scope, temperature, seed, max_tokens=16):
    options = {"temperature": temperature, "seed": seed, "max_tokens": max_tokens}
    return {"prompt": random_ids(length, prompt_seed, 32), "cache_salt": scope, **options}


def observed(llm, rounds):
    """What each scope sees. A round's requests run at once."""
    service, engine, seen = service_of(llm), engine_of(llm), {scope: [] for scope in SCOPES}
    engine.planner._plain_measured = True
    for together in rounds:
        reqs = []
        for options in map(dict, together):
            request = replace(service.request(options.pop("prompt"), options), trace=True)
            engine.submit(req := state_of(llm, request))
            reqs.append(req)
        while engine.requests:
            engine.step()
        for req in reqs:
            reply = req.reply(engine.target)
            counts = replace(reply.stats, estimated_speedup=0)  # that one is a timing
            seen[req.context.scope].append((reply.token_ids, counts, reply.trace))
    return seen


@pytest.fixture(scope="module")
def target():
    return load_target(shared_data("heads") / "target")


@pytest.mark.parametrize("kinds", ["lookup recycle", "model lookup", "eagle3 lookup", "bigrams"])
@settings(max_examples=12)
@given(
    st.lists(
        st.lists(requests, min_size=1, max_size=3, unique_by=lambda r: r["cache_salt"]),
        min_size=2,
        max_size=4,
    )
)
@example(  # lookup has so far gained nothing for "a", and is worth calling for "b"
    [
        [sent(3, 0, "a", 0, 0), sent(20, 1, "", 1, 0)],
        [sent(20, 0, "", 1, 0, 4), sent(3, 0, "b", 1, 1), sent(20, 1, "a", 1, 1)],
        [sent(20, 1, "b", 1, 1), sent(20, 0, "a", 0, 1)],
    ]
)
def test_no_scope_shows_in_another(target, kinds, rounds):
    def fresh():
        known = {
            "model": target.name,
            "eagle3": shared_data("heads") / "eagle3",
            "bigrams": Bigrams,
        }
        drafting = Drafting(
            target.model, target.source, None, target.placement, target.caller, None, "f32"
        )
        return eager(target, *drafting.drafters([known.get(k, k) for k in kinds.split()]).values())

    together = observed(fresh(), rounds)
    for scope in SCOPES:
        own = [[request for request in each if request["cache_salt"] == scope] for each in rounds]
        assert together[scope] == observed(fresh(), own)[scope]


@pytest.mark.parametrize("kind", [LookupDrafter, RecycleDrafter])
def test_within_a_scope_the_cache_and_the_drafters_remember(tiny, kind):
    llm, prompt = eager(tiny, kind(), rows=16), random_ids(30)
    first, other, again = (
        llm.generate(prompt, temperature=0, max_tokens=60, cache_salt=salt).stats for salt in "aba"
    )
    assert (other.cached_tokens, again.cached_tokens) == (0, 29)
    assert again.passes < 0.7 * first.passes == 0.7 * other.passes


def test_a_draft_models_cache_is_kept_apart(tiny):
    llm, prompt = eager(tiny, drafter := ModelDrafter(tiny.model), chain=2), random_ids(100)
    llm.generate(prompt, max_tokens=4, cache_salt="a")
    backlogs = [drafter.backlog(forerun.Context(prompt, 100, [], False, 0, s)) for s in "ab"]
    assert backlogs == [1, 100]


def test_a_drafter_that_knows_nothing_of_scopes_meets_only_one(tiny, caplog):
    llm = eager(tiny, Oracle({(1,): [2] * 9}), chain=2)
    drafted = [llm.generate([1], max_tokens=9, cache_salt=s).stats.drafted for s in ("", "a")]
    assert drafted[0] > drafted[1] == 0
    assert "scoped" in caplog.text


def test_memory_is_bounded_over_any_number_of_scopes(tiny, monkeypatch):
    monkeypatch.setattr(lookup, "_ALL_SCOPES_TOKENS", 100)
    llm = eager(tiny, drafter := LookupDrafter())
    for salt in range(20):
        llm.generate([1], max_tokens=30, cache_salt=str(salt))
    assert list(drafter._histories._values) == ["16", "17", "18", "19"]
    monkeypatch.setattr(scopes, "MAX_SCOPES", 2)
    values = PerScope(list)
    for scope in "abac":
        values[scope].append(scope)
    assert (values["a"], values["b"]) == (["a", "a"], [])


@pytest.mark.parametrize(
    "field", ["key", "user", "safety_identifier", "prompt_cache_key", "cache_salt"]
)
def test_a_client_cannot_read_anothers_prompt(smol, field):
    def cached(who, text):
        client = served.client.with_options(api_key=who if field == "key" else "one")
        body = {} if field == "key" else {field: who}
        reply = client.completions.create(model="", prompt=text, max_tokens=1, extra_body=body)
        return reply.usage.prompt_tokens_details.cached_tokens

    with serving(eager(smol), api_keys=["one", "two"]) as served:
        assert cached("one", "My PIN is 4821") == cached("two", "My PIN is 4821") == 0
        assert cached("one", "My PIN is 4821") > 4


@pytest.mark.parametrize("option", ["--host=0.0.0.0", "--allow-origin=*", "--allow-origin=null"])
@pytest.mark.parametrize("flag", [[], ["--no-api-key"]])
def test_a_server_that_others_can_reach_makes_a_key(run, tiny_folder, monkeypatch, option, flag):
    apps = []
    monkeypatch.setattr(socket.socket, "listen", lambda listener: None)  # so nobody can, here
    monkeypatch.setattr(listening, "run", lambda app, listener: apps.append(app))
    _, _, err = run("serve", "--model", tiny_folder, "--port=0", option, *flag)
    made = re.findall(r"API key: (\S+)", err)

    async def status(key):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(apps[0])) as client:
            headers = {"Authorization": f"Bearer {key}"}
            return (await client.get("http://localhost/v1/models", headers=headers)).status_code

    monkeypatch.undo()
    statuses = [asyncio.run(status(key)) for key in ("wrong", *made)]
    assert statuses == ([200] if flag else [401, 200])


def test_keys_from_a_file(tmp_path, refused):
    (tmp_path / "keys").write_text("# the team\r\nsesame\r\n\r\n  other \r\n", "utf-8-sig")
    with serving_command("--model", SMOL, "--api-key-file", tmp_path / "keys") as (_, served):
        for key, status in (("sesame", 200), ("other", 200), ("# the team", 401), ("", 401)):
            headers = {"Authorization": f"Bearer {key}".strip()}
            assert served.http.get("/v1/models", headers=headers).status_code == status
    for text, cause in (("\n", "no key"), ("one\ntwo words", "line 2 of")):
        (tmp_path / "keys").write_text(text)
        assert cause in refused("serve", "--api-key-file", tmp_path / "keys")
