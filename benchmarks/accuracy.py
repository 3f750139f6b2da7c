"""What each weight type costs in accuracy, beside its usual counterpart in other engines."""

from benchmarks import libllama
from benchmarks.llama_server import Peer
from benchmarks.processes import progress
from benchmarks.settings import MEDIUM, Settings, defaults
from benchmarks.table import Figure, Table
from forerun import ForerunError
from forerun.backends.model import ForwardInput

_KL, _SAME_TOP = "Mean KL divergence from f32", "Same top token as f32"


@defaults(model=MEDIUM)
def accuracy(settings: Settings) -> Table:
    """Compares each weight type's next-token distribution with that of f32, on real text."""
    texts = _texts(settings, settings.load(weights="int8"))
    truth = _log_probs(_reference(settings, texts))
    runs = {
        "Forerun bf16": _native(settings, texts, "bf16"),
        "Forerun bf16, with an int8 cache": _native(settings, texts, "bf16", "int8"),
        "transformers bf16": _reference(settings, texts, "bfloat16"),
        "Forerun int8": _native(settings, texts, "int8"),
        "Q8_0": _reference(settings, texts, rounding="Q8_0"),
        "Forerun int4": _native(settings, texts, "int4"),
        "Q4_0": _reference(settings, texts, rounding="Q4_0"),
    }
    rows = {label: _distance(truth, logits) for label, logits in runs.items()}
    return Table(rows, ("Weights", _KL, _SAME_TOP), [f"Measured on {len(truth):,} tokens."])


def gguf_accuracy(settings: Settings) -> Table:
    """Compares Forerun and llama.cpp with f32 arithmetic, on the first of the --files."""
    file, peers = settings.gguf_files()[0], map(Peer.at, settings.llama_server)
    if not (peer := next((peer for peer in peers if peer.kind.name == "llama.cpp"), None)):
        raise ForerunError("gguf-accuracy needs --llama-server with llama.cpp's own binary")
    library, settings = libllama.library_of(peer.path), settings._replace(model=str(file))
    loaded = settings.load()
    texts, threads = _texts(settings, loaded), loaded.placement.machine.pool.size
    progress(f"Running llama.cpp {peer.version}")
    runs = {"Forerun": _native(settings, texts, settings.weights)}
    runs["llama.cpp"] = libllama.logits(library, file, texts, threads)
    progress("Running transformers on the weights as it dequantises them, and then Forerun")
    truth = _log_probs(_reference(settings._replace(model=file.parent), texts, gguf_file=file.name))
    rows = {label: [file.name, *_distance(truth, logits)[::-1]] for label, logits in runs.items()}
    return Table(rows, ("Engine", "File", _SAME_TOP, _KL), [f"Measured on {len(truth):,} tokens."])


def _texts(settings: Settings, loaded) -> list[list[int]]:
    llm, prompts = loaded.with_draft("none"), settings.prompts("summarization", "rag", "chat")
    return [llm.encode(prompt, raw=True)[: min(settings.scaled(384), 512)] for prompt in prompts]


def _log_probs(logits):
    import torch

    return torch.cat([torch.as_tensor(part) for part in logits]).log_softmax(-1)


def _distance(truth, logits) -> list[Figure]:
    """Returns the mean KL divergence, and how often the likeliest token is the same."""
    scores = _log_probs(logits)
    divergence = (truth.exp() * (truth - scores)).sum(-1).mean()
    agreement = (truth.argmax(-1) == scores.argmax(-1)).float().mean()
    return [Figure(divergence, ".5f"), Figure(agreement, ".1%")]


def _native(settings: Settings, texts: list, weights: str, cache_type: str = "auto"):
    model = settings.load(weights=weights, cache_type=cache_type).model
    for ids in texts:
        sequence = model.new_sequence()
        yield model.forward([ForwardInput.chain(sequence, ids, len(ids))])[0].logits
        sequence.release()


def _reference(settings: Settings, texts: list, dtype="float32", rounding=None, **loading):
    """Yields transformers' logits, after rounding the weights as llama.cpp does if asked to."""
    import gguf
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype, **loading)
    assert all(weight.is_floating_point() for weight in model.requires_grad_(False).parameters())
    for key, weight in model.named_parameters() if rounding else ():
        if weight.ndim == 2:
            # The embedding keeps 8 bits, as Forerun's does. llama.cpp's keeps 6.
            table = "embed" in key or "lm_head" in key
            kind = gguf.GGMLQuantizationType["Q8_0" if table else rounding]
            weight[:] = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    yield from (model(torch.tensor([ids])).logits[0].float() for ids in texts)
