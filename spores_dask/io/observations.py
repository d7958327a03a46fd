"""Tables with a row for each observation, read as whole columns that keep the order and the lines of the file."""

import bisect
import itertools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
import pyarrow as pa
from pyarrow import compute

from .arrays import asarray
from .columns import asked_positions, choose, id_names, is_index, positions
from .features import Column
from .ids import as_numpy, as_text
from .tables import MISSING_NUMBERS, Batch, NumberError, Table
from .triplets import Triplets, with_shared_header

MISSING_WORDS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")  # in a column of text
_QUANTITY = re.compile(r"(?i)\(?[$€£¥]? ?[-+−]?(?!0\d)[.,]?\d[\d.,'\s]*(e[-+]?\d+)?(\s?[%$€£¥]|\s[^\W\d]{1,3})?[-)]?")
_FRACTION = re.compile(r"[.,]\d*[1-9]\d*$")
_FEW_COLUMNS = 10  # triplets may come with so many numbers


class Observations(NamedTuple):
    columns: dict[Column, Any]  # NumPy's numbers with NaN for a missing one, or Arrow's text with null
    where: Callable[[int], str]  # names a row's file and line
    empty: np.ndarray  # which rows are lines of text with nothing in any column, even in those that were not read

    @property
    def height(self) -> int:
        return len(next(iter(self.columns.values())))

    def refuse(self, wrong: Any, column: Column, cause: str) -> None:
        """Raises for the first row that is wrong. `{}` in the cause stands for its value."""
        for row in np.flatnonzero(wrong)[:1].tolist():
            value = self.columns[column][row]
            shown = f"{value:.15g}" if isinstance(value, float) else repr(str(value)[:60])
            raise ValueError(f"{self.where(row)}: the column {column!r} {cause.replace('{}', shown, 1)}")

    def missing(self, column: Column) -> np.ndarray:
        values = self.columns[column]
        return np.isnan(values) if isinstance(values, np.ndarray) else np.asarray(values.is_null())

    def complete(self, advice: str | None, anywhere: bool = False) -> np.ndarray:
        """Which rows have all their values. With advice, any other is refused, but for the empty rows at the end
        that spreadsheets leave, or for empty rows `anywhere`."""
        gaps = sum(self.missing(column).astype(np.int32) for column in self.columns)
        end = np.flatnonzero(~self.empty).max(initial=-1) + 1
        refused = np.asarray(gaps > 0) & ~(self.empty & anywhere)
        if advice is not None and len(rows := np.flatnonzero(refused[: end or None])):
            column = next(column for column in self.columns if self.missing(column)[rows[0]])
            others = f", as in {len(rows) - 1:,} more of the rows" * (len(rows) > 1)
            raise ValueError(f"{self.where(rows[0])}: the column {column!r} has a missing value{others}. {advice}")
        return np.asarray(gaps == 0)

    def take(self, chosen: np.ndarray) -> "Observations":
        if chosen.all():
            return self
        rows = np.flatnonzero(chosen)
        columns = {column: values.take(rows) for column, values in self.columns.items()}
        return Observations(columns, lambda n: self.where(rows[n]), self.empty[rows])


def names_of(table: Table, columns: Sequence[Column]) -> list[Column]:
    """The columns that the user gave, as the table spells them."""
    return [table.names[n] if table.names else n for n in asked_positions(table, columns)]


def index_columns(table: Table) -> list[int]:
    """The positions of a data frame's index, or of R's row names."""
    names = enumerate(table.names or ())
    unnamed = [n for n, name in names if is_index(name) and (not n or not name or re.search(r"\w", name))]
    return sorted({*table.indexed, *unnamed})


def other_columns(table: Table, taken: Sequence[Column]) -> list[Column]:
    """All columns but those, and but an index."""
    left = {*positions(table, taken), *index_columns(table)}
    return [table.names[n] if table.names else n for n in range(table.width) if n not in left]


def spellings(table: Table, n: int) -> set[str]:
    """The values in the first rows of the column at a position."""
    return {row[n] for row in table.sample if n < len(row)} - MISSING_NUMBERS


def holds_numbers(table: Table, n: int) -> bool:
    """A column that begins with quantities has to hold plain numbers, so that `5 kg` makes it no category."""
    texts = spellings(table, n)
    return 2 * sum(bool(_QUANTITY.fullmatch(text)) for text in texts) >= len(texts)


