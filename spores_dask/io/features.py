"""From a table with a row for each observation to the features and the target of a linear model."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask
import numpy as np
import pyarrow as pa
import scipy.sparse

from .columns import is_index, positions
from .ids import as_text
from .tables import Table
from .triplets import with_shared_header

Column = str | int  # by name or by position
_QUANTITY = re.compile(r"(?i)[$€£¥]? ?[-+−]?(?!0\d)[.,]?\d[\d.,'\s]*(e[-+]?\d+)?(\s?[%$€£¥]|\s[^\W\d]{1,3})?")


class Feature(NamedTuple):
    column: Column
    levels: list[str] | None  # of a category; None for a number
    skipped: int = 0  # 1 if the first level is left to the intercept

    @property
    def width(self) -> int:
        return 1 if self.levels is None else len(self.levels) - self.skipped

    @property
    def names(self) -> list[str]:
        return (
            [str(self.column)]
            if self.levels is None
            else [f"{self.column}[{own}]" for own in self.levels[self.skipped :]]
        )


def name_of(table: Table, column: Column) -> Column:
    """As the table spells it."""
    (n,) = positions(table, [column])
    return table.names[n] if table.names else n


def other_columns(table: Table, taken: Sequence[Column]) -> list[Column]:
    """All but those, and but a data frame's index."""
    left = {*positions(table, taken), *table.indexed}
    return [
        name_of(table, n)
        for n in range(table.width)
        if n not in left and not (table.names and is_index(table.names[n]))
    ]


def kind_of(table: Table, column: Column) -> type:
    """A column that begins with quantities has to hold plain numbers, so that `NA` or `5 kg` makes it no category."""
    (n,) = positions(table, [column])
    texts = {row[n] for row in table.sample if n < len(row)} - {"", "None", "nan", "NaN", "NA", "N/A", "null", "?"}
    return float if 2 * sum(bool(_QUANTITY.fullmatch(own)) for own in texts) >= len(texts) else str


def read_columns(tables: list[Table], kinds: dict[Column, type]) -> dict[Column, Any]:
    """Whole columns, on the client: NumPy's numbers, or Arrow's text."""
    tasks, places = [], []
    for table in with_shared_header(tables):
        place = dict(zip(kinds, positions(table, list(kinds)), strict=True))
        for part in table.parts({place[column]: kind for column, kind in kinds.items()}):
            tasks.append(dask.delayed(lambda part=part: list(part()))())
            places.append(place)
    parts = dask.compute(*tasks, scheduler="threads")
    batches = [(batch, place) for part, place in zip(parts, places, strict=True) for batch in part]
    columns = {}
    for column, kind in kinds.items():
        arrays = [batch.columns[place[column]] for batch, place in batches]
        columns[column] = np.concatenate(arrays) if kind is float else pa.concat_arrays(list(map(as_text, arrays)))
    return columns


def design_matrix(features: Sequence[Feature], columns: dict[Column, Any], quiet: bool = False) -> Any:
    """A column for each number, and one of zeros and ones for each level."""
    if all(own.levels is None for own in features):
        return np.column_stack([columns[own.column] for own in features])
    return scipy.sparse.hstack([_block(own, columns[own.column], quiet) for own in features], format="csr")


def _meaning(level: str) -> str:
    """Programs spell the same level as 1 or 1.0, and as True, TRUE or 1."""
    return {"true": "1", "false": "0"}.get(level.lower()) or re.sub(r"^(-?\d+)\.0+$", r"\1", level)


def _block(feature: Feature, values: Any, quiet: bool) -> scipy.sparse.csr_array:
    if feature.levels is None:
        return scipy.sparse.csr_array(values[:, None])
    known = {spelled(own): n for spelled in (_meaning, str) for n, own in enumerate(feature.levels)}
    encoded = values.dictionary_encode()
    places = [known.get(own, known.get(_meaning(own), -1)) for own in encoded.dictionary.to_pylist()]
    found = np.array(places, int)[encoded.indices.to_numpy()]
    if len(unknown := np.flatnonzero(found < 0)) and not quiet:
        warnings.warn(
            f"{len(unknown):,} rows have a {feature.column!r} that the fit did not see, such as "
            f"{values[unknown[0]].as_py()!r}. It adds nothing to their predictions.",
            stacklevel=1,
        )
    rows = np.flatnonzero(found >= feature.skipped)
    return scipy.sparse.csr_array(
        (np.ones(len(rows)), (rows, found[rows] - feature.skipped)), (len(found), feature.width)
    )
