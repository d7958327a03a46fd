"""The third answer: a benchmark's source in plain NumPy, on a densified corner. It tells which side is wrong."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import dask
import numpy as np
from dask.array.core import Array

from ..api.checking import relative_error
from ..compat.dask_internals import meta_of
from ..io.arrays import as_rows
from ..models.base import Model
from ..runtime.chunks import is_sparse, to_numpy
from .answers import answer_of
from .cases import Case, arrays_of, outcome

# Where a source makes a Dask array all the same, that runs here, and is not optimized.
_PLAIN = {"scheduler": "sync", "spores.optimize": False}


def wrong_sides(case: Case, corner: Any, answers: dict[str, list[Any]]) -> list[str] | None:
    """The sides whose answers on the corner are not NumPy's. None if NumPy has no answer."""
    try:
        expected = third_answer(case, corner)
    except Exception:  # a user's source may need more than NumPy's arrays offer, such as `map_blocks`
        return None
    if all(np.isnan(answer).all() for answer in expected) or any(len(a) != len(expected) for a in answers.values()):
        return None
    return [side for side, values in answers.items() if not all(_agree(values, expected, case.tolerance))]


def third_answer(case: Case, corner: Any) -> list[np.ndarray]:
    dense: Any = _Densified(corner)
    fit = case.fit and case.fit(dense)
    # The runner is that of all models, since one may be built of others.
    with dask.config.set(_PLAIN), mock.patch.object(Model, "_runner", _NumPyRunner):
        if fit:
            return outcome(*fit)
        with np.errstate(all="ignore"):
            return list(map(to_numpy, answer_of(dask.compute(*arrays_of(case.expression, dense)))))


def _agree(values: list[Any], expected: list[np.ndarray], tolerance: float) -> Any:
    """Whether the values agree with NumPy's. NumPy's NaNs judge nobody: to the optimizer an absent entry is an exact
    zero, also over 0."""
    for value, right in zip(map(to_numpy, values), expected, strict=True):
        yield value.shape == right.shape and relative_error(np.where(np.isnan(right), right, value), right) <= tolerance


def _dense(X: Any) -> np.ndarray:
    return to_numpy(dask.compute(X)[0])


class _Densified:
    """The operands, with a NumPy array for each Dask array."""

    def __init__(self, operands: Any) -> None:
        self._operands = operands
        self._scheduler = dask.config.get("scheduler", None)  # which has the chunks

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._operands, name)
        if isinstance(value, Array):
            with dask.config.set(scheduler=self._scheduler):
                value = as_rows(value).toarray() if value.ndim == 2 and is_sparse(meta_of(value)) else _dense(value)
        setattr(self, name, value)
        return value


class _NumPyRunner:
    """A runner like `solvers.runners.Runner`, which calls a model's steps on NumPy arrays."""

    optimize = False

    def __init__(self, optimize: bool) -> None:
        pass

    def compute(self, step: Any, X: Array, *arguments: Any) -> Any:
        return step(_dense(X), *arguments)

    def keep_first(self, step: Any, X: Array, *arguments: Any, count: int = 1) -> Any:
        return self.compute(step, X, *arguments)

    def record(self, step: Any, X: Array, *arguments: Any, kept: int = 0) -> Any:
        return self.compute(step, X, *arguments)

    def spread(self, values: np.ndarray) -> np.ndarray:
        return values

    as_dask = spread

    def sharded_as_tasks(self, X: Array) -> Array:
        return X

    def for_dense_sums(self, X: Array) -> Array:
        return X

    def transposed(self, X: Array) -> np.ndarray:
        return _dense(X).T

    def iterate(self, step: Any, state: tuple[Any, ...], X: Array, *arguments: Any) -> Iterator[Any]:
        dense = _dense(X)
        while True:
            state = dask.compute(*step(*state, dense, *arguments))
            yield state

    def rows(self, values: np.ndarray, X: Array) -> np.ndarray:
        return values
