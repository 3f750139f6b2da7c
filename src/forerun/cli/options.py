"""Defines the options that pass through to the library, each under its keyword's name."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from forerun.api.drafter_loading import DRAFT_WORDS
from forerun.api.llm import LLM
from forerun.api.loading import DEFAULT_MODEL, WEIGHTS, load
from forerun.backends.placement import BACKENDS, CACHE_TYPES
from forerun.cli.terminal import note
from forerun.common.errors import ForerunError
from forerun.common.textfiles import parse_json, read_json_object, read_text
from forerun.common.validation import MAX_VOCABULARY
from forerun.reasoning.answers import KINDS
from forerun.sampling.options import ACCEPT_RULES, resolve
from forerun.sampling.response_format import format_of

Given = dict[str, Any]
_METAVARS = {int: "N", float: "X", bool: ""}
# Help shows these first, in this order and with their flags, and then the command's own options.
_COMMON = {"model": ["--model", "-m"], "max_tokens": [], "temperature": [], "draft": []}


@dataclass(frozen=True)
class Option:
    kind: Any
    help: str
    metavar: str = ""  # by default, that of its kind
    parse: Callable[[Any], Any] = lambda value: value


def parse_ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise ForerunError(f"token ids look like 1,2,3, not {text!r:.60}") from None


def _response_format(text: str) -> Any:
    if text in ("text", "json_object"):
        return {"type": text}
    if text.lstrip().startswith("{"):
        return parse_json(text, "--response-format")
    if not os.path.exists(text):
        raise ForerunError(
            f"--response-format {text!r:.100} is neither a file nor a JSON schema: give one, such "
            """as '{"enum": ["good", "bad"]}'"""
        )
    format_of(given := read_json_object(Path(text)))
    # Stored batches have this form in their stamps.
    wrapped = given.get("type") in ("text", "json_object", "json_schema")
    return given if wrapped else {"type": "json_schema", "json_schema": {"schema": given}}


MODEL = {
    "model": Option(
        str,
        "A Hugging Face id, a folder, a GGUF file, owner/repo:Q4_K_M or ollama:name. "
        f"Default: {DEFAULT_MODEL}.",
    ),
    "revision": Option(str, "The model's branch, tag or commit. Default: main.", "REF"),
    "chat_template": Option(str, "A Jinja chat template to use. Default: the model's.", "FILE"),
    "context_length": Option(int, "The most tokens in a prompt and reply. Default: the model's."),
    "draft": Option(
        list[str],
        f"The drafter: {', '.join(DRAFT_WORDS)}, a model, a head, file.py:Name or "
        "'file.py:Name(arguments)'. Default: auto. Repeatable.",
    ),
    "weights": Option(str, f"The weight type: {', '.join(WEIGHTS)}. Default: stored.", "TYPE"),
    "draft_weights": Option(
        str, "The draft model's weight type. Default: int8 or int4 on a CPU.", "TYPE"
    ),
    "draft_tokens": Option(int, "Draft a fixed chain of N tokens, not the planner's tree."),
    "strict_drafts": Option(bool, "Fail a request if its drafter raises. Default: go on without."),
    "backend": Option(str, f"What runs the model: {', '.join(BACKENDS)}. Default: auto."),
    "device": Option(str, "The torch device to run on, such as cuda, mps or cpu."),
    "threads": Option(int, "How many threads to use. Default: all usable cores."),
    "cache_mb": Option(float, "The KV cache's budget. Default: half of free memory.", "MIB"),
    "cache_type": Option(
        str, f"The KV cache's type: {', '.join(CACHE_TYPES)}. Default: auto.", "TYPE"
    ),
}

JURY = {
    "juror": Option(list[str], "A model or LoRA adapter that votes on tokens. Repeatable."),
    "jury_rule": Option(str, "The jury's rule: veto (default), min, or product (no guarantee)."),
    "beta": Option(float, "The exponent of the jury's product. Default: 1 / members."),
    "veto_below": Option(float, "Veto tokens that any member rates below X. Default: 1e-4."),
    "abstain_below": Option(float, "A min jury abstains below this shared mass. Default: 0.05."),
}

REQUEST = {
    "max_tokens": Option(int, "The most tokens to generate for a reply."),
    "min_tokens": Option(int, "Forbid the end token before N tokens."),
    "ignore_eos": Option(bool, "Forbid the end token altogether."),
    "temperature": Option(float, "Randomness; 0 is greedy. Default: the model's, else 0.7."),
    "top_k": Option(int, "Sample from the top N; 0 is all. Default: the model's, else 50."),
    "top_p": Option(float, "Sample from the top X of the mass. Default: the model's, else 0.9."),
    "min_p": Option(float, "Drop tokens less than X times as likely as the likeliest."),
    "seed": Option(int, "The sampling seed. Default: random, and reported."),
    "stop": Option(list[str], "End the reply before this text. Repeatable.", "TEXT"),
    "stop_token_ids": Option(str, "End the reply at these token ids, as 1,2,3.", "IDS", parse_ids),
    "logit_bias": Option(str, 'Add to the logits of these token ids, as {"504": -5}.', "JSON"),
    "repetition_penalty": Option(float, "Penalise tokens that have occurred by X; 1 is off."),
    "presence_penalty": Option(float, "Subtract X from the logits of generated tokens."),
    "frequency_penalty": Option(float, "Subtract X from a token's logit for each use."),
    "logprobs": Option(int, "With --json, add log-probabilities and N alternatives."),
    "prompt_logprobs": Option(int, "With --json, add the same for the prompt's tokens."),
    "suffix": Option(str, "Fill in the middle, between the prompt and this text.", "TEXT"),
    "accept": Option(
        str, f"The accept rule: {', '.join(ACCEPT_RULES)} (last two lossy). Default: exact.", "RULE"
    ),
    "accept_threshold": Option(float, "The probability for --accept threshold. Default: 0.5."),
    "max_draft_tokens": Option(int, "The most draft tokens per pass; 0 turns drafting off."),
    "prediction": Option(str, "Text that the reply is expected to resemble.", "TEXT"),
    "prediction_file": Option(Path, "Read --prediction from this file.", "FILE", read_text),
    "response_format": Option(
        str, "Reply in JSON: json_object, or a JSON schema or its file.", "FORMAT", _response_format
    ),
    "think": Option(bool, "Let a thinking model think before it answers. Default: the model's."),
    "chat_template_kwargs": Option(str, "Variables for the chat template.", "JSON"),
}

METHOD = {
    "select": Option(str, "Choose the branch by confidence (default) or entropy.", "RULE"),
    "branches": Option(int, "First tokens to try. Default: 8, or 3 with --select entropy.", "K"),
    "top_p": Option(
        float,
        "Branch only on the likeliest first tokens whose probabilities add up to X. Default: 1, or "
        "0.9 with --select entropy.",
    ),
    "pool": Option(bool, "Add up the confidence of branches with equal answers. Default: on."),
    "answer": Option(str, f"The kind of answer: {', '.join(KINDS)}. Default: auto.", "KIND"),
    "answer_pattern": Option(str, "Take this pattern's last match as the answer.", "REGEX"),
    "entropy_weight": Option(float, "Entropy's weight in --select entropy. Default: 0.8."),
    "varentropy_weight": Option(float, "Varentropy's weight in --select entropy. Default: 0.2."),
}

_TARGET = {name: each for name, each in MODEL.items() if "draft" not in name and name != "cache_mb"}
Loading = Annotated[Given, {"Model": MODEL, "Jury": JURY}]
Target = Annotated[Given, {"Model": _TARGET}]
Request = Annotated[Given, {"Request": REQUEST}]


def option(text: str, metavar: str | None = None, **settings: Any) -> Any:
    return typer.Option(help=text, metavar=metavar, **settings)


Raw = Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")]
System = Annotated[str | None, option("The chat's system message.", "TEXT")]
ShowDrafts = Annotated[
    bool, typer.Option("--show-drafts", help="Mark accepted and rejected draft tokens.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
PromptsFile = Annotated[
    Path | None, option("Prompts: JSON Lines, CSV, or one per line. Default: built in.", "FILE")
]
Template = Annotated[
    str | None, option("Make each prompt from its row, as in 'Translate {text}'.", "TEXT")
]


def with_option_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Expands each parameter that is annotated with tables of options, by their help panels, into
    those options. The parameter then gets a dict of the ones that the user gave."""
    groups: dict[str, dict[str, Option]] = {}
    parameters = []
    for own in inspect.signature(command).parameters.values():
        own = own.replace(kind=own.KEYWORD_ONLY)
        if not isinstance(panels := get_args(own.annotation)[-1], dict):
            parameters.append(own)
            continue
        for panel, options in panels.items():
            groups.setdefault(own.name, {}).update(options)
            for name, each in options.items():
                metavar = each.metavar or _METAVARS.get(each.kind, "NAME")
                flags, place = _COMMON.get(name, []), None if name in _COMMON else panel
                info = typer.Option(*flags, help=each.help, metavar=metavar, rich_help_panel=place)
                annotation = Annotated[each.kind | None, info]  # type: ignore[name-defined]
                parameters.append(own.replace(name=name, default=None, annotation=annotation))
    ranks = {name: rank for rank, name in enumerate(_COMMON)}
    parameters.sort(key=lambda parameter: ranks.get(parameter.name, len(ranks)))

    @functools.wraps(command)
    def run(**values: Any) -> Any:
        for group, options in groups.items():
            given = {name: values.pop(name) for name in options}
            values[group] = {n: options[n].parse(v) for n, v in given.items() if v is not None}
        if "juror" in values.get("loading", ()):
            values["loading"]["jurors"] = values["loading"].pop("juror")
        if "request" in groups:
            values["request"] = checked_request(values["request"])
        return command(**values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def checked_request(given: Given) -> Given:
    """Validates the options now, so that a mistake does not wait for a download."""
    request = dict(given)
    for name in request.keys() & {"logit_bias", "chat_template_kwargs"}:
        request[name] = parse_json(request[name], f"--{name.replace('_', '-')}")
    if "prediction_file" in request:
        if "prediction" in request:
            raise ForerunError("give --prediction or --prediction-file, not both")
        request["prediction"] = request.pop("prediction_file")
    resolve(request, {}, MAX_VOCABULARY)
    return request


def load_and_announce(loading: Given) -> LLM:
    llm = load(**loading)
    note(llm.description)
    return llm
