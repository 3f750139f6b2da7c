"""Says where Forerun keeps the user's data, and writes files so that a crash loses none."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

from forerun.common.errors import ForerunError, first_line


def home() -> Path:
    given = os.environ.get("FORERUN_HOME")
    return Path(given or platformdirs.user_data_dir("forerun", appauthor=False)).expanduser()


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """Writes a file atomically, so that a crash leaves either the old file or the new one."""
    partial = path.with_name(path.name + ".part")
    try:
        write(partial)
        with partial.open("r+b") as file:  # Windows syncs only a file that is open for writing
            os.fsync(file.fileno())
        partial.replace(path)
    except Exception as error:  # torch and safetensors wrap the system's error in their own
        with suppress(OSError):
            partial.unlink()
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ForerunError(f"cannot write {path} ({cause}): mend that, and try again") from None
