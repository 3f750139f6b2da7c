"""Changes a chat's request options, for `/set`."""

import difflib
import json
from pathlib import Path
from typing import Any

from forerun.cli.options import MODEL, REQUEST, Given, Option, checked_request
from forerun.common.errors import ForerunError

NEEDS_JSON = ("logprobs", "prompt_logprobs")
_SETTINGS = {
    name: option for name, option in REQUEST.items() if name not in (*NEEDS_JSON, "suffix")
}
_ELSEWHERE = {  # Ollama's names
    "system": "/system",
    "nothink": "/set think off",
    "format": "/set response_format json_object",
    "num_ctx": "--context-length",
    "num_predict": "/set max_tokens",
    "nohistory": "--no-history",
}
_SWITCHES = {"": True, "on": True, "true": True, "off": False, "false": False}


def changed(request: Given, text: str) -> Given:
    """Returns the options with a change such as `temperature 0.5` or `top-k default`."""
    # Ollama's users write `/set parameter temperature 0.5`.
    name, _, value = text.removeprefix("parameter ").strip().partition(" ")
    if "=" in name:
        name, _, value = f"{name} {value}".partition("=")
    name, value = name.lstrip("-").replace("-", "_").lower(), value.strip()
    if name in _ELSEWHERE:
        raise ForerunError(f"for {name}, use {_ELSEWHERE[name]}")
    if name in MODEL:
        raise ForerunError(f"{name} is fixed at the start: give --{name.replace('_', '-')}")
    if name not in _SETTINGS:
        close = difflib.get_close_matches(name, _SETTINGS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the options are {', '.join(_SETTINGS)}"
        raise ForerunError(f"there is no option {name!r:.60}: {hint}")
    given = {} if value == "default" else {name: _parsed(name, _SETTINGS[name], value)}
    replaced = name.removesuffix("_file")
    return {key: own for key, own in request.items() if key != replaced} | checked_request(given)


def described(request: Given) -> str:
    own = (f"{name} {json.dumps(value, ensure_ascii=False):.60}" for name, value in request.items())
    return f"set: {', '.join(own)}" if request else "every option has its default"


def _parsed(name: str, option: Option, text: str) -> Any:
    try:
        if option.kind is bool:
            return _SWITCHES[text.lower()]
        if not text:
            raise ValueError
        if text.startswith('"'):  # a JSON string, so that it can hold \n
            text = json.loads(text)
        value = Path(text).expanduser() if option.kind is Path else text
        return option.parse(option.kind(text) if option.kind in (int, float) else value)
    except (KeyError, ValueError):
        kinds = {bool: "on or off", int: "a whole number", float: "a number"}
        wanted = kinds.get(option.kind, "a value, bare or as a JSON string")
        raise ForerunError(f"{name} takes {wanted}, or the word default") from None
