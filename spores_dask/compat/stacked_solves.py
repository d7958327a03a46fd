"""The patch that lets `solve`, `inv` and `cholesky` take stacks of matrices, as NumPy's do, and sparse ones such as
`X.T @ X`. Stock Dask raises."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from .indexing import densified
from .wrapping import wrap_in_place


def allow_stacked_solves() -> None:
    wrap_in_place(da.linalg.solve, _solve)
    wrap_in_place(da.linalg.inv, _inv)
    wrap_in_place(da.linalg.cholesky, _cholesky)


def _solve(stock: Any, a: Any, b: Any, *args: Any, **options: Any) -> Any:
    if np.ndim(a) <= 2:
        return stock(densified(a), densified(b), *args, **options)
    return _on_stacks(np.linalg.solve, a, b[:, None])[..., 0] if b.ndim == 1 else _on_stacks(np.linalg.solve, a, b)


def _inv(stock: Any, a: Any) -> Any:
    return stock(densified(a)) if a.ndim <= 2 else _on_stacks(np.linalg.inv, a)


def _cholesky(stock: Any, a: Any, lower: bool | None = None) -> Any:
    """The Cholesky factor of a matrix, or of each in a stack. Dask's `cholesky` gives the upper factor by default, and
    NumPy's the lower. A stack has to say which."""
    if a.ndim <= 2:
        return stock(densified(a), bool(lower))
    if lower is None:
        raise ValueError("cholesky of a stack needs lower=True or lower=False, since NumPy and Dask differ on it")
    factor = _on_stacks(np.linalg.cholesky, a)
    return factor if lower else factor.swapaxes(-1, -2)


def _on_stacks(function: Callable[..., Any], *given: Any) -> Any:
    arrays = [da.asarray(array).rechunk({-1: -1, -2: -1}) for array in given]
    if len({*arrays[0].shape[-2:], arrays[-1].shape[-2]}) > 1:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise ValueError(f"{function.__name__} needs square matrices, and right sides with as many rows, not {shapes}")
    dtype = function(*(np.ones((1, 1), array.dtype) for array in arrays)).dtype
    rank = len(np.broadcast_shapes(*(array.shape[:-2] for array in arrays))) + 2
    pairs = [item for array in arrays for item in (array, tuple(range(rank - array.ndim, rank)))]
    # Only the stacks are lined up: the right sides may be of any width.
    stacks = da.core.unify_chunks(
        *(item for array in arrays for item in (array[..., 0, 0], range(array.ndim - 2, 0, -1)))
    )[1]
    pairs[::2] = (array.rechunk((*like.chunks, -1, -1)) for array, like in zip(arrays, stacks, strict=True))
    widths = {rank - 1: arrays[-1].chunks[-1]}
    meta = np.empty((0,) * rank, dtype)
    return da.blockwise(function, tuple(range(rank)), *pairs, align_arrays=False, adjust_chunks=widths, meta=meta)
