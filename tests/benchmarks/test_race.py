"""The race against llama-server binaries, mostly with a stand-in whose times are known."""

import json
import os
import shutil

import psutil
import pytest

from benchmarks import floors
from benchmarks.llama_server import Launch, Peer
from benchmarks.runner import BENCHMARKS, settings_for
from benchmarks.table import Table
from forerun import ForerunError, _native


@pytest.fixture
def run(tiny_workload, tmp_path):
    def run(*servers, name="gguf", **changes):
        options = tiny_workload | {"llama_server": servers, "work": tmp_path} | changes
        return BENCHMARKS[name](settings_for(name, **options))

    before = psutil.Process().children()
    yield run
    assert not [
        p for p in psutil.Process().children() if p not in before and "--port" in p.cmdline()
    ]


def test_each_figure_meets_the_setting_that_is_best_at_it(run, stand_in, tmp_path, capsys):
    servers = stand_in("llama"), stand_in("ik")
    table = run(*servers)
    details = {label.partition(": ")[2]: row for label, row in table.details.rows.items()}
    lookup = "--spec-type suffix:n_max=8,n_min=1,suffix_min_match_len=3"
    drafting = f"{lookup} -md tiny.gguf --spec-type draft:n_max=3,p_min=0"
    assert {name: row[0].strip("`") for name, row in details.items() if row[0]} == {
        "llama.cpp, plain": "-fa on",
        "llama.cpp, speculative": "-fa on -md tiny.gguf --spec-type draft-simple "
        "--spec-draft-n-max 5 --spec-draft-p-min 0",
        "llama.cpp, lookup": "-fa on --spec-type ngram-map-k --spec-ngram-map-k-size-n 3 "
        "--spec-ngram-map-k-size-m 7",
        "ik_llama.cpp, plain": "-rtr -thp -fa on",
        "ik_llama.cpp, speculative": f"-rtr -thp -fa on {drafting}",
        "ik_llama.cpp, lookup": f"-rtr -thp -fa on {lookup}",
        "ik_llama.cpp, fastest prefill": f"-thp -fa on {lookup}",
    }
    assert capsys.readouterr().err.count("Skipped: ") == 2  # the stand-in lacks ngram-mod

    (raw,) = tmp_path.glob("*.jsonl")
    runs = list(map(json.loads, raw.read_text().splitlines()))
    ours = [run for run in runs if run["engine"] == "Forerun"]
    assert [run["prompt"] for run in runs] == sorted([*range(6)] * 9)
    prompts, replies = (sum(run[key] for run in ours) for key in ("prompt_tokens", "tokens"))
    decoding, prefill, requests, plain = table.rows.values()
    assert decoding[:3] == ["6", "ik_llama.cpp, speculative", pytest.approx(27)]
    assert decoding[4] == pytest.approx(details["Forerun"][1] / 27)
    assert prefill[2:4] == [pytest.approx(110), details["Forerun"][2]]
    # The peers' own replies were shorter. Which of these wins depends on the prompts' lengths.
    seconds = min(prompts / rate + (replies - 6) / speed for rate, speed in ((55, 27), (99, 16.5)))
    assert requests[2] == pytest.approx(seconds)
    assert requests[4] == pytest.approx(seconds / details["Forerun"][3])
    assert plain[1:4] == ["ik_llama.cpp, plain", pytest.approx(12), details["Forerun, plain"][1]]

    again = run(*servers).details
    assert [row[0] for row in again.rows.values()] == [row[0] for row in details.values()]
    assert "Trial" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "message"),
    [("crashing", "did not start"), ("caching", "prefilled 15 of"), ("plain", "cannot speculate")],
)
def test_a_faulty_peer_fails_the_run(fault, message, run, stand_in, tmp_path):
    with pytest.raises(ForerunError, match=message):
        run(stand_in(fault))
    assert not list(tmp_path.glob("*.json"))


def test_a_peer_that_prefills_a_cached_batch_again_fails_the_run(run, stand_in):
    with pytest.raises(ForerunError, match="prefilled a prompt again"):
        run(stand_in("forgetful"), name="gguf-batch")


def test_a_server_is_suspended_between_replies(stand_in, tmp_path):
    launch = Launch(tmp_path, tmp_path, 1, 256, tmp_path / "log")
    with launch.server(Peer.at(stand_in("llama")), "") as generate:
        (server,) = (p for p in psutil.Process().children() if "--port" in p.cmdline())
        for _ in range(2):
            assert generate([1, 2, 3], 4)["prompt_tokens"] == 3
            assert os.WIFSTOPPED(os.waitpid(server.pid, os.WUNTRACED)[1])
    assert not server.is_running()


@pytest.mark.parametrize(
    ("sets", "missed"), [(["avx2"], []), (["avx2", "avx512_vnni"], ["Q8_0: decoding, tokens/s"])]
)
def test_the_floors_follow_the_processor_and_the_files(sets, missed, monkeypatch):
    monkeypatch.setattr(_native, "instruction_sets", lambda: sets)
    rows = {"Q8_0: decoding, tokens/s": 1.6, "Q6_K: decoding, tokens/s": 1}
    assert floors.check("gguf", Table(rows))[1] == missed
    assert floors.check("gguf", Table({"Q8_0 on avx2: decoding, tokens/s": 1.6}))[1] == []
    assert len(floors.check("gguf", Table({"Q4_K_M: renamed": 9}))[1]) == 4


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on the PATH")
def test_a_real_llama_cpp(run):
    table = run(shutil.which("llama-server"))
    assert all(row[1] > 0 for row in table.details.rows.values())
    table = run(shutil.which("llama-server"), name="gguf-accuracy", scale=1)
    assert 0 < table.rows["llama.cpp"][-1] < 0.01
