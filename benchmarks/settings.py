"""The benchmarks' options, and the models and prompts that they select."""

import runpy
from argparse import ArgumentTypeError
from collections import Counter, namedtuple
from itertools import cycle, islice
from pathlib import Path

from forerun import ForerunError
from forerun.api.drafter_loading import DRAFT_WORDS
from forerun.api.loading import DEFAULT_MODEL, Loaded, load_target
from forerun.api.workload import Case, read_cases
from forerun.formats.gguf import Gguf

ROOT = Path(__file__).resolve().parents[1]
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
_TASKS = ("translation", "summarization", "qa", "math_reasoning", "rag")  # the rest is chat
_QUESTIONS = (
    "What are these texts about?",
    "Write a short story inspired by the first text.",
    "Summarize the second text in detail.",
)


def _positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


OPTIONS = {  # the default, the type and the help
    "model": (DEFAULT_MODEL, str, "The target model."),
    "draft": ("auto", str, "The drafter, as in `forerun generate`."),
    "weights": ("stored", str, "The type of the target's weights."),
    "threads": (None, int, "The number of Forerun's threads. Default: all cores."),
    "per_task": (2, _positive(int), "The number of prompts from each of Spec-Bench's six tasks."),
    "max_tokens": (96, _positive(int), "The most tokens in a reply."),
    "scale": (1.0, _positive(float), "A factor on the other sizes, such as request counts."),
    "data": (ROOT.parent / "shared/data", Path, "The folder of spec_bench.jsonl and gsm8k.jsonl."),
    "work": (ROOT / "build/benchmarks", Path, "The folder for generated models and results."),
    "write": (False, bool, "Also put the figures into docs/performance.md."),
    "against": (None, Path, "For compare: a folder that holds another build's forerun package."),
    "heads": ((), list, "For heads: folders from `forerun train`."),
    "openvino": ((), list, "For peers: a Python with openvino-genai, the target and the draft."),
    "files": ((), list, "GGUF files. gguf takes each, and the others take the first."),
    "llama_server": ((), list, "Binaries of llama.cpp's server, or of ik_llama.cpp's."),
    "draft_file": (None, Path, "The GGUF file of those servers' draft model."),
}


def from_tests(file: str, name: str):
    """Loads a helper on use, since its file may need an extra or a tool for development."""
    return runpy.run_path(str(ROOT / "tests" / file))[name]


def gguf_type(file: Path) -> str:
    """Checks a GGUF file, and returns the name of its mix of weight types."""
    return Gguf.read(str(file), file).recipe or file.stem


def defaults(**own):
    """Gives a benchmark its own defaults. The command line overrides them."""
    return lambda function: setattr(function, "defaults", own) or function


class Settings(namedtuple("Settings", OPTIONS, defaults=[d for d, _, _ in OPTIONS.values()])):
    """Has each of the options as an attribute."""

    @property
    def draft_model(self) -> str:
        """The draft as a model's name, for uses that cannot take a word such as `auto`."""
        return SMALL if self.draft in DRAFT_WORDS else self.draft

    @property
    def greedy(self) -> dict:
        return {"temperature": 0, "seed": 0, "max_tokens": self.max_tokens}

    def loading(self, **changes) -> dict:
        """Returns the options for `forerun.load`."""
        return {
            key: getattr(self, key) for key in ("model", "draft", "weights", "threads")
        } | changes

    def flags(self, **changes) -> list[str]:
        return [f"--{key}={value}" for key, value in self.loading(**changes).items() if value]

    def load(self, **changes) -> Loaded:
        """Loads the target's weights, which all engines made by `with_draft` then share."""
        return load_target(**{k: v for k, v in self.loading(**changes).items() if k != "draft"})

    def scaled(self, size: int) -> int:
        return max(2, round(size * self.scale))

    def data_file(self, name: str) -> Path:
        if not (self.data / name).is_file():
            raise ForerunError(f"there is no {name} in {self.data}: give its folder with --data")
        return self.data / name

    def gguf_files(self) -> list[Path]:
        if not self.files:
            raise ForerunError("the benchmarks of GGUF files need --files")
        return [Path(file).expanduser().absolute() for file in self.files]

    def work_file(self, name: str) -> Path:
        self.work.mkdir(parents=True, exist_ok=True)
        return self.work / name

    def cases(self, per_task: int | None = None) -> list[Case]:
        """The first prompts of each of Spec-Bench's six tasks (Xia et al., 2024)."""
        seen, cases = Counter(), []
        for case in read_cases(self.data_file("spec_bench.jsonl")):
            task = case.task if case.task in _TASKS else "chat"
            seen[task] += 1
            if seen[task] <= (per_task or self.per_task):
                cases.append(Case(task, case.prompt))
        return cases

    def prompts(self, *tasks: str, per_task: int | None = None) -> list[str]:
        return [case.prompt for case in self.cases(per_task) if not tasks or case.task in tasks]

    def long_prompts(self, llm, length: int) -> list[str]:
        """Questions that each follow the same articles, and come to about this many tokens."""
        articles = self.prompts("summarization", "rag", per_task=8)
        ids = [token for text in articles for token in llm.encode(f"{text}\n\n", raw=True)]
        text = llm.decode(list(islice(cycle(ids), self.scaled(length - 60))))
        return [f"{text}\n\n{question}" for question in _QUESTIONS]

    def batches(self) -> list[list[str]]:
        """Groups of four chat and four math prompts. Their long replies keep a batch full."""
        count = 4 * self.per_task
        chat, math = (self.prompts(task, per_task=count) for task in ("chat", "math_reasoning"))
        return [chat[at : at + 4] + math[at : at + 4] for at in range(0, len(chat), 4)]
