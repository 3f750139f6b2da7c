"""The output folder: the head, and under training/ what a run needs to go on after an
interruption."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError, first_line
from forerun.textfiles import read_json_object

FORMAT = 1
DISK_BUDGET = 16 << 30  # for replies and their hidden states


class Folder:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.work = out / "training"
        self.checkpoint = self.work / "checkpoint.pt"

    @contextmanager
    def claimed(self, run: dict[str, Any]) -> Iterator[None]:
        """`run` says what is being trained. A folder is only ever reused for the same."""
        run, path = {"format": FORMAT, **run}, self.work / "run.json"
        if path.is_file():
            earlier = read_json_object(path)
            if other := next((key for key in run if earlier.get(key) != run[key]), None):
                raise ForerunError(
                    f"{self.out} holds a run with another {other} ({earlier.get(other)!s:.80}): "
                    "choose a new --out"
                )
        elif self.out.exists() and (
            self.out.is_file()
            or any(p.is_file() and p.suffix != ".part" for p in self.out.rglob("*"))
        ):
            raise ForerunError(
                f"{self.out} is not empty and holds no training run: choose a new --out"
            )
        self.work.mkdir(parents=True, exist_ok=True)
        handle = os.open(self.work, os.O_RDONLY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ForerunError(f"another process is training in {self.out}") from None
            write_json(path, run)
            yield
        finally:
            os.close(handle)

    def shards(self) -> list[Path]:
        return sorted(self.work.glob("replies-*.safetensors"))

    def next_shard(self) -> Path:
        return self.work / f"replies-{len(self.shards()):05}.safetensors"

    def has_room(self) -> bool:
        """Within the budget, and leaving at least as much free as the replies take."""
        used = sum(path.stat().st_size for path in self.shards())
        return used < min(DISK_BUDGET, shutil.disk_usage(self.work).free)


def write_whole(path: Path, write: Callable[[Path], object]) -> None:
    """After a crash, the file is the old one or the new one."""
    partial = path.with_name(path.name + ".part")
    try:
        write(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except Exception as error:  # torch and safetensors wrap the system's error in their own
        partial.unlink(missing_ok=True)
        raise ForerunError(
            f"cannot write {path} ({first_line(error)}): make room, and run the same command again"
        ) from None


def write_json(path: Path, value: Any) -> None:
    write_whole(path, lambda to: to.write_text(json.dumps(value, indent=2) + "\n"))
