"""The forms of tool call are those that published chat templates write."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from llama_cpp_source import llama_cpp_source
from scripted_calls import CALLS, FORM, TOOLS, as_openai, check_every_split, markers_of, speaking
from scripted_chats import HI, calls_in, pieces_of, scripted_model

from forerun.api.llm import service_of
from forerun.chat.tools import Toolbox

PUBLISHED = {
    "Apertus": "Apertus-8B-Instruct",
    "Apriel": "Apriel-1.6-15b-Thinker-fixed unsloth-Apriel-1.5",
    "Command R7B": "Cohere2MoE CohereForAI-c4ai-command-r7b-12-2024-tool_use",
    "DeepSeek R1": "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "DeepSeek V3.1": "deepseek-ai-DeepSeek-V3.1",
    "DeepSeek V3.2": "deepseek-ai-DeepSeek-V3.2",
    "DeepSeek V4": "deepseek-ai-DeepSeek-V4 deepseek-ai-DeepSeek-V4-Flash-0731",
    "Functionary": "meetkai-functionary-medium-v3.1",
    "GLM": "GLM-4.6 GLM-4.7-Flash Spark2.5 inclusionai-ling-3.0-flash poolside-Laguna-S-2.1 "
    "poolside-Laguna-XS-2.1 poolside-Laguna-XS.2",
    "Gemma 4": "google-gemma-4-31B-it",
    "GigaChat": "GigaChat3.1-10B-A1.8B",
    "Hermes": "Bielik-11B-v3.0-Instruct MiMo-VL Qwen-QwQ-32B Qwen-Qwen2.5-7B-Instruct Reka-Edge "
    "Qwen-Qwen3-0.6B NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use ibm-granite-granite-4.0 "
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use ibm-granite-granite-4.1",
    "Kimi K2": "moonshotai-Kimi-K2",
    "LFM2": "LFM2.5-8B-A1B LFM2.5-VL",
    "Llama 3": "meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct "
    "meta-llama-Llama-3.3-70B-Instruct",
    "MiniMax M1": "MiniMax-M1",
    "MiniMax M2": "MiniMax-M2",
    "Mistral": "mistralai-Ministral-3-14B-Reasoning-2512 unsloth-mistral-Devstral-Small-2507",
    "Mistral NeMo": "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral Small 3.2": "Mistral-Small-3.2-24B-Instruct-2506",
    "Nemotron 2": "NVIDIA-Nemotron-Nano-v2",
    "Qwen3.5": "LFM3 NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 Qwen3-Coder Qwen3.5-4B StepFun3.5-Flash",
    "Seed-OSS": "ByteDance-Seed-OSS",
    "Solar": "upstage-Solar-Open-100B",
    "gpt-oss": "openai-gpt-oss-120b",
}
DROPPING = {
    "Granite 3": "ibm-granite-granite-3.3-2B-Instruct",
    "Hermes": "HuggingFaceTB/SmolLM3-3B",
    "LFM2": "LFM2-8B-A1B LFM2.5-Instruct",
}
UNKNOWN = """CohereForAI-c4ai-command-r-plus-tool_use Kimi-K3 MiniMax-M3
meetkai-functionary-medium-v3.2 muse-glimmer openbmb-MiniCPM5-1B tencent-Hy3
thinkingmachines-Inkling"""


def with_published(file, markers):
    path = llama_cpp_source() / "models" / "templates" / f"{file}.jinja"
    source = (
        Path(hf_hub_download(file, "chat_template.jinja")) if "/" in file else path
    ).read_text()
    return service_of(scripted_model("", markers)).tokenizer.with_template(source), source


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [
        (n, f)
        for table in (PUBLISHED, DROPPING)
        for n, files in table.items()
        for f in files.split()
    ],
)
def test_a_call_that_a_published_template_writes_is_parsed_back(name, file):
    form = FORM[name]
    tokenizer, source = with_published(file, markers_of(form))
    assert (tokenizer.tool_use.form, tokenizer.tool_use.is_own) == (form, True)
    calls = CALLS[: 1 + form.parallel]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "-"} for c in as_openai(calls)]
    chat = [*HI, {"role": "assistant", "tool_calls": as_openai(calls)}, *results]
    service = service_of(scripted_model("", markers_of(form), source=source))
    request, _ = service.chat(chat, {}, Toolbox(TOOLS, [tool.name for tool in TOOLS]))
    before, _, turn = service.encoder.decode(request.prompt).partition("hello")
    assert "write_all" in before + turn.partition("1999")[0]  # the tools are listed
    start = " to=" if form.headers else form.trigger if form.opens else "{"
    script = turn[turn.index(start) :].partition("<|eom_id|>")[0]
    for special in (True, False):
        llm = speaking(name, script, special, may_end=True)
        assert calls_in(pieces_of(llm, TOOLS)[0]) == calls
    if not form.headers:
        check_every_split(service_of(llm).tokenizer, script, calls)


@pytest.mark.slow
@pytest.mark.parametrize("file", UNKNOWN.split())
def test_a_published_form_that_we_lack_is_taken_for_no_other(file):
    assert not with_published(file, ["<tool_call>", "</tool_call>"])[0].tool_use.is_own
