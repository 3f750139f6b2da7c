"""Turns a graph into a native program, so that a pass is one call."""

from collections import defaultdict
from typing import Any

import numpy as np

from forerun import _native
from forerun.backends.blueprint import stored_vectors
from forerun.backends.model import NO_LOGITS, ForwardInput, Output, split_outputs
from forerun.backends.native.weights import Weights
from forerun.backends.pages import PagedSequence
from forerun.models.graph import Graph, Value


class NativeProgram:
    def __init__(self, graph: Graph, weights: Weights, caches: list[_native.Cache]) -> None:
        self.graph, self.compiled = graph, _compile(graph, weights, caches)

    def run(self, batch: list[ForwardInput]) -> list[Output]:
        segments = []
        for rows in batch:
            sequence = rows.sequence
            assert isinstance(sequence, PagedSequence)
            pages, parents = list(sequence.tables.values()), sequence.parents + rows.parents
            segments.append((pages, len(sequence.tokens), parents, rows.tokens, rows.num_logits))
        vectors = [rows.vectors for rows in batch if rows.vectors is not None]
        clamped: list[int] = []  # gets the rows that overflowed the cache
        tables = self.compiled.run(segments, [np.concatenate(vectors)] if vectors else [], clamped)
        if clamped:
            places: list[tuple[Any, int]] = [
                (rows.sequence, len(rows.sequence.pending) + row)
                for rows in batch
                for row in range(len(rows.tokens))
            ]
            for sequence, row in map(places.__getitem__, clamped):
                sequence.clamped.add(row)
        logits = tables.pop(0) if self.graph.logits else NO_LOGITS
        return split_outputs(batch, logits, dict(zip(self.graph.states, tables, strict=True)))


def _compile(graph: Graph, weights: Weights, caches: list[_native.Cache]) -> _native.Program:
    program = _native.Program(weights.machine.kernels, weights.machine.pool, caches)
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
