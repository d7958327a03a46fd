"""The loops over sparse pieces and over a row's entries, and what they ask of memory ahead of time."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from ...runtime.program import LONG_SUM
from .arrays import Arguments, Pointer
from .values import Scope, Shifted, Value, Variable, innermost, least, loop, where

_STREAM_RUN = 32  # entries of a piece that are asked for at the start of each row


class Indices(NamedTuple):
    """A piece's row pointers or columns. Their width is left to `runtime.compiler.PieceFormat`."""

    array: Pointer
    kind: Literal["pointer", "column"]

    def element(self, at: Value) -> Pointer:
        scope, array = innermost(self.array.address.scope, at.scope), self.array.address.code
        address = scope.once(f"call ptr @{self.kind}_address(ptr {array}, i64 {at.code})")
        return Pointer(Value([address], "pointer", scope), "int32")

    def load(self, at: Value) -> Value:
        if isinstance(at, Shifted):
            return self._replace(array=self.element(at.shift)).load(at.index)
        address = self.element(at).address
        return Value([address.scope.once(f"call i64 @{self.kind}(ptr {address.code})")], "int64", address.scope)


def has_ones(root: Scope) -> Value:
    """Whether the format says that every stored value is 1. LLVM then drops their loads."""
    return Value([root.once("call i1 @has_ones()")], "bool", root)


def _refuse_if(is_wrong: Value) -> None:
    """Fails on a wrong index, unless the format is one whose indices need no check."""
    root = is_wrong.scope.root
    is_wrong.scope.refuse_if((is_wrong & Value([root.once("call i1 @is_checked()")], "bool", root)).code)


class PieceLoop:
    """A loop over the sparse pieces, each of which has a row of words."""

    def __init__(self, arguments: Arguments, scope: Scope) -> None:
        self.arguments, table = arguments, Pointer.at(arguments.table.load(arguments.number(1)), "int64")
        count = arguments.table.load(arguments.number(0))
        index = loop(scope, 0, Value([count.scope.once(f"call i64 @pieces(i64 {count.code})")], "int64", count.scope))
        index.scope.keep_plain()
        self.scope, self._words = index.scope, Pointer.at(table.load(index), "int64")
        self.starts = Indices(Pointer.at(self.word(0), "int64"), "pointer")

    def word(self, column: int) -> Value:
        return self._words.load(self.arguments.number(column))


class EntryLoop:
    """A loop over a row's entries in a piece. The loop over pieces is inside the row's, or around it.

    With `in_runs`, it takes a long row a *run* at a time: as many entries as may be added up in float32.
    """

    def __init__(self, piece: PieceLoop, row: Value, rank: int, in_runs: bool, is_first: bool) -> None:
        self.piece, self.row, self.is_first, self.tuning = piece, row, is_first, piece.arguments.tuning
        self.first, self.last = piece.starts.load(row), piece.starts.load(row + 1)
        self.scope = self.run = self.first.scope
        start, stop = self.first, self.last
        if in_runs:
            start = loop(self.scope, start, stop, LONG_SUM)
            self.run, stop = start.scope, least(start + LONG_SUM, stop)
        self.index = loop(self.run, start, stop)
        self._along = [Indices(Pointer.at(piece.word(3 * axis - 2), "int32"), "column") for axis in range(1, rank)]
        for indices in self._along if is_first else ():
            for step in 0, _STREAM_RUN // 2:
                indices.element(self.first + (self.tuning.stream_ahead + step)).prefetch(row.like(0), self.scope, 1)
        self.columns = [self._column(axis, self.index) for axis in range(1, rank)]
        self.unfinished: set[int] = set()  # targets that it adds to
        self.after_run: list[Callable[[], None]] = []
        self.after: list[Callable[[], None]] = []
        self._counted: tuple[Variable, Value] | None = None

    def check(self, rows: Value, columns: bool) -> None:
        """Fails unless the row's entries lie within the piece's, and with `columns` within its shape."""
        first, last, end = (at.to("uint64") for at in (self.first, self.last, self.piece.starts.load(rows)))
        _refuse_if((first > last) | (last > end))
        for axis, indices in enumerate(self._along if columns else (), 1):
            _refuse_if(indices.load(self.index).to("uint64") >= self.piece.word(3 * axis).to("uint64"))

    def counted(self) -> tuple[Variable, Value]:
        """The number of the row's entries in all the pieces so far, and this one's place among those."""
        if self._counted is None:
            count = Variable(self.row.scope, self.row.like(0), 0)
            shift = count.get(self.scope) - self.first
            count.set(self.scope, shift + self.last)
            self._counted = count, self.index + shift
        return self._counted

    def stream(self, column: int, dtype: str) -> Pointer:
        """An array with an element for each entry. The hardware loses track of several that are each read a
        few entries at a time."""
        pointer = Pointer.at(self.piece.word(column), dtype)
        if self.is_first and self.scope.known.setdefault(("stream", column), pointer) is pointer:
            ahead = where(has_ones(self.scope.root), 0, self.first + self.tuning.stream_ahead)
            pointer.prefetch(ahead, self.scope, _STREAM_RUN)
        return pointer

    def prefetch(self, array: Pointer, axis: int, length: Value, cells: int, rows: Value) -> None:
        """Asks early for the row of an array that a later entry will gather."""
        ahead = least(self.piece.starts.load(rows) - self.last, self.tuning.gather_ahead)  # within the piece
        array.prefetch(
            self._column(axis, Shifted(self.index, ahead)) * length,
            self.index.scope,
            min(cells, self.tuning.gather_cells),
        )

    def close(self) -> None:
        self.index.scope.close(self.run)
        for finish in self.after_run:
            finish()
        self.run.close(self.row.scope)
        for finish in self.after:
            finish()

    def _column(self, axis: int, entry: Value) -> Value:
        return Shifted(self._along[axis - 1].load(entry), self.piece.word(3 * axis - 1))
