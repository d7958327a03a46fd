"""Builds the program, and records in its structure whatever depends on the values of scalars.

Scalars are run-time arguments, so that a plan serves any step size. But `X > 0` is sparse and `X > -1`
is not: such facts are settled here, and so become part of the plan cache's key.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..algebra.inputs import Input
from ..algebra.ir import EITHER, FLOAT, NONNEGATIVE, RECIPROCAL, Builder, Function, Node, Ref, mask_function
from ..runtime.functions import apply

_ABSORBING = {
    "multiply": (0, 1),
    "divide": (0,),
    "logical_and": (0, 1),
    "bitwise_and": (0, 1),
    "special.xlogy": (0,),
    "special.xlog1py": (0,),
}
# The functions that compiled code rounds just as NumPy does.
_ROUNDED_ALIKE = {
    "add", "subtract", "multiply", "divide", "negative", "reciprocal", "square", "sqrt", "absolute", "fabs", "maximum",
    "minimum", "where", "cast", "sign", "floor", "ceil", "rint", "trunc",
}  # fmt: skip
_NEVER_NEGATIVE = {"absolute", "exp", "sqrt", "nonnegative"}


class Fill(NamedTuple):
    """A node's value wherever all of `sources` are absent. A sparse node is its own source."""

    value: Any
    sources: frozenset[Ref]


