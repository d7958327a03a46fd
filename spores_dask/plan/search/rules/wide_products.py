"""Merges the products that share a matrix: `X @ u` and `X @ v` are the columns of `X @ [u v]`.

The wide product reads X once, and has whole vectors to work on. It pays only if several products come from it, so it is
the integer program that picks it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from ....ir.inputs import Input
from ....ir.nodes import FLOAT, Node, Program, Ref
from ....ir.zeros import SPARSE_BELOW, densities, has_absent_cells, has_exact_zeros
from ....lift.non_finite import reached
from ..values import Origin, ValueGraph

# The cost model does not know that one kernel takes several products with a matrix, and reads each row once. So these
# two keep it from the wide products that ran no faster in `benchmarks.search.gain`.
_LEAST_PRODUCTS = 3
_SHORT_ROW = 256  # cells of a dense row that a kernel multiplies with vectors
_COLUMNS = -1  # the label along which the other operands lie side by side


class _Kind(NamedTuple):
    """What the products of one wide product have in common. The labels are the matrix's axes."""

    matrix: int
    summed: frozenset[int]
    common: frozenset[int]  # the labels that the other operand has too
    depth: int = 0  # of the products with this matrix that it waits for


class _Product(NamedTuple):
    result: Ref
    other: Ref  # the operand that is not shared
    width: int


def offer_wide_products(graph: ValueGraph, program: Program, inputs: Sequence[Input]) -> bool:
    """Offers each of a program's products as a slice of a wide one. Returns whether there was any."""
    if not (groups := _groups(program, inputs)):
        return False
    values = graph.insert(program, Origin(0))
    for kind, group in groups.items():
        shape = program.nodes[kind.matrix].shape
        parts = [product.other.on(values) for product in group]
        beside = graph.concat(_COLUMNS, parts, [product.width for product in group], FLOAT)
        wide = graph.sum(graph.mul(values[kind.matrix], beside), {n: shape[n] for n in sorted(kind.summed)})
        start = 0
        for result, _, width in group:
            graph.merge(result.on(values), graph.slice(wide, _COLUMNS, range(start, start + width), FLOAT))
            start += width
    graph.rebuild()
    return True


def _groups(program: Program, inputs: Sequence[Input]) -> dict[_Kind, list[_Product]]:
    density = densities(program, inputs)
    plain, with_inf = _plain(program, inputs, density), reached(program, inputs, attrgetter("has_inf"))
    groups, depths = defaultdict(list), dict[int, Counter[int]]()
    for at in program.needed:
        depths[at] = Counter()
        for ref in program.nodes[at].operands:
            depths[at] |= depths[ref.node]
        for kind, product in _products(program.nodes, at):
            is_short = density[kind.matrix] == 1 and math.prod(program.nodes[at].summed) <= _SHORT_ROW
            if product.other.node in plain and at not in with_inf and not (is_short and product.width == 1):
                groups[kind._replace(depth=depths[at][kind.matrix])].append(product)
            depths[at][kind.matrix] += 1
    return {kind: group for kind, group in groups.items() if len(group) >= _LEAST_PRODUCTS}


def _products(nodes: Sequence[Node], at: int) -> Iterator[tuple[_Kind, _Product]]:
    """Each way to see a node as the product of a matrix with an operand that has at most one axis of its own."""
    node = nodes[at]
    if node.op != "sum" or not node.is_algebraic:
        return
    body = node.operands[0]
    if nodes[body.node].op != "mul" or not nodes[body.node].is_algebraic:
        return
    factors = [ref.relabel(body.labels) for ref in nodes[body.node].operands]
    for matrix, other in (factors, factors[::-1]):
        columns, common = set(other.labels) - set(matrix.labels), set(other.labels) & set(matrix.labels)
        if len(columns) > 1 or not node.over.keys() <= common or len(common) == len(matrix.labels):
            continue
        axes = {label: axis for axis, label in enumerate(matrix.labels)} | dict.fromkeys(columns, _COLUMNS)
        kind = _Kind(matrix.node, frozenset(axes[n] for n in node.over), frozenset(axes[n] for n in common))
        result = Ref(at, tuple(axes[n] for n in range(len(node.shape))))
        yield kind, _Product(result, other.relabel(axes), node.shape[columns.pop()] if columns else 1)


def _plain(program: Program, inputs: Sequence[Input], density: Sequence[float]) -> set[int]:
    """The dense values whose zeros absorb no inf or NaN. Side by side, they could not be told apart."""
    absent, exact = set[int](), set[int]()
    for at in program.needed:
        node = program.nodes[at]
        if not node.reduces and has_absent_cells(node, [ref.node in absent for ref in node.operands], inputs):
            absent.add(at)
        if has_exact_zeros(node, [ref.node in exact for ref in node.operands]):
            exact.add(at)
    return {at for at in program.needed if density[at] >= SPARSE_BELOW} - absent - exact
