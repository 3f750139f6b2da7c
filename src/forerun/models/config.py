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
    expert_scales: str | None = None  # of each expert's weight
    choice_bias: str | None = None  # added to the experts' scores, only for choosing
    shared_gate: str | None = None  # the sigmoid of which scales the MLP beside the experts
    layer_scale: str | None = None  # of a layer's whole output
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
    values: bool = False  # each head's values get a norm without a weight
    # Beside experts, the MLP's own result may get a norm, and so may their inputs and result.
    after_dense: str | None = None
    before_router: str | None = None
    before_experts: str | None = None
    after_experts: str | None = None


@dataclass(frozen=True)
class AttentionConfig:
    heads: int
    cache: CacheSpec
    scale: float
    ropes: tuple[Rope, Rope] | None  # of the queries and the keys
    qkv_bias: bool
    out_bias: bool
    gated: bool = False  # each head's query is followed by a gate for its result
    values_are_keys: bool = False  # before the keys' norm and RoPE
    shared: bool = False  # it reads the keys and values of the last layer with its cache spec
    causal: bool = True  # see Attend


@dataclass(frozen=True)
class DeltaNetConfig:
    """A Gated DeltaNet layer, whose state is a matrix of keys by values for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    activation: Activate
    tiled: bool  # value head h has key head h modulo their number, as in a GGUF file

    @property
    def channels(self) -> int:
        """The queries, keys and values, which all go through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


@dataclass(frozen=True)
class ShortConvConfig:
    """A gated convolution, whose state is its last few inputs."""

    taps: int


Mixer = AttentionConfig | DeltaNetConfig | ShortConvConfig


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
    sigmoid: bool  # scores the experts, in place of a softmax
    biased_choice: bool
    scale: float  # of all weights


@dataclass(frozen=True)
class LayerConfig:
    mixer: Mixer  # the block through which a row sees earlier positions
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
    logit_cap: float  # or 0
    per_layer_size: int  # of the embedding that each layer gets for itself, or 0
    tied: bool
    transposed: bool  # the layers' matrices are stored [input, output]
    norm_epsilon: float
    norm_offset: float  # added to each norm's weight
    layer_norm: bool  # LayerNorm with a bias, in place of RMSNorm

    @property
    def attention(self) -> dict[int, AttentionConfig]:
        """The layers that are not recurrent, by index."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {index: mixer for index, mixer in mixers if isinstance(mixer, AttentionConfig)}

    @property
    def is_hybrid(self) -> bool:
        return len(self.attention) < len(self.layers)
