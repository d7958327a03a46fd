"""An assignment into a Dask array, in array algebra that has a derivative."""

from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array

from ..ir.marks import has_variables


def assigned(array: Array, key: Any, value: Any) -> Array | None:
    """The array after an assignment that Dask has accepted, or None if that is to stay as it is."""
    parts = list(key) if type(key) is tuple else [key]
    if not (isinstance(value, Array) and has_variables(value.dask.layers)) or any(isinstance(p, Array) for p in parts):
        return None
    at = next((n for n, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[at : at + 1] = [slice(None)] * (array.ndim - len(parts) + (at < len(parts)))
    if len(parts) != array.ndim or any(part is None or np.ndim(part) > 1 for part in parts):
        return None
    places = [np.arange(size)[part] for size, part in zip(array.shape, parts, strict=True)]
    kept = [len(place) for place in places if place.ndim]
    if 0 in kept:
        return array
    value = da.broadcast_to(value[(0,) * (value.ndim - len(kept))], kept).astype(array.dtype)
    value, chosen = value[tuple(slice(None) if place.ndim else None for place in places)], da.ones((), dtype=bool)
    for axis, (place, size) in enumerate(zip(places, array.shape, strict=True)):
        sources = np.full(size, -1)
        sources[place] = np.arange(place.size) if place.ndim else 0
        if place.size > 1 and not np.array_equal(sources, np.arange(size)):
            value = da.take(value, np.maximum(sources, 0), axis)
        if (sources < 0).any():
            chosen = (
                chosen & da.from_array(sources >= 0, (array.chunks[axis],))[(..., *[None] * (array.ndim - 1 - axis))]
            )
    return da.where(chosen, value, array)
