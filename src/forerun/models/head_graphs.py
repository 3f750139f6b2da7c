"""The graphs of drafting heads, which the native kernels, torch and training all run.

A graph takes a token and a state per row, and gives logits and the state for the next depth.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial

from forerun.common.errors import ForerunError
from forerun.formats.config import Config
from forerun.formats.heads import medusa_blocks
from forerun.models import operations as op
from forerun.models.config import AttentionConfig, ModelConfig
from forerun.models.decoder import Decoder
from forerun.models.describe import describe
from forerun.models.graph import FINAL, Graph, Value

# The names under which a head borrows the target's matrices.
TARGET_EMBEDDING, TARGET_OUTPUT = "target.embedding", "target.output"
MAX_STAGES = 32


@dataclass(frozen=True)
class TargetShape:
    vocab_size: int
    hidden_size: int
    layers: int


@dataclass(frozen=True)
class Design:
    """Holds a head's graphs, and says which of the target's hidden states are its input."""

    hidden_state_layers: tuple[int, ...]
    stages: list[Graph]  # one per depth; or, if it attends to the text, one for all depths
    encoder: Graph | None = None  # applied to the target's states first
    logit_count: int = 0


def design_of(
    kind: str, config: Config, stored: Container[str], target: TargetShape, narrows: bool = False
) -> Design:
    """Builds the graphs of a head of this kind. `stored` has the names of its tensors.

    If it `narrows`, an EAGLE-3 head only caches keys and values for the rows that need no logits.
    """
    designers = {"mlp": _mlp, "medusa": _medusa, "eagle": _eagle}
    design = designers.get(kind, partial(_eagle3, narrows=narrows))(config, stored, target)
    assert design.stages[0].logits
    return replace(design, logit_count=design.stages[0].logits.width)


def mlp_embedding_scale(stages: int, width: int) -> float:
    state_weight = 0.5 ** (0.5 / stages)
    return float(((1 - state_weight**2) * width / 2) ** 0.5 / state_weight)


def require_match(owner: str, what: str, expected: int, actual: int) -> None:
    if expected != actual:
        raise ForerunError(
            f"{owner} was made for a target with a {what} of {expected}, but this one's is "
            f"{actual}: choose a head that was trained for this model"
        )


def check_config(kind: str, config: Config, target: TargetShape) -> None:
    """Refuses a head whose config does not fit the target, before its weights are downloaded."""
    if kind == "medusa":
        _check(config, "hidden_size", target)
    elif kind != "eagle":  # which may turn out to be an ordinary model
        design_of(kind, config, (), target)


def _check(config: Config, width_key: str, target: TargetShape) -> None:
    hidden_size = config.size(width_key, target.hidden_size)
    require_match(config.owner, "hidden size", hidden_size, target.hidden_size)
    vocabulary = config.size("vocab_size", target.vocab_size)
    require_match(config.owner, "vocabulary", vocabulary, target.vocab_size)


def _matrix(name: str, outputs: int, inputs: int, sensitive: bool = False) -> op.Matrix:
    return op.Matrix(((name, outputs),), inputs, sensitive=sensitive)


def _finish(
    graph: Graph, state: Value, scored: Value, output: str, count: int, sensitive: bool = True
) -> Graph:
    graph.states[FINAL] = state
    scored = scored if scored.logit_rows_only else graph.apply(op.SelectLogitRows(), scored)
    linear = op.Linear(_matrix(output, count, scored.width, sensitive))
    graph.logits = graph.apply(linear, scored)
    return graph


def _mlp(config: Config, stored: Container[str], target: TargetShape) -> Design:
    _check(config, "emb_dim", target)
    count, tied = config.size("n_predict", high=MAX_STAGES), config.flag("tie_weights")
    inner = config.size("inner_dim", 0, low=0) or target.hidden_size

    def stage(depth: int) -> Graph:
        graph, own = Graph(), 0 if tied else depth
        state = graph.apply(op.Input(inner if depth else target.hidden_size))
        if depth == 0 and config.flag("scale_input"):
            state = graph.apply(op.Norm(None, state.width, 1e-6), state)
            state = graph.apply(op.Scale(0.5**0.5), state)
        projection = _matrix(f"proj.{min(depth, 1) if tied else depth}", inner, state.width)
        token = graph.apply(
            op.Embed(_matrix(f"emb.{own}", target.vocab_size, inner, sensitive=True))
        )
        state = graph.apply(op.Linear(projection), state)
        state = graph.apply(op.Add(mlp_embedding_scale(count, inner)), state, token)
        state = graph.apply(op.Norm(f"ln.{own}", inner, 1e-6, bias=True), state)
        state = graph.apply(op.Activate("gelu"), state)
        return _finish(graph, state, state, f"head.{own}", target.vocab_size)

    return Design((FINAL,), [stage(depth) for depth in range(count)])


def _medusa(config: Config, stored: Container[str], target: TargetShape) -> Design:
    _check(config, "hidden_size", target)
    # The first releases' configs give too few heads or none, so count in the weights.
    blocks = medusa_blocks(config)
    while f"0.{blocks}.linear.weight" in stored:
        blocks += 1

    def stage(head: int) -> Graph:
        graph = Graph()
        x = state = graph.apply(op.Input(target.hidden_size))
        for name in (f"{head}.{block}.linear" for block in range(blocks)):
            linear = op.Linear(_matrix(name, x.width, x.width), f"{name}.bias" in stored)
            x = graph.apply(op.Add(), x, graph.apply(op.Activate("silu"), graph.apply(linear, x)))
        output = f"{head}.{blocks}" if f"{head}.{blocks}.weight" in stored else TARGET_OUTPUT
        return _finish(graph, state, x, output, target.vocab_size)

    first = "0.linear" if blocks else "0"
    count = next((n for n in range(MAX_STAGES) if f"{n}.{first}.weight" not in stored), MAX_STAGES)
    if count == 0:
        raise ForerunError(f"{config.owner} has a Medusa config, but no Medusa heads")
    return Design((FINAL,), [stage(head) for head in range(count)])


def _own_config(owner: str, values: object) -> ModelConfig:
    """Reads the config of a head's own layers, which are Llama's unless it says Qwen3's."""
    if not isinstance(values, dict):
        raise ForerunError(f"{owner}'s config does not describe its layer")
    family = "qwen3" if values.get("model_type") == "qwen3" else "llama"
    heads = {"num_key_value_heads": values.get("num_attention_heads"), "num_hidden_layers": 1}
    return describe(Config(owner, {**heads, **values, "model_type": family, "auto_map": None}))


