"""Every pair of a target, a drafter, a back end and a way in gives the text of plain decoding."""

import asyncio
import itertools
import json
import shutil

import pytest
import tokenizers
import torch
from serving import serving
from support import save_adapter, save_tiny, shared_data
from transformers import AutoModelForCausalLM

import forerun

# A letter per token. With all of them in the prompt, lookup always has something to say.
LETTERS = [chr(0x4E00 + token) for token in range(256)]
PROMPT = "".join([*LETTERS, LETTERS[0]])
HEADS = ["mlp-untied", "medusa", "eagle1", "eagle3"]
FACTORS = {
    "target": ["model", "int8", "adapter", "jury", "jury of models", "loaded", "function"],
    "draft": [
        "auto",
        "lookup",
        "recycle",
        "model",
        "other tokenizer",
        "juror",
        "file",
        "prediction",
        *HEADS,
    ],
    "backend": ["native", "torch"],
    "way": ["library", "async", "command", "server", "batch", "reason"],
}


def refusal(target, draft, backend, way):
    """docs/reference.md lists these."""
    if target == "function" and backend == "torch":
        return "a function runs as it is"
    if target == "int8" and backend == "torch":
        return "int8"
    if draft == "juror" and "jury" not in target:
        return "member of the jury"
    if target == "function" and draft in HEADS:
        return "hidden states"
    return None


def can_be_said(target, draft, backend, way):
    """A command line cannot hold a Python object, and `reason` has no prediction."""
    in_python = target in ("loaded", "function") and way in ("command", "batch")
    return not (in_python or (draft, way) == ("prediction", "reason"))


def pairwise():
    """Each pair comes in a case that works, unless the pair itself is what is refused."""
    cases = [case for case in itertools.product(*FACTORS.values()) if can_be_said(*case)]
    pairs = {case: set(itertools.combinations(enumerate(case), 2)) for case in cases}
    left, chosen = set().union(*pairs.values()), []
    working = [case for case in cases if not refusal(*case)]
    while left & pairs[best := max(working, key=lambda case: len(left & pairs[case]))]:
        left -= pairs[best]
        chosen.append(best)
    for case in cases:
        if len(left & pairs[case]) == 1 and case[3] == "library":
            left -= pairs[case]
            chosen.append(case)
    assert not left
    return chosen


def save_tokenizer(folder, order):
    vocabulary = {letter: token for token, letter in enumerate(LETTERS[::order])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def choices(tmp_path_factory):
    folder, heads = tmp_path_factory.mktemp("combinations"), shared_data("heads")
    base = save_tokenizer(
        shutil.copytree(heads / "target", folder / "base", copy_function=shutil.copyfile), 1
    )
    (folder / "mine.py").write_text("def repeat(tokens):\n    return tokens[-1:] * 3\n")
    small, other = (
        save_tokenizer(save_tiny(folder / str(order), vocab_size=256), order) for order in (1, -1)
    )
    adapters = [save_adapter(folder / f"adapter-{seed}", base, seed) for seed in range(2)]
    module = AutoModelForCausalLM.from_pretrained(base).requires_grad_(False)
    targets = {
        "model": {"model": base},
        "int8": {"model": base, "weights": "int8"},
        "adapter": {"model": adapters[0]},
        "jury": {"model": adapters[0], "jurors": [adapters[1], base]},
        "jury of models": {"model": base, "jurors": [small]},
        "loaded": {"model": module},
        "function": {"model": lambda ids: module(torch.tensor([ids])).logits, "tokenizer": base},
    }
    drafts = {name: heads / name for name in HEADS} | {
        "model": small,
        "other tokenizer": other,
        "file": f"{folder}/mine.py:repeat",
        "prediction": "lookup",
    }
    return targets, drafts


def reply_by(way, loading, options, run):
    """Returns the token ids and the number of draft tokens."""
    if way in ("command", "batch"):
        flags = [f"--juror={juror}" for juror in loading.get("jurors", ())]
        flags += [
            f"--{k.replace('_', '-')}={v}" for k, v in (loading | options).items() if k != "jurors"
        ]
        command = ("generate", "-", "--json") if way == "command" else ("batch", "-")
        status, out, err = run(*command, *flags, stdin=PROMPT.encode())
        assert (status, "failed" in err) == (0, False), err
        reply = json.loads(out)
    elif way == "server":
        with serving(forerun.load(**loading)) as served:
            reply = served.complete(PROMPT, extra_body=options).choices[0].forerun
    else:
        llm = forerun.load(**loading)
        reply = {
            "library": lambda: llm.generate(PROMPT, **options),
            "async": lambda: asyncio.run(llm.agenerate(PROMPT, **options)),
            "reason": lambda: (
                llm.reason(PROMPT, branches=1, max_tokens=options["max_tokens"]).reply
            ),
        }[way]().to_dict()
    return reply["token_ids"], reply["stats"]["drafted"]


@pytest.mark.parametrize(list(FACTORS), pairwise())
def test_the_text_is_unchanged(choices, run, target, draft, backend, way):
    loading, options = choices[0][target], {"temperature": 0, "max_tokens": 14}
    if (target, backend) != ("function", "native"):
        loading = loading | {"backend": backend}
    drafting = {"draft": choices[1].get(draft, draft), "draft_tokens": 3}
    if words := refusal(target, draft, backend, way):
        with pytest.raises(forerun.ForerunError, match=words):
            forerun.load(**loading | drafting)
        return
    plain = forerun.load(**loading, draft="none").generate(PROMPT, **options)
    options |= {"prediction": plain.text} if draft == "prediction" else {}
    token_ids, drafted = reply_by(way, loading | drafting, options, run)
    assert token_ids == plain.token_ids
    assert drafted > 0
