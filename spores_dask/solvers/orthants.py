"""Newton's method with an L1 penalty, which is linear for as long as no coefficient changes its sign."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..execute.remote.arrays import read
from .cg import ConjugateGradients, quotient
from .linear import SLACK, LinearNewton
from .newton import MOST_CG_STEPS, NewtonStep
from .points import NewtonPoint
from .vectors import stacked

_PROJECTIONS = (1, 1 / 4, 1 / 16)  # of a step that crosses zero, each tried with those coefficients held there


class _Step(NamedTuple):
    """A step of conjugate gradients, which may take some coefficients beyond zero."""

    size: Any  # after it
    before: ConjugateGradients
    x: Any  # after it
    length: Any
    curved: Any
    crossing: Any  # those coefficients
    crosses: Any  # whether there are any


class SparseNewton(LinearNewton):
    """Newton's method with an L1 penalty. Each step keeps the coefficients' signs, or ends at zero. One at zero may
    leave it only downhill."""

    def __init__(self, *arguments: Any, l1: float) -> None:
        super().__init__(*arguments)
        self.l1 = l1

    def _penalty_of(self, parameters: Any) -> Any:
        return super()._penalty_of(parameters) + self.l1 * abs(parameters[:-1]).sum()

    def _finished(self, smooth: NewtonPoint) -> NewtonPoint:
        return self._with_signs(smooth, smooth.gradient)

    def _with_signs(self, point: NewtonPoint, leading: Any) -> NewtonPoint:
        """The point, in the orthant into which this gradient of the smooth part leads, once the intercept is at its
        best. Else a column with a huge mean would take its sign from the intercept's rounding."""
        coef, smooth, slope = point.parameters[:-1], point.smooth_gradient, point.preconditioner.centred(leading)
        signs = np.where(coef != 0, np.sign(coef), -np.sign(slope) * (abs(slope) > self.l1))
        gradient = stacked((smooth[:-1] + self.l1 * signs) * (signs != 0), smooth[-1])
        return replace(point, gradient=gradient, signs=signs).recorded()

    def _excess(self, point: NewtonPoint, goal: float) -> float:
        """The factor by which the size has to fall, by the duality gap, where the rows' slopes are shrunk until no
        coefficient's is above `l1`."""
        if not goal:
            return np.inf
        coef, slope = point.parameters[:-1], point.preconditioner.centred(point.smooth_gradient)
        beyond = np.maximum(abs(slope) - self.l1, 0)
        pulls = np.where(coef != 0, abs(slope + self.l1 * np.sign(coef)), beyond)
        pulled = replace(point, gradient=stacked(pulls, 0.0)).recorded()
        most, pull, along = read(beyond.max(), np.vdot(pulls, abs(coef)), np.vdot(slope, coef))
        linear = pull + most / (self.l1 + most) * abs(along)
        by_gap = max((linear / (SLACK * goal)) ** 2, (most / self.l1) ** 2 * point.value / (SLACK * goal))
        return min(by_gap, super()._excess(pulled, goal))

    def _full_step(self, point: NewtonPoint, enough: float) -> tuple[NewtonPoint, NewtonStep, float, bool]:
        """A coefficient leaves zero by the slope that it has once the others are at their best. Before that, the slope
        of a column that is nearly parallel to them is mostly theirs."""
        held = self._with_signs(point, 0 * point.smooth_gradient)
        _, step, left, solved = super()._full_step(held, enough)
        point = self._with_signs(point, point.smooth_gradient + self.hessian_times(point, step.change))
        if (point.signs != held.signs).any():
            _, step, left, solved = super()._full_step(point, enough)
        if (point.signs * (point.parameters + step.change)[:-1] < 0).any():
            size = max(self.size(point), enough)
            step = self.direction(point, np.sqrt(enough / size))
        return point, step, left, solved

    def direction(self, point: NewtonPoint, accuracy: float) -> NewtonStep:
        """Newton's step by conjugate gradients, which start afresh without the coefficients that reach zero."""
        x, free, first = point.parameters, point.signs != 0, point.size
        cg = ConjugateGradients(x, -point.gradient, np.vdot, partial(point.precondition, free=free), quotient)
        size, steps = first, self.pace.ahead(self._steps(point, cg), first, accuracy**2 * first, may_break=True)
        for _ in range(MOST_CG_STEPS):
            if size <= accuracy**2 * first:
                break
            if not (step := next(steps)).crosses:
                x, size = step.x, step.size
                continue
            crossing = stacked(step.crossing, False)
            move, change = self._up_to_zero(point, step.before, step.length, step.curved, crossing)
            x, residual = x + move, step.before.residual - change
            free = free & ~(crossing & (x == 0))[:-1]
            cg = ConjugateGradients(x, residual, np.vdot, partial(point.precondition, free=free), quotient)
            size = cg.size
            if (x == point.parameters).all():  # only coefficients at zero were dropped, which is no progress
                first = size
            elif point.preconditioner.blocks:  # the first size was for a step far beyond zero
                first = min(first, size)
            steps = self.pace.ahead(self._steps(point, cg), size, accuracy**2 * first, may_break=True)
        return NewtonStep(x - point.parameters, bool(size <= accuracy**2 * first))

    def _steps(self, point: NewtonPoint, cg: ConjugateGradients) -> Iterator[_Step]:
        while True:
            before, curved = copy.copy(cg), self.hessian_times(point, cg.direction)
            length = quotient(cg.size, np.maximum(np.vdot(cg.direction, curved), 1e-30 * cg.size))
            cg.advance(length, curved)
            crossing = point.signs * cg.x[:-1] < 0
            yield _Step(cg.size, before, cg.x, length, curved, crossing, crossing.any())

    def _up_to_zero(
        self, point: NewtonPoint, cg: ConjugateGradients, length: Any, curved: Any, crossing: Any
    ) -> tuple[Any, Any]:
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
