"""Other builds of the C++: sanitizers, other processors and other systems."""

import os
import platform
import sys
import sysconfig
from importlib.resources import files

import pytest
from building import built, installed, output_of, require
from programs import SETS
from support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from x86-64")


def test_the_thread_sanitizer_finds_nothing():
    program = built("thread", "FORERUN_SANITIZE=thread")
    assert "portable" in output_of("setarch", platform.machine(), "-R", program)


def test_the_address_and_undefined_behaviour_sanitizers_find_nothing(tmp_path):
    flags = "FORERUN_SANITIZE=address,undefined"
    assert "portable" in output_of(built("address", flags))
    settings = f"-Ccmake.define.{flags}", f"-Cbuild-dir={ROOT}/build/address-module"
    tools = installed(tmp_path, ROOT, *settings, "pytest", "pytest-timeout", "hypothesis")
    libraries = [
        output_of("c++", f"-print-file-name=lib{n}.so").strip() for n in ("asan", "stdc++")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    names = "native/test_kernels", "native/test_blocks", "native/test_attention"
    names += "common/test_textfiles", "formats/test_damaged_files", "formats/test_damaged_gguf"
    tests = [ROOT / f"tests/{name}.py" for name in names]
    assert " passed" in output_of(tools / "pytest", "-s", *tests, env=environment, cwd=tmp_path)


@on_x86
def test_neon_under_qemu():
    require("qemu-aarch64", "aarch64-linux-gnu-g++")
    program = built(
        "aarch64",
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        "CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "CMAKE_EXE_LINKER_FLAGS=-static",
    )
    sets = ["neon_i8mm", "neon_dot", "neon", "portable"]
    for lacking, cpu in enumerate(("max", "neoverse-n1", "cortex-a53")):
        assert output_of("qemu-aarch64", "-cpu", cpu, program).split() == sets[lacking:]


@pytest.mark.skipif("avx512_vnni" not in SETS, reason="the AMX kernels use AVX-512 too")
def test_the_amx_kernels_against_a_model_of_the_tiles():
    assert "amx_model" in output_of(built("x86")).split()


@on_x86
def test_older_processors_meet_no_newer_instruction():
    require("qemu-x86_64")
    program = built("x86")
    for cpu, sets in (("Nehalem", []), ("Haswell", ["avx2"])):
        assert output_of("qemu-x86_64", "-cpu", cpu, program).split() == [*sets, "portable"]
    # The linker could swap a weak symbol for another instruction set's copy.
    objects = list((ROOT / "build/x86/CMakeFiles").glob("kernels_*/**/*.o"))
    assert len(objects) == 7
    assert " W " not in output_of("nm", *objects)


def cross_built(target, system, processor):
    """Builds with Zig's Clang, which has the headers of macOS and of MinGW."""
    folder, zig = ROOT / "build" / target, files("ziglang") / "zig"
    folder.mkdir(parents=True, exist_ok=True)
    spelling = '"${@/#-march=armv8.2-a/-mcpu=generic+v8_2a}"'  # Zig names processors in its own way
    for tool, arguments in (("c++", f"-target {target} {spelling}"), ("ar", '"$@"')):
        (folder / tool).write_text(f'#!/bin/bash\nexec "{zig}" {tool} {arguments}\n')
        (folder / tool).chmod(0o755)
    program = built(
        target,
        f"CMAKE_SYSTEM_NAME={system}",
        f"CMAKE_SYSTEM_PROCESSOR={processor}",
        f"CMAKE_CXX_COMPILER={folder}/c++",
        f"CMAKE_AR={folder}/ar",
        "CMAKE_RANLIB=true",
    )
    return folder / "c++", program


def test_the_kernels_and_the_bindings_build_for_macos():
    compiler, program = cross_built("aarch64-macos.11.0", "Darwin", "arm64")
    assert program.read_bytes().startswith(bytes.fromhex("cffaedfe0c000001"))  # Mach-O for arm64
    assert b"neon_i8mm" in program.read_bytes()
    # Linux's Python headers do for this, since both systems are Unix with 64-bit longs.
    includes = "-isystem", sysconfig.get_path("include"), "-isystem", files("nanobind") / "include"
    options = (
        "-std=c++20",
        "-O0",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-o",
        program.with_name("module.o"),
    )
    output_of(compiler, *options, *includes, "-c", ROOT / "csrc/module.cpp")


@on_x86
def test_the_kernels_build_for_windows_and_run_under_wine(tmp_path):
    require("wine")
    _, program = cross_built("x86_64-windows-gnu", "Windows", "AMD64")
    environment = os.environ | {"WINEPREFIX": str(tmp_path), "WINEDEBUG": "-all"}
    sets = output_of("wine", program.with_suffix(".exe"), env=environment).split()
    assert sets == [name for name in SETS if name != "amx"]


@pytest.mark.parametrize("system", ["win32", "darwin"])
def test_the_python_uses_no_name_that_a_system_lacks(system):
    options = f"--platform={system}", f"--cache-dir=build/mypy-{system}"
    assert "no issues" in output_of(sys.executable, "-m", "mypy", *options, cwd=ROOT)
