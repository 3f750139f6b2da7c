"""What differs on macOS and Windows, as far as Linux can tell."""

import platform
import sys
from pathlib import Path

import pytest

import forerun
from forerun import _native
from forerun.common.shell import command_line


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (r"C:\models\m.gguf", "there is no file"),
        ("C:/models/m.gguf", "there is no file C:/models/m.gguf: check the path"),
        (r"C:\models\m", "there is no folder"),
        ("C:/m", "there is no folder"),
        (r"\\host\share\m", "there is no folder"),
        (r"models\m", "there is no folder"),
    ],
)
def test_a_windows_path_is_never_taken_for_a_name_on_the_hub(name, words):
    with pytest.raises(forerun.ForerunError, match=words):
        forerun.load(name)


def test_a_drive_does_not_divide_a_drafters_file_from_its_name(tiny_folder):
    with pytest.raises(forerun.ForerunError, match=r"there is no file C:\\x\\own.py$"):
        forerun.load(tiny_folder, draft=r"C:\x\own.py:Name")


@pytest.mark.parametrize(
    ("system", "line"),
    [
        ("linux", r"'C:\My Python\python' 'forerun[server]'"),
        ("win32", r'"C:\My Python\python" forerun[server]'),
    ],
)
def test_a_command_is_quoted_for_the_systems_shell(monkeypatch, system, line):
    monkeypatch.setattr(sys, "platform", system)
    assert command_line(r"C:\My Python\python", "forerun[server]") == line


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are the flags of x86-64")
def test_our_reading_of_cpuid_agrees_with_linuxs():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx512 = {"avx512f", "avx512bw", "avx512vl", "avx512dq"}
    needs = {"avx2": {"avx2", "fma", "f16c"}, "avx512": avx512}
    needs |= {name: {*avx512, "avx512_vnni", name} for name in ("avx512_vnni", "avx512_bf16")}
    found = {*_native.instruction_sets()} & {*needs}
    assert found == {name for name, needed in needs.items() if needed <= flags}
