"""Runs a function on some rows of a model's arrays: at once on the client, or in batches on the workers.

A batch's task is given only its own rows, which are cut out where their chunks lie.
"""

import itertools
import uuid
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array
from dask.delayed import Delayed
from dask.task_spec import DataNode

from ..io.arrays import as_rows, asarray, is_in_memory, joined_row
from ..solvers.internals import Portable, current_client, densified, single_threaded_blas
from ..solvers.kept import Kept, KeptRows
from ..solvers.runners import Runner, StepFunction

_BATCH_CELLS = 2**26  # scores that one task ranks
_FEWEST_ROWS, _MOST_ROWS = 2**10, 2**16  # of a batch
_FETCHED_ROWS = 256  # or fewer come to the client to be scored


class RowSource:
    """The rows of a matrix or vector, on the client, on the current cluster or on both. Row -1 is one of zeros.

    Sparse rows come as SciPy's CSR. A `Kept` may be `transposed`, so that its columns are the rows.
    """

    def __init__(self, values: np.ndarray | scipy.sparse.csr_array | Kept | KeptRows | Array, transposed: bool = False):
        self._values, self._transposed = values, transposed

    @classmethod
    def of_entries(cls, X: Array) -> "RowSource":
        """The stored entries of a matrix, which stay on the workers if that is where they are."""
        return cls(as_rows(X) if current_client() is None or is_in_memory(X) else X)

    def filled_rows(self) -> "Lookup":
        """The rows of `of_entries` that have any. The client knows of no empty row on the workers, and takes all."""
        values: Any = self._values
        return Lookup(self, np.arange(values.shape[0]) if self.is_remote else np.flatnonzero(np.diff(values.indptr)))

    @property
    def is_remote(self) -> bool:
        """Whether the rows are only on the current cluster."""
        values = self._values
        return values.is_remote if isinstance(values, Kept | KeptRows) else isinstance(values, Array)

    def fetch(self, positions: np.ndarray) -> Any:
        """The rows at the positions, on the client."""
        values, known = self._values, positions[positions >= 0]
        if isinstance(values, Kept):
            rows = values.take(known, 1).T if self._transposed else values.take(known)
        else:
            rows = (as_rows(values) if isinstance(values, Array) else values)[known]
        return _with_zeros(rows, positions >= 0)

    def fetch_all(self) -> np.ndarray:
        values: Any = self._values.whole() if isinstance(self._values, Kept) else self._values
        return values.T if self._transposed else values

    def wherever(self) -> Any:
        """All dense rows: as a Dask array if the current cluster has them, and else as NumPy's."""
        array = self._values.on_cluster() if isinstance(self._values, Kept) else None
        if array is None:
            return self.fetch_all()
        return array.T if self._transposed else array

    def delayed(self, positions: np.ndarray | Delayed, sent: Delayed) -> Delayed:
        """The rows at the positions, for a task. `sent` has the same positions for the workers."""
        if self._blocks is None and isinstance(positions, np.ndarray):
            rows = self.fetch(positions)
            if isinstance(rows, np.ndarray) and not rows.any():
                return dask.delayed(np.zeros)(rows.shape, rows.dtype)
            return as_delayed(rows)
        blocks, starts = self._blocks or ([self._sent_whole], np.zeros(1, int))
        touched: Any = range(len(blocks))
        if isinstance(positions, np.ndarray):
            touched = np.unique(_owners(starts, positions)) if len(positions) else [0]
        pieces = [dask.delayed(_picked)(blocks[n], int(starts[n]), sent) for n in touched]
        return dask.delayed(_in_order)(starts[touched], sent, *pieces)

    def delayed_all(self) -> Delayed:
        return self._sent_whole if self._blocks is None else dask.delayed(_stacked)(*self._blocks[0])

    @cached_property
    def _sent_whole(self) -> Delayed:
        return as_delayed(self.fetch_all())

    @cached_property
    def _blocks(self) -> tuple[list[Delayed], np.ndarray] | None:
        """The runs of whole rows that the cluster has, and the first row of each."""
        values = self._values
        if isinstance(values, KeptRows):
            if (found := values.blocks_on_cluster()) is None:
                return None
            blocks, heights = found
        elif isinstance(values, Array):
            heights = values.chunks[0]
            blocks = [on_list(joined_row, row) for row in values.to_delayed(optimize_graph=False)]
        elif isinstance(values, Kept) and values.on_cluster() is not None:
            array = self.wherever()
            array = array.rechunk({1: -1}) if array.ndim == 2 else array
            blocks, heights = list(array.to_delayed(optimize_graph=False).ravel()), array.chunks[0]
        else:
            return None
        return blocks, np.cumsum([0, *heights[:-1]])


