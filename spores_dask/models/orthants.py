"""Newton's method with an L1 penalty, which is linear for as long as no coefficient changes its sign."""

from typing import Any

import numpy as np

from .newton import MOST_CG_STEPS, Newton, Point

_PROJECTIONS = (1, 1 / 4, 1 / 16)  # of a step that crosses zero, each tried with those coefficients held there


class SparseNewton(Newton):
    """Each step keeps the coefficients' signs, or ends at zero. One at zero may leave it only downhill."""

    def __init__(self, *arguments: Any, l1: float) -> None:
        super().__init__(*arguments)
        self.l1 = l1

    def point(self, parameters: np.ndarray) -> Point:
        smooth = super().point(parameters)
        coef, slope = parameters[:-1], smooth.gradient[:-1]
        signs = np.where(coef != 0, np.sign(coef), -np.sign(slope) * (abs(slope) > self.l1))
        return smooth._replace(
            value=smooth.value + self.l1 * abs(coef).sum(),
            gradient=np.append((slope + self.l1 * signs) * (signs != 0), smooth.gradient[-1]),
            precondition=lambda residual, free=signs != 0: smooth.precondition(residual, free),
        )

    def direction(self, point: Point, accuracy: float) -> np.ndarray:
        """Conjugate gradients, which start afresh without the coefficients that reach zero."""
        at, residual = point.parameters.copy(), -point.gradient
        signs = np.append(np.sign(np.where(at != 0, at, residual))[:-1], 0)
        free = signs[:-1] != 0
        direction = point.precondition(residual, free)
        size = first = np.vdot(residual, direction)
        for _ in range(MOST_CG_STEPS):
            curved = self.product(point, direction)
            length = size / max(np.vdot(direction, curved), 1e-12 * size)
            crossing = signs * (at + length * direction) < 0
            if crossing.any():
                limits = np.where(crossing, -at / np.where(crossing, direction, 1), np.inf)
                limit = limits.min()
                move, change = np.where(limits <= limit, -at, limit * direction), limit * curved
                for share in (own for own in _PROJECTIONS if own * length > limit):
                    held = np.where(limits <= share * length, -at, share * length * direction)
                    product = self.product(point, held)
                    if np.vdot(held, residual - product / 2) >= np.vdot(move, residual - change / 2):
                        move, change = held, product
                        break
                at, residual = at + move, residual - change
                free &= ~(crossing & (at == 0))[:-1]
            else:
                at, residual = at + length * direction, residual - length * curved
            improved = point.precondition(residual, free)
            size, previous = np.vdot(residual, improved), size
            if np.array_equal(at, point.parameters):  # only coefficients at zero were dropped, which is no progress
                first = size
            if size <= max(accuracy**2, 1e-12) * first:
                break
            direction = improved if crossing.any() else improved + size / previous * direction
        return at - point.parameters
