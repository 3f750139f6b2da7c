"""The store of heads that `forerun train` made without `--out`, where `--draft auto` finds them."""

import hashlib
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from forerun.api import fingerprints
from forerun.backends.source import Source
from forerun.common.errors import ForerunError, log
from forerun.common.storage import home
from forerun.common.textfiles import read_json_object

FORMAT = 1
RECORD = "forerun.json"
_SAMPLES, _SAMPLE_BYTES = 16, 4096  # of each file


@dataclass(frozen=True)
class Record:
    """Says which weights a stored head is for. The sample spares other models being hashed."""

    weights: str
    sample: str
    fastest: bool  # it beat what `auto` would otherwise use

    @classmethod
    def of(cls, target: Source, fastest: bool) -> "Record":
        return cls(fingerprints.of_weights(target), _sample(target), fastest)

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}


def store() -> Path:
    return home() / "heads"


def folder_for(name: str, run: dict[str, Any]) -> Path:
    """Returns the folder for a training run. The same run gets the same one, and so resumes."""
    label = re.sub(r"[^\w.-]+", "-", Path(name).name, flags=re.ASCII).strip(".-")[:80]
    return store() / f"{label}-{fingerprints.of_value(run)[:12]}"


def trained_heads(target: Source) -> list[Path]:
    """Returns the heads that were trained on exactly these weights, the newest first."""
    found, records = {}, []
    with suppress(OSError):  # a service's user may have no home of its own
        records = list(store().glob(f"*/{RECORD}")) if target.module is None else []
    for path in records:
        try:
            record = read_json_object(path)
            if record.get("format") != FORMAT:
                raise ForerunError(f"{path} is damaged, or was written by a newer Forerun")
            fits = record.get("fastest") and record.get("sample") == _sample(target)
            if fits and record.get("weights") == fingerprints.of_weights(target):
                found[path.parent] = path.stat().st_mtime
        except (ForerunError, OSError) as error:
            log.warning(f"passing over a trained head: {error}")
    return sorted(found, key=found.__getitem__, reverse=True)


def _sample(target: Source) -> str:
    """Hashes a few blocks of the weights. Fine-tunes of one base all have the same size."""
    own = target.checkpoint.weight_files() if target.checkpoint else []
    digest = hashlib.sha256()
    for path in target.gguf.paths if target.gguf else own:
        with path.open("rb") as file:
            for part in range(_SAMPLES):
                file.seek(path.stat().st_size * part // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
