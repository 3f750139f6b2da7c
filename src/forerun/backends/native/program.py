"""Turns a graph into a native program, so that a pass is one call."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from forerun import _native
from forerun.backends.model import Floats
from forerun.backends.native.machine import Machine
from forerun.formats.tensors import Tensors
from forerun.models import graph as g
from forerun.models.rope import Rope


def compile_graph(
    graph: g.Graph,
    matrices: Mapping[g.Matrix, _native.Matrix],
    tensors: Tensors,
    machine: Machine,
    cache: _native.Cache,
) -> _native.Program:
    program = _native.Program(machine.kernels, machine.pool, cache)
    registers = _assign_registers(graph, program)
    ropes: dict[Rope, int] = {}

    def view(value: g.Value) -> _native.View:
        return _native.View(registers[value.step], value.offset, value.width)

    def vector(*parts: tuple[str, int], suffix: str) -> Floats:
        return np.concatenate([tensors.get(name + suffix, n).floats() for name, n in parts])

    for step in graph.steps:
        out, x = view(step.result), [view(operand) for operand in step.operands]
        match step.operation:
            case g.Input():
                program.input(out)
            case g.Embed(table, by_position):
                program.embed(out, matrices[table], by_position)
            case g.Linear(matrix, has_bias):
                bias = vector(*matrix.parts, suffix=".bias") if has_bias else None
                program.linear(out, x[0], matrices[matrix], bias)
            case g.Norm(name, group, epsilon, center, has_bias):
                weight = vector((name, group), suffix=".weight") if name else None
                bias = vector((name, group), suffix=".bias") if name and has_bias else None
                program.norm(out, x[0], group, weight, bias, epsilon, center)
            case Rope(frequencies, scale) as rope:
                if rope not in ropes:
                    ropes[rope] = program.add_rope(frequencies, scale)
                program.rotate(out, x[0], ropes[rope])
            case g.Attend(layer, window, scale):
                program.attend(out, x[0], x[1], x[2], layer, window, scale)
            case g.Activate(kind):
                program.activate(out, x[0], _native.Activation[kind], x[1] if x[1:] else None)
            case g.Add(scale):
                program.add(out, x[0], x[1], scale)
            case g.Concatenate():
                parts = step.result.split(*(operand.width for operand in step.operands))
                for part, operand in zip(parts, x, strict=True):
                    program.copy(view(part), operand)
            case g.SelectLogitRows():
                program.copy(out, x[0])
    for value in graph.outputs:
        program.output(view(value))
    return program


def _assign_registers(graph: g.Graph, program: _native.Program) -> list[int]:
    """A register for each step's result, taken over from a result that is no longer needed."""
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
