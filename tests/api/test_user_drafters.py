"""`--draft file.py:Name(arguments)`"""

import json
import pickle
import sys
from textwrap import dedent

import pytest

import forerun
from forerun.api import user_modules
from forerun.api.user_drafters import users_drafter

MINE = """
from __future__ import annotations
from dataclasses import dataclass
import forerun

@dataclass(frozen=True)
class Fixed(forerun.Drafter):
    token: int = 1
    note: object = None

    def propose(self, drafts):
        for draft in drafts:
            if 0 in draft.frontier:
                draft.add(0, self.token)

class Named(Fixed):
    name = "named"

class Broken(Fixed):
    def __init__(self):
        raise ValueError("no\\x1b[2Jgood")

class Other:
    pass

def repeat(tokens, count, *, times=1):
    return tokens[-count:] * times

instance = Fixed(7)
"""


@pytest.fixture(autouse=True)
def _imports_are_undone(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(user_modules, "_folders", set())
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write(folder, **modules):
    folder.mkdir(exist_ok=True)
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(dedent(text))
    return folder / f"{next(iter(modules))}.py"


@pytest.fixture
def mine(tmp_path):
    return write(tmp_path, mine=MINE)


@pytest.fixture
def generate(tiny_folder):
    return "generate", "--model", tiny_folder, "--prompt-ids=1,2", "--max-tokens=4", "--draft"


def test_classes_instances_and_functions(mine):
    made = users_drafter(f'{mine}:Fixed(3, note={{"a.py:b": [-1.5, None]}})')
    assert (made.token, made.note) == (3, {"a.py:b": [-1.5, None]})
    assert [users_drafter(f"{mine}:{n}").token for n in ("Fixed", "Fixed()", "instance")] == [
        1,
        1,
        7,
    ]
    assert pickle.loads(pickle.dumps(made)) == made  # although the file was named again
    assert users_drafter(f"{mine}:repeat(2, times=2)")([1, 2, 3]) == [2, 3, 2, 3]


def test_an_edited_file_runs_again(mine):
    users_drafter(f"{mine}:instance")
    mine.write_text(MINE.replace("Fixed(7)", "Fixed(8)"))
    assert users_drafter(f"{mine}:instance").token == 8


def test_neighbours_are_imported_early_or_late(tmp_path):
    text = (
        "import early\ndef f(tokens):\n    import late\n    return [early.N, late.N, late.f is f]"
    )
    file = write(tmp_path, lazy=text, early="N = 1", late="from lazy import f\nN = 2")
    assert users_drafter(f"{file}:f")([]) == [1, 2, True]


def test_no_installed_module_is_shadowed(tmp_path, monkeypatch, caplog):
    for name in ("colorsys", "wave"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    file = write(tmp_path, wave=f"{MINE}\nimport colorsys", colorsys="1 / 0")
    made = users_drafter(f"{file}:Fixed")
    assert pickle.loads(pickle.dumps(made)) == made
    assert __import__("wave").Wave_read
    assert "the installed colorsys" in caplog.text


def test_two_folders_with_the_same_names(tmp_path, caplog):
    text = "import part\ndef f(tokens):\n    return part.N"
    files = [write(tmp_path / str(n), same=text, part=f"N = {n}") for n in (1, 2)]
    assert [f([]) for f in [users_drafter(f"{file}:f") for file in files]] == [1, 2]
    assert "`import part` now finds" in caplog.text


def test_one_class_can_draft_twice(tiny, mine):
    drafts = [f"{mine}:{name}" for name in ("Fixed(1)", "Fixed(2)", "Named(1)", "Named(2)")]
    assert "Fixed(1) + Fixed(2) + named + named 4," in tiny.with_draft(drafts).description


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (":Fixed(3", "cannot read"),
        (":", "cannot read"),
        ("", "name the drafter"),
        (":Fixed(note=a.txt)", "which a.txt is not"),
        (":Fixed(print(1))", "literals"),
        (":Fixed(**{})", "without **"),
        (":Fixed(size=1)", "unexpected keyword argument 'size'"),
        (":instance(1)", "is an instance"),
        (":Other", "subclass of forerun.Drafter"),
        (":repeat", "'count'"),
        (":repeat(1, 2)", "too many"),
    ],
)
def test_a_mistake_gets_one_line(refused, generate, mine, name, words):
    assert words in refused(*generate, f"{mine}{name}")


def test_an_error_in_the_file_shows_only_the_users_frames(run, generate, mine, tmp_path):
    file = write(tmp_path, outer="import inner", inner="1 / 0")
    for draft, frames in ((f"{file}:f", 2), (f"{mine}:Broken", 1)):
        status, _, err = run(*generate, draft)
        assert (status, err.count('File "'), err.count(f'File "{tmp_path}')) == (2, frames, frames)
        assert err.splitlines()[-1].startswith("error: ")
    assert "ValueError: no\\x1b[2Jgood" in err


@pytest.mark.drafter_fallback
def test_a_strict_failure_does_not_repeat_the_arguments(tiny, mine):
    draft = f'{mine}:Fixed(-1, note="secret")'
    llm = tiny.with_draft(draft, draft_tokens=1, strict_drafts=True)
    with pytest.raises(forerun.ForerunError, match=r"^the drafter Fixed failed"):
        llm.generate([1], max_tokens=4, temperature=0)


def test_a_batch_stamps_the_arguments_and_not_strictness(run, tiny_folder, mine, monkeypatch):
    monkeypatch.chdir(mine.parent)
    (mine.parent / "in.jsonl").write_text('{"prompt": [1]}')

    def stamp(draft, *more):
        options = "--model", tiny_folder, "--max-tokens=3", "--accept=typical", "--draft", draft
        return json.loads(run("batch", "in.jsonl", *options, *more)[1])["batch"]

    first = stamp('mine.py:Fixed(note="a:b")')
    assert first == stamp(f'{mine}:Fixed(note="a:b")', "--strict-drafts")
    assert first != stamp('mine.py:Fixed(note="a:c")')
