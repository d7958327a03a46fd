"""Checksums that tell whether two runs had the same operands. They depend neither on the chunks nor on rounding."""

import itertools
import numbers
from collections.abc import Mapping
from typing import Any

import dask
import numpy as np
import pandas
from dask.array.core import Array

from ..config import suspended
from ..runtime.chunks import is_sparse, to_coo
from .answers import as_numbers
from .own import is_lazy_frame


def checksums(operands: Mapping[str, Any]) -> dict[str, str]:
    """A checksum for each array, data frame and number. Each chunk is summed where it lies."""
    sums: dict[str, list[Any]] = {}
    for name, value in operands.items():
        if isinstance(value, Array):
            starts = itertools.product(*(np.cumsum((0, *sizes[:-1])).tolist() for sizes in value.chunks))
            sums[name] = list(map(dask.delayed(_chunk_sum), value.to_delayed(optimize_graph=False).ravel(), starts))
        elif is_lazy_frame(value):
            sums[name] = list(map(dask.delayed(_frame_sum), value.to_delayed()))
        elif isinstance(value, pandas.DataFrame | pandas.Series):
            sums[name] = [_frame_sum(value)]
        elif isinstance(value, numbers.Real):
            sums[name] = [float(value)]
    with suspended():
        return {name: f"{sum(dask.compute(*terms)):.9g}" for name, terms in sums.items()}


def _chunk_sum(chunk: Any, start: tuple[int, ...]) -> float:
    """The magnitudes, each with a positive weight that depends on its cell and its sign."""
    if is_sparse(chunk):
        entries = to_coo(chunk)
        values, indices = entries.data, entries.coords
    else:
        values, indices = np.asarray(chunk), np.indices(np.shape(chunk), sparse=True)
    values = np.nan_to_num(as_numbers(values), nan=2, posinf=3, neginf=-3)
    places = (index.astype(float) + low for index, low in zip(indices, start, strict=True))
    phase = sum(np.sqrt(axis + 2) * place for axis, place in enumerate(places))
    return float((abs(values) * (2 + np.cos(phase + np.sign(values)))).sum())


def _frame_sum(frame: Any) -> float:
    columns = [frame] if frame.ndim == 1 else [column for _, column in frame.items()]
    cells = (np.nan_to_num(as_numbers(column.to_numpy()), nan=2, posinf=3, neginf=-3) for column in columns)
    # On this scale, large values hide no change in another column.
    return float(sum((1 + np.arcsinh(values) / 100).sum() * np.sqrt(n + 1) for n, values in enumerate(cells)))
