"""Copies a program node by node, with each node's density and fill value, and lets a rewrite replace each.

One rewrite is here, since fill values need it too: `without_nan` skips NaN in a large product of small arrays by
skipping it in those, which leaves algebra to multiply out. The NaN of inf - inf is not foreseen. It stays in the
result, where the cancellation check finds it.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from ....ir import zeros
from ....ir.functions import Call
from ....ir.inputs import Input, least_large
from ....ir.nodes import EITHER, FLOAT, Builder, Node, Program, Ref
from ....ir.zeros import FillValue


class Rewritten(NamedTuple):
    program: Program
    counterparts: dict[int, Ref]  # of each node of the program that it was made from
    cancelling: frozenset[int] = frozenset()  # its additions that may lose digits


# Takes a node whose operands are rewritten already. Gives an equal value in the node's labels, or None.
Rewrite = Callable[["Rewriter", Node], Ref | None]


class Rewriter(Builder):
    """A builder that knows the density and the fill value of what it has built.

    Only large values that are all but empty are sources of fill values, unless `every_source` is given.
    """

    def __init__(self, old: Program, inputs: Sequence[Input], every_source: bool = False) -> None:
        super().__init__()
        self.old, self.inputs, self.every_source = old, inputs, every_source
        self.least_large = least_large(inputs)
        self.densities: list[float] = []
        self.at = -1  # the node of `old` that is being rewritten
        self._sparse: list[bool] = []
        self._varies: list[bool] = []  # does it depend on an array?
        self._fill_values: dict[int, FillValue] = {}
        self.zero = self.const(0)

    def run(self, *rewrites: Rewrite) -> Rewritten:
        values: dict[int, Ref] = {}
        for self.at in self.old.needed:  # noqa: B020
            node = self.old.nodes[self.at].on(values)
            found = (rewrite(self, node) for rewrite in rewrites)
            values[self.at] = next(filter(None, found), None) or self.like(node, node.operands)
            self.fill_value(values[self.at])  # in order, so that a long chain does not recurse
        return self.finish(values)

    def finish(self, values: dict[int, Ref]) -> Rewritten:
        return Rewritten(Program(tuple(self.nodes), tuple(ref.on(values) for ref in self.old.outputs)), values)

    def intern(self, node: Node) -> Ref:
        ref = super().intern(node)
        if ref.node == len(self.densities):
            below = [ref.node for ref in node.operands]
            self.densities.append(zeros.density(node, [self.densities[n] for n in below], self.inputs))
            self._sparse.append(zeros.has_absent_cells(node, [self._sparse[n] for n in below], self.inputs))
            self._varies.append(bool(node.sizes) or node.op == "leaf" or any(self._varies[n] for n in below))
        return ref

    def opened(self, ref: Ref, op: str) -> Node | None:
        """The node that `ref` names, in the labels of `ref`, if it has this elementwise operator."""
        node = self.nodes[ref.node]
        return (
            node._replace(operands=tuple(inner.relabel(ref.labels) for inner in node.operands))
            if node.op == op
            else None
        )

    def fill_value(self, ref: Ref) -> FillValue:
        if ref.node not in self._fill_values:
            self._fill_values[ref.node] = self._fill_value(ref.node)
        return self._fill_values[ref.node].relabel(ref.labels)

    def is_sparse(self, ref: Ref) -> bool:
        return self._sparse[ref.node]

    def has_fill_value(self, ref: Ref) -> bool:
        value, sources = self.fill_value(ref)
        return bool(sources) and value != self.zero

    def pattern(self, fill_value: FillValue) -> Ref:
        """A value that is not zero in the cells that do not take the fill value."""
        return reduce(lambda a, b: self.map(EITHER, (a, b), "bool"), sorted(fill_value.sources))

    def _fill_value(self, at: int) -> FillValue:
        node = self.nodes[at]
        whole = Ref(at, tuple(range(len(node.shape))))
        if not (self.every_source or node.is_large(self.least_large)):
            return FillValue(whole)
        if self._sparse[at] if self.every_source else self.densities[at] < zeros.SPARSE_BELOW:
            return FillValue(self.zero, frozenset([whole]))
        parts = [self.fill_value(ref) for ref in node.operands] if node.operator.elementwise else []
        if not any(part.sources for part in parts):
            return FillValue(whole)
        first = self.nodes[node.operands[0].node]
        # The lifter's verdict takes every sparse operand for zero, also a small one, which is no source here.
        is_constant = parts[0].sources and not self._varies[parts[0].value.node]
        known = first.attr.fill_kind if first.op == "map" and is_constant else ""
        truth = False if parts[0].value == self.zero else known != "zero" if known else None
        return zeros.fill_value(node, parts, self.zero, self._symbolic, truth)

    def _symbolic(self, node: Node, values: list[Ref]) -> Ref:
        if node.op == "add" and self.zero in values:
            return values[1 - values.index(self.zero)]
        symbolic = node._replace(operands=tuple(values))
        return without_nan(self, symbolic) or self.like(node, values)


_ISNAN, _NOT = Call("isnan", (FLOAT,)), Call("logical_not", ("bool",))
_WHERE = Call("where", ("bool", FLOAT, FLOAT))
_DEEPEST = 12  # operators: a longer chain would not be multiplied out anyway


def without_nan(program: "Rewriter", node: Node) -> Ref | None:
    """where(isnan(U @ V'), 0, U @ V') = valid(U) * valid(V)' * (clean(U) @ clean(V)'), and the same for ~isnan"""
    name = node.attr.name if node.op == "map" else ""
    test = program.opened(node.operands[0], "map") if name in ("where", "logical_not") else None
    if test is None or test.attr.name != "isnan" or not test.is_large(program.least_large):
        return None
    (value,) = test.operands
    if name == "where" and node.operands[1:] != (program.zero, value):
        return None
    if (found := _cleaned(program, value, _DEEPEST)) is None:
        return None
    valid = [program.map(_NOT, (missing,), "bool") for missing in sorted(found[1])]
    return reduce(program.mul, valid, found[0] if name == "where" else program.const(1))


def _cleaned(program: "Rewriter", ref: Ref, depth: int) -> tuple[Ref, set[Ref]] | None:
    """The value with its small operands' NaN made 0, and small arrays of which one is true wherever it was NaN."""
    node = program.nodes[ref.node]
    if node.op in ("const", "eye"):
        return ref, set()
    if len(node.shape) < 2 or node.size < program.least_large:
        missing = program.map(_ISNAN, (ref,), "bool")
        return program.map(_WHERE, (missing, program.zero, ref)), {missing}
    below = [_cleaned(program, operand, depth - 1) for operand in node.operands if depth and node.is_algebraic]
    parts = [part for part in below if part is not None]
    if not parts or len(parts) < len(below):
        return None
    found = set()
    for operand in set().union(*(part[1] for part in parts)):
        over = {label: size for label, size in node.over.items() if label in operand.labels}
        found.add(program.fold("maximum", (operand,), over, "bool").relabel(ref.labels))
    return program.like(node, [part[0] for part in parts]).relabel(ref.labels), found
