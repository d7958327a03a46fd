"""Fitted arrays that stay on their cluster until they are read."""

import atexit
import tempfile
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array
from dask.delayed import Delayed
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import Task
from distributed import Future, futures_of

from ..cluster.connections import current_client
from ..cluster.placement import of_layer
from ..compat.clusters import before_closing, result_in_time
from ..compat.dask_internals import meta_of
from ..config import suspended
from ..execute.executors import joined_in_memory
from ..io.archives import pieces
from .runners import place

MAPPED_BYTES = 2**28  # a larger array of a saved model is read from the disk as it is used
GATHERED_BYTES = 2**26  # a smaller array comes to the client when the fit ends, and so outlives any cluster
_remote: "weakref.WeakSet[Kept]" = weakref.WeakSet()
atexit.register(_remote.clear)  # Dask closes its clients after this, when nobody is left to read


class Kept:
    """A NumPy array, or one on a cluster. When that closes, the array moves to the client, or to a temporary file.

    A small array comes to the client at once, unless `gather` is False. Tasks go on reading the cluster's copy of it.
    """

    def __init__(self, array: Any, gather: bool = True) -> None:
        self._array, self._client, self.shape = array, current_client(), array.shape
        self._copy: Array | None = None  # on the cluster, of an array that the client has too
        if not isinstance(array, Array):
            return
        if self._client and array.size and not (gather and self._is_small):
            _remote.add(self)
            before_closing(_rescue)
        else:
            with suspended():
                (values,) = joined_in_memory([array]) or [array.compute()]
            self._array, self._copy = np.asarray(values), array if self._client else None

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    @property
    def is_remote(self) -> bool:
        """Whether the array is only on the current cluster."""
        return isinstance(self._array, Array) and self._client is current_client()

    @property
    def _is_small(self) -> bool:
        return self._array.nbytes <= GATHERED_BYTES

    def whole(self) -> np.ndarray:
        if isinstance(self._array, Array):
            values, top = np.empty(self.shape, self._array.dtype), 0
            with self._on_its_cluster():
                for piece in pieces(self._array):
                    values[top : (top := top + len(piece))] = piece
            self._array, self._copy = values, self._array
        return self._array

    def handed_over(self) -> np.ndarray:
        """The array for a user, who may change it. So the cluster's copy is given up."""
        values, self._copy = self.whole(), None
        return values

    def on_cluster(self) -> Array | None:
        """The array on the current cluster, if that has it."""
        if self.is_remote:
            self._check_cluster()
            return self._array
        if self._copy is None or self._client is not current_client():
            return None
        futures = futures_of(self._copy)
        return self._copy if futures and all(future.status == "finished" for future in futures) else None

    def scaled(self, factor: float) -> "Kept":
        """The array times a number, wherever it is."""
        if factor == 1:
            return self
        if self.is_remote:
            return Kept(place(self._array * factor))
        result = Kept(self.whole() * factor)
        result._copy = None if (copy := self.on_cluster()) is None else copy * factor
        return result

    def for_saving(self) -> Any:
        """A large array is left on the current cluster, and so passes the client a piece at a time."""
        return self.whole() if self._is_small else self.as_it_is()

    def take(self, positions: np.ndarray, axis: int = 0) -> np.ndarray:
        if not isinstance(self._array, Array):
            # `take` would first copy all of a mapped array, since a zip file does not align it.
            return np.asarray(self._array[(*(slice(None),) * axis, positions)])
        if not positions.size:
            return np.empty((*self.shape[:axis], *positions.shape, *self.shape[axis + 1 :]), self.dtype)
        wanted, places = np.unique(positions % self.shape[axis], return_inverse=True)
        with self._on_its_cluster(), suspended():
            return da.take(self._array, wanted, axis).compute().take(places.reshape(positions.shape), axis)

    def as_it_is(self) -> Any:
        """A Dask array only if its cluster is the current one."""
        return self._array if self._client is current_client() else self.whole()

    def _on_its_cluster(self) -> Any:
        self._check_cluster()
        return dask.config.set(scheduler=self._client)

    def _check_cluster(self) -> None:
        if self._client.status != "running":
            raise RuntimeError("The model's arrays were still on a cluster that was lost. Fit it again, or load it.")
        if not self._client.nthreads():
            raise RuntimeError(
                "The model's arrays were on a cluster whose workers have all gone. Add one, or fit again."
            )

    def _to_disk(self) -> None:
        """Fetches a row of chunks at a time. It runs no task on the cluster, whose threads may all be taken."""
        array = _fetching(self._array)
        with tempfile.TemporaryFile() as file, suspended():
            for n in range(array.numblocks[0]):
                rows = np.ascontiguousarray(array.blocks[n].compute(scheduler="sync"), array.dtype)
                file.write(rows.reshape(-1).view(np.uint8).data)
            file.flush()
            mapped = np.memmap(file, array.dtype, "c", shape=self.shape)
            self._array = np.array(mapped) if self._is_small else np.asarray(mapped)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.whole(),)


