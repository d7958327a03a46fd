"""The intermediate form: a DAG of operators in index notation.

A node's labels 0, 1, ... are its axes, and the labels after those are the ones that it sums over. So a
node has no index names of its own, and equal values are equal tuples. A `Ref` says which of its user's
labels each axis of a node takes: transposing and broadcasting are relabelling, not operators. Axes of
length 1 do not exist here.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from .functions import Call, ZeroSets
from .inputs import Input, least_large

FLOAT = "float64"


class Operator(NamedTuple):
    zero_sets: ZeroSets = ()
    algebraic: bool = False  # may the search look into it, on floats?
    elementwise: bool = False
    moves: bool = False  # does it only move values? Then nothing is added up along its summed labels.


# Every operator that there is. A pass raises on one that it does not handle.
OPERATORS = {
    "leaf": Operator(),  # an input; `attr` is its slot
    "scalar": Operator(),  # a number that is given at run time; `attr` is its slot
    "const": Operator(algebraic=True),  # `attr` is a Fraction
    "eye": Operator(algebraic=True),
    "table": Operator(),  # a vector of integers; `attr` is a range or a tuple
    "add": Operator(((0, 1),), algebraic=True, elementwise=True),
    "mul": Operator(((0,), (1,)), algebraic=True, elementwise=True),
    "scale": Operator(((0,),), algebraic=True, elementwise=True),  # `attr` is a Fraction
    "map": Operator(elementwise=True),  # `attr` is a Call, which has its own zero sets
    "copy": Operator(((0,),), algebraic=True),  # a diagonal: its operand has a label twice
    "sum": Operator(((0,),), algebraic=True),
    "fold": Operator(),  # `attr` is a reducer other than "add". A second operand is a pattern: its zeros are skipped.
    "top": Operator(),  # a ranking (`runtime.top`); `attr` is a Top. It may also have a pattern and a fill value.
    "one_hot": Operator(),  # true where the position along a label of its own equals the operand
    "lapack": Operator(),  # `attr` names one of `routines.ROUTINES`
    "take": Operator(moves=True),  # of an index and a table: the table at those positions along its summed label
    # Parts side by side, and last the positions of the axis that they fill. `attr` has their lengths. Each part runs
    # along that axis by a summed label of its own, unless it is constant there.
    "concat": Operator(moves=True),
    # Only the lifter has this: its operand, marked for a derivative. `attr` is its name, and it has all its labels.
    "variable": Operator(((0,),)),
    # Only the extractor makes these two, each of two of the above.
    "div": Operator(((0,),), elementwise=True),  # a product with a reciprocal, which rounds once
    "dot": Operator(((0,), (1,))),  # a sum of a product, which is never stored
}
COMMUTATIVE = ("add", "mul")

RECIPROCAL = Call("reciprocal", (FLOAT,))
EITHER = Call("logical_or", (FLOAT, FLOAT), ((0, 1),))
AT = Call("at", (FLOAT, FLOAT), ((0,),))  # at(leaf, x) is x where the sparse leaf stores an entry, or else 0


def mask(dtype: str = FLOAT) -> Call:
    """The call of the function `mask`. `mask(pattern, x)` is x where the pattern is not zero, and zero elsewhere."""
    return Call("mask", (FLOAT, dtype), ((0,), (1,)))


class Top(NamedTuple):
    """Which values a ranking keeps: how many, the largest or the smallest, and whether NaN beats every number."""

    places: int
    largest: bool
    nan_wins: bool


class Ref(NamedTuple):
    node: int
    labels: tuple[int, ...] = ()

    def relabel(self, new: Mapping[int, int] | Sequence[int]) -> "Ref":
        return Ref(self.node, tuple([new[label] for label in self.labels]))

    def on(self, values: Mapping[int, "Ref"]) -> "Ref":
        """The same use of the value that stands for its node."""
        return values[self.node].relabel(self.labels)

    def renamed(self, old: int, new: int) -> "Ref":
        return Ref(self.node, tuple([new if label == old else label for label in self.labels]))


def unused_label(*refs: Ref) -> int:
    return 1 + max((label for ref in refs for label in ref.labels), default=0)


class Node(NamedTuple):
    op: str
    operands: tuple[Ref, ...]
    shape: tuple[int, ...]
    summed: tuple[int, ...] = ()  # the sizes of the summed labels
    attr: Any = None
    dtype: str = FLOAT

    @property
    def operator(self) -> Operator:
        if self.op not in OPERATORS:
            raise UnknownOperatorError(self, "the intermediate form")
        return OPERATORS[self.op]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The size of each label."""
        return self.shape + self.summed

    @property
    def over(self) -> dict[int, int]:
        """The size of each summed label."""
        return dict(enumerate(self.summed, len(self.shape)))

    @property
    def reduces(self) -> bool:
        return bool(self.summed) and not self.operator.moves

    @property
    def new_labels(self) -> dict[int, int]:
        """The size of each label that no operand has to have."""
        if self.op not in ("top", "one_hot"):
            return {}
        taken = {label for ref in self.operands for label in ref.labels}.difference(self.over)
        return {label: size for label, size in enumerate(self.sizes) if label not in taken}

    @property
    def is_algebraic(self) -> bool:
        """Whether the node may be reordered. Integer arithmetic keeps its own order and overflow."""
        return self.operator.algebraic and self.dtype == FLOAT

    def is_large(self, least: float) -> bool:
        """Whether the node has several axes and at least `least` cells: see `inputs.least_large`."""
        return len(self.shape) > 1 and self.size >= least

    def on(self, values: Mapping[int, Ref]) -> "Node":
        return self._replace(operands=tuple([ref.on(values) for ref in self.operands]))


