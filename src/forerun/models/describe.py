"""Reads a checkpoint's config.json into a ModelConfig, or refuses what we do not implement."""

from forerun._native import MAX_CHOSEN
from forerun.formats.config import Config
from forerun.models.config import (
    ExpertsConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
)
from forerun.models.mixers import layer_options, read_mixers
from forerun.models.operations import Activate
from forerun.models.options import family_of, options_of, text_config
from forerun.models.rope import FULL, SLIDING, context_lengths, rope_settings

MAX_EXPERTS = 4096

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}


def describe(stored: Config) -> ModelConfig:
    original = text_config(stored)
    config = options_of(original, family := family_of(original))
    hidden_size, stated = config.size("hidden_size"), config.size("max_position_embeddings", 2048)
    # A null here means no RoPE.
    rotates = config.values.get("position_embedding_type", "rope") == "rope"
    kinds = (FULL, SLIDING) if rotates and not family.names.positions else ()
    rotary = {kind: rope_settings(kind, original, config, stated) for kind in kinds}
    context, longest = context_lengths(rotary[FULL], config, stated) if rotary else (stated, stated)
    residual_scale = config.positive("residual_multiplier", 1)
    by_layer = layer_options(config)
    layers = tuple(
        LayerConfig(mixer, *_feed_forward(by_layer[index], index), family.norms, residual_scale)
        for index, mixer in enumerate(read_mixers(by_layer, rotary, context, _activation(config)))
    )
    embedding_scale = hidden_size**0.5 if config.flag("scales_embedding") else 1
    return ModelConfig(
        names=family.names,
        layers=layers,
        vocab_size=config.size("vocab_size"),
        context_length=context,
        longest_context=longest,
        hidden_size=hidden_size,
        embedding_scale=config.positive("embedding_multiplier", embedding_scale),
        logit_scale=1 / config.positive("logits_scaling", 1),
        logit_cap=config.positive(cap) if config.get(cap := "final_logit_softcapping") else 0,
        per_layer_size=_per_layer_size(config),
        tied=config.flag("tie_word_embeddings"),
        transposed=config.flag("transposed"),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        norm_offset=float(config.flag("norm_adds_one")),
        layer_norm=config.flag("layer_norm"),
    )


def _per_layer_size(config: Config) -> int:
    size = config.size("hidden_size_per_layer_input", 0, low=0)
    if size and config.get("vocab_size_per_layer_input") != config.get("vocab_size"):
        config.refuse("vocab_size_per_layer_input")
    return size


def _feed_forward(config: Config, index: int) -> tuple[MlpConfig | None, ExpertsConfig | None]:
    def mlp(width: int) -> MlpConfig:
        return MlpConfig(
            width, _activation(config), config.flag("mlp_bias"), config.flag("gated", True)
        )

    inner = _intermediate_size(config)
    count = config.size("num_local_experts", 0, low=0, high=MAX_EXPERTS)
    if not isinstance(dense := config.get("mlp_only_layers", []), list):
        config.invalid("mlp_only_layers", "a list of layers")
    if (
        not (count and config.flag("enable_moe_block", True))
        or index in dense
        or index < config.size("num_dense_layers", 0, low=0)
        or (index + 1) % config.size("decoder_sparse_step", 1)
    ):
        return mlp(config.size("shared_intermediate_size", inner)), None
    shared = config.size("shared_intermediate_size", inner * config.flag("enable_moe_block"), low=0)
    return mlp(shared) if shared else None, ExpertsConfig(
        count=count,
        chosen=config.size("num_experts_per_tok", high=min(count, MAX_CHOSEN)),
        renormalise=config.flag("norm_topk_prob", True),
        mlp=mlp(config.size("moe_intermediate_size", inner)),
        interleaved=config.flag("interleaved_experts"),
        sigmoid=config.flag("sigmoid_router"),
        biased_choice=config.flag("use_expert_bias"),
        scale=config.positive("routed_scaling_factor", 1),
    )


def _intermediate_size(config: Config) -> int:
    size = config.size("intermediate_size", 4 * config.size("hidden_size"))
    if config.flag("block_auto_adjust_ff_dim"):  # LFM2 states the width of an MLP without a gate
        size = 2 * size // 3
        if config.get("block_ffn_dim_multiplier") is not None:
            size = int(config.positive("block_ffn_dim_multiplier") * size)
            size += -size % config.size("block_multiple_of")
    return 2 * size if config.flag("use_double_wide_mlp") and config.flag("shared") else size


def _activation(config: Config) -> Activate:
    if "swiglu_limit" in config.values:  # whatever hidden_act says
        return Activate(
            "clamped_swiglu", tuple(map(config.positive, ("swiglu_alpha", "swiglu_limit")))
        )
    if not (kind := _ACTIVATIONS.get(str(config.get("hidden_act", "silu")))):
        config.refuse("hidden_act")
    return Activate(kind)
