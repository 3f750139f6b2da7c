"""The graphs of the drafters that models ship with: Qwen3.5's MTP layer, and Gemma 4's assistant.

Each takes a token and a state per row, and gives logits and the state for the next depth. Both name
the target's own matrices as the target does, so that they need no copy of them.
"""

from dataclasses import replace

from forerun.common.errors import ForerunError
from forerun.models import operations as op
from forerun.models.config import ModelConfig
from forerun.models.decoder import Decoder, decoder_graph
from forerun.models.graph import FINAL, Graph

MTP_LAYER = "mtp.layers.0."
CLUSTER_SIZE = 128  # consecutive tokens that get logits together, in a trimmed vocabulary
ASSISTANT_OUTPUT = "assistant.output"  # its output matrix, with the rows of each cluster together


def cluster_count(vocab_size: int) -> int:
    return -(-vocab_size // CLUSTER_SIZE)


def mtp_graph(own: ModelConfig, target: ModelConfig) -> Graph:
    """`own` describes the file that has the layer. A row's state is followed by a value for each
    cluster of the vocabulary, which is -inf if the cluster needs no logits."""
    decoder = Decoder(own, graph := Graph())
    lender, width = Decoder(target, graph), target.hidden_size
    widths = width, cluster_count(target.vocab_size)
    state, clusters = graph.apply(op.Input(sum(widths))).split(*widths)
    token = decoder.norm(lender.embed(), "mtp.pre_fc_norm_embedding")
    x = graph.apply(op.Concatenate(), token, decoder.norm(state, "mtp.pre_fc_norm_hidden"))
    x, layer = decoder.linear(x, ["mtp.fc"], [width], False), own.layers[max(own.attention)]
    x = decoder.mlp_block(decoder.mixer_block(x, layer, MTP_LAYER, narrows=True), layer, MTP_LAYER)
    graph.states[FINAL] = x = decoder.norm(x, "mtp.norm")
    head = op.ClusteredLinear(lender.head(), CLUSTER_SIZE)
    graph.logits = graph.apply(head, x, decoder.select(clusters))
    return graph


def assistant_graph(
    name: str, own: ModelConfig, target: ModelConfig, clusters: tuple[int, int] | None
) -> Graph:
    """The graph reads the target's KV cache. `clusters` has their number and how many a row
    chooses, if the assistant scores only those."""
    graph = Graph(cache_layers=decoder_graph(target).cache_layers)
    if any(layer.cache not in graph.cache_layers for layer in own.attention.values()):
        raise ForerunError(
            f"{name} reads keys and values of a shape that this target lacks: "
            "choose the assistant that was made for this model"
        )
    decoder, width = Decoder(own, graph), target.hidden_size
    x = graph.apply(op.Concatenate(), Decoder(target, graph).embed(), graph.apply(op.Input(width)))
    x = decoder.linear(decoder.select(x), ["pre_projection"], [own.hidden_size], False)
    x = decoder.norm(decoder.layers(x), own.names.final_norm)
    graph.states[FINAL] = decoder.linear(x, ["post_projection"], [width], False)
    head = replace(decoder.head(), parts=((ASSISTANT_OUTPUT, own.vocab_size),))
    if clusters is None:
        graph.logits = graph.apply(op.Linear(head), x)
        return graph
    count, chosen = clusters
    scores = decoder.linear(x, ["masked_embedding.centroids"], [count], False, exact=True)
    best = graph.apply(op.Route(count, chosen), scores)
    graph.logits = graph.apply(op.ClusteredLinear(head, own.vocab_size // count), x, best)
    return graph