def read_columns(
    tables: list[Table], kinds: dict[Column, type], advice: dict[Column, str] | None = None
) -> Observations:
    """Reads whole columns to the client, from tables that were opened with gaps. The advice is for a column's value
    that is no number."""
    tasks, places = [], []
    for table in with_shared_header(tables):
        place = dict(zip(kinds, positions(table, list(kinds)), strict=True))
        for part in table.parts({place[column]: kind for column, kind in kinds.items()}):
            tasks.append(dask.delayed(partial(_batches, part, place, advice or {}), traverse=False)())
            places.append(place)
    parts = dask.compute(*tasks, scheduler="threads")
    batches = [(batch, place) for part, place in zip(parts, places, strict=True) for batch in part]
    columns = {}
    for column, kind in kinds.items():
        arrays = [batch.columns[place[column]] for batch, place in batches]
        if kind is float:
            columns[column] = np.concatenate([array.to_numpy(zero_copy_only=False) for array in arrays])
        else:
            columns[column] = pa.concat_arrays(list(map(as_text, arrays)))
    lines, starts = [batch.where for batch, _ in batches], [0, *itertools.accumulate(map(len, arrays))]

    def where(row: int) -> str:
        n = bisect.bisect(starts, row) - 1
        return lines[n](row - starts[n])

    empty = np.zeros(starts[-1], bool)
    for (batch, _), start in zip(batches, starts, strict=False):
        if batch.empty is not None:
            empty[start : start + len(batch.empty)] = batch.empty
    observations = Observations(columns, where, empty)
    for column in (column for column, kind in kinds.items() if kind is float):
        observations.refuse(np.isinf(columns[column]), column, "has {}, which is not a finite number.")
    return observations


def _batches(part: Any, place: dict[Column, int], advice: dict[Column, str]) -> list[Batch]:
    try:
        return list(part())
    except NumberError as error:
        column = next(column for column, n in place.items() if n == error.column)
        raise ValueError(f"{error} {advice.get(column, '')}".strip()) from None


def without_words(texts: Any, words: Sequence[str]) -> Any:
    """The text, with null for each of the words."""
    return compute.if_else(compute.is_in(texts, pa.array(words, texts.type)), None, texts)


def label_column(table: Table) -> int | None:
    """The position of the column that names a dense table's rows: an index, or a first column of text or of ids."""
    if index := index_columns(table):
        return index[0]
    is_id = bool(table.names and re.fullmatch(r"(?i)(.*[\W_])?(id|index)", table.names[0]))
    return 0 if is_id or 0 in table.texts or not holds_numbers(table, 0) else None


def is_surely_dense(table: Table) -> bool:
    """Whether the file is a table of numbers that does not pass for triplets, and has many columns or fractions in
    place of ids."""
    with suppress(ValueError):
        choose(table, None)
        return False
    aside = {label_column(table), *index_columns(table)}
    places = [n for n in range(table.width) if n not in aside]
    if id_names(table.names or ()) or not all(holds_numbers(table, n) for n in places):
        return False
    ids = places[: 2 if aside == {None} else 1]
    return len(places) > _FEW_COLUMNS or any(_FRACTION.search(text) for n in ids for text in spellings(table, n))


def dense_columns(tables: list[Table], columns: Sequence[Column] | None) -> tuple[Observations, list[Column], Any]:
    """A table of numbers with its gaps, the columns that hold the numbers, and the one that names the rows, or None."""
    first = tables[0]
    label = label_column(first)
    labels: list[Column] = [] if label is None else [label]
    chosen = other_columns(first, labels) if columns is None else names_of(first, columns)
    if not chosen:
        raise ValueError(f"{first.name} has no columns of numbers")
    if label in positions(first, chosen):
        labels = []
    kinds: dict[Column, type] = dict.fromkeys(chosen, float) | dict.fromkeys(labels, str)
    whole = read_columns(tables, kinds, dict.fromkeys(chosen, "Name the columns that hold numbers in `columns`."))
    return whole, chosen, label if labels else None


def read_dense(tables: list[Table], columns: Sequence[Column] | None, chunks: Any) -> tuple[Triplets, str]:
    """A table of numbers as a matrix with its labels and names as ids, and in words how it was understood."""
    whole, chosen, label = dense_columns(tables, columns)
    read = whole.take(whole.complete("A dense table has a number in each cell."))
    matrix = asarray(np.column_stack([read.columns[column] for column in chosen]), chunks)
    row_ids = np.arange(read.height) if label is None else as_numpy(read.columns[label])
    how = f"{tables[0].how}; a dense table" + ("" if label is None else f", whose rows are named by column {label}")
    if read.height < whole.height:
        how += f", without the {whole.height - read.height:,} empty rows at its end"
    return Triplets(matrix, row_ids, np.array(chosen)), how
