"""pandas' objects in a loss. They stay as they are until they meet a Dask array. The result keeps their labels.

A labelled result is reduced as pandas would do it. Whatever pandas would first align is refused.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import dask.array as da
import numpy as np
import pandas as pd
from dask.array.core import Array

from ...compat.dask_internals import become, snapshot
from ...exceptions import TracingError
from .agreement import Operation, kind_of
from .arrays import ARITHMETIC, COMPARISONS, method
from .operations import Varying, is_pandas, operate, standing_for

_REDUCTIONS = {"sum", "mean", "prod", "max", "min", "var", "std", "argmax", "argmin"}
_ALIASES = {"amax": "max", "amin": "min"}
_AXES = {"index": 0, "rows": 0, "columns": 1}


class Labelled(Varying):
    """A Dask array where the plain loss has a Series or a DataFrame."""

    axes: list[pd.Index]

    @property
    def values(self) -> Array:
        return standing_for(np.ndarray, self)

    def to_numpy(self) -> Array:
        return self.values

    def abs(self) -> Any:
        return abs(self)

    def pow(self, exponent: Any) -> Any:
        return self**exponent

    def __setitem__(self, index: Any, value: Any) -> None:
        _refuse("assigns into")

    def __iter__(self) -> Any:
        return iter(self.values if self.ndim == 1 else self.axes[1])


class _Series(pd.Series):
    _constructor = property(lambda _: _Series)
    _constructor_expanddim = property(lambda _: _Frame)


class _Frame(pd.DataFrame):
    _constructor = property(lambda _: _Frame)
    _constructor_sliced = _Series


def as_argument(table: Any) -> Any:
    """The table in a type that leaves an operator to us if the other operand is a Dask array."""
    if type(table) not in (pd.Series, pd.DataFrame):
        return table
    return _Series(table) if table.ndim == 1 else _Frame(table)


def labelled_like(table: Any, array: Array) -> Labelled:
    return _labelled(array, table.axes)


def numbers_of(table: Any) -> np.ndarray:
    values = table.to_numpy()
    if values.dtype.kind in "biuf":
        return values
    dtypes = table.dtypes.items() if table.ndim == 2 else [(table.name, table.dtype)]
    if others := [name for name, dtype in dtypes if not pd.api.types.is_numeric_dtype(dtype)]:
        raise TypeError(f"The loss computes with the column {others[0]!r}, which does not hold numbers")
    return table.to_numpy(float, na_value=np.nan)


def answered(operation: Operation) -> Any:
    """The result of an operation on a labelled array, or None if its values are NumPy's."""
    name, args, first = operation.name, operation.args, operation.args[0] if operation.args else None
    name, is_method = _ALIASES.get(name, name), _is_method(operation)
    if isinstance(first, Labelled) and name in _REDUCTIONS and not operation.is_elementwise:
        # NumPy's function calls the method, with its own defaults.
        defaults: dict[str, Any] = {} if is_method else {"axis": None, "ddof": 0}
        given = dict(zip(["axis"], args[1:], strict=False)) | operation.options
        if len(args) > 2 or given.keys() - {"axis", "ddof"}:
            _refuse(f"gives these arguments to `{name}` of")
        if name.startswith("arg") and first.ndim > 1:
            _refuse(f"uses `{name}` on")
        return _reduced(first, name, **defaults | given)
    if isinstance(first, Labelled) and name == "getitem":
        return _selected(first, args[1])
    if isinstance(first, Labelled) and name in ("T", "transpose") and len(args) == 1:
        return _labelled(snapshot(first).T, first.axes[::-1])
    if isinstance(first, Labelled) and is_method and not (_is_product(operation) or _is_cellwise(operation)):
        _refuse(f"uses `{name}` on")
    return None


def relabelled(operation: Operation, result: Any) -> Any:
    """The result of an operation on the `unlabelled` operands, with the labels that pandas would give it."""
    tables, first = list(filter(_is_table, operation.args)), next(iter(operation.args), None)
    is_dasks = isinstance(first, Array) and not _is_table(first) and kind_of(first) is Array
    if is_dasks or not tables or not isinstance(result, Array):
        return result
    if _is_product(operation):
        axes = _axes_of_product(*operation.args)
    else:
        axes = _common_axes(tables, result) if _is_cellwise(operation) else []
    return _labelled(result, axes) if axes else result


