"""Runs a model's steps, through the optimizer or on stock Dask.

What changes from one iteration to the next comes back to the client as NumPy arrays. So the graph does
not grow with the iterations, and a lost worker costs one step at most.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import Array

from ..api import compute as api
from ..api.enabled import suspended
from ..runtime.chunks import to_numpy
from ..tracing import Unchanging, function

Step = Callable[..., Any]
_traced = cache(function)


class Engine:
    def __init__(self, optimize: bool) -> None:
        self.optimize = optimize

    def compute(self, step: Step, X: Array, *arguments: Any) -> Any:
        """The step's results as NumPy arrays."""
        with _quietly():
            results = self._build(step, X, arguments)
            return self._gather(results) if isinstance(results, tuple) else self._gather((results,))[0]

    def keep_first(self, step: Step, X: Array, *arguments: Any) -> tuple[Any, ...]:
        """The step's first result stays where it was made. The others come back as NumPy arrays."""
        with _quietly():
            kept, *rest = dask.persist(*self._build(step, X, arguments), optimize_graph=not self.optimize)
            return kept, *self._gather(tuple(rest))

    def rows(self, values: np.ndarray, X: Array) -> Array:
        """One value for each row of X, cut as X is."""
        return place(da.from_array(values, chunks=(X.chunks[0], *values.shape[1:]), name=False))

    def _build(self, step: Step, X: Array, arguments: tuple[Any, ...]) -> Any:
        if self.optimize:
            return _traced(step)(X, *(a.view(Unchanging) if isinstance(a, np.ndarray) else a for a in arguments))
        return step(X, *(_cut_like(X, value) if isinstance(value, np.ndarray) else value for value in arguments))

    def _gather(self, results: tuple[Array, ...]) -> tuple[np.ndarray, ...]:
        values = api.compute(*results) if self.optimize else dask.compute(*results)
        return tuple(map(to_numpy, values))


def place(array: Array) -> Array:
    """Persists the array. Sent within a graph, and not scattered, it can be restored if a worker dies."""
    with _quietly():
        return api.persist(array)[0]


@contextmanager
def _quietly() -> Iterator[None]:
    with suspended(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def _cut_like(X: Array, value: np.ndarray) -> Array:
    """Chunks that meet X's, as someone who writes for stock Dask would choose them."""
    along = dict(zip(X.shape[::-1], X.chunks[::-1], strict=True))
    return da.from_array(value, chunks=tuple(along.get(n, (n,)) for n in value.shape), name=False)
