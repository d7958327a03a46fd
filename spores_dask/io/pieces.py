"""Parses the parts of a file side by side, on the workers if it is large, and deals their entries into chunks."""

import itertools
import operator
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask.threaded
import numpy as np
import scipy.sparse
from dask.array.core import Array
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from ..cluster.connections import call_on_each, current_client
from ..compat.clusters import sent_on_purpose
from ..compat.dask_internals import make_array
from ..runtime.boxes import ranges
from .arrays import empty_meta, is_auto, normalize, sampled_chunks, split_columns, with_repeats
from .sources import File

ON_WORKERS_ABOVE = 2**26  # bytes; one smaller file is read on the client, where it surely is
LONGEST_AXIS = 2**31 - 1
DUPLICATES = ("sum", "mean", "last", "error")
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
    drops: bool = False  # whether a table has -1 for entries that are to be left out


def empty_piece(dtype: Any) -> Piece:
    return Piece(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, dtype), None)


def joined(pieces: Sequence[Piece], facts: Any) -> Piece:
    pieces = [piece for piece in pieces if len(piece.rows)] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]._replace(facts=facts)
    rows, cols, values = map(np.concatenate, list(zip(*pieces, strict=True))[:3])
    return Piece(rows, cols, values, facts)


def is_for_workers(files: Sequence[File]) -> bool:
    return current_client() is not None and (len(files) > 1 or sum(file.size for file in files) > ON_WORKERS_ABOVE)


class Parsed:
    """The parsed pieces of some files. With `numbering`, the facts of all pieces become the `ids`, and a shift for each
    piece. That happens where the pieces are, since their facts may be as long as they."""

    def __init__(
        self,
        parsers: Sequence[Callable[[], Piece] | Delayed],
        files: Sequence[File],
        numbering: Callable[[Sequence[Any]], tuple[Any, Sequence[Shift]]] | None = None,
    ) -> None:
        lazy = any(isinstance(parser, Delayed) for parser in parsers)  # the partitions of a Dask data frame
        self._scheduler = current_client() if lazy or is_for_workers(files) else None
        self._name, self._numbering = files[0].name if files else "The data frame", numbering
        self._shifts: Sequence[Shift] = [Shift()] * len(parsers)
        tasks = [
            parser if isinstance(parser, Delayed) else dask.delayed(parser, traverse=False)() for parser in parsers
        ]
        try:
            self._parse(tasks)
        except FileNotFoundError:
            if self._scheduler is None or lazy:
                raise
            self._scheduler = None  # the workers do not share the client's files
            self._parse(tasks)

    def _parse(self, tasks: list[Delayed]) -> None:
        if self._scheduler is None:
            self._pieces = list(dask.compute(*tasks, scheduler="threads"))
            if self._numbering:
                self.ids, self._shifts = self._numbering([piece.facts for piece in self._pieces])
                self._pieces = [piece._replace(facts=None) for piece in self._pieces]
            summaries = list(map(_summary, self._pieces))
        else:
            self._pieces = self._scheduler.compute(tasks)
            if self._numbering:
                self._number_on_workers(self._scheduler)
            summaries = call_on_each(self._scheduler, _summary, self._pieces)
        self.facts, self._samples, self._counts, self._dtypes = zip(*summaries, strict=True)

    def _number_on_workers(self, client: Any) -> None:
        numbered = client.submit(self._numbering, client.map(operator.attrgetter("facts"), self._pieces))
        shifts = client.map(_shift_of, [numbered] * len(self._pieces), range(len(self._pieces)))
        self._pieces = client.map(_moved, self._pieces, shifts)
        (self.ids,) = call_on_each(client, _ids_of, [numbered])

    def assemble(
        self,
        shape: tuple[int, int],
        chunks: Any,
        shifts: Sequence[Shift] = (),
        duplicates: str = "sum",
        ids: Any = None,
    ) -> Array:
        """A persisted array. `ids` are what an error calls the rows and the columns."""
        shifts = shifts or self._shifts
        dtype = np.result_type(*self._dtypes, *[float] * (duplicates == "mean"))
        if is_auto(chunks):
            sample = np.concatenate([shifted(s, shift.rows) for s, shift in zip(self._samples, shifts, strict=True)])
            sample = sample[sample >= 0]
            chunks = sampled_chunks(shape, sample, min(sum(self._counts), _SAMPLED * len(sample)))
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
            graph[row] = Task(row, _row_of_chunks, bounds, sizes[1], dtype, duplicates, *map(TaskRef, parts))
            graph |= {(name, i, j): Task((name, i, j), operator.getitem, TaskRef(row), j) for j in range(len(sizes[1]))}
            graph[f"repeats-{name}", i] = Task((f"repeats-{name}", i), operator.getitem, TaskRef(row), -1)
        indices = list(np.ndindex(*map(len, sizes)))
        keys = [(name, *index) for index in indices] + [(f"repeats-{name}", i) for i in range(len(edges))]
        if self._scheduler is None:
            values = dask.threaded.get(graph, keys)
            repeats = values[len(indices) :]
        else:
            values = self._scheduler.get(graph, keys, sync=False)
            repeats = call_on_each(self._scheduler, tuple, values[len(indices) :])
        self.used = sum(tally[2] for tally in repeats)  # of the entries in the files
        count, cell = sum(repeat[0] for repeat in repeats), next((repeat[1] for repeat in repeats if repeat[1]), None)
        if duplicates == "error" and cell:
            row_id, col_id = (str(labels[n]) for labels, n in zip(ids or map(range, shape), cell, strict=True))
            raise ValueError(
                f"{self._name}: row {row_id[:60]!r} and column {col_id[:60]!r} have more than one entry ({count:,} "
                "repeated in all). "
                "Give `duplicates` as 'mean', 'last' or 'sum'."
            )
        meta, layer = empty_meta(2, dtype, True), dict(zip(keys, values[: len(indices)], strict=False))
        array = make_array(HighLevelGraph({name: layer}, {name: set()}), name, sizes, meta)
        sent_on_purpose(array.dask.layers[name], 0 if self._scheduler else sum(part.nbytes for part in layer.values()))
        return with_repeats(array, count, duplicates)


