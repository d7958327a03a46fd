"""What stands in for the inverse of a linear model's Hessian. Parameters have the intercept as a last row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..execute.remote.arrays import read
from .vectors import stacked
from .whitening import Hessian, squares_are_in_range

_FLAT = 1e9  # stands in for the infinite reach of a direction without curvature
_LEAST_SHARE = 0.05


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


@dataclass(frozen=True)
class Preconditioner:
    """A preconditioner that centres and scales each column, and solves exactly among those in `columns`."""

    total: np.ndarray  # the intercept's curvature
    means: np.ndarray
    diagonal: np.ndarray  # each centred column's curvature, without the penalty
    share: Any  # the rows that bear the curvature for each column, up to 1
    in_range: Any  # whether the columns' squares are
    penalty: Any
    intercept_penalty: float | None
    columns: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    blocks: Sequence[HessianBlock] = ()  # one for each column of scores

    @classmethod
    def of_moments(cls, moments: Sequence[Any], penalty: float, intercept_penalty: float | None) -> "Preconditioner":
        """From the sums of the rows' curvatures, of their squares, and of them times X and times X's squares."""
        total, squared, sums, squares = moments
        with np.errstate(all="ignore"):
            share = np.fmin((total * total).sum() / squared / len(sums), 1)
            total = np.maximum(total + (intercept_penalty or 0), 1e-300)
            means = sums / total * (intercept_penalty is not None)
            spread = squares - means * sums
            diagonal = np.where(spread > 1e-13 * squares, spread, squares)
        in_range = squares_are_in_range(sums, squares + penalty)
        return cls(total, means, diagonal, share, in_range, penalty, intercept_penalty)

    @property
    def has_intercept(self) -> bool:
        return self.intercept_penalty is not None

    @cached_property
    def inverse(self) -> np.ndarray:
        """Of each centred column's curvature."""
        with np.errstate(all="ignore"):
            return 1 / np.where((diagonal := self.diagonal + self.penalty) > 0, diagonal, np.inf)

    @cached_property
    def damped(self) -> "Preconditioner":
        """One that scales the columns less where few rows bear the curvature. Most directions then have the penalty's
        curvature alone, and scaling would spread those equal eigenvalues."""
        return replace(self, penalty=self.penalty / np.maximum(self.share, _LEAST_SHARE))

    def gathered(self) -> "Preconditioner":
        arrays = read(self.total, self.means, self.diagonal, self.share, self.in_range)
        return replace(self, **dict(zip(("total", "means", "diagonal", "share", "in_range"), arrays, strict=True)))

    def centred(self, residual: np.ndarray) -> np.ndarray:
        """The coefficients' part of a residual, as it is once the intercept is at its best."""
        return self.means * -residual[-1] + residual[:-1] if self.has_intercept else residual[:-1]

    def size(self, residual: np.ndarray, free: Any = True) -> Any:
        """The residual times its step, without any blocks."""
        centred = _among(self.centred(residual), free)
        by_intercept = np.vdot(residual[-1], residual[-1] / self.total) if self.has_intercept else 0
        return np.vdot(centred, centred * self.inverse) + by_intercept

    def solve(self, residual: np.ndarray, free: Any) -> np.ndarray:
        """A step for the intercept and the `free` coefficients."""
        coef = _among(self.centred(residual) * self.inverse, free)
        if not (self.blocks or self.has_intercept):
            return stacked(coef, np.zeros(residual[-1].shape))
        if not self.blocks:
            return stacked(coef, residual[-1] / self.total - (self.means * coef).sum(axis=0))
        coef[self.columns] = 0
        step = stacked(coef, -(self.means * coef).sum(axis=0))
        rows = np.append(self.columns, -1)
        moving = np.append(np.broadcast_to(free, len(coef))[self.columns], self.has_intercept)
        parts = residual[rows].reshape(len(rows), -1).T
        exact = [block.solve(part, moving) for block, part in zip(self.blocks, parts, strict=True)]
        step[rows] += np.transpose(exact).reshape(step[rows].shape)
        return step


def _among(values: np.ndarray, free: Any) -> np.ndarray:
    return values if free is True else values * free
