"""Writes commands that the user can paste into this system's shell."""

import shlex
import subprocess
import sys


def command_line(*words: str) -> str:
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
