"""The elementwise functions, with all that we know of each in its row.

A name is NumPy's, or SciPy's after "special.". A ufunc that has no row works too: it runs in NumPy, and counts as
costly. In `code`, {0}, {1} and {2} are the arguments.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

ZeroSets = tuple[tuple[int, ...], ...]  # a value is zero wherever all the operands in one of these sets are

# Costs, in arithmetic operations.
CHEAP, DIVISION, VECTORIZED, LIBRARY = 1.0, 2.0, 7.0, 21.0


class Function(NamedTuple):
    code: str = ""  # numba source for floats; without it, the function runs in NumPy
    cost: float = LIBRARY
    any_dtype: bool = False  # does the code also hold for integers and booleans?
    on_lanes: str = ""  # source that takes a vector of float64
    absorbs: tuple[int, ...] = ()  # operands whose being absent makes it zero, whatever the others hold
    jumps: bool = False  # can the last digit of an argument change it by much?
    commutes: bool = False
    symbol: str = ""  # that stands between its arguments in print
    evaluate: Callable[..., Any] | None = None  # on NumPy arrays, if the name is our own
    derivative: str = ""

    @property
    def rounds_as_numpy(self) -> bool:
        """The arithmetic of the processor does, and series do not."""
        return self.cost <= DIVISION


class Call(NamedTuple):
    """A function as a node applies it, with what is known of it given the constants among its operands."""

    name: str
    dtypes: tuple[str, ...]  # what the operands are cast to
    zero_sets: ZeroSets = ()
    background: str = ""  # its value where the sparse arrays below are absent: zero, finite, pole, or not known
    exact: bool = False  # does its last digit matter, where compiled code would round it otherwise?

    @property
    def function(self) -> Function:
        return FUNCTIONS.get(self.name, _UNLISTED)


def _comparison(symbol: str, commutes: bool = False) -> Function:
    return Function(f"{{0}} {symbol} {{1}}", CHEAP, any_dtype=True, jumps=True, commutes=commutes, symbol=symbol)


def _numba(names: str, **properties: Any) -> dict[str, Function]:
    """Functions of one argument that numba has under NumPy's name."""
    return {name: Function(f"np.{name}({{0}})", **properties) for name in names.split()}


_UNLISTED = Function()
# fmt: off
FUNCTIONS = {
    # Arithmetic is a function, and not algebra, where its order and rounding have to be kept.
    "add":             Function("{0} + {1}", CHEAP, commutes=True, symbol="+"),
    "subtract":        Function("{0} - {1}", CHEAP, symbol="-"),
    "multiply":        Function("{0} * {1}", CHEAP, absorbs=(0, 1), commutes=True, symbol="*"),
    "divide":          Function("{0} / {1}", DIVISION, absorbs=(0,), symbol="/"),
    "reciprocal":      Function("1.0 / {0}", DIVISION),
    "square":          Function("{0} * {0}", CHEAP),
    "sqrt":            Function("np.sqrt({0})", DIVISION),
    "power":           Function("np.power({0}, {1})"),
    **_numba("absolute fabs negative", cost=CHEAP),

    "maximum":         Function("{0} if ({0} >= {1}) | ({0} != {0}) else {1}", CHEAP, True, commutes=True),
    "minimum":         Function("{0} if ({0} <= {1}) | ({0} != {0}) else {1}", CHEAP, True, commutes=True),
    "where":           Function("{1} if {0} else {2}", CHEAP, True),
    "mask":            Function("{1} if {0} != 0 else type({1})(0)", CHEAP, True, absorbs=(0, 1),
                                evaluate=lambda pattern, x: np.where(pattern != 0, x, x.dtype.type(0))),
    "cast":            Function("{0}", CHEAP, True, evaluate=lambda x: x),  # its result is converted, as any other is

    "equal":           _comparison("==", commutes=True),
    "not_equal":       _comparison("!=", commutes=True),
    "less":            _comparison("<"),
    "less_equal":      _comparison("<="),
    "greater":         _comparison(">"),
    "greater_equal":   _comparison(">="),
    "logical_and":     Function("({0} != 0) & ({1} != 0)", CHEAP, True, absorbs=(0, 1), jumps=True, commutes=True),
    "logical_or":      Function("({0} != 0) | ({1} != 0)", CHEAP, True, jumps=True, commutes=True),
    "logical_xor":     Function("({0} != 0) != ({1} != 0)", CHEAP, True, jumps=True, commutes=True),
    "logical_not":     Function("{0} == 0", CHEAP, True, jumps=True),
    "bitwise_and":     Function("{0} & {1}", CHEAP, True, absorbs=(0, 1), commutes=True),
    "bitwise_or":      Function("{0} | {1}", CHEAP, True, commutes=True),
    **_numba("isfinite isinf isnan", cost=CHEAP),
    **_numba("ceil floor rint sign trunc", cost=CHEAP, jumps=True),
    "round":           Function(jumps=True, evaluate=lambda x, decimals: np.round(x, decimals.item())),
    **dict.fromkeys(("copysign", "floor_divide", "fmod", "heaviside", "remainder", "signbit"), Function(jumps=True)),

    "exp":             Function("exp(np.float64({0}))", VECTORIZED, on_lanes="exp({0})"),
    "log":             Function("log(np.float64({0}))", VECTORIZED, on_lanes="log({0})"),
    **_numba("arccos arccosh arcsin arcsinh arctan arctanh cos cosh exp2 expm1 log10 log1p log2 sin sinh tan tanh"),
    "arctan2":         Function("np.arctan2({0}, {1})"),
    "hypot":           Function("np.hypot({0}, {1})", commutes=True),
    "logaddexp":       Function("np.logaddexp({0}, {1})", commutes=True),
    "special.expit":   Function("1.0 / (1.0 + exp(-np.float64({0})))", VECTORIZED,
                                on_lanes="1.0 / (1.0 + exp(0.0 - {0}))"),
    "special.softplus": Function("np.logaddexp(0.0, {0})"),
    "special.erf":     Function("math.erf({0})"),
    "special.erfc":    Function("math.erfc({0})"),
    "special.ndtr":    Function("0.5 * math.erfc(-0.7071067811865476 * {0})"),
    "special.xlogy":   Function("0.0 if ({0} == 0) & ({1} == {1}) else {0} * log(np.float64({1}))", absorbs=(0,)),
    "special.xlog1py": Function("0.0 if ({0} == 0) & ({1} == {1}) else {0} * np.log1p({1})", absorbs=(0,)),
}
# fmt: on


@cache
def named(name: str) -> Callable[..., Any]:
    module, _, own = name.rpartition(".")
    library = importlib.import_module(f"scipy.{module}") if module else np
    return FUNCTIONS.get(name, _UNLISTED).evaluate or getattr(library, own)


def apply(call: Call, dtype: str, args: Sequence[Any]) -> np.ndarray:
    """The function on NumPy arrays, at the dtypes that NumPy would have chosen."""
    return np.asarray(named(call.name)(*(np.asarray(*typed) for typed in zip(args, call.dtypes, strict=True))), dtype)


def code_of(call: Call, dtype: str) -> str:
    """The source for these dtypes. It is empty if compiled code would not give what NumPy does."""
    function, floats = call.function, all(own.startswith("float") for own in call.dtypes)
    if call.exact or (call.name == "cast" and floats and "int" in dtype):
        return ""  # LLVM leaves the integer value of NaN undefined
    alike = len(set(call.dtypes)) == 1 or call.name in ("where", "mask")
    return function.code if alike and (floats or function.any_dtype) else ""
