"""Newton's method, with steps by conjugate gradients."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .cg import ConjugateGradients, quotient
from .line_search import Smooth, search_line

MOST_CG_STEPS = 250


class NewtonStep(NamedTuple):
    change: Any
    solved: bool  # to the accuracy that was asked for
    uncurved: Any = None  # the direction without positive curvature that ended the solve, if one did


def newton_step(
    problem: Smooth, point: Any, enough: float, most_steps: int, product: Callable[[Any, Any], Any] | None = None
) -> NewtonStep:
    """Newton's step, up to a residual whose size is `enough`. `product` stands in for the problem's Hessian."""
    times, precondition = partial(product or problem.hessian_times, point), partial(problem.precondition, point)

    def steps() -> Iterator[tuple[Any, ...]]:
        cg = ConjugateGradients(0 * point.gradient, -point.gradient, problem.dot, precondition, quotient)
        while True:
            direction, curved = cg.direction, times(cg.direction)
            curvature = problem.dot(direction, curved)
            cg.advance(quotient(cg.size, curvature), curved)
            yield cg.size, cg.x, direction, curvature

    if point.size <= enough:
        return NewtonStep(0 * point.gradient, True)
    change = None
    for size, x, direction, curvature in problem.pace.ahead(itertools.islice(steps(), most_steps), point.size, enough):
        if not curvature > 0:
            return NewtonStep(direction if change is None else change, False, direction)
        if size <= enough:
            return NewtonStep(x, True)
        change = x
    return NewtonStep(change, False)


def newton(problem: Smooth, point: Any) -> Iterator[Any]:
    """The points of the iterations, until no step lowers the loss. Steps get more exact as the gradient falls."""
    first = point.norm
    while True:
        accuracy = min(0.5, np.sqrt(point.norm / first))
        step = newton_step(problem, point, (accuracy * point.norm) ** 2, MOST_CG_STEPS)
        found = point
        if step.change is not step.uncurved:
            found = search_line(problem, point, step.change)
        if step.uncurved is not None:  # the quadratic model falls without end there, and so tells no length
            length = np.sqrt(problem.dot(step.change, step.change)) if found is not point else 1.0
            found = search_line(problem, found, length * unit(problem, step.uncurved))
        if found is point:
            return
        yield (point := found)


def unit(problem: Smooth, vector: Any) -> Any:
    return 1 / np.sqrt(problem.dot(vector, vector)) * vector
