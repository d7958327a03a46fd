"""`RemoteArray`: a solver's dense array on the workers, with as much of NumPy's interface as the solvers use.

Its algebra needs no plan: NumPy runs on each shard where that lies, and only partial sums move. An operation is only
recorded. The work is sent when a value is needed, as by `float`, `if` or `np.asarray`.
"""

import itertools
import math
import operator
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import Task, TaskRef
from numpy.lib.mixins import NDArrayOperatorsMixin

from ...cluster.placement import Place, kept, of_layer, pinned, worker_addresses
from ...ir.sharding import WHOLE, Sharding
from ...runtime.fused import joined, reduced
from ...runtime.memo import IdentityMemo
from ..sharding import places_of
from .fusion import HOME, Thunk
from .recorder import Recorder

Shape = tuple[int, ...]
_replicas: IdentityMemo[Sequence[Any]] = IdentityMemo()


class RemoteArray(NDArrayOperatorsMixin):
    """An array that is whole on one worker, or sharded along one axis. It has a thunk for each shard.

    A single number that has been read has its `value` instead, and operations on it then run at once.
    """

    def __init__(
        self, recorder: Recorder, shape: Shape, dtype: Any, sharding: Sharding, thunks: Sequence[Thunk]
    ) -> None:
        self.recorder, self.shape, self.dtype, self.sharding, self.thunks = (
            recorder,
            shape,
            np.dtype(dtype),
            sharding,
            thunks,
        )
        self.value: Any = None
        recorder.add_array(self)

    @classmethod
    def of_calls(
        cls, recorder: Recorder, shape: Shape, dtype: Any, sharding: Sharding, function: Any, *arguments: Sequence[Any]
    ) -> "RemoteArray":
        """The array whose shards the function makes. Each argument is given for each shard."""
        places, nbytes = _places(sharding), math.prod(shape) * np.dtype(dtype).itemsize
        calls = zip(zip(*arguments, strict=True), places, strict=True)
        thunks = [Thunk(function, given, place, nbytes // len(places)) for given, place in calls]
        return cls(recorder, shape, dtype, sharding, thunks)

    @classmethod
    def of_numpy(cls, recorder: Recorder, values: Any, sharding: Sharding = WHOLE) -> "RemoteArray":
        values = np.asarray(values)
        return cls.of_calls(recorder, values.shape, values.dtype, sharding, np.asarray, _shards(values, sharding))

    @classmethod
    def of_dask(cls, recorder: Recorder, array: Array, sharding: Sharding) -> "RemoteArray":
        """An array whose chunks are futures, one for each shard."""
        futures = [array.dask[key] for key in flatten(array.__dask_keys__())]
        return cls(recorder, array.shape, array.dtype, sharding, list(map(Thunk.of_future, futures, _places(sharding))))

    def learn(self, value: Any) -> None:
        self.value, self.thunks = self.dtype.type(value), ()

    def shards(self, sharding: Sharding) -> Sequence[Any]:
        """The array's thunks in that sharding. If it is one of several shards, the array keeps it from now on."""
        if not self.thunks:
            return [self.value]
        if sharding == self.sharding:
            return self.thunks
        first, nbytes = self.thunks[0], self.size * self.dtype.itemsize
        if first.function is np.asarray and not (self.sharding.split or first.sources()):
            # It has not been sent yet, so each shard can go straight to its worker.
            self.sharding, self.thunks = sharding, self.of_numpy(self.recorder, first.arguments[0], sharding).thunks
            return self.thunks
        if not sharding.split:
            return [Thunk(joined, [*self.sharding.split, *self.thunks], HOME, nbytes)]
        (axis,), (edges,) = sharding.split, sharding.edges
        if self.sharding.split == sharding.split:
            old_edges, old = self.sharding.edges[0], self.thunks
        else:
            old_edges, old = (0, self.shape[axis]), self.shards(WHOLE)
        thunks = []
        for (low, high), place in zip(itertools.pairwise(edges), _places(sharding), strict=True):
            pieces = []
            for thunk, (start, stop) in zip(old, itertools.pairwise(old_edges), strict=True):
                if (count := min(high, stop) - max(low, start)) > 0:
                    index = _along(axis, max(low - start, 0), min(high, stop) - start)
                    pieces.append(Thunk(operator.getitem, [thunk, index], thunk.place, nbytes * count // edges[-1]))
            thunks.append(Thunk(joined, [axis, *pieces], place, sum(piece.nbytes for piece in pieces)))
        self.sharding, self.thunks = sharding, thunks
        return thunks

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(read(self)[0], dtype)

    def __float__(self) -> float:
        return float(read(self)[0])

    def __bool__(self) -> bool:
        return bool(read(self)[0])

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        if options.get("out", (None,))[0] is self:  # `a += b` gives a new array, as it does for a number
            del options["out"]
        if method != "__call__" or options or not all(map(_is_operand, operands)):
            return NotImplemented
        return _product(*operands) if ufunc is np.matmul else _elementwise(ufunc, *operands)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function not in _FUNCTIONS or not all(issubclass(kind, RemoteArray | np.ndarray) for kind in types):
            return NotImplemented
        return _FUNCTIONS[function](*arguments, **options)

    @property
    def T(self) -> "RemoteArray":
        sharding = self.sharding._replace(split=tuple(self.ndim - 1 - axis for axis in self.sharding.split))
        return self.of_calls(self.recorder, self.shape[::-1], self.dtype, sharding, np.transpose, self.thunks)

    def astype(self, dtype: Any, copy: bool = False) -> Any:
        return self if dtype == self.dtype else _elementwise(partial(np.asarray, dtype=dtype), self)

    def sum(self, axis: int | None = None, keepdims: bool = False) -> Any:
        return self._reduced(np.sum, axis, keepdims)

    def mean(self, axis: int, keepdims: bool = False) -> Any:
        return self.sum(axis, keepdims) / self.shape[axis]

    def max(self) -> Any:
        return self._reduced(np.max)

    def min(self) -> Any:
        return self._reduced(np.min)

    def any(self) -> Any:
        return self._reduced(np.any)

    def all(self) -> Any:
        return self._reduced(np.all)

    def _reduced(self, reduction: Callable[..., Any], axis: int | None = None, keepdims: bool = False) -> Any:
        if not self.shape:
            return _elementwise(reduction, self)
        gone = range(self.ndim) if axis is None else [axis % self.ndim]
        left = [at for at in range(self.ndim) if keepdims or at not in gone]
        shape = tuple(1 if at in gone else self.shape[at] for at in left)
        function, dtype = partial(reduction, axis=axis, keepdims=keepdims), reduction(np.ones(1, self.dtype)).dtype
        if self.sharding.split and self.sharding.split[0] in gone:
            return _combined(self.recorder, shape, dtype, self.sharding, reduction, function, self.thunks)
        sharding = self.sharding._replace(split=tuple(map(left.index, self.sharding.split)))
        return self.of_calls(self.recorder, shape, dtype, sharding, function, self.thunks)


def read(*values: Any) -> list[Any]:
    """The values, with NumPy's arrays and numbers in the place of remote ones. They all take one graph."""
    unknown = [value for value in values if isinstance(value, RemoteArray) and value.thunks]
    arrays = [array for array in unknown if array.shape]
    shards = iter(unknown[0].recorder.fetch([thunk for array in arrays for thunk in array.thunks]) if unknown else ())
    found = {}
    for array in arrays:
        axis = array.sharding.split[0] if array.sharding.split else 0
        found[id(array)] = np.concatenate(list(itertools.islice(shards, len(array.thunks))), axis)
    return [found[id(value)] if id(value) in found else _known(value) for value in values]


def persisted(arrays: Sequence[RemoteArray]) -> list[Array]:
    """The arrays as persisted Dask arrays, which outlive their solver."""
    recorder, lazy = arrays[0].recorder, []
    copies = [_elementwise(np.asarray, array).thunks for array in arrays]
    recorder.flush(every := list(itertools.chain.from_iterable(copies)))
    replicas = recorder.snapshot(every) if recorder.replicas else ()
    for array, thunks in zip(arrays, copies, strict=True):
        name, chunks = f"spores-solved-{uuid.uuid4().hex}", array.sharding.chunks(array.shape)
        futures = {(name, *index): x.future for index, x in zip(np.ndindex(*map(len, chunks)), thunks, strict=True)}
        tasks = {key: Task(key, np.asarray, TaskRef(future.key)) for key, future in futures.items()}
        notes = pinned(places_of(name, chunks, array.sharding), worker_addresses(recorder.client))
        layer = MaterializedLayer(tasks | {future.key: future for future in futures.values()}, notes or None)
        lazy.append(of_layer(layer, name, chunks, np.empty((0,) * array.ndim, array.dtype)))
    for result in (results := kept(lazy)):
        _replicas.get([result.dask.layers[result.name]], lambda: replicas)
    return results


def _known(value: Any) -> Any:
    return value.value if type(value) is RemoteArray and not value.thunks else value


def _is_operand(value: Any) -> bool:
    return isinstance(value, RemoteArray | np.ndarray | np.generic | int | float)


def _places(sharding: Sharding) -> list[Place]:
    if not sharding.split:
        return [HOME]
    (axis,), (edges,) = sharding.split, sharding.edges
    return [sharding.place((0,) * axis + (low,)) for low in edges[:-1]]


def _along(axis: int, low: int, high: int) -> tuple[slice, ...]:
    return (*(slice(None),) * axis, slice(low, high))


def _shards(operand: Any, sharding: Sharding) -> Sequence[Any]:
    if isinstance(operand, RemoteArray):
        return operand.shards(sharding)
    if not sharding.split:
        return [operand]
    return [operand[_along(sharding.split[0], *bounds)] for bounds in itertools.pairwise(sharding.edges[0])]


def _finest(operands: Sequence[Any]) -> RemoteArray:
    """The operand with the most shards, whose sharding the others follow."""
    return max((operand for operand in operands if isinstance(operand, RemoteArray)), key=lambda a: len(a.thunks))


def _beside(leader: RemoteArray, operand: Any, axis: int | None) -> Sequence[Any]:
    """What each of the leader's shards meets of the operand: a shard along that axis, or else all of it."""
    if axis is not None:
        return _shards(operand, leader.sharding._replace(split=(axis,)))
    if isinstance(operand, np.ndarray) and len(leader.thunks) > 1:  # so that it is sent once
        operand = RemoteArray.of_numpy(leader.recorder, operand)
    return [*_shards(operand, WHOLE)] * len(leader.thunks)


def _combined(
    recorder: Recorder,
    shape: Shape,
    dtype: Any,
    sharding: Sharding,
    reduction: Any,
    function: Any,
    *arguments: Sequence[Any],
) -> RemoteArray:
    """The reduction of the partial results that the function gives for each shard."""
    nbytes, calls = math.prod(shape) * np.dtype(dtype).itemsize, zip(*arguments, strict=True)
    parts = [Thunk(function, given, place, nbytes) for given, place in zip(calls, _places(sharding), strict=True)]
    total = Thunk(reduced, [reduction, *parts], HOME, nbytes) if len(parts) > 1 else parts[0]
    return RemoteArray(recorder, shape, dtype, WHOLE, [total])


def _elementwise(function: Callable[..., Any], *given: Any) -> Any:
    operands = list(map(_known, given))
    if RemoteArray not in map(type, operands):
        return function(*operands)
    shapes = [getattr(operand, "shape", ()) for operand in operands]
    leader, shape = _finest(operands), np.broadcast_shapes(*shapes)
    dtype = function(*(np.empty(0, x.dtype) if hasattr(x, "dtype") else x for x in operands)).dtype
    sharding, axes = WHOLE, list[int | None]([None] * len(operands))
    if leader.sharding.split:
        from_end = leader.ndim - leader.sharding.split[0]
        sharding = leader.sharding._replace(split=(len(shape) - from_end,))
        axes = [len(s) - from_end if len(s) >= from_end and s[-from_end] > 1 else None for s in shapes]
    arguments = [_beside(leader, operand, axis) for operand, axis in zip(operands, axes, strict=True)]
    return RemoteArray.of_calls(leader.recorder, shape, dtype, sharding, function, *arguments)


def _inner(*given: Any) -> Any:
    a, b = operands = list(map(_known, given))
    if not a.shape:
        return a * b
    leader = _finest(operands)
    arguments = [_shards(operand, leader.sharding) for operand in operands]
    return _combined(
        leader.recorder, (), np.result_type(a.dtype, b.dtype), leader.sharding, np.sum, np.vdot, *arguments
    )


def _product(a: Any, b: Any) -> RemoteArray:
    """The product of two matrices."""
    leader, shape, dtype = _finest([a, b]), (a.shape[0], b.shape[1]), np.result_type(a.dtype, b.dtype)
    recorder, sharding = leader.recorder, leader.sharding
    if sharding.split == (1 if leader is a else 0,):
        return _combined(
            recorder, shape, dtype, sharding, np.sum, np.matmul, _beside(leader, a, 1), _beside(leader, b, 0)
        )
    arguments = [leader.thunks if operand is leader else _beside(leader, operand, None) for operand in (a, b)]
    return RemoteArray.of_calls(recorder, shape, dtype, sharding, np.matmul, *arguments)


def _stacked(matrices: Sequence[Any]) -> RemoteArray:
    """The concatenation of matrices along their rows."""
    leader, shape = _finest(matrices), (sum(map(len, matrices)), matrices[0].shape[1])
    sharding = leader.sharding if leader.sharding.split == (1,) else WHOLE
    arguments = [_shards(matrix, sharding) for matrix in matrices]
    dtype = np.result_type(*(matrix.dtype for matrix in matrices))
    return RemoteArray.of_calls(leader.recorder, shape, dtype, sharding, partial(joined, 0), *arguments)


def _qr(tall: RemoteArray, mode: str = "reduced") -> Any:
    """The QR decomposition of a tall matrix. Each shard is decomposed, and then their triangles are."""
    recorder, dtype, width = tall.recorder, tall.dtype, tall.shape[1]
    sharding = tall.sharding if tall.sharding.split == (0,) else WHOLE
    heights = [min(height, width) for height in sharding.chunks(tall.shape)[0]]
    stacked = sharding._replace(edges=(tuple(itertools.accumulate(heights, initial=0)),)) if sharding.split else WHOLE
    function = partial(np.linalg.qr, mode=mode)
    parts = RemoteArray.of_calls(recorder, tall.shape, dtype, sharding, function, tall.shards(sharding)).thunks
    if mode == "r":
        triangles = RemoteArray.of_calls(recorder, (sum(heights), width), dtype, stacked, np.asarray, parts)
        return _qr(_whole(triangles), mode) if sharding.split else triangles
    Q = RemoteArray.of_calls(recorder, tall.shape, dtype, sharding, operator.itemgetter(0), parts)
    R = RemoteArray.of_calls(recorder, (sum(heights), width), dtype, stacked, operator.itemgetter(1), parts)
    if not sharding.split:
        return Q, R
    mixture, R = _qr(_whole(R))
    return RemoteArray.of_calls(recorder, tall.shape, dtype, sharding, np.matmul, Q.thunks, mixture.shards(stacked)), R


def _whole(array: RemoteArray) -> RemoteArray:
    return RemoteArray(array.recorder, array.shape, array.dtype, WHOLE, array.shards(WHOLE))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: partial(_elementwise, np.where),
    np.vdot: _inner,
    np.concatenate: _stacked,
    np.linalg.qr: _qr,
}
