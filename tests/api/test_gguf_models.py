"""A GGUF file's defaults, and its use by everything that takes a model."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from gguf_files import save_gguf
from gguf_tokenizers import chat_gguf, ggml, sentencepiece_keys
from serving import serving_command
from support import CHATML, SMOL, save_adapter, tiny_model, with_tokenizer

import forerun
from forerun.api import fingerprints
from forerun.api.llm import service_of
from forerun.api.loading import load_target
from forerun.api.service import Service
from forerun.backends.source import Source
from forerun.batch.task import Task
from forerun.formats.ollama_layers import OllamaLayers
from forerun.sampling.generation_config import GenerationConfig
from forerun.tokenizer import ollama_template
from forerun.tokenizer.ollama_template import Lender

GO_CHATML = "{{ range .Messages }}<|im_start|>{{ .Role }}{{ .Content }}<|im_end|>{{ end }}"
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return chat_gguf(tmp_path_factory.mktemp("gguf") / "Tiny-Chat-F32.gguf")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return chat_gguf(tmp_path_factory.mktemp("gguf") / "m.gguf", {"tokenizer.chat_template": None})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_tokenizer(tmp_path_factory.mktemp("gguf") / "Tiny-Chat")


def from_ollama(path, params=None, system=None, template=None):
    return replace(Source.of(path, "model"), ollama=OllamaLayers(params or {}, system, template))


def llm_of(source):
    engine = service_of(load_target(source.name).with_draft("none")).engine
    generation = GenerationConfig.read(source.generation_config())
    return forerun.LLM(Service(engine, source.tokenizer, generation), "")


def defaults_of(source):
    options = service_of(llm_of(source)).request([5], {}).options
    return [getattr(options, name) for name in SAMPLING], options


def test_sampling_defaults(file, tmp_path):
    assert defaults_of(Source.of(file, "model"))[0] == [0.7, 50, 0.9, 0, 1]
    stated = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    keys = {f"general.sampling.{key}": value for key, value in stated.items()}
    source = Source.of(chat_gguf(tmp_path / "m.gguf", keys | ggml(suppress_tokens=[9])), "model")
    assert defaults_of(source)[0] == [*stated.values()]
    assert llm_of(source).generate([5], logit_bias={9: 99}, max_tokens=1).token_ids != [9]


def test_ollamas_parameters(file):
    assert defaults_of(from_ollama(file))[0] == [0.8, 40, 0.9, 0, 1]
    params = {"temperature": 0, "top_k": 64, "min_p": 0.1, "repeat_penalty": 1.2, "num_ctx": 8}
    params |= {"stop": ["llo"], "presence_penalty": 1.5, "num_predict": 7}
    sampling, options = defaults_of(source := from_ollama(file, params))
    assert sampling == [0, 64, 0.9, 0.1, 1.2]
    assert (options.presence_penalty, options.max_tokens) == (1.5, 7)
    hello = source.tokenizer.token_id("▁hello")
    assert llm_of(source).generate("a", logit_bias={hello: 99}).text == "he"
    with pytest.raises(forerun.ForerunError, match=r"in \S+gguf, top_k must be"):
        llm_of(from_ollama(file, {"top_k": "many"}))


def test_ollamas_system_message_is_only_a_default(file, bare):
    llm, plain = llm_of(from_ollama(file, system="Be brief.")), llm_of(from_ollama(file))
    asked = {"role": "user", "content": "hello"}
    own, usual = ([{"role": "system", "content": text}, asked] for text in ("Hi.", "Be brief."))
    assert llm.encode("hello") == plain.encode(usual) != plain.encode("hello")
    assert llm.encode(own) == plain.encode(own)
    assert llm.encode("hello", raw=True) == plain.encode("hello", raw=True)
    base = llm_of(from_ollama(bare, system="Be brief."))
    assert "brief" not in base.decode(base.encode([asked]))


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{{ .Prompt }}\n",
        "{{- if .Suffix }}<pre>{{ .Prompt }}{{ else }}{{ .Prompt }}{{ end }}",
    ],
)
def test_an_ollama_model_with_no_turns_is_a_base_model(bare, template):
    llm = llm_of(from_ollama(bare, template=template))
    assert not llm.has_chat_template
    assert llm.encode("hello") == llm.encode("hello", raw=True)


def test_the_familys_template_is_borrowed_only_for_its_form_of_turns(bare, tmp_path, monkeypatch):
    model = tiny_model(vocab_size=49152, hidden_size=12)
    smol = save_gguf(tmp_path / "m.gguf", model, keys=sentencepiece_keys(None))
    borrowed = from_ollama(smol, template=GO_CHATML).tokenizer.template
    assert borrowed.source == Source.of(SMOL, "model").tokenizer.template.source
    assert "SmolLM" in borrowed.render([{"role": "user", "content": "-"}], {})

    for path, template in [(smol, "[INST] {{ .Prompt }} [/INST]"), (bare, GO_CHATML)]:
        llm = llm_of(from_ollama(path, template=template))
        with pytest.raises(forerun.ForerunError, match="Go's language: pass --chat-template FILE"):
            llm.generate("hello")
        assert llm.generate("hello", raw=True, max_tokens=2).token_ids

    monkeypatch.setattr(ollama_template, "LENDERS", [Lender("llama", (), "gone/a-b")])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(forerun.ForerunError, match=r"gone/a-b cannot be had .* --chat-template"):
        llm_of(from_ollama(bare, template=GO_CHATML)).generate("hello")


def test_the_fingerprint_covers_ollamas_layers(file):
    layers = [{}, {"params": {"stop": ["a"]}}, {"system": "Be brief."}]
    assert len({fingerprints.of_model(from_ollama(file, **each)) for each in layers}) == 3


@pytest.mark.parametrize("name", ["t.jinja", "tokenizer_config.json"])
def test_chat_template_replaces_the_models(file, folder, bare, tmp_path, name):
    text = "[{{ messages[0].content }}]<|im_end|>"
    (path := tmp_path / name).write_text(
        json.dumps({"chat_template": text}) if "json" in name else text
    )
    for model in (file, folder, bare):
        llm = forerun.load(model, draft="none", chat_template=path)
        assert llm.decode(llm.encode("hello")).endswith("[hello]<|im_end|>")
        end = llm.encode("hello")[-1]
        assert llm.generate("a", logit_bias={end: 99}, max_tokens=2).finish_reason == "stop"


@pytest.mark.parametrize(
    ("text", "problem"),
    [(None, "t.jinja"), (GO_CHATML, "t.jinja does not compile"), ("chatml", "never uses")],
)
def test_a_bad_chat_template_gets_one_line(refused, file, tmp_path, text, problem):
    if text:
        (tmp_path / "t.jinja").write_text(text)
    assert problem in refused("chat", "--model", file, "--chat-template", tmp_path / "t.jinja")


def test_chat_template_needs_a_path_and_a_tokenizer(file, tiny_folder, tmp_path):
    with pytest.raises(forerun.ForerunError, match="must be the path of a file"):
        forerun.load(file, chat_template=CHATML)
    (tmp_path / "t").write_text(CHATML)
    with pytest.raises(forerun.ForerunError, match="has no tokenizer"):
        forerun.load(tiny_folder, chat_template=tmp_path / "t")


def test_context_length_caps_the_context(file, folder):
    for model, options in [(file, {}), (folder, {"backend": "torch"}), (file, {"jurors": [file]})]:
        llm = forerun.load(model, context_length=12, **options)
        reply = llm.generate([5] * 8, logit_bias={9: 99})
        assert (llm.context_length, len(reply.token_ids), reply.finish_reason) == (12, 4, "length")
        with pytest.raises(forerun.ForerunError, match="context of 12 tokens"):
            llm.generate([5] * 12)
        with pytest.raises(forerun.ForerunError, match=r"is 513, but .* made for 512 tokens"):
            forerun.load(model, context_length=513, **options)


@pytest.mark.parametrize(
    "command", ["chat", "generate a", "reason a", "bench", "estimate", "train"]
)
def test_each_command_takes_both_options(refused, file, tmp_path, command):
    words = [*command.split(), *["mlp", "--out", tmp_path] * (command == "train"), "--model", file]
    assert "made for 512" in refused(*words, "--context-length=513")
    assert "nowhere" in refused(*words, "--chat-template=nowhere")


def test_the_commands_run_a_gguf_file(run, file, folder, tmp_path):
    (prompts := tmp_path / "prompts").write_text("hello\n")
    for command in [
        ("reason", "hello", "--max-tokens=4", "--branches=2"),
        ("bench", "--prompts", prompts, "--max-tokens=4"),
        ("estimate", "--prompts", prompts, "--prompt-tokens=8", "--reply-tokens=4"),
    ]:
        status, out, err = run(*command, "--model", file, "--json")
        assert (status, bool(json.loads(out))) == (0, True), err
    chat = "chat", "--raw", "--seed=0", "--max-tokens=8", "--model"
    assert run(*chat, file, stdin=b"hello\n")[:2] == run(*chat, folder, stdin=b"hello\n")[:2]


def test_the_server_names_the_file(file):
    with serving_command("--model", file.name, "--context-length=64", cwd=file.parent) as (_, at):
        assert [model.id for model in at.client.models.list()] == [file.name]
        assert at.chat("hello", logit_bias={"9": 99}).usage.total_tokens == 64


def test_a_batch_resumes_only_with_the_same_parts_and_template(run, refused, tmp_path, monkeypatch):
    for name, seed in [("m", 0), ("other", 1)]:
        chat_gguf(tmp_path / f"{name}.gguf", seed=seed, split_max_tensors=12)
    (template := tmp_path / "t.jinja").write_text(CHATML)
    (tmp_path / "in").write_text("hello\nworld\n")
    first, last, out = "m-00001-of-00002.gguf", "m-00002-of-00002.gguf", tmp_path / "out"
    command = "batch", tmp_path / "in", "-o", out, "--max-tokens=4", "--model"
    absolute = *command, tmp_path / first, "--chat-template", template
    assert run(*absolute)[0] == 0
    whole = out.read_text().splitlines(keepends=True)
    out.write_text(whole[0])
    monkeypatch.chdir(tmp_path)
    assert "1 of the 2 results" in run(*command, first, "--chat-template=t.jinja")[2]
    resumed = json.loads(out.read_text().splitlines()[1])
    assert resumed["token_ids"] == json.loads(whole[1])["token_ids"]

    assert "other options" in refused(*command, first)
    assert "other options" in refused(*absolute, "--context-length=99")
    template.write_text(CHATML + "!")
    assert "another model" in refused(*absolute)
    template.write_text(CHATML)
    assert run(*absolute)[0] == 0
    shutil.copy("other-00002-of-00002.gguf", last)
    assert "another model" in refused(*absolute)


def test_workers_get_a_linked_file_under_its_own_name(file, tmp_path, monkeypatch):
    (link := tmp_path / "m-00001-of-00002.gguf").symlink_to(file)
    monkeypatch.chdir(tmp_path)
    assert Task({"model": link.name}, {}, False, None).loading_from_anywhere()["model"] == str(link)


def test_a_jury_of_gguf_files_is_that_of_their_checkpoints(file, folder, tmp_path):
    other, other_folder = chat_gguf(tmp_path / "m.gguf", seed=1), with_tokenizer(tmp_path, seed=1)
    adapter = save_adapter(
        tmp_path / "adapter", folder, layers_to_transform=[1], target_modules=["q_proj", "k_proj"]
    )

    def scores(model, *jurors, **options):
        llm = forerun.load(model, jurors=jurors, jury_rule="product", draft="none", **options)
        reply = llm.generate([5, 6, 7], seed=0, max_tokens=6, logprobs=0).to_dict()
        return [each["logprob"] for each in reply["logprobs"]]

    expected = scores(folder, other_folder)
    for members in [(file, other), (file, other_folder), (folder, other)]:
        np.testing.assert_allclose(scores(*members), expected, atol=1e-3)
    np.testing.assert_allclose(scores(folder, other, backend="torch"), expected, atol=1e-3)
    np.testing.assert_allclose(scores(file, adapter), scores(folder, adapter), atol=1e-3)
    with pytest.raises(forerun.ForerunError, match="was made for"):
        scores(other, adapter)
    (tmp_path / "link.gguf").symlink_to(file)
    assert len(load_target(file, jurors=[tmp_path / "link.gguf"]).model.parts) == 1


@pytest.mark.usefixtures("steady_clock")
def test_a_head_trains_on_a_gguf_file(run, refused, tmp_path, monkeypatch):
    model = tiny_model(
        hidden_size=32, intermediate_size=64, num_attention_heads=2, max_position_embeddings=40
    )
    path = save_gguf(tmp_path / "m.gguf", model, lambda name, inputs: "Q8_0")
    command = "train", "medusa", "--out", tmp_path / "head", "--minutes=0.03"
    status, _, err = run(*command, "--model", path, "--device=cpu:0")  # only torch has this one
    assert status == 0, err
    card = (tmp_path / "head/README.md").read_text()
    assert "--model m.gguf" in card
    assert str(tmp_path) not in card + (tmp_path / "head/config.json").read_text()
    monkeypatch.chdir(tmp_path)
    assert "resuming at step" in run(*command, "--model=m.gguf")[2]
    save_gguf(path, model, lambda name, inputs: "BF16")
    assert "other weights" in refused(*command, "--model", path)
