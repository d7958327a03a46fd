"""A benchmark's results beside other results, in this run or in a saved one. A large sparse one stays sparse."""

import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas

from ..api.checking import relative_error
from ..runtime.chunks import is_sparse, to_coo, to_numpy

_DENSE_CELLS = 2**22
_PROBES = (0.7, 1.9, 2.3)  # each weighs cell n by the cosine of n times this


def answer_of(results: Iterable[Any]) -> list[Any]:
    """The arrays of numbers by which a benchmark's computed results are compared."""
    return [array for item in items_of(results) for array in _arrays(item)]


def items_of(results: Iterable[Any]) -> Iterator[Any]:
    """Yields the results, and what those hold that are lists, tuples or dicts. A list of numbers is one array."""
    for result in results:
        if isinstance(result, Mapping):
            yield from items_of(result.values())
        elif isinstance(result, list) and all(isinstance(item, numbers.Number) for item in result):
            yield np.array(result)
        elif isinstance(result, list | tuple):
            yield from items_of(result)
        else:
            yield result


def is_model(item: Any) -> bool:
    return hasattr(item, "get_params")


def _arrays(item: Any) -> list[Any]:
    if item is None:
        return []
    if is_sparse(item):
        return [item]
    if isinstance(item, pandas.DataFrame):
        return _arrays(item.index) + [array for _, column in item.items() for array in _arrays(column.to_numpy())]
    if isinstance(item, pandas.Series):
        return _arrays(item.index) + _arrays(item.to_numpy())
    if isinstance(item, np.ndarray | np.generic | pandas.Index | numbers.Number | str):
        array = np.asarray(item)
        return [array if array.dtype.kind in "biuf" else as_numbers(array)]
    if is_model(item):
        return _fitted(item.steps[-1][1] if hasattr(item, "steps") else item)
    raise TypeError(
        f"A {type(item).__name__} cannot be compared. A benchmark may return arrays, numbers, text, data frames and "
        "fitted models, also in tuples, lists and dicts."
    )


def _fitted(model: Any) -> list[Any]:
    """What is compared of a fitted model. Its factors could differ by a rotation, and its iterations by one."""
    if hasattr(model, "singular_values_"):
        return [np.asarray(model.singular_values_)]
    if hasattr(model, "loss_history_"):
        return [np.asarray(model.loss_history_[-1:])]
    learnt = (value for name, value in sorted(vars(model).items()) if name.endswith("_") and not name.startswith("_"))
    return [value for value in learnt if isinstance(value, np.ndarray) and value.dtype.kind == "f"]


def as_numbers(values: np.ndarray) -> np.ndarray:
    """Floats that change where the values do. Text, dates and other objects are hashed."""
    if values.dtype.kind in "biuf":
        return values.astype(float)
    if values.dtype.kind == "c":
        return (values.real + values.imag).astype(float)
    return pandas.util.hash_array(values.astype(str).astype(object).ravel()).reshape(values.shape) / 2**64


def error_between(values: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest relative error of any result, as a number that JSON can hold."""
    if len(values) != len(expected):
        return 1e300
    errors = (relative_error(*_aligned(*pair)) for pair in zip(values, expected, strict=True))
    return min(max(errors, default=0), 1e300)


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
        cells = as_numbers(cells)
        largest = float(abs(cells[np.isfinite(cells)]).max(initial=0))
        scaled = np.nan_to_num(cells / (largest or 1), nan=2, posinf=3, neginf=-3)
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
