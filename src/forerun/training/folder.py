"""Manages the head's folder, and the state from which an interrupted run resumes.

The state holds the prompts, so it lives beside the folder that gets published, and not inside it.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import lock_descriptor

from forerun.common.errors import ForerunError, log
from forerun.common.storage import write_whole
from forerun.common.textfiles import read_json_object

FORMAT = 3  # differs from 2 in the shape of an EAGLE-3 head
DISK_BUDGET = 16 << 30  # for replies and their hidden states
_RUN = "run.json"
_LOCK = "run.lock"


class Folder:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.work = Path(f"{out.resolve()}.training")
        self.checkpoint = self.work / "checkpoint.pt"
        self._format_1 = out / "training"  # where format 1 put the state, with no weights hash

    @property
    def format(self) -> int:
        """That of the run that the folders hold or will hold. A run in format 1 moves to 2."""
        runs = (path for path in (self._format_1 / _RUN, self.work / _RUN) if path.is_file())
        return 2 if any(read_json_object(run).get("format") in (1, 2) for run in runs) else FORMAT

    @contextmanager
    def claimed(
        self, run: dict[str, Any], head_config: dict[str, Any], from_target: Callable[[Path], bool]
    ) -> Iterator[None]:
        """Locks the folders for the run that `run` describes, or refuses and changes nothing.

        A folder is reused only for the same run. `from_target` says whether a file of replies has
        this target's hidden states.
        """
        work = self._format_1 if (self._format_1 / _RUN).is_file() else self.work
        if (work / _RUN).is_file():
            self._require_same(read_json_object(work / _RUN), run, work, from_target)
            self._require_own_head(head_config)
        elif folder := next(filter(_holds_files, (self.out, self.work)), None):
            raise ForerunError(
                f"{folder} is not empty, and {self.work} holds no training run: "
                "choose a new --out, move the head's run there, or delete the folder to start again"
            )
        self.out.mkdir(parents=True, exist_ok=True)
        self.work.mkdir(exist_ok=True)
        with (self.work / _LOCK).open("ab") as lock:
            if not lock_descriptor(lock.fileno(), blocking=False):
                raise ForerunError(f"another process is training in {self.out}")
            if work != self.work:
                self._move_out(work)
            self.work.chmod(0o700)
            write_json(self.work / _RUN, {"format": self.format, **run})
            yield

    def _require_same(
        self,
        earlier: dict[str, Any],
        run: dict[str, Any],
        work: Path,
        from_target: Callable[[Path], bool],
    ) -> None:
        if earlier.get("format") not in (1, 2, FORMAT):
            raise ForerunError(f"{work} was written by a newer Forerun: choose a new --out")
        if other := next(
            (key for key in run if key != "weights" and earlier.get(key) != run[key]), None
        ):
            raise ForerunError(
                f"{work} holds a run with another {other} ({earlier.get(other)!s:.80}): "
                "choose a new --out, or delete both folders"
            )
        if earlier["format"] == 1:
            same = all(map(from_target, sorted(work.glob("replies-*.safetensors"))[:1]))
        else:
            same = earlier.get("weights") == run["weights"]
        if not same:
            raise ForerunError(
                f"{work} holds a run on other weights than {run['model']} has now: choose a new "
                "--out, delete both folders, or give the weights and --weights that it had"
            )

    def _require_own_head(self, head_config: dict[str, Any]) -> None:
        path = self.out / "config.json"
        kind = ("model_type", "architectures", "medusa_num_heads", "vocab_size")
        if path.exists() and any(read_json_object(path).get(k) != head_config.get(k) for k in kind):
            raise ForerunError(
                f"{self.out} holds another model than this run's head: choose a new --out"
            )

    def _move_out(self, old: Path) -> None:
        """Moves a format 1 run out of the head's folder. run.json goes last, so it can resume."""
        if (self.work / _RUN).exists():
            raise ForerunError(f"both {old} and {self.work} hold a run: move one of them away")
        for path in sorted(old.iterdir(), key=lambda path: path.name == _RUN):
            shutil.move(path, self.work / path.name)
        old.rmdir()
        log.warning(f"moved {old} to {self.work}, since it holds the prompts")

    def shards(self) -> list[Path]:
        return sorted(self.work.glob("replies-*.safetensors"))

    def next_shard(self) -> Path:
        return self.work / f"replies-{len(self.shards()):05}.safetensors"

    def has_room(self) -> bool:
        """Returns whether the replies take less than both the budget and the free disk space."""
        used = sum(path.stat().st_size for path in self.shards())
        return used < min(DISK_BUDGET, shutil.disk_usage(self.work).free)


def _holds_files(path: Path) -> bool:
    files = (each for each in path.rglob("*") if each.is_file())
    return path.is_file() or any(each.suffix != ".part" and each.name != _LOCK for each in files)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, lambda to: to.write_text(json.dumps(value, indent=2) + "\n", "utf-8"))
