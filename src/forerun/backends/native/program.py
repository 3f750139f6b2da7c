"""Turns a graph into a native program, so that a pass is one call."""

from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from forerun import _native
from forerun.backends.blueprint import stored_vectors
from forerun.backends.model import NO_LOGITS, Floats, ForwardInput, Output, split_outputs
from forerun.backends.native.states import HybridSequence, StatePools
from forerun.backends.native.weights import Weights
from forerun.backends.pages import PagedSequence
from forerun.formats.tensors import Tensors
from forerun.models.graph import Graph, Value
from forerun.models.operations import Input, Lookup, Operation


class NativeProgram:
    def __init__(
        self,
        graph: Graph,
        weights: Weights,
        caches: list[_native.Cache],
        pools: StatePools | None = None,
    ) -> None:
        stores = (pools.states.cache, pools.records.cache) if pools else ()
        program = _native.Program(weights.machine.kernels, weights.machine.pool, caches, *stores)
        self.graph, self.compiled = graph, _compile(graph, weights, program)
        readers = (_reader(step.operation, weights.tensors) for step in graph.steps)
        self._inputs = list(filter(None, readers))

    def run(self, batch: list[ForwardInput]) -> list[Output]:
        segments, hybrids = [], {}
        for rows in batch:
            sequence = rows.sequence
            assert isinstance(sequence, PagedSequence)
            pages, parents = list(sequence.tables.values()), sequence.parents + rows.parents
            segments.append((pages, len(sequence.tokens), parents, rows.tokens, rows.num_logits))
            if isinstance(sequence, HybridSequence):
                hybrids[sequence] = sequence.begin_pass(rows)
        clamped: list[int] = []  # gets the rows that overflowed the cache
        inputs = [read(batch) for read in self._inputs]
        tables = self.compiled.run(segments, inputs, clamped, [*hybrids.values()])
        for hybrid, state_pages in hybrids.items():
            hybrid.end_pass(state_pages)
        if clamped:
            places: list[tuple[Any, int]] = [
                (rows.sequence, len(rows.sequence.pending) + row)
                for rows in batch
                for row in range(len(rows.tokens))
            ]
            for sequence, row in map(places.__getitem__, clamped):
                sequence.clamped.add(row)
        logits = tables.pop(0) if self.graph.logits else NO_LOGITS
        shown = zip(self.graph.states, tables, strict=True)
        return split_outputs(batch, logits, {layer: _for_all_rows(t, batch) for layer, t in shown})


def _reader(
    operation: Operation, tensors: Tensors
) -> Callable[[list[ForwardInput]], Floats] | None:
    """Returns what gets a pass's table for this operation, if it takes one."""
    if isinstance(operation, Input):
        return lambda batch: np.concatenate([r.vectors for r in batch if r.vectors is not None])
    if not isinstance(operation, Lookup):
        return None
    table = tensors.get(f"{operation.name}.weight", operation.entries, operation.size)
    pick, last = table.picker(), operation.entries - 1
    # A token that is out of range is left for the embedding to refuse.
    return lambda batch: table.widened(
        pick([min(max(token, 0), last) for rows in batch for token in rows.tokens])
    )


def _for_all_rows(table: Floats, batch: list[ForwardInput]) -> Floats:
    """Gives zeros to the rows without logits, if the table has only the others."""
    ends = list(accumulate(len(rows.tokens) for rows in batch))
    if not ends or len(table) == ends[-1]:
        return table
    whole = np.zeros((ends[-1], table.shape[1]), np.float32)
    spans = (range(end - rows.num_logits, end) for rows, end in zip(batch, ends, strict=True))
    whole[[row for span in spans for row in span]] = table
    return whole


def _compile(graph: Graph, weights: Weights, program: _native.Program) -> _native.Program:
    registers = _assign_registers(graph, program)

    def view(value: Value) -> _native.View:
        return _native.View(registers[value.step], value.offset, value.width)

    for step in graph.steps:
        op, operands = step.operation, [view(operand) for operand in step.operands]
        name, numbers = op.kernel()
        stored = stored_vectors(op, weights.tensors)
        matrices = [run for matrix in op.matrices() for run in weights.matrices[matrix]]
        program.add(name, view(step.result), operands, numbers, op.vectors(stored), matrices)
    for value in graph.outputs:
        program.add("output", view(value))
    return program


def _assign_registers(graph: Graph, program: _native.Program) -> list[int]:
    """Gives each step's result a register, reusing those of results that are no longer needed."""
    last_use = {value.step: step.result.step for step in graph.steps for value in step.operands}
    last_use |= {value.step: len(graph.steps) for value in graph.outputs}
    free: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    registers: list[int] = []
    for index, step in enumerate(graph.steps):
        shape = step.result.width, step.result.logit_rows_only
        registers.append(free[shape].pop() if free[shape] else program.add_register(*shape))
        for source in {value.step for value in step.operands if last_use[value.step] == index}:
            dead = graph.steps[source].result
            free[dead.width, dead.logit_rows_only].append(registers[source])
    return registers
