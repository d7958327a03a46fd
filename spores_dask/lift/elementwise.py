"""Reads elementwise operations, with broadcasting."""

import operator
import sys
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from dask.blockwise import Blockwise

from ..compat.dask_internals import astype, enforce_dtype, sqrt
from ..ir.functions import FUNCTIONS, Call
from ..ir.nodes import FLOAT, Ref
from .expressions import Expressions
from .layers import DTYPES, FilteredAxis, Layers, Reading, UnsupportedError, arithmetic_dtype
from .nans import nan_as_zero, relaxed, strict_product
from .slopes import is_never_negative

POWER_LIMIT = 8  # a higher integer power is an opaque map
_UFUNCS = {
    operator.add: np.add,
    operator.sub: np.subtract,
    operator.mul: np.multiply,
    operator.truediv: np.divide,
    operator.floordiv: np.floor_divide,
    operator.mod: np.remainder,
    operator.pow: np.power,
    operator.neg: np.negative,
    operator.pos: np.positive,
    operator.abs: np.absolute,
    abs: np.absolute,
    operator.eq: np.equal,
    operator.ne: np.not_equal,
    operator.lt: np.less,
    operator.le: np.less_equal,
    operator.gt: np.greater,
    operator.ge: np.greater_equal,
    operator.and_: np.bitwise_and,
    operator.or_: np.bitwise_or,
    operator.xor: np.bitwise_xor,
    operator.invert: np.invert,
    sqrt: np.sqrt,
}
_OTHERS = {np.where: "where", np.clip: "clip", np.round: "round", np.around: "round", astype: "cast"}
_OTHERS[np.nan_to_num] = "nan_to_num"
_KEYWORDS = {"round": {"decimals"}, "cast": {"astype_dtype", "copy", "casting"}}
_MIRRORED = {"equal": "equal", "not_equal": "not_equal", "less": "greater", "less_equal": "greater_equal"}
_COMPARISONS = _MIRRORED | {mirrored: label for label, mirrored in _MIRRORED.items()}
_NUMBERS = (bool, int, float, np.bool_, np.integer, np.floating)


def arguments(layer: Blockwise) -> list[tuple[Any, tuple[str, ...] | None]]:
    """The task's positional arguments, each an array's name with its indices, or a value with None."""
    try:
        return [layer.indices[int(arg.key.removeprefix("__dask_blockwise__"))] for arg in layer.task.args]
    except (AttributeError, ValueError, IndexError):
        raise UnsupportedError("it is not a recognised operation") from None


def read_elementwise(layers: Layers, name: str) -> Reading | None:
    layer = layers.layers[name]
    function, keywords = layer.task.func, dict(layer.task.kwargs)
    enforced = function is enforce_dtype
    if enforced:
        function = keywords.pop("enforce_dtype_function")
        del keywords["enforce_dtype"]
    if (label := name_of_function(function)) is None:
        return None
    if keywords.keys() - _KEYWORDS.get(label, set()):
        raise UnsupportedError(f"{label} is called with {', '.join(keywords)}")
    args, declared = arguments(layer), layers.describe(name).dtype
    labels = [_broadcast_labels(layers, name, *arg) for arg in args if arg[1] is not None]
    values = [np.dtype(layers.describe(arg).dtype) if indices is not None else _number(arg) for arg, indices in args]
    if label == "round":
        values.append(_number(keywords.get("decimals", 0)))
    if function is operator.pow and type(values[1]) is int and values[1] == 2 and declared == "int8":
        label, function, values = "square", np.square, values[:1]  # as NumPy takes it, also for booleans
    dtypes, result = _resolve(label, function, values, keywords)
    if result != declared and not enforced:
        raise UnsupportedError(f"it declares dtype {declared} but makes {result}")

    def build(expressions: Expressions, refs: list[Ref]) -> Ref:
        arrays = iter([ref.relabel(new) for ref, new in zip(refs, labels, strict=True)])
        operands = [next(arrays) if isinstance(value, np.dtype) else value for value in values]
        made = _build(expressions, label, operands, dtypes, result)
        return expressions.cast(made, result, declared)

    jumps = Call(label, ()).function.jumps or (label == "cast" and "float" in dtypes[0] and "float" not in declared)
    inputs = tuple(arg for arg, indices in args if indices is not None)
    return Reading(inputs, build, jumps=jumps, typed_by_dask=function is sqrt, hides=True)  # the last step of `std`


def name_of_function(function: Any) -> str | None:
    try:
        function = _UFUNCS.get(function, function)
        if function in _OTHERS:
            return _OTHERS[function]
    except TypeError:  # an unhashable callable
        return None
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and function.signature is None
    name = getattr(function, "__name__", "")
    for prefix, module in (("", np), ("special.", sys.modules.get("scipy.special"))):
        if (is_ufunc or prefix + name in FUNCTIONS) and getattr(module, name, None) is function:
            return prefix + name
    return None


