"""Reads and appends to a file of results, whose last line a crash may have cut short."""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from forerun.batch.results import FORMAT, START, Result
from forerun.common.errors import ForerunError
from forerun.common.storage import write_whole

_VERSION = re.compile(re.escape(START) + rb"(\d+)-")
_START_BYTES = 32
_LONGEST_LINE = 1 << 30
_SYNC_S = 5  # a power cut costs about this much work


class ResultFile:
    def __init__(self, path: Path, refusal: Callable[[str], ForerunError]) -> None:
        self.path, self.count, self._refusal = path, 0, refusal
        self._size = 0  # of its complete lines
        self._reader: BinaryIO | None = None
        self._writer: BinaryIO | None = None
        self._synced_at = time.monotonic()

    def read(self, take: Callable[[int, Result], None]) -> None:
        """Gives `take` each result with its offset, and changes nothing. Call it first."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            while first := file.readline(_START_BYTES):
                self._check_start(first)
                text = first if first.endswith(b"\n") else first + file.readline(_LONGEST_LINE)
                if not text.endswith(b"\n"):
                    break
                try:
                    take(self._size, json.loads(text))
                except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                    raise self._changed() from None
                self._size += len(text)
                self.count += 1

    def at(self, offset: int) -> bytes:
        self._reader = self._reader or self.path.open("rb")
        self._reader.seek(offset)
        return self._reader.readline()

    def append(self, text: bytes) -> int:
        """Returns the new line's offset."""
        offset, data = self._size, memoryview(text)
        try:
            if self._writer is None:
                self.drop_partial_line()
                self._writer = self.path.open("ab", buffering=0)
            while data:
                data = data[self._writer.write(data) :]
            self._size += len(text)
            self.count += 1
            if time.monotonic() - self._synced_at > _SYNC_S:
                self.sync()
        except OSError as error:
            self.close()
            raise ForerunError(
                f"cannot write {self.path} ({error.strerror}): mend that, and the same command "
                "will go on after the results that it has"
            ) from None
        except BaseException:
            self.close()  # so that the next line starts after a complete one
            raise
        return offset

    def drop_partial_line(self) -> None:
        if self.path.exists() and self.path.stat().st_size > self._size:
            self.close()
            os.truncate(self.path, self._size)

    def sync(self) -> None:
        if self._writer:
            os.fsync(self._writer.fileno())
        self._synced_at = time.monotonic()

    def close(self) -> None:
        for file in filter(None, (self._reader, self._writer)):
            file.close()
        self._reader = self._writer = None

    def _check_start(self, first: bytes) -> None:
        begun, version = first.rstrip(b"\0"), _VERSION.match(first)  # a power cut can leave zeros
        if version and int(version[1]) > FORMAT:
            raise self._refusal("was written by a newer Forerun")
        is_cut = any((START + b"%d" % number).startswith(begun) for number in (1, FORMAT))
        if not (version or (is_cut and (begun or self.count))):
            raise self._changed()

    def _changed(self) -> ForerunError:
        if not self.count:
            return self._refusal("exists, and is not the output of a batch")
        return self._refusal(f"has been changed at its line {self.count + 1}")


def replace(path: Path, write: Callable[[Path], object]) -> None:
    """Replaces a file at one stroke, and keeps its permissions and any symbolic link to it."""
    write_whole(path.resolve(), partial(_write_like, path, write))


def _write_like(model: Path, write: Callable[[Path], object], path: Path) -> None:
    path.touch()
    with suppress(FileNotFoundError):
        shutil.copymode(model, path)
    write(path)


def beside(path: Path, suffix: str) -> Path:
    real = path.resolve() if path.is_symlink() else path
    return real.with_name(real.name + suffix)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Locks a file beside the output. Windows lets nobody read or replace one that is locked."""
    if not path.resolve().parent.is_dir():
        raise ForerunError(f"cannot write {path}: there is no folder {path.resolve().parent}")
    lock = FileLock(own := beside(path, ".forerun-lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ForerunError(f"another batch is writing {path}: wait for it") from None
    try:
        yield
    finally:
        with suppress(OSError):  # on Windows the release removes it
            own.unlink()
        lock.release()
