"""Arithmetic on references, so that derivatives are written as formulas. Exact factors move to the outside."""

import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import partial, partialmethod
from typing import Any

import numpy as np

from ..ir.functions import FUNCTIONS
from ..ir.nodes import FLOAT, RECIPROCAL, Ref
from .pushdown import Selecting

_TESTS = {"equal", "not_equal", "greater", "greater_equal", "less", "less_equal", "signbit"}
_CONSTANTS = {"pi": math.pi, "ln2": math.log(2), "ln10": math.log(10)}
_SIMPLE = 1024  # the largest denominator of a number that is kept exact


class Formula:
    """A value in the form `factor * rest`. Without a rest it is a number."""

    def __init__(self, e: Selecting, rest: Ref | None, factor: Fraction | int = 1) -> None:
        node = e.nodes[rest.node] if rest else None
        while rest and node and node.op == "scale" and node.dtype == FLOAT:
            rest, factor = node.operands[0].relabel(rest.labels), factor * node.attr
            node = e.nodes[rest.node]
        if node and node.op == "const":
            rest, factor = None, factor * node.attr
        self.e, self.rest, self.factor = e, rest if factor else None, Fraction(factor)

    @property
    def ref(self) -> Ref:
        return self.e.scale(self.factor, self.rest) if self.rest else self.e.const(self.factor)

    def relabel(self, new: Any) -> "Formula":
        return Formula(self.e, self.rest and self.rest.relabel(new), self.factor)

    def sum(self, over: Mapping[int, int]) -> "Formula":
        return Formula(self.e, self.e.sum(self.rest or self.e.const(1), over), self.factor) if over else self

    def call(self, name: str, *others: Any) -> "Formula":
        refs = [self.ref, *(self._term(other).ref for other in others)]
        dtypes = ["bool" if name == "where" else FLOAT, *[FLOAT] * len(others)]
        return Formula(self.e, self.e.function(name, refs, dtypes, "bool" if name in _TESTS else FLOAT))

    def __add__(self, other: Any) -> "Formula":
        other = self._term(other)
        if not (self.factor and other.factor):
            return self if self.factor else other
        if self.rest == other.rest:
            return Formula(self.e, self.rest, self.factor + other.factor)
        if self.rest and other.rest and abs(self.factor) == abs(other.factor):
            return Formula(
                self.e, self.e.add(self.rest, self.e.scale(other.factor / self.factor, other.rest)), self.factor
            )
        return Formula(self.e, self.e.add(self.ref, other.ref))

    def __mul__(self, other: Any) -> "Formula":
        other = self._term(other)
        rest = self.e.mul(self.rest, other.rest) if self.rest and other.rest else self.rest or other.rest
        return Formula(self.e, rest, self.factor * other.factor)

    def __truediv__(self, other: Any) -> "Formula":
        other = self._term(other)
        if not other.factor:
            return self * Formula(self.e, self.e.map(RECIPROCAL, (other.ref,)))
        return self * Formula(self.e, other.rest and self.e.map(RECIPROCAL, (other.rest,)), 1 / other.factor)

    def __rtruediv__(self, other: Any) -> "Formula":
        return self._term(other) / self

    def __neg__(self) -> "Formula":
        return self * -1

    def __sub__(self, other: Any) -> "Formula":
        return self + -self._term(other)

    def __rsub__(self, other: Any) -> "Formula":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__
    __gt__, __ge__ = partialmethod(call, "greater"), partialmethod(call, "greater_equal")
    __lt__, __le__ = partialmethod(call, "less"), partialmethod(call, "less_equal")

    def _term(self, value: Any) -> "Formula":
        if isinstance(value, Formula):
            return value
        if Fraction(value).denominator <= _SIMPLE:
            return Formula(self.e, None, Fraction(value))
        return Formula(self.e, self.e.number(value))


class _Names(dict[str, Any]):
    def __missing__(self, name: str) -> Callable[..., Formula]:
        return partial(self._call, name if name in FUNCTIONS or hasattr(np, name) else f"special.{name}")

    def _call(self, name: str, first: Any, *others: Any) -> Formula:
        return self["g"]._term(first).call(name, *others)


def evaluated(formula: str, **terms: Formula) -> Formula:
    """One of the derivatives in `ir.functions`."""
    return eval(formula, {"__builtins__": {}}, _Names(_CONSTANTS | terms))
