"""Turns columns of numbers and of levels into the matrix of a linear model."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

Column = str | int  # by name or by position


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
    return scipy.sparse.hstack(list(map(_block, features, columns)), format="csr")


def _block(feature: Feature, values: np.ndarray) -> scipy.sparse.csr_array:
    if feature.levels is None:
        return scipy.sparse.csr_array(values[:, None])
    rows = np.flatnonzero(values >= feature.skipped)
    return scipy.sparse.csr_array(
        (np.ones(len(rows)), (rows, values[rows] - feature.skipped)), (len(values), feature.width)
    )
