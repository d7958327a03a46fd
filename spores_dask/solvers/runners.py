"""Runs a step, which is a function of X and further arrays, through `function` and `iterate` or on stock Dask."""

import copy
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import Array, normalize_chunks
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from distributed import futures_of
from scipy.sparse import issparse

from ..api import compute as api
from ..cluster.connections import any_client, current_client
from ..cluster.placement import is_data, kept, of_layer, recount, wait_for, worker_addresses
from ..config import input_precision, settings, suspended
from ..exceptions import AccuracyError
from ..execute.constants import Traced
from ..execute.placeholders import placeholder
from ..execute.remedies import with_remedies
from ..execute.remote.arrays import RemoteArray, persisted
from ..execute.remote.recorder import Recorder
from ..execute.remote.steps import RemoteStep
from ..execute.residency import resident
from ..execute.sharding import pinned_to_workers, sample_of
from ..io.archives import PIECE_BYTES
from ..io.arrays import asarray, has_sparse_chunks, is_in_memory, lent, transposed
from ..ir.sharding import Sharding
from ..lift.statistics import bounds_of_chunk
from ..plan.machine import current_machine
from ..plan.sharding import by_rows
from ..runtime.chunks import to_numpy
from ..runtime.keeping import LostStateError
from ..trace import Unchanging, function
from ..trace.arguments import bound
from ..trace.iteration import States, iterate
from ..trace.steps import as_state
from .loops import ModelLoop, is_part_of_program
from .steps import DirectCall, StepFunction, Steps, is_lazy

_traced = cache(function)
_MOST_LOSSES = 3
_DENSE_CHUNK_BYTES = 2**26


class Runner:
    """Runs steps through the optimizer. Whatever has a value for each row of X stays beside X."""

    optimize = True

    def __init__(self) -> None:
        self._sharding: Sharding | None = None  # of X, once it is kept beside its tasks
        self._recorder = Recorder(client) if self.optimize and (client := current_client()) else None
        self._steps: dict[Any, RemoteStep] = {}  # which all follow the shardings of the first
        self._placed: dict[str, RemoteArray] = {}  # the steps' Dask arguments, by their names
        self._compiled = Steps()
        self._remedies: dict[StepFunction, dict[str, Any]] = {}  # the options under which each step's plan is right

    def record(self, step: StepFunction, X: Array, *arguments: Any, kept: int = 0) -> Sequence[Any]:
        """The results of a step in a solver's loop, of which the first `kept` have a value for each row.

        On a cluster they are all remote arrays, and the step runs when a number is read. Elsewhere it runs at once.
        """
        given = [np.asarray(value) if isinstance(value, np.generic) else value for value in arguments]
        if self._recorder is None:
            return self.keep_first(step, X, *given, count=kept) if kept else self.compute(step, X, *given)
        if (key := (step, X.name, *map(_signature, given))) not in self._steps:
            with quietly(), _as_precise_as(X):
                first = next(iter(self._steps.values()), None)
                self._steps[key] = RemoteStep(self._recorder, _trace(step, X, given), first)
        inputs = [self._placed.get(x.name, x) if isinstance(x, Array) else x for x in given if _varies(x)]
        placed = self._steps[key].placed(inputs)
        self._placed |= {old.name: new for old, new in zip(inputs, placed, strict=True) if isinstance(old, Array)}
        return self._steps[key](*placed)

    def spread(self, values: np.ndarray) -> Any:
        """An array that a solver's loop reads again and again. On a cluster it is sent once."""
        return values if self._recorder is None else RemoteArray.of_numpy(self._recorder, values)

    def as_dask(self, result: Any) -> Array:
        """A result that `record` has kept, for the other methods."""
        return persisted([result])[0] if isinstance(result, RemoteArray) else result

    def compute(self, step: StepFunction, X: Array, *arguments: Any) -> Any:
        """The step's results as NumPy arrays."""
        return self._run(step, X, arguments, 0)

    def keep_first(self, step: StepFunction, X: Array, *arguments: Any, count: int = 1) -> tuple[Any, ...]:
        """Runs a step, whose first results stay where they were made. The others come back as NumPy arrays."""
        return tuple(self._run(step, X, arguments, count))

    def sharded_as_tasks(self, X: Array) -> Array:
        """X in the chunks that a loop's tasks would take, for steps that are called one by one."""
        if is_lazy(X):
            return X
        machine, leaf = current_machine(settings()), bound(X).statistics
        if not (self.optimize and leaf and len(leaf.shape) == 2 and machine.holds_in_place(leaf)):
            return X
        sharding = self._sharding = by_rows(leaf, sample_of(X, leaf.stored, machine), machine)
        client, layer = current_client(), X.dask.layers[X.name]
        where = sharding, worker_addresses(client)
        return resident(layer, client, where, lambda: _pinned(X.rechunk(sharding.chunks(X.shape)), sharding))

    def rows(self, values: Any, X: Array) -> Array:
        """One value for each row of X, cut as X is."""
        array = in_place(values, (X.chunks[0], *values.shape[1:]))
        return place(array) if self._sharding is None else _pinned(array, self._sharding)

    def transposed(self, X: Array) -> Array:
        """The transpose of X. The planner makes a copy where that pays."""
        return X.T

    def for_dense_sums(self, X: Array) -> Array:
        """X, for steps that add a dense array to it. The planner keeps it sparse."""
        return X

    def iterate(self, step: StepFunction, state: tuple[Any, ...], X: Array, *arguments: Any, **checkpoints: Any) -> Any:
        """The states of `step(*state, X, *arguments)`."""
        with _as_precise_as(X):
            if any_client() or (given := _as_data(X, arguments)) is None:
                return iterate(step, state, (X, *arguments), **checkpoints)
            loop = ModelLoop(step, state, given, {X.T.name: X})
            start = tuple(as_state(value, at) for at, value in enumerate(state))
            return States(loop, start, checkpoints.get("checkpoint"), checkpoints.get("checkpoint_every", 1))

    def _run(self, step: StepFunction, X: Array, arguments: tuple[Any, ...], kept: int) -> Any:
        if (call := self._compiled.repeated(step, X, arguments)) is not None:
            with suppress(AccuracyError):  # whose remedy is found below
                return call.results(kept)

        def run() -> Any:
            results = self._build(step, X, arguments)
            if type(results) is DirectCall:
                return results.results(kept)
            with quietly():
                if not kept:
                    return self._gather(results) if isinstance(results, tuple) else self._gather((results,))[0]
                results = dask.persist(*results, optimize_graph=not self.optimize)
                gathered = self._gather(results[kept:])
                return *map(_finished, results[:kept]), *gathered

        with quietly() if current_client() else suspended(), _as_precise_as(X):
            return with_remedies(run, self._remedies.setdefault(step, {}))

    def _build(self, step: StepFunction, X: Array, arguments: tuple[Any, ...]) -> Any:
        if (results := self._compiled.call(step, X, arguments)) is not None:
            return results
        return _traced(step)(X, *(a.view(Unchanging) if isinstance(a, np.ndarray) else a for a in arguments))

    def _gather(self, results: tuple[Array, ...]) -> tuple[np.ndarray, ...]:
        return tuple(map(to_numpy, api.compute(*results)))


