"""The options that several commands share. Each has the name of the library's keyword."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from forerun.api.drafter_loading import DRAFT_WORDS
from forerun.api.llm import LLM
from forerun.api.loading import DEFAULT_MODEL, WEIGHTS, load
from forerun.backends.placement import BACKENDS
from forerun.cli.terminal import note
from forerun.common.errors import ForerunError
from forerun.common.textfiles import parse_json, read_json_object, read_text
from forerun.common.validation import MAX_VOCABULARY
from forerun.sampling.options import ACCEPT_RULES, resolve
from forerun.sampling.response_format import format_of

Given = dict[str, Any]
Command = Callable[..., Any]


@dataclass(frozen=True)
class Shared:
    kind: Any
    help: str
    metavar: str
    parse: Callable[[Any], Any] = lambda value: value


def parse_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise ForerunError(f"token ids look like 1,2,3, not {text!r:.60}") from None


def _json(name: str) -> Callable[[str], Any]:
    return lambda text: parse_json(text, name)


def _response_format(text: str) -> Any:
    if text in ("text", "json_object"):
        return {"type": text}
    if text.lstrip().startswith("{"):
        return parse_json(text, "--response-format")
    format_of(given := read_json_object(Path(text)))
    # Stored batches have this form in their stamps.
    wrapped = given.get("type") in ("text", "json_object", "json_schema")
    return given if wrapped else {"type": "json_schema", "json_schema": {"schema": given}}


MODEL = {
    "model": Shared(str, f"A Hugging Face id or a folder. Default: {DEFAULT_MODEL}.", "NAME"),
    "revision": Shared(str, "The model's branch, tag or commit. Default: main.", "REF"),
    "draft": Shared(
        list[str],
        f"{', '.join(DRAFT_WORDS)}, a model, a head or file.py:Name. Default: auto. Repeatable.",
        "NAME",
    ),
    "weights": Shared(str, f"One of {', '.join(WEIGHTS)}. Default: stored.", "TYPE"),
    "draft_weights": Shared(str, "The same for a draft model. Default: int8 on a CPU.", "TYPE"),
    "draft_tokens": Shared(int, "A fixed chain in place of the planner's tree.", "N"),
    "backend": Shared(str, f"One of {', '.join(BACKENDS)}. Default: auto.", "NAME"),
    "device": Shared(str, "A torch device, such as cuda, mps or cpu.", "NAME"),
    "threads": Shared(int, "Default: the cores that the process may use.", "N"),
    "cache_mb": Shared(float, "The KV cache's budget. Default: half of free memory.", "MIB"),
}

JURY = {
    "juror": Shared(list[str], "A model or LoRA adapter that judges too. Repeatable.", "NAME"),
    "jury_rule": Shared(
        str, "veto (default), min or product. The last guarantees nothing.", "RULE"
    ),
    "beta": Shared(float, "The product's exponent. Default: 1 / members.", "X"),
    "veto_below": Shared(float, "Any member vetoes a token below this. Default: 1e-4.", "X"),
    "abstain_below": Shared(float, "For min: the least to have in common. Default: 0.05.", "X"),
}

REQUEST = {
    "max_tokens": Shared(int, "The longest reply.", "N"),
    "temperature": Shared(float, "0 is greedy. Default: the model's, else 0.7.", "X"),
    "top_k": Shared(int, "0 is off. Default: the model's, else 50.", "N"),
    "top_p": Shared(float, "Default: the model's, else 0.9.", "X"),
    "min_p": Shared(float, "Drop tokens below this share of the likeliest.", "X"),
    "seed": Shared(int, "Default: drawn, and reported.", "N"),
    "stop": Shared(list[str], "End before this text. Repeatable.", "TEXT"),
    "stop_token_ids": Shared(str, "End at any of these, as 1,2,3.", "IDS", parse_ids),
    "logit_bias": Shared(str, 'Added to logits, as {"504": -5}.', "JSON", _json("--logit-bias")),
    "repetition_penalty": Shared(float, "1 is off.", "X"),
    "presence_penalty": Shared(float, "0 is off.", "X"),
    "frequency_penalty": Shared(float, "0 is off.", "X"),
    "logprobs": Shared(int, "With --json: log-probabilities, with N alternatives.", "N"),
    "accept": Shared(
        str, f"One of {', '.join(ACCEPT_RULES)}. Default: exact. The last two are lossy.", "RULE"
    ),
    "accept_threshold": Shared(float, "For the threshold rule. Default: 0.5.", "X"),
    "max_draft_tokens": Shared(int, "A ceiling for the planner; 0 switches drafting off.", "N"),
    "prediction": Shared(str, "Text that the reply is expected to resemble.", "TEXT"),
    "prediction_file": Shared(Path, "The same, from a file.", "FILE", read_text),
    "response_format": Shared(
        str, "json_object, or a JSON schema or its file.", "FORMAT", _response_format
    ),
    "chat_template_kwargs": Shared(
        str, "Variables for the chat template.", "JSON", _json("--chat-template-kwargs")
    ),
}

_GROUPS = {
    "loading": ("Model", MODEL | JURY),
    "target": ("Model", {n: o for n, o in MODEL.items() if not n.startswith(("draft", "cache"))}),
    "request": ("Request", REQUEST),
}

Raw = Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")]
System = Annotated[str | None, typer.Option(help="A system message.", metavar="TEXT")]
ShowDrafts = Annotated[
    bool, typer.Option("--show-drafts", help="Mark kept guesses, and show rejected ones.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
PromptsFile = Annotated[
    Path | None,
    typer.Option(
        help="JSON Lines, CSV, or a prompt per line. Default: a built-in set.", metavar="FILE"
    ),
]


def with_shared_options(command: Command) -> Command:
    """Replaces the parameters `loading`, `target` and `request` by their groups of options, and
    passes each of them a dict of the options that the user gave."""
    own = inspect.signature(command).parameters
    groups = {name: group for name, group in _GROUPS.items() if name in own}
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own.values() if p.name not in groups]
    for panel, options in groups.values():
        for name, shared in options.items():
            heading = "Jury" if name in JURY else panel
            option = typer.Option(help=shared.help, metavar=shared.metavar, rich_help_panel=heading)
            annotation = Annotated[shared.kind | None, option]  # type: ignore[name-defined]
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(name, kind, default=None, annotation=annotation))

    @functools.wraps(command)
    def run(**values: Any) -> Any:
        for group, (_, options) in groups.items():
            given = {name: values.pop(name) for name in options}
            values[group] = {n: options[n].parse(v) for n, v in given.items() if v is not None}
        if "juror" in values.get("loading", ()):
            values["loading"]["jurors"] = values["loading"].pop("juror")
        if "request" in groups:
            _check_request(values["request"])
        return command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _check_request(request: Given) -> None:
    """A mistake should not have to wait for a download."""
    if "prediction_file" in request:
        if "prediction" in request:
            raise ForerunError("give --prediction or --prediction-file, not both")
        request["prediction"] = request.pop("prediction_file")
    resolve(request, {}, MAX_VOCABULARY)


def load_and_announce(loading: Given) -> LLM:
    llm = load(**loading)
    note(llm.description)
    return llm