def parts_of(concat: Node) -> tuple[int, list[Ref]]:
    """The label along which a `concat` runs, and its parts, which here all run along that label."""
    *parts, axis = concat.operands
    (label,), rank = axis.labels, len(concat.shape)
    return label, [Ref(part.node, tuple([n if n < rank else label for n in part.labels])) for part in parts]


class UnknownOperatorError(NotImplementedError):
    def __init__(self, node: Any, where: str) -> None:
        super().__init__(f"{where} does not know the operator {node[0]!r}")


class Program(NamedTuple):
    """Nodes in dependency order. An output's labels are the axes of the user's array."""

    nodes: tuple[Node, ...]
    outputs: tuple[Ref, ...]
    vanishing: frozenset[int] = frozenset()  # nodes that the scalars make zero wherever their sources are

    @property
    def needed(self) -> list[int]:
        """The nodes that the outputs need, in dependency order."""
        needed = {ref.node for ref in self.outputs}
        for at in range(max(needed, default=-1), -1, -1):
            if at in needed:
                needed.update(ref.node for ref in self.nodes[at].operands)
        return sorted(needed)

    def pruned(self) -> tuple["Program", Sequence[int], Sequence[int]]:
        """The program with the needed nodes only, and the old slots of the inputs and of the scalars that are left."""
        new, nodes, slots = dict[int, Ref](), list[Node](), {"leaf": list[int](), "scalar": list[int]()}
        for at in self.needed:
            node = self.nodes[at].on(new)
            if node.op in slots:
                slots[node.op].append(node.attr)
                node = node._replace(attr=len(slots[node.op]) - 1)
            new[at] = Ref(len(nodes), tuple(range(len(node.shape))))
            nodes.append(node)
        vanishing = frozenset(new[at].node for at in self.vanishing if at in new)
        return (
            Program(tuple(nodes), tuple(ref.on(new) for ref in self.outputs), vanishing),
            slots["leaf"],
            slots["scalar"],
        )

    def without_variables(self) -> "Program":
        builder, new = Builder(), dict[int, Ref]()
        for at, node in enumerate(self.nodes):
            operands = node.on(new).operands
            new[at] = operands[0] if node.op == "variable" else builder.like(node, operands)
        vanishing = frozenset(new[at].node for at in self.vanishing)
        return Program(tuple(builder.nodes), tuple(ref.on(new) for ref in self.outputs), vanishing)

    def large(self, inputs: Sequence[Input]) -> set[int]:
        least = least_large(inputs)
        return {at for at, node in enumerate(self.nodes) if node.is_large(least)}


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
        summed: Collection[int] = (),
        attr: Any = None,
        dtype: str = FLOAT,
        new_labels: Mapping[int, int] | None = None,
    ) -> Ref:
        node, free = self.normalize(op, operands, summed, attr, dtype, new_labels or {})
        return self.intern(node).relabel(free)

    def normalize(
        self,
        op: str,
        operands: Sequence[Ref],
        summed: Collection[int],
        attr: Any,
        dtype: str,
        new_labels: Mapping[int, int],
    ) -> tuple[Node, list[int]]:
        """The node with its labels numbered as they first occur, and the caller's label for each axis."""
        if op in COMMUTATIVE and operands[0].node > operands[1].node:
            operands = operands[::-1]
        sizes = {**self.sizes(operands), **new_labels}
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

    def map(self, call: Call, operands: Sequence[Ref], dtype: str = FLOAT) -> Ref:
        return self.make("map", operands, attr=call, dtype=dtype)

    def sum(self, a: Ref, over: Mapping[int, int], dtype: str = FLOAT) -> Ref:
        """The sum over labels of the given sizes. A label that `a` lacks multiplies it by its size."""
        repeats = math.prod(size for label, size in over.items() if label not in a.labels)
        if present := [label for label in over if label in a.labels]:
            a = self.make("sum", (a,), present, dtype=dtype)
        return self.scale(repeats, a, dtype)

    def fold(self, reducer: str, operands: Sequence[Ref], over: Mapping[int, int], dtype: str) -> Ref:
        """Reduces the operands over some labels. Along a label that the operands lack, a product is a power, and an
        extreme is the value itself."""
        present = over.keys() & self.sizes(operands)
        value = self.make("fold", operands, present, reducer, dtype) if present or len(operands) > 1 else operands[0]
        repeats = math.prod(size for label, size in over.items() if label not in present)
        if reducer == "multiply" and repeats > 1:
            return self.map(Call("power", (dtype, dtype)), (value, self.const(repeats)), dtype)
        return value

    def ranked(self, top: Top, operands: Sequence[Ref], label: int, size: int, dtype: str) -> tuple[Ref, Ref]:
        """The best values along a label, and their positions. Their places, if there are several, take that label."""
        place, part = -1, -2
        own_sizes = {label: size, place: top.places, part: 2} if top.places > 1 else {label: size, part: 2}
        ranking = self.make("top", operands, (label,), top, dtype, own_sizes)
        ranking = Ref(ranking.node, tuple(label if n == place else n for n in ranking.labels))
        values, positions = (
            self.sum(
                self.map(mask(dtype), (self.source("table", (part,), (2,), picked, "int64"), ranking), dtype),
                {part: 2},
                dtype,
            )
            for picked in ((1, 0), (0, 1))
        )
        return values, self.add(self.map(Call("cast", (dtype,)), (positions,), "int64"), self.const(-1), "int64")

    def positions(self, label: int, size: int) -> Ref:
        return self.source("table", (label,), (size,), range(size), "int64")

    def one_hot(self, index: Ref, label: int, size: int) -> Ref:
        return self.make("one_hot", (index,), dtype="bool", new_labels={label: size})

    def take(self, table: Ref, label: int, index: Ref, dtype: str) -> Ref:
        """The table at the index's positions along a label. They count from 0, and lie within the table."""
        if label not in table.labels:
            return table
        along = unused_label(table, index)
        return self.make("take", (index, table.renamed(label, along)), (along,), dtype=dtype)

    def slice(self, a: Ref, label: int, span: range, dtype: str) -> Ref:
        """A run of positions along a label. A single position drops the label."""
        if len(span) == self.sizes([a]).get(label, len(span)):
            return a
        if len(span) == 1:
            return self.take(a, label, self.const(span[0]), dtype)
        return self.take(a, label, self.source("table", (label,), (len(span),), span, "int64"), dtype)

    def concat(self, label: int, parts: Sequence[Ref], lengths: Sequence[int], dtype: str) -> Ref:
        """The parts, one after another along a label."""
        if len(parts) == 1:
            return parts[0]
        axis = self.positions(label, sum(lengths))
        first = unused_label(axis, *parts)
        along = range(first, first + len(parts))
        operands = [part.renamed(label, n) for part, n in zip(parts, along, strict=True)]
        return self.make("concat", (*operands, axis), along, tuple(lengths), dtype)

    def one_hot_product(self, node: Node) -> Ref:
        """A `take` as the product of a one-hot matrix with the table, in the node's labels."""
        (index, table), ((label, size),) = node.operands, node.over.items()
        ring = FLOAT if "float" in node.dtype else "int64"
        if index.labels:
            chosen = self.mul(self.one_hot(index, label, size), table, ring)
        else:
            here = self.map(Call("equal", ("int64",) * 2), (index, self.positions(label, size)), "bool")
            chosen = self.map(mask(ring), (here, table), ring)
        product = self.sum(chosen, node.over, ring)
        return self.map(Call("cast", (ring,)), (product,), "uint64") if node.dtype == "uint64" else product

    def like(self, node: Node, operands: Sequence[Ref]) -> Ref:
        """The node's operator on other operands, which carry the node's own labels."""
        if not operands:
            return self.source(node.op, range(len(node.shape)), node.shape, node.attr, node.dtype)
        if node.op == "sum":
            return self.sum(operands[0], node.over, node.dtype)
        if node.op == "copy":
            return self.distinct(operands[0], node.dtype)
        if node.op == "fold":
            return self.fold(node.attr, operands, node.over, node.dtype)
        if node.op == "take":
            return self.take(operands[1], len(node.shape), operands[0], node.dtype)
        if node.op in ("top", "one_hot", "lapack", "concat"):
            return self.make(node.op, operands, node.over, node.attr, node.dtype, node.new_labels)
        if node.op == "div":
            return self.mul(operands[0], self.map(RECIPROCAL, operands[1:]))
        if node.op == "dot":
            return self.sum(self.mul(operands[0], operands[1], node.dtype), node.over, node.dtype)
        if not node.operator.elementwise:
            raise UnknownOperatorError(node, "the builder")
        return self.make(node.op, operands, attr=node.attr, dtype=node.dtype)

    def distinct(self, a: Ref, dtype: str = FLOAT) -> Ref:
        """`a` itself, or its diagonal if it has a label twice. Other operators need distinct labels."""
        return a if len(set(a.labels)) == len(a.labels) else self.make("copy", (a,), dtype=dtype)
