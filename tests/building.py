"""Builds and installs Forerun in folders apart from the one that is under test."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT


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
        pytest.fail(f"install {missing}: CONTRIBUTING.md names Debian's packages")


def installed(folder, *requirements, **options):
    output_of(sys.executable, "-m", "venv", folder / "env")
    output_of(folder / "env/bin/pip", "install", *requirements, cwd=folder, **options)
    return folder / "env/bin"