def _ids_of(numbered: tuple[Any, Sequence[Shift]]) -> Any:
    return numbered[0]


def _shift_of(numbered: tuple[Any, Sequence[Shift]], n: int) -> Shift:
    return numbered[1][n]


def _moved(piece: Piece, shift: Shift) -> Piece:
    rows, cols = shifted(piece.rows, shift.rows), shifted(piece.cols, shift.cols)
    kept = (rows >= 0) & (cols >= 0) if shift.drops else slice(None)
    return Piece(rows[kept], cols[kept], piece.values[kept], None)


def _summary(piece: Piece) -> tuple[Any, np.ndarray, int, np.dtype]:
    return piece.facts, piece.rows[::_SAMPLED].copy(), len(piece.rows), piece.values.dtype


def shifted(positions: np.ndarray, shift: int | np.ndarray) -> np.ndarray:
    return shift[positions] if isinstance(shift, np.ndarray) else positions + shift if shift else positions


def _deal(piece: Piece, shift: Shift, edges: np.ndarray) -> list[tuple[np.ndarray, ...]]:
    """The piece's entries for each row of chunks."""
    columns = rows, *_ = _moved(piece, shift)[:3]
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


def _row_of_chunks(bounds: tuple[int, int], widths: tuple[int, ...], dtype: Any, duplicates: str, *parts: Any) -> Any:
    """The chunks of one row of blocks, made from its parts of the pieces. After them come how many entries repeat a
    cell, one such cell unless they are summed, and how many entries there were."""
    rows, cols, values = zip(*parts, strict=True)
    coords, shape = np.empty((2, sum(map(len, rows))), np.int32), (bounds[1] - bounds[0], sum(widths))
    np.concatenate(rows, out=coords[0]), np.concatenate(cols, out=coords[1])
    coords[0] -= bounds[0]
    data, count, cell = np.concatenate(values, dtype=dtype), coords.shape[1], None
    ordered = (coords[0, 1:] > coords[0, :-1]) | ((coords[0, 1:] == coords[0, :-1]) & (coords[1, 1:] > coords[1, :-1]))
    by_rows, is_ordered = None, ordered.all()
    if not is_ordered and duplicates in ("sum", "error") and shape[0] <= 10 * count:  # memory is needed for every row
        by_rows = scipy.sparse.coo_array((data, tuple(coords)), shape).tocsr()  # a counting sort, which adds up repeats
    if by_rows is not None and (duplicates == "sum" or by_rows.nnz == count):
        data, coords = by_rows.data, coords if by_rows.nnz == count else coords[:, : by_rows.nnz].copy()
        coords[0] = np.repeat(np.arange(shape[0], dtype=np.int32), np.diff(by_rows.indptr))
        coords[1] = by_rows.indices
    elif not is_ordered:
        cells = coords[0].astype(np.int64) * shape[1] + coords[1]
        order = np.argsort(cells, kind="stable")  # which keeps the file's order within a cell
        firsts = np.flatnonzero(np.diff(cells[order], prepend=-1))
        sizes, coords, data = np.diff(firsts, append=count), coords.take(order[firsts], axis=1), data[order]
        data = data[firsts + sizes - 1] if duplicates == "last" else np.add.reduceat(data, firsts, dtype=dtype)
        data = data / sizes if duplicates == "mean" else data
        cell = (coords[:, sizes.argmax()] + (bounds[0], 0)).tolist() if len(data) < count else None
    return [*split_columns(coords, data, shape[0], widths), (count - len(data), cell, count)]