class Expressions(Builder):
    """With `exact`, scalars are rational constants and nothing is added for the planner's sake."""

    def __init__(self, exact: bool = False) -> None:
        super().__init__()
        self.exact = exact
        self.ordered = False  # does elementwise arithmetic keep its written order and rounding just now?
        self.inputs: list[Input] = []
        self.scalars: list[Any] = []
        self._fills: list[Fill | None] = []
        self._nonnegative: set[int] = set()
        self._may_cancel: set[int] = set()

    def leaf(self, statistics: Input) -> Ref:
        self.inputs.append(statistics)
        return self.source("leaf", statistics.axes, statistics.shape, len(self.inputs) - 1, statistics.dtype)

    def scalar(self, value: Any, dtype: str) -> Ref:
        value = np.dtype(dtype).type(value)
        if self.exact and np.isfinite(value):
            return self.const(_rational(value))
        if self.exact:
            return self.source("scalar", (), (), repr(float(value)))
        self.scalars.append(value.item())
        return self.source("scalar", (), (), len(self.scalars) - 1, dtype)

    def subtract(self, a: Ref, b: Ref, dtype: str) -> Ref:
        return self.add(a, self.scale(-1, b, dtype), dtype)

    def divide(self, a: Ref, b: Ref) -> Ref:
        return self.mul(a, self.map(RECIPROCAL, (b,)))

    def power(self, a: Ref, exponent: int, dtype: str) -> Ref:
        if exponent < 0:
            return self.map(RECIPROCAL, (self.power(a, -exponent, dtype),))
        if exponent < 2:
            return a if exponent else self.const(1)
        node = self.nodes[a.node]
        if exponent % 2 == 0 and node.op == "map" and node.attr.name == "absolute" and node.dtype == dtype:
            a = node.operands[0].relabel(a.labels)  # as a norm spells it
        half = self.power(a, exponent // 2, dtype)
        square = self.mul(half, half, dtype)
        return self.mul(square, a, dtype) if exponent % 2 else square

    def function(self, name: str, operands: Sequence[Ref], dtypes: Sequence[str], dtype: str) -> Ref:
        function = Function(
            name, tuple(dtypes), by_numpy=self.ordered and name not in _ROUNDED_ALIKE and dtype != "bool"
        )
        if not self.exact:
            fill = self._fill_of_map(function, operands, dtype)
            pole = fill is not None and not np.isfinite(fill.value)
            function = function._replace(zero_when=self._zero_when(function, operands, dtype), has_pole=pole)
        return self.map(function, operands, dtype)

    def sum(self, a: Ref, over: Mapping[int, int], dtype: str = FLOAT) -> Ref:
        total = super().sum(a, over, dtype)
        if total.node in self._nonnegative and total.node in self._may_cancel and over and not self.exact:
            return self.map(NONNEGATIVE, (total,))  # multiplied out, a sum of squares could round below 0
        return total

    def masked(self, a: Ref) -> Ref:
        """`a`, made sparse in its structure if it is only sparse by value, as `log(1 + X)` is."""
        fill = self._fills[a.node]
        if self.exact or fill is None or fill.value != 0 or not fill.sources or self.is_sparse(a.node):
            return a
        first, *rest = sorted(source.relabel(a.labels) for source in fill.sources)
        for source in rest:
            first = self.map(EITHER, (first, source), "bool")
        dtype = self.nodes[a.node].dtype
        return self.map(mask_function(dtype), (first, a), dtype)

    def is_sparse(self, node: int) -> bool:
        fill = self._fills[node]
        return fill is not None and len(fill.sources) == 1 and next(iter(fill.sources)).node == node

    def background(self, node: int) -> Any:
        """The fill value that pydata/sparse would give the node, or None if it would make it dense."""
        while self.nodes[node].op == "sum" and self._fills[node] is None:
            node = self.nodes[node].operands[0].node
        fill = self._fills[node]
        return fill.value if fill is not None and fill.sources else None

    def intern(self, node: Node) -> Ref:
        ref = super().intern(node)
        if ref.node == len(self._fills):
            self._fills.append(Fill(0, frozenset([ref])) if self._keeps_zeros(node) else self._fill(node))
            self._note_sign(ref.node, node)
        return ref

    def _keeps_zeros(self, node: Node) -> bool:
        sparse = [self.is_sparse(ref.node) for ref in node.operands]
        match node.op:
            case "leaf":
                return self.inputs[node.attr].sparse
            case "eye":
                return True
            case "add":
                return all(sparse)
            case "map":
                return any(all(sparse[n] for n in zeros) for zeros in node.attr.zero_when)
        return any(sparse)

    def _fill(self, node: Node) -> Fill | None:
        if self.exact or node.op in ("leaf", "sum"):
            return None
        if node.op in ("scalar", "const"):
            return Fill(self.scalars[node.attr] if node.op == "scalar" else float(node.attr), frozenset())
        if node.op == "map":
            return self._fill_of_map(node.attr, node.operands, node.dtype)
        if (known := self._known_fills(node.operands)) is None:
            return None
        values, sources = known
        if node.op == "scale":
            values.append(float(node.attr))
        name = {"add": "add", "copy": "cast"}.get(node.op, "multiply")
        return Fill(_quietly(name, (node.dtype,) * len(values), node.dtype, values), sources)

    def _fill_of_map(self, function: Function, operands: Sequence[Ref], dtype: str) -> Fill | None:
        if function.name == "where" and (condition := self._fills[operands[0].node]) is not None:
            taken = operands[1 if condition.value else 2]
            operands = [operands[0], taken, taken]
        if (known := self._known_fills(operands)) is None:
            return None
        return Fill(_quietly(function.name, function.dtypes, dtype, known[0]), known[1])

    def _known_fills(self, operands: Sequence[Ref]) -> tuple[list[Any], frozenset[Ref]] | None:
        values, sources = [], set[Ref]()
        for ref in operands:
            if (fill := self._fills[ref.node]) is None:
                return None
            values.append(fill.value)
            sources.update(source.relabel(ref.labels) for source in fill.sources)
        return values, frozenset(sources)

    def _constant(self, ref: Ref) -> Any:
        fill = self._fills[ref.node]
        return fill.value if fill is not None and not fill.sources else None

    def _zero_when(self, function: Function, operands: Sequence[Ref], dtype: str) -> tuple[tuple[int, ...], ...]:
        constants = [self._constant(ref) for ref in operands]
        arrays = tuple(n for n, value in enumerate(constants) if value is None)
        sets: list[tuple[int, ...]] = [(n,) for n in _ABSORBING.get(function.name, ())]
        if function.name == "where":
            sets = [(0, 2), (1, 2)]
        at_zero = [0 if value is None else value for value in constants]
        if _quietly(function.name, function.dtypes, dtype, at_zero) == 0:
            sets.append(arrays)
        # A constant zero need not be listed, and a set with any other constant is never met.
        possible = (tuple(n for n in zeros if n in arrays) for zeros in sets if not any(constants[n] for n in zeros))
        return tuple(sorted({zeros for zeros in possible if zeros}))

    def _note_sign(self, at: int, node: Node) -> None:
        below = [ref.node for ref in node.operands]
        if node.op in ("add", "mul", "scale", "sum") and node.dtype == FLOAT:
            square = node.op == "mul" and node.operands[0] == node.operands[1]
            nonnegative = square or (self._nonnegative.issuperset(below) and (node.attr or 0) >= 0)
            if (node.op == "add" and not nonnegative) or self._may_cancel.intersection(below):
                self._may_cancel.add(at)
        elif node.op == "map":
            nonnegative = node.attr.name in _NEVER_NEGATIVE or node.dtype == "bool"
        else:
            constant = self._constant(Ref(at))
            nonnegative = node.dtype == "bool" or (constant is not None and constant >= 0)
        if nonnegative:
            self._nonnegative.add(at)


def _quietly(name: str, dtypes: tuple[str, ...], dtype: str, values: list[Any]) -> Any:
    with np.errstate(all="ignore"):
        return apply(name, dtypes, dtype, [np.asarray(value) for value in values]).item()


def _rational(value: Any) -> Fraction:
    """The number that the user meant: 0.1 is a tenth, and 1 / 3 a third."""
    if not isinstance(value, np.floating):
        return Fraction(int(value))
    simple = Fraction(float(value)).limit_denominator(10**6)
    return simple if type(value)(simple) == value and value.itemsize == 8 else Fraction(str(value))
