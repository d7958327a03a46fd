"""Turns columns of numbers and of levels into the matrix of a linear model."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

Column = str | int  # by name or by position
_BLOCK_ROWS = 2**13  # that are encoded at a time, within the processor's cache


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
            else [f"{self.column}[{level}]" for level in self.levels[self.skipped :]]
        )


def composed(text: str) -> str:
    """One spelling for texts that print alike: a letter and its accent are one character, and a space may break."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ")


def level_positions(levels: Sequence[str], texts: Any) -> np.ndarray:
    """The position of each of Arrow's texts among the levels, or -1."""
    exact, alike = ({spelled(level): n for n, level in enumerate(levels)} for spelled in (str, _meaning))
    encoded = texts.dictionary_encode()
    places = [
        exact.get(text, exact.get(composed(text), alike.get(_meaning(text), -1)))
        for text in encoded.dictionary.to_pylist()
    ]
    return np.array(places, int)[encoded.indices.to_numpy()]


def _meaning(level: str) -> str:
    """Programs spell the same level as 1 or 1.0, and as True, TRUE or 1."""
    return {"true": "1", "false": "0"}.get(level.lower()) or re.sub(r"^(-?\d+)\.0+$", r"\1", composed(level))


def design_matrix(features: Sequence[Feature], columns: Sequence[np.ndarray]) -> Any:
    """A column for each number, and one of zeros and ones for each level. A category comes as `level_positions`."""
    if all(feature.levels is None for feature in features):
        return np.column_stack(columns)
    height, widths = len(columns[0]), [feature.width for feature in features]
    stored = [x != 0 if f.levels is None else x >= f.skipped for f, x in zip(features, columns, strict=True)]
    pointers = np.zeros(height + 1, np.int32 if max(height * len(columns), sum(widths)) < 2**31 else np.int64)
    np.cumsum(sum(stored, pointers[1:]), out=pointers[1:])
    indices, data = np.empty(pointers[-1], pointers.dtype), np.empty(pointers[-1])
    for top in range(0, height, _BLOCK_ROWS):
        rows = slice(top, bottom := min(top + _BLOCK_ROWS, height))
        kept, span = np.column_stack([mask[rows] for mask in stored]), slice(pointers[top], pointers[bottom])
        places, values = np.empty(kept.shape, indices.dtype), np.ones(kept.shape)
        for at, (feature, left) in enumerate(zip(features, itertools.accumulate([0, *widths]), strict=False)):
            if feature.levels is None:
                places[:, at], values[:, at] = left, columns[at][rows]
            else:
                places[:, at] = columns[at][rows] + (left - feature.skipped)
        indices[span], data[span] = places[kept], values[kept]
    return scipy.sparse.csr_array((data, indices, pointers), (height, sum(widths)))
