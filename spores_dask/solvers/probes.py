"""What `minimize` tries before it says that a loss has a minimum here, or has none."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .line_search import search_line
from .newton import newton_step, unit
from .objectives import Objective, Point

_PROBING_STEPS = 20
_FAR = 1e3, 1e9, 1e20, 1e45, 1e100  # multiples of a step. Even a logarithm falls by more to each than to the last.
_NEAR = 4.0 ** np.arange(-8, 6)  # times the size of the parameters: the steps that look for a way off a saddle
ROUNDING = 1e-12  # of the loss: a step that gains less has reached what its sums can tell


def falls_without_end(objective: Objective, first: Point, point: Point) -> bool:
    """Whether the loss falls ever further on the line from the start, or along the parameters that moved most."""

    def falls_along(step: Any) -> bool:
        value, gain = point.value, 0.0
        for length in _FAR:
            further = objective.at(point.parameters + length * step).value
            if not value - further > gain:
                return False
            if further == -np.inf:
                break
            value, gain = further, value - further
        return True

    moved = point.parameters - first.parameters
    with np.errstate(all="ignore"):
        return falls_along(moved) or falls_along(objective.largest_of(moved))


def probed(method: str, objective: Objective, point: Point) -> Point:
    """The point after an accurate Newton step. A small gradient may still leave much to gain, where the scales
    differ."""
    if not point.norm:
        return point
    with np.errstate(all="ignore"):
        return search_line(objective, point, _probing_step(method, objective, point, point, 1e-14))


def off_saddle(method: str, objective: Objective, point: Point) -> Point:
    """The lowest point along a direction of little or negative curvature, up to where the loss first rises.

    The gradient has no part along the way down from a saddle, so conjugate gradients start from a random vector.
    """
    noise, lowest = objective.random(), point
    start = point._replace(gradient=noise, norm=objective.norm(noise))
    with np.errstate(all="ignore"):
        step = _probing_step(method, objective, point, start, 1e-6)
        scale = (1 + objective.norm(point.parameters)) / objective.norm(step)
        for sign in (1, -1) if np.isfinite(scale) else ():
            for length in _NEAR:
                trial = objective.at(point.parameters + sign * length * scale * step)
                if not trial.is_in_domain or trial.value > lowest.value + ROUNDING * abs(lowest.value):
                    break
                lowest = trial if trial.value < lowest.value else lowest
            if point.value - lowest.value > ROUNDING * abs(point.value):
                break
    return lowest


def _probing_step(method: str, objective: Objective, point: Point, start: Point, accuracy: float) -> Any:
    """Newton's step at the point for the gradient of `start`, or else a direction without positive curvature."""
    product = None if method == "newton-cg" else _by_differences(objective, point)
    step = newton_step(objective, start, (accuracy * start.norm) ** 2, _PROBING_STEPS, product)
    return step.change if step.uncurved is None else unit(objective, step.uncurved)


def _by_differences(objective: Objective, point: Point) -> Callable[[Point, Any], Any]:
    """The Hessian's product as a difference of gradients, since L-BFGS needs no second derivative."""
    reach = 1e-6 * (1 + objective.norm(point.parameters))

    def product(_: Point, direction: Any) -> Any:
        length = reach / objective.norm(direction)
        return 1 / length * (objective.at(point.parameters + length * direction).gradient - point.gradient)

    return product
