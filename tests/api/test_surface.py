"""The public surface, a line per name. Whatever a release had in stored/surface.txt stays."""

import dataclasses
import inspect

import typer.main
from serving import serving
from support import ROOT, eager

import forerun
import forerun.hf
from forerun.api.llm import service_of
from forerun.bench.bench import Report, Result
from forerun.cli import app
from forerun.engine.events import JuryTrace, Logprob, Pass
from forerun.reasoning.branching import Method
from forerun.reasoning.scoring import Branch, Reasoning
from forerun.sampling.options import Options


def signature(name, function):
    """A line per parameter, so that adding one only adds a line."""
    yield f"{name}()"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(parameters):
        if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            continue
        where = "keyword" if p.kind == p.KEYWORD_ONLY else place
        plain = isinstance(p.default, str | int | float | tuple | None)
        default = "" if p.default is p.empty else f"={p.default!r}" if plain else "=..."
        yield f"{name}({where}: {p.name}{default})"


def members(kind):
    yield kind.__name__
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        yield f"{kind.__name__}.{field.name}"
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
    for kind in (Logprob, Pass, JuryTrace, Branch, Report, Result):
        yield from members(kind)
    for made in (
        llm,
        forerun.Draft(
            service_of(llm).request_state(service_of(llm).request([1], {}), print), None, 1, 1
        ),
        forerun.hf.assisted(),
    ):
        yield from (f"{type(made).__name__}.{name}" for name in vars(made) if name[0] != "_")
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
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"forerun {name} {o}" for o in parameter.opts + parameter.secondary_opts)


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
    yield from (f"{m} {path}" for path, methods in described["paths"].items() for m in methods)
    for body in ("ChatBody", "CompletionBody"):
        yield from (f"{body} {f}" for f in described["components"]["schemas"][body]["properties"])


def test_the_public_surface(tiny, tmp_path):
    surface = {*python(eager(tiny)), *commands(), *http(eager(tiny))}
    (tmp_path / "surface.txt").write_text("".join(f"{line}\n" for line in sorted(surface)))
    stored = set((ROOT / "tests/stored/surface.txt").read_text().splitlines())
    assert not stored - surface, "users' programs rely on these"
    assert not surface - stored, f"if these are to stay for ever, copy {tmp_path}/surface.txt"
