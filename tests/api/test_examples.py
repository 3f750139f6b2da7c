"""The examples run, and so does the Python in the docs."""

import re
import runpy
import subprocess
import sys

import pytest
from serving import serving
from support import ROOT, SMOL

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = [s for page in PAGES for s in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)]


def test_the_pair_of_callables(capsys):
    runpy.run_path(ROOT / "examples/callables.py")
    tokens, calls = re.search(r"(\d+) tokens from (\d+) calls", capsys.readouterr().out).groups()
    assert int(calls) < int(tokens) / 2


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_the_docs(snippet, capsys, smol):
    with serving(smol.with_draft("lookup")) as served:
        exec(snippet.replace("http://127.0.0.1:8000", served.url), {})
    assert capsys.readouterr().out


def test_the_docs_links():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)\s]*)\)", page.read_text()):
            if (target := page.parent / path if path else page).exists() or "." in path:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert target.exists(), (page.name, path)
                assert anchor in ["", *slugs], (page.name, path, anchor)


@pytest.mark.slow
def test_the_speculator_in_transformers(run, tmp_path):
    assert run("train", "mlp", "--model", SMOL, "--out", tmp_path / "head", "--minutes=0.5")[0] == 0
    script = ROOT / "examples/speculator_in_transformers.py"
    out = subprocess.check_output([sys.executable, script, SMOL, tmp_path / "head"], text=True)
    assert re.fullmatch(r"Plain: [\d.]+ s\n.{50,}With the speculator: [\d.]+ s\n.{50,}", out, re.S)


@pytest.mark.slow
def test_the_poisoned_jury():
    out = subprocess.check_output([sys.executable, ROOT / "examples/poisoned_jury.py"], text=True)
    markers = {
        name: int(count) for name, count in re.findall(r"^\| ([\w ]+) \| (\d+) of", out, re.M)
    }
    print(out)
    assert markers["One poisoned member"] > 12
    assert markers["veto"] == markers["min"] == 0


def test_two_endpoints_as_draft_and_target(smol, gpt2):
    prompt, llm = "1, 2, 3, 4, 5,", smol.with_draft("none")
    with serving(gpt2.with_draft("none")) as draft, serving(llm) as target:
        urls = f"{draft.url}/v1", f"{target.url}/v1"
        command = [sys.executable, ROOT / "examples/two_endpoints.py", *urls, prompt]
        *drafts, reply, counts = subprocess.check_output(command, text=True).splitlines()
    text = llm.generate(prompt, raw=True, temperature=0, max_tokens=12).text
    assert reply.startswith(f"reply: {text!r}"[:-1])
    assert {line.partition(":")[0] for line in drafts} == {"draft"}
    assert int(counts.split()[0]) > 0
