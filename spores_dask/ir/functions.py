"""The elementwise functions, with all that we know of each in its row.

A name is NumPy's, or SciPy's after "special.". A ufunc that has no row works too: it runs in NumPy, and counts as
costly. `code` is a Python expression of the arguments a, b and c, in the words of `lower/codegen/elementary.py`.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..exceptions import AccuracyError

ZeroSets = tuple[tuple[int, ...], ...]  # a value is zero wherever all the operands in one of these sets are

# Costs, in arithmetic operations.
CHEAP, DIVISION, VECTORIZED, LIBRARY = 1.0, 2.0, 7.0, 21.0


class Function(NamedTuple):
    code: str = ""  # for floats; without it, the function runs in NumPy
    cost: float = LIBRARY
    any_dtype: bool = False  # does the code also hold for integers and booleans?
    absorbs: tuple[int, ...] = ()  # operands whose being absent makes it zero, whatever the others hold
    jumps: bool = False  # can the last digit of an argument change it by much?
    commutes: bool = False
    symbol: str = ""  # that stands between its arguments in print
    evaluate: Callable[..., Any] | None = None  # on NumPy arrays, if the name is our own
    identity: Callable[[float, float], float] | None = None  # of a reducer, from a dtype's least and greatest values
    derivatives: tuple[str, ...] = ()  # by each argument, times g. y is its value, and other names are functions.
    exact_zeros: bool = False  # is a product with one of its zeros 0, also against inf and NaN?
    raises: bool = False  # for some values? Then it must see no others than the program gives it.

    @property
    def rounds_as_numpy(self) -> bool:
        """Whether a kernel rounds the function as NumPy does. The arithmetic of the processor does, and series do
        not."""
        return self.cost <= DIVISION


class Call(NamedTuple):
    """A function as a node applies it, with what is known of it given the constants among its operands."""

    name: str
    dtypes: tuple[str, ...]  # what the operands are cast to
    zero_sets: ZeroSets = ()
    fill_kind: str = ""  # its value where the sparse arrays below are absent: zero, finite, pole, or not known
    exact: bool = False  # does its last digit matter, where compiled code would round it otherwise?

    @property
    def function(self) -> Function:
        return FUNCTIONS.get(self.name, _UNLISTED)


def _comparison(symbol: str, code: str = "") -> Function:
    return Function(code or f"a {symbol} b", CHEAP, any_dtype=True, jumps=True, commutes=bool(code), symbol=symbol)


def _extreme(code: str, identity: Callable[[float, float], float]) -> Function:
    return Function(f"where({code}, a, b)", CHEAP, any_dtype=True, commutes=True, identity=identity)


def _library(names: str) -> dict[str, Function]:
    """Functions of one argument that the C library has."""
    return {name: Function(f"library('{name.split('.')[-1].replace('arc', 'a')}', a)") for name in names.split()}


def _unless_all_nan(positions: np.ndarray, best: np.ndarray) -> np.ndarray:
    if np.isnan(best).any():
        raise ValueError("All-NaN slice encountered")
    return positions


def _unless_empty(extreme: np.ndarray, count: np.ndarray) -> np.ndarray:
    if not count.all():
        raise ValueError("zero-size array to a reduction which has no identity: the mask selects nothing")
    return extreme


def _unless_non_finite(count: np.ndarray) -> np.ndarray:
    if count.any():
        raise AccuracyError(
            "The program looks for NaN, and an absent cell meets inf or NaN, or is divided by 0, where the plan "
            "assumed that none does. Mend that factor first, as with nan_to_num, or set spores.speculate to false.",
            speculate=False,
        )
    return count == 0


def _position(index: np.ndarray, size: np.ndarray) -> np.ndarray:
    """An index as positions from 0 along an axis of this size."""
    length, low, high = size.item(), int(index.min()), int(index.max())
    if low < -length or high >= length:
        raise IndexError(f"index {high if high >= length else low} is out of bounds for an axis with size {length}")
    positions = index.astype(np.int64, copy=False)
    return positions if low >= 0 else np.where(positions < 0, positions + length, positions)


def _unless_negative(x: np.ndarray, least: np.ndarray, greatest: np.ndarray) -> np.ndarray:
    if not 0 <= least.item() <= greatest.item() < np.inf:
        raise AccuracyError(
            "The plan moved a factor into a max or min, because that was finite and not negative when it was made. "
            f"Now its values reach from {least.item():g} to {greatest.item():g}. Set spores.speculate to false.",
            speculate=False,
        )
    return x


def _unless_mixed_signs(x: np.ndarray, least: np.ndarray, greatest: np.ndarray) -> np.ndarray:
    if not (least.item() >= 0 or greatest.item() <= 0):
        raise AccuracyError(
            "The plan regrouped the terms under a max or min, because they had one sign when it was made. "
            f"Now their values reach from {least.item():g} to {greatest.item():g}. Set spores.speculate to false.",
            speculate=False,
        )
    return x


def _unless_table_non_finite(total: np.ndarray) -> np.ndarray:
    if not np.isfinite(total).all():
        raise AccuracyError(
            "A sum over a join was multiplied out, and a row that a key names holds inf or NaN, which that could lose. "
            "Set spores.expand to false to compute it as written.",
            expand=False,
        )
    return np.ones_like(total)


def _unless_absorbed(factor: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.where((factor != 0) | np.isfinite(x), x, x.dtype.type(0))


_UNLISTED = Function()
# fmt: off
FUNCTIONS = {
    # Arithmetic is a function, and not algebra, where its order and rounding have to be kept.
    "add":             Function("a + b", CHEAP, True, commutes=True, symbol="+", identity=lambda *_: 0),
    "subtract":        Function("a - b", CHEAP, True, symbol="-"),
    "multiply":        Function("a * b", CHEAP, True, absorbs=(0, 1), commutes=True, symbol="*", identity=lambda *_: 1),
    "divide":          Function("a / b", DIVISION, absorbs=(0,), symbol="/"),
    "reciprocal":      Function("1 / a", DIVISION),
    "negative":        Function("-a", CHEAP, True),
    "square":          Function("a * a", CHEAP, True),
    "sqrt":            Function("builtin('sqrt', a)", DIVISION),
    "power":           Function("library('pow', a, b)"),
    "absolute":        Function("builtin('fabs', a)", CHEAP),
    "fabs":            Function("builtin('fabs', a)", CHEAP),

    "maximum":         _extreme("(a >= b) | isnan(a)", lambda least, _: least),
    "minimum":         _extreme("(a <= b) | isnan(a)", lambda _, greatest: greatest),
    "fmax":            _extreme("(a >= b) | isnan(b)", lambda least, _: least if least > -np.inf else np.nan),
    "fmin":            _extreme("(a <= b) | isnan(b)", lambda _, greatest: greatest if greatest < np.inf else np.nan),
    "where":           Function("where(a, b, c)", CHEAP, True),
    "mask":            Function("where(a, b, 0)", CHEAP, True, absorbs=(0, 1),
                                evaluate=lambda pattern, x: np.where(pattern != 0, x, x.dtype.type(0))),
    "unless_all_nan":  Function(evaluate=_unless_all_nan, raises=True),
    "unless_empty":    Function(evaluate=_unless_empty, raises=True),
    "unless_non_finite": Function(evaluate=_unless_non_finite, raises=True),
    "position":        Function(cost=CHEAP, evaluate=_position, raises=True),
    "cast":            Function("a", CHEAP, True, evaluate=lambda x: x),  # its result is converted, as any other is

    # For `chains`. Each gives its first operand. The last two check the least and the greatest of some factors.
    "signs_hold":      Function("a", CHEAP / 4, evaluate=lambda x: x),
    "unless_negative": Function(cost=CHEAP, evaluate=_unless_negative, raises=True),
    "unless_mixed_signs": Function(cost=CHEAP, evaluate=_unless_mixed_signs, raises=True),

    # For joins. The first is 0 or NaN. The second is 1, and checks the total of the rows that a key names.
    "nan_unless_finite": Function("a - a", CHEAP, evaluate=lambda x: x - x),
    "unless_table_non_finite": Function(cost=CHEAP, evaluate=_unless_table_non_finite, raises=True),

    # For gradients. The first changes no value. The second drops the inf and NaN of b where a is zero.
    "absorbing":       Function("a", CHEAP / 4, evaluate=lambda x: x, exact_zeros=True),
    "unless_absorbed": Function("where(not_equal(a, 0) | (builtin('fabs', b) < inf), b, 0)", CHEAP, absorbs=(1,),
                                evaluate=_unless_absorbed),

    "equal":           _comparison("==", "equal(a, b)"),
    "not_equal":       _comparison("!=", "not_equal(a, b)"),
    "less":            _comparison("<"),
    "less_equal":      _comparison("<="),
    "greater":         _comparison(">"),
    "greater_equal":   _comparison(">="),
    "logical_and":     Function("a.to('bool') & b.to('bool')", CHEAP, True, absorbs=(0, 1), jumps=True, commutes=True),
    "logical_or":      Function("a.to('bool') | b.to('bool')", CHEAP, True, jumps=True, commutes=True),
    "logical_xor":     Function("a.to('bool') ^ b.to('bool')", CHEAP, True, jumps=True, commutes=True),
    "logical_not":     Function("equal(a, 0)", CHEAP, True, jumps=True),
    "bitwise_and":     Function("a & b", CHEAP, True, absorbs=(0, 1), commutes=True),
    "bitwise_or":      Function("a | b", CHEAP, True, commutes=True),
    "isnan":           Function("isnan(a)", CHEAP, True),
    "isinf":           Function("equal(builtin('fabs', a), inf)", CHEAP),
    "isfinite":        Function("builtin('fabs', a) < inf", CHEAP),
    "sign":            Function("where(a > 0, 1, where(a < 0, -1, a + 0))", CHEAP, jumps=True),
    **{name: Function(f"builtin('{name}', a)", CHEAP, jumps=True) for name in ("ceil", "floor", "rint", "trunc")},
    "round":           Function(jumps=True, evaluate=lambda x, decimals: np.round(x, decimals.item())),
    **dict.fromkeys(("copysign", "floor_divide", "fmod", "heaviside", "remainder", "signbit"), Function(jumps=True)),

    "exp":             Function("exp(a)", VECTORIZED),
    "log":             Function("log(a)", VECTORIZED),
    **_library("arccos arccosh arcsin arcsinh arctan arctanh cos cosh exp2 expm1 log10 log1p log2 sin sinh tan tanh"),
    **_library("special.erf special.erfc"),
    "arctan2":         Function("library('atan2', a, b)"),
    "hypot":           Function("library('hypot', a, b)", commutes=True),
    "logaddexp":       Function("where(a > b, a, b) "
                                "+ library('log1p', exp(where(equal(a, b), 0, -builtin('fabs', a - b))))",
                                commutes=True),
    "special.expit":   Function("1 / (1 + exp(-a))", VECTORIZED),
    "special.softplus": Function("where(a < 0, 0, a) + library('log1p', exp(-builtin('fabs', a)))"),
    "special.ndtr":    Function("0.5 * library('erfc', -0.7071067811865476 * a)"),
    "special.xlogy":   Function("where(equal(a, 0) & equal(b, b), 0, a * log(b))", absorbs=(0,)),
    "special.xlog1py": Function("where(equal(a, 0) & equal(b, b), 0, a * library('log1p', b))", absorbs=(0,)),
}

# At a kink or a tie they are the mean of both sides, unless t is 1 or -1: then a counts as just above or below it.
# Those of `where` and `mask` are rules of `lift/derivatives.py`.
_ABOVE, _BELOW = "((1 - t) * (a > b) + (1 + t) * (a >= b)) / 2", "((1 + t) * (a < b) + (1 - t) * (a <= b)) / 2"
_DERIVATIVES = {
    "add": "g; g",  "subtract": "g; -g",  "multiply": "g * b; g * a",  "divide": "g / b; -g * y / b",
    "reciprocal": "-g * y * y",  "negative": "-g",  "square": "2 * g * a",  "sqrt": "g / y / 2",
    "cbrt": "g / y / y / 3",  "cast positive conjugate unless_empty": "g; 0",  "where mask": "0",
    "absorbing": "unless_absorbed(a, g)",  "unless_absorbed": "0; unless_absorbed(a, g)",
    "power float_power": "g * b * power(a, b - not_equal(b, 0)); g * y * log(a + equal(a, 0))",
    "absolute fabs": "g * (sign(a) + t * equal(a, 0))",
    "copysign": "g * (sign(a) + t * equal(a, 0)) * where(signbit(b), -1, 1); 0",
    "maximum": f"g * {_ABOVE}; g * {_BELOW}",  "minimum": f"g * {_BELOW}; g * {_ABOVE}",
    "fmax": f"g * ({_ABOVE} + not_equal(b, b)); g * ({_BELOW} + not_equal(a, a))",
    "fmin": f"g * ({_BELOW} + not_equal(b, b)); g * ({_ABOVE} + not_equal(a, a))",
    "sign ceil floor rint trunc round floor_divide": "0; 0",  "heaviside": "0; g * equal(a, 0)",
    "remainder": "g; -g * floor_divide(a, b)",  "fmod": "g; -g * rint((a - y) / b)",
    "exp": "g * y",  "exp2": "g * y * ln2",  "expm1": "g * exp(a)",  "special.exp10": "g * y * ln10",
    "log": "g / a",  "log2": "g / a / ln2",  "log10": "g / a / ln10",  "log1p special.log1p": "g / (1 + a)",
    "logaddexp": "g * expit(a - b); g * expit(b - a)",
    "logaddexp2": "g * expit((a - b) * ln2); g * expit((b - a) * ln2)",
    "sin": "g * cos(a)",  "cos": "-g * sin(a)",  "tan": "g * (1 + y * y)",
    "sinh": "g * cosh(a)",  "cosh": "g * sinh(a)",  "tanh": "g * (1 + y) * (1 - y)",
    "arcsin": "g / sqrt((1 - a) * (1 + a))",  "arccos": "-g / sqrt((1 - a) * (1 + a))",  "arctan": "g / (1 + a * a)",
    "arcsinh": "g / hypot(a, 1)",  "arccosh": "g / sqrt((a - 1) * (a + 1))",  "arctanh": "g / ((1 - a) * (1 + a))",
    "arctan2": "g * b / (a * a + b * b); -g * a / (a * a + b * b)",
    "hypot": "g * where(equal(y, 0), 0, a / y); g * where(equal(y, 0), 0, b / y)",
    "deg2rad radians": "g * (pi / 180)",  "rad2deg degrees": "g * (180 / pi)",
    "special.erf": "2 * g * exp(-a * a) / sqrt(pi)",  "special.erfc": "-2 * g * exp(-a * a) / sqrt(pi)",
    "special.erfinv": "g * exp(y * y) * sqrt(pi) / 2",
    "special.expit": "g * y * expit(-a)",  "special.logit": "g / a / (1 - a)",
    "special.softplus": "g * expit(a)",  "special.log_expit": "g * expit(-a)",
    "special.ndtr": "g * exp(-a * a / 2) / sqrt(2 * pi)",  "special.ndtri": "g * exp(y * y / 2) * sqrt(2 * pi)",
    "special.log_ndtr": "g * exp(-a * a / 2 - y) / sqrt(2 * pi)",
    "special.xlogy": "g * log(b); g * absorbing(a) / b",  "special.xlog1py": "g * log1p(b); g * absorbing(a) / (1 + b)",
    "special.entr": "-g * (log(a) + 1)",  "special.rel_entr": "g * (log(a / b) + 1); -g * absorbing(a) / b",
    "special.kl_div": "g * log(a / b); g * (1 - absorbing(a) / b)",
    "special.huber": "g * maximum(absolute(b) - a, 0); g * minimum(maximum(b, -a), a)",
    "special.gammaln": "g * psi(a)",  "special.gamma": "g * y * psi(a)",
    "special.betaln": "g * (psi(a) - psi(a + b)); g * (psi(b) - psi(a + b))",
    "special.psi": "g * zeta(2, a)",  "special.zeta": "; -g * a * zeta(a + 1, b)",
}
# These can have a finite value where their slope by the first argument is not finite.
STEEP = {
    "sqrt", "cbrt", "power", "float_power", "arcsin", "arccos", "arccosh", "arctan2",
    "special.entr", "special.rel_entr", "special.kl_div", "special.xlogy", "special.xlog1py",
}
# These have no finite value unless all their arguments are finite.
FINITE_ONLY = {
    "add", "subtract", "multiply", "negative", "positive", "conjugate", "cast", "square", "sqrt", "cbrt", "absolute",
    "fabs", "hypot", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "sinh", "cosh", "arcsin", "arccos",
    "arcsinh", "arccosh", "arctanh", "special.log1p", "special.logit", "special.gammaln",
}
# fmt: on
for _names, _formulas in _DERIVATIVES.items():
    for _name in _names.split():
        _row = FUNCTIONS.get(_name, _UNLISTED)
        FUNCTIONS[_name] = _row._replace(derivatives=tuple(map(str.strip, _formulas.split(";"))))


@cache
def named(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    library = importlib.import_module(f"scipy.{module}") if module else np
    return FUNCTIONS.get(name, _UNLISTED).evaluate or getattr(library, attribute)


def apply(call: Call, dtype: str, args: Sequence[Any]) -> np.ndarray:
    """The function on NumPy arrays, at the dtypes that NumPy would have chosen."""
    return np.asarray(named(call.name)(*(np.asarray(*typed) for typed in zip(args, call.dtypes, strict=True))), dtype)


def code_of(call: Call, dtype: str) -> str:
    """The source for these dtypes. It is empty if compiled code would not give what NumPy does."""
    function, floats = call.function, all(name.startswith("float") for name in call.dtypes)
    if call.exact or (call.name == "cast" and floats and "int" in dtype):
        return ""  # LLVM leaves the integer value of NaN undefined
    alike = len(set(call.dtypes)) == 1 or call.name in ("where", "mask")
    return function.code if alike and (floats or function.any_dtype) else ""


def identity_of(reducer: str, dtype: str) -> float:
    """What a reduction of no values gives. A *reducer* is a function whose row has an identity."""
    bounds = (
        (-np.inf, np.inf)
        if "float" in dtype
        else (0, 1)
        if dtype == "bool"
        else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    identity = FUNCTIONS[reducer].identity
    assert identity is not None
    return identity(*bounds)
