"""A model's architecture, layer by layer, in the same terms for every family."""

from dataclasses import dataclass

from forerun.models.operations import Activate, CacheSpec, Rope


@dataclass(frozen=True)
class TensorNames:
    """What a family calls its tensors. Several names for one matmul are fused at load."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # learned positions, in place of rotary ones
    layer: str = "model.layers.{}."
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    sinks: str | None = None  # the module that has them
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    mlp_out: str = "mlp.down_proj"
    router: str = "mlp.gate"
    experts: str = "mlp.experts"  # expert_tensors.py gives them one form under this name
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
    ropes: tuple[Rope, Rope] | None  # of the queries and the keys
    qkv_bias: bool
    out_bias: bool


@dataclass(frozen=True)
class MlpConfig:
    intermediate_size: int
    activation: Activate
    bias: bool
    gated: bool  # the first matmul gives all gates, and then all ups


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    chosen: int  # by each row
    renormalise: bool  # the chosen experts' weights add up to 1
    mlp: MlpConfig  # of each. With a bias, the router has one too.
    interleaved: bool  # a checkpoint has them as [expert, input, output], and gate and up alternate


@dataclass(frozen=True)
class LayerConfig:
    mixer: AttentionConfig  # the block through which a row sees earlier positions
    mlp: MlpConfig | None
    experts: ExpertsConfig | None  # with an MLP beside them, the two results are added
    norms: Norms
    residual_scale: float  # of each block's output


@dataclass(frozen=True)
class ModelConfig:
    names: TensorNames
    layers: tuple[LayerConfig, ...]
    vocab_size: int
    context_length: int
    longest_context: int  # that the option context_length may ask for
    hidden_size: int
    embedding_scale: float
    logit_scale: float
    tied: bool
    transposed: bool  # the layers' matrices are stored [input, output]
    norm_epsilon: float
    norm_offset: float  # added to each norm's weight
    layer_norm: bool  # LayerNorm with a bias, in place of RMSNorm
