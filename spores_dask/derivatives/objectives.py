"""A loss as a function of one vector, which is NumPy's, or a list of arrays on a cluster."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import Array

from ..api.compute import compute, optimize
from ..cluster.connections import current_client
from ..cluster.placement import is_data, kept
from ..compat.dask_internals import snapshot
from ..io.arrays import asarray
from ..runtime.chunks import is_sparse, to_numpy
from ..tracing import function
from ..tracing.arguments import is_array
from ..tracing.eager import eager
from ..tracing.trees import Structure, flatten, paths, unflatten
from .gradients import grad, has_pattern, parameters, value_and_grad

CLIENT_BYTES = 2**25  # of parameters. SciPy holds some 30 copies, and each evaluation sends them to the workers.


class Point(NamedTuple):
    x: Any
    value: float
    gradient: Any
    norm: float  # of the gradient


def objective_of(loss: Callable[..., Any], start: Any, args: Sequence[Any]) -> "Objective":
    if not callable(loss):
        raise TypeError(f"minimize needs a callable loss, but was given {type(loss).__name__}")
    arrays, structure = parameters(start, "start")
    if not arrays or any(map(has_pattern, arrays)):
        raise TypeError("start must hold at least one array or float, and no sparse array")
    is_large = current_client() is not None and 8 * sum(own.size for own in arrays) > CLIENT_BYTES
    return (OnWorkers if is_large else Objective)(loss, arrays, structure, tuple(args))


def _held(value: Any) -> Any:
    """Data is computed or sent once. Indices stay NumPy's, which is all that `vindex` takes."""
    if not is_array(value) or (isinstance(value, np.ndarray) and value.dtype.kind != "f"):
        return value
    array = asarray(value)
    is_huge = not is_sparse(value) and array.ndim > 1 and array.size > 1000 * max(array.shape)
    return array if is_huge or is_data(array.dask, array.name, current_client() is not None) else _kept([array])[0]


def _kept(arrays: Sequence[Array]) -> list[Array]:
    return kept(optimize(*arrays))


def _inner(a: Sequence[Any], b: Sequence[Any]) -> Any:
    return sum((x * y).sum() for x, y in zip(a, b, strict=True))


class Objective:
    """In float64, whatever the dtypes of the start."""

    def __init__(
        self, loss: Callable[..., Any], start: list[Array], structure: Structure, args: tuple[Any, ...]
    ) -> None:
        self._like, self._structure = start, structure
        self.evaluations = self.products = 0

        given, around = flatten(args, is_array)
        held = list(map(_held, given))
        kinds = list(map(type, given))  # what is in memory keeps NumPy's and SciPy's meaning

        def of_leaves(leaves: list[Array]) -> Any:
            recording, pairs = getattr(leaves[0], "recording", None), zip(held, kinds, strict=True)
            data = [eager(own, recording, kind) if recording and type(own) is not kind else own for own, kind in pairs]
            return loss(unflatten(structure, leaves), *unflatten(around, data))

        def slope(leaves: list[Array], direction: list[Array]) -> Any:
            return _inner(grad(of_leaves)(leaves), direction)

        self._both, self._product = function(value_and_grad(of_leaves)), function(grad(slope))
        self.start = self._vector([own.astype(float) for own in start])

    def at(self, x: Any) -> Point:
        self.evaluations += 1
        value, gradient = compute(*self._both(self._leaves(x)))
        gradient = np.concatenate(gradient, axis=None)
        return Point(x, float(to_numpy(value)), gradient, float(np.linalg.norm(gradient)))

    def hessian_times(self, x: Any, direction: Any) -> Any:
        self.products += 1
        return self._vector(self._product(self._leaves(x), self._leaves(direction)))

    def shaped(self, x: Any) -> Any:
        pairs = zip(self._leaves(x), self._like, strict=True)
        return unflatten(self._structure, [own.astype(like.dtype)[()] for own, like in pairs])

    def dot(self, a: Any, b: Any) -> float:
        return float(a @ b)

    def combined(self, weights: Sequence[float], vectors: list[Any]) -> Any:
        return sum(weight * own for weight, own in zip(weights, vectors, strict=True))

    def unmoved(self, x: Any) -> list[str]:
        """The paths of the arrays that are as at the start."""
        same = compute(*((a == b).all() for a, b in zip(self._leaves(x), self._leaves(self.start), strict=True)))
        return list(itertools.compress(paths(self._structure), same))

    def _vector(self, leaves: Sequence[Array]) -> Any:
        return np.concatenate(list(map(to_numpy, compute(*leaves))), axis=None)

    def _leaves(self, x: Any) -> list[Any]:
        parts = np.split(x, list(itertools.accumulate(own.size for own in self._like))[:-1])
        return [part.reshape(like.shape) for part, like in zip(parts, self._like, strict=True)]


class OnWorkers(Objective):
    """Only numbers come to the client."""

    _products = staticmethod(function(lambda vectors, other: [_inner(own, other) for own in vectors]))

    @staticmethod
    @function
    def _weighted(weights: list[float], vectors: list[Any]) -> list[Array]:
        return [sum(w * own for w, own in zip(weights, parts, strict=True)) for parts in zip(*vectors, strict=True)]

    def at(self, x: Any) -> Point:
        self.evaluations += 1
        value, gradient = self._both(x)
        value, *gradient = _kept([value, *gradient])
        return Point(x, float(to_numpy(compute(value)[0])), gradient, np.sqrt(self.dot(gradient, gradient)))

    def dot(self, a: Any, b: Any) -> float:
        return float(self.dots([a], b)[0])

    def dots(self, vectors: list[Any], other: Any) -> np.ndarray:
        return np.array(compute(*self._products([_apart(own) for own in vectors], _apart(other))), float)

    def combined(self, weights: Sequence[float], vectors: list[Any]) -> list[Array]:
        return self._vector(self._weighted(list(map(float, weights)), [_apart(own) for own in vectors]))

    def _vector(self, leaves: Sequence[Array]) -> list[Array]:
        return _kept(leaves)

    def _leaves(self, x: Any) -> list[Any]:
        return x


def _apart(vector: list[Array]) -> list[Array]:
    """`function` would trace again for each way in which its arguments are the same objects."""
    return list(map(snapshot, vector))
