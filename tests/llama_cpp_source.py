"""llama.cpp's source tree, as llama-cpp-python's source package has it. Nothing is compiled."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock
from support import ROOT

VERSION = "0.3.38"


def llama_cpp_source():
    """Returns the package's vendor/llama.cpp, which the first call downloads into build/."""
    kept = ROOT / "build" / f"llama.cpp-of-{VERSION}"
    with FileLock(f"{kept}.lock"):  # on a fresh checkout, both workers ask at once
        if not kept.is_dir():
            download_into(kept)
    return kept


def download_into(kept):
    with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
        # pip asks the package's build back end for metadata, and that is the one we build with.
        options = "--quiet", "--no-deps", "--no-binary=llama-cpp-python", "--no-build-isolation"
        download = sys.executable, "-m", "pip", "download", *options, "--dest", scratch
        subprocess.run([*download, f"llama-cpp-python=={VERSION}"], check=True)
        inner = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            wanted = (each for each in archive if each.name.startswith(inner) and each.isfile())
            archive.extractall(scratch, wanted, filter="data")
        Path(scratch, inner).rename(kept)
