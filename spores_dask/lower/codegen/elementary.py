"""The words that the function table's code is written in. Among them are exp and log, without a branch or a call.

Both are within 2 units in the last place of NumPy's.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from .values import Value, builtin, equal, library, not_equal, where

_LN2_HIGH = math.ldexp(round(math.ldexp(math.log(2), 32)), -32)  # so that a whole multiple of it is exact
_LN2_LOW = math.log(2) - _LN2_HIGH + 2.3190468138462996e-17  # the last term is what a double lacks of ln 2
_ROUNDER = 1.5 * 2.0**52  # added to a small number, it leaves the nearest integer in the low bits
_SMALLEST_NORMAL = 2.0**-1022
_EXP_SERIES = [1 / math.factorial(n) for n in range(2, 14)]
_LOG_SERIES = [2 / (2 * n + 1) for n in range(1, 11)]


def evaluated(code: str, *arguments: Value) -> Value:
    """A row's code, on the arguments a, b and c."""
    return eval(_compiled(code), _WORDS, dict(zip("abc", arguments, strict=False)))


@cache
def _compiled(code: str) -> Any:
    return compile(code, "<function table>", "eval")


def exp(argument: Value) -> Value:
    """The exponential, as 2^k times the Taylor series of the remainder."""
    x = argument.to("float64")
    clamped = where(x < -746.0, -746.0, where(x > 710.0, 710.0, x))  # NaN passes, and stays NaN to the end
    rounded = _fma(clamped, 1 / math.log(2), _ROUNDER)
    k = rounded - _ROUNDER
    r = _fma(k, -_LN2_LOW, _fma(k, -_LN2_HIGH, clamped))
    result = 1.0 + _fma(_series(r, _EXP_SERIES), r * r, r)
    power = _bits(rounded) - _bits_of(_ROUNDER)
    half = power.combined("ashr", 1)  # in two factors, each of which is a normal number
    for exponent in (half, power - half):
        result = result * _number((exponent + 1023).combined("shl", 52))
    return result.to(argument.dtype)


def log(argument: Value) -> Value:
    """The logarithm, as k ln 2 plus the series of 2 artanh((m - 1) / (m + 1)), for the mantissa m that is nearest to
    1."""
    x = argument.to("float64")
    bits = _bits(where(x < _SMALLEST_NORMAL, x * 2.0**54, x))
    power = (bits - _bits_of(math.sqrt(0.5))).combined("ashr", 52)
    k = _number(power + _bits_of(_ROUNDER)) - where(x < _SMALLEST_NORMAL, _ROUNDER + 54, _ROUNDER)
    f = _number(bits - power.combined("shl", 52)) - 1.0
    s = f / (2.0 + f)
    result = _fma(k, _LN2_HIGH, _fma(s, _fma(_series(s * s, _LOG_SERIES), s * s, -f), _fma(k, _LN2_LOW, f)))
    return where(x > 0.0, where(x < math.inf, result, x), where(equal(x, 0.0), -math.inf, math.nan)).to(argument.dtype)


def _fma(a: Value, b: Any, c: Any) -> Value:
    return builtin("fmuladd", a, b, c)


def _series(x: Value, coefficients: list[float]) -> Value:
    """A power series, with even and odd powers summed apart, which halves the chain of dependent steps."""
    halves = []
    for *rest, last in (coefficients[0::2], coefficients[1::2]):
        total = x.like(last)
        for coefficient in reversed(rest):
            total = _fma(total, x * x, coefficient)
        halves.append(total)
    return _fma(halves[1], x, halves[0])


def _bits(number: Value) -> Value:
    return number.converted("bitcast", "int64")


def _number(bits: Value) -> Value:
    return bits.converted("bitcast", "float64")


def _bits_of(number: float) -> int:
    return int(np.float64(number).view(np.int64))


_WORDS = {
    **{word.__name__: word for word in (builtin, equal, exp, library, log, not_equal, where)},
    "inf": math.inf,
    "isnan": lambda a: not_equal(a, a),
}
