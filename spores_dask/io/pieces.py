"""Parses the parts of a file side by side, on the workers if it is large, and deals their entries into chunks."""

import itertools
import operator
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask.threaded
import numpy as np
import scipy.sparse
import sparse
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from ..cluster.connections import call_on_each, current_client
from ..compat.dask_internals import make_array
from ..compat.large_graphs import sent_on_purpose
from ..runtime.boxes import ranges
from ..runtime.entries import canonical
from .arrays import is_auto, normalize, split_columns
from .chunking import sampled_chunks
from .metas import empty_meta

ON_WORKERS_ABOVE = 2**26  # bytes; less is read on the client, where the file surely is
LONGEST_AXIS = 2**31 - 1
_SAMPLED = 64  # one row number in this many entries goes to the client, to balance the chunks


class Piece(NamedTuple):
    """Entries in any order. `facts` is what the reader needs to know of them on the client."""

    rows: np.ndarray
    cols: np.ndarray
    values: np.ndarray
    facts: Any


class Shift(NamedTuple):
    """Where a piece's own row or column numbers go: each by an offset, or by a table."""

    rows: int | np.ndarray = 0
    cols: int | np.ndarray = 0


def joined(pieces: Sequence[Piece], facts: Any) -> Piece:
    pieces = [piece for piece in pieces if len(piece.rows)] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]._replace(facts=facts)
    rows, cols, values = map(np.concatenate, list(zip(*pieces, strict=True))[:3])
    return Piece(rows, cols, values, facts)


Numbering = Callable[[Sequence[Any]], tuple[Any, Sequence[Shift]]]


def is_for_workers(nbytes: int) -> bool:
    return nbytes > ON_WORKERS_ABOVE and current_client() is not None


class Parsed:
    """With `numbering`, the facts of all pieces become the `ids`, and a shift for each piece. That happens where the
    pieces are, since their facts may be as long as they."""

    def __init__(self, parsers: Sequence[Callable[[], Piece]], nbytes: int, numbering: Numbering | None = None) -> None:
        self._scheduler, self._numbering = current_client() if is_for_workers(nbytes) else None, numbering
        self._shifts: Sequence[Shift] = [Shift()] * len(parsers)
        try:
            self._parse(parsers)
        except FileNotFoundError:
            if self._scheduler is None:
                raise
            self._scheduler = None  # the workers do not share the client's files
            self._parse(parsers)

    def _parse(self, parsers: Sequence[Callable[[], Piece]]) -> None:
        if self._scheduler is None:
            self._pieces = list(
                dask.threaded.get({n: Task(n, p) for n, p in enumerate(parsers)}, list(range(len(parsers))))
            )
            summaries = list(map(_summary, self._pieces))
            if self._numbering:
                self.ids, self._shifts = self._numbering([piece.facts for piece in self._pieces])
        else:
            self._pieces = self._scheduler.map(operator.call, parsers, pure=False)
            if self._numbering:
                self._number_on_workers(self._scheduler)
            summaries = call_on_each(self._scheduler, _summary, self._pieces)
        self.facts, self._samples, self._counts, self._dtypes = zip(*summaries, strict=True)

    def _number_on_workers(self, client: Any) -> None:
        numbered = client.submit(self._numbering, client.map(operator.attrgetter("facts"), self._pieces))
        shifts = client.map(_shift_of, [numbered] * len(self._pieces), range(len(self._pieces)))
        self._pieces = client.map(_moved, self._pieces, shifts)
        (self.ids,) = call_on_each(client, _ids_of, [numbered])

    def assemble(self, shape: tuple[int, int], chunks: Any, shifts: Sequence[Shift] | None = None) -> Array:
        """A persisted array. Entries of the same cell are added up."""
        shifts, dtype = shifts or self._shifts, np.result_type(*self._dtypes)
        if is_auto(chunks):
            sample = np.concatenate([shifted(s, shift.rows) for s, shift in zip(self._samples, shifts, strict=True)])
            chunks = sampled_chunks(shape, sample, sum(self._counts))
        sizes, name = normalize(chunks, shape, dtype), f"read-{uuid.uuid4().hex}"
        edges, graph = np.cumsum(sizes[0]), dict[Any, Task]()
        waiting, self._pieces = dict(enumerate(self._pieces)), []
        for n, shift in enumerate(shifts):
            # A graph holds its arguments to the end, so a piece in this process is fetched, and then freed.
            piece = Task(None, waiting.pop, n) if self._scheduler is None else waiting[n]
            graph[f"deal-{name}", n] = Task((f"deal-{name}", n), _deal, piece, shift, edges)
        for i, bounds in enumerate(ranges(sizes[0])):
            parts = [(f"part-{name}", n, i) for n in range(len(shifts))]
            graph |= {key: Task(key, operator.getitem, TaskRef((f"deal-{name}", key[1])), i) for key in parts}
            row = f"row-{name}", i
            graph[row] = Task(row, _row_of_chunks, bounds, sizes[1], dtype, *map(TaskRef, parts))
            graph |= {(name, i, j): Task((name, i, j), operator.getitem, TaskRef(row), j) for j in range(len(sizes[1]))}
        meta = empty_meta(2, dtype, True)
        array = make_array(HighLevelGraph({name: graph}, {name: set()}), name, sizes, meta)
        keys = list(dask.core.flatten(array.__dask_keys__()))
        values = (
            dask.threaded.get(graph, keys) if self._scheduler is None else self._scheduler.get(graph, keys, sync=False)
        )
        array = make_array(
            HighLevelGraph({name: dict(zip(keys, values, strict=True))}, {name: set()}), name, sizes, meta
        )
        sent_on_purpose(array.dask.layers[name], 0 if self._scheduler else sum(chunk.nbytes for chunk in values))
        return array


