"""Published heads, against what their reference code computes."""

import copy
import json
import re
import subprocess
import sys

import numpy as np
import peft
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from devices import DEVICES, load_on, on_triton
from support import (
    ROOT,
    Coverage,
    eager,
    engine_of,
    random_ids,
    run_together,
    shared_data,
    state_of,
)
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import forerun
from forerun.api.loading import load_target
from forerun.backends.logits import whole_row
from forerun.drafters import eagle
from forerun.engine.draft import Draft

HEADS = ["mlp-untied", "mlp-tied-scaled", "medusa", "eagle1", "eagle3", "eagle3-speculators"]
LETTERS = {letter: 250 + i for i, letter in enumerate("abcdef")}
GREEDY = {"temperature": 0, "max_tokens": 8, "trace": True}


@pytest.fixture(scope="module")
def heads():
    return shared_data("heads")


@pytest.fixture(scope="module", params=["native", *DEVICES])
def target(request, heads):
    return load_on(request.param, heads / "target", "f32")


@pytest.fixture
def logits_seen(monkeypatch):
    """Each draft's text, and the logits that it was given there."""
    seen, add_logits = [], Draft.add_logits

    def record(draft, node, logits):
        row = whole_row(logits)
        seen.append((draft.context.tokens + draft.path(node), row[np.isfinite(row)]))
        return add_logits(draft, node, logits)

    monkeypatch.setattr(Draft, "add_logits", record)
    return seen


def expected_of(folder):
    return safetensors.numpy.load_file(folder / "expected.safetensors")


def drafter_of(target, folder, weights="f32"):
    return engine_of(target.with_draft(folder, weights)).drafters.all[-1]


