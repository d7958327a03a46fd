"""The loops over sparse pieces and over a row's entries, and what they ask of memory ahead of time."""

from collections.abc import Callable

from ...runtime.program import LONG_SUM
from .arrays import Arguments, Pointer
from .values import Scope, Shifted, Value, Variable, least, loop

_AHEAD = 12  # entries: about the latency of the last-level cache
_MOST_ASKED = 256  # cells of a row; the hardware follows the rest
_STREAM_AHEAD, _STREAM_RUN = 384, 32  # entries of a piece that are asked for at the start of each row


class PieceLoop:
    """A loop over the sparse pieces, each of which has a row of words."""

    def __init__(self, arguments: Arguments, scope: Scope) -> None:
        self.arguments, table = arguments, Pointer.at(arguments.table.load(arguments.number(1)), "int64")
        index = loop(scope, 0, arguments.table.load(arguments.number(0)))
        self.scope, self._words = index.scope, Pointer.at(table.load(index), "int64")
        self.starts = Pointer.at(self.word(0), "int64")

    def word(self, column: int) -> Value:
        return self._words.load(self.arguments.number(column))


class EntryLoop:
    """A loop over a row's entries in a piece. The loop over pieces is inside the row's, or around it.

    With `in_runs`, it takes a long row a *run* at a time: as many entries as may be added up in float32.
    """

    def __init__(self, piece: PieceLoop, row: Value, rank: int, in_runs: bool, is_first: bool) -> None:
        self.piece, self.row, self.is_first = piece, row, is_first
        self.first, self.last = piece.starts.load(row), piece.starts.load(row + 1)
        self.scope = self.run = self.first.scope
        start, stop = self.first, self.last
        if in_runs:
            start = loop(self.scope, start, stop, LONG_SUM)
            self.run, stop = start.scope, least(start + LONG_SUM, stop)
        self.index = loop(self.run, start, stop)
        self._along = [self.stream(2 * axis - 1, "int32") for axis in range(1, rank)]
        self.columns = [self._column(axis, self.index) for axis in range(1, rank)]
        self.unfinished: set[int] = set()  # targets that it adds to
        self.after_run: list[Callable[[], None]] = []
        self.after: list[Callable[[], None]] = []
        self._counted: tuple[Variable, Value] | None = None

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
            pointer.prefetch(self.first + _STREAM_AHEAD, self.scope, _STREAM_RUN)
        return pointer

    def prefetch(self, array: Pointer, axis: int, length: Value, cells: int, rows: Value) -> None:
        """Asks early for the row of an array that a later entry will gather."""
        ahead = least(self.piece.starts.load(rows) - self.last, _AHEAD)  # within the piece
        array.prefetch(
            self._column(axis, Shifted(self.index, ahead)) * length, self.index.scope, min(cells, _MOST_ASKED)
        )

    def close(self) -> None:
        self.index.scope.close(self.run)
        for finish in self.after_run:
            finish()
        self.run.close(self.row.scope)
        for finish in self.after:
            finish()

    def _column(self, axis: int, entry: Value) -> Value:
        return Shifted(self._along[axis - 1].load(entry).to("int64"), self.piece.word(2 * axis))
