"""Reads a model's config.json and validates each value, since the file is untrusted."""

from collections.abc import Mapping
from typing import Any, NoReturn

from forerun.common.errors import ForerunError
from forerun.common.textfiles import read_json_object
from forerun.formats.hub import Checkpoint

MAX_SIZE = 1 << 24


class UnsupportedModelError(ForerunError):
    """Raised when a checkpoint uses a feature that the native back end lacks."""


class Config:
    def __init__(
        self, owner: str, values: Mapping[str, Any], implied: Mapping[str, Any] | None = None
    ) -> None:
        """`implied` has what follows from the file's format, and overrides the family's own way."""
        self.owner = owner
        self.values = values
        self.implied = implied or {}

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Config":
        if not (path := checkpoint.file("config.json")):
            raise ForerunError(f"{checkpoint.name} has no config.json: it is not a model's folder")
        return cls(checkpoint.name, read_json_object(path))

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, low: int = 1, high: int = MAX_SIZE) -> int:
        value = self.get(key, default)
        if type(value) is not int or not low <= value <= high:
            self.invalid(key, f"a whole number from {low} to {high}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            self.invalid(key, "true or false")
        return value

    def invalid(self, key: str, expected: str) -> NoReturn:
        raise ForerunError(
            f"{self.owner}'s config has {key} = {self.get(key)!r:.60}, which should be {expected}"
        )

    def refuse(self, key: str) -> NoReturn:
        raise UnsupportedModelError(
            f"{self.owner} uses {key} = {self.get(key)!r:.60}, "
            "which the native back end does not implement"
        )
