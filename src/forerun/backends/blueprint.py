"""A model as a graph and the tensors that it names, ready for a back end that runs graphs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from forerun.backends.model import Layers
from forerun.backends.source import Source
from forerun.common.errors import ForerunError
from forerun.formats.adapting import Base, adapt
from forerun.formats.lora import Adapter, unimplemented
from forerun.formats.tensors import Tensor, Tensors, notice_unused, same_values
from forerun.models.builder import update_tensors
from forerun.models.config import ModelConfig
from forerun.models.decoder import decoder_graph, spare_tensors
from forerun.models.graph import Graph
from forerun.models.operations import Matrix, Operation, Vectors
from forerun.models.recurrent import DELTA_NET


@dataclass(frozen=True)
class Blueprint:
    source: Source
    config: ModelConfig
    tensors: Tensors
    graph: Callable[[Layers], Graph]  # which also gives the hidden states of these layers

    @classmethod
    def of(cls, source: Source) -> "Blueprint":
        """Reads a model with its adapter, if it has one. This downloads its weights."""
        return cls.of_base(source).with_adapter(source.lora())

    @classmethod
    def of_base(cls, source: Source) -> "Blueprint":
        tensors = source.graph_tensors()
        config = _with_real_tie(source.model_config, tensors)
        used = decoder_graph(config).tensor_shapes()
        notice_unused(source.name, tensors.unused([*used, *spare_tensors(config)]))
        return cls(source, config, tensors, partial(decoder_graph, config))

    def with_adapter(self, adapter: Adapter | None) -> "Blueprint":
        if adapter is None:
            return self
        config, names, name = self.config, self.config.names, self.source.name
        if on_experts := [module for module in adapter.updates if ".experts." in module]:
            raise unimplemented(adapter.name, f"LoRA on the expert {on_experts[0]:.100}")
        if self.source.gguf and (moved := [n for n in adapter.updates if f".{DELTA_NET}" in n]):
            raise ForerunError(
                f"the adapter {adapter.name} changes {moved[0]:.100}, whose heads the GGUF file "
                f"{name} has in another order: give its base as safetensors"
            )
        base = Base(self.tensors, names.embedding, names.head, config.tied, config.transposed)
        adapted, tables = (
            adapt(adapter, base),
            (f"{names.embedding}.weight", f"{names.head}.weight"),
        )
        # The converter has changed norms and layouts in ways that differ by family.
        if self.source.gguf and (other := adapted.replaced.keys() - tables):
            raise ForerunError(
                f"the adapter {adapter.name} replaces {min(other):.100}, which it cannot do in the "
                f"GGUF file {name}: give its base as safetensors"
            )
        added = update_tensors(adapted)
        tensors = Tensors(name, {**self.tensors.by_name, **adapted.replaced, **added})
        if table := adapted.replaced.get(tables[0]):
            config = replace(config, vocab_size=table.shape[0])
        config = _with_real_tie(config, tensors)
        graph = partial(decoder_graph, config, updates=adapted.updates)
        if unknown := added.keys() - graph(()).tensor_shapes().keys():
            raise adapter.misfit(name, min(unknown))
        return Blueprint(self.source, config, tensors, graph)

    def tables(self) -> tuple[Tensor, Tensor]:
        """Returns the embedding and the output matrix."""
        config, names = self.config, self.config.names
        embedding, head = (
            self.tensors.get(f"{name}.weight", config.vocab_size, config.hidden_size)
            for name in (names.embedding, names.embedding if config.tied else names.head)
        )
        return embedding, head


def matrix_parts(matrix: Matrix, tensors: Tensors) -> list[Tensor]:
    shapes = matrix.stored_shapes()  # a hydra may name one tensor twice
    return [tensors.get(f"{name}.weight", *shapes[f"{name}.weight"]) for name, _ in matrix.parts]


def stored_vectors(operation: Operation, tensors: Tensors) -> Vectors:
    return [tensors.get(*each).floats() for each in operation.stored_vectors().items()]


def _with_real_tie(config: ModelConfig, tensors: Tensors) -> ModelConfig:
    """Unties an output layer that is stored and is not the embedding, as transformers does."""
    names = [f"{name}.weight" for name in (config.names.head, config.names.embedding)]
    if not config.tied or tensors.find(names[0]) is None:
        return config
    tables = (tensors.get(name, config.vocab_size, config.hidden_size) for name in names)
    return replace(config, tied=same_values(*tables))