def _number(value: Any) -> Any:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if value is not None and not isinstance(value, _NUMBERS):
        raise UnsupportedError(f"it has an argument of type {type(value).__name__}")
    return value


def _broadcast_labels(layers: Layers, name: str, operand: str, indices: Any) -> list[int]:
    """The result's axis for each of the operand's, if the blocks really meet as NumPy would have them."""
    result, described = layers.describe(name), layers.describe(operand)
    if described.axes and (result.flat or described.flat):
        if (described.shape, described.filters) != (result.shape, result.filters) or not (
            result.flat and described.flat
        ):
            raise UnsupportedError("it combines a raveled array with another kind")
        return list(range(len(result.shape)))
    if result.flat:
        return []
    first = len(result.shape) - len(indices)
    lined_up = tuple(indices) == tuple(layers.layers[name].output_indices[first:]) and all(
        described.line(axis) in (FilteredAxis((1,)), result.line(first + axis)) for axis in range(len(indices))
    )
    if first < 0 or not lined_up:
        raise UnsupportedError("its blocks do not line up as in broadcasting")
    return list(range(first, len(result.shape)))


def _resolve(label: str, function: Any, values: list[Any], keywords: dict[str, Any]) -> tuple[list[str], str]:
    """The dtypes that NumPy casts the arguments to, and that of its result."""
    try:
        if label == "cast":
            dtypes = [*values, np.dtype(keywords["astype_dtype"])]
        elif label == "round":
            dtypes = [values[0], np.dtype("int64"), np.round(np.zeros(1, values[0])).dtype]
        elif label == "nan_to_num":
            dtypes = [values[0]] * (len(values) + 1)
        elif label == "where":
            dtypes = [np.dtype(bool), *[np.result_type(values[1], values[2])] * 3]
        elif label == "clip":
            dtypes = [np.result_type(*(value for value in values if value is not None))] * 4
        elif not isinstance(_UFUNCS.get(function, function), np.ufunc):
            trial = function(*(np.empty(0, value) if isinstance(value, np.dtype) else value for value in values))
            dtypes = [trial.dtype] * (len(values) + 1)
        else:
            kinds: Any = (v if isinstance(v, np.dtype) else type(v) if type(v) in (int, float) else np.dtype(type(v))
                     for v in values)  # fmt: skip
            dtypes = list(_loop(_UFUNCS.get(function, function), *kinds))
        for value, dtype in zip(values, dtypes[:-1], strict=True):
            if type(value) is int:
                dtype.type(value)  # raises if it does not fit
        *arguments, result = (DTYPES[dtype] for dtype in dtypes)
    except (TypeError, ValueError, KeyError, IndexError, OverflowError):
        raise UnsupportedError(f"{label} is not supported on these arguments") from None
    return arguments, result


@lru_cache(maxsize=1024, typed=True)
def _loop(ufunc: np.ufunc, *kinds: Any) -> tuple[np.dtype, ...]:
    return ufunc.resolve_dtypes((*kinds, None))


def _ring(expressions: Expressions, result: str) -> str | None:
    """The dtype in which arithmetic with this result is algebra, if it is."""
    return None if expressions.ordered and result.startswith("float") else arithmetic_dtype(result)


def _build(expressions: Expressions, label: str, values: list[Any], dtypes: list[str], result: str) -> Ref:
    if label == "nan_to_num":
        return _nan_to_num(expressions, result, *values)
    ring = _ring(expressions, result)
    if expressions.ordered and label == "power" and isinstance(values[0], Ref) and result.startswith("float"):
        # As NumPy computes these powers.
        if (short := {2: "square", -1: "reciprocal"}.get(values[1])) is not None:
            label, values, dtypes = short, values[:1], dtypes[:1]
    elif label == "square" and ring:
        label, values, dtypes = "power", [values[0], 2], [dtypes[0]] * 2
    if label == "power" and isinstance(values[0], Ref) and not isinstance(values[1], Ref):
        lowest = -POWER_LIMIT if ring == FLOAT else 0
        if ring and values[1] in range(lowest, POWER_LIMIT + 1):
            return expressions.power(values[0], int(values[1]), ring)
        if values[1] == 0.5:
            label, values, dtypes = "sqrt", values[:1], dtypes[:1]
    if label == "where" and (cleaned := _without_nan(expressions, values, result)):
        return cleaned
    refs = [
        value if value is None or isinstance(value, Ref) else expressions.scalar(value, dtype)
        for value, dtype in zip(values, dtypes, strict=True)
    ]
    return _operation(expressions, label, refs, dtypes, result)


