"""Jinja's sandbox, with limits on time and size.

Jinja's own sandbox lets a template loop for ever or build a huge value. A single operation cannot
be interrupted, so the size of its result is estimated before it runs.
"""

import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 5  # of CPU time, so that a busy machine does not cause a refusal
MAX_CHARACTERS = 2**27
# Within that limit, a value may have _FREE_CHARACTERS plus _GROWTH for each character of the input.
_FREE_CHARACTERS, _GROWTH = 2**22, 16
_MAX_NUMBER_BITS = 2**14
_ITEM = 8  # the size counted for each item of a list, in characters

# Filters that only pick from their input, so its size need not be measured.
_PICKING = {"length", "count", "first", "last", "default", "d", "items", "map", "list"}
_PICKING |= {"select", "reject", "selectattr", "rejectattr", "reverse"}
# Filters and methods whose numeric argument adds padding: once, or to each part of a text.
_PADDING = {"center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"}
_INSERTING = {"indent", "expandtabs", "wordwrap", "translate", "urlize"}

_limits: ContextVar[tuple[float, int]] = ContextVar("the deadline, and the largest size")


@contextmanager
def limited(inputs: Any) -> Iterator[None]:
    """Sets the limits on time and size for the templates that are rendered in this context."""
    size = min(MAX_CHARACTERS, _FREE_CHARACTERS + _GROWTH * _size(inputs))
    token = _limits.set((time.thread_time() + MAX_SECONDS, size))
    try:
        yield
    finally:
        _limits.reset(token)


def _require(size: float = 0) -> None:
    deadline, largest = _limits.get()
    if size > largest:
        raise TemplateError(f"it would write over {largest:,} characters")
    if time.thread_time() > deadline:
        raise TemplateError(f"it ran for over {MAX_SECONDS} seconds")


def _size(value: Any, known: dict[int, int] | None = None) -> int:
    """Estimates the value's length as text. A part that appears twice counts twice."""
    if isinstance(value, str | bytes):
        return len(value)
    if not isinstance(value, Mapping | list | tuple):
        return 1
    known = {} if known is None else known
    if id(value) not in known:
        parts = [*value, *value.values()] if isinstance(value, Mapping) else value
        known[id(value)] = sum(_ITEM + _size(part, known) for part in parts)
    return known[id(value)]


def _estimate(name: str, subject: Any, arguments: list[Any]) -> int:
    """Returns an upper bound on the size of the result of a filter, a method or `%`."""
    if name in _PICKING:
        return _ITEM * len(subject) if name == "list" and isinstance(subject, str) else 0
    size, given = _size(subject), _size(arguments)
    numbers = [abs(number) for number in arguments if type(number) is int]
    if name in _PADDING:
        return size + max(numbers, default=0) * given
    if name in _INSERTING:
        given = max(map(_size, arguments), default=1)
        parts = str(subject).count("\n") + 1 if name == "indent" and size < 2**22 else size
        return size + parts * max([given, *(numbers if name in ("indent", "expandtabs") else ())])
    if name == "tojson":
        return size * max([1, *numbers, *(len(a) for a in arguments if isinstance(a, str))])
    if name == "replace" and len(arguments) > 1:
        _require(size)
        return size + str(subject).count(str(arguments[0])) * _size(arguments[1])
    if name == "join":  # the filter's subject is the items, and the method's the separator
        return size + given + (size * given) // _ITEM
    if name in ("format", "format_map") and isinstance(subject, str):
        fields = re.findall(r"%[^a-zA-Z%]*|\{[^}]*", subject)
        widths = [int(width[:20]) for width in re.findall(r"\d+", "".join(fields))]
        if any("*" in field or "{" in field[1:] for field in fields):
            widths += numbers
        return size + len(fields) * (given + max(widths, default=0))
    return size + given


def _listed(values: Iterable[Any]) -> list[Any]:
    """Turns generators into lists, since measuring a generator would use it up."""
    return [list(value) if isinstance(value, Iterator | range) else value for value in values]


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = hasattr(function, "jinja_pass_arg")  # Jinja passes it a context first

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        given = _listed(arguments) if name == "join" else arguments
        subject, *rest = given[skipped:]
        _require(_estimate(name, subject, [*rest, *options.values()]))
        return function(*given, **options)

    return call


class _Guards(NodeTransformer):
    """Applies the limits to loops, `~` and literals, which Jinja compiles to plain Python."""

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        self.generic_visit(loop)
        loop.body.insert(0, nodes.ExprStmt(_guard(nodes.Const(None))))
        return loop

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _guard(*node.nodes, method="joined")

    def visit_Tuple(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return _guard(node) if getattr(node, "ctx", "load") == "load" else node

    visit_List = visit_Dict = visit_Tuple


def _guard(*arguments: nodes.Expr, method: str = "size_checked") -> nodes.Call:
    return nodes.Call(nodes.EnvironmentAttribute(method), list(arguments), [], None, None)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(
        self, extensions: list[type[Extension]], filters: Mapping[str, Callable[..., Any]]
    ) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions, finalize=self.size_checked
        )
        del self.globals["lipsum"]
        self.filters = {n: _limited_filter(n, f) for n, f in {**self.filters, **filters}.items()}

    def template(self, source: str) -> Template:
        tree = _Guards().visit(self.parse(source))
        return self.from_string(tree.set_lineno(1).set_environment(self))

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if isinstance(subject, str | bytes | int):
            arguments = tuple(_listed(arguments))
            _require(_estimate(function.__name__, subject, [*arguments, *options.values()]))
        _require()
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_NUMBER_BITS:
                raise TemplateError(f"it would make a number of over {_MAX_NUMBER_BITS:,} bits")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            _require(0 if isinstance(repeated, float) else count * _size(repeated))
        elif operator == "%":
            _require(_estimate("format", left, [*right] if isinstance(right, tuple) else [right]))
        elif isinstance(left, str | bytes | list | tuple) and hasattr(right, "__len__"):
            _require((len(left) + len(right)) * (1 if isinstance(left, str) else _ITEM))
        return super().call_binop(context, operator, left, right)

    def concat(self, pieces: Iterable[str]) -> str:
        """Joins the output of a template, a macro or a block, within the size limit."""
        parts, size = [], 0
        for piece in pieces:
            parts.append(piece)
            _require(size := size + len(piece))
        return "".join(parts)

    def size_checked(self, value: Any) -> Any:
        _require(_size(value))
        return value

    def joined(self, *parts: Any) -> str:
        return "".join(map(str, self.size_checked(parts)))
