"""Cuts a program into expressions that are small enough to saturate.

Cuts fall on small values. A cut at a large one would force the plan to build it.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ...ir.nodes import Node, Program
from ...ir.zeros import SPARSE_BELOW

LONE_LEAVES, PROGRAM_LEAVES = 12, 7  # the size of a region in a lone expression, and in a longer program
MOST_LEAVES = 24  # past this, large values are cut too
LONE_OPERATORS = 40


class Regions(NamedTuple):
    roots: list[int]
    atoms: set[int]  # nodes that the regions above them do not look into

    def interior(self, nodes: tuple[Node, ...], root: int) -> Iterator[int]:
        """The region's operators, once for each use."""
        yield root
        for ref in nodes[root].operands:
            if ref.node not in self.atoms:
                yield from self.interior(nodes, ref.node)


def cut(program: Program, large: set[int], opaque: Collection[int] = ()) -> Regions:
    """Cuts a program into regions. No region looks into the nodes in `opaque`."""
    nodes = program.nodes
    needed = program.needed
    limit = LONE_LEAVES if len(needed) <= LONE_OPERATORS else PROGRAM_LEAVES
    atoms = {at for at in needed if not nodes[at].is_algebraic or at in opaque}
    leaves: dict[int, float] = {}

    def count(at: int) -> float:
        below = [1 if ref.node in atoms else count(ref.node) for ref in nodes[at].operands]
        leaves[at] = max(1, sum(below)) + 0.125  # the fraction bounds chains of unary operators
        return leaves[at]

    def cuttable(at: int, anywhere: bool) -> Iterator[int]:
        for ref in nodes[at].operands:
            if ref.node in atoms or not nodes[ref.node].operands:
                continue
            contracted = nodes[at].op == "sum" and nodes[ref.node].op == "mul"
            if not contracted and (anywhere or ref.node not in large):
                yield ref.node
            else:
                yield from cuttable(ref.node, anywhere)

    for at in needed:
        for anywhere, most in ((False, limit), (True, MOST_LEAVES)):
            while nodes[at].is_algebraic and count(at) > most + 2 and (choices := list(cuttable(at, anywhere))):
                atoms.add(max(choices, key=leaves.__getitem__))
    return roots_of(program, atoms)


def squared_products(program: Program, large: set[int], density: Sequence[float]) -> set[int]:
    """The products of two dense values that each hold a large sum, as `(U @ V.T) ** 2` does. If their sums are
    interchanged, twice as many digits cancel as in the sums themselves. So they count as multiplied out."""
    holding, found, counts = set[int](), set[int](), set[int]()
    for at in program.needed:
        node = program.nodes[at]
        if node.dtype == "bool" or (node.op in ("mul", "sum") and all(ref.node in counts for ref in node.operands)):
            counts.add(at)  # in which nothing cancels
        elif at in large and node.is_algebraic and density[at] >= SPARSE_BELOW:
            holds = [ref.node in holding for ref in node.operands]
            holding.update([at] * (node.op == "sum" or any(holds)))
            found.update([at] * (node.op == "mul" and all(holds)))
    return found


def squared_small_products(program: Program, large: set[int]) -> set[int]:
    """The small products with one matrix that are multiplied with each other, as `X @ w` is in `(X @ w) ** 2`. Many of
    those could share `X.T @ X`, and would cancel as the large ones do. They get no check, so they are kept whole."""
    nodes, found = program.nodes, set[int]()
    held: dict[int, set[tuple[int, int]]] = {}  # the products that a value is made of cell by cell, with their matrices
    for at in program.needed:
        node, below = nodes[at], [ref.node for ref in nodes[at].operands]
        if not node.is_algebraic or not node.shape:
            held[at] = set()
        elif node.op == "sum":
            factors = nodes[below[0]].operands if nodes[below[0]].op == "mul" and at not in large else ()
            held[at] = {(at, ref.node) for ref in factors if len(ref.labels) > 1}
        else:
            held[at] = set().union(*(held[operand] for operand in below))
        if node.op == "mul":
            left, right = ({matrix for _, matrix in held[operand]} for operand in below)
            found.update(product for product, matrix in held[at] if matrix in left and matrix in right)
    return found


def roots_of(program: Program, atoms: set[int]) -> Regions:
    nodes = program.nodes
    needed = program.needed
    tops = {ref.node for ref in program.outputs} | atoms
    tops |= {ref.node for at in needed if not nodes[at].is_algebraic for ref in nodes[at].operands}
    return Regions([at for at in needed if at in tops and nodes[at].is_algebraic and nodes[at].operands], atoms)
