"""Merges members into a hydra: one graph, with one trunk and a head for each member.

Equal tensors get one name, so they are packed once. Equal operations on equal values are then one
step, so whatever leading layers any members have in common are computed and cached once.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from forerun.backends.blueprint import Blueprint
from forerun.backends.model import Layers
from forerun.formats.tensors import Tensor, Tensors, same_values
from forerun.models.graph import Graph, Value
from forerun.models.operations import Attend, Concatenate, Operation

_Module = dict[str, Tensor]  # its weight, and its bias if it has one


class Hydra:
    def __init__(self, members: list[Blueprint]) -> None:
        self.members = members
        self._tensors = dict[str, Tensor]()
        self._known: defaultdict[Hashable, dict[str, _Module]] = defaultdict(dict)
        self._names = [  # for each member, its modules' names among `_tensors`
            {name: self._store(f"{i}: {name}", own) for name, own in _modules(member).items()}
            for i, member in enumerate(members)
        ]

    def blueprint(self, *indices: int) -> Blueprint:
        """Returns a model that gives these members' logits side by side.

        Its hidden states are those of the first of them.
        """
        first = self.members[indices[0]]
        tensors = Tensors(first.tensors.owner, {**first.tensors.by_name, **self._tensors})
        context = min(self.members[index].config.context_length for index in indices)
        config = replace(first.config, context_length=context)
        return Blueprint(first.source, config, tensors, partial(self._graph, indices))

    def _store(self, name: str, module: _Module) -> str:
        """Returns the name of an equal module, or else stores this one under `name`."""
        key = tuple((p, t.dtype, t.shape, t.rows(0, 1).tobytes()) for p, t in module.items())
        for known, other in self._known[key].items():
            if all(same_values(module[part], other[part]) for part in module):
                return known
        self._known[key][name] = module
        self._tensors |= {f"{name}.{part}": tensor for part, tensor in module.items()}
        return name

    def _graph(self, indices: tuple[int, ...], hidden_state_layers: Layers) -> Graph:
        merger, logits = _Merger(), list[Value]()
        for index in indices:
            own = self.members[index].graph(() if logits else hidden_state_layers)
            logits.append(merger.add(own, self._names[index]))
        graph = merger.graph
        graph.logits = graph.apply(Concatenate(), *logits) if logits[1:] else logits[0]
        return graph


class _Merger:
    def __init__(self) -> None:
        self.graph = Graph()
        self._steps: dict[tuple[Operation, tuple[Value, ...]], int] = {}
        self._cache_layers: dict[Hashable, tuple[int, int]] = {}

    def add(self, own: Graph, names: dict[str, str]) -> Value:
        """Adds the steps of a graph that are new, and returns its logits."""
        places: list[int] = []
        caches: dict[tuple[int, int], tuple[int, int]] = {}  # from its own cache layers to ours

        def moved(value: Value) -> Value:
            return replace(value, step=places[value.step])

        for step in own.steps:
            operands = tuple(map(moved, step.operands))
            operation = self._with_cache(
                step.operation.renamed(names.__getitem__), operands, caches
            )
            if (operation, operands) not in self._steps:
                self._steps[operation, operands] = self.graph.apply(operation, *operands).step
            places.append(self._steps[operation, operands])
        self.graph.states |= {layer: moved(value) for layer, value in own.states.items()}
        assert own.logits
        return moved(own.logits)

    def _with_cache(
        self,
        operation: Operation,
        operands: tuple[Value, ...],
        caches: dict[tuple[int, int], tuple[int, int]],
    ) -> Operation:
        """Gives attention the cache of its keys and values, whatever its queries are."""
        if not isinstance(operation, Attend):
            return operation
        if operands[1:]:  # or else it shares an earlier layer's
            if (key := (operation.spec, *operands[1:])) not in self._cache_layers:
                self._cache_layers[key] = self.graph.add_cache_layer(operation.spec)
            caches[operation.group, operation.layer] = self._cache_layers[key]
        group, layer = caches[operation.group, operation.layer]
        return replace(operation, group=group, layer=layer)


def _modules(member: Blueprint) -> dict[str, _Module]:
    modules: defaultdict[str, _Module] = defaultdict(dict)
    for name, shape in member.graph(()).tensor_shapes().items():
        module, _, part = name.rpartition(".")
        modules[module][part] = member.tensors.get(name, *shape)
    return modules
