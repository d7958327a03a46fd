"""What Dask lacks and programs often use, in array algebra that has a derivative. All of it takes Dask arrays."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array

from ..compat.dask_internals import snapshot

_FEW_COLUMNS = 16


def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    """SciPy's `logsumexp`, for Dask arrays."""
    a = da.atleast_1d(_as_floats(a))
    if b is None:
        shift = _shift(a, axis)
        terms = da.exp(a - shift)
    else:
        b = b if isinstance(b, int | float) else da.asarray(b)
        shift = _shift(da.where(b != 0, a, -np.inf), axis)
        odds = da.exp(a - shift)
        terms = da.where((b != 0) | (odds < np.inf), b * odds, 0)  # without a weight, inf and NaN add nothing
    total = terms.sum(axis, keepdims=keepdims)
    value = da.log(abs(total) if return_sign else total) + (shift if keepdims else shift.squeeze(axis))
    return (value, da.sign(total)) if return_sign else value


def softmax(x: Any, axis: Any = None) -> Array:
    """SciPy's `softmax`, for Dask arrays."""
    x = _as_floats(x)
    odds = da.exp(x - _shift(x, axis))
    return odds / odds.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Array:
    """SciPy's `log_softmax`, for Dask arrays."""
    x = _as_floats(x)
    shifted = x - _shift(x, axis)
    return shifted - da.log(da.exp(shifted).sum(axis, keepdims=True))


def cdist(XA: Array, XB: Array, metric: str = "euclidean") -> Array:
    """SciPy's `cdist`, for the metrics that are sums over differences."""
    apart = XA.astype(float)[:, None, :] - XB.astype(float)[None, :, :]
    if metric == "cityblock":
        return abs(apart).sum(axis=2)
    return (apart**2).sum(axis=2) if metric == "sqeuclidean" else da.sqrt((apart**2).sum(axis=2))


def assigned(x: Any, index: Any, value: Any) -> Any:
    """A copy of a NumPy or Dask array, with `value` at the index."""
    x = snapshot(x) if isinstance(x, Array) else x.copy("K")
    x[index] = value
    return x


def _as_floats(x: Any) -> Array:
    x = da.asarray(x)
    return x if x.dtype.kind == "f" else x.astype(float)


def _shift(x: Array, axis: Any) -> Array:
    """A finite number near the largest. No result depends on it, and `floor` spares deriving it."""
    most = float(np.finfo(x.dtype).max)
    return da.floor(da.clip(x.max(axis, keepdims=True), -most, most))


def _logsumexp2(x: Array, axis: Any, keepdims: bool) -> Array:
    return logsumexp(x * math.log(2), axis, keepdims=keepdims) / math.log(2)


# What `ufunc.reduce` does.
REDUCTIONS: dict[np.ufunc, Callable[..., Array]] = {
    np.add: da.sum,
    np.multiply: da.prod,
    np.maximum: da.max,
    np.minimum: da.min,
    np.fmax: da.nanmax,
    np.fmin: da.nanmin,
    np.logaddexp: logsumexp,
    np.logaddexp2: _logsumexp2,
}


def reduced(ufunc: np.ufunc, x: Array, axis: Any = 0, *, keepdims: bool = False) -> Array:
    return REDUCTIONS[ufunc](x, axis=axis, keepdims=keepdims)


def needs_pairing(index: Any) -> bool:
    """Whether an index has a matrix of positions, or an array that NumPy pairs with another or with an integer."""
    parts = [part for part in (index if type(index) is tuple else (index,)) if not _is_plain(part)]
    parts = [part if isinstance(part, Array) else np.asarray(part) for part in parts]
    if any(part.dtype.kind not in "biu" or (part.dtype == bool and not _is_mask_at_hand(part)) for part in parts):
        return False
    has_matrix = any(part.ndim > 1 and part.dtype != bool for part in parts)
    return has_matrix or (len(parts) > 1 and any(part.ndim for part in parts))


def _is_plain(part: Any) -> bool:
    return part is None or part is ... or isinstance(part, slice)


def _is_mask_at_hand(mask: Any) -> bool:
    return isinstance(mask, np.ndarray) and mask.ndim > 0


