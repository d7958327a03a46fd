"""exp and log without a call, so that the loop around them keeps its rows in registers.

Both are within 2 units in the last place of NumPy's.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, register_jitable

_LN2_HIGH = math.ldexp(round(math.ldexp(math.log(2), 32)), -32)  # so that a whole multiple of it is exact
_LN2_LOW = math.log(2) - _LN2_HIGH + 2.3190468138462996e-17  # the last term is what a double lacks of ln 2
_ROOT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_SMALLEST_NORMAL = 2.0**-1022
_E = tuple(1 / math.factorial(n) for n in range(14))
_L = tuple(2 / (2 * n + 1) for n in range(11))
_OPTIONS = {"forceinline": True, "error_model": "numpy"}


def _reinterpret(source: Any, target: Any) -> Any:
    @intrinsic
    def convert(typing: Any, value: Any) -> Any:
        return target(source), lambda context, builder, _, args: builder.bitcast(
            args[0], context.get_value_type(target)
        )

    return convert


_bits, _float = _reinterpret(types.float64, types.int64), _reinterpret(types.int64, types.float64)


@intrinsic
def _select(typing: Any, condition: Any, yes: Any, no: Any) -> Any:
    return types.float64(types.boolean, types.float64, types.float64), lambda _, builder, __, args: builder.select(
        *args
    )


@intrinsic
def _fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fadd(builder.fmul(*args[:2], flags=("contract",)), args[2], flags=("contract",))

    return types.float64(*[types.float64] * 3), lower


@register_jitable(**_OPTIONS)
def exp(x: float) -> float:
    """2^k times the Taylor series of the remainder."""
    clamped = _select(x > -746.0, _select(x < 710.0, x, 710.0), -746.0)
    k = np.rint(clamped * (1 / math.log(2)))
    r = _fma(-k, _LN2_LOW, _fma(-k, _LN2_HIGH, clamped))
    r2 = r * r
    even = _fma(_fma(_fma(_fma(_fma(_E[12], r2, _E[10]), r2, _E[8]), r2, _E[6]), r2, _E[4]), r2, _E[2])
    odd = _fma(_fma(_fma(_fma(_fma(_E[13], r2, _E[11]), r2, _E[9]), r2, _E[7]), r2, _E[5]), r2, _E[3])
    series = 1.0 + _fma(_fma(odd, r, even), r2, r)
    power = np.int64(np.int32(k))
    half = power >> 1  # in two factors, each of which is a normal number
    return _select(x == x, series * _float((half + 1023) << 52) * _float((power - half + 1023) << 52), x)


@register_jitable(**_OPTIONS)
def log(x: float) -> float:
    if (x >= _SMALLEST_NORMAL) & (x < math.inf):
        return _log_of_normal(x)
    if (x > 0) & (x < math.inf):
        return _log_of_normal(x * 2.0**54) - 54 * math.log(2)
    return _select(x == 0, -math.inf, _select(x > 0, x, math.nan))


@register_jitable(**_OPTIONS)
def _log_of_normal(x: float) -> float:
    """k ln 2 plus the series of 2 artanh((m - 1) / (m + 1)), for the mantissa m that is nearest to 1."""
    power = (_bits(x) - _ROOT_HALF_BITS) >> 52
    k, f = np.float64(np.int32(power)), _float(_bits(x) - (power << 52)) - 1.0
    s = f / (2.0 + f)
    z = s * s
    z2 = z * z
    odd = _fma(_fma(_fma(_fma(_L[9], z2, _L[7]), z2, _L[5]), z2, _L[3]), z2, _L[1])
    even = _fma(_fma(_fma(_fma(_L[10], z2, _L[8]), z2, _L[6]), z2, _L[4]), z2, _L[2])
    return _fma(k, _LN2_HIGH, _fma(s, _fma(_fma(even, z, odd), z, -f), _fma(k, _LN2_LOW, f)))