def _embedded(decoder: Decoder, stored: Container[str], target: TargetShape) -> Value:
    name = "embed_tokens" if "embed_tokens.weight" in stored else TARGET_EMBEDDING
    return decoder.graph.apply(op.Embed(decoder.table(name, target.vocab_size)))


def _block(
    decoder: Decoder,
    residual: Value,
    x: Value,
    prefix: str,
    own: AttentionConfig,
    narrows: bool = False,
) -> Value:
    layer = decoder.config.layers[0]  # a head's layers are all alike
    x = decoder.attention(x, own, layer.norms, prefix, narrows)
    x = decoder.graph.apply(op.Add(), decoder.select(residual) if narrows else residual, x)
    return decoder.mlp_block(x, layer, prefix)


def _eagle(config: Config, stored: Container[str], target: TargetShape) -> Design:
    _check(config, "hidden_size", target)
    biased = "layers.0.self_attn.q_proj.bias" in stored
    decoder = Decoder(_own_config(config.owner, config.values), Graph())
    graph, width = decoder.graph, target.hidden_size
    x = graph.apply(
        op.Concatenate(), _embedded(decoder, stored, target), graph.apply(op.Input(width))
    )
    x = decoder.linear(x, ["fc"], [width], "fc.bias" in stored)
    for index, own in decoder.config.attention.items():
        prefix = f"layers.{index}."
        normed = decoder.norm(x, "input_layernorm", prefix) if index else x
        x = _block(decoder, x, normed, prefix, replace(own, qkv_bias=biased))
    return Design((FINAL,), [_finish(graph, x, x, TARGET_OUTPUT, target.vocab_size)])


def _eagle3(config: Config, stored: Container[str], target: TargetShape, narrows: bool) -> Design:
    own = _own_config(config.owner, config.get("transformer_layer_config", config.values))
    sizes = {"width": config.get("target_hidden_size", own.hidden_size)}
    _check(Config(config.owner, {**sizes, "vocab_size": own.vocab_size}), "width", target)
    if len(own.layers) != 1:
        raise ForerunError(f"{config.owner} has {len(own.layers)} layers, but EAGLE-3 has one")
    hidden_state_layers = _eagle3_layers(config, target.layers)

    encoder = Decoder(own, Graph())
    x = encoder.graph.apply(op.Input(len(hidden_state_layers) * target.hidden_size))
    if config.flag("norm_before_fc"):
        x = encoder.norm(x, "input_norm")
    if config.flag("fc_norm"):
        parts = enumerate(x.split(*[target.hidden_size] * len(hidden_state_layers)))
        x = encoder.graph.apply(
            op.Concatenate(), *(encoder.norm(p, f"fc_norm.{k}") for k, p in parts)
        )
    encoder.graph.states[FINAL] = encoder.linear(x, ["fc"], [own.hidden_size], False)

    decoder = Decoder(own, Graph())
    graph = decoder.graph
    state = graph.apply(op.Input(own.hidden_size))
    normed = decoder.norm(state, "midlayer.hidden_norm")
    token = decoder.norm(_embedded(decoder, stored, target), "midlayer.input_layernorm")
    residual = normed if config.flag("norm_before_residual") else state
    x = graph.apply(op.Concatenate(), token, normed)
    x = _block(decoder, residual, x, "midlayer.", own.attention[0], narrows)
    scored = decoder.norm(x, "norm")
    count = config.size("draft_vocab_size", target.vocab_size)
    state = scored if config.flag("norm_output") else x
    _finish(graph, state, scored, "lm_head", count, sensitive=False)  # it is most of a step's bytes
    return Design(hidden_state_layers, [graph], encoder.graph)


def _eagle3_layers(config: Config, layers: int) -> tuple[int, ...]:
    key, nested = "eagle_aux_hidden_state_layer_ids", config.get("eagle_config")
    ids, shift = config.get(key), 0
    if ids is None and isinstance(nested, dict):
        ids, shift = nested.get(key), 1  # these count layers' outputs
    if ids is None:
        ids, shift = [2, layers // 2, layers - 3], 0
    if not (isinstance(ids, list) and 0 < len(ids) <= 16 and all(type(i) is int for i in ids)):
        config.invalid(key, "a list of layers")
    if not all(0 <= i + shift < layers for i in ids):
        raise ForerunError(
            f"{config.owner} reads the layers {ids}, but this target has {layers}: "
            "choose a head that was trained for this model"
        )
    return tuple(i + shift for i in ids)
