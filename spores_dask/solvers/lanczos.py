"""The largest eigenvalues of a symmetric operator without negative ones, by block Lanczos with thick restarts.

A product with a few vectors costs little more than one with a single vector, since both read X once. So this takes a
third of the passes that ARPACK does.
"""

import math
import warnings
from collections.abc import Callable

import numpy as np
from sklearn.exceptions import ConvergenceWarning

Product = Callable[[np.ndarray], np.ndarray]
_WHOLE_BASIS = 128  # up to this many columns, all their products cost less than a search
_MOST_VECTORS, _MOST_CELLS = 160, 2**24  # of the basis, unless the count needs more
_MOST_STEPS = 2000


def largest(
    product: Product, width: int, count: int, tol: float, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """The values, in rising order, and their vectors."""
    block = min(64, 4 * math.ceil(count / 12))
    while width > max(_WHOLE_BASIS, 2 * count + 4 * block):
        values, vectors = _searched(product, width, count, block, tol, random)
        # A block finds no more copies of a repeated value than it has vectors.
        lows, highs, same = values[: max(0, count + 1 - block)], values[block - 1 :], 1 + max(1e-7, 100 * tol)
        if not ((highs <= same * lows) & (lows > same * values[0]) & (lows > 1e-12 * values[-1])).any():
            return values, vectors
        block *= 2
    parts = (np.eye(width, min(_WHOLE_BASIS, width - n), -n) for n in range(0, width, _WHOLE_BASIS))
    values, vectors = np.linalg.eigh(np.hstack(list(map(product, parts))))
    return values[-count:], vectors[:, -count:]


def _searched(
    product: Product, width: int, count: int, block: int, tol: float, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    most = min(width - block, max(3 * count + 4 * block, min(_MOST_VECTORS, _MOST_CELLS // width)))
    basis, projected, noise = np.empty((most, width)), np.empty((0, 0)), 0.0  # the basis has a row for each vector
    fresh = _orthonormal(jitter := random.uniform(-1, 1, (width, block)))
    for _ in range(_MOST_STEPS):
        projected = np.pad(projected, (0, block))
        known = basis[: len(projected)]
        known[-block:] = fresh.T
        images = product(np.ascontiguousarray(fresh))
        projected[:, -block:] = known @ images
        # No residual falls below the rounding of a product, which shows as a lack of symmetry.
        noise = max(noise, 4 * math.sqrt(width) * abs((corner := projected[-block:, -block:]) - corner.T).max())
        beyond = images - known.T @ projected[:, -block:]
        values, mixtures = np.linalg.eigh(projected, "U")
        unit = abs(images).max() or 1.0  # so that no square overflows
        residuals = unit * np.linalg.norm(np.linalg.qr(beyond / unit, "r") @ mixtures[-block:, -count:], axis=0)
        if len(values) >= count and (residuals <= max(tol, 1e-14) * values[-count:] + noise).all():
            break
        # Where the images lie within the basis, the jitter leads on.
        fresh = beyond / unit + 1e-16 * (jitter := np.roll(jitter, 1, axis=0))
        for _ in range(2):
            fresh = _orthonormal(fresh - known.T @ (known @ fresh))
        if len(known) + block > most:
            kept = (count + most - block) // 2
            basis[:kept], projected, mixtures = mixtures[:, -kept:].T @ known, np.diag(values[-kept:]), np.eye(kept)
    else:
        message = f"The singular vectors did not converge in {_MOST_STEPS:,} products. Raise tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=1)
    return values[-count:], basis[: len(mixtures)].T @ mixtures[:, -count:]


def _orthonormal(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.qr(vectors)[0]
