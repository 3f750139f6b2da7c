"""DFlash's two graphs, which have one KV cache. One fills it from the target's states, and the
other runs a block against it."""

from dataclasses import replace

from forerun.models import operations as op
from forerun.models.config import ModelConfig
from forerun.models.decoder import Decoder
from forerun.models.graph import Graph
from forerun.models.own_drafter_graphs import CLUSTER_SIZE, cluster_count


def context_graph(own: ModelConfig, states: int) -> Graph:
    """A row has this many of the target's states, and must need no logits. Every layer takes its
    keys and values from the same projection of them, so no layer has to run."""
    decoder, names, width = Decoder(own, graph := Graph()), own.names, own.hidden_size
    x = decoder.linear(graph.apply(op.Input(states * width)), ["model.fc"], [width], False)
    x = decoder.norm(x, "model.hidden_norm")
    for index, attention in own.attention.items():
        prefix, cache, norms = names.layer.format(index), attention.cache, own.layers[index].norms
        assert norms.qk
        assert attention.ropes
        matmuls, widths = [prefix + n for n in names.qkv[1:]], [cache.kv_heads * cache.head_dim] * 2
        keys, values = decoder.linear(x, matmuls, widths, attention.qkv_bias).split(*widths)
        keys = decoder.norm(keys, norms.qk[1], prefix, cache.head_dim)
        keys = graph.apply(attention.ropes[1], keys)
        attend = op.Attend(cache, *graph.add_cache_layer(cache), attention.scale)
        graph.apply(attend, decoder.select(keys), keys, values)  # with no queries it only stores
    return graph


def block_graph(own: ModelConfig, causal: tuple[bool, ...], target: ModelConfig) -> Graph:
    """A row has a token, and a value for each cluster of the vocabulary, which is -inf if the
    cluster needs no logits."""
    layers = tuple(
        replace(layer, mixer=replace(own.attention[index], causal=causal[index]))
        for index, layer in enumerate(own.layers)
    )
    decoder = Decoder(replace(own, layers=layers), graph := Graph())
    lender = Decoder(replace(target, embedding_scale=own.embedding_scale), graph)
    x = decoder.norm(decoder.layers(lender.embed()), own.names.final_norm)
    clusters = decoder.select(graph.apply(op.Input(cluster_count(target.vocab_size))))
    head = op.ClusteredLinear(lender.head(), CLUSTER_SIZE)
    graph.logits = decoder.scaled_and_capped(graph.apply(head, x, clusters))
    return graph
