"""The transformer decoder, written down once for all families."""

from collections.abc import Callable, Sequence
from functools import partial

from forerun.formats.lora import Adapter
from forerun.models.families import Network
from forerun.models.graph import (
    ATTENTION,
    FINAL,
    Activate,
    Add,
    Attend,
    Concatenate,
    Embed,
    Graph,
    Linear,
    Matrix,
    Norm,
    SelectWanted,
    Value,
)


def decoder_graph(
    network: Network, taps: tuple[int, ...] = (), members: Sequence[Adapter | None] = (None,)
) -> Graph:
    """Each member is the network with an adapter, or as it is; their logits come side by side. The
    layers below the first adapted one are computed and cached once. The taps are the first
    member's."""
    trunk = Decoder(network)
    graph, layout, layers = trunk.graph, network.layout, range(network.layers)
    x = graph.apply(Embed(trunk.table(layout.embedding, network.vocab_size)))
    if layout.positions:
        positions = Embed(trunk.table(layout.positions, network.context_length), by_position=True)
        x = graph.apply(Add(), x, graph.apply(positions))
    adapted = [name for adapter in members if adapter for name in adapter.updates]
    first = (n for n in layers if any(name.startswith(layout.layer.format(n)) for name in adapted))
    shared = next(first, network.layers)
    x = trunk.layers(x, layers[:shared], taps)

    head = trunk.table(layout.embedding if network.tied else layout.head, network.vocab_size)
    logits = []
    for index, adapter in enumerate(members):
        own, own_taps = Decoder(network, graph, adapter), () if index else taps
        y = own.norm(own.layers(x, layers[shared:], own_taps), layout.final_norm)
        if FINAL in own_taps:
            graph.states[FINAL] = y
        logits.append(
            graph.apply(Linear(head, False), y if y.wanted_only else graph.apply(SelectWanted(), y))
        )
    graph.logits = graph.apply(Concatenate(), *logits) if logits[1:] else logits[0]
    return graph


def update_name(adapter: Adapter, product: str, part: str) -> str:
    return f"{adapter.name}: {product}.{part}"


class Decoder:
    """Adds the parts of a decoder layer to a graph."""

    def __init__(
        self, network: Network, graph: Graph | None = None, adapter: Adapter | None = None
    ) -> None:
        self.network = network
        self.graph = graph or Graph(network.kv_heads, network.head_dim)
        self._adapter = adapter

    def layers(self, x: Value, layers: range, taps: tuple[int, ...]) -> Value:
        graph, layout = self.graph, self.network.layout
        for layer in layers:
            if layer in taps:
                graph.states[layer] = x
            # Past the last keys and values, a row matters only if its logits or final state do.
            last = layer == self.network.layers - 1
            narrows = last and FINAL not in taps and ATTENTION not in taps
            prefix = layout.layer.format(layer)
            attention = partial(
                self.attention,
                prefix=prefix,
                layer=layer,
                wanted_only=narrows,
                tapped=last and ATTENTION in taps,
            )
            attended = self._normed(attention, x, prefix + layout.attention_norm)
            x = graph.apply(Add(), graph.apply(SelectWanted(), x) if narrows else x, attended)
            mixed = self._normed(partial(self.mlp, prefix=prefix), x, prefix + layout.mlp_norm)
            x = graph.apply(Add(), x, mixed)
        return x

    def _normed(self, block: Callable[[Value], Value], x: Value, name: str) -> Value:
        after = self.network.layout.norms_after
        return self.norm(block(x), name) if after else block(self.norm(x, name))

    def table(self, name: str, entries: int) -> Matrix:
        return Matrix(((name, entries),), self.network.width, sensitive=True)

    def norm(self, x: Value, name: str, group: int | None = None) -> Value:
        full = self.network.layout.layer_norm
        return self.graph.apply(Norm(name, group or x.width, self.network.epsilon, full, full), x)

    def linear(self, x: Value, names: Sequence[str], widths: Sequence[int], bias: bool) -> Value:
        stored_widths = widths if len(names) > 1 else [sum(widths)]
        parts = tuple(zip(names, stored_widths, strict=True))
        matrix = Matrix(parts, x.width, self.network.layout.transposed)
        y = self.graph.apply(Linear(matrix, bias), x)
        if not (self._adapter and any(name in self._adapter.updates for name in names)):
            return y
        pieces = zip(y.split(*stored_widths), names, strict=True)
        return self.graph.apply(
            Concatenate(), *(self._updated(x, own, name) for own, name in pieces)
        )

    def _updated(self, x: Value, y: Value, name: str) -> Value:
        assert self._adapter
        if not (update := self._adapter.updates.get(name)):
            return y
        for part, outputs in (("down", update.down.shape[0]), ("up", y.width)):
            matrix = Matrix(
                ((update_name(self._adapter, name, part), outputs),), x.width, exact=True
            )
            x = self.graph.apply(Linear(matrix, False), x)
        return self.graph.apply(Add(update.scale), y, x)

    def attention(
        self, x: Value, prefix: str, layer: int, wanted_only: bool, tapped: bool = False
    ) -> Value:
        net, layout, graph = self.network, self.network.layout, self.graph
        widths = [heads * net.head_dim for heads in (net.heads, net.kv_heads, net.kv_heads)]
        names = [prefix + name for name in layout.qkv]
        query, key, value = self.linear(x, names, widths, net.qkv_bias).split(*widths)
        if layout.qk_norms:
            group = net.head_dim if layout.qk_norms_per_head else None
            query = self.norm(query, prefix + layout.qk_norms[0], group)
            key = self.norm(key, prefix + layout.qk_norms[1], group)
        if net.rotation:
            query, key = graph.apply(net.rotation, query), graph.apply(net.rotation, key)
        if wanted_only:
            query = graph.apply(SelectWanted(), query)
        attend = Attend(graph.cache_layers, net.windows[layer], net.attention_scales[layer], tapped)
        mixed = graph.apply(attend, query, key, value)
        if tapped:
            mixed, graph.states[ATTENTION] = mixed.split(query.width, net.heads)
        out = [prefix + layout.attention_out]
        return self.linear(mixed, out, [net.width], net.attention_out_bias)

    def mlp(self, x: Value, prefix: str) -> Value:
        net, layout = self.network, self.network.layout
        widths = [net.mlp_width] * len(layout.mlp_in)
        inner = self.linear(x, [prefix + name for name in layout.mlp_in], widths, net.mlp_bias)
        activated = self.graph.apply(Activate(net.activation), *inner.split(*widths))
        return self.linear(activated, [prefix + layout.mlp_out], [net.width], net.mlp_bias)