def indexed(x: Array, index: Any) -> Array:
    """`x[index]` as NumPy means it."""
    if isinstance(index, Array) and index.ndim == 2 and index.dtype.kind in "iu" and index.shape[1] <= _FEW_COLUMNS:
        return da.stack([x[column] for column in index.T], axis=1)  # which is planned, as a reshape would not be
    return paired(x, index) if needs_pairing(index) else x[index]


def paired(x: Array, index: Any) -> Array:
    """`x[index]` as NumPy means it, for an index that `needs_pairing`."""
    given = [part if _is_plain(part) or isinstance(part, Array) else np.asarray(part) for part in _as_tuple(index)]
    widths = [
        0 if part is None or part is ... else 1 if _is_plain(part) or part.dtype != bool else part.ndim
        for part in given
    ]
    if sum(widths) > x.ndim or sum(part is ... for part in given) > 1:
        raise IndexError(f"too many indices for an array with {x.ndim} axes")
    parts: list[Any] = []
    for part in given:
        if part is ...:
            parts += [slice(None)] * (x.ndim - sum(widths))
        elif _is_plain(part) or part.dtype != bool:
            parts.append(part)
        else:
            first = sum(earlier is not None for earlier in parts)
            if part.shape != x.shape[first : first + part.ndim]:
                raise IndexError(f"a mask of shape {part.shape} does not match an array of shape {x.shape}")
            parts += part.nonzero()
    picks = {axis: part for axis, part in enumerate(parts) if not _is_plain(part)}
    x = x[tuple(slice(None) if axis in picks else part for axis, part in enumerate(parts))]
    x = da.moveaxis(x, list(picks), range(len(picks)))
    shape = np.broadcast_shapes(*(part.shape for part in picks.values()))
    points = _points(x, [np.broadcast_to(part, shape).ravel() for part in picks.values()])
    points = points.reshape(*shape, *points.shape[1:])
    places = [at for at, part in enumerate(given) if not _is_plain(part)]
    if places[-1] - places[0] >= len(places):  # NumPy puts the axes of arrays that stand apart first
        return points
    return da.moveaxis(points, range(len(shape)), range(min(picks), min(picks) + len(shape)))


def _as_tuple(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _points(x: Array, positions: list[Any]) -> Array:
    """The part of `x` that lies at each point's positions along the first axes."""
    positions = [
        along.map_blocks(partial(_counted_from_zero, size), dtype=np.int64, meta=np.empty(0, np.int64))
        if isinstance(along, Array)
        else _counted_from_zero(size, along)
        for along, size in zip(positions, x.shape, strict=False)
    ]
    if len(positions) > 1 and not any(isinstance(along, Array) for along in positions):
        return x.vindex[tuple(positions)]
    x = x[positions[0]]
    for along in positions[1:]:  # `vindex` takes no Dask array
        chosen = da.asarray(along)[:, None] == da.arange(x.shape[1])
        x = da.where(chosen[(..., *[None] * (x.ndim - 2))], x, 0).sum(axis=1, dtype=x.dtype)
    return x


def _counted_from_zero(size: int, positions: np.ndarray) -> np.ndarray:
    positions = positions.astype(np.int64)
    if (outside := positions[(positions < -size) | (positions >= size)]).size:
        raise IndexError(f"index {outside[0]} is out of bounds for an axis of size {size}")
    return positions % size


def take(a: Array, indices: Any, axis: int | None = None) -> Array:
    """NumPy's `take`, for Dask arrays."""
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    return indexed(a, (*[slice(None)] * range(a.ndim)[axis], indices))


def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Array:
    """NumPy's `take_along_axis`, for Dask arrays."""
    x, axis = (da.asarray(arr).ravel(), 0) if axis is None else (da.asarray(arr), axis)
    if x.ndim != indices.ndim or indices.dtype.kind not in "iu":
        raise ValueError("`indices` must hold integers, and have as many axes as `arr`")
    index: list[Any] = list(np.ix_(*map(range, x.shape)))
    index[axis] = indices
    return paired(x, tuple(index))
