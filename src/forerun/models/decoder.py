"""Builds the graph of a decoder. All families share this code."""

from collections.abc import Mapping

from forerun.formats.lora import Update
from forerun.models import operations as op
from forerun.models.builder import Builder
from forerun.models.config import (
    AttentionConfig,
    DeltaNetConfig,
    ExpertsConfig,
    LayerConfig,
    MlpConfig,
    ModelConfig,
    Norms,
    ShortConvConfig,
)
from forerun.models.graph import ATTENTION, FINAL, FINAL_WITH_LOGITS, Graph, Value
from forerun.models.recurrent import delta_net, short_conv


def decoder_graph(
    config: ModelConfig,
    hidden_state_layers: tuple[int, ...] = (),
    updates: Mapping[str, Update] | None = None,
) -> Graph:
    decoder = Decoder(config, Graph(), hidden_state_layers, updates)
    decoder.graph.logits = decoder.logits(decoder.layers(decoder.embed()))
    return decoder.graph


def spare_tensors(config: ModelConfig) -> list[str]:
    """Names what a checkpoint may hold to no effect: a tied head, and shared layers' own keys."""
    names, spare = config.names, [config.names.head]
    for index in (index for index, own in config.attention.items() if own.shared):
        modules = (*names.qkv[1:], *(config.layers[index].norms.qk or ())[1:])
        spare += [names.layer.format(index) + module for module in modules]
    return [f"{name}.weight" for name in spare]


