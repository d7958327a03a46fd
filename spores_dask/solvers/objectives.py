"""A loss as a function of one vector, which is NumPy's, or stays on a cluster."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import Array

from ..api.compute import compute, optimize
from ..cluster.connections import current_client
from ..cluster.placement import is_data, kept
from ..execute.constants import Traced
from ..execute.remedies import with_remedies
from ..execute.remote.arrays import persisted, read
from ..execute.remote.recorder import Recorder
from ..execute.remote.steps import RemoteStep
from ..io.arrays import asarray
from ..runtime.chunks import is_sparse, to_numpy
from ..trace.arguments import is_array
from ..trace.decorator import OnDask
from ..trace.gradients import grad, has_pattern, in_place_of, leaves_of, parameters, value_and_grad
from ..trace.lazy import real
from ..trace.specs import Unchanging, copied, have_same_contents, in_usual_form, spec_of
from ..trace.steps import LoopStep
from ..trace.trees import Structure, flatten, paths, unflatten
from .cg import Pace
from .vectors import Parts

CLIENT_BYTES = 2**25  # of parameters. On a cluster, larger ones are given to the caller as Dask arrays.


class Point(NamedTuple):
    parameters: Any
    value: Any
    gradient: Any
    norm: Any  # of the gradient

    @property
    def size(self) -> Any:
        return np.square(self.norm)

    @property
    def is_in_domain(self) -> bool:
        return bool(np.isfinite(read(self.value, self.norm)).all())


def objective_of(loss: Callable[..., Any], start: Any, args: Sequence[Any]) -> "Objective":
    if not callable(loss):
        raise TypeError(f"minimize needs a callable loss, but was given {type(loss).__name__}")
    arrays, structure = parameters(start, "start")
    arrays = list(map(asarray, arrays))
    if not arrays or any(map(has_pattern, arrays)):
        raise TypeError("start must hold at least one array or float, and no sparse array")
    return (OnWorkers if current_client() else Objective)(loss, start, arrays, structure, tuple(args))


def _held(value: Any) -> Any:
    """An argument as it is kept between iterations. Data is computed or sent once. Indices stay NumPy's, which is all
    that `vindex` takes."""
    if not is_array(value) or (isinstance(value, np.ndarray) and value.dtype.kind != "f"):
        return value
    array = asarray(value)
    is_huge = not is_sparse(value) and array.ndim > 1 and array.size > 1000 * max(array.shape)
    return array if is_huge or is_data(array.dask, array.name, current_client() is not None) else _kept([array])[0]


def _copy(value: Any) -> Any:
    """What shows a later change to an argument in memory that is held as a Dask array."""
    known = spec_of(value)
    return copied(value) if known and not known.is_dask and (known.is_sparse or known.dtype.kind == "f") else None


def _kept(arrays: Sequence[Array]) -> list[Array]:
    return with_remedies(lambda: kept(optimize(*arrays)), {})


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
        self._loss, self._like, self._structure = loss, start, structure
        self.evaluations = self.products = 0
        self.pace = Pace()
        self._functions: list[OnDask] = []
        self._remedies: dict[str, Any] = {}  # the options under which its plans are right

        given, around = flatten(args, is_array)
        self._given = [in_usual_form(real(value)) for value in given]
        self._held, self._copies = list(map(_held, self._given)), list(map(_copy, self._given))
        starts = [np.empty(0) if type(x) is np.ndarray else x for x in leaves_of(given_start)[0]]  # for their types

        def of_leaves(leaves: list[Array]) -> Any:
            params = unflatten(structure, list(map(in_place_of, starts, leaves)))
            pairs = zip(self._given, self._held, strict=True)
            data = [in_place_of(x, held, has_its_values=True) if isinstance(held, Array) else x for x, held in pairs]
            return loss(params, *unflatten(around, data))

        def slope(leaves: list[Array], direction: list[Array]) -> Any:
            return _inner(grad(of_leaves)(leaves), direction)

        self._compile(value_and_grad(of_leaves), grad(slope))
        self.start = self._vector([leaf.astype(float) for leaf in start])

    def _compile(self, both: Callable[..., Any], product: Callable[..., Any]) -> None:
        """Takes the functions that give the loss with its gradient, and the Hessian's product."""
        self._functions = [OnDask(both, self._loss), OnDask(product, self._loss)]
        self._both, self._product = self._functions

    def at(self, parameters: Any) -> Point:
        self.evaluations += 1
        return self._at(parameters)

    def hessian_times(self, point: Point, direction: Any) -> Any:
        self.products += 1
        return self._times(point.parameters, direction)

    def precondition(self, point: Point, residual: Any) -> Any:
        return residual

    def follow_arguments(self) -> None:
        """Holds anew each array among the arguments that was changed in place. The loss reads a copy."""
        for function in self._functions:
            function.shortcuts.forget()
        for at, (value, copy) in enumerate(zip(self._given, self._copies, strict=True)):
            if copy is not None and not have_same_contents(value, copy):
                self._held[at], self._copies[at] = _held(value), _copy(value)

    def shaped(self, x: Any) -> Any:
        pairs = zip(self._leaves(x), self._like, strict=True)
        return unflatten(self._structure, [np.array(leaf, like.dtype)[()] for leaf, like in pairs])

    def dot(self, a: Any, b: Any) -> Any:
        return np.vdot(a, b)

    def norm(self, vector: Any) -> Any:
        return np.sqrt(self.dot(vector, vector))

    def random(self) -> Any:
        """A vector without any symmetry, which is the same in each run."""
        rng = da.random.default_rng(0)
        return self._vector([rng.standard_normal(like.shape, chunks=like.chunks) for like in self._like])

    def largest_of(self, x: Any) -> Any:
        """The vector with zeros for its entries that are far below the largest."""
        return np.where(abs(x) >= 0.1 * abs(x).max(), x, 0)

    def unmoved(self, x: Any) -> list[str]:
        """The paths of the arrays that are as at the start."""
        same = read(*((a == b).all() for a, b in zip(self._leaves(x), self._leaves(self.start), strict=True)))
        return list(itertools.compress(paths(self._structure), same))

    def _at(self, x: Any) -> Point:
        value, gradient = with_remedies(lambda: compute(*self._both(self._leaves(x))), self._remedies)
        gradient = np.concatenate(gradient, axis=None)
        with np.errstate(over="ignore"):
            return Point(x, float(to_numpy(value)), gradient, float(np.linalg.norm(gradient)))

    def _times(self, x: Any, direction: Any) -> Any:
        leaves = self._leaves(x), self._leaves(direction)
        return with_remedies(lambda: self._vector(self._product(*leaves)), self._remedies)

    def _vector(self, leaves: Sequence[Array]) -> Any:
        return np.concatenate(list(map(to_numpy, compute(*leaves))), axis=None)

    def _leaves(self, x: Any) -> list[Any]:
        parts = np.split(x, list(itertools.accumulate(leaf.size for leaf in self._like))[:-1])
        return [part.reshape(like.shape).view(Unchanging) for part, like in zip(parts, self._like, strict=True)]


