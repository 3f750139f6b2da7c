import json
import re
import shlex
import subprocess
import sys

import pytest
import typer.main
from support import DISTILGPT2, GPT2, SMOL

import forerun
from forerun.backends.native import weights
from forerun.cli.commands import COMMANDS, make_app

CYCLE = " red green blue" * 6


def test_text_goes_to_standard_output_and_the_rest_to_standard_error(run):
    status, out, err = run("generate", "The capital of France?", "--model", SMOL, "--temperature=0")
    assert status == 0
    assert "Paris" in out
    assert "<|" not in out
    start, statistics = err.splitlines()
    assert re.fullmatch(rf"{SMOL} \(bf16\), draft: .*, back end: native \w+, \d+ threads?", start)
    assert re.match(r"\d+ tokens in [\d.]+ s, [\d.]+ tokens/s, [\d.]+ per pass", statistics)


def test_json_and_trace_match_the_library(run, tiny_folder):
    model = "--model", tiny_folder, "--draft", tiny_folder, "--draft-tokens=3"
    _, out, _ = run("generate", "--prompt-ids=1,2,3", *model, "--max-tokens=12", "--trace")
    reply = json.loads(out)
    assert list(reply) == ["text", "token_ids", "finish_reason", "seed", "stats", "trace"]
    assert 0 <= reply["seed"] < 2**31
    again = forerun.load(tiny_folder).generate([1, 2, 3], max_tokens=12, seed=reply["seed"])
    assert reply["token_ids"] == again.token_ids == [t for s in reply["trace"] for t in s["kept"]]
    assert len(reply["trace"]) == reply["stats"]["passes"] < 12
    assert reply["trace"][1]["parents"] == [-1, 0, 1]


def test_json_has_no_infinities(run, tiny_folder):
    options = "--max-tokens=2", "--logprobs=100", "--logit-bias", '{"7": 100}', "--json"
    _, out, _ = run("generate", "--prompt-ids=1", "--model", tiny_folder, *options)
    reply = json.loads(out, parse_constant=pytest.fail)
    assert reply["token_ids"] == [7, 7]
    assert reply["logprobs"][0]["logprob"] < -1  # from before the bias


def test_without_a_tokenizer_ids_are_printed(run, tiny_folder):
    _, out, _ = run("generate", "--prompt-ids=1", "--model", tiny_folder, "--max-tokens=3")
    assert re.fullmatch(r"\d+,\d+,\d+\n", out)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_prompt_can_come_from_standard_input(run, encoding):
    options = "--model", GPT2, "--temperature=0", "--max-tokens=3"
    _, out, _ = run("generate", "-", *options, stdin=f"{CYCLE}\r\n".encode(encoding))
    assert out == " red green blue\n"


def test_drafts_are_marked_in_plain_text(run):
    options = "The capital of France is", "--model", GPT2, "--temperature=0", "--max-tokens=30"
    _, plain, _ = run("generate", *options, "--draft=none")
    _, out, _ = run(
        "generate", *options, "--draft", DISTILGPT2, "--draft-tokens=3", "--show-drafts"
    )
    assert "{+" in out
    assert "[-" in out
    assert re.sub(r"\[-.*?-\]|\{\+|\+\}", "", out) == plain


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([""], "empty"),
        (["  "], "empty"),
        ([], "one prompt"),
        (["hi"], "no tokenizer"),
        (["--prompt-ids=1,x"], "1,2,3"),
        (["--prompt-ids=101"], "from 0 to 100"),
        (["--prompt-ids=" + "1," * 600], "600 tokens.*512"),
        (["hi", "--temperature=-1"], "temperature must"),
        (["hi", "--temperature=nan"], "temperature must"),
        (["hi", "--top-p=0"], "top_p must"),
        (["hi", "--logprobs=2"], "add --json"),
        (["hi", "--max-tokens=0"], "max_tokens must"),
        (["hi", "--max-tokens=many"], "--max-tokens"),
        (["hi", "--accept=all"], "exact, rejection"),
        (["hi", "--weights=int3"], "int8, int4"),
        (["hi", "--threads=0"], "threads must"),
        (["hi", "--draft-tokens=99"], "draft_tokens must"),
        (["hi", "--draft=none", "--draft=lookup"], "combined"),
        (["hi", "--draft=./absent"], "no folder"),
        (["hi", "--logit-bias={"], "not valid JSON"),
        (["hi", "--prediction-file=absent.txt"], "absent.txt"),
        (["hi", "--tempo=1"], "--tempo"),
        (["hi", "--model=./\x1b[2J"], r"no folder ./\\x1b\[2J"),
    ],
)
def test_a_mistake_gets_one_line(refused, tiny_folder, arguments, cause):
    assert re.search(cause, refused("generate", "--model", tiny_folder, *arguments))


def test_unknown_kernels_are_refused(refused, tiny_folder, monkeypatch):
    monkeypatch.setenv("FORERUN_KERNELS", "sse9")
    assert "portable" in refused("generate", "hi", "--model", tiny_folder)


def test_too_little_memory_is_noticed_before_the_weights_are_needed(refused, tmp_path, monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    config = {"model_type": "mistral", "vocab_size": 32000, "num_attention_heads": 32, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    monkeypatch.setattr(weights, "available_memory", lambda: 6 * 10**9)
    assert "--weights int4 would fit" in refused("generate", "hi", "--model", tmp_path)


def test_a_closed_pipe_or_a_full_disk_gives_no_traceback():
    command = [
        sys.executable,
        "-m",
        "forerun",
        "generate",
        CYCLE,
        "--model",
        GPT2,
        "--temperature=0",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(4)
        process.stdout.close()
        assert len(process.stderr.read().splitlines()) == 1
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr.splitlines()[1:] == ["error: cannot use the output: No space left on device"]


@pytest.mark.parametrize("command", [(), ("generate",)])
def test_help_shows_no_value_beside_a_flag(run, command):
    status, out, _ = run(*command, "--help")
    assert (status, "Show this message" in out, "bool" in out) == (0, True, False)


def test_piped_text_is_put_before_the_prompt(run):
    options = "--model", SMOL, "--temperature=0", "--max-tokens=12", "--logprobs=0", "--json"
    piped = run("generate", "Which word?", *options, stdin=b"The word is PELICAN.\n")
    joined = run("generate", "The word is PELICAN.\n\nWhich word?", *options)
    assert json.loads(piped[1])["logprobs"] == json.loads(joined[1])["logprobs"]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_starts_with_an_example_that_parses_and_the_common_options(run, command):
    status, out, _ = run(command, "-h")
    assert status == 0
    assert out.index("For example") < out.index("Options")
    if " --threads " in out:
        assert re.search(r"Options ─+╮\n│ --model +-m ", out)
    parser = typer.main.get_command(make_app([command])).commands[command]
    for example in COMMANDS[command][1:]:
        parser.make_context(command, shlex.split(example.partition(" <")[0])[2:])


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_do_not_import_the_engine(flag):
    command = [sys.executable, "-X", "importtime", "-m", "forerun", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "forerun.cli.commands" in done.stderr
    assert not re.search("numpy|huggingface_hub|forerun.api", done.stderr)
