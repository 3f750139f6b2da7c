"""A model's architecture, layer by layer, in the same terms for every family."""

from dataclasses import dataclass

from forerun.models.operations import CacheSpec, Rope


@dataclass(frozen=True)
class TensorNames:
    """What a family calls its tensors. Several names for one matmul are fused at load."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # learned positions, in place of rotary ones
    layer: str = "model.layers.{}."
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # two names make it gated
    mlp_out: str = "mlp.down_proj"
    final_norm: str = "model.norm"
    head: str = "lm_head"


@dataclass(frozen=True)
class Norms:
    """The names of a layer's norms. None means that the layer has no norm in that place."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    qk: tuple[str, str] | None = None  # of the queries and the keys
    qk_per_head: bool = True  # or across all heads


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    cache: CacheSpec
    scale: float
    rope: Rope | None
    qkv_bias: bool
    out_bias: bool


@dataclass(frozen=True)
class MlpConfig:
    intermediate_size: int
    activation: str
    bias: bool


@dataclass(frozen=True)
class LayerConfig:
    mixer: AttentionConfig  # the block through which a row sees earlier positions
    mlp: MlpConfig
    norms: Norms


@dataclass(frozen=True)
class ModelConfig:
    names: TensorNames
    layers: tuple[LayerConfig, ...]
    vocab_size: int
    context_length: int
    hidden_size: int
    embedding_scale: float
    tied: bool
    transposed: bool  # the layers' matrices are stored [input, output]
    norm_epsilon: float
    norm_offset: float  # added to each norm's weight
    layer_norm: bool  # LayerNorm with a bias, in place of RMSNorm
