"""pandas' objects in a loss. They stay as they are until they meet what varies. The result keeps their labels.

A labelled result is reduced as pandas would do it. Whatever pandas would first align is refused.
"""

import operator
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import dask.array as da
import numpy as np

from ..exceptions import TracingError
from .lazy import Lazy, applied, is_remote, lazy_of, on_tables
from .specs import spec
from .spellings import COMPARISONS, OPERATORS, UNARY, Function, attribute, method
from .tape import Cell
from .trees import mapped

_REDUCTIONS = {"sum", "mean", "prod", "max", "min", "var", "std", "argmax", "argmin"}
_ALIASES = {"amax": "max", "amin": "min"}
_AXES = {"index": 0, "rows": 0, "columns": 1}
_CELLWISE = {*OPERATORS.values(), np.clip, np.round, *map(method, ("clip", "astype", "round", "copy"))}


class Labelled:
    """A lazy array where the plain loss has a Series or a DataFrame."""

    __pandas_priority__ = 6000

    def __init__(self, values: Any, axes: list[Any]) -> None:
        self.values, self.axes = values, list(axes)
        self.shape, self.ndim, self.size, self.dtype = values.shape, values.ndim, values.size, values.dtype

    @property
    def T(self) -> "Labelled":
        return Labelled(self.values.T, self.axes[::-1])

    def transpose(self) -> "Labelled":
        return self.T

    def to_numpy(self) -> Any:
        return self.values

    def abs(self) -> Any:
        return _applied(operator.abs, (self,), {})

    def pow(self, exponent: Any) -> Any:
        return _applied(operator.pow, (self, exponent), {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _REDUCTIONS and name != "dot" and method(name) not in _CELLWISE:
            _refuse(f"uses `{name}` on")
        return lambda *args, **options: _applied(method(name), (self, *args), options)

    def __getitem__(self, key: Any) -> Any:
        """The items that a key selects. pandas itself says which positions the key means."""
        if self.ndim > 1 or type(key) in (Lazy, Labelled):
            _refuse("selects from")
        found = sys.modules["pandas"].Series(np.arange(len(self)), self.axes[0])[key]
        return Labelled(self.values[found.to_numpy()], found.axes) if is_table(found) else self.values[int(found)]

    def __setitem__(self, index: Any, value: Any) -> None:
        _refuse("assigns into")

    def __len__(self) -> int:
        return len(self.axes[0])

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values if self.ndim == 1 else self.axes[1])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, how: str, *args: Any, **options: Any) -> Any:
        return _applied(ufunc if how == "__call__" else getattr(ufunc, how), args, options)

    def __array_function__(self, function: Function, types: Any, args: Any, options: Any) -> Any:
        return _applied(function, args, options)


def is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return type(value) is Labelled or (pandas is not None and issubclass(type(value), pandas.Series | pandas.DataFrame))


def _unlabelled(value: Any) -> Any:
    if not is_table(value):
        return value
    values = value.to_numpy()
    if values.dtype.kind in "biuf":
        return values
    dtypes = value.dtypes.items() if value.ndim == 2 else [(value.name, value.dtype)]
    if others := [name for name, dtype in dtypes if not sys.modules["pandas"].api.types.is_numeric_dtype(dtype)]:
        raise TypeError(f"The loss computes with the column {others[0]!r}, which does not hold numbers")
    return value.to_numpy(float, na_value=np.nan)


def _applied(function: Function, args: Any, options: Any) -> Any:
    """The result of a call in which a table meets what varies, and otherwise None."""
    found: list[Any] = []
    mapped(found.append, (args, options))
    if not any(map(is_table, found)) or not any(type(x) is Labelled or is_remote(x) for x in found):
        return None
    name = _ALIASES.get(function.__name__, function.__name__)
    if args and type(args[0]) is Labelled and name in _REDUCTIONS:
        return _reduced(name, function is method(name), args, options)
    if args and type(args[0]) is Labelled and function in (np.transpose, attribute("T")):
        return args[0].T
    result = applied(function, mapped(_unlabelled, args), mapped(_unlabelled, options))
    tables = list(filter(is_table, args))
    if not tables or type(result) is not Lazy or (type(args[0]) is Lazy and args[0]._cell.spec.is_dask):
        return result
    if function in (operator.matmul, np.matmul, method("dot")):
        axes = _axes_of_product(*args)
    else:
        axes = _common_axes(tables, result) if function in _CELLWISE or type(function) is np.ufunc else []
    return Labelled(result, axes) if axes else result


def _common_axes(tables: list[Any], result: Any) -> list[Any]:
    """A Series meets a frame's columns, as a vector does."""
    axes = max((table.axes for table in tables), key=len)
    for table in tables:
        for labels, others in zip(table.axes[::-1], axes[::-1], strict=False):
            _check_aligned(labels, others)
    if result.shape != tuple(map(len, axes)):
        _refuse(f"broadcasts to the shape {result.shape}")
    return axes  # type: ignore[no-any-return]


def _axes_of_product(left: Any, right: Any) -> list[Any]:
    if is_table(left) and is_table(right):
        _check_aligned(left.axes[-1], right.axes[0])
    elif (left if is_table(left) else right).ndim == 1:  # which gives NumPy's
        return []
    numbered = sys.modules["pandas"].RangeIndex
    rows, columns = (side.axes if is_table(side) else list(map(numbered, side.shape)) for side in (left, right))
    return [*rows[:-1], *columns[1:]]


def _check_aligned(labels: Any, others: Any) -> None:
    if not labels.equals(others):
        raise TracingError(
            "The loss combines pandas objects whose labels differ, or are in another order. "
            "Align them first, or use `.to_numpy()` to pair them by position."
        )


def _reduced(name: str, is_method: bool, args: Any, options: Any) -> Any:
    """pandas skips every NaN, also one that the loss has made. NumPy's function calls the method, with its defaults."""
    x, given = args[0], dict(zip(["axis"], args[1:], strict=False)) | options
    if len(args) > 2 or given.keys() - {"axis", "ddof"}:
        _refuse(f"gives these arguments to `{name}` of")
    if name.startswith("arg") and x.ndim > 1:
        _refuse(f"uses `{name}` on")
    axis = given.get("axis", 0 if is_method else None)
    axis, spread = _AXES.get(axis, axis), {"ddof": given.get("ddof", int(is_method))} if name in ("var", "std") else {}
    cell = applied(getattr(da, f"nan{name}"), (x.values,), {"axis": axis, **spread})._cell
    shape, dtype = cell.spec.shape, cell.spec.dtype
    result = lazy_of(Cell(cell.tape, spec(np.ndarray if shape else dtype.type, shape, dtype, "C", None), cell.node))
    return Labelled(result, [x.axes[1 - axis % 2]]) if shape else result


def _refuse(action: str) -> NoReturn:
    raise TracingError(
        f"The loss {action} a result that pandas would make a Series or a DataFrame. Call `.to_numpy()` on it first."
    )


def _operator(function: Function, order: int) -> Any:
    return lambda *args: _applied(function, args[::order], {})


on_tables.append(_applied)
for _name, _function in {**OPERATORS, "matmul": operator.matmul}.items():
    setattr(Labelled, f"__{_name}__", _operator(_function, 1))
    if _name not in (*COMPARISONS, *UNARY):
        setattr(Labelled, f"__r{_name}__", _operator(_function, -1))
