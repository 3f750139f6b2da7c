"""The transformer decoder, written down once for all families."""

from collections.abc import Callable, Sequence
from functools import partial

from forerun.formats.lora import Adapter
from forerun.models.families import ModelConfig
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
    SelectLogitRows,
    Value,
)


def decoder_graph(
    config: ModelConfig,
    hidden_state_layers: tuple[int, ...] = (),
    members: Sequence[Adapter | None] = (None,),
) -> Graph:
    """Each member is the network with an adapter, or as it is; their logits come side by side. The
    layers below the first adapted one are computed and cached once. The taps are the first
    member's."""
    trunk = Decoder(config)
    graph, names, layers = trunk.graph, config.names, range(config.layers)
    x = graph.apply(Embed(trunk.table(names.embedding, config.vocab_size)))
    if names.positions:
        positions = Embed(trunk.table(names.positions, config.context_length), by_position=True)
        x = graph.apply(Add(), x, graph.apply(positions))
    adapted = [name for adapter in members if adapter for name in adapter.updates]
    first = (n for n in layers if any(name.startswith(names.layer.format(n)) for name in adapted))
    shared = next(first, config.layers)
    x = trunk.layers(x, layers[:shared], hidden_state_layers)

    head = trunk.table(names.embedding if config.tied else names.head, config.vocab_size)
    logits = []
    for index, adapter in enumerate(members):
        own, own_layers = Decoder(config, graph, adapter), () if index else hidden_state_layers
        y = own.norm(own.layers(x, layers[shared:], own_layers), names.final_norm)
        if FINAL in own_layers:
            graph.states[FINAL] = y
        logits.append(
            graph.apply(
                Linear(head, False), y if y.logit_rows_only else graph.apply(SelectLogitRows(), y)
            )
        )
    graph.logits = graph.apply(Concatenate(), *logits) if logits[1:] else logits[0]
    return graph


def update_name(adapter: Adapter, product: str, part: str) -> str:
    return f"{adapter.name}: {product}.{part}"


class Decoder:
    """Adds the parts of a decoder layer to a graph."""

    def __init__(
        self, config: ModelConfig, graph: Graph | None = None, adapter: Adapter | None = None
    ) -> None:
        self.config = config
        self.graph = graph or Graph(config.kv_heads, config.head_dim)
        self._adapter = adapter

    def layers(self, x: Value, layers: range, hidden_state_layers: tuple[int, ...]) -> Value:
        graph, names = self.graph, self.config.names
        for layer in layers:
            if layer in hidden_state_layers:
                graph.states[layer] = x
            # Past the last keys and values, a row matters only if its logits or final state do.
            last = layer == self.config.layers - 1
            narrows = (
                last and FINAL not in hidden_state_layers and ATTENTION not in hidden_state_layers
            )
            prefix = names.layer.format(layer)
            attention = partial(
                self.attention,
                prefix=prefix,
                layer=layer,
                logit_rows_only=narrows,
                entropies=last and ATTENTION in hidden_state_layers,
            )
            attended = self._normed(attention, x, prefix + names.attention_norm)
            x = graph.apply(Add(), graph.apply(SelectLogitRows(), x) if narrows else x, attended)
            mixed = self._normed(partial(self.mlp, prefix=prefix), x, prefix + names.mlp_norm)
            x = graph.apply(Add(), x, mixed)
        return x

    def _normed(self, block: Callable[[Value], Value], x: Value, name: str) -> Value:
        after = self.config.names.norms_after
        return self.norm(block(x), name) if after else block(self.norm(x, name))

    def table(self, name: str, entries: int) -> Matrix:
        return Matrix(((name, entries),), self.config.hidden_size, sensitive=True)

    def norm(self, x: Value, name: str, group: int | None = None) -> Value:
        full = self.config.names.layer_norm
        return self.graph.apply(Norm(name, group or x.width, self.config.epsilon, full, full), x)

    def linear(self, x: Value, tensors: Sequence[str], widths: Sequence[int], bias: bool) -> Value:
        stored_widths = widths if len(tensors) > 1 else [sum(widths)]
        parts = tuple(zip(tensors, stored_widths, strict=True))
        matrix = Matrix(parts, x.width, self.config.names.transposed)
        y = self.graph.apply(Linear(matrix, bias), x)
        if not (self._adapter and any(name in self._adapter.updates for name in tensors)):
            return y
        pieces = zip(y.split(*stored_widths), tensors, strict=True)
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
        self, x: Value, prefix: str, layer: int, logit_rows_only: bool, entropies: bool = False
    ) -> Value:
        config, names, graph = self.config, self.config.names, self.graph
        widths = [
            heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)
        ]
        tensors = [prefix + name for name in names.qkv]
        query, key, value = self.linear(x, tensors, widths, config.qkv_bias).split(*widths)
        if names.qk_norms:
            group = config.head_dim if names.qk_norms_per_head else None
            query = self.norm(query, prefix + names.qk_norms[0], group)
            key = self.norm(key, prefix + names.qk_norms[1], group)
        if config.rope:
            query, key = graph.apply(config.rope, query), graph.apply(config.rope, key)
        if logit_rows_only:
            query = graph.apply(SelectLogitRows(), query)
        attend = Attend(
            graph.cache_layers, config.windows[layer], config.attention_scales[layer], entropies
        )
        mixed = graph.apply(attend, query, key, value)
        if entropies:
            mixed, graph.states[ATTENTION] = mixed.split(query.width, config.heads)
        out = [prefix + names.attention_out]
        return self.linear(mixed, out, [config.hidden_size], config.attention_out_bias)

    def mlp(self, x: Value, prefix: str) -> Value:
        config, names = self.config, self.config.names
        widths = [config.intermediate_size] * len(names.mlp_in)
        inner = self.linear(x, [prefix + name for name in names.mlp_in], widths, config.mlp_bias)
        activated = self.graph.apply(Activate(config.activation), *inner.split(*widths))
        return self.linear(
            activated, [prefix + names.mlp_out], [config.hidden_size], config.mlp_bias
        )
