"""The intermediate form: a DAG of operators in index notation.

A node's labels 0, 1, ... are its axes, and the labels after those are the ones that it sums over. So a
node has no index names of its own, and equal values are equal tuples. A `Ref` says which of its user's
labels each axis of a node takes: transposing and broadcasting are relabelling, not operators. Axes of
length 1 do not exist here.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

FLOAT = "float64"
SOURCES = ("leaf", "scalar", "const", "eye")
COMMUTATIVE = ("add", "mul")


class Ref(NamedTuple):
    node: int
    labels: tuple[int, ...] = ()

    def relabel(self, new: Mapping[int, int] | Sequence[int]) -> "Ref":
        return Ref(self.node, tuple([new[label] for label in self.labels]))


class Function(NamedTuple):
    """An opaque elementwise function, and what is known of its values on zeros."""

    name: str
    dtypes: tuple[str, ...]  # what the operands are cast to
    zero_when: tuple[tuple[int, ...], ...] = ()  # sets of operands whose being zero makes it zero
    has_pole: bool = False  # is it known to be infinite or NaN where all sparse arrays below it are absent?
    by_numpy: bool = False  # does its last digit matter?


RECIPROCAL = Function("reciprocal", (FLOAT,))
NONNEGATIVE = Function("nonnegative", (FLOAT,), ((0,),))
EITHER = Function("logical_or", (FLOAT, FLOAT), ((0, 1),))
AT = Function("at", (FLOAT, FLOAT), ((0,),))  # at(leaf, x) is x where the sparse leaf stores an entry, or else 0


def mask_function(dtype: str = FLOAT) -> Function:
    """`mask(pattern, x)` is x where the pattern is not zero, and zero elsewhere."""
    return Function("mask", (FLOAT, dtype), ((0,), (1,)))


class Node(NamedTuple):
    """An operator. `attr` is the slot of a leaf or scalar, the rational number of a const or scale, or
    the `Function` of a map. A "copy" takes a diagonal: its operand has a label twice."""

    op: str  # leaf, scalar, const, eye, add, mul, scale, sum, map, copy
    operands: tuple[Ref, ...]
    shape: tuple[int, ...]
    summed: tuple[int, ...] = ()  # the sizes of the summed labels
    attr: Any = None
    dtype: str = FLOAT

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_algebraic(self) -> bool:
        """May this be reordered? Integer arithmetic keeps its own order and overflow."""
        return self.op in ("add", "mul", "scale", "sum", "copy", "const", "eye") and self.dtype == FLOAT


class Program(NamedTuple):
    """Nodes in dependency order. An output's labels are the axes of the user's array."""

    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...]


class Builder:
    """Makes nodes from references whose labels are any integers, and shares equal nodes."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Node, int] = {}

    def shape(self, node: int) -> tuple[int, ...]:
        return self.nodes[node].shape

    def sizes(self, refs: Iterable[Ref]) -> dict[int, int]:
        return {label: n for ref in refs for label, n in zip(ref.labels, self.shape(ref.node), strict=True)}

    def intern(self, node: Node) -> Ref:
        """The value of a node, with labels that count the node's axes."""
        if (at := self._known.get(node)) is None:
            at = self._known[node] = len(self.nodes)
            self.nodes.append(node)
        return Ref(at, tuple(range(len(node.shape))))

    def make(
        self,
        op: str,
        operands: Sequence[Ref],
        summed: Sequence[int] = (),
        attr: Any = None,
        dtype: str = FLOAT,
    ) -> Ref:
        node, free = self.normalize(op, operands, summed, attr, dtype)
        return self.intern(node).relabel(free)

    def normalize(
        self, op: str, operands: Sequence[Ref], summed: Sequence[int], attr: Any, dtype: str
    ) -> tuple[Node, list[int]]:
        """The node with its labels numbered as they first occur, and the caller's label for each axis."""
        if op in COMMUTATIVE and operands[0].node > operands[1].node:
            operands = operands[::-1]
        sizes = self.sizes(operands)
        free = [label for label in sizes if label not in summed]
        bound = [label for label in sizes if label in summed]
        number = {label: n for n, label in enumerate(free + bound)}
        refs = tuple([ref.relabel(number) for ref in operands])
        node = Node(op, refs, tuple([sizes[n] for n in free]), tuple([sizes[n] for n in bound]), attr, dtype)
        return node, free

    def source(self, op: str, labels: Sequence[int], shape: Sequence[int], attr: Any, dtype: str = FLOAT) -> Ref:
        return self.intern(Node(op, (), tuple(shape), (), attr, dtype)).relabel(labels)

    def const(self, value: Fraction | int) -> Ref:
        return self.source("const", (), (), Fraction(value))

    def add(self, a: Ref, b: Ref, dtype: str = FLOAT) -> Ref:
        return self.make("add", (a, b), dtype=dtype)

    def mul(self, a: Ref, b: Ref, dtype: str = FLOAT) -> Ref:
        return self.make("mul", (a, b), dtype=dtype)

    def scale(self, factor: Fraction | int, a: Ref, dtype: str = FLOAT) -> Ref:
        return a if factor == 1 else self.make("scale", (a,), attr=Fraction(factor), dtype=dtype)

    def map(self, function: Function, operands: Sequence[Ref], dtype: str = FLOAT) -> Ref:
        return self.make("map", operands, attr=function, dtype=dtype)

    def sum(self, a: Ref, over: Mapping[int, int], dtype: str = FLOAT) -> Ref:
        """The sum over labels of the given sizes. A label that `a` lacks multiplies it by its size."""
        repeats = math.prod(size for label, size in over.items() if label not in a.labels)
        if present := [label for label in over if label in a.labels]:
            a = self.make("sum", (a,), present, dtype=dtype)
        return self.scale(repeats, a, dtype)

    def like(self, node: Node, operands: Sequence[Ref]) -> Ref:
        """The node's operator on other operands, which carry the node's own labels."""
        if not operands:
            return self.source(node.op, range(len(node.shape)), node.shape, node.attr, node.dtype)
        if node.op == "sum":
            return self.sum(operands[0], dict(enumerate(node.summed, len(node.shape))), node.dtype)
        if node.op == "copy":
            return self.distinct(operands[0], node.dtype)
        return self.make(node.op, operands, attr=node.attr, dtype=node.dtype)

    def distinct(self, a: Ref, dtype: str = FLOAT) -> Ref:
        """`a` itself, or its diagonal if it has a label twice. Other operators need distinct labels."""
        return a if len(set(a.labels)) == len(a.labels) else self.make("copy", (a,), dtype=dtype)


def reachable(nodes: Sequence[Node], roots: Iterable[int]) -> list[int]:
    """The nodes that the roots need, in dependency order."""
    needed = set(roots)
    for at in range(max(needed, default=-1), -1, -1):
        if at in needed:
            needed.update(ref.node for ref in nodes[at].operands)
    return sorted(needed)
