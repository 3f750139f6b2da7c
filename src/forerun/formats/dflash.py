"""Recognises DFlash drafters, and their kin DSpark and DFlash 2, which Forerun does not run."""

import re
from collections.abc import Iterable

from forerun.formats.config import Config, UnsupportedModelError

ARCHITECTURE = "dflash"  # in a GGUF file, also of its kin
# What tells each apart in the name of a class, a file, a config's key or a tensor.
_KIN = {
    "DSpark": re.compile(r"dspark|markov_(head|rank|w1)", re.IGNORECASE),
    "DFlash 2": re.compile(r"dflash2|candidate_selector|selector_(rank|hidden)", re.IGNORECASE),
}
_KINDS = ("architectures", "model_type", "speculators_model_type", "projector_type")


def is_dflash(config: Config) -> bool:
    """Its kin count too, so that they are refused by name and not taken for models or heads."""
    named_so = "dflash" in str(config.get("architectures")).lower()
    return named_so or config.get("dflash_config") is not None or bool(kin_of(config))


def dflash_options(config: Config) -> Config:
    """Returns the options, which may be at the top or under `dflash_config`."""
    own = config.get("dflash_config")
    return Config(config.owner, {**config.values, **(own if isinstance(own, dict) else {})})


def kin_of(config: Config) -> str | None:
    options = dflash_options(config)
    keys = filter(options.get, ("markov_rank", "selector_rank"))
    return kin_among([*keys, *(str(options.get(key)) for key in _KINDS)])


def kin_among(names: Iterable[str]) -> str | None:
    text = " ".join(names)
    return next((kin for kin, pattern in _KIN.items() if pattern.search(text)), None)


def refuse_kin(owner: str, kin: str | None) -> None:
    if kin:
        raise UnsupportedModelError(
            f"{owner} is a {kin} drafter, which Forerun does not run: choose a plain DFlash drafter"
        )
