"""Builds one native graph for jury members that are LoRA adapters of the same base model."""

from collections.abc import Sequence

from forerun.formats.lora import Adapter
from forerun.models.config import ModelConfig
from forerun.models.decoder import Decoder
from forerun.models.graph import Graph
from forerun.models.operations import Concatenate


def members_graph(
    members: Sequence[Adapter | None], config: ModelConfig, hidden_state_layers: tuple[int, ...]
) -> Graph:
    """Returns a graph that gives the members' logits side by side. None is the base model itself.

    The layers below the first adapted one are computed and cached once. Hidden states come from the
    first member.
    """
    graph, count = Graph(), len(config.layers)
    adapted = [name for adapter in members if adapter for name in adapter.text_updates]
    prefixes = (config.names.layer.format(index) for index in range(count))
    is_adapted = [any(name.startswith(prefix) for name in adapted) for prefix in prefixes]
    shared = [*is_adapted, True].index(True)
    trunk = Decoder(config, graph, hidden_state_layers)
    x, logits = trunk.layers(trunk.embed(), 0, shared), []
    for index, adapter in enumerate(members):
        own = Decoder(config, graph, () if index else hidden_state_layers, adapter)
        logits.append(own.logits(own.layers(x, shared, count)))
    graph.logits = graph.apply(Concatenate(), *logits) if logits[1:] else logits[0]
    return graph
