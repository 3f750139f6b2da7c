"""Builds the graph of a transformer decoder. All families share this code."""

from collections.abc import Mapping, Sequence

from forerun.formats.adapting import Adapted
from forerun.formats.lora import Update
from forerun.formats.tensors import Tensor
from forerun.models import operations as op
from forerun.models.config import ExpertsConfig, LayerConfig, MlpConfig, ModelConfig
from forerun.models.graph import ATTENTION, FINAL, Graph, Value


def decoder_graph(
    config: ModelConfig,
    hidden_state_layers: tuple[int, ...] = (),
    updates: Mapping[str, Update] | None = None,
) -> Graph:
    decoder = Decoder(config, Graph(), hidden_state_layers, updates)
    decoder.graph.logits = decoder.logits(decoder.layers(decoder.embed()))
    return decoder.graph


def update_tensors(adapted: Adapted) -> dict[str, Tensor]:
    """Returns the tensors of an adapter's updates, under the names that the graph has for them."""
    tensors: dict[str, Tensor] = {}
    for name, update in adapted.updates.items():
        gain, offset = adapted.gains.get(name, (None, None))
        parts = {"down.weight": update.down, "up.weight": update.up, "up.bias": update.bias}
        parts |= {"gain.weight": gain, "gain.bias": offset}
        tensors |= {f"{name}.lora_{part}": tensor for part, tensor in parts.items() if tensor}
    return tensors


