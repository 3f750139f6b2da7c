"""Tiny MTP layers and assistants, their files, and the logits that transformers gives for them."""

import copy
import re

import numpy as np
import torch
from gguf_files import gguf_contents
from safetensors.torch import load_file, save_file
from support import SIZES, random_ids, randomised
from tiny_families import FULL, GEMMA_4, SLIDING
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

import forerun
from forerun.api.loading import load_target
from forerun.backends.logits import whole_row
from forerun.backends.source import Source
from forerun.drafters.own import own_drafter
from forerun.engine.draft import Draft

# transformers' names within an MTP layer: the published ones, and GGUF's.
_MTP_NAMES = {
    "eh_proj": ("fc", "eh_proj"),
    "enorm": ("pre_fc_norm_embedding", "enorm"),
    "hnorm": ("pre_fc_norm_hidden", "hnorm"),
    "post_norm": ("norm", "shared_head_norm"),
    "mtp_block": ("layers.0", None),
}


def mtp_for(target, seed=1):
    target.config.num_mtp_layers, target.config.mtp_layer_types = 1, [FULL]
    kept = copy.deepcopy(target.state_dict())
    torch.manual_seed(seed)
    mtp = randomised(MtpModel(target, 1))
    target.load_state_dict(kept)  # whose embedding and head it shares
    return mtp


def published_mtp(mtp):
    parts = ((*name.split(".", 1), x) for name, x in mtp.layers[0].state_dict().items())
    return {f"mtp.{_MTP_NAMES[module][0]}.{rest}": x for module, rest, x in parts}


def save_with_mtp(folder, target, mtp):
    target.config.mtp_num_hidden_layers = 1
    target.save_pretrained(folder)
    file = folder / "model.safetensors"
    save_file(load_file(file) | published_mtp(mtp), file, {"format": "pt"})
    return folder


def mtp_gguf_contents(target, mtp):
    """Returns the keys and tensors of a file that has the target, and the MTP layer after it."""
    (keys, tensors), block = gguf_contents(target), target.config.num_hidden_layers
    holder = copy.deepcopy(target)
    holder.model.layers[0] = mtp.layers[0].mtp_block
    for name, tensor in gguf_contents(holder)[1].items():
        if name.startswith("blk.0."):
            tensors[name.replace("blk.0.", f"blk.{block}.")] = tensor
    for module, (_, name) in _MTP_NAMES.items():
        if name:
            weight = getattr(mtp.layers[0], module).weight.numpy()
            tensors[f"blk.{block}.nextn.{name}.weight"] = weight + np.float32(weight.ndim == 1)
    prefix = keys["general.architecture"]
    return keys | {f"{prefix}.block_count": block + 1, f"{prefix}.nextn_predict_layers": 1}, tensors


def mtp_alone(tensors, block):
    """Keeps the tensors of a file that has only the MTP layer."""
    return {n: x for n, x in tensors.items() if not re.match(rf"blk\.(?!{block}\.)", n)}


def mtp_logits(target, mtp, context, path):
    """Each depth runs again over all rows, with the state that the depth before gave."""
    tokens = context[1:]
    states = target.model(torch.tensor([context[:-1]]), use_cache=False).last_hidden_state
    for token in (*path, None):
        positions = torch.arange(1, len(tokens) + 1)[None]
        own = mtp.forward_layer(0, states, positions, None, input_ids=torch.tensor([tokens]))
        states, tokens = torch.cat([states, own[:, -1:]], 1), [*tokens, token]
    return mtp.shared_head(own[0, -1]).numpy()


