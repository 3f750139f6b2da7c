"""Every benchmark runs on tiny random models. Their figures mean nothing, so only shapes count."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from devices import on_triton
from support import save_tiny, slow, with_tokenizer

import forerun
from benchmarks import floors, libllama, page
from benchmarks.runner import BENCHMARKS, PAGE, settings_for

SLOW = ("peers", "kernels", "server", "large-model", "scaling", "gguf-startup", "roofline")
SLOW += ("hydra", "questions", "qwen", "gemma", "hostile", "commands", "tables")


def copy_of_this_build(folder):
    shutil.copytree(Path(forerun.__file__).parent, folder / "forerun")
    shutil.copy(forerun._native.__file__, folder / "forerun")  # an editable install has it apart
    return folder


@pytest.fixture(scope="module")
def options(tmp_path_factory, tiny_workload, stand_in):
    folder = tmp_path_factory.mktemp("benchmarks")
    for seed, name in enumerate(("target", "draft", "head")):
        with_tokenizer(folder / name, pad_token="<unk>")
        # llama.cpp's rounding needs whole blocks of 32, and the built-in prompts need the context.
        sizes = {"hidden_size": 96, "intermediate_size": 64, "max_position_embeddings": 2048}
        save_tiny(folder / name, seed=seed, vocab_size=283, **sizes)
    return tiny_workload | {
        "model": str(folder / "target"),
        "draft": str(folder / "draft"),
        "heads": [folder / "head"],
        "against": copy_of_this_build(folder / "build"),
        "llama_server": [stand_in("llama")],
        "work": folder / "work",
    }


def uniform_logits(library, file, texts, threads):
    return [np.zeros((len(ids), 320), np.float32) for ids in texts]


def measure(name, options, **changes):
    return BENCHMARKS[name](settings_for(name, **options | changes))


def case_of(name):
    return on_triton(name) if name.startswith("gpu") else slow(name) if name in SLOW else name


@pytest.mark.parametrize("name", [*map(case_of, BENCHMARKS)])
def test_a_benchmark_returns_the_table_that_the_floors_and_the_docs_expect(
    name, options, monkeypatch
):
    # llama.cpp's library cannot be had here, so its place is taken by one that knows nothing.
    monkeypatch.setattr(libllama, "library_of", lambda server: server)
    monkeypatch.setattr(libllama, "logits", uniform_logits)
    table = measure(name, options)
    assert len(table.rows) >= (1 if name == "kernel-sets" else 2)  # AVX2 may be the only set
    for label in table.rows:
        assert len(table.cells(label)) == len(table.columns) - 1
        assert all(isinstance(cell, str) or math.isfinite(cell) for cell in table.cells(label))
    for label, floor in floors.floors_of(name, table).items():
        assert not isinstance(table.cells(label)[-1], str)
        assert not isinstance(floor.at_most, str) or floor.at_most in table.rows
    if f"<!-- {name} -->\n|" in PAGE.read_text():
        header, *rows = page.split(PAGE, name)[1]
        if len(table.columns) > 2:
            assert header == list(table.columns)
        else:  # the draft's rows are absent if the planner, which goes by time, never called it
            labels = {row[0] for row in rows if not row[0].startswith("Draft:")}
            found = set(table.rows)
            if table.grouped:  # by the model's type, which is another here
                labels, found = (
                    {label.partition(": ")[2] for label in own} for own in (labels, found)
                )
            assert (header[0], labels - found) == (table.columns[0], set())
    if name == "compare":
        assert table.rows["Token ids"][-1] == table.rows["Log-probabilities"][-1] == "identical"
    if name == "gguf-accuracy":
        assert table.rows["Forerun"][-1] < table.rows["llama.cpp"][-1] / 20
    if name == "soak":
        assert table.rows["Server errors"] == table.rows["KV cache pages leaked"] == 0


def test_compare_runs_the_other_folder_and_notices_a_change(options, tmp_path):
    with (copy_of_this_build(tmp_path) / "forerun/__init__.py").open("a") as file:
        file.write("def load(**options):\n")
        file.write("    return __getattr__('load')(**options | {'weights': 'int8'})\n")
    assert (
        measure("compare", options, against=tmp_path).rows["Log-probabilities"][-1] == "DIFFERENT"
    )


def test_gsm8k_resumes_after_its_last_whole_line(options, tmp_path):
    measure("gsm8k", options, work=tmp_path, scale=0.03)
    (path,) = tmp_path.iterdir()
    first, second, third = path.read_text().splitlines(keepends=True)
    marked = json.loads(first)
    marked["methods"]["Greedy"][0] = marked["truth"]
    path.write_text(json.dumps(marked) + "\n" + second[:20])
    table = measure("gsm8k", options, work=tmp_path, scale=0.03)
    assert path.read_text() == json.dumps(marked) + "\n" + second + third
    assert table.rows["Greedy"][0] == pytest.approx(1 / 3)
    measure("gsm8k", options, work=tmp_path, max_tokens=3)
    assert len(list(tmp_path.iterdir())) == 2
