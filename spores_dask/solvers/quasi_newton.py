"""Estimates of a linear model's Hessian, which learn from each step, and so give the next without a product with X."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import blas, lapack

from .cg import quotient
from .lbfgs import Memory
from .points import NewtonPoint
from .vectors import stacked

_PAIRS = 5
_JITTER = 1e-9  # of a column's curvature, which is added to it so that dependent columns have a step
_MOST_CHANGES = 200  # of the set of free coefficients, in one step


class LimitedHessian:
    """L-BFGS, under the points' preconditioner. With an L1 penalty, a step keeps the signs or ends at zero."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    @classmethod
    def of_pairs(cls, scale: float = 1.0, vectors: Sequence[Any] = ()) -> "LimitedHessian":
        return cls(Memory(_PAIRS, scale, vectors))

    def step(self, point: NewtonPoint, l1: float) -> Any:
        damped, free = point.preconditioner.damped, point.signs != 0
        step = point.constrain(self.memory.step(point.gradient, lambda residual: damped.solve(residual, free)))
        if not l1:
            return step
        coef = point.parameters[:-1]
        kept = np.where(point.signs * (coef + step[:-1]) > 0, step[:-1], -coef)
        return stacked(kept, step[-1] + np.vdot(damped.means, step[:-1] - kept))

    def taught(self, before: NewtonPoint, after: NewtonPoint, l1: float) -> "LimitedHessian":
        step, change = after.parameters - before.parameters, after.smooth_gradient - before.smooth_gradient
        if l1:
            change = stacked(change[:-1] * ((step[:-1] != 0) | (after.signs != 0)), change[-1])
        return LimitedHessian(self.memory.with_pair(step, change, after.preconditioner.damped.size))

    @property
    def arrays(self) -> list[np.ndarray]:
        return self.memory.arrays


class DenseHessian:
    """BFGS, from the loss's own Hessian at some point. A step minimizes the quadratic model plus the penalties."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix

    def step(self, point: NewtonPoint, l1: float) -> np.ndarray:
        """The step, or zeros if the matrix has too few digits for one."""
        known, gradient = point.preconditioner, point.smooth_gradient
        sums, is_empty = self.matrix[-1, :-1], known.inverse == 0
        inverse = 0 if known.intercept_penalty is None else quotient(1, self.matrix[-1, -1] + known.intercept_penalty)
        with np.errstate(all="ignore"):
            centred = blas.dger(-1.0, sums, inverse * sums, a=self.matrix[:-1, :-1].T).T
            centred[is_empty], centred[:, is_empty] = 0, 0
            centred.flat[:: len(sums) + 1] += np.where(is_empty, 1, known.penalty + _JITTER / known.inverse)
            slope = np.where(is_empty, 0, gradient[:-1] - inverse * sums * gradient[-1])
            try:
                if l1:
                    coef = _lasso(centred, slope, point.parameters[:-1] * ~is_empty, l1) - point.parameters[:-1]
                else:
                    coef = -_solve(centred, slope)
            except np.linalg.LinAlgError:
                return np.zeros_like(gradient)
            return np.append(coef, -inverse * (gradient[-1] + sums @ coef))

    def taught(self, before: NewtonPoint, after: NewtonPoint, l1: float) -> "DenseHessian":
        step, known = after.parameters - before.parameters, after.preconditioner
        shrink = np.append(known.penalty * step[:-1], (known.intercept_penalty or 0) * step[-1])
        found, expected = after.smooth_gradient - before.smooth_gradient - shrink, self.matrix @ step
        if not min(step @ found, step @ expected) > 1e-13 * after.value:  # rounding would be learnt
            return self
        both = np.array([found, expected])
        weighted = both / [[step @ found], [-step @ expected]]
        return DenseHessian(blas.dgemm(1.0, weighted.T, both.T, 1.0, self.matrix.T, trans_b=True).T)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [self.matrix]


Estimate = DenseHessian | LimitedHessian


def _solve(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """The solution, for which the matrix is overwritten."""
    if not len(vector):
        return vector
    _, solution, failed = lapack.dposv(matrix.T, vector, lower=True, overwrite_a=True)
    if failed or not np.isfinite(solution).all():
        raise np.linalg.LinAlgError("The matrix is not positive definite")
    return solution


def _lasso(matrix: np.ndarray, slope: np.ndarray, x: np.ndarray, l1: float) -> np.ndarray:
    """Minimizes a quadratic with this slope at x, plus `l1` times the absolute values, by an active set.

    Each turn solves for the coefficients that are free, with their signs held. Those that would cross zero stop there.
    """
    signs = np.where(x != 0, np.sign(x), -np.sign(slope) * (abs(slope) > l1))
    entered_at = np.empty(0)  # where coefficients last entered. If they moved nothing, their slopes were rounding.
    for _ in range(_MOST_CHANGES):
        free, move = np.flatnonzero(signs), np.zeros(len(x))
        pull = slope + l1 * signs
        move[free] = -_solve(matrix.take(free, 0).take(free, 1), pull[free])
        crossing = signs * (x + move) < 0
        if (stuck := crossing & (x == 0)).any():
            signs[stuck] = 0
            continue
        if crossing.any():
            limits = np.where(crossing, -x / np.where(crossing, move, 1), np.inf)
            moves = np.where(limits <= limits.min(), -x, limits.min() * move), np.where(crossing, -x, move)
            move = min(moves, key=lambda each: each @ (pull + matrix @ each / 2))
        x, slope = x + move, slope + matrix @ move
        signs = np.sign(x)
        if not crossing.any():
            entering = (x == 0) & (abs(slope) > l1 * (1 + 1e-10))
            if not entering.any() or np.array_equal(x, entered_at):
                break
            signs[entering], entered_at = -np.sign(slope[entering]), x
    return x