class Decoder:
    """Adds the parts of a decoder to a graph, with a LoRA adapter's updates if it has any."""

    def __init__(
        self,
        config: ModelConfig,
        graph: Graph,
        hidden_state_layers: tuple[int, ...] = (),
        updates: Mapping[str, Update] | None = None,
    ) -> None:
        self.config, self.graph = config, graph
        self._shown, self._updates = hidden_state_layers, updates or {}

    def embed(self) -> Value:
        config, graph, names = self.config, self.graph, self.config.names
        x = graph.apply(op.Embed(self.table(names.embedding, config.vocab_size)))
        if config.embedding_scale != 1:
            x = graph.apply(op.Scale(config.embedding_scale), x)
        if names.positions:
            positions = op.Embed(
                self.table(names.positions, config.context_length), by_position=True
            )
            x = graph.apply(op.Add(), x, graph.apply(positions))
        return x

    def layers(self, x: Value) -> Value:
        graph, shown = self.graph, self._shown
        for index, layer in enumerate(self.config.layers):
            prefix = self.config.names.layer.format(index)
            if index in shown:
                graph.states[index] = x
            # Past the last keys and values, a row matters only if its logits or final state do.
            last = index == len(self.config.layers) - 1
            narrows = last and FINAL not in shown and ATTENTION not in shown
            y = self.norm(x, layer.norms.before_mixer, prefix)
            y = self.attention(y, layer, prefix, narrows, entropies=last and ATTENTION in shown)
            x = graph.apply(op.SelectLogitRows(), x) if narrows else x
            x = graph.apply(
                op.Add(layer.residual_scale), x, self.norm(y, layer.norms.after_mixer, prefix)
            )
            x = self.mlp_block(x, layer, prefix)
        return x

    def logits(self, x: Value) -> Value:
        config, graph, names = self.config, self.graph, self.config.names
        x = self.norm(x, names.final_norm)
        if FINAL in self._shown:
            graph.states[FINAL] = x
        head = self.table(names.embedding if config.tied else names.head, config.vocab_size)
        x = x if x.logit_rows_only else graph.apply(op.SelectLogitRows(), x)
        x = self._updated(x, graph.apply(op.Linear(head), x), names.head)
        return x if config.logit_scale == 1 else graph.apply(op.Scale(config.logit_scale), x)

    def attention(
        self,
        x: Value,
        layer: LayerConfig,
        prefix: str,
        narrows: bool = False,
        entropies: bool = False,
    ) -> Value:
        """Adds attention. If it `narrows`, only the rows that need logits get a result."""
        graph, names, own, cache = self.graph, self.config.names, layer.mixer, layer.mixer.cache
        widths = [heads * cache.head_dim for heads in (own.heads, cache.kv_heads, cache.kv_heads)]
        qkv = self.linear(x, [prefix + name for name in names.qkv], widths, own.qkv_bias)
        query, key, value = qkv.split(*widths)
        if layer.norms.qk:
            size = cache.head_dim if layer.norms.qk_per_head else None
            query = self.norm(query, layer.norms.qk[0], prefix, size)
            key = self.norm(key, layer.norms.qk[1], prefix, size)
        if own.ropes:
            query, key = graph.apply(own.ropes[0], query), graph.apply(own.ropes[1], key)
        if narrows:
            query = graph.apply(op.SelectLogitRows(), query)
        sinks = (prefix + names.sinks, own.heads) if names.sinks else None
        attend = op.Attend(cache, *graph.add_cache_layer(cache), own.scale, entropies, sinks)
        x = graph.apply(attend, query, key, value)
        if entropies:
            x, graph.states[ATTENTION] = x.split(query.width, own.heads)
        return self.linear(
            x, [prefix + names.attention_out], [self.config.hidden_size], own.out_bias
        )

    def mlp_block(self, x: Value, layer: LayerConfig, prefix: str) -> Value:
        """Adds the MLP or the experts, with their norms and their residual connection."""
        normed = self.norm(x, layer.norms.before_mlp, prefix)
        parts = [self._mlp(normed, layer.mlp, prefix)] if layer.mlp else []
        parts += [self._experts(normed, layer.experts, prefix)] if layer.experts else []
        y = self.graph.apply(op.Add(), *parts) if parts[1:] else parts[0]
        y = self.norm(y, layer.norms.after_mlp, prefix)
        return self.graph.apply(op.Add(layer.residual_scale), x, y)

    def _mlp(self, x: Value, mlp: MlpConfig, prefix: str) -> Value:
        names, widths = self.config.names, [mlp.intermediate_size] * (1 + mlp.gated)
        y = self.linear(x, [prefix + name for name in names.mlp_in], widths, mlp.bias)
        y = self.graph.apply(mlp.activation, *y.split(*widths))
        return self.linear(y, [prefix + names.mlp_out], [x.width], mlp.bias)

    def _experts(self, x: Value, experts: ExpertsConfig, prefix: str) -> Value:
        names, mlp, inner = self.config.names, experts.mlp, experts.mlp.intermediate_size
        # Rounding a router would change which experts are chosen.
        logits = self.linear(x, [prefix + names.router], [experts.count], mlp.bias, exact=True)
        weights = self.graph.apply(op.Route(experts.chosen, experts.renormalise), logits)
        shapes = {"gate": (inner, x.width), "up": (inner, x.width), "down": (x.width, inner)}
        stacks = tuple(
            op.Matrix(((f"{prefix}{names.experts}.{part}_proj", n),), inputs, experts=experts.count)
            for part, (n, inputs) in shapes.items()
        )
        return self.graph.apply(
            op.Experts(stacks, mlp.activation, mlp.bias, experts.chosen), x, weights
        )

    def table(self, name: str, entries: int) -> op.Matrix:
        return op.Matrix(((name, entries),), self.config.hidden_size, sensitive=True)

    def norm(self, x: Value, name: str | None, prefix: str = "", size: int | None = None) -> Value:
        """Adds the norm of this name, or nothing if there is no name."""
        if name is None:
            return x
        config, full = self.config, self.config.layer_norm
        settings = config.norm_epsilon, full, full, config.norm_offset
        return self.graph.apply(op.Norm(prefix + name, size or x.width, *settings), x)

    def linear(
        self, x: Value, names: Sequence[str], widths: Sequence[int], bias: bool, exact: bool = False
    ) -> Value:
        stored_widths = widths if len(names) > 1 else [sum(widths)]
        parts = tuple(zip(names, stored_widths, strict=True))
        matrix = op.Matrix(parts, x.width, self.config.transposed, exact=exact)
        y = self.graph.apply(op.Linear(matrix, bias), x)
        if not any(name in self._updates for name in names):
            return y
        pieces = zip(y.split(*stored_widths), names, strict=True)
        return self.graph.apply(op.Concatenate(), *(self._updated(x, *piece) for piece in pieces))

    def _updated(self, x: Value, y: Value, name: str) -> Value:
        """Adds the adapter's update to y, which is the named matmul's result for x."""
        if not (update := self._updates.get(name)):
            return y
        parts = ("down", update.down.shape[0], False), ("up", y.width, bool(update.bias))
        for part, outputs, bias in parts:
            matrix = op.Matrix(((f"{name}.lora_{part}", outputs),), x.width, exact=True)
            x = self.graph.apply(op.Linear(matrix, bias), x)
        y = self.graph.apply(op.Add(update.scale), y, x)
        if update.magnitude:
            return self.graph.apply(op.Affine(f"{name}.lora_gain", y.width), y)
        return y
