"""A loss as a function of one vector, which is NumPy's, or stays on a cluster."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import Array

from ..api.compute import compute, optimize
from ..cluster.connections import current_client
from ..cluster.placement import is_data, kept
from ..compat.dask_internals import snapshot
from ..config import overriding
from ..exceptions import AccuracyError
from ..io.arrays import asarray
from ..runtime.chunks import is_sparse, to_numpy
from ..trace import function, steady
from ..trace.arguments import is_array
from ..trace.checks import changed_error
from ..trace.gradients import grad, has_pattern, in_place_of, leaves_of, parameters, value_and_grad
from ..trace.numpy.agreement import kind_of
from ..trace.numpy.operations import standing_for
from ..trace.numpy.substitutes import call_substituted
from ..trace.outside import Outside
from ..trace.reach import Reach
from ..trace.trees import Structure, flatten, paths, unflatten

_SUBJECT = "The loss that `minimize` was given"
CLIENT_BYTES = 2**25  # of parameters. L-BFGS holds some 25 copies, and each evaluation sends them to the workers.


class Point(NamedTuple):
    parameters: Any
    value: float
    gradient: Any
    norm: float  # of the gradient

    @property
    def is_in_domain(self) -> bool:
        return bool(np.isfinite([self.value, self.norm]).all())


def objective_of(loss: Callable[..., Any], start: Any, args: Sequence[Any]) -> "Objective":
    if not callable(loss):
        raise TypeError(f"minimize needs a callable loss, but was given {type(loss).__name__}")
    arrays, structure = parameters(start, "start")
    if not arrays or any(map(has_pattern, arrays)):
        raise TypeError("start must hold at least one array or float, and no sparse array")
    is_large = current_client() is not None and 8 * sum(array.size for array in arrays) > CLIENT_BYTES
    return (OnWorkers if is_large else Objective)(loss, start, arrays, structure, tuple(args))


def _held(value: Any) -> Any:
    """An argument as it is kept between iterations. Data is computed or sent once. Indices stay NumPy's, which is all
    that `vindex` takes."""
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
    """A loss as a function of one vector, in float64, whatever the dtypes of the start."""

    def __init__(
        self,
        loss: Callable[..., Any],
        given_start: Any,
        start: list[Array],
        structure: Structure,
        args: tuple[Any, ...],
    ) -> None:
        self._like, self._structure = start, structure
        self.evaluations = self.products = 0
        self._remedies: dict[str, Any] = {}  # the options under which its plans are right

        given, around = flatten(args, is_array)
        held, kinds = list(map(_held, given)), list(map(kind_of, given))
        in_memory = [value for value, kept in zip(given, held, strict=True) if value is not kept]
        self._arguments = Outside(Reach([value for value in in_memory if not isinstance(value, Array)], ""))
        starts = [
            np.empty(0) if type(value) is np.ndarray else value for value in leaves_of(given_start)[0]
        ]  # for their types

        def of_leaves(leaves: list[Array]) -> Any:
            params = unflatten(structure, list(map(in_place_of, starts, leaves)))
            data = [standing_for(kind, x) if isinstance(x, Array) else x for x, kind in zip(held, kinds, strict=True)]
            return call_substituted(loss, params, *unflatten(around, data))

        def slope(leaves: list[Array], direction: list[Array]) -> Any:
            return _inner(grad(of_leaves)(leaves), direction)

        self._both, self._product = steady(value_and_grad(of_leaves), _SUBJECT), steady(grad(slope), _SUBJECT)
        self.start = self._vector([leaf.astype(float) for leaf in start])

    def at(self, parameters: Any) -> Point:
        self.evaluations += 1
        return self._accurately(lambda: self._at(parameters))

    def hessian_times(self, point: Point, direction: Any) -> Any:
        self.products += 1
        leaves = self._leaves(point.parameters), self._leaves(direction)
        return self._accurately(lambda: self._vector(self._product(*leaves)))

    def precondition(self, point: Point, residual: Any) -> Any:
        return residual

    def check_arguments(self) -> None:
        """Raises if an array among the arguments was changed in place. The loss reads a copy."""
        if self._arguments.has_changed():
            raise changed_error(_SUBJECT)

    def shaped(self, x: Any) -> Any:
        pairs = zip(self._leaves(x), self._like, strict=True)
        return unflatten(self._structure, [leaf.astype(like.dtype)[()] for leaf, like in pairs])

    def dot(self, a: Any, b: Any) -> float:
        return a @ b

    def norm(self, vector: Any) -> float:
        return np.sqrt(self.dot(vector, vector))

    def dots(self, vectors: list[Any], other: Any) -> np.ndarray:
        return np.array([vector @ other for vector in vectors])

    def combined(self, weights: Sequence[float], vectors: list[Any]) -> Any:
        return sum(weight * vector for weight, vector in zip(weights, vectors, strict=True))

    def random(self) -> Any:
        """A vector without any symmetry, which is the same in each run."""
        rng = da.random.default_rng(0)
        return self._vector([rng.standard_normal(like.shape, chunks=like.chunks) for like in self._like])

    def largest_of(self, x: Any) -> Any:
        """The vector with zeros for its entries that are far below the largest."""
        least = 0.1 * float(max(compute(*(abs(leaf).max() for leaf in self._leaves(x)))))
        return self._vector([np.where(abs(leaf) >= least, leaf, 0) for leaf in self._leaves(x)])

    def unmoved(self, x: Any) -> list[str]:
        """The paths of the arrays that are as at the start."""
        same = compute(*((a == b).all() for a, b in zip(self._leaves(x), self._leaves(self.start), strict=True)))
        return list(itertools.compress(paths(self._structure), same))

    def _accurately(self, evaluate: Callable[[], Any]) -> Any:
        """Where a plan finds that it cannot be right, it is made again under options that then stay."""
        while True:
            try:
                with overriding(**self._remedies):
                    return evaluate()
            except AccuracyError as error:
                if error.remedy.items() <= self._remedies.items():
                    raise
                self._remedies |= error.remedy

    def _at(self, x: Any) -> Point:
        value, gradient = compute(*self._both(self._leaves(x)))
        gradient = np.concatenate(gradient, axis=None)
        with np.errstate(over="ignore"):
            return Point(x, float(to_numpy(value)), gradient, float(np.linalg.norm(gradient)))

    def _vector(self, leaves: Sequence[Array]) -> Any:
        return np.concatenate(list(map(to_numpy, compute(*leaves))), axis=None)

    def _leaves(self, x: Any) -> list[Any]:
        parts = np.split(x, list(itertools.accumulate(leaf.size for leaf in self._like))[:-1])
        return [part.reshape(like.shape) for part, like in zip(parts, self._like, strict=True)]


class RemoteVector:
    """A number times arrays on the workers. A multiple costs nothing, and a sum one call."""

    __array_ufunc__ = None  # so that NumPy's numbers leave their products to this class

    def __init__(self, leaves: list[Array], scale: float = 1.0) -> None:
        self.leaves, self.scale = leaves, float(scale)

    def __rmul__(self, factor: float) -> "RemoteVector":
        return RemoteVector(self.leaves, factor * self.scale)

    def __neg__(self) -> "RemoteVector":
        return -1 * self

    def __add__(self, other: "RemoteVector") -> "RemoteVector":
        return _total([self, other])

    def __sub__(self, other: "RemoteVector") -> "RemoteVector":
        return _total([self, -other])

    def apart(self) -> list[Array]:
        """The arrays as distinct objects. `function` would trace again for each way in which its arguments are the same
        objects."""
        return list(map(snapshot, self.leaves))


@function
def _weighted(weights: list[float], vectors: list[Any]) -> list[Array]:
    return [sum(w * part for w, part in zip(weights, parts, strict=True)) for parts in zip(*vectors, strict=True)]


@function
def _inner_products(vectors: list[Any], other: list[Array]) -> list[Array]:
    return [_inner(vector, other) for vector in vectors]


def _total(vectors: list[RemoteVector]) -> RemoteVector:
    scales, leaves = [vector.scale for vector in vectors], [vector.apart() for vector in vectors]
    return RemoteVector(_kept(_weighted(scales, leaves)))


class OnWorkers(Objective):
    """An objective whose vectors stay on the workers. Only numbers come to the client."""

    def _at(self, x: Any) -> Point:
        value, leaves = self._both(self._leaves(x))
        value, *leaves = _kept([value, *leaves])
        gradient = RemoteVector(leaves)
        return Point(x, float(to_numpy(compute(value)[0])), gradient, self.norm(gradient))

    def dot(self, a: Any, b: Any) -> float:
        return self.dots([a], b)[0]

    def dots(self, vectors: list[Any], other: Any) -> np.ndarray:
        products = np.array(compute(*_inner_products([vector.apart() for vector in vectors], other.apart())), float)
        return products * [vector.scale for vector in vectors] * other.scale

    def combined(self, weights: Sequence[float], vectors: list[Any]) -> RemoteVector:
        return _total([weight * vector for weight, vector in zip(weights, vectors, strict=True)])

    def _vector(self, leaves: Sequence[Array]) -> RemoteVector:
        return RemoteVector(_kept(leaves))

    def _leaves(self, x: Any) -> list[Any]:
        return x.leaves if x.scale == 1 else _total([x]).leaves