@pytest.mark.parametrize("name", HEADS)
def test_draft_logits_match_the_reference(heads, target, name, logits_seen):
    expected = expected_of(heads / name)
    reply = target.with_draft(heads / name, "f32", 3).generate(expected["input_ids"], **GREEDY)
    assert reply.trace[1].draft == expected["draft_tokens"].tolist()
    found = [logits for _, logits in logits_seen[:3]]
    np.testing.assert_allclose(found, expected["draft_logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [*map(on_triton, HEADS)])
def test_draft_logits_on_triton_match_the_reference(heads, name, logits_seen):
    target = load_on("triton", heads / "target", "f32")
    test_draft_logits_match_the_reference(heads, target, name, logits_seen)


@pytest.mark.parametrize("name", HEADS)
def test_the_first_draft_from_the_command_line(heads, run, name):
    expected = expected_of(heads / name)
    options = (
        "--weights=f32",
        "--draft-weights=f32",
        "--draft-tokens=3",
        "--temperature=0",
        "--trace",
    )
    models = "--model", heads / "target", "--draft", heads / name, "--max-tokens=6"
    _, out, _ = run("generate", "--prompt-ids", expected["input_ids"].tolist(), *models, *options)
    assert json.loads(out)["trace"][1]["draft"] == expected["draft_tokens"].tolist()


@pytest.mark.parametrize("name", HEADS)
def test_a_used_head_drafts_as_one_that_saw_only_the_kept_tokens(heads, target, name, logits_seen):
    """Used means rejections, trees, a chunked prompt, and a prefix from an earlier request."""
    used, prompt = eager(target, drafter_of(target, heads / name), rows=12), random_ids(150)
    first = used.generate(prompt, seed=1, max_tokens=45, logit_bias={2: -100})
    logits_seen.clear()
    second = used.generate(prompt + first.token_ids[:-4], seed=2, max_tokens=12, trace=True)
    assert second.stats.cached_tokens > 150
    assert second.stats.rejected
    text = prompt + first.token_ids[:-4] + second.token_ids
    roots = np.cumsum([len(step.kept) for step in second.trace]) + second.stats.prompt_tokens
    tokens = text[: roots[3]]
    after_use = next(logits for seen, logits in logits_seen if seen == tokens)
    logits_seen.clear()
    fresh = eager(target, drafter_of(target, heads / name), chain=1)
    fresh.generate(tokens[:-1], max_tokens=3, logit_bias={tokens[-1]: 50})
    assert logits_seen[0][0] == tokens
    np.testing.assert_allclose(after_use, logits_seen[0][1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", HEADS)
def test_the_text_is_that_of_plain_decoding(heads, target, name, caplog):
    """The heads are random. At this temperature the shared noise makes them right now and then."""
    drafter, seen = drafter_of(target, heads / name, None), Coverage()
    llm = eager(target, drafter, rows=40)
    for seed in range(4):
        options = {"seed": seed, "max_tokens": 60, "temperature": 3.0, "top_k": 0, "top_p": 1.0}
        reply = llm.generate(random_ids(9, seed), trace=True, **options)
        assert reply.token_ids == eager(target).generate(random_ids(9, seed), **options).token_ids
        seen.add(reply)
    seen.check()
    with_lookup = target.with_draft([heads / name, "lookup"]).generate([5, 6] * 9, **GREEDY)
    assert with_lookup.token_ids == eager(target).generate([5, 6] * 9, **GREEDY).token_ids
    assert not caplog.records
    assert not drafter._states


@pytest.mark.parametrize("name", ["mlp-untied", "eagle3"])
@pytest.mark.usefixtures("always_drafting")
def test_a_head_as_transformers_assistant(heads, name):
    model, ids = AutoModelForCausalLM.from_pretrained(heads / "target"), torch.tensor([[5, 6, 7]])
    folder = {"custom_generate": str(ROOT / "examples/hub_folder"), "trust_remote_code": True}
    options = {"max_new_tokens": 30, "output_hidden_states": True, "temperature": None}
    head = forerun.hf.load_head(heads / name)
    found = model.generate(ids, assistant_model=head, **folder, **options)
    assert torch.equal(found, model.generate(ids, **options))
    assert forerun.hf.generation._last_used[model][1].stats[0].drafted


@pytest.mark.parametrize("form", ["model", "peft", "copy"])
@pytest.mark.usefixtures("always_drafting")
def test_one_added_line_lets_a_script_pass_a_head_and_stop_strings(heads, tmp_path, form):
    words = Tokenizer(models.BPE({chr(0x100 + i): i for i in range(250)} | LETTERS, []))
    words.decoder = decoders.Fuse()
    tokenizer, ids = PreTrainedTokenizerFast(tokenizer_object=words), torch.tensor([[5, 6, 7]])
    model = AutoModelForCausalLM.from_pretrained(heads / "target")
    if form == "peft":
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    whole = model.generate(input_ids=ids, max_new_tokens=30)
    options = {"stop_strings": [tokenizer.decode(whole[0, 14:16])], "tokenizer": tokenizer}
    expected = model.generate(input_ids=ids, max_new_tokens=30, **options)

    assert forerun.hf.enable(model) is model
    model = copy.deepcopy(model) if form == "copy" else model
    head = forerun.hf.load_head(heads / "mlp-untied").to("cpu", torch.float32).eval()
    base = model.get_base_model() if form == "peft" else model
    assert torch.equal(model.generate(input_ids=ids, max_new_tokens=30), whole)
    assert base not in forerun.hf.generation._last_used
    found = model.generate(ids, assistant_model=head, max_new_tokens=30, **options)
    assert (found.tolist(), found.shape[1] <= 16) == (expected.tolist(), True)
    assert forerun.hf.generation._last_used[base][1].stats[0].drafted


def rewritten(source, folder, renames=(), config=(), file="model.safetensors", change=dict):
    (weights,) = set(source.glob("*.safetensors")) - {source / "expected.safetensors"}
    tensors = safetensors.torch.load_file(weights)
    for pattern, replacement in renames:
        tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
    save = safetensors.torch.save_file if file.endswith("safetensors") else torch.save
    save(change(tensors), folder / file)
    values = json.loads((source / "config.json").read_text()) | dict(config)
    (folder / "config.json").write_text(json.dumps(values))
    return folder


def without(prefix):
    return lambda tensors: {
        key: value for key, value in tensors.items() if not key.startswith(prefix)
    }


VLLM = [(r"^(\d)\.0\.linear", r"medusa_heads.blocks.\1.layers.0"), (r"^(\d)\.1\.", r"lm_heads.\1.")]
SGLANG = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}}


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        ("mlp-tied-scaled", {"renames": [("speculator.", "")], "file": "pytorch_model.bin"}),
        ("medusa", {"file": "medusa_lm_head.pt"}),
        ("medusa", {"renames": [("^", "medusa_head.")], "config": {"model_type": "llama"}}),
        ("medusa", {"renames": VLLM, "config": {"model_type": "medusa", "num_hidden_layers": 1}}),
        ("eagle1", {"change": without("embed_tokens"), "file": "pytorch_model.bin"}),
        ("eagle3", {"renames": [("midlayer", "layers.0")], "config": SGLANG}),
    ],
)
def test_other_layouts_of_the_same_head(heads, tmp_path, name, variant, logits_seen):
    expected, folder = expected_of(heads / name), rewritten(heads / name, tmp_path, **variant)
    llm = forerun.load(heads / "target", draft=folder, draft_weights="f32", draft_tokens=3)
    llm.generate(expected["input_ids"], **GREEDY)
    found = [logits for _, logits in logits_seen[:3]]
    np.testing.assert_allclose(found, expected["draft_logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("use", ["auto", "draft", "load_head", "pickled shards"])
def test_medusa_heads_that_the_config_does_not_mention(heads, tmp_path, use, logits_seen, caplog):
    own = safetensors.torch.load_file(heads / "medusa/medusa_lm_head.safetensors")
    tensors = safetensors.torch.load_file(heads / "target/model.safetensors")
    tensors |= {f"medusa_head.{name}": tensor for name, tensor in own.items()}
    (tmp_path / "config.json").write_bytes((heads / "target/config.json").read_bytes())
    if use == "pickled shards":
        torch.save(tensors, tmp_path / "part.bin")
        index = {"weight_map": dict.fromkeys(tensors, "part.bin")}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    else:
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    model, draft = (tmp_path, "auto") if use == "auto" else (heads / "target", tmp_path)
    draft = forerun.hf.load_head(draft) if use == "load_head" else draft
    expected = expected_of(heads / "medusa")
    llm = forerun.load(model, draft=draft, draft_weights="f32", draft_tokens=3)
    llm.generate(expected["input_ids"], **GREEDY)
    found = [logits for _, logits in logits_seen[:3]]
    np.testing.assert_allclose(found, expected["draft_logits"], atol=1e-4, rtol=0)
    assert not caplog.records


@pytest.mark.parametrize("trimmed", [True, False])
def test_an_eagle3_head_borrows_the_output_matrix(heads, target, tmp_path, trimmed, logits_seen):
    output = torch.from_numpy(target.model.tables()[1].floats())

    def with_the_targets(tensors):
        ids = torch.arange(len(tensors["d2t"])) + tensors["d2t"]
        tensors["lm_head.weight"] = output[ids] if trimmed else output
        return tensors if trimmed else without("d2t")(tensors)

    found, whole = [], {} if trimmed else {"draft_vocab_size": len(output)}
    lacking = without("lm_head" if trimmed else ("lm_head", "d2t"))
    for change, config in ((with_the_targets, whole), (lacking, {})):
        folder = rewritten(heads / "eagle3", tmp_path, config=config, change=change)
        logits_seen.clear()
        target.with_draft(folder, "f32", 3).generate([5, 6, 7], **GREEDY)
        found.append([logits for _, logits in logits_seen[:3]])
    assert len(found[0]) == 3
    np.testing.assert_allclose(*found, atol=1e-5, rtol=0)


@pytest.mark.parametrize("most", [1024, 20])
def test_an_eagle_head_reads_the_prompt_after_the_first_token(heads, monkeypatch, most):
    monkeypatch.setattr(eagle, "_MOST_OF_A_PROMPT", most)
    target = load_target(heads / "target", "f32")
    drafter, prompt = drafter_of(target, heads / "eagle3"), random_ids(60, below=50)
    engine, events = engine_of(llm := eager(target, drafter)), []
    engine.submit(
        req := state_of(llm, llm._request(prompt, {}, False, False, False), events.append)
    )
    engine.step()
    read = drafter._states[req.context].sequence.tokens
    assert (len(events), len(read)) == (1, max(0, 60 - most))
    engine.step()
    assert len(read) >= 60
    assert req.stats.drafted > 0


def test_requests_with_a_common_prefix_share_it_beside_an_eagle_head(heads):
    target = load_target(heads / "target", "f32")
    llm, common = eager(target, drafter_of(target, heads / "eagle3")), random_ids(200, below=50)
    replies = run_together(llm, [[*common, last] for last in range(4)], max_tokens=8)
    assert [reply.stats.cached_tokens > 190 for reply in replies] == [False, True, True, True]


def test_a_pickle_cannot_run_code(heads, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    rewritten(
        heads / "eagle1", tmp_path, file="pytorch_model.bin", change=lambda t: t | {"x": Trap()}
    )
    with pytest.raises(forerun.ForerunError, match="more than weights"):
        forerun.hf.load_head(tmp_path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("name", HEADS)
def test_a_head_for_another_target_is_refused(heads, tiny, name):
    with pytest.raises(forerun.ForerunError, match="hidden size of 64, but this one's is 72"):
        tiny.with_draft(heads / name)


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        ({"config": {"vocab_size": 300}}, "vocabulary of 300"),
        ({"config": {"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}}, "this target has 8"),
        ({"change": without("d2t")}, "d2t"),
        ({"change": lambda t: t | {"d2t": t["d2t"] + 256}}, "d2t"),
        ({"change": without("norm")}, "norm.weight"),
    ],
)
def test_a_misfit_is_named(heads, target, tmp_path, variant, cause):
    with pytest.raises(forerun.ForerunError, match=cause):
        target.with_draft(rewritten(heads / "eagle3", tmp_path, **variant), "f32")


def test_heads_need_no_torch(heads):
    script = f"""import sys, forerun
llm = forerun.load("{heads}/target", draft=["{heads}/eagle3", "{heads}/medusa"], backend="native")
tokens = llm.generate([1], max_tokens=9).stats.tokens
print(tokens, "int8" in llm.description, "torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "9 True False\n"
