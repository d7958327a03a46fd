"""The patch that lets `solve`, `inv` and `cholesky` take stacks of matrices, as NumPy's do, and sparse ones such as
`X.T @ X`. Stock Dask raises."""

import functools
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

from .indexing import densified


def allow_stacked_solves() -> None:
    solve, inv, cholesky = da.linalg.solve, da.linalg.inv, da.linalg.cholesky

    @functools.wraps(solve)
    def solved(a: Any, b: Any, *args: Any, **options: Any) -> Any:
        if np.ndim(a) <= 2:
            return solve(densified(a), densified(b), *args, **options)
        return _on_stacks(np.linalg.solve, a, b[:, None])[..., 0] if b.ndim == 1 else _on_stacks(np.linalg.solve, a, b)

    @functools.wraps(inv)
    def inverted(a: Any) -> Any:
        return inv(densified(a)) if a.ndim <= 2 else _on_stacks(np.linalg.inv, a)

    @functools.wraps(cholesky)
    def factorized(a: Any, *args: Any, **options: Any) -> Any:
        """Dask's gives the upper factor by default, and NumPy's the lower. A stack has to say which."""
        if a.ndim <= 2:
            return cholesky(densified(a), *args, **options)
        if not (args or options):
            raise ValueError("cholesky of a stack needs lower=True or lower=False, since NumPy and Dask differ on it")
        factor = _on_stacks(np.linalg.cholesky, a)
        return factor if (lambda lower: lower)(*args, **options) else factor.swapaxes(-1, -2)

    da.linalg.solve, da.linalg.inv, da.linalg.cholesky = solved, inverted, factorized


def _on_stacks(function: Callable[..., Any], *given: Any) -> Any:
    arrays = [da.asarray(own).rechunk({-1: -1, -2: -1}) for own in given]
    if len({*arrays[0].shape[-2:], arrays[-1].shape[-2]}) > 1:
        shapes = " and ".join(str(own.shape) for own in arrays)
        raise ValueError(f"{function.__name__} needs square matrices, and right sides with as many rows, not {shapes}")
    dtype = function(*(np.ones((1, 1), own.dtype) for own in arrays)).dtype
    rank = len(np.broadcast_shapes(*(own.shape[:-2] for own in arrays))) + 2
    pairs = [item for own in arrays for item in (own, tuple(range(rank - own.ndim, rank)))]
    # Only the stacks are lined up: the right sides may be of any width.
    stacks = da.core.unify_chunks(*(item for own in arrays for item in (own[..., 0, 0], range(own.ndim - 2, 0, -1))))[1]
    pairs[::2] = (own.rechunk((*like.chunks, -1, -1)) for own, like in zip(arrays, stacks, strict=True))
    widths = {rank - 1: arrays[-1].chunks[-1]}
    meta = np.empty((0,) * rank, dtype)
    return da.blockwise(function, tuple(range(rank)), *pairs, align_arrays=False, adjust_chunks=widths, meta=meta)
