"""A solver's vectors: NumPy's arrays, or on a cluster several remote arrays that count as one."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..execute.remote.arrays import RemoteArray, read


class Parts(NDArrayOperatorsMixin):
    """Arrays of any shapes as one vector, which NumPy's elementwise functions, `where` and `vdot` take."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self.parts = tuple(parts)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        return type(self)(self._mapped(ufunc, operands))

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        if function is np.where:
            return type(self)(self._mapped(np.where, operands))
        if function is np.vdot:
            return functools.reduce(operator.add, self._mapped(np.vdot, operands))
        return NotImplemented

    def max(self) -> Any:
        return functools.reduce(np.maximum, [part.max() for part in self.parts])

    def min(self) -> Any:
        return functools.reduce(np.minimum, [part.min() for part in self.parts])

    def any(self) -> Any:
        return functools.reduce(np.logical_or, [part.any() for part in self.parts])

    def all(self) -> Any:
        return functools.reduce(np.logical_and, [part.all() for part in self.parts])

    def _mapped(self, function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        return list(map(function, *map(self._parts_of, operands)))

    def _parts_of(self, operand: Any) -> Sequence[Any]:
        return operand.parts if isinstance(operand, Parts) else [operand] * len(self.parts)


class Stacked(Parts):
    """A linear model's coefficients with its intercept as a last row. `[:-1]` and `[-1]` give the two."""

    def __getitem__(self, index: Any) -> Any:
        return self.parts[[slice(-1), -1].index(index)]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(stacked(*read(*self.parts)), dtype)

    @property
    def ndim(self) -> int:
        return self[:-1].ndim

    @property
    def size(self) -> int:
        return self[:-1].size + self[-1].size

    def astype(self, dtype: Any, copy: bool = False) -> "Stacked":
        return Stacked(part.astype(dtype) for part in self.parts)

    def mean(self, axis: int, keepdims: bool) -> "Stacked":
        """The means along an axis that is counted from the end."""
        return Stacked(part.mean(axis, keepdims=keepdims) for part in self.parts)

    def _parts_of(self, operand: Any) -> Sequence[Any]:
        is_whole = isinstance(operand, np.ndarray) and operand.ndim == self.ndim
        return (operand[:-1], operand[-1]) if is_whole else super()._parts_of(operand)


_REMOTE = RemoteArray, Parts


def stacked(coef: Any, intercept: Any) -> Any:
    """The coefficients with the intercept as a last row."""
    if is_remote(coef) or (is_remote(intercept) and intercept.thunks):
        return Stacked([coef, intercept if is_remote(intercept) else np.asarray(intercept)])
    return np.concatenate([coef, [np.asarray(intercept)]])


def is_remote(value: Any) -> bool:
    """Whether work on the value is only recorded. It then pays to record more before a number is read."""
    return isinstance(value, _REMOTE)