def _owners(starts: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The block of each row. The first stands in for the rows of zeros, so that their width is known."""
    return np.maximum(starts.searchsorted(positions, "right") - 1, 0)


def _picked(block: Any, start: int, positions: Any) -> Any:
    positions = np.asarray(positions)
    return block[positions[(positions >= start) & (positions < start + block.shape[0])] - start]


def _stacked(*pieces: Any) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    return scipy.sparse.vstack(pieces, format="csr") if scipy.sparse.issparse(pieces[0]) else np.concatenate(pieces)


def _in_order(starts: np.ndarray, positions: Any, *pieces: Any) -> Any:
    rows, positions = _stacked(*pieces), np.asarray(positions)
    owners = _owners(starts, positions[positions >= 0])
    if (np.diff(owners) < 0).any():
        rows = rows[np.argsort(np.argsort(owners, kind="stable"))]
    return _with_zeros(rows, positions >= 0)


def _with_zeros(rows: Any, is_known: np.ndarray) -> Any:
    """The rows in the places that are known, and zeros in the others."""
    if is_known.all():
        return rows
    if scipy.sparse.issparse(rows):
        counts = np.zeros(len(is_known) + 1, np.int64)
        counts[1:][is_known] = np.diff(rows.indptr)
        return scipy.sparse.csr_array((rows.data, rows.indices, counts.cumsum()), (len(is_known), rows.shape[1]))
    filled = np.zeros((len(is_known), *rows.shape[1:]), rows.dtype)
    filled[is_known] = rows
    return filled


def as_delayed(value: Any) -> Delayed:
    """A value of the client's, which goes to the cluster once however many tasks read it."""
    key = f"spores-sent-{uuid.uuid4().hex}"
    return Delayed(key, {key: DataNode(key, value)})


def on_list(function: Callable[[Any], Any], parts: Iterable[Delayed]) -> Delayed:
    """A task that gives `function` all the parts as one argument.

    `dask.delayed` would rebuild the graphs in a list without their futures, and so lose the data with its last owner.
    """
    return dask.delayed(_with_list)(function, *parts)


def _with_list(function: Callable[[Any], Any], *parts: Any) -> Any:
    return function(list(parts))


class Lookup(NamedTuple):
    """An argument with a row for each position. The positions may be a Dask array."""

    source: RowSource
    positions: Any


class PerRow(NamedTuple):
    """An argument with a value for each position, in a NumPy array or in a Dask array with the positions' chunks."""

    values: Any


class Shared(NamedTuple):
    """An argument that `make(in_tasks)` gives. For tasks that may be a `Delayed`."""

    make: Callable[[bool], Any]
    is_remote: bool = False  # whether it is made from what only the cluster has


class Batches:
    """`function(*arguments)`, where a `Lookup` stands for its rows. Each row is scored against `width` columns.

    All batches get the same of any other argument, and a NumPy array goes to the cluster once.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any, width: int = 1) -> None:
        self._function, self._arguments, self._width = function, arguments, width
        self._lookups = [argument for argument in arguments if isinstance(argument, Lookup)]
        positions = self._lookups[0].positions
        self._has_lazy_rows = isinstance(positions, Array)
        if self._has_lazy_rows:
            self.sizes = list(positions.chunks[0])
        else:
            step = min(max(_BATCH_CELLS // max(1, width), _FEWEST_ROWS), _MOST_ROWS)
            self.sizes = [min(step, len(positions) - start) for start in range(0, max(1, len(positions)), step)]

    def results(self) -> list[Any]:
        """The result of each batch, or the only one if the client has all that it takes and the work is small."""
        parts = [argument for argument in self._arguments if isinstance(argument, Shared)]
        is_remote = any(part.is_remote for part in parts) or any(lookup.source.is_remote for lookup in self._lookups)
        is_large = len(self.sizes) > 1 and sum(self.sizes) * self._width > _BATCH_CELLS
        return list(gathered(*self.tasks())) if is_remote or is_large or self._has_lazy_rows else [self.on_client()]

    @property
    def is_short(self) -> bool:
        """Whether the rows are so few that fetching them moves less than sending what tasks would share."""
        return sum(self.sizes) <= _FETCHED_ROWS and not self._has_lazy_rows

    def on_client(self) -> Any:
        """The result for all rows at once. What the client lacks is fetched."""

        def value(argument: Any) -> Any:
            if isinstance(argument, Lookup):
                return argument.source.fetch(argument.positions)
            if isinstance(argument, Shared):
                return argument.make(False)
            return argument.values if isinstance(argument, PerRow) else argument

        return self._function(*map(value, self._arguments))

    def tasks(self) -> list[Delayed]:
        sent: dict[int, list[tuple[Any, Delayed]]] = {}  # lookups with the same positions share their keys
        columns: list[list[Any]] = []
        for argument in self._arguments:
            if isinstance(argument, Lookup):
                if (key := id(argument.positions)) not in sent:
                    sent[key] = [(part, _compactly(part)) for part in self._cut(argument.positions)]
                columns.append([argument.source.delayed(*pair) for pair in sent[key]])
            elif isinstance(argument, PerRow):
                columns.append([_for_tasks(part) for part in self._cut(argument.values)])
            elif isinstance(argument, Shared):
                columns.append([_for_tasks(argument.make(True))] * len(self.sizes))
            else:
                columns.append(
                    [as_delayed(argument) if isinstance(argument, np.ndarray) else argument] * len(self.sizes)
                )
        return [dask.delayed(_BATCH)(self._function, *row) for row in zip(*columns, strict=True)]

    def as_array(self, tasks: Sequence[Delayed], row_shape: tuple[int, ...], dtype: Any) -> Array:
        """The Dask array whose chunks the tasks make, one for each batch."""
        return _as_array(tasks, self.sizes, row_shape, dtype)

    def _cut(self, values: Any) -> list[Any]:
        if isinstance(values, Array):
            return list(values.to_delayed(optimize_graph=False))
        return [values[low:high] for low, high in itertools.pairwise(itertools.accumulate(self.sizes, initial=0))]


def run_batch(function: Callable[..., Any], *arguments: Any) -> Any:
    with single_threaded_blas():
        return function(*arguments)


_BATCH = Portable(run_batch)


def _for_tasks(value: Any) -> Delayed:
    return value if isinstance(value, Delayed) else as_delayed(value)


def _compactly(positions: np.ndarray | Delayed) -> Delayed:
    if isinstance(positions, Delayed):
        return positions
    if len(positions) and (np.diff(positions) == 1).all():
        return dask.delayed(np.arange)(int(positions[0]), int(positions[-1]) + 1)
    return as_delayed(positions.astype(np.int32) if positions.max(initial=0) < 2**30 else positions)


def step_result(runner: Runner, step: StepFunction, X: Array, *arguments: Any, lazy: bool) -> Any:
    """The one result of a step: with `lazy` as a Dask array that stays where it was made, and else as NumPy's."""
    return runner.keep_first(_as_tuple(step), X, *arguments)[0] if lazy else runner.compute(step, X, *arguments)


@cache
def _as_tuple(step: StepFunction) -> StepFunction:
    return lambda *arguments: (step(*arguments),)


def by_blocks(function: Callable[..., np.ndarray], values: Any, *others: Any) -> Any:
    """A function of whole rows of a NumPy array, or of each chunk of a Dask array. `others` have the same rows."""
    if not isinstance(values, Array):
        return function(values, *dask.compute(*others))
    values = densified(values).rechunk({1: -1} if values.ndim == 2 else {})
    others = tuple(asarray(other, values.chunks[:1]) for other in others)
    like = function(*(np.ones((1, *array.shape[1:]), array.dtype) for array in (values, *others)))
    parts = zip(*(array.to_delayed(optimize_graph=False).ravel() for array in (values, *others)), strict=True)
    return _as_array([dask.delayed(function)(*part) for part in parts], values.chunks[0], like.shape[1:], like.dtype)


def _as_array(tasks: Sequence[Delayed], sizes: Sequence[int], row_shape: tuple[int, ...], dtype: Any) -> Array:
    meta, pairs = np.empty((0, *row_shape), dtype), zip(tasks, sizes, strict=True)
    return da.concatenate([da.from_delayed(task, (size, *row_shape), meta=meta) for task, size in pairs])


def as_asked(result: np.ndarray | Array, lazy: bool) -> Any:
    """A method's result as a Dask array if `lazy`, and else as NumPy's."""
    if lazy:
        return asarray(result)
    return Kept(result, gather=False).whole()


def gathered(*values: Any) -> tuple[Any, ...]:
    """Computes delayed values as one graph. What is in it was put there on purpose, so its size brings no warning."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        return tuple(dask.delayed(list(values)).compute())