def _fetching(array: Array) -> Array:
    """The same array for this process's threads: a task fetches each chunk that is on the cluster."""
    tasks = dict(array.dask)
    for key, value in list(tasks.items()):
        if isinstance(value, Future):
            tasks[key] = Task(key, partial(result_in_time, value, array.nbytes))
    return of_layer(MaterializedLayer(tasks), array.name, array.chunks, meta_of(array))


def _rescue(is_affected: Callable[[Any], bool]) -> None:
    for kept in list(_remote):
        if isinstance(kept._array, Array) and kept._client.status == "running" and is_affected(kept._client):
            try:
                kept._to_disk()
            except Exception as error:  # the cluster still has to close
                _remote.discard(kept)
                warnings.warn(f"A model's arrays are lost with their cluster: {error!r}", RuntimeWarning, stacklevel=5)


class Gathered:
    """An attribute that may be given a `Kept`, and reads as a NumPy array."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: Any, owner: Any = None) -> Any:
        if model is None:
            return self
        if self.name not in vars(model):
            raise AttributeError(f"{type(model).__name__!r} object has no attribute {self.name!r}")
        return value.handed_over() if isinstance(value := vars(model)[self.name], Kept) else value

    def __set__(self, model: Any, value: Any) -> None:
        vars(model)[self.name] = value

    def __delete__(self, model: Any) -> None:
        del vars(model)[self.name]


def kept_of(model: Any, name: str) -> Kept:
    return value if isinstance(value := vars(model)[name], Kept) else Kept(np.asarray(value))


class KeptRows:
    """A matrix as the three arrays of CSR, or with two of them, which of its cells were stored.

    Arrays on a cluster have the chunks that `lazy_rows` gives them, and stay there until they are asked for.
    """

    def __init__(self, width: int, indptr: Any, indices: Any, data: Any = None) -> None:
        self.width, self.indptr, self.indices = width, Kept(indptr, gather=False), Kept(indices, gather=False)
        self.data = None if data is None else Kept(data, gather=False)
        self._counts: Kept | None = None

    @classmethod
    def restored(cls, shape: tuple[int, int], indptr: np.ndarray, indices: np.ndarray, data: Any = None) -> Any:
        """SciPy's matrix, unless the arrays are mapped from the disk."""
        if len(indptr) != shape[0] + 1:
            raise ValueError("it lists the seen cells of another number of rows")
        rows = cls(shape[1], indptr, indices, data)
        return rows.whole() if indices.nbytes <= MAPPED_BYTES else rows

    @staticmethod
    def pattern_of(rows: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array((np.ones(rows.nnz, bool), rows.indices, rows.indptr), rows.shape)

    @property
    def is_remote(self) -> bool:
        return self.indices.is_remote

    def whole(self) -> scipy.sparse.csr_array:
        return _matrix(self.width, self.indptr.whole(), self.indices.whole(), self.data and self.data.whole())

    def blocks_on_cluster(self) -> tuple[list[Delayed], tuple[int, ...]] | None:
        """The matrix on the current cluster, if that has it: runs of rows as SciPy's matrices, and their heights."""
        arrays: list[Any] = [kept.on_cluster() for kept in (self.indptr, self.indices, self.data) if kept]
        if any(array is None for array in arrays):
            return None
        ends, *lists = (array.to_delayed(optimize_graph=False) for array in arrays)
        blocks = [dask.delayed(_block)(self.width, *parts) for parts in zip(ends[1:], *lists, strict=True)]
        return blocks, arrays[0].chunks[0][1:]

    def column_counts(self) -> Kept:
        """The number of each column's entries. They are counted once, where the matrix is."""
        if self._counts is None and (indices := self.indices.on_cluster()) is not None:
            with suspended():
                counts = da.bincount(indices, minlength=self.width, split_every=8).persist()
            self._counts = Kept(counts, gather=False)
        elif self._counts is None:
            self._counts = Kept(np.bincount(self.indices.whole(), minlength=self.width))
        return self._counts

    def __getitem__(self, rows: np.ndarray) -> scipy.sparse.csr_array:
        starts, stops = self.indptr.take(np.stack([rows, rows + 1]))
        indptr = np.concatenate([[0], np.cumsum(stops - starts)])
        places = np.repeat(starts - indptr[:-1], stops - starts) + np.arange(indptr[-1])
        return _matrix(self.width, indptr, self.indices.take(places), self.data and self.data.take(places))


def _matrix(width: int, indptr: np.ndarray, indices: np.ndarray, data: Any) -> scipy.sparse.csr_array:
    data = np.ones(len(indices), bool) if data is None else data
    matrix = scipy.sparse.csr_array((data, indices, indptr), (len(indptr) - 1, width))
    matrix.check_format()
    return matrix


def _block(width: int, ends: np.ndarray, indices: np.ndarray, data: Any = None) -> scipy.sparse.csr_array:
    """Some rows, from where each ends among the entries of the whole matrix."""
    return _matrix(width, np.concatenate([[0], ends - ends[-1:] + len(indices)]), indices, data)
