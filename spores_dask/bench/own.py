"""A user's own benchmarks: the file that defines them, and the operands that they bring."""

import math
import os
import runpy
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas
from dask.array.core import Array

from ..compat.dask_internals import meta_of
from ..io.arrays import asarray
from ..runtime.chunks import is_sparse
from .data import corner_of, settled

Loader = Callable[[], Mapping[str, Any]]


class OperandSource(NamedTuple):
    """Where a benchmark's own operands come from, and perhaps small ones that stand in for their corner."""

    load: Loader
    small: Loader | None = None

    def operands(self) -> SimpleNamespace:
        return _loaded(self.load)

    def corner(self, operands: SimpleNamespace, most: int) -> SimpleNamespace:
        """Small operands for checking a result. Every axis is cut to the same length, so that those which were equally
        long still are."""
        if self.small:
            return _loaded(self.small)
        arrays, frames = arrays_in(operands), _frames_in(operands)
        if not arrays and not frames:
            raise ValueError("there is no array or data frame to cut")
        most = math.ceil(most ** (2 / max([2, *(array.ndim for array in arrays.values())])))
        corners = {name: corner_of(array, most) for name, array in arrays.items()}
        corners |= {name: _first_rows(frame, most) for name, frame in frames.items()}
        return SimpleNamespace(**vars(operands) | corners)


def include(path: str) -> None:
    """Runs the file as Python would: it can import the modules beside it."""
    if (folder := os.path.dirname(os.path.realpath(path))) not in sys.path:
        sys.path.append(folder)
    try:
        runpy.run_path(path)
    except Exception as error:
        raise ValueError(f"{path} failed: {type(error).__name__}: {error}") from None


def arrays_in(operands: Any) -> dict[str, Array]:
    return {name: value for name, value in vars(operands).items() if isinstance(value, Array)}


def is_lazy_frame(value: Any) -> bool:
    return dask.is_dask_collection(value) and hasattr(value, "map_partitions") and hasattr(value, "index")


def describe(operands: SimpleNamespace) -> str:
    arrays = [
        f"{name} {' x '.join(map(str, array.shape)) or 1} {'sparse ' * is_sparse(meta_of(array))}{array.dtype}"
        for name, array in arrays_in(operands).items()
    ]
    frames = [f"{name} {len(frame)} rows" for name, frame in _frames_in(operands).items()]
    return ", ".join(arrays + frames) or "no arrays"


def _frames_in(operands: SimpleNamespace) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(operands).items()
        if isinstance(value, pandas.DataFrame | pandas.Series) or is_lazy_frame(value)
    }


def _first_rows(frame: Any, most: int) -> Any:
    return frame.head(most, npartitions=-1, compute=False).persist() if is_lazy_frame(frame) else frame.head(most)


def _loaded(load: Loader) -> SimpleNamespace:
    given, name = load(), getattr(load, "__name__", "The function for the operands")
    if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
        raise TypeError(f"{name} must return a dict of operands by their names, not this {type(given).__name__}")
    arrays = {key: value for key, value in given.items() if isinstance(value, Array)}
    arrays |= {key: asarray(value) for key, value in given.items() if _is_matrix_or_vector(value)}
    persisted = (
        array.compute_chunk_sizes() if np.isnan(array.shape).any() else array for array in settled(*arrays.values())
    )
    frames = {key: value.persist() for key, value in given.items() if is_lazy_frame(value)}
    return SimpleNamespace(**{**given, **dict(zip(arrays, persisted, strict=True)), **frames})


def _is_matrix_or_vector(value: Any) -> bool:
    return is_sparse(value) or (isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "biufc")
