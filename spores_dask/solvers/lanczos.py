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
_WHOLE_BASIS = 256  # up to this many columns, all their products cost less than a search
_MOST_VECTORS, _MOST_CELLS = 160, 2**24  # of the basis, unless the count needs more
_MOST_STEPS = 2000
_STEPS_IN_A_GRAPH = 3  # on a cluster, between two tests for convergence
_FASTEST = 30  # times by which a step lowers a residual, at best. Tests that cannot yet pass are left out.
_DROP = 1e-4  # of a product's length: what lies beyond the basis is projected again if it is shorter


@single_threaded_blas()  # whose idle threads would spin beside the products
def largest(
    product: Product,
    width: int,
    count: int,
    tol: float,
    random: np.random.RandomState,
    spread: Product = np.asarray,
    most_noise: float = math.inf,
) -> tuple[np.ndarray, np.ndarray]:
    """The values, in rising order, and their vectors. `spread` puts an array where the products are, and the basis
    then stays there. Rounding excuses no residual above `most_noise` times the largest value."""
    block = min(64, 4 * math.ceil(count / 12))
    while width > max(_WHOLE_BASIS, 2 * count + 4 * block):
        values, vectors = _searched(product, spread(random.uniform(-1, 1, (width, block))), count, tol, most_noise)
        # A block finds no more copies of a repeated value than it has vectors.
        lows, highs, same = values[: max(0, count + 1 - block)], values[block - 1 :], 1 + max(1e-7, 100 * tol)
        if not ((highs <= same * lows) & (lows > same * values[0]) & (lows > 1e-12 * values[-1])).any():
            return values, vectors
        block *= 2
    parts = (np.eye(width, min(_WHOLE_BASIS, width - n), -n) for n in range(0, width, _WHOLE_BASIS))
    values, vectors = np.linalg.eigh(np.hstack(read(*map(product, parts))))
    return values[-count:], vectors[:, -count:]


def _searched(
    product: Product, jitter: Any, count: int, tol: float, most_noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """The values and vectors that are found from a block of random vectors."""
    width, block = jitter.shape
    most = min(width - block, max(3 * count + 4 * block, min(_MOST_VECTORS, _MOST_CELLS // width)))
    room, projected, noise = np.empty((0 if is_remote(jitter) else most, width)), np.empty((0, 0)), 0.0
    known, fresh, unread = room[:0], _orthonormal(jitter), []  # the basis has a row for each vector
    steps, recent = _STEPS_IN_A_GRAPH if is_remote(jitter) else math.ceil(count / block), 2 * block
    for steps_left in reversed(range(_MOST_STEPS)):
        known, images = _extended(known, fresh.T, room), product(fresh)
        overlaps, beyond = _split(images, known, recent)
        unread.append(overlaps)
        unit = np.maximum(abs(images).max(), np.finfo(float).tiny)  # so that no square overflows
        beyond, is_full, recent = beyond / unit, len(known) + block > most, 2 * block
        fresh, triangle = _cholesky_qr(beyond, images / unit)
        if is_full or len(unread) >= steps or not steps_left:
            unit, triangle, *columns = read(unit, np.linalg.qr(beyond, "r") if fresh is None else triangle, *unread)
            for column in columns:
                projected = np.pad(projected, (0, block))
                projected[:, -block:] = column
                # No residual falls below the rounding of a product, which shows as a lack of symmetry.
                noise = max(noise, 4 * math.sqrt(width) * abs(column[-block:] - column[-block:].T).max())
            (values, mixtures), unread = np.linalg.eigh(projected, "U"), []
            residuals = unit * np.linalg.norm(triangle @ mixtures[-block:, -count:], axis=0)
            allowed = max(tol, 1e-14) * values[-count:] + min(noise, most_noise * float(abs(values[-1])))
            if len(values) >= count and (residuals <= allowed).all():
                break
            if not is_remote(images):
                steps = 1 + sum((residuals > _FASTEST**n * allowed).any() for n in (1, 2))
        if fresh is None:
            jitter = 1 - 2 * jitter * jitter  # a chaotic map, which needs no other shard
            fresh = beyond + 1e-16 * jitter  # where the images lie within the basis, the jitter leads on
            for _ in range(2):
                fresh = _orthonormal(fresh - known.T @ (known @ fresh))
        if is_full:
            kept = (count + most - block) // 2
            known = _extended(room[:0], mixtures[:, -kept:].T @ known, room)
            projected, mixtures, recent = np.diag(values[-kept:]), np.eye(kept), kept + block
    else:
        message = f"The singular vectors did not converge in {_MOST_STEPS:,} products. Raise tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=1)
    return values[-count:], np.asarray(known.T @ mixtures[:, -count:])


def _split(images: Any, known: Any, recent: int) -> tuple[Any, Any]:
    """The images' coordinates in the basis, and what lies beyond it.

    But for rounding, only the `recent` vectors have a part in them. Once that is gone, one projection on the whole
    basis cancels nothing, and so leaves no error that a second would have to remove.
    """
    if is_remote(images):
        overlaps = known @ images
        return overlaps, images - known.T @ overlaps
    near = known[-recent:] @ images
    rest = images - (near.T @ known[-recent:]).T  # BLAS reads the basis faster in this order
    overlaps = known @ rest
    rest -= (overlaps.T @ known).T
    overlaps[-recent:] += near
    return overlaps, rest


def _cholesky_qr(beyond: Any, images: Any) -> tuple[Any, Any]:
    """Q and R of what lies beyond the basis. They are None if some direction has all but vanished from the images, and
    on a cluster, where finding that out would take a graph."""
    if is_remote(beyond) or np.linalg.eigvalsh(gram := beyond.T @ beyond)[0] <= _DROP**2 * np.vdot(images, images):
        return None, None
    first = np.linalg.cholesky(gram).T
    rough = beyond @ np.linalg.inv(first)
    second = np.linalg.cholesky(rough.T @ rough).T
    return rough @ np.linalg.inv(second), second @ first


def _extended(known: Any, rows: Any, room: np.ndarray) -> Any:
    """The basis with further rows. In this process it grows within `room`, and is never copied."""
    if is_remote(rows):
        return np.concatenate([known, rows]) if len(known) else rows
    room[len(known) : len(known) + len(rows)] = rows
    return room[: len(known) + len(rows)]


def _orthonormal(vectors: Any) -> Any:
    return np.linalg.qr(vectors)[0]
