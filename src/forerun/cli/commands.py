"""Lists the commands with their help, and builds the parser without importing them all."""

from collections.abc import Collection
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

# Each is the function of its name in the module of its name. Examples follow its summary.
COMMANDS = {
    "chat": (
        "Hold a conversation.",
        "forerun chat model.gguf",
        'forerun chat ollama:qwen3.5 --system "Answer in French."',
    ),
    "generate": (
        "Write one reply. Piped text is put before the prompt.",
        'forerun generate -m model.gguf "Why is the sky blue?"',
        'forerun generate "Summarise this." < notes.txt',
    ),
    "batch": (
        "Answer a table or a file of prompts. The same command resumes it.",
        "forerun batch prompts.jsonl -m model.gguf -o answers.jsonl",
        'forerun batch reviews.csv -o out.csv --template "Good or bad? {review}"',
    ),
    "serve": (
        "Serve OpenAI's and Anthropic's APIs, and a chat page. Request options are the defaults.",
        "forerun serve model.gguf --port 8000",
    ),
    "models": (
        "List the models in the Hugging Face cache and in Ollama's and LM Studio's stores.",
        "forerun models --json",
    ),
    "pull": (
        "Fetch or update a model and its drafter, for use offline.",
        "forerun pull HuggingFaceTB/SmolLM2-360M-Instruct",
    ),
    "bench": (
        "Measure plain against speculative decoding (by default greedy, for 96 tokens).",
        "forerun bench -m model.gguf --prompts prompts.txt",
    ),
    "estimate": (
        "Predict the speed-up, from numbers that you give or from a short run.",
        "forerun estimate --acceptance 0.7 --draft-cost 0.05",
    ),
    "reason": (
        "Branch on the first token, and print the branch that the model is surest of.",
        'forerun reason "I have 3 apples and buy 2 more. How many do I have?"',
    ),
    "train": (
        "Train a drafting head on the model's own replies.",
        "forerun train -m HuggingFaceTB/SmolLM2-360M-Instruct --minutes 30",
    ),
}
_ROOT = (
    "Forerun makes a language model write the same text, sooner.",
    "forerun chat",
    "forerun chat --help",
)


def make_app(wanted: Collection[str] = COMMANDS) -> typer.Typer:
    """Imports only the `wanted` commands, since the engine takes half a second to import."""
    app = typer.Typer(
        cls=_with_bare_flags(TyperGroup),
        help=_help(*_ROOT),
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    app.callback(invoke_without_command=True)(_root)
    kind = _with_bare_flags(TyperCommand)
    for name, texts in COMMANDS.items():
        add = app.command(name, cls=kind, help=_help(*texts))
        add(getattr(import_module(f"forerun.cli.{name}"), name) if name in wanted else lambda: None)
    return app


def app_for(arguments: list[str]) -> typer.Typer:
    return make_app([word for word in arguments if not word.startswith("-")][:1])


def _help(summary: str, *examples: str) -> str:
    return "\n".join([summary, "", "For example:", *(f"  {each}" for each in examples)])


def _root(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if show_version:
        from importlib.metadata import version

        print(version("forerun"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def _with_bare_flags(base: type[Any]) -> Any:
    """Returns a subclass whose help shows no <bool> beside a flag, as if it took a value."""

    def get_params(self: Any, ctx: Any) -> Any:
        for parameter in (parameters := base.get_params(self, ctx)):
            if isinstance(parameter, TyperOption) and parameter.is_flag:
                parameter.metavar = ""
        return parameters

    return type(base.__name__, (base,), {"get_params": get_params})
