"""Pins the documented surface, one name per line of stored/surface.txt."""

import dataclasses
import inspect
import typing

import typer.main
from serving import serving
from support import ROOT, eager

import forerun
import forerun.hf
from forerun.cli.commands import make_app
from forerun.engine.request import Request, RequestState
from forerun.reasoning.branching import Method
from forerun.reasoning.scoring import Branch, Reasoning
from forerun.sampling.options import Options

UNDOCUMENTED = {"Reasoning.to_dict()", "Context.grammar", "Outcome.table"}
# The server declares these fields only to refuse them by name.
REFUSED = {"audio", "best_of", "function_call", "functions", "modalities", "moderation"}
REFUSED |= {"web_search_options", "grammar", "json_schema", "structured_outputs", "container"}
REFUSED |= {"guided_json", "guided_choice", "guided_grammar", "guided_regex", "mcp_servers"}
REFUSED |= {"background", "conversation"}


def signature(name, function):
    """Yields a line per parameter, so that adding a parameter only adds a line."""
    yield f"{name}()"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(parameters):
        if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            continue
        where = "keyword" if p.kind == p.KEYWORD_ONLY else place
        plain = isinstance(p.default, str | int | float | tuple | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if plain else "=..."
        yield f"{name}({where}: {p.name}{default})"


def fields(prefix, kind):
    """Yields the fields by their path, since the names of the inner classes are not public."""
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        yield f"{prefix}.{field.name}"
        yield from inner_fields(f"{prefix}.{field.name}", field.type)


def inner_fields(prefix, kind):
    if getattr(kind, "__name__", None) not in forerun.__all__:
        yield from fields(prefix, kind)
        for argument in typing.get_args(kind):
            yield from inner_fields(prefix, argument)


def members(kind):
    yield kind.__name__
    yield from fields(kind.__name__, kind)
    for name, member in vars(kind).items():
        if not name.startswith("_"):
            full = f"{kind.__name__}.{name}"
            yield from signature(full, member) if inspect.isfunction(member) else [full]


def python(llm):
    for module in (forerun, forerun.hf):
        for name in module.__all__:
            value = getattr(module, name)
            full = f"{module.__name__}.{name}"
            yield from members(value) if isinstance(value, type) else signature(full, value)
    plug_in = forerun.hf.assisted()
    draft = forerun.Draft(RequestState(Request([1], Options()), print, 2), None, 1, 1)
    made = {"LLM": llm, "Draft": draft, "forerun.hf.assisted()": plug_in}
    for prefix, value in made.items():
        yield from (f"{prefix}.{name}" for name in vars(value) if name[0] != "_")
    yield from (f"request option {field.name}" for field in dataclasses.fields(Options))
    yield from (f"reason option {field.name}" for field in dataclasses.fields(Method))
    reply = llm.generate([1], max_tokens=2, logprobs=1, trace=True)
    yield from keys("--json", reply.to_dict())
    yield from keys("reason --json", Reasoning(reply, "", 0, 0, [Branch("", "", [])]).to_dict())


def keys(prefix, value):
    for inner in value[:1] if isinstance(value, list) else ():
        yield from keys(f"{prefix}[]", inner)
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield f"{prefix} {key}"
        yield from keys(f"{prefix} {key}", inner)


def commands():
    for name, command in typer.main.get_command(make_app()).commands.items():
        flags = (flag for p in command.params for flag in p.opts + p.secondary_opts)
        yield from (f"forerun {name} {flag}" for flag in flags if flag.startswith("-"))


def http(llm):
    with serving(llm) as served:
        described = served.http.get("/openapi.json").json()
        chunks = served.complete([1], stream=True, extra_body={"show_drafts": True})
        yield from keys("chunk", next(iter(list(chunks))).to_dict())
        yield from keys("completion", served.complete([1]).to_dict())
        yield from (
            f"metric {name.split()[0]}"
            for name in served.metrics()
            if "forerun" in name and "_created" not in name
        )
    for path, methods in described["paths"].items():
        for method, route in methods.items():
            yield f"{method} {path}"
            if body := route.get("requestBody"):
                name = body["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
                accepted = described["components"]["schemas"][name]["properties"].keys() - REFUSED
                yield from (f"{method} {path} {field}" for field in accepted)


def test_the_public_surface(tiny, tmp_path):
    surface = {*python(eager(tiny)), *commands(), *http(eager(tiny))} - UNDOCUMENTED
    (tmp_path / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(surface)))
    stored = set((ROOT / "tests/stored/surface.txt").read_text().splitlines())
    assert not stored - surface, "users' programs rely on these"
    assert not surface - stored, (
        f"if these are documented and are to stay, copy {tmp_path}/surface.txt"
    )