def _ids_of(numbered: tuple[Any, Sequence[Shift]]) -> Any:
    return numbered[0]


def _shift_of(numbered: tuple[Any, Sequence[Shift]], n: int) -> Shift:
    return numbered[1][n]


def _moved(piece: Piece, shift: Shift) -> Piece:
    return Piece(shifted(piece.rows, shift.rows), shifted(piece.cols, shift.cols), piece.values, None)


def _summary(piece: Piece) -> tuple[Any, np.ndarray, int, np.dtype]:
    return piece.facts, piece.rows[::_SAMPLED].copy(), len(piece.rows), piece.values.dtype


def shifted(positions: np.ndarray, shift: int | np.ndarray) -> np.ndarray:
    return shift[positions] if isinstance(shift, np.ndarray) else positions + shift if shift else positions


def _deal(piece: Piece, shift: Shift, edges: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    """The piece's entries for each row of chunks."""
    columns = rows, *_ = shifted(piece.rows, shift.rows), shifted(piece.cols, shift.cols), piece.values
    if (rows[1:] >= rows[:-1]).all():
        ends = rows.searchsorted(edges.astype(rows.dtype))
    else:
        owners = np.arange(len(edges), dtype=np.min_scalar_type(len(edges)))
        if edges[-1] < 8 * len(rows):
            owner = np.repeat(owners, np.diff(edges, prepend=0)).take(rows)
        else:
            owner = owners[edges.searchsorted(rows, "right")]
        order, ends = np.argsort(owner, kind="stable"), np.bincount(owner, minlength=len(edges)).cumsum()
        columns = (rows[order], columns[1][order], columns[2][order])
    return [tuple(column[low:high] for column in columns) for low, high in itertools.pairwise([0, *ends])]


def _row_of_chunks(bounds: tuple[int, int], widths: tuple[int, ...], dtype: Any, *parts: Any) -> list[sparse.COO]:
    rows, cols, values = zip(*parts, strict=True)
    coords, shape = np.empty((2, sum(map(len, rows))), np.int32), (bounds[1] - bounds[0], sum(widths))
    np.concatenate(rows, out=coords[0]), np.concatenate(cols, out=coords[1])
    coords[0] -= bounds[0]
    data = np.concatenate(values, dtype=dtype)
    ordered = (coords[0, 1:] > coords[0, :-1]) | ((coords[0, 1:] == coords[0, :-1]) & (coords[1, 1:] > coords[1, :-1]))
    if shape[0] > 10 * len(data):  # a counting sort needs memory for every row
        coords, data = canonical(coords, data, tuple((0, n) for n in shape))[:2]
    elif not ordered.all():
        by_rows = scipy.sparse.coo_array((data, tuple(coords)), shape).tocsr()
        data, coords = by_rows.data, coords if by_rows.nnz == len(data) else coords[:, : by_rows.nnz].copy()
        coords[0] = np.repeat(np.arange(shape[0], dtype=np.int32), np.diff(by_rows.indptr))
        coords[1] = by_rows.indices
    return split_columns(coords, data, shape[0], widths)
