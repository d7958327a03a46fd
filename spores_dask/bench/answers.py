"""A benchmark's results beside other results, in this run or in a saved one. A large sparse one stays sparse."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..api.checking import relative_error
from ..runtime.chunks import is_sparse, to_coo, to_numpy

_DENSE_CELLS = 2**22
_PROBES = (0.7, 1.9, 2.3)  # each weighs cell n by the cosine of n times this


def error_between(values: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest relative error of any result, as a number that JSON can hold."""
    return min(max(relative_error(*_aligned(*pair)) for pair in zip(values, expected, strict=True)), 1e300)


def fingerprint(values: Sequence[Any]) -> list[dict[str, Any]]:
    """A summary of each result: its shape, its largest magnitude, and weighted sums that a change in any cell moves."""
    prints = []
    for value in values:
        if _stays_sparse(value):
            entries = to_coo(value)
            places, cells = np.append(entries.linear_loc(), -1), np.append(entries.data, entries.fill_value)
        else:
            cells = to_numpy(value).ravel()
            places = np.arange(len(cells))
        numbers = (cells.real + cells.imag if cells.dtype.kind == "c" else cells).astype(float)
        largest = float(abs(numbers[np.isfinite(numbers)]).max(initial=0))
        scaled = np.nan_to_num(numbers / (largest or 1), nan=2, posinf=3, neginf=-3)
        sums = [float(np.cos(probe * places) @ scaled) for probe in _PROBES]
        norm = float(np.linalg.norm(scaled))
        prints.append({"shape": list(np.shape(value)), "largest": largest, "norm": norm, "sums": sums})
    return prints


def distance(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> float:
    """The approximate relative difference between the results that have these fingerprints."""
    if [answer["shape"] for answer in old] != [answer["shape"] for answer in new]:
        return math.inf
    return max(
        max(
            abs(a["largest"] - b["largest"]) / (max(a["largest"], b["largest"]) or 1),
            math.dist(a["sums"], b["sums"]) / (max(a["norm"], b["norm"]) or 1),
        )
        for a, b in zip(old, new, strict=True)
    )


def _stays_sparse(value: Any) -> bool:
    return is_sparse(value) and math.prod(value.shape) > _DENSE_CELLS


def _aligned(*pair: Any) -> list[np.ndarray]:
    """The values of two arrays, cell by cell. Large sparse ones give the cells that either stores, and one that neither
    does."""
    if not all(map(_stays_sparse, pair)) or pair[0].shape != pair[1].shape:
        return list(map(to_numpy, pair))
    entries = list(map(to_coo, pair))
    places = np.union1d(*(array.linear_loc() for array in entries))
    cells = [np.full(len(places) + 1, array.fill_value) for array in entries]
    for array, values in zip(entries, cells, strict=True):
        values[places.searchsorted(array.linear_loc())] = array.data
    return cells
