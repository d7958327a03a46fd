"""All the forms found for each value, without index names.

egglog tells `U[i,k] V[j,k]` from `U[i,l] V[j,l]`. Here they are one node, so a value that several terms,
regions or outputs use is seen to be shared. This is an e-graph whose classes merge up to a transpose.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import IntFlag
from typing import Any, NamedTuple

from ...ir.nodes import COMMUTATIVE, FLOAT, Builder, Node, Program, Ref


class Origin(IntFlag):
    """Where a form comes from. One with none of these was found by multiplying sums out."""

    WRITTEN = 1  # by the user
    ACCURATE = 2  # it keeps the digits of what was written
    BASIS = 4  # it is part of the program whose sums are multiplied out
    SQUARING = 8  # it is a sum over one of `regions.squared_products`


class Form(NamedTuple):
    """One way to compute a value. The node's labels count the value's own axes."""

    node: Node
    origin: Origin

    @property
    def written(self) -> bool:
        return Origin.WRITTEN in self.origin


class ValueGraph(Builder):
    """A builder whose references name values, each with any number of equal nodes."""

    def __init__(self) -> None:
        super().__init__()
        self._equal_to: dict[int, Ref] = {}
        self._values: dict[Node, Ref] = {}
        self._origins: dict[Node, Origin] = {}

    def insert(self, program: Program, origin: Origin, without: Collection[int] = ()) -> dict[int, Ref]:
        """The value of each node that the program's outputs need. Those in `without` get no origin."""
        values: dict[int, Ref] = {}
        for at in program.needed:
            node = program.nodes[at].on(values)
            values[at] = self.like(node, node.operands)
            if at not in without:
                self.mark(node, origin)
        return values

    def accept_all(self) -> None:
        """Marks the forms that there are so far as accurate."""
        for node in self._values:
            self._origins[node] = self._origins.get(node, Origin(0)) | Origin.ACCURATE

    def find(self, ref: Ref) -> Ref:
        while (parent := self._equal_to.get(ref.node)) is not None:
            ref = parent.relabel(ref.labels)
        return ref

    def merge(self, a: Ref, b: Ref) -> None:
        """Records that a and b are equal. If one lacks a label, the other is constant along it."""
        a, b = self.find(a), self.find(b)
        if (len(a.labels), a.node) < (len(b.labels), b.node):
            a, b = b, a
        if a.node != b.node and set(b.labels) <= set(a.labels):
            self._equal_to[a.node] = Ref(b.node, tuple(map(a.labels.index, b.labels)))

    def rebuild(self) -> None:
        """Merges the nodes that earlier merges made equal."""
        while stale := [n for n in self._values if any(ref.node in self._equal_to for ref in n.operands)]:
            for node in stale:
                value = self._values.pop(node)
                self.merge(value, self.like(node, node.operands))
                if node in self._origins:
                    self.mark(node, self._origins[node])

    def forms(self) -> dict[int, list[Form]]:
        forms = defaultdict(list)
        for node, value in self._values.items():
            value = self.find(value)
            rank = len(node.shape)
            if len(value.labels) < rank:
                continue  # a roundabout way to a value that has fewer axes
            axes = [*map(value.labels.index, range(rank)), *range(rank, rank + len(node.summed))]
            operands = tuple([ref.relabel(axes) for ref in node.operands])
            transposed = node._replace(operands=operands, shape=self.shape(value.node))
            forms[value.node].append(Form(transposed, self._origins.get(node, Origin(0))))
        return forms

    def flatten_sums(self) -> None:
        """Gives each sum of a sum the form of one sum over both labels, which needs no value in between."""
        self.rebuild()
        sums = {
            value: [form.node for form in forms if form.node.op == "sum" and form.node.dtype == FLOAT]
            for value, forms in self.forms().items()
        }

        def descend(total: Ref, body: Ref, over: dict[int, int], depth: int) -> None:
            for inner in sums.get(body.node, ()) if depth else ():
                fresh = dict(enumerate(inner.summed, len(total.labels) + len(over)))
                deeper = inner.operands[0].relabel([*body.labels, *fresh])
                self.merge(total, self.sum(deeper, over | fresh))
                descend(total, deeper, over | fresh, depth - 1)

        for value, nodes in sums.items():
            for node in nodes:
                rank = len(node.shape)
                descend(Ref(value, tuple(range(rank))), node.operands[0], node.over, 2)
        self.rebuild()

    def intern(self, node: Node) -> Ref:
        if (value := self._values.get(node)) is None:
            value = self._values[node] = Ref(len(self.nodes), tuple(range(len(node.shape))))
            self.nodes.append(node)
        return self.find(value)

    def normalize(
        self,
        op: str,
        operands: Sequence[Ref],
        summed: Collection[int],
        attr: Any,
        dtype: str,
        new_labels: Mapping[int, int],
    ) -> tuple[Node, list[int]]:
        operands = [self.find(ref) for ref in operands]
        normal = super().normalize(op, operands, summed, attr, dtype, new_labels)
        if op in COMMUTATIVE and operands[0].node == operands[1].node:
            swapped = super().normalize(op, operands[::-1], summed, attr, dtype, new_labels)
            return min(normal, swapped, key=lambda pair: pair[0].operands)
        return normal

    def sum(self, a: Ref, over: Mapping[int, int], dtype: str = FLOAT) -> Ref:
        return super().sum(self.find(a), over, dtype)

    def fold(self, reducer: str, operands: Sequence[Ref], over: Mapping[int, int], dtype: str) -> Ref:
        return super().fold(reducer, list(map(self.find, operands)), over, dtype)

    def take(self, table: Ref, label: int, index: Ref, dtype: str) -> Ref:
        return super().take(self.find(table), label, index, dtype)

    def distinct(self, a: Ref, dtype: str = FLOAT) -> Ref:
        return super().distinct(self.find(a), dtype)

    def mark(self, node: Node, origin: Origin) -> None:
        if node.operands:
            node = self.normalize(node.op, node.operands, node.over, node.attr, node.dtype, node.new_labels)[0]
        self._origins[node] = self._origins.get(node, Origin(0)) | origin
