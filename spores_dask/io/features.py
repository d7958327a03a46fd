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
_NEARLY_FULL = 0.75  # above this share the zeros are stored too: rows of equal length are quicker to make and to read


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
    return np.array(places, np.int32)[encoded.indices.to_numpy()]


def _meaning(level: str) -> str:
    """Programs spell the same level as 1 or 1.0, and as True, TRUE or 1."""
    return {"true": "1", "false": "0"}.get(level.lower()) or re.sub(r"^(-?\d+)\.0+$", r"\1", composed(level))


def design_matrix(features: Sequence[Feature], columns: Sequence[np.ndarray]) -> Any:
    """A column for each number, and one of zeros and ones for each level. A category comes as `level_positions`."""
    if all(feature.levels is None for feature in features):
        return np.column_stack(columns)
    height, lefts = len(columns[0]), list(itertools.accumulate([0, *(feature.width for feature in features)]))
    used = [(feature, x, left) for feature, x, left in zip(features, columns, lefts, strict=False) if feature.width]
    stored = [x != 0 if feature.levels is None else x >= feature.skipped for feature, x, _ in used]
    dtype = np.int32 if max(height * len(used), lefts[-1]) < 2**31 else np.int64
    keeps_zeros = sum(map(np.count_nonzero, stored)) >= _NEARLY_FULL * height * len(used)
    if keeps_zeros:
        pointers = np.arange(height + 1, dtype=dtype) * len(used)
    else:
        pointers = np.cumsum(np.append(0, sum(stored, np.zeros(height, dtype))), dtype=dtype)
    indices, data = np.empty(pointers[-1], dtype), np.empty(pointers[-1])
    for top in range(0, height, _BLOCK_ROWS):
        rows = slice(top, bottom := min(top + _BLOCK_ROWS, height))
        places, values = np.empty((bottom - top, len(used)), dtype), np.empty((bottom - top, len(used)))
        for at, (feature, x, left) in enumerate(used):
            if feature.levels is None:
                places[:, at], values[:, at] = left, x[rows]
            else:
                places[:, at], values[:, at] = np.maximum(x[rows] + (left - feature.skipped), left), stored[at][rows]
        kept, span = slice(None) if keeps_zeros else values.ravel() != 0, slice(pointers[top], pointers[bottom])
        indices[span], data[span] = places.ravel()[kept], values.ravel()[kept]
    matrix = scipy.sparse.csr_array((data, indices, pointers), (height, lefts[-1]))
    matrix.has_canonical_format = True
    return matrix
