"""The elementwise functions that compiled code evaluates just as NumPy does. The rest stay NumPy's."""

from ..algebra.ir import FLOAT
from ..runtime.program import Op

_ANY_DTYPE = {
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "logical_and": "({0} != 0) & ({1} != 0)",
    "logical_or": "({0} != 0) | ({1} != 0)",
    "logical_not": "{0} == 0",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "maximum": "{0} if ({0} >= {1}) | ({0} != {0}) else {1}",
    "minimum": "{0} if ({0} <= {1}) | ({0} != {0}) else {1}",
}
_MIXED_DTYPES = {"where": "{1} if {0} else {2}", "mask": "{1} if {0} != 0 else type({1})(0)"}
_UFUNCS = (
    "absolute arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh exp2 expm1 fabs floor isfinite isinf "
    "isnan log10 log1p log2 negative rint sin sinh sqrt tan tanh trunc"
)
_FLOATS = {name: f"np.{name}({{0}})" for name in _UFUNCS.split()} | {
    "exp": "exp(np.float64({0}))",
    "log": "log(np.float64({0}))",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "square": "{0} * {0}",
    "arctan2": "np.arctan2({0}, {1})",
    "hypot": "np.hypot({0}, {1})",
    "logaddexp": "np.logaddexp({0}, {1})",
    "power": "np.power({0}, {1})",
    "sign": "np.sign({0})",
    "reciprocal": "1.0 / {0}",
    "nonnegative": "0.0 if {0} < 0 else {0}",
    "special.expit": "1.0 / (1.0 + exp(-np.float64({0})))",
    "special.erf": "math.erf({0})",
    "special.erfc": "math.erfc({0})",
    "special.ndtr": "0.5 * math.erfc(-0.7071067811865476 * {0})",
    "special.xlogy": "0.0 if ({0} == 0) & ({1} == {1}) else {0} * log(np.float64({1}))",
    "special.xlog1py": "0.0 if ({0} == 0) & ({1} == {1}) else {0} * np.log1p({1})",
}
# Costly functions of a float64 that also take `Lanes`.
_ON_LANES = {"exp": "exp({0})", "log": "log({0})", "special.expit": "1.0 / (1.0 + exp(0.0 - {0}))"}


def on_lanes(op: Op) -> str | None:
    return _ON_LANES.get(op.attr[0]) if op.kind == "map" and (op.dtype, *op.attr[1]) == (FLOAT, FLOAT) else None


def template(name: str, dtypes: tuple[str, ...], result: str) -> str | None:
    """The function's source, with a numbered field for each argument. None if it has none."""
    floats = all(dtype.startswith("float") for dtype in dtypes)
    if name == "cast":
        # LLVM leaves the integer value of NaN undefined.
        return None if floats and "int" in result else "{0}"
    if name == "invert" and result == "bool":
        return "not {0}"
    if name in _MIXED_DTYPES or len(set(dtypes)) > 1:
        return _MIXED_DTYPES.get(name)
    return _ANY_DTYPE.get(name) or (_FLOATS.get(name) if floats else None)
