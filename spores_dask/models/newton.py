"""Newton's method with conjugate gradients, for any loss of the scores `X @ coef + intercept`.

The columns are centred and scaled in the preconditioner only, so X stays as it is. Parameters are one
array: the coefficients, with the intercept as a last row.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from dask.array.core import Array
from sklearn.exceptions import ConvergenceWarning

from ..loops.checkpoints import Checkpoint, Saved
from .engine import Engine

MOST_CG_STEPS, _MOST_HALVINGS = 250, 40
_SUFFICIENT = 1e-4  # of the decrease that the slope promises
_ROUNDING = 1e-7  # of the objective: a smaller decrease may be lost in its sum
_STALLED = "The fit stopped short of a minimum: no step lowers the loss. Try another link, or a larger penalty."


class Loss(Protocol):
    """A hashable loss of each row's scores."""

    def terms(self, scores: Array, *data: Any) -> tuple[Array, Array, Array, Array]:
        """What `curve` needs, the total loss, and its first and second derivatives by each score."""

    def curve(self, state: Array, change: Array) -> Array:
        """The Hessian by the scores, times a change of the scores."""

    def constrain(self, step: np.ndarray) -> np.ndarray:
        """The step without its part in directions that do not change the loss."""


def scores(X: Array, coef: Any, intercept: Any) -> Array:
    return X @ coef + intercept


def evaluate(X: Array, loss: Loss, coef: Array, intercept: Array, *data: Any) -> tuple[Array, ...]:
    state, value, slope, curvature = loss.terms(scores(X, coef, intercept), *data)
    moments = curvature.sum(axis=0), X.T @ curvature, (X * X).T @ curvature
    return state.astype(X.dtype), value, X.T @ slope, slope.sum(axis=0), *moments


def hessian_product(X: Array, loss: Loss, state: Array, coef: Array, intercept: Array) -> tuple[Array, Array]:
    curved = loss.curve(state, scores(X, coef, intercept))
    return X.T @ curved, curved.sum(axis=0)


class Point(NamedTuple):
    parameters: np.ndarray
    value: float
    gradient: np.ndarray
    state: Array
    precondition: Callable[..., np.ndarray]