def assistant_for(target, clusters=0, seed=1, **settings):
    own, kinds = target.config, [SLIDING, SLIDING, FULL]
    text = SIZES | GEMMA_4 | {"hidden_size": 40, "num_hidden_layers": 3, "layer_types": kinds}
    text |= {"vocab_size": own.vocab_size, "vocab_size_per_layer_input": 0}
    text |= {"sliding_window": own.sliding_window, "final_logit_softcapping": None}
    text |= {"num_attention_heads": 4, "num_kv_shared_layers": 3} | settings
    config = AutoConfig.for_model(
        "gemma4_assistant",
        text_config=text,
        backbone_hidden_size=own.hidden_size,
        use_ordered_embeddings=bool(clusters),
        num_centroids=clusters or 1,
        centroid_intermediate_top_k=3,
    )
    torch.manual_seed(seed)
    assistant = randomised(AutoModelForCausalLM.from_config(config))
    if clusters:
        assistant.masked_embedding.token_ordering.copy_(torch.randperm(own.vocab_size))
    return assistant


def assistant_gguf_contents(assistant):
    holder = AutoModelForCausalLM.from_config(assistant.config.text_config).requires_grad_(False)
    holder.model, holder.lm_head = assistant.model, assistant.lm_head
    keys, tensors = gguf_contents(holder)
    keys = {key.replace("gemma4.", "gemma4-assistant."): value for key, value in keys.items()}
    keys["general.architecture"] = "gemma4-assistant"
    keys["gemma4-assistant.embedding_length_out"] = assistant.config.backbone_hidden_size
    for name in ("pre_projection", "post_projection"):
        tensors[f"nextn.{name}.weight"] = getattr(assistant, name).weight.numpy()
    return keys, tensors


def assistant_logits(target, assistant, context, path):
    """As transformers' generator has it after a pass of one token. Unscored tokens get -inf."""
    output = target.model(
        torch.tensor([context[:-1]]), use_cache=False, return_shared_kv_states=True
    )
    shared, state = dict(output.shared_kv_states), output.last_hidden_state[:, -1:]
    shared[SLIDING] = tuple(x[:, :, -target.config.sliding_window :] for x in shared[SLIDING])
    for token in (context[-1], *path):
        embedded = target.model.embed_tokens(torch.tensor([[token]]))
        own = assistant(
            inputs_embeds=torch.cat([embedded, state], -1),
            position_ids=torch.tensor([[len(context) - 1]]),
            shared_kv_states=shared,
        )
        state, logits = own.last_hidden_state, own.logits[0, 0].numpy()
    return (
        np.where(logits == logits.min(), -np.inf, logits) if assistant.masked_embedding else logits
    )


def record_draft_logits(monkeypatch):
    """Returns a dict that gets each drafted row of logits, by its context and its path."""
    rows, add_logits = {}, Draft.add_logits

    def record(draft, parent, logits):
        rows[(*draft.context.tokens,), (*draft.path(parent),)] = whole_row(logits).copy()
        return add_logits(draft, parent, logits)

    monkeypatch.setattr(Draft, "add_logits", record)
    return rows


def loaded(target_path, drafter_path):
    target = load_target(target_path, "f32")
    return target, own_drafter(Source.of(drafter_path, "draft"), target.model, "f32")[0]


def check(rows, expected, count=14):
    """Checks rows from all over the run and of each depth, and forgets them all."""
    assert {0, 1, 2} <= {len(path) for _, path in rows}
    listed = list(rows.items())
    first_of_depth = {len(key[1]): (key, row) for key, row in reversed(listed)}
    for (context, path), found in [*listed[:: -(-len(listed) // count)], *first_of_depth.values()]:
        np.testing.assert_allclose(found, expected([*context], path), atol=2e-4, rtol=0)
    rows.clear()


def sharpened(monkeypatch):
    """A random drafter is unsure of everything, so the planner would not let it go deep."""

    def flat(sampler, ids, values, position, count):
        return list(zip(ids[:2].tolist(), (0.6, 0.3), strict=True))

    monkeypatch.setattr("forerun.sampling.sampler.Sampler.draft_tokens", flat)
    monkeypatch.setattr("forerun.engine.planner.calibration.Calibration.learn", lambda *_: None)


def draft_of(model, **options):
    """Returns the drafters' names, having seen the model run."""
    llm = forerun.load(model, **options)
    assert llm.generate(random_ids(9), max_tokens=5).stats.tokens == 5
    return llm.description.partition("draft: ")[2].partition(", back end")[0]
