"""Loads a drafter that the user wrote, from `file.py:Name(arguments)` or from its class."""

import ast
import inspect
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from forerun.api.user_modules import import_file
from forerun.common.errors import ForerunError
from forerun.common.tracebacks import UserCodeError, summary
from forerun.engine.drafter import Drafter

# Both the path and the arguments may hold `.py:`, so the first one before a name divides them.
_FORMS = (r"(.*?\.py):(\w+\s*(?:\(.*)?)", r"(.*?\.py):(.*)")
_EXAMPLE = """'file.py:Name(3, path="a.txt")'"""


@dataclass(frozen=True)
class _Call:
    name: str
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    text: str = ""  # if it has arguments


def users_drafter(choice: Any) -> Any:
    """Returns the drafter or function that `choice` names, and any other choice as it is."""
    if parts := file_and_name(choice):
        return _from_file(parts[0], _parse(parts[1]))
    if isinstance(choice, str) and choice.endswith(".py") and os.path.isfile(choice):
        raise ForerunError(f"name the drafter in that file, as in {choice}:Name")
    return _instance(choice, _Call(choice.__name__)) if isinstance(choice, type) else choice


def with_files_loaded(draft: Any) -> Any:
    """Loads each `file.py:Name` of a list. As objects, two of one name are told apart by number."""
    if not isinstance(draft, list | tuple):
        return draft
    distinct = (c for i, c in enumerate(draft) if not (file_and_name(c) and c in draft[:i]))
    return [users_drafter(choice) if file_and_name(choice) else choice for choice in distinct]


def file_and_name(choice: Any) -> tuple[str, str] | None:
    """Divides `file.py:Name(arguments)`, and returns None for any other choice."""
    for form in _FORMS if isinstance(choice, str) else ():
        if found := re.fullmatch(form, choice, re.DOTALL):
            return found[1], found[2]
    return None


def _parse(text: str) -> _Call:
    node = None
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        node = ast.parse(text.strip(), mode="eval").body
    if isinstance(node, ast.Name):
        return _Call(node.id)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        raise ForerunError(
            f"cannot read the drafter {text!r:.80}: write file.py:Name or {_EXAMPLE}"
        )
    kwargs = {each.arg: _literal(each.value) for each in node.keywords if each.arg}
    if len(kwargs) < len(node.keywords):
        raise ForerunError(f"give each keyword of {node.func.id} once, and without **")
    args = list(map(_literal, node.args))
    return _Call(node.func.id, args, kwargs, ast.unparse(node) if args or kwargs else "")


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise ForerunError(
            f"a drafter's arguments must be Python literals, which {ast.unparse(node):.80} is not: "
            f"put text in quotes, as in {_EXAMPLE}"
        ) from None


def _from_file(file: str, call: _Call) -> Any:
    """Runs the user's own file and returns a drafter from it. No checkpoint can lead here."""
    if not os.path.isfile(path := os.path.expanduser(file)):
        raise ForerunError(f"there is no file {file}")
    try:
        found = getattr(import_file(Path(path).resolve()), call.name, None)
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"{file} failed: {summary(error)}") from error
    if isinstance(found, type):
        made = _instance(found, call)
        if not (callable(made) or isinstance(made, Drafter)):
            raise ForerunError(f"{call.name} in {file} must be a subclass of forerun.Drafter")
        return made
    if isinstance(found, Drafter):
        if call.text:
            raise ForerunError(f"{call.name} is an instance, so give its class the arguments")
        return found
    if not callable(found):
        raise ForerunError(f"{file} has no Drafter or function named {call.name!r}")
    return _with_arguments(found, call)


def _instance(kind: type, call: _Call) -> Any:
    try:
        made = kind(*call.args, **call.kwargs)
    except (Exception, SystemExit) as error:
        raise UserCodeError(f"cannot make a {kind.__name__}: {summary(error)}") from error
    if isinstance(made, Drafter) and call.text:
        vars(made)["_made_by"] = call.text  # it may be a frozen dataclass
    return made


def _with_arguments(function: Callable[..., Any], call: _Call) -> Callable[..., Any]:
    try:
        with suppress(ValueError):  # a built-in may have no signature
            inspect.signature(function, follow_wrapped=False).bind([], *call.args, **call.kwargs)
    except TypeError as error:
        raise ForerunError(
            f"{call.name} is called with the tokens and then your arguments, "
            f"which do not fit it: {error}"
        ) from None

    def with_arguments(tokens: list[int]) -> Any:
        return function(tokens, *call.args, **call.kwargs)

    with_arguments.__name__ = call.text
    return with_arguments if call.text else function