class Newton:
    """Minimizes the loss plus `penalty / 2` times the squared coefficients.

    `intercept_penalty` is that weight for the intercept, or None to hold the intercept at 0.
    """

    def __init__(
        self,
        engine: Engine,
        X: Array,
        loss: Loss,
        data: tuple[Any, ...],
        penalty: float,
        intercept_penalty: float | None,
    ) -> None:
        self.engine, self.X, self.loss, self.data = engine, X, loss, data
        self.penalty, self.intercept_penalty = penalty, intercept_penalty

    def resumed(
        self, start: np.ndarray, tol: float, checkpoint: Checkpoint | None = None, checkpoint_every: int = 1
    ) -> tuple[Iterator[tuple[float, bool]], list[float]]:
        """The iterations that are still to come, and the losses of those before the checkpoint."""
        saved = checkpoint.read([start.shape]) if checkpoint else None
        point = self.point(np.asarray(saved.state[0]) if saved else start)
        if not np.isfinite(point.value):
            raise ValueError(
                "The loss is not finite at the start: no coefficients keep all means within the family's range, or "
                "the offset is too large."
            )
        if checkpoint and saved:
            checkpoint.check(saved, [[abs(point.value), point.value]])
        notes = saved.notes if saved else {"losses": [], "first": [point.value, self.size(point)]}

        def saving() -> Iterator[tuple[float, bool]]:
            for value, converged in self._iterations(point, tol, *notes["first"]):
                yield value, converged
                if checkpoint and not (count := len(notes["losses"])) % checkpoint_every:
                    checkpoint.write(Saved(count, [self.last.parameters], [[abs(value), value]], notes))

        return saving(), notes["losses"]

    def _iterations(
        self, point: Point, tol: float, first_value: float, first_size: float
    ) -> Iterator[tuple[float, bool]]:
        """Yields the objective, and whether it is predicted to fall by less than `tol` of itself."""
        stalled = False
        while True:
            size, reach = self.size(point), 1.0
            if size > 0 and not stalled:
                enough = 0.1 * tol * max(point.value, 1e-6 * first_value)  # a smaller size ends the fit no sooner
                step = self.direction(point, min(0.1, np.sqrt(max(size / first_size, enough / size))))
                decrement = -np.vdot(point.gradient, step)
                reach = max(1.0, decrement / size)  # how far the preconditioner underrates what is left
                point, before = self._search_line(point, step, decrement), point
                stalled = point is before
                if stalled and (decrement if decrement > 0 else size) > max(tol, _ROUNDING) * max(
                    abs(point.value), 1e-6 * first_value
                ):
                    warnings.warn(_STALLED, ConvergenceWarning, stacklevel=5)
            self.last = point
            yield (
                point.value,
                stalled or reach * self.size(point) <= tol * max(point.value, 1e-6 * first_value),
            )

    @staticmethod
    def size(point: Point) -> float:
        return float(np.vdot(point.gradient, point.precondition(point.gradient)))

    def point(self, parameters: np.ndarray) -> Point:
        results = self.engine.keep_first(evaluate, self.X, self.loss, parameters[:-1], parameters[-1, ...], *self.data)
        state, value, by_coef, by_intercept, *moments = results
        shrink = self._shrink(parameters)
        value = float(value) + np.vdot(parameters, shrink) / 2
        return Point(
            parameters,
            value,
            self._stack(by_coef, by_intercept) + shrink,
            state,
            self._preconditioner(*moments),
        )

    def _shrink(self, parameters: np.ndarray) -> np.ndarray:
        return self._stack(self.penalty * parameters[:-1], (self.intercept_penalty or 0) * parameters[-1])

    def _stack(self, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
        return np.concatenate([coef, [np.zeros_like(intercept) if self.intercept_penalty is None else intercept]])

    def _preconditioner(self, total: np.ndarray, sums: np.ndarray, squares: np.ndarray) -> Callable[..., np.ndarray]:
        with np.errstate(all="ignore"):
            total = np.maximum(total + (self.intercept_penalty or 0), 1e-300)
            means = sums / total * (self.intercept_penalty is not None)
            spread = squares - means * sums
            diagonal = np.where(spread > 1e-13 * squares, spread, squares) + self.penalty
            inverse = 1 / np.where(diagonal > 0, diagonal, np.inf)

        def precondition(residual: np.ndarray, free: Any = True) -> np.ndarray:
            coef = (residual[:-1] - means * residual[-1]) * inverse * free
            return self.loss.constrain(self._stack(coef, residual[-1] / total - (means * coef).sum(axis=0)))

        return precondition

    def product(self, point: Point, change: np.ndarray) -> np.ndarray:
        """With the Hessian, in X's precision. The gradient is float64, so that the minimum stays where it is."""
        given = change.astype(self.X.dtype, copy=False)
        own = self.engine.compute(hessian_product, self.X, self.loss, point.state, given[:-1], given[-1, ...])
        return self._stack(*own) + self._shrink(change)

    def direction(self, point: Point, accuracy: float) -> np.ndarray:
        step, residual = np.zeros_like(point.gradient), -point.gradient
        direction = point.precondition(residual)
        size = first = np.vdot(residual, direction)
        for _ in range(min(MOST_CG_STEPS, 2 * step.size)):
            curved = self.product(point, direction)
            if not (curvature := np.vdot(direction, curved)) > 0:
                return step if step.any() else direction
            step, residual = step + size / curvature * direction, residual - size / curvature * curved
            improved = point.precondition(residual)
            size, previous = np.vdot(residual, improved), size
            if size <= max(accuracy**2, 1e-12) * first:
                break
            direction = improved + size / previous * direction
        return step

    def _search_line(self, point: Point, step: np.ndarray, decrement: float) -> Point:
        """The point itself if rounding leaves no way down."""
        for halvings in range(_MOST_HALVINGS):
            length = 0.5**halvings
            if length * decrement <= 1e-16 * abs(point.value):
                break
            trial = self.point(point.parameters + length * step)
            if trial.value <= point.value - _SUFFICIENT * length * decrement and np.isfinite(trial.gradient).all():
                return trial
        return point