def _is_method(operation: Operation) -> bool:
    return getattr(Array, operation.name, None) is operation.function or operation.name == "T"


def _is_product(operation: Operation) -> bool:
    return operation.name == "matmul" or (operation.name == "dot" and _is_method(operation))


def _is_cellwise(operation: Operation) -> bool:
    return operation.is_elementwise or operation.name in ("clip", "astype", "round", "copy")


def _is_table(value: Any) -> bool:
    return is_pandas(value) or type(value) is Labelled


def _labelled(array: Array, axes: list[pd.Index]) -> Labelled:
    made: Any = become(object.__new__(Labelled), array)
    made.axes = list(axes)
    return made


def unlabelled(value: Any) -> Any:
    return numbers_of(value) if is_pandas(value) else value.values if type(value) is Labelled else value


def _common_axes(tables: list[Any], result: Array) -> list[pd.Index]:
    """A Series meets a frame's columns, as a vector does."""
    axes = max((table.axes for table in tables), key=len)
    for table in tables:
        for labels, others in zip(table.axes[::-1], axes[::-1], strict=False):
            _check_aligned(labels, others)
    if result.shape != tuple(map(len, axes)):
        _refuse(f"broadcasts to the shape {result.shape}")
    return axes


def _axes_of_product(left: Any, right: Any) -> list[pd.Index]:
    if _is_table(left) and _is_table(right):
        _check_aligned(left.axes[-1], right.axes[0])
    elif (left if _is_table(left) else right).ndim == 1:  # which gives NumPy's
        return []
    rows, columns = (
        side.axes if _is_table(side) else list(map(pd.RangeIndex, np.shape(side))) for side in (left, right)
    )
    return [*rows[:-1], *columns[1:]]


def _check_aligned(labels: pd.Index, others: pd.Index) -> None:
    if not labels.equals(others):
        raise TracingError(
            "The loss combines pandas objects whose labels differ, or are in another order. "
            "Align them first, or use `.to_numpy()` to pair them by position."
        )


def _reduced(x: Labelled, name: str, axis: Any = 0, ddof: int = 1) -> Any:
    """pandas skips every NaN, also one that the loss has made."""
    axis = _AXES.get(axis, axis)
    options = {"ddof": ddof} if name in ("var", "std") else {}
    result = getattr(da, f"nan{name}")(snapshot(x), axis=axis, **options)
    if not result.ndim:
        return standing_for(result.dtype.type, result)
    return _labelled(result, [x.axes[1 - axis % 2]])


def _selected(x: Labelled, key: Any) -> Any:
    """The items that a key selects. pandas itself says which positions the key means."""
    if x.ndim > 1 or isinstance(key, Array):
        _refuse("selects from")
    found = pd.Series(np.arange(len(x)), x.axes[0])[key]
    if not isinstance(found, pd.Series):
        return standing_for(x.dtype.type, snapshot(x)[int(found)])
    return _labelled(snapshot(x)[found.to_numpy()], found.axes)


def _refuse(action: str) -> NoReturn:
    raise TracingError(
        f"The loss {action} a result that pandas would make a Series or a DataFrame. Call `.to_numpy()` on it first."
    )


def _operator(inherited: Callable[..., Any], deferred: Callable[..., Any]) -> Callable[..., Any]:
    def either(table: Any, other: Any) -> Any:
        return deferred(table, other) if isinstance(other, Array) else inherited(table, other)

    return either


for _kind in (_Series, _Frame):
    for _name in {*ARITHMETIC, *COMPARISONS, "matmul"} - {"lshift", "rshift"}:
        _method = method(partial(operate, _name), _name)
        setattr(_kind, f"__{_name}__", _operator(getattr(_kind, f"__{_name}__"), _method))
    _kind.dot = _operator(_kind.dot, method(partial(operate, "matmul"), "matmul"))
