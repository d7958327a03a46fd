"""What stands in for the inverse of a linear model's Hessian. Parameters have the intercept as a last row."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .vectors import stacked
from .whitening import Hessian, squares_are_in_range

_FLAT = 1e9  # stands in for the infinite reach of a direction without curvature


class HessianBlock:
    """The exact inverse of a Hessian, among any of its parameters.

    With `along_flat`, it also moves where columns are dependent, since an L1 penalty can still fall there.
    """

    def __init__(self, hessian: Hessian, along_flat: bool) -> None:
        self.hessian, self.along_flat = hessian, along_flat
        self._whitened_for = self._free = np.zeros(len(hessian.matrix), bool)
        self._whitened = self._root = np.empty((len(hessian.matrix), 0))

    def solve(self, residual: np.ndarray, free: np.ndarray) -> np.ndarray:
        if (free & ~self._whitened_for).any():
            whitened, flat, _ = self.hessian.directions(free)
            self._whitened = self._root = np.hstack([whitened, _FLAT * flat]) if self.along_flat else whitened
            self._whitened_for = self._free = free
        if (free != self._free).any():
            held = self._whitened[self._whitened_for & ~free]
            leaving_them = np.linalg.qr(held.T, "complete")[0][:, len(held) :]
            self._root, self._free = self._whitened @ leaving_them * free[:, None], free
        return self._root @ (residual @ self._root)


class Preconditioner(NamedTuple):
    """A preconditioner that centres and scales each column, and solves exactly among those in `columns`."""

    total: np.ndarray  # the intercept's curvature
    means: np.ndarray
    inverse: np.ndarray  # of each centred column's curvature
    has_intercept: bool
    in_range: Any  # whether the columns' squares are
    columns: np.ndarray = np.empty(0, int)
    blocks: Sequence[HessianBlock] = ()  # one for each column of scores

    @classmethod
    def of_moments(
        cls, total: np.ndarray, sums: np.ndarray, squares: np.ndarray, penalty: float, intercept_penalty: float | None
    ) -> "Preconditioner":
        with np.errstate(all="ignore"):
            total = np.maximum(total + (intercept_penalty or 0), 1e-300)
            means = sums / total * (intercept_penalty is not None)
            spread = squares - means * sums
            diagonal = np.where(spread > 1e-13 * squares, spread, squares) + penalty
            inverse = 1 / np.where(diagonal > 0, diagonal, np.inf)
        return cls(total, means, inverse, intercept_penalty is not None, squares_are_in_range(sums, squares + penalty))

    def centred(self, residual: np.ndarray) -> np.ndarray:
        """The coefficients' part of a residual, as it is once the intercept is at its best."""
        return residual[:-1] - self.means * residual[-1]

    def solve(self, residual: np.ndarray, free: Any) -> np.ndarray:
        """A step for the intercept and the `free` coefficients."""
        coef = self.centred(residual) * self.inverse * free
        if not self.blocks:
            return stacked(coef, residual[-1] / self.total * self.has_intercept - (self.means * coef).sum(axis=0))
        coef[self.columns] = 0
        step = stacked(coef, -(self.means * coef).sum(axis=0))
        rows = np.append(self.columns, -1)
        moving = np.append(np.broadcast_to(free, len(coef))[self.columns], self.has_intercept)
        parts = residual[rows].reshape(len(rows), -1).T
        exact = [block.solve(part, moving) for block, part in zip(self.blocks, parts, strict=True)]
        step[rows] += np.transpose(exact).reshape(step[rows].shape)
        return step