class StockRunner(Runner):
    """Runs the same steps on stock Dask. A loop's state comes back to the client, so that the graph does not grow."""

    optimize = False

    def transposed(self, X: Array) -> Array:
        return place(transposed(X))

    def for_dense_sums(self, X: Array) -> Array:
        """X in lazy dense chunks of a bounded size, since pydata/sparse refuses such a sum."""
        bounded = X.rechunk({0: "auto"}, block_size_limit=_DENSE_CHUNK_BYTES)
        return bounded.map_blocks(to_numpy, meta=np.empty((0, 0), X.dtype))

    def iterate(self, step: StepFunction, state: tuple[Any, ...], X: Array, *arguments: Any, **checkpoints: Any) -> Any:
        with quietly():
            state = tuple(to_numpy(dask.compute(part)[0]) for part in state)

        def with_x_first(X: Array, *state: Any) -> Any:
            return step(*state, X, *arguments)

        while True:
            state = self.compute(with_x_first, X, *state)
            yield state

    def _build(self, step: StepFunction, X: Array, arguments: tuple[Any, ...]) -> Any:
        return step(X, *(_cut_like(X, value) if isinstance(value, np.ndarray) else value for value in arguments))

    def _gather(self, results: tuple[Array, ...]) -> tuple[np.ndarray, ...]:
        return tuple(map(to_numpy, dask.compute(*results)))


def runner_for(optimize: bool) -> Runner:
    return Runner() if optimize and settings().optimize else StockRunner()


def attempts() -> Iterator[AbstractContextManager[None]]:
    """A context for each attempt at a solve. All but the last swallow the loss of the solver's state, which takes more
    than one lost worker."""
    for _ in range(_MOST_LOSSES):
        yield _outliving_loss()
    yield nullcontext()


@contextmanager
def _outliving_loss() -> Iterator[None]:
    try:
        yield
    except LostStateError as error:
        error.__traceback__ = None  # the client keeps the error, and through it would keep every array
        recount(current_client())


