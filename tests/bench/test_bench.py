import json
import re

import pytest
from support import GPT2, SMOL, with_tokenizer

import forerun
from forerun.api.workload import read_cases
from forerun.bench.bench import acceptance_by_depth
from forerun.engine.events import Pass


@pytest.fixture
def id_prompts(tmp_path):
    lines = [{"task": task, "prompt": [n + 1, 5]} for n, task in enumerate(["a", "b", "a"])]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return tmp_path / "prompts.jsonl"


def test_bench_compares_drafters_by_task(run, tiny_folder, id_prompts, tmp_path):
    drafts = "--draft", tiny_folder, "--draft-weights=f32", "--draft-tokens=4", "--compare=lookup"
    options = "--prompts", id_prompts, "--max-tokens=21", "--json", "--plot", tmp_path / "plot.svg"
    status, out, err = run("bench", "--model", tiny_folder, *drafts, *options)
    report = json.loads(out)
    assert status == 0
    assert list(report["overall"]) == ["plain", str(tiny_folder), "lookup"]
    assert [task["lookup"]["tokens"] for task in report["tasks"].values()] == [42, 21]
    perfect = report["overall"][str(tiny_folder)]
    assert (perfect["tokens_per_pass"], perfect["acceptance_by_depth"]) == (21 / 5, [1] * 4)
    assert perfect["same_text"]
    assert "of 9" in err
    assert ">lookup<" in (tmp_path / "plot.svg").read_text()


def test_bench_says_when_a_text_differs(run, tiny_folder, id_prompts):
    lossy = "--accept=threshold", "--accept-threshold=0", "--temperature=1"
    _, out, _ = run("bench", "--model", tiny_folder, "--prompts", id_prompts, *lossy)
    assert re.search(r"overall .* NO", out)


def test_bench_fills_a_template_from_a_table(run, refused, tmp_path):
    (table := tmp_path / "a.csv").write_text("Category;Word;input\na;hello;x\nb;world;y\n")
    assert [case.prompt for case in read_cases(table, template="{word}?")] == ["hello?", "world?"]
    options = "--model", with_tokenizer(tmp_path / "m"), "--max-tokens=2", "--json"
    out = run("bench", "--prompts", table, "--template={word}?", *options)[1]
    assert list(json.loads(out)["tasks"]) == ["a", "b"]
    assert "'Word'" in refused("bench", "--prompts", table, "--template={wrd}")
    assert "--prompts" in refused("bench", "--template={word}")


def test_bench_has_prompts_of_its_own(run):
    _, out, _ = run("bench", "--model", GPT2, "--max-tokens=4")
    assert len(re.findall(r"\d\.\d\dx .* yes", out)) == 7


def test_bench_refuses_before_it_runs(refused, tiny_folder, id_prompts):
    assert ".png" in refused("bench", "--plot=plot.doc")
    id_prompts.write_text('{"prompt": [1]}\n\n{"text": "hi"}')
    assert "line 3" in refused("bench", "--prompts", id_prompts)
    id_prompts.write_text('{"prompt": [1]}\n{"prompt": [999]}')
    assert "prompt 2" in refused("bench", "--model", tiny_folder, "--prompts", id_prompts)


def test_acceptance_counts_a_depth_only_where_there_were_draft_tokens():
    passes = [
        Pass([], [], [1]),
        Pass([4, 5, 6], [-1, 0, -1], [6, 9]),
        Pass([4, 5], [-1, 0], [4, 7]),
    ]
    assert acceptance_by_depth([*passes, Pass([4], [-1], [8])]) == [2 / 3, 0]


def test_the_estimate_is_the_textbooks_for_a_long_reply():
    result = forerun.estimate(acceptance=0.8, draft_cost=0.05, reply_tokens=10**6)
    textbook = [(1 - 0.8 ** (n + 1)) / 0.2 / (1 + 0.05 * n) for n in range(17)]
    assert result.speedups == pytest.approx(textbook, rel=0.01)
    assert result.draft_tokens == 8


def test_the_estimate_minds_rows_and_lengths():
    def estimate(**options):
        return forerun.estimate(acceptance=0.8, draft_cost=0.05, **options)

    assert estimate(row_cost=0.2).draft_tokens < estimate().draft_tokens
    assert estimate(row_cost=1).draft_tokens == 0
    assert estimate(reply_tokens=4).speedup < estimate().speedup
    assert estimate(reply_tokens=1).speedup == 1
    assert 1 < estimate(prompt_tokens=4000).request_speedup < estimate().request_speedup


def test_the_estimate_command(run, refused):
    _, out, _ = run("estimate", "--acceptance=0.8", "--draft-cost=0.05", "--row-cost=0.2")
    assert "Best draft size: 3 (2.95 tokens per pass)" in out
    assert "from 0 to 1" in refused("estimate", "--acceptance=80")


def test_the_estimate_measures_what_is_not_given(run, tmp_path):
    (tmp_path / "prompts.txt").write_text("Why is the sky blue?")
    model = "--model", SMOL, "--draft", SMOL, "--draft-weights=stored", "--draft-tokens=2"
    options = "--prompts", tmp_path / "prompts.txt", "--reply-tokens=19", "--draft-cost=0.01"
    result = json.loads(run("estimate", *model, *options, "--json")[1])
    assert (result["acceptance"], result["draft_cost"]) == (1, 0.01)


def test_rows_with_nothing_for_the_template_are_left_out(tmp_path, caplog):
    (table := tmp_path / "in.csv").write_text("id,word\n1,hello\n2,\n")
    assert [case.prompt for case in read_cases(table, template="{word}?")] == ["hello?"]
    assert "nothing for the template (1)" in caplog.text