def _without_nan(e: Expressions, values: list[Any], result: str) -> Ref | None:
    """Rewrites any spelling of `where(isnan(x), 0, x)` as the one that the search knows."""
    test, zero, x = values
    while isinstance(test, Ref) and getattr((node := e.nodes[test.node]).attr, "name", "") == "logical_not":
        test, zero, x = node.operands[0].relabel(test.labels), x, zero
    zero = e.constant(zero) if isinstance(zero, Ref) else zero
    if not (isinstance(x, Ref) and isinstance(test, Ref) and result == FLOAT and zero == 0 and not np.signbit(zero)):
        return None
    node = e.nodes[test.node]
    if getattr(node.attr, "name", "") != "isnan" or node.operands[0].relabel(test.labels) != x:
        return None
    return nan_as_zero(e, x)


def _nan_to_num(
    e: Expressions, dtype: str, x: Ref, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Ref:
    if "float" not in dtype:
        return x

    def replaced(x: Ref, test: Ref, value: Any) -> Ref:
        value = value if isinstance(value, Ref) else e.scalar(value, dtype)
        return e.function("where", (test, value, x), ("bool", dtype, dtype), dtype)

    x = relaxed(e, x) if nan == 0 else x
    result, largest = replaced(x, e.function("isnan", (x,), (dtype,), "bool"), nan), np.finfo(dtype).max
    for infinity, given in ((np.inf, posinf), (-np.inf, neginf)):
        is_hit = e.function("equal", (x, e.scalar(infinity, dtype)), (dtype, dtype), "bool")
        result = replaced(result, is_hit, np.sign(infinity) * largest if given is None else given)
    return result


def _beside_extreme(e: Expressions, label: str, refs: list[Ref]) -> Ref | None:
    """A comparison of an array with its own extreme."""
    for (x, extreme), test in ((refs, label), (refs[::-1], _COMPARISONS[label])):
        if e.is_extreme_of_sums(x, extreme):
            test = test if e.nodes[extreme.node].attr in ("maximum", "fmax") else _COMPARISONS[test]
            hit = e.is_extreme(x, extreme)
            if test in ("equal", "greater_equal"):
                return hit
            written = e.function(label, refs, (FLOAT, FLOAT), "bool")
            if test == "less_equal":
                return e.function("logical_or", (written, hit), ("bool", "bool"), "bool")
            return e.function("greater", (written, hit), ("bool", "bool"), "bool")
    return None


def _root_of_outer_product(e: Expressions, product: Ref) -> Ref | None:
    """sqrt(u[i] * v[j]) = sqrt(u[i]) * sqrt(v[j]) if no factor can be negative. Sums can then move past each."""
    factors, pending = list[Ref](), [product]
    while pending:
        node = e.nodes[(ref := pending.pop()).node]
        if node.op == "mul" and node.dtype == FLOAT and len(ref.labels) == len(product.labels) > 1:
            pending += [operand.relabel(ref.labels) for operand in node.operands]
        else:
            factors.append(ref)
    if e.rational or not all(len(ref.labels) < len(product.labels) and is_never_negative(e, ref) for ref in factors):
        return None
    factors.sort(key=lambda ref: (len(ref.labels), ref.labels))
    return reduce(e.mul, (e.function("sqrt", (ref,), (FLOAT,), FLOAT) for ref in factors))


def _operation(expressions: Expressions, label: str, refs: list[Any], dtypes: list[str], result: str) -> Ref:
    ring = _ring(expressions, result)
    if label in _COMPARISONS and (made := _beside_extreme(expressions, label, refs)):
        return made
    if strict := strict_product(expressions, label, refs, result):
        return strict
    match label:
        case "add" if ring:
            return expressions.add(refs[0], refs[1], ring)
        case "subtract" if ring:
            return expressions.add(refs[0], expressions.scale(-1, refs[1], ring), ring)
        case "multiply" if ring:
            return expressions.mul(refs[0], refs[1], ring)
        case "negative" if ring:
            return expressions.scale(-1, refs[0], ring)
        case "divide" if ring == FLOAT:
            return expressions.mul(refs[0], expressions.reciprocal(refs[1]))
        case "sqrt" if ring == FLOAT and (root := _root_of_outer_product(expressions, refs[0])):
            return root
        case "invert" if result == "bool":
            label = "logical_not"
        case "positive" | "conjugate" if dtypes[0] == result:
            return refs[0]
        case "cast":
            return expressions.cast(refs[0], dtypes[0], result)
        case "clip":
            clipped = refs[0]
            for bound, limit in zip(("maximum", "minimum"), refs[1:], strict=True):
                clipped = (
                    clipped if limit is None else expressions.function(bound, (clipped, limit), dtypes[:2], result)
                )
            return clipped
    return expressions.function(label, refs, dtypes, result)