def _as_data(X: Array, arguments: Sequence[Any]) -> list[Any] | None:
    """X and a loop's further arguments as a `ModelLoop` takes them, or None if it cannot."""
    if not is_in_memory(X):
        return None
    given, turned = [X], X.T.name
    for value in arguments:
        if isinstance(value, Array | np.ndarray) and getattr(value, "name", None) != turned:
            if has_sparse_chunks(value := asarray(value)) and is_lazy(value):
                return None
            value = place(value)
        elif not (isinstance(value, Array) or is_part_of_program(value)):
            return None
        given.append(value)
    return given


def _varies(argument: Any) -> bool:
    """Whether an argument of a recorded step is an input. So the folds of a cross-validation share one step."""
    return isinstance(argument, RemoteArray | Array | np.ndarray)


def _signature(argument: Any) -> Any:
    return (argument.shape, argument.dtype) if _varies(argument) else argument


def _trace(step: StepFunction, X: Array, arguments: Sequence[Any]) -> Traced:
    given = [placeholder(value) if _varies(value) else value for value in arguments]
    before = tuple(tracer for tracer, value in zip(given, arguments, strict=True) if _varies(value))
    after = tuple(step(X, *given))
    return Traced(HighLevelGraph.merge(*(array.dask for array in (*after, *before))), before, after)


def _pinned(array: Array, sharding: Sharding) -> Array:
    addresses = worker_addresses(current_client())
    return with_remedies(lambda: kept([pinned_to_workers(api.optimize(array)[0], sharding, addresses)])[0], {})


def _finished(array: Array) -> Array:
    """A persisted array, once its tasks have ended. So an error that has a remedy is raised where that is applied."""
    wait_for(futures_of(array))
    return array


def in_place(x: Any, chunks: Any = "auto") -> Array:
    """`asarray`, for a call that keeps nothing of x. Without a cluster, its values are read where they lie."""
    return lent(x, chunks) if (type(x) is np.ndarray or issparse(x)) and not current_client() else asarray(x, chunks)


def is_known_to_be_finite(X: Array, nonnegative: bool = False) -> bool:
    """Whether X is in memory, and planning's look at it has found no inf or NaN."""
    if is_lazy(X) or (given := bound(X)).statistics is None or not given.statistics.is_finite:
        return False
    chunks = list((given.argument.chunks or {}).values())
    if not chunks or any(np.ma.isMaskedArray(chunk) or getattr(chunk, "fill_value", 0) != 0 for chunk in chunks):
        return False
    return not nonnegative or all(bounds_of_chunk(chunk)[0] >= 0 for chunk in chunks)


def place(array: Array) -> Array:
    """Persists the array. Sent within a graph, and not scattered, it can be restored if a worker dies."""
    if is_data(array.dask, array.name, current_client() is not None):
        return array
    with quietly():
        if not is_lazy(array):
            return api.persist(array)[0]
        return with_remedies(lambda: _finished(api.persist(array)[0]), {})


def tiny(like: Any) -> float:
    """A divisor that stands in for 0."""
    return 1e-37 if like.dtype == np.float32 else 1e-300


def value_of(number: Any) -> float:
    return float(api.compute(number)[0])


def drawn(random: np.random.RandomState, method: str, shape: tuple[int, int]) -> Any:
    """Random numbers that are the same wherever they are drawn. For a cluster, the client only notes where each piece
    begins."""
    rows = max(1, PIECE_BYTES // (8 * shape[1]))
    if current_client() is None or shape[0] <= rows:
        return getattr(random, method)(shape)

    def draw(start: np.random.RandomState, size: tuple[int, int]) -> Any:
        return getattr(copy.deepcopy(start), method)(size)  # a task that runs again draws the same

    name, chunks, tasks = f"spores-drawn-{uuid.uuid4().hex}", normalize_chunks((rows, -1), shape), {}
    for n, height in enumerate(chunks[0]):
        tasks[name, n, 0] = Task((name, n, 0), draw, copy.deepcopy(random), (height, shape[1]))
        getattr(random, method)((height, shape[1]))
    return of_layer(MaterializedLayer(tasks), name, chunks, np.empty((0, 0)))


@contextmanager
def quietly() -> Iterator[None]:
    with suspended(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        yield


def _as_precise_as(X: Array) -> Any:
    return input_precision(X.dtype == np.float32)


def _cut_like(X: Array, value: np.ndarray) -> Array:
    """Chunks that meet X's, as someone who writes for stock Dask would choose them."""
    along = dict(zip(X.shape[::-1], X.chunks[::-1], strict=True))
    return da.from_array(value, chunks=tuple(along.get(n, (n,)) for n in value.shape), name=False)
