"""The largest eigenvalues of a symmetric operator without negative ones, by block Lanczos with thick restarts.

A product with a few vectors costs little more than one with a single vector, since both read X once. So this takes a
third of the passes that ARPACK does.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..execute.remote.arrays import read
from ..runtime.threads import single_threaded_blas
from .vectors import is_remote

Product = Callable[[Any], Any]
_WHOLE_BASIS = 128  # up to this many columns, all their products cost less than a search
_MOST_VECTORS, _MOST_CELLS = 160, 2**24  # of the basis, unless the count needs more
_MOST_STEPS = 2000
_STEPS_IN_A_GRAPH = 3  # on a cluster, between two tests for convergence


@single_threaded_blas()  # whose idle threads would spin beside the products
def largest(
    product: Product, width: int, count: int, tol: float, random: np.random.RandomState, spread: Product = np.asarray
) -> tuple[np.ndarray, np.ndarray]:
    """The values, in rising order, and their vectors. `spread` puts an array where the products are, and the basis
    then stays there."""
    block = min(64, 4 * math.ceil(count / 12))
    while width > max(_WHOLE_BASIS, 2 * count + 4 * block):
        values, vectors = _searched(product, spread(random.uniform(-1, 1, (width, block))), count, tol)
        # A block finds no more copies of a repeated value than it has vectors.
        lows, highs, same = values[: max(0, count + 1 - block)], values[block - 1 :], 1 + max(1e-7, 100 * tol)
        if not ((highs <= same * lows) & (lows > same * values[0]) & (lows > 1e-12 * values[-1])).any():
            return values, vectors
        block *= 2
    parts = (np.eye(width, min(_WHOLE_BASIS, width - n), -n) for n in range(0, width, _WHOLE_BASIS))
    values, vectors = np.linalg.eigh(np.hstack(read(*map(product, parts))))
    return values[-count:], vectors[:, -count:]


def _searched(product: Product, jitter: Any, count: int, tol: float) -> tuple[np.ndarray, np.ndarray]:
    """The values and vectors that are found from a block of random vectors."""
    width, block = jitter.shape
    most = min(width - block, max(3 * count + 4 * block, min(_MOST_VECTORS, _MOST_CELLS // width)))
    room, projected, noise = np.empty((0 if is_remote(jitter) else most, width)), np.empty((0, 0)), 0.0
    known, fresh, unread = room[:0], _orthonormal(jitter), []  # the basis has a row for each vector
    for steps_left in reversed(range(_MOST_STEPS)):
        known, images = _extended(known, fresh.T, room), product(fresh)
        unread.append(overlaps := known @ images)
        unit = np.maximum(abs(images).max(), np.finfo(float).tiny)  # so that no square overflows
        beyond = (images - known.T @ overlaps) / unit
        is_full = len(known) + block > most
        if is_full or len(unread) == _STEPS_IN_A_GRAPH or not (steps_left and is_remote(images)):
            unit, triangle, *columns = read(unit, np.linalg.qr(beyond, "r"), *unread)
            for column in columns:
                projected = np.pad(projected, (0, block))
                projected[:, -block:] = column
                # No residual falls below the rounding of a product, which shows as a lack of symmetry.
                noise = max(noise, 4 * math.sqrt(width) * abs(column[-block:] - column[-block:].T).max())
            (values, mixtures), unread = np.linalg.eigh(projected, "U"), []
            residuals = unit * np.linalg.norm(triangle @ mixtures[-block:, -count:], axis=0)
            if len(values) >= count and (residuals <= max(tol, 1e-14) * values[-count:] + noise).all():
                break
        jitter = 1 - 2 * jitter * jitter  # a chaotic map, which needs no other shard
        fresh = beyond + 1e-16 * jitter  # where the images lie within the basis, the jitter leads on
        for _ in range(2):
            fresh = _orthonormal(fresh - known.T @ (known @ fresh))
        if is_full:
            kept = (count + most - block) // 2
            known = _extended(room[:0], mixtures[:, -kept:].T @ known, room)
            projected, mixtures = np.diag(values[-kept:]), np.eye(kept)
    else:
        message = f"The singular vectors did not converge in {_MOST_STEPS:,} products. Raise tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=1)
    return values[-count:], np.asarray(known.T @ mixtures[:, -count:])


def _extended(known: Any, rows: Any, room: np.ndarray) -> Any:
    """The basis with further rows. In this process it grows within `room`, and is never copied."""
    if is_remote(rows):
        return np.concatenate([known, rows]) if len(known) else rows
    room[len(known) : len(known) + len(rows)] = rows
    return room[: len(known) + len(rows)]


def _orthonormal(vectors: Any) -> Any:
    return np.linalg.qr(vectors)[0]
