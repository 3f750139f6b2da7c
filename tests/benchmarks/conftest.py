import json
import sys
from pathlib import Path

import pytest
from support import ROOT

sys.path.insert(0, str(ROOT))  # benchmarks/ is not installed

TASKS = ("writing", "translation", "summarization", "qa", "math_reasoning", "rag")


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """Returns a function that makes a llama-server of a name."""
    folder = tmp_path_factory.mktemp("servers")
    source = Path(__file__).with_name("stand_in_server.py").read_text()

    def named(name):
        (folder / name).write_text(f"#!{sys.executable} -S\n{source}")
        (folder / name).chmod(0o755)
        return str(folder / name)

    return named


@pytest.fixture(scope="session")
def tiny_workload(tmp_path_factory):
    """The options for a few short prompts, and for a tiny GGUF file."""
    from benchmarks import random_gguf

    folder = tmp_path_factory.mktemp("workload")
    prompts = [{"category": task, "turns": [f"{n} {task}"]} for n in range(4) for task in TASKS]
    problems = [{"question": f"{n}?", "answer": "#### 7"} for n in range(3)]
    for name, records in (("spec_bench.jsonl", prompts), ("gsm8k.jsonl", problems)):
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    sizes = {"vocab_size": 320, "hidden_size": 256, "intermediate_size": 96}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    file = random_gguf.write(folder / "tiny.gguf", sizes)
    options = {"threads": 1, "per_task": 1, "max_tokens": 4, "scale": 0.01}
    return options | {"data": folder, "files": [file], "draft_file": file}