class _RemoteFunction:
    """A function of the loss that runs on the workers. It takes arrays that are `like` these, and gives `count`."""

    def __init__(
        self, recorder: Recorder, f: Any, like: Sequence[Array], count: int, leader: RemoteStep | None = None
    ) -> None:
        # It is traced as a loop's step is, which has to give what it takes. So both are padded.
        self._state = [*(array.astype(float) for array in like), da.zeros(())]
        self._source = LoopStep(lambda *x: (*f(list(x[:-1])), *x[count:]), self._state, (), has_dense_inputs=True)
        self._recorder, self._count, self._has_run = recorder, count, True
        self.step = self._planned(leader)

    def __call__(self, *arguments: Any) -> list[Any]:
        if not self._has_run and not self._source.follow(self._state):
            self.step = self._planned(self.step)
        self._has_run = False
        return self.step(*arguments, *map(np.asarray, self._source.input_values()))

    def _planned(self, like: RemoteStep | None) -> RemoteStep:
        graph, before, after, _ = self._source.trace([*self._state, *self._source.inputs()])
        pad = len(self._state) - 1
        return RemoteStep(
            self._recorder, Traced(graph, (*before[:pad], *before[pad + 1 :]), after[: self._count]), like
        )


class OnWorkers(Objective):
    """An objective whose vectors stay on the workers. Only numbers come to the client."""

    def _compile(self, both: Callable[..., Any], product: Callable[..., Any]) -> None:
        def evaluate(leaves: list[Array]) -> tuple[Array, ...]:
            value, gradient = both(leaves)
            return *gradient, value.astype(float)

        self._recorder, self._derived_product = Recorder(current_client()), product
        self._evaluate = _RemoteFunction(self._recorder, evaluate, self._like, len(self._like) + 1)

    @cached_property
    def _multiply(self) -> _RemoteFunction:
        count, product = len(self._like), self._derived_product

        def multiply(leaves: list[Array]) -> Any:
            return product(leaves[:count], leaves[count:])

        return _RemoteFunction(self._recorder, multiply, 2 * self._like, count, self._evaluate.step)

    def _at(self, x: Any) -> Point:
        *leaves, value = self._evaluate(*x.parts)
        return Point(x, value, gradient := Parts(leaves), self.norm(gradient))

    def _times(self, x: Any, direction: Any) -> Any:
        return Parts(self._multiply(*x.parts, *direction.parts))

    def shaped(self, x: Any) -> Any:
        leaves = [leaf.astype(like.dtype) for leaf, like in zip(x.parts, self._like, strict=True)]
        if 8 * sum(leaf.size for leaf in leaves) <= CLIENT_BYTES:
            return unflatten(self._structure, read(*leaves))
        arrays = iter(persisted([leaf for leaf in leaves if leaf.shape]))
        return unflatten(
            self._structure, [next(arrays) if leaf.shape else asarray(np.asarray(leaf)) for leaf in leaves]
        )

    def _vector(self, leaves: Sequence[Array]) -> Parts:
        return Parts(self._evaluate.step.placed(leaves))

    def _leaves(self, x: Any) -> list[Any]:
        return list(x.parts)
