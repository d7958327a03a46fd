"""The line search of Newton's method and L-BFGS."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from .cg import Pace
from .vectors import is_remote

_MOST_TRIALS = 40
_LONGEST = 1e6  # times the step: a loss that still falls there may have no minimum, which the caller has to test
_SUFFICIENT, _FLATTER = 1e-4, 0.9  # Wolfe's conditions


class Smooth(Protocol):
    """A function to minimize. Its points have `parameters`, `value`, `gradient`, `is_in_domain`, and a `size`, which
    is the gradient's square in the preconditioner's metric."""

    pace: Pace  # of its conjugate gradients

    def at(self, parameters: Any) -> Any: ...

    def dot(self, a: Any, b: Any) -> Any: ...

    def hessian_times(self, point: Any, direction: Any) -> Any: ...

    def precondition(self, point: Any, residual: Any) -> Any: ...


class Line:
    """A step from a point, and the points along it. `at` stands in for the problem's.

    A step that `is_scaled` is Newton's for a convex loss, and so is only ever halved. Any other may be of quite the
    wrong length.
    """

    def __init__(
        self, problem: Smooth, point: Any, step: Any, is_scaled: bool = False, at: Callable[[Any], Any] | None = None
    ) -> None:
        self.problem, self.point, self.step, self.is_scaled, self._at = (
            problem,
            point,
            step,
            is_scaled,
            at or problem.at,
        )
        self.slope, self.longest = problem.dot(point.gradient, step), 1 if is_scaled else _LONGEST

    @cached_property
    def whole(self) -> tuple[Any, Any]:
        """The first trial, which is of the whole step."""
        return self.tried(1.0)

    def tried(self, length: float) -> tuple[Any, Any]:
        """The point at that length, and its slope if the search could ask for it."""
        trial = self._at(self.point.parameters + (self.step if length == 1 else length * self.step))
        with np.errstate(all="ignore"):
            return trial, self.problem.dot(trial.gradient, self.step) if length < self.longest else None


def search_line(problem: Smooth, point: Any, step: Any, is_scaled: bool = False) -> Any:
    return search(Line(problem, point, step, is_scaled))


def search(line: Line) -> Any:
    """A lower point along the step, or the point itself if there is none.

    A shortened step that still falls as steeply as at first has stopped before a bend, such as a row's hinge, which the
    next step would meet again. So the search goes on until it has entered the bend. Only at the edge of the domain,
    where little room is left, does it take the first lower point.
    """
    point, slope, longest = line.point, line.slope, line.longest
    best, short, long, length, is_at_edge = point, 0.0, np.inf, 1.0, False
    if is_remote(line.step):
        _ = line.whole  # in the graph that makes the step
    for _ in range(_MOST_TRIALS):
        if not (short - length) * slope > 1e-16 * abs(point.value):
            break
        trial, later_slope = line.whole if length == 1 else line.tried(length)
        if trial.is_in_domain and trial.value <= min(best.value, point.value + _SUFFICIENT * length * slope):
            best, short = trial, length
            if is_at_edge or length >= longest or later_slope >= _FLATTER * slope:
                break
        else:
            long, is_at_edge = length, not np.isfinite(trial.value)
        if line.is_scaled:
            length = (short + long) / 2
        elif long == np.inf:
            length *= 4
        elif not trial.is_in_domain:
            length = short + (long - short) / 4
        elif short:
            length = (short + long) / 2
        else:  # the minimum of a parabola
            length *= max(0.1, -slope * length / (2 * (trial.value - point.value - slope * length)))
    return best
