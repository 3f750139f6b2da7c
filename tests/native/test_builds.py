"""Other builds of the C++: sanitizers, other processors, and installs outside the checkout."""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys

import pytest
from programs import SETS
from support import ROOT, SMOL

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from x86-64")


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def built(name, *definitions):
    folder = ROOT / "build" / name
    options = [f"-D{definition}" for definition in ("FORERUN_WERROR=ON", *definitions)]
    output_of("cmake", "-S", ROOT, "-B", folder, *options)
    output_of("cmake", "--build", folder, "--parallel", str(os.cpu_count()))
    return folder / "tests/native/kernels_test"


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.fail(f"install {missing}: Debian has them in qemu-user and g++-aarch64-linux-gnu")


def installed(folder, *requirements):
    output_of(sys.executable, "-m", "venv", folder / "env")
    output_of(folder / "env/bin/pip", "install", *requirements, cwd=folder)
    return folder / "env/bin"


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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_outside_the_checkout_without_torch(tmp_path, source):
    requirement = f"git+file://{ROOT}"
    if source == "wheel":  # by way of the source distribution, which must be whole
        output_of(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    tools = installed(tmp_path, requirement)
    assert "torch" not in output_of(tools / "pip", "freeze")
    options = f"--model={SMOL}", "--temperature=0", "--max-tokens=20", "--json"
    reply = output_of(
        tools / "forerun", "generate", "The capital of France?", *options, cwd=tmp_path
    )
    assert "Paris" in json.loads(reply)["text"]
    assert list((tmp_path / "env").rglob("forerun/server/page/page.js"))
    refusal = subprocess.run([tools / "forerun", "serve"], capture_output=True, text=True).stderr
    output_of(*shlex.split(refusal.partition(": run ")[2]), cwd=tmp_path)
    output_of(tools / "python", "-c", "import forerun.server.app")
