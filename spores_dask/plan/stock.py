"""What stock Dask would take on a program as it is written: every operator on every chunk."""

import math
from collections import Counter
from collections.abc import Sequence

from ..ir.inputs import Input
from ..ir.nodes import Program
from ..ir.zeros import SPARSE_BELOW, densities
from ..lift.leftovers import Leftover
from .cost import Rates
from .machine import Machine

_SPARSE_ENTRY = 60  # pydata/sparse's cost for each entry of an operator, in our entry visits
_SPARSE_CALL = 300e-6
_OPTIMIZING = 0.4e-3  # Dask's own passes over one operator's layers, which our graphs skip
_FRESH_MEMORY = 1.0  # operations for each dense element of an operator's result


def stock_seconds(program: Program, inputs: Sequence[Input], machine: Machine) -> float:
    operators = sum(bool(node.operands) and node.op != "scale" for node in program.nodes)
    return machine.call + operators * _OPTIMIZING + stock_task_seconds(program, inputs, machine)


def stock_task_seconds(program: Program, inputs: Sequence[Input], machine: Machine) -> float:
    nodes, density = program.nodes, densities(program, inputs)
    blocks = {sum(chunks): len(chunks) for leaf in inputs for chunks in leaf.chunks}
    needed = program.needed
    contracted = {nodes[at].operands[0].node for at in needed if nodes[at].op == "sum"}
    work = tasks = 0.0
    for at in needed:
        node = nodes[at]
        if not node.operands or node.op == "scale":
            continue
        count = math.prod(blocks.get(size, 1) for size in node.shape + node.summed)
        sparse = [density[ref.node] < SPARSE_BELOW for ref in node.operands]
        widest = max(nodes[ref.node].size for ref in node.operands)
        if node.op == "lapack":
            work += Rates(machine).lapack(node, nodes[node.operands[0].node].size)
            tasks += 4 * math.prod(blocks.get(size, 1) for size in node.shape)
        elif node.operator.moves:  # Dask's concatenation only renames chunks
            count = math.prod(blocks.get(size, 1) for size in node.shape)
            if node.op == "take":
                work += node.size * (density[at] * _SPARSE_ENTRY * machine.entry if sparse[1] else 4 * machine.element)
                tasks += count
        elif node.op == "mul" and at in contracted and (node.size > widest or len(node.shape) == 2):
            work += node.size * (density[at] * 2 * machine.entry if any(sparse) else machine.multiply_add)
            work += sum(nodes[ref.node].size * density[ref.node] for ref in node.operands) * machine.element
        elif node.op == "sum" and nodes[node.operands[0].node].op == "mul" and node.shape:
            work += node.size * count / math.prod(blocks.get(size, 1) for size in node.shape) * machine.element
            tasks += count
        else:
            stored = max(node.size * density[at], *(nodes[r.node].size * density[r.node] for r in node.operands))
            dense = (
                Rates(machine).dense(node._replace(op="fold") if node.new_labels else node, stored)
                + stored * _FRESH_MEMORY * machine.element
            )
            work += stored * _SPARSE_ENTRY * machine.entry if any(sparse) else dense
            tasks += count * (1.3 if node.summed else 0.3)  # Dask fuses chains of elementwise tasks
        work += count * _SPARSE_CALL * any(sparse)
    if all(leaf.dtype == "float32" for leaf in inputs):
        work /= 2
    return work / machine.threads + tasks * machine.task


def leftover_seconds(step: Leftover, machine: Machine) -> float:
    """A step that we do not know is taken as one pass over what it reads and makes."""
    sizes = step.made, *step.reads
    work = sum(size.stored * (_SPARSE_ENTRY * machine.entry if size.sparse else 3 * machine.element) for size in sizes)
    return work / machine.threads + max(size.chunks for size in sizes) * machine.task


def stock_bytes(program: Program, inputs: Sequence[Input], machine: Machine) -> float:
    """A rough peak of stock Dask's memory: a few chunks for each thread, and all of a value that is used twice."""
    nodes, density = program.nodes, densities(program, inputs)
    longest = {sum(chunks): max(chunks) for leaf in inputs for chunks in leaf.chunks}
    needed = program.needed
    uses = Counter(ref.node for at in needed for ref in set(nodes[at].operands))
    uses.update({ref.node: 2 for ref in program.outputs})
    most = 0.0
    for at in needed:
        if len(nodes[at].shape) <= 2:
            chunks = 4 * machine.threads * math.prod(longest.get(n, n) for n in nodes[at].shape)
            each = 8 if density[at] >= SPARSE_BELOW else 24 * density[at]
            most = max(most, each * max(min(chunks, 4 * nodes[at].size), nodes[at].size * (uses[at] > 1)))
    return most
