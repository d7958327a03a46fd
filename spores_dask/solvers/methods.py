"""Newton-CG and L-BFGS: SciPy's on the client, and our own on the workers and near the edge of a domain."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.optimize

from .objectives import Objective, OnWorkers, Point

_PAIRS = 10  # of steps and changes of the gradient, that L-BFGS remembers
_MOST_CG_STEPS, _PROBING_STEPS, _MOST_TRIALS = 250, 20, 40
_FAR = 1e3, 1e9, 1e20, 1e45, 1e100  # multiples of a step. Even a logarithm falls by more to each than to the last.
_NEAR = 4.0 ** np.arange(-8, 6)  # times the size of the parameters: the steps that look for a way off a saddle
ROUNDING = 1e-12  # of the loss: a step that gains less has reached what its sums can tell
_SUFFICIENT, _FLATTER = 1e-4, 0.9  # Wolfe's conditions


class _OutsideDomainError(Exception):
    """Raised when SciPy tries a point at which the loss or its gradient is not finite."""


def run(method: str, objective: Objective, first: Point, is_over: Callable[[Point], bool]) -> None:
    """Runs a solver until `is_over` says so of an iteration's point, or no step lowers the loss."""
    last = first

    def reaches(point: Point) -> bool:
        nonlocal last
        return is_over(last := point)

    if not isinstance(objective, OnWorkers):
        # Near the edge of the domain a trust region stays tiny, and SciPy's line search gives up. Ours steps back.
        with suppress(_OutsideDomainError):
            return _by_scipy(method, objective, first, reaches)
    with np.errstate(all="ignore"):
        any(map(is_over, (_newton if method == "newton-cg" else _quasi_newton)(objective, last)))
    return None


def falls_without_end(objective: Objective, first: Point, point: Point) -> bool:
    """Whether the loss falls ever further on the line from the start, or along the parameters that moved most."""

    def falls_along(step: Any) -> bool:
        value, gain = point.value, 0.0
        for length in _FAR:
            further = objective.at(objective.combined([1, length], [point.x, step])).value
            if not value - further > gain:
                return False
            if further == -np.inf:
                break
            value, gain = further, value - further
        return True

    moved = objective.combined([1, -1], [point.x, first.x])
    with np.errstate(all="ignore"):
        return falls_along(moved) or falls_along(objective.largest_of(moved))


def probed(method: str, objective: Objective, point: Point) -> Point:
    """The point after an accurate Newton step. A small gradient may still leave much to gain, where the scales
    differ."""
    product = _hessian_product(method, objective, point)
    with np.errstate(all="ignore"):
        step = _newton_step(objective, product, point, 1e-14 * point.norm, _PROBING_STEPS, True) if point.norm else None
        return (step is not None and _search_line(objective, point, step)) or point


def off_saddle(method: str, objective: Objective, point: Point) -> Point:
    """The lowest point along a direction of little or negative curvature, up to where the loss first rises.

    The gradient has no part along the way down from a saddle, so conjugate gradients start from a random vector.
    """
    noise, lowest = objective.random(), point
    start = point._replace(gradient=noise, norm=np.sqrt(objective.dot(noise, noise)))
    with np.errstate(all="ignore"):
        product = _hessian_product(method, objective, point)
        step = _newton_step(objective, product, start, 1e-6 * start.norm, _PROBING_STEPS, True)
        unit = _size(objective, point) / np.sqrt(objective.dot(step, step))
        for sign in (1, -1) if np.isfinite(unit) else ():
            for length in _NEAR:
                trial = objective.at(objective.combined([1, sign * length * unit], [point.x, step]))
                if not trial.is_in_domain or trial.value > lowest.value + ROUNDING * abs(lowest.value):
                    break
                lowest = trial if trial.value < lowest.value else lowest
            if point.value - lowest.value > ROUNDING * abs(point.value):
                break
    return lowest


def _size(objective: Objective, point: Point) -> float:
    return 1 + np.sqrt(objective.dot(point.x, point.x))


def _hessian_product(method: str, objective: Objective, point: Point) -> Callable[[Any, Any], Any]:
    """At the point. L-BFGS needs no second derivative, so for it they are differences of gradients."""
    reach = 1e-6 * _size(objective, point)

    def by_differences(x: Any, direction: Any) -> Any:
        length = reach / np.sqrt(objective.dot(direction, direction))
        there = objective.at(objective.combined([1, length], [x, direction]))
        return objective.combined([1 / length, -1 / length], [there.gradient, point.gradient])

    return objective.hessian_times if method == "newton-cg" else by_differences


