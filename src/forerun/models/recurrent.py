"""Builds the recurrent mixers: Qwen3.5's Gated DeltaNet, and LFM2's gated convolution."""

from forerun.models import operations as op
from forerun.models.builder import Builder
from forerun.models.config import DeltaNetConfig, ShortConvConfig
from forerun.models.graph import Value

DELTA_NET, SHORT_CONV = "linear_attn.", "conv."  # the modules, within a layer
_LENGTH_EPSILON = 1e-6


def delta_net_inputs(own: DeltaNetConfig) -> dict[str, int]:
    """Returns the names and widths of the matmuls that read the layer's input."""
    gates = {"in_proj_z": own.value_heads * own.value_dim}
    by_head = dict.fromkeys(("in_proj_b", "in_proj_a"), own.value_heads)
    return {"in_proj_qkv": own.channels, **gates, **by_head}


def delta_net(build: Builder, x: Value, own: DeltaNetConfig, layer: str, narrows: bool) -> Value:
    graph, prefix, inputs = build.graph, layer + DELTA_NET, delta_net_inputs(own)
    projected = build.linear(x, [prefix + name for name in inputs], [*inputs.values()], False)
    mixed, gate, strength, decay = projected.split(*inputs.values())
    mixed = graph.apply(op.Convolve(prefix + "conv1d", own.channels, own.taps), mixed)
    keys = own.key_heads * own.key_dim
    both, value = graph.apply(own.activation, mixed).split(2 * keys, gate.width)
    # Queries and keys get a length of 1, which is an RMSNorm over the square root of their width.
    both = graph.apply(op.Norm(None, own.key_dim, _LENGTH_EPSILON / own.key_dim), both)
    query, key = both.split(keys, keys)
    query, key = build.scaled(query, 1 / own.key_dim), build.scaled(key, own.key_dim**-0.5)
    decay = graph.apply(op.Decay(prefix + "decay_rate", prefix + "dt_bias", own.value_heads), decay)
    strength = graph.apply(op.Activate("sigmoid"), strength)
    scan = op.Scan(own.value_heads, own.key_dim, own.value_dim, own.tiled)
    y = graph.apply(scan, query, key, value, decay, strength)
    if narrows:
        y, gate = build.select(y), build.select(gate)
    # Unlike the model's other norms, this one adds nothing to its weight.
    y = graph.apply(op.Norm(prefix + "norm", own.value_dim, build.config.norm_epsilon), y)
    y = graph.apply(op.Activate("silu"), gate, y)
    return build.linear(y, [prefix + "out_proj"], [x.width], False)


def short_conv(build: Builder, x: Value, own: ShortConvConfig, layer: str, narrows: bool) -> Value:
    graph, prefix, widths = build.graph, layer + SHORT_CONV, [x.width] * 3
    before, after, y = build.linear(x, [prefix + "in_proj"], widths, False).split(*widths)
    y = graph.apply(op.Activate("multiply"), before, y)
    y = graph.apply(op.Convolve(prefix + "conv", x.width, own.taps), y)
    y = graph.apply(op.Activate("multiply"), after, y)
    return build.linear(build.select(y) if narrows else y, [prefix + "out_proj"], [x.width], False)
