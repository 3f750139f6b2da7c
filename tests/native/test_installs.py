"""Forerun installs from its wheel with no compiler, and from git, and runs outside the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest
from building import installed, output_of
from support import ROOT, SMOL

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    output_of("make", "wheel", f"DIST={folder}", cwd=ROOT)
    (found,) = folder.glob("*.whl")
    return found


@pytest.fixture
def bare(tmp_path):
    """Returns the options of a command whose PATH has only uv, and what uv's scripts call."""
    (tools := tmp_path / "tools").mkdir()
    for name in ("uv", "uvx"):
        (tools / name).symlink_to(Path(sys.executable).with_name(name))
    for name in ("dirname", "realpath"):
        (tools / name).symlink_to(shutil.which(name))
    own = {"PATH": tools, "UV_CACHE_DIR": tmp_path / "cache", "UV_PYTHON": sys.executable}
    own |= {"UV_TOOL_DIR": tmp_path / "tool", "UV_TOOL_BIN_DIR": tools}
    return {"env": os.environ | {name: str(path) for name, path in own.items()}}


def check_chat(*forerun, **options):
    settings = f"--model={SMOL}", "--temperature=0", "--max-tokens=20"
    question = "What is the capital of France?\n"
    assert "Paris" in output_of(*forerun, "chat", *settings, input=question, **options)


def follow_the_advice_for_an_extra(forerun, **options):
    refusal = subprocess.run([forerun, "serve"], capture_output=True, text=True, **options).stderr
    output_of(*shlex.split(refusal.partition(": run ")[2]), **options)


def test_the_wheel_and_the_source_hold_what_they_should(wheel):
    assert "manylinux" in wheel.name
    tracked = output_of("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines()
    package = {name.removeprefix("src/") for name in tracked if name.startswith("src/")}
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    about = {name.partition("/")[2] for name in names if ".dist-info/" in name}
    extension = f"forerun/_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    assert {name for name in names if ".dist-info/" not in name} == {*package, extension}
    assert {f"licenses/{name}" for name in tracked if "LICENSE" in name.upper()} <= about
    assert {"licenses/nanobind/LICENSE", "licenses/nanobind/robin_map.LICENSE"} <= about
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as archive:
        assert {name.partition("/")[2] for name in archive.getnames()} <= {*tracked, "PKG-INFO"}


def test_pip_installs_the_wheel_with_no_compiler(wheel, bare, tmp_path):
    tools = installed(tmp_path, "--only-binary=:all:", wheel, **bare)
    assert "torch" not in output_of(tools / "pip", "freeze")
    check_chat(tools / "forerun", cwd=tmp_path, **bare)
    follow_the_advice_for_an_extra(tools / "forerun", cwd=tmp_path, **bare)
    smoke = ROOT / "tests/native/smoke.py"
    assert "passed" in output_of(tools / "python", smoke, "--serve", cwd=tmp_path, **bare)


def test_uv_runs_the_wheel_and_adds_an_extra_without_pip(wheel, bare, tmp_path):
    check_chat("uvx", "--from", wheel, "forerun", cwd=tmp_path, **bare)
    output_of("uv", "tool", "install", wheel, cwd=tmp_path, **bare)
    follow_the_advice_for_an_extra("forerun", cwd=tmp_path, **bare)
    output_of(tmp_path / "tool/forerun/bin/python", "-c", "import forerun.server.app", cwd=tmp_path)


def test_pip_installs_from_git(tmp_path):
    check_chat(installed(tmp_path, f"git+file://{ROOT}") / "forerun", cwd=tmp_path)
