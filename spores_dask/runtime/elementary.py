"""exp and log of a float or of `Lanes`, without a branch or a call.

Both are within 2 units in the last place of NumPy's.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from .intrinsics import lanewise_intrinsic

_LN2_HIGH = math.ldexp(round(math.ldexp(math.log(2), 32)), -32)  # so that a whole multiple of it is exact
_LN2_LOW = math.log(2) - _LN2_HIGH + 2.3190468138462996e-17  # the last term is what a double lacks of ln 2
_ROUNDER = 1.5 * 2.0**52  # added to a small number, it leaves the nearest integer in the low bits
_SMALLEST_NORMAL = 2.0**-1022
_EXP_SERIES = [1 / math.factorial(n) for n in range(2, 14)]
_LOG_SERIES = [2 / (2 * n + 1) for n in range(1, 11)]


def _bits_of(number: float) -> int:
    return int(np.float64(number).view(np.int64))


class _Arithmetic:
    """LLVM instructions on doubles, or on vectors of them. An operand may be a Python number."""

    def __init__(self, builder: Any, floats: Any) -> None:
        self.builder, self.floats = builder, floats
        self.integers = ir.VectorType(ir.IntType(64), floats.count) if hasattr(floats, "count") else ir.IntType(64)

    def __call__(self, instruction: str, *operands: Any, **options: Any) -> Any:
        return getattr(self.builder, instruction)(*map(self._value, operands), **options)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self("fadd", self("fmul", a, b, flags=("contract",)), c, flags=("contract",))

    def where(self, a: Any, comparison: str, b: Any, yes: Any, no: Any) -> Any:
        """`no` also if `a` is NaN."""
        return self("select", self("fcmp_ordered", comparison, a, b), yes, no)

    def bits(self, number: Any) -> Any:
        return self("bitcast", number, self.integers)

    def number(self, bits: Any) -> Any:
        return self("bitcast", bits, self.floats)

    def series(self, x: Any, coefficients: list[float]) -> Any:
        """Even and odd powers apart, which halves the chain of dependent steps."""
        square, halves = self("fmul", x, x), []
        for *rest, total in (coefficients[0::2], coefficients[1::2]):
            for coefficient in reversed(rest):
                total = self.fma(total, square, coefficient)
            halves.append(total)
        return self.fma(halves[1], x, halves[0])

    def _value(self, operand: Any) -> Any:
        if not isinstance(operand, int | float):
            return operand
        kind = self.floats if isinstance(operand, float) else self.integers
        return ir.Constant(kind, [operand] * kind.count if hasattr(kind, "count") else operand)


def _elementary(define: Callable[[_Arithmetic, Any], Any]) -> Any:
    @intrinsic
    def function(typing: Any, x: Any) -> Any:
        return lanewise_intrinsic(lambda builder, part: define(_Arithmetic(builder, part.type), part), x)

    return function


@_elementary
def exp(op: _Arithmetic, x: Any) -> Any:
    """2^k times the Taylor series of the remainder."""
    clamped = op.where(x, ">", -746.0, op.where(x, "<", 710.0, x, 710.0), -746.0)
    rounded = op.fma(clamped, 1 / math.log(2), _ROUNDER)
    k = op("fsub", rounded, _ROUNDER)
    r = op.fma(k, -_LN2_LOW, op.fma(k, -_LN2_HIGH, clamped))
    result = op("fadd", 1.0, op.fma(op.series(r, _EXP_SERIES), op("fmul", r, r), r))
    power = op("sub", op.bits(rounded), _bits_of(_ROUNDER))
    half = op("ashr", power, 1)  # in two factors, each of which is a normal number
    for exponent in (half, op("sub", power, half)):
        result = op("fmul", result, op.number(op("shl", op("add", exponent, 1023), 52)))
    return op.where(x, "==", x, result, x)


@_elementary
def log(op: _Arithmetic, x: Any) -> Any:
    """k ln 2 plus the series of 2 artanh((m - 1) / (m + 1)), for the mantissa m that is nearest to 1."""
    bits = op.bits(op.where(x, "<", _SMALLEST_NORMAL, op("fmul", x, 2.0**54), x))
    power = op("ashr", op("sub", bits, _bits_of(math.sqrt(0.5))), 52)
    rounder = op.where(x, "<", _SMALLEST_NORMAL, _ROUNDER + 54, _ROUNDER)
    k = op("fsub", op.number(op("add", power, _bits_of(_ROUNDER))), rounder)
    f = op("fsub", op.number(op("sub", bits, op("shl", power, 52))), 1.0)
    s = op("fdiv", f, op("fadd", 2.0, f))
    z = op("fmul", s, s)
    result = op.fma(
        k, _LN2_HIGH, op.fma(s, op.fma(op.series(z, _LOG_SERIES), z, op("fneg", f)), op.fma(k, _LN2_LOW, f))
    )
    return op.where(x, ">", 0.0, op.where(x, "<", math.inf, result, x), op.where(x, "==", 0.0, -math.inf, math.nan))