def _by_scipy(method: str, objective: Objective, point: Point, is_over: Callable[[Point], bool]) -> None:
    """Runs one of SciPy's solvers. SciPy's tests are absolute, so they are off, and it sees a loss whose first gradient
    has norm 1."""
    scale, reached, rejected = point.norm, point.x, 0

    def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal point
        point = point if np.array_equal(x, point.x) else objective.at(x.copy())
        if not point.is_in_domain:
            raise _OutsideDomainError
        return point.value / scale, point.gradient / scale

    def report(intermediate_result: Any) -> None:
        """A trust region also reports the steps that it rejects."""
        nonlocal reached, rejected
        rejected = rejected + 1 if np.array_equal(intermediate_result.x, reached) else 0
        if not rejected:
            evaluate(reached := intermediate_result.x.copy())
        if rejected > _MOST_TRIALS or (not rejected and is_over(point)):
            raise StopIteration

    options: dict[str, Any] = {
        "method": "L-BFGS-B",
        "options": {"ftol": 0, "gtol": 0, "maxfun": sys.maxsize, "maxls": 50},
    }
    if method == "newton-cg":  # in a trust region, which also follows negative curvature
        options = {"method": "trust-ncg", "hessp": lambda x, v: objective.hessian_times(x, v) / scale}
        options["options"] = {"gtol": 0, "max_trust_radius": np.inf}
    options["options"]["maxiter"] = sys.maxsize
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.filterwarnings("ignore", module="scipy.optimize")
        scipy.optimize.minimize(evaluate, point.x, jac=True, callback=report, **options)


def _newton(objective: Objective, point: Point) -> Iterator[Point]:
    first = point.norm
    while True:
        accuracy = min(0.5, np.sqrt(point.norm / first)) * point.norm
        step = _newton_step(objective, objective.hessian_times, point, accuracy, _MOST_CG_STEPS)
        if (found := _search_line(objective, point, step)) is None:
            return
        yield (point := found)


def _newton_step(
    objective: Objective, product: Callable[..., Any], point: Point, accuracy: float, most: int, follows: bool = False
) -> Any:
    """Newton's step by conjugate gradients, up to the first direction of negative curvature, which is the step if it
    `follows` that."""
    direction = residual = objective.combined([-1], [point.gradient])
    step, size = None, point.norm**2
    for count in range(most):
        curved = product(point.x, direction)
        if not (curvature := objective.dot(direction, curved)) > 0:
            step = None if follows else step
            break
        step = objective.combined([count > 0, size / curvature], [step if count else direction, direction])
        residual = objective.combined([1, -size / curvature], [residual, curved])
        size, previous = objective.dot(residual, residual), size
        if size <= accuracy**2:
            break
        direction = objective.combined([1, size / previous], [residual, direction])
    return objective.combined([1 / np.sqrt(size)], [direction]) if step is None else step


def _quasi_newton(objective: Objective, point: Point) -> Iterator[Point]:
    """The two loops run on inner products, so an iteration makes few calls. The last vector is the gradient."""
    vectors, products = [point.gradient] * (2 * _PAIRS + 1), np.zeros((2 * _PAIRS + 1,) * 2)
    pairs, products[-1, -1] = list[int](), point.norm**2  # a step's place; its change of the gradient has the next
    while True:
        weights, shares = -np.eye(len(vectors))[-1], {}
        for at in reversed(pairs):
            shares[at] = products[at] @ weights / products[at, at + 1]
            weights[at + 1] -= shares[at]
        weights *= (
            products[pairs[-1], pairs[-1] + 1] / products[pairs[-1] + 1, pairs[-1] + 1] if pairs else 1 / point.norm
        )
        for at in pairs:
            weights[at] += shares[at] - products[at + 1] @ weights / products[at, at + 1]
        if (found := _search_line(objective, point, objective.combined(list(weights), vectors))) is None:
            return
        yield found
        at = pairs.pop(0) if len(pairs) == _PAIRS else min(set(range(0, 2 * _PAIRS, 2)) - set(pairs))
        vectors[at] = objective.combined([1, -1], [found.x, point.x])
        vectors[at + 1] = objective.combined([1, -1], [found.gradient, point.gradient])
        vectors[-1], point = found.gradient, found
        for row in (at, at + 1, -1):
            products[row] = products[:, row] = objective.dots(vectors, vectors[row])
        pairs += [at] * bool(products[at, at + 1] > 0)


def _search_line(objective: Objective, point: Point, step: Any) -> Point | None:
    """A lower point along the step, found by doubling and halving. It is None if nothing along the step is lower."""
    slope, low, high, length, best = objective.dot(point.gradient, step), 0.0, np.inf, 1.0, None
    has_left = False  # the domain. Then the first lower point is taken, since little room is left at the edge.
    for _ in range(_MOST_TRIALS):
        if not -length * slope > 1e-16 * abs(point.value):
            break
        trial = objective.at(objective.combined([1, length], [point.x, step]))
        has_left |= not trial.is_in_domain
        if trial.is_in_domain and trial.value <= point.value + _SUFFICIENT * length * slope:
            best, low = trial, length
            if objective.dot(trial.gradient, step) >= _FLATTER * slope:
                break
        else:
            high = length
        if has_left and best:
            break
        length = min(2 * length, (low + high) / 2) if trial.is_in_domain else length / 4
    return best
