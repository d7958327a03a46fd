"""Newton's method with an L1 penalty, which is linear for as long as no coefficient changes its sign."""

from typing import Any

import numpy as np

from .cg import ConjugateGradients
from .linear import SLACK, LinearNewton, NewtonPoint
from .newton import MOST_CG_STEPS, NewtonStep

_PROJECTIONS = (1, 1 / 4, 1 / 16)  # of a step that crosses zero, each tried with those coefficients held there


class SparseNewton(LinearNewton):
    """Newton's method with an L1 penalty. Each step keeps the coefficients' signs, or ends at zero. One at zero may
    leave it only downhill."""

    def __init__(self, *arguments: Any, l1: float) -> None:
        super().__init__(*arguments)
        self.l1 = l1

    def at(self, parameters: np.ndarray) -> NewtonPoint:
        smooth = super().at(parameters)
        point = smooth._replace(value=smooth.value + self.l1 * abs(parameters[:-1]).sum())
        return self._with_signs(point, smooth.gradient[:-1])

    def _with_signs(self, point: NewtonPoint, slope: np.ndarray) -> NewtonPoint:
        """The point, in the orthant into which this slope of the smooth part leads."""
        coef, smooth = point.parameters[:-1], point.smooth_gradient
        signs = np.where(coef != 0, np.sign(coef), -np.sign(slope) * (abs(slope) > self.l1))
        gradient = np.append((smooth[:-1] + self.l1 * signs) * (signs != 0), smooth[-1])
        return point._replace(gradient=gradient, signs=signs)

    def _excess(self, point: NewtonPoint, goal: float) -> float:
        """The factor by which the size has to fall, by the duality gap, where the rows' slopes are shrunk until no
        coefficient's is above `l1`."""
        if not goal:
            return np.inf
        coef, slope = point.parameters[:-1], point.preconditioner.centred(point.smooth_gradient)
        beyond = np.maximum(abs(slope) - self.l1, 0)
        pulls = np.where(coef != 0, abs(slope + self.l1 * np.sign(coef)), beyond)
        shrinkage = beyond.max() / (self.l1 + beyond.max())
        linear = pulls @ abs(coef) + shrinkage * abs(slope @ coef)
        by_gap = max((linear / (SLACK * goal)) ** 2, (beyond.max() / self.l1) ** 2 * point.value / (SLACK * goal))
        return min(by_gap, super()._excess(point._replace(gradient=np.append(pulls, 0)), goal))

    def _full_step(self, point: NewtonPoint, enough: float) -> tuple[NewtonPoint, NewtonStep, float, bool]:
        """A coefficient leaves zero by the slope that it has once the others are at their best. Before that, the slope
        of a column that is nearly parallel to them is mostly theirs."""
        held = self._with_signs(point, np.zeros(len(point.signs)))
        _, step, left, solved = super()._full_step(held, enough)
        point = self._with_signs(point, (point.smooth_gradient + self.hessian_times(point, step.change))[:-1])
        if (point.signs != held.signs).any():
            _, step, left, solved = super()._full_step(point, enough)
        if (point.signs * (point.parameters + step.change)[:-1] < 0).any():
            size = max(self.size(point), enough)
            step = self.direction(point, np.sqrt(enough / size))
        return point, step, left, solved

    def direction(self, point: NewtonPoint, accuracy: float) -> NewtonStep:
        """Newton's step by conjugate gradients, which start afresh without the coefficients that reach zero."""
        signs, free = np.append(point.signs, 0), point.signs != 0
        cg = ConjugateGradients(
            point.parameters, -point.gradient, precondition=lambda residual: self.precondition(point, residual, free)
        )
        first = cg.size
        for _ in range(MOST_CG_STEPS):
            if cg.size <= accuracy**2 * first:
                break
            curved = self.hessian_times(point, cg.direction)
            length = cg.size / max(np.vdot(cg.direction, curved), 1e-30 * cg.size)
            crossing = signs * (cg.x + length * cg.direction) < 0
            if crossing.any():
                move, change = self._up_to_zero(point, cg, length, curved, crossing)
                free &= ~(crossing & (cg.x + move == 0))[:-1]
                cg.restart(cg.x + move, cg.residual - change)
            else:
                cg.advance(length, curved)
            if np.array_equal(cg.x, point.parameters):  # only coefficients at zero were dropped, which is no progress
                first = cg.size
            elif crossing.any() and point.preconditioner.blocks:  # the first size was for a step far beyond zero
                first = min(first, cg.size)
        return NewtonStep(cg.x - point.parameters, cg.size <= accuracy**2 * first)

    def _up_to_zero(
        self, point: NewtonPoint, cg: ConjugateGradients, length: float, curved: np.ndarray, crossing: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A move along the direction in which the `crossing` coefficients go no further than zero, and the Hessian
        times that move."""
        limits = np.where(crossing, -cg.x / np.where(crossing, cg.direction, 1), np.inf)
        limit = limits.min()
        move, change = np.where(limits <= limit, -cg.x, limit * cg.direction), limit * curved
        for share in (fraction for fraction in _PROJECTIONS if fraction * length > limit):
            held = np.where(limits <= share * length, -cg.x, share * length * cg.direction)
            product = self.hessian_times(point, held)
            if np.vdot(held, cg.residual - product / 2) >= np.vdot(move, cg.residual - change / 2):
                return held, product
        return move, change