class Decoder(Builder):
    """Adds the parts of a decoder to a graph."""

    def __init__(
        self,
        config: ModelConfig,
        graph: Graph,
        hidden_state_layers: tuple[int, ...] = (),
        updates: Mapping[str, Update] | None = None,
    ) -> None:
        super().__init__(config, graph, updates)
        self._shown = hidden_state_layers

    def embed(self) -> Value:
        config, graph, names = self.config, self.graph, self.config.names
        x = graph.apply(op.Embed(self.table(names.embedding, config.vocab_size)))
        x = self.scaled(x, config.embedding_scale)
        if names.positions:
            positions = op.Embed(
                self.table(names.positions, config.context_length), by_position=True
            )
            x = graph.apply(op.Add(), x, graph.apply(positions))
        return x

    def layers(self, x: Value) -> Value:
        config, graph, shown = self.config, self.graph, self._shown
        attention = config.attention
        own_inputs = self._per_layer_inputs(x) if config.per_layer_size else []
        # Past the last layer that caches anything, a row matters only if its logits or states do.
        caching = (
            i for i in range(len(config.layers)) if not (i in attention and attention[i].shared)
        )
        narrows_at = None if FINAL in shown or ATTENTION in shown else max([0, *caching, *shown])
        entropies_at = max(attention, default=None) if ATTENTION in shown else None
        for index, layer in enumerate(config.layers):
            prefix = config.names.layer.format(index)
            if index in shown:
                graph.states[index] = x
            x = self.mixer_block(x, layer, prefix, index == narrows_at, index == entropies_at)
            x = self.mlp_block(x, layer, prefix)
            if own_inputs:
                x = self._per_layer_block(x, own_inputs[index], layer, prefix)
            if config.names.layer_scale:
                x = graph.apply(op.StoredScale(prefix + config.names.layer_scale, x.width), x)
        return x

    def logits(self, x: Value) -> Value:
        graph, names = self.graph, self.config.names
        x = self.norm(x, names.final_norm)
        if FINAL in self._shown:
            graph.states[FINAL] = x
        x = self.select(x)
        if FINAL_WITH_LOGITS in self._shown:
            graph.states[FINAL_WITH_LOGITS] = x
        x = self._updated(x, graph.apply(op.Linear(self.head()), x), names.head)
        return self.scaled_and_capped(x)

    def scaled_and_capped(self, logits: Value) -> Value:
        x, cap = self.scaled(logits, self.config.logit_scale), self.config.logit_cap
        return self.graph.apply(op.Activate("soft_cap", (cap,)), x) if cap else x

    def head(self) -> op.Matrix:
        config, names = self.config, self.config.names
        return self.table(names.embedding if config.tied else names.head, config.vocab_size)

    def mixer_block(
        self,
        x: Value,
        layer: LayerConfig,
        prefix: str,
        narrows: bool = False,
        entropies: bool = False,
    ) -> Value:
        """Adds the mixer, with its norms and its residual connection. If it `narrows`, only the
        rows that need logits get a result."""
        y = self.norm(x, layer.norms.before_mixer, prefix)
        match layer.mixer:
            case DeltaNetConfig():
                y = delta_net(self, y, layer.mixer, prefix, narrows)
            case ShortConvConfig():
                y = short_conv(self, y, layer.mixer, prefix, narrows)
            case AttentionConfig():
                y = self.attention(y, layer.mixer, layer.norms, prefix, narrows, entropies)
        x = self.select(x) if narrows else x
        y = self.norm(y, layer.norms.after_mixer, prefix)
        return self.graph.apply(op.Add(layer.residual_scale), x, y)

    def attention(
        self,
        x: Value,
        own: AttentionConfig,
        norms: Norms,
        prefix: str,
        narrows: bool = False,
        entropies: bool = False,
    ) -> Value:
        graph, names, cache = self.graph, self.config.names, own.cache
        stored = 0 if own.shared else 1 if own.values_are_keys else 2
        widths = [n * cache.head_dim for n in (own.heads << own.gated, *[cache.kv_heads] * stored)]
        matmuls = [prefix + name for name in names.qkv[: len(widths)]]
        query, *others = self.linear(x, matmuls, widths, own.qkv_bias).split(*widths)
        if own.gated:
            halves = query.split(*[cache.head_dim] * 2 * own.heads)
            query, gate = (graph.apply(op.Concatenate(), *halves[i::2]) for i in (0, 1))
        turned, values = [query, *others[:1]], others[-1:]  # a shared layer has only the queries
        if norms.qk:
            size = cache.head_dim if norms.qk_per_head else None
            turned = [self.norm(y, n, prefix, size) for y, n in zip(turned, norms.qk, strict=False)]
        if own.ropes:
            turned = [graph.apply(rope, y) for y, rope in zip(turned, own.ropes, strict=False)]
        if norms.values:
            plain = op.Norm(None, cache.head_dim, self.config.norm_epsilon)
            values = [graph.apply(plain, y) for y in values]
        query = self.select(turned[0]) if narrows else turned[0]
        sinks = (prefix + names.sinks, own.heads) if names.sinks else None
        place = graph.last_cache_layer(cache) if own.shared else graph.add_cache_layer(cache)
        attend = op.Attend(cache, *place, own.scale, entropies, sinks, own.causal)
        x = graph.apply(attend, query, *turned[1:], *values)
        if entropies:
            x, graph.states[ATTENTION] = x.split(query.width, own.heads)
        if own.gated:
            x = graph.apply(op.Activate("sigmoid"), self.select(gate) if narrows else gate, x)
        return self.linear(
            x, [prefix + names.attention_out], [self.config.hidden_size], own.out_bias
        )

    def mlp_block(self, x: Value, layer: LayerConfig, prefix: str) -> Value:
        """Adds the MLP or the experts, with their norms and their residual connection."""
        normed = self.norm(x, layer.norms.before_mlp, prefix)
        y = self._mlp(normed, layer.mlp, prefix) if layer.mlp else None
        if layer.experts:
            y = self._with_experts(x, normed, y, layer.experts, layer.norms, prefix)
        assert y
        y = self.norm(y, layer.norms.after_mlp, prefix)
        return self.graph.apply(op.Add(layer.residual_scale), x, y)

    def _mlp(self, x: Value, mlp: MlpConfig, prefix: str) -> Value:
        names, widths = self.config.names, [mlp.intermediate_size] * (1 + mlp.gated)
        y = self.linear(x, [prefix + name for name in names.mlp_in], widths, mlp.bias)
        y = self.graph.apply(mlp.activation, *y.split(*widths))
        return self.linear(y, [prefix + names.mlp_out], [x.width], mlp.bias)

    def _with_experts(
        self,
        residual: Value,
        x: Value,
        dense: Value | None,
        experts: ExpertsConfig,
        norms: Norms,
        prefix: str,
    ) -> Value:
        """Returns the experts' result, plus that of any MLP beside them."""
        graph, names, routed = self.graph, self.config.names, x
        if norms.before_router:
            routed = self.scaled(self.norm(residual, norms.before_router, prefix), x.width**-0.5)
        if norms.before_experts:
            x = self.norm(residual, norms.before_experts, prefix)
        routers = {prefix + names.router: experts.count}
        routers |= {prefix + names.shared_gate: 1} if dense and names.shared_gate else {}
        # Rounding a router would change which experts are chosen.
        logits = self.linear(routed, [*routers], [*routers.values()], experts.mlp.bias, exact=True)
        logits, *gate = logits.split(*routers.values())
        y = self.norm(self._experts(x, logits, experts, prefix), norms.after_experts, prefix)
        if dense is None:
            return y
        if gate:
            dense = graph.apply(
                op.Activate("sigmoid"), graph.apply(op.Repeat(x.width), *gate), dense
            )
        return graph.apply(op.Add(), self.norm(dense, norms.after_dense, prefix), y)

    def _experts(self, x: Value, logits: Value, experts: ExpertsConfig, prefix: str) -> Value:
        names, mlp, inner = self.config.names, experts.mlp, experts.mlp.intermediate_size
        route = op.Route(
            experts.count,
            experts.chosen,
            experts.renormalise,
            experts.sigmoid,
            experts.scale,
            scales=names.expert_scales and prefix + names.expert_scales,
            bias=f"{prefix}{names.choice_bias}" if experts.biased_choice else None,
        )
        shapes = {"gate": (inner, x.width), "up": (inner, x.width), "down": (x.width, inner)}
        stacks = tuple(
            op.Matrix(((f"{prefix}{names.experts}.{part}_proj", n),), inputs, experts=experts.count)
            for part, (n, inputs) in shapes.items()
        )
        mixture = op.Experts(stacks, mlp.activation, mlp.bias, experts.chosen)
        return self.graph.apply(mixture, x, self.graph.apply(route, logits))

    def _per_layer_inputs(self, embedded: Value) -> list[Value]:
        """Returns each layer's own embedding: a mix of a table's and the model's, projected."""
        config, size = self.config, self.config.per_layer_size
        widths = [size] * len(config.layers)
        y = self.linear(embedded, ["model.per_layer_model_projection"], widths, False)
        y = self.norm(
            self.scaled(y, embedded.width**-0.5), "model.per_layer_projection_norm", size=size
        )
        table = op.Lookup("model.embed_tokens_per_layer", config.vocab_size, y.width)
        y = self.graph.apply(op.Add(size**0.5), y, self.graph.apply(table))
        return self.scaled(y, 0.5**0.5).split(*widths)

    def _per_layer_block(self, x: Value, own: Value, layer: LayerConfig, prefix: str) -> Value:
        assert layer.mlp
        y = self.linear(x, [prefix + "per_layer_input_gate"], [own.width], False)
        y = self.graph.apply(
            layer.mlp.activation, y, self.select(own) if x.logit_rows_only else own
        )
        y = self.linear(y, [prefix + "per_layer_projection"], [x.width], False)
        return self.graph.apply(op.Add(), x, self.norm(y, "post_per_layer_input_norm", prefix))
