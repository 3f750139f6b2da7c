"""Turns a graph into a native program, so that a pass is one call."""

from collections import defaultdict

from forerun import _native
from forerun.backends.native.weights import Weights
from forerun.models.graph import Graph, Value
from forerun.models.operations import MatrixOperation


def compile_graph(graph: Graph, weights: Weights, caches: list[_native.Cache]) -> _native.Program:
    program = _native.Program(weights.machine.kernels, weights.machine.pool, caches)
    registers = _assign_registers(graph, program)

    def view(value: Value) -> _native.View:
        return _native.View(registers[value.step], value.offset, value.width)

    for step in graph.steps:
        op, operands = step.operation, [view(operand) for operand in step.operands]
        name, numbers = op.kernel()
        stored = [weights.tensors.get(*each).floats() for each in op.stored_vectors().items()]
        matrices = weights.matrices[op.matrix] if isinstance(op, MatrixOperation) else []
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
