"""Builds the program as it is written, and notes whatever depends on the values of scalars.

Scalars are run-time arguments, so that a plan serves any step size. But `X > 0` is sparse and `X > -1`
is not: such facts are settled here, and so become part of the plan cache's key.
"""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

import numpy as np

from ..ir import zeros
from ..ir.functions import Call, ZeroSets
from ..ir.inputs import Input
from ..ir.interpreter import evaluate
from ..ir.nodes import FLOAT, RECIPROCAL, Builder, Node, Program, Ref, Top

_ROUNDING = Fraction(1, 2**46)


class Expressions(Builder):
    """A builder for the expressions that are lifted. With `rational`, scalars are exact constants and nothing is noted
    for the planner's sake."""

    def __init__(self, rational: bool = False) -> None:
        super().__init__()
        self.rational = rational
        self.ordered = False  # does elementwise arithmetic keep its written order and rounding just now?
        self.looks_for_nan = False  # does a step above look for the NaN of what is built just now? See `nans`.
        self.strict_calls: dict[Call, bool] = {}  # each with whether it keeps its written order
        self.inputs: list[Input] = []
        self.scalars: list[Any] = []
        self._numbers: dict[float, Ref] = {}
        self._holds_sum: list[bool] = []  # of floats, that a plan may not store
        self._fill_values: list[zeros.FillValue] = []
        self._sparse: list[bool] = []

    def program(self, outputs: Sequence[Ref]) -> Program:
        vanishing = (
            at
            for at, (value, sources) in enumerate(self._fill_values)
            if sources and value == 0 and not self._sparse[at]
        )
        return Program(tuple(self.nodes), tuple(outputs), frozenset(vanishing))

    def pydata_fill_value(self, at: int) -> Any:
        """The fill value that pydata/sparse would give the node, or None if it would make it dense."""
        while self.nodes[at].summed and not (self.nodes[at].op == "concat" and self._sparse[at]):
            at = self.nodes[at].operands[self.nodes[at].op == "take"].node
        return self._fill_values[at].value if self._fill_values[at].sources else None

    def leaf(self, statistics: Input) -> Ref:
        self.inputs.append(statistics)
        values = self.source("leaf", statistics.axes, statistics.shape, len(self.inputs) - 1, statistics.dtype)
        if statistics.fill is None or statistics.pattern_only:
            return values
        # Where it stores an entry, which may be 0, is a second input.
        stored, dtype = self.leaf(statistics._replace(pattern_only=True, dtype="bool")), statistics.dtype
        fill = self.scalar(np.frombuffer(statistics.fill, dtype)[0], dtype)
        return self.function("where", (stored, values, fill), ("bool", dtype, dtype), dtype)

    def scalar(self, value: Any, dtype: str) -> Ref:
        value = np.dtype(dtype).type(value)
        if self.rational:
            return self.const(_rational(value)) if np.isfinite(value) else self.source("scalar", (), (), repr(value))
        self.scalars.append(value.item())
        return self.source("scalar", (), (), len(self.scalars) - 1, dtype)

    def variable(self, name: str, value: Ref, sizes: Mapping[int, int]) -> Ref:
        operand = value.relabel({label: axis for axis, label in enumerate(sizes)})
        return self.intern(Node("variable", (operand,), tuple(sizes.values()), attr=name)).relabel(list(sizes))

    def constant(self, ref: Ref) -> Any:
        """The one value that it has everywhere, if that is known now."""
        value, sources = self._fill_values[ref.node]
        return None if sources else value

    def fill_value(self, at: int) -> zeros.FillValue:
        return self._fill_values[at]

    def is_sparse(self, ref: Ref) -> bool:
        return self._sparse[ref.node]

    def cast(self, ref: Ref, source: str, target: str) -> Ref:
        """The value in another dtype. Every operator converts its own operands, so a cast that keeps all values needs
        no node."""
        return (
            ref if target == FLOAT or np.can_cast(source, target) else self.function("cast", (ref,), (source,), target)
        )

    def blocks(self, label: int, block_label: int, chunks: Sequence[int], sparse: bool) -> Ref:
        """A mask that is true where a position lies in a block."""
        ends = self.source("table", (block_label,), (len(chunks),), tuple(itertools.accumulate(chunks)), "int64")
        past = self.function("greater_equal", (self.positions(label, sum(chunks)), ends), ("int64",) * 2, "bool")
        block = self.sum(past, {block_label: len(chunks)}, "int64")
        if sparse:
            return self.one_hot(block, block_label, len(chunks))
        return self.function("equal", (block, self.positions(block_label, len(chunks))), ("int64",) * 2, "bool")

    def reciprocal(self, a: Ref) -> Ref:
        """The reciprocal of a value. An absent cell has no sign, so a scalar factor is inverted by itself: 1 / -X is
        -inf there."""
        node = self.nodes[a.node]
        if self.is_sparse(a) and node.dtype == FLOAT and node.op in ("scale", "mul"):
            factors = [operand.relabel(a.labels) for operand in node.operands]
            if node.op == "scale" and node.attr < 0:
                return self.scale(1 / node.attr, self.reciprocal(factors[0]))
            if node.op == "mul" and not all(factor.labels for factor in factors):
                return self.mul(self.reciprocal(factors[0]), self.reciprocal(factors[1]))
        return self.map(RECIPROCAL, (a,))

    def power(self, a: Ref, exponent: int, dtype: str) -> Ref:
        if exponent < 0:
            return self.reciprocal(self.power(a, -exponent, dtype))
        if exponent < 2:
            return a if exponent else self.const(1)
        half = self.power(a, exponent // 2, dtype)
        square = self.mul(half, half, dtype)
        return self.mul(square, a, dtype) if exponent % 2 else square

    def is_extreme(self, x: Ref, extreme: Ref) -> Ref:
        """`x == extreme`, for the largest or smallest of x along some labels.

        A plan may add up a sum in x once for each, in different orders. So the cell that a ranking picks counts in any
        case, and so does one that differs from the extreme by rounding.
        """
        node, best = self.nodes[extreme.node], x
        is_largest, hit = node.attr in ("maximum", "fmax"), None
        for label, size in self.sizes([x]).items():
            if label not in extreme.labels:
                top = Top(1, is_largest, nan_wins=node.attr.endswith("mum"))
                best, position = self.ranked(top, [best], label, size, FLOAT)
                here = self.function("equal", (position, self.positions(label, size)), ("int64",) * 2, "bool")
                hit = self.function("logical_and", (hit, here), ("bool",) * 2, "bool") if hit else here
        height = self.function("absolute", (best,), (FLOAT,), FLOAT)
        margin = self.scale(_ROUNDING, self.function("minimum", (height, self.number(1e308)), (FLOAT,) * 2, FLOAT))
        bound = self.function("subtract" if is_largest else "add", (best, margin), (FLOAT,) * 2, FLOAT)
        near = self.function("greater_equal" if is_largest else "less_equal", (x, bound), (node.dtype,) * 2, "bool")
        hit = self.function(
            "logical_and",
            (hit or near, self.function("equal", (best, best), (FLOAT,) * 2, "bool")),
            ("bool",) * 2,
            "bool",
        )
        return self.function("logical_or", (near, hit), ("bool",) * 2, "bool")

    def is_extreme_of_sums(self, x: Ref, extreme: Ref) -> bool:
        node = self.nodes[extreme.node]
        if node.op != "fold" or node.attr == "multiply" or node.dtype != FLOAT or node.operands[0].node != x.node:
            return False
        kept = dict(zip(node.operands[0].labels, x.labels, strict=True))
        is_aligned = tuple(kept[axis] for axis in range(len(node.shape))) == extreme.labels
        return is_aligned and self._holds_sum[x.node] and not self.rational

    def holds_sum(self, x: Ref) -> bool:
        return self._holds_sum[x.node]

    def number(self, value: float) -> Ref:
        """A scalar of our own, which equal nodes share."""
        if value not in self._numbers:
            self._numbers[value] = self.scalar(value, FLOAT)
        return self._numbers[value]

    def function(
        self, name: str, operands: Sequence[Ref], dtypes: Sequence[str], dtype: str, absorbs: bool = True
    ) -> Ref:
        call = Call(name, tuple(dtypes))
        if self.rational:
            return self.map(call, operands, dtype)
        node = Node("map", tuple(operands), (), attr=call, dtype=dtype)
        call = call._replace(
            zero_sets=self._zero_sets(node, absorbs), exact=self.ordered and not call.function.rounds_as_numpy
        )
        value, sources = self._fill_value(node._replace(attr=call))
        if sources and value is not None:
            call = call._replace(fill_kind="zero" if value == 0 else "finite" if np.isfinite(value) else "pole")
        return self.map(call, operands, dtype)

    def intern(self, node: Node) -> Ref:
        ref = super().intern(node)
        if ref.node == len(self._sparse):
            sparse = zeros.has_absent_cells(node, [self._sparse[ref.node] for ref in node.operands], self.inputs)
            self._sparse.append(sparse)
            below = any(self._holds_sum[ref.node] for ref in node.operands)
            self._holds_sum.append(below or (node.op == "sum" and node.dtype == FLOAT))
            self._fill_values.append(zeros.FillValue(0, frozenset([ref])) if sparse else self._fill_value(node))
        return ref

    def _fill_value(self, node: Node) -> zeros.FillValue:
        if self.rational or node.op in ("leaf", "variable") or (node.sizes and not node.operator.elementwise):
            return zeros.FillValue(None)
        parts = [self._fill_values[ref.node].relabel(ref.labels) for ref in node.operands]
        truth = bool(parts[0].value) if parts and parts[0].value is not None else None
        return zeros.fill_value(node, parts, 0, self.number_of, truth)

    def number_of(self, node: Node, values: list[Any]) -> Any:
        if None not in values:
            with np.errstate(all="ignore"), suppress(ValueError):  # which is the run's to raise
                return evaluate(node, list(map(np.asarray, values)), (), self.scalars).item()
        return None

    def _zero_sets(self, node: Node, absorbs: bool) -> ZeroSets:
        parts = [self._fill_values[ref.node] for ref in node.operands]
        constants = [None if part.sources else part.value for part in parts]
        arrays = tuple(n for n, value in enumerate(constants) if value is None)
        sets: list[tuple[int, ...]] = (
            [(0, 2), (1, 2)] if node.attr.name == "where" else [(n,) for n in node.attr.function.absorbs if absorbs]
        )
        if self.number_of(node, [value or 0 for value in constants]) == 0:
            sets.append(arrays)
        # A constant zero need not be listed, and a set with any other constant is never met.
        possible = (tuple(n for n in group if n in arrays) for group in sets if not any(constants[n] for n in group))
        return tuple(sorted(set(filter(None, possible))))


def _rational(value: Any) -> Fraction:
    """The number that the user meant: 0.1 is a tenth, and 1 / 3 a third."""
    if not isinstance(value, np.floating):
        return Fraction(int(value))
    simple = Fraction(float(value)).limit_denominator(10**6)
    return simple if type(value)(simple) == value and value.itemsize == 8 else Fraction(str(value))
