"""Minimizes a loss of the scores `X @ coef + intercept`, and decides when to stop.

A fit begins with quasi-Newton steps, each of which is one pass over X. An iteration takes as many as gain what a Newton
step would. Newton's method takes over if they are slow, or if their end cannot be confirmed.

The columns are centred, scaled and whitened in the preconditioner only, so X stays as it is. Parameters are one
array: the coefficients, with the intercept as a last row. On a cluster they stay on the workers, until columns have to
be whitened: the client then solves with their Gram matrix, and a Newton step takes few products.

A small gradient does not show that little is left to gain, since it hardly points where nearly parallel columns
differ. So a fit ends only once a penalty bounds what is left, or else once Newton's step has been solved in full.
"""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, Self

import numpy as np
from dask.array.core import Array
from sklearn.exceptions import ConvergenceWarning

from ..execute.remote.arrays import read
from ..runtime.threads import single_threaded_blas
from ..trace.arguments import bound
from ..trace.checkpoints import Checkpoint, Saved
from .cg import Pace
from .line_search import Line, search, search_line
from .newton import MOST_CG_STEPS, NewtonStep, newton_step
from .points import NewtonPoint
from .preconditioners import HessianBlock, Preconditioner
from .quasi_newton import DenseHessian, Estimate, LimitedHessian
from .runners import Runner, is_lazy
from .vectors import stacked
from .whitening import OUT_OF_RANGE, Hessian, columns_of, gram_matrix

_MOST_FULL_CG_STEPS, _MOST_LENGTHENINGS = 1000, 40
_ROUNDING = 1e-7  # of the objective: a smaller decrease may be lost in its sum
_FINEST = 1e-12  # of the objective: a smaller `tol` is sought, but not proved
SLACK = 1e3  # a bound on what is left may be so many times `tol`, which is for its estimate
_WITHIN_REACH = 1e-5  # of `tol`: down to this size, going on to meet a penalty's bound is cheaper than a full solve
_LEAST_CURVATURE = 1e-14  # of a direction, by the scaled diagonal, that a full solve is sure to find
_NARROW, _MOST_CELLS = 1000, 2**22  # columns that are whitened all at once, and cells of all blocks
_SLOW = 20  # iterations, after which Newton's method takes over, and narrow columns are whitened
_MOST_QUASI_STEPS = 40  # in an iteration. Newton's method takes over if they do not cut the size to a tenth.
_SETTLED = 1e-3  # of the objective: below this size, the curvature changes too little to be measured again
_OVERSHOOT = 0.03  # of `tol`: the predicted gain at which quasi-Newton steps end, as Newton's last step tends to
_SAVED_PASSES = 8  # in a solve, for each Hessian that is formed
_FEWEST_PASSES = 4  # of a solve that has the Hessian
_CALL_ENTRIES = 2e5  # that a pass reads in the time that it takes to start one
_UPDATES = 100  # operations on each cell of a Hessian in a solve, besides factoring it
_BLAS_GAIN = 16  # of a dense product over a sparse one, for each multiplication
_MOST_FAILURES = 3  # full solves in a row that run out of steps
_STALLED = (
    "The fit stopped short of a minimum: no step lowers the loss. Centre or combine columns that are nearly parallel, "
    "or try another link or a larger penalty."
)
_UNSOLVED = (
    "The fit may have stopped short of a minimum: too many columns are nearly dependent to tell what is left to gain. "
    "Centre or combine them, or give a larger penalty."
)


class Loss(Protocol):
    """A hashable loss of each row's scores."""

    @property
    def is_quadratic(self) -> bool: ...

    def terms(self, scores: Array, *data: Any) -> tuple[Array, Array, Array, Array]:
        """What `curve` needs, the total loss, and its first and second derivatives by each score."""

    def curve(self, state: Array, change: Array) -> Array:
        """The Hessian by the scores, times a change of the scores."""

    def diagonal(self, state: Array) -> Array:
        """The diagonal of that Hessian."""

    def constrain(self, step: np.ndarray) -> np.ndarray:
        """The step without its part in directions that do not change the loss."""


def scores(X: Array, coef: Any, intercept: Any) -> Array:
    return X @ coef + intercept


def differentiate(X: Array, loss: Loss, coef: Array, intercept: Array, *data: Any) -> tuple[Array, ...]:
    _, value, slope, _ = loss.terms(scores(X, coef, intercept), *data)
    return value, X.T @ slope, slope.sum(axis=0)


def evaluate(X: Array, loss: Loss, coef: Array, intercept: Array, *data: Any) -> tuple[Array, ...]:
    state, value, slope, curvature = loss.terms(scores(X, coef, intercept), *data)
    moments = curvature.sum(axis=0), (curvature * curvature).sum(), X.T @ curvature, (X * X).T @ curvature
    return state.astype(X.dtype), value, X.T @ slope, slope.sum(axis=0), *moments


def hessian_product(X: Array, loss: Loss, state: Array, coef: Array, intercept: Array) -> tuple[Array, Array]:
    curved = loss.curve(state, scores(X, coef, intercept))
    return X.T @ curved, curved.sum(axis=0)


def curvatures(X: Array, loss: Loss, state: Array, chosen: Array) -> tuple[Array]:
    """Each row's curvature for the column of scores where `chosen` is 1."""
    return (loss.diagonal(state.astype(float)) @ chosen,)


def _hessian_pays(X: Array, solves: int, passes: int, free: int) -> bool:
    """Whether forming and factoring the Hessian takes less time than the passes that it saves in so many solves. One
    has taken so many `passes` without it, and has left so many coefficients `free`."""
    height, width = X.shape
    known = None if is_lazy(X) else bound(X).statistics
    entries = known.stored if known else X.size
    products = entries**2 / height / (_BLAS_GAIN if known and not known.sparse else 1)
    saved = (passes - _FEWEST_PASSES) * (entries + _CALL_ENTRIES)
    return width <= _NARROW and products / solves + (free**3 + _UPDATES * width**2) / _BLAS_GAIN <= saved


class LinearNewton:
    """Minimizes the loss plus `penalty / 2` times the squared coefficients.

    `intercept_penalty` is that weight for the intercept, or None to hold the intercept at 0.
    """

    l1 = 0.0

    def __init__(
        self,
        runner: Runner,
        X: Array,
        loss: Loss,
        data: tuple[Any, ...],
        penalty: float,
        intercept_penalty: float | None,
    ) -> None:
        self.runner, self.X, self.loss, self.data = runner, X, loss, data
        self.penalty, self.intercept_penalty = penalty, intercept_penalty
        self.pace = Pace()
        self.proves = True  # or else the fit ends on a small gradient alone
        self.was_misled = False  # whether a small gradient hid much to gain
        self.solves = 1  # that share the Hessian, as along a path
        self._passes = 0  # over X
        self._usual_passes, self._usual_free = _SAVED_PASSES + _FEWEST_PASSES, X.shape[1]  # see `_hessian_pays`
        self._before: LinearNewton | None = None
        self._forms_hessian = False
        self._reach = 1.0  # how far the preconditioner underrates what is left
        self._estimate: Estimate | None = None  # for quasi-Newton steps, while those go on
        self._measured: Any = None  # the parameters at which their preconditioner was made
        self._precision = X.dtype  # of the products with the Hessian
        self._whitened, self._whitened_X = np.empty(0, int), X  # the columns that the preconditioner solves exactly

    def following(self, before: "LinearNewton") -> Self:
        """The solver, set to take over what another has learnt of the same loss under other penalties. Of one that
        had other columns, that is only how hard the problem is."""
        self._before = before if before.X is self.X else None
        self._usual_passes = before._usual_passes if before._forms_hessian else before._passes
        self._usual_free = np.count_nonzero(before.solution)
        return self

    def better_start(self, usual: np.ndarray, warm: np.ndarray) -> np.ndarray:
        """The start with the lower objective. A fit measures its progress against its first loss, which may be huge
        or infinite at coefficients that were fitted to other data."""
        with np.errstate(all="ignore"):
            at_usual, at_warm = (float(self.at(self._spread(start)).value) for start in (usual, warm))
        return warm if np.isfinite(at_warm) and not at_usual < at_warm else usual

    def resumed(
        self, start: np.ndarray, tol: float, checkpoint: Checkpoint | None = None, checkpoint_every: int = 1
    ) -> tuple[Iterator[tuple[float, bool]], list[float]]:
        """The iterations that are still to come, and the losses of those before the checkpoint."""
        saved = checkpoint.read([start.shape], further=True) if checkpoint else None
        if start.ndim == 1:
            self._forms_hessian = _hessian_pays(self.X, self.solves, self._usual_passes, self._usual_free)
        point = self._restored(*map(np.asarray, saved.state)) if saved else self._first(start)
        if not np.isfinite(value := float(point.value)):
            raise ValueError(
                "The loss is not finite at the start: no coefficients keep all means within the family's range, or "
                "the offset is too large."
            )
        if checkpoint and saved:
            checkpoint.check(saved, [[abs(value), value]])
        notes: dict[str, Any] = saved.notes if saved else {"losses": [], "first": [value, self.size(point)]}
        self._reach = notes.get("reach", 1.0)

        def saving() -> Iterator[tuple[float, bool]]:
            for value, converged in self._iterations(point, tol, *notes["first"]):
                yield value, converged
                if checkpoint and not (count := len(notes["losses"])) % checkpoint_every:
                    checkpoint.write(Saved(count, self._saved(), [[abs(value), value]], notes | {"reach": self._reach}))

        return saving(), notes["losses"]

    def _first(self, start: np.ndarray) -> NewtonPoint:
        before, self._before = self._before, None
        self._estimate = before._estimate if before and before._forms_hessian == self._forms_hessian else None
        if before and isinstance(self._estimate, DenseHessian) and np.array_equal(start, before.solution):
            last, self._measured = before.last, before._measured
            loss, gradient = last.value - before._penalty_of(start), last.smooth_gradient - before._shrink(start)
            known = replace(last.preconditioner, penalty=self.penalty, columns=self._whitened, blocks=())
            return self._penalized(start, loss, gradient[:-1], gradient[-1], None, known)
        point = self.at(self._spread(self.loss.constrain(start)))
        self._measured = point.parameters
        if self._estimate is None and point.is_in_domain:
            self._estimate = self._formed(point) if self._forms_hessian else LimitedHessian.of_pairs()
        return point

    def _saved(self) -> list[np.ndarray]:
        if self._estimate is None:
            return [self.solution]
        return [self.solution, np.asarray(self._measured), *self._estimate.arrays]

    def _restored(self, parameters: np.ndarray, *learnt: np.ndarray) -> NewtonPoint:
        """The point of the arrays that `_saved` gave."""
        if not learnt:
            return self.at(self._spread(parameters))
        measured, first, *vectors = learnt
        self._forms_hessian = first.ndim == 2
        pairs = list(map(self._spread, vectors))
        self._estimate = DenseHessian(first) if self._forms_hessian else LimitedHessian.of_pairs(first[0], pairs)
        self._measured = self._spread(measured)
        return self._near(self.at(self._measured), self._spread(parameters))

    def _spread(self, vector: np.ndarray) -> Any:
        return vector if self._forms_hessian else stacked(self.runner.spread(vector[:-1]), vector[-1])

    def _formed(self, point: NewtonPoint) -> DenseHessian:
        return DenseHessian(gram_matrix(self.runner, self.X, self.runner.as_dask(point.state)))

    @property
    def solution(self) -> np.ndarray:
        """The parameters of the last iteration."""
        return np.asarray(self.last.parameters)

    def _iterations(
        self, point: NewtonPoint, tol: float, first_value: float, first_size: float
    ) -> Iterator[tuple[float, bool]]:
        """Yields the objective, and whether the fit has ended. Sizes and decrements are twice a predicted gain."""

        def scale(point: NewtonPoint) -> float:
            return max(float(point.value), 1e-6 * first_value)

        step, final, failures = None, False, 0
        for count in itertools.count(1):
            size = self.size(point)
            if self._estimate and count < _SLOW:
                point, before = self._quasi_newton(self._estimate, point, tol, scale(point)), point
                decrement, stalled = 2 * (before.value - point.value), False
            else:
                point, self._estimate = self.curved(point), None
                if step is None:
                    enough = 0.1 * self._target(point, tol, scale(point))  # a smaller size ends the fit no sooner
                    accuracy = np.sqrt(max(size / (first_size or 1), enough / (size or 1), 1e-12))
                    step = self.direction(point, min(0.1, accuracy))
                decrement = -np.vdot(point.gradient, step.change)
                point, before = search_line(self, point, step.change, is_scaled=True), point
                stalled = point is before
                if stalled and final:
                    break
                if (not step.solved or count >= _SLOW) and self._is_narrow(point, struggling=not step.solved):
                    self._whiten(np.arange(self.X.shape[1]))
            self.last = point = self._with_blocks(point)
            self._reach = max(1.0, float(decrement / (size or 1)))
            self.was_misled |= self._reach > SLACK
            size, step, final = self.size(point), None, False
            seems_done = self._reach * size <= tol * scale(point) and size <= self._target(point, tol, scale(point))
            if seems_done or stalled or failures:
                goal = max(tol, _FINEST) * scale(point)
                if not self.proves or self._excess(point, goal) <= 1:
                    left, solved = 0.0, True
                    break
                point, step, left, solved = self._solve_in_full(self.curved(point), goal)
                self.last = point
                if left <= 2 * goal:
                    last_step = self.precondition(point, -point.gradient)
                    ahead = self.at(point.parameters + last_step)
                    if beyond := self._past_far_rows(point, last_step, ahead, goal):
                        self.last = point = self._with_blocks(beyond)
                        step, self._estimate, self.was_misled = None, None, True
                        yield float(point.value), False
                        continue
                    if solved:
                        if not self.l1 and ahead.is_in_domain and ahead.value < point.value:
                            self.last = point = replace(ahead, preconditioner=point.preconditioner)
                        break
                self._estimate, self.was_misled = None, self.was_misled or bool(left > SLACK * goal)
                final = not self._widen(point, step)  # no better step can be had from here
                failures = 0 if solved else failures + 1
                if (final and left <= 2 * goal) or failures == _MOST_FAILURES:
                    break
            yield float(point.value), False
        if not solved:
            warnings.warn(_UNSOLVED, ConvergenceWarning, stacklevel=6)
        elif left > 2 * max(tol, _ROUNDING) * scale(point):
            warnings.warn(_STALLED, ConvergenceWarning, stacklevel=6)
        yield from itertools.repeat((float(point.value), True))

    def _quasi_newton(self, estimate: Estimate, point: NewtonPoint, tol: float, scale: float) -> NewtonPoint:
        """An iteration of quasi-Newton steps, which gains a digit of the size at first, and up to three near the end.

        A last step measures the curvature again, if that may have changed much.
        """
        first, target, count = self.size(point), self._target(point, tol, scale), 0
        is_polished = not (self.penalty or self.l1) and self._forms_hessian  # by the step that confirms the end
        enough = min(target / 2, tol * scale * (0.1 if is_polished or self.solves > 1 else _OVERSHOOT / self._reach))
        if (wanted := first * min(0.1, max(1e-3, 100 * first / (scale or 1)))) <= target:
            wanted = enough
        with single_threaded_blas(), np.errstate(all="ignore"):
            while self.size(point) > wanted and count < _MOST_QUASI_STEPS:
                trials = self.pace.ahead(self._whole_steps(estimate, point), point.size, wanted, may_break=True)
                for _, giver, line in trials:
                    point, estimate, count = search(line), giver, count + 1
                    self.was_misled |= bool(line.point.value - point.value > SLACK * line.point.size)
                    if point is not line.whole[0] or self.size(point) <= wanted or count == _MOST_QUASI_STEPS:
                        break
                if point is line.point:
                    break
                estimate = estimate.taught(line.point, point, self.l1)
            size = np.float64(self.size(point))
            if not size <= max(first / 10, enough):
                self._estimate = None
                return point
            steps_left = count * np.log(size / np.maximum(enough, 1e-16 * scale)) / np.log(first / size)
            is_stale = steps_left > _SAVED_PASSES if self._forms_hessian else first > _SETTLED * scale and count > 2
            measures = is_stale and size > enough and not self.loss.is_quadratic
            if measures and (found := search(self._line(estimate, point, self.at))) is not point:
                estimate = self._formed(found) if self._forms_hessian else estimate.taught(point, found, self.l1)
                point, self._measured = found, found.parameters
        self._estimate = estimate
        return point

    def _whole_steps(self, estimate: Estimate, point: NewtonPoint) -> Iterator[tuple[Any, Estimate, Line]]:
        """The steps that follow if each is taken whole, with the size after it and the estimate that gave it."""
        while True:
            line = self._line(estimate, point, partial(self._near, point))
            yield (found := line.whole[0]).size, estimate, line
            point, estimate = found, estimate.taught(point, found, self.l1)

    def _line(self, estimate: Estimate, point: NewtonPoint, at: Callable[[Any], NewtonPoint]) -> Line:
        return Line(self, point, estimate.step(point, self.l1), self._forms_hessian or bool(self.l1), at)

    def _target(self, point: NewtonPoint, tol: float, scale: float) -> float:
        """The size at which to try to end the fit: one that also meets the penalty's bound, if that is near."""
        excess = self._excess(point, max(tol, _FINEST) * scale) if self.proves else 0
        needed = self.size(point) / excess if excess else np.inf
        return min(tol * scale, needed) if needed >= _WITHIN_REACH * tol * scale else tol * scale

    def _excess(self, point: NewtonPoint, goal: float) -> float:
        """The factor by which the size has to fall before the penalty proves that little is left to gain.

        In every direction, the curvature is at least the penalty.
        """
        if not (self.penalty and goal):
            return np.inf
        return point.steepness / (2 * self.penalty * SLACK * goal)

    def _solve_in_full(self, point: NewtonPoint, goal: float) -> tuple[NewtonPoint, NewtonStep, float, bool]:
        """The point with a better preconditioner, a step, Newton's decrement, and whether that was found in full."""
        self._precision = np.dtype(float)
        if self._is_narrow(point):
            self._whiten(np.arange(self.X.shape[1]))
        point = self._with_blocks(point)
        if len(self._whitened) == self.X.shape[1]:  # the size is exact, but for the classes' bearing on each other
            return self._full_step(point, goal if point.parameters.ndim == 1 else 1e-4 * goal)
        if not point.preconditioner.in_range:
            raise ValueError(OUT_OF_RANGE)
        return self._full_step(point, _LEAST_CURVATURE * SLACK * goal)

    def _past_far_rows(self, point: NewtonPoint, step: Any, ahead: NewtonPoint, goal: float) -> NewtonPoint | None:
        """A much lower point, if Newton's step, which leads `ahead`, underrates what is left.

        A row with a huge value holds nearly all of its column's curvature, even when it is all but fitted. That fades
        along the step, so the step is lengthened in such columns.
        """
        fading = ahead.preconditioner.inverse > 1.5 * point.preconditioner.inverse
        best, change = point, self.loss.constrain(self._stack(step[:-1] * fading, 0 * step[-1]))
        for _ in range(_MOST_LENGTHENINGS if fading.any() else 0):
            trial = self.at(point.parameters + (change := 4 * change))
            best = trial if trial.value < best.value and np.isfinite(trial.gradient).all() else best
            if not -np.vdot(trial.gradient, change) > 1e-20 * point.value:
                break
        return best if best.value < point.value - 10 * goal else None

    def _full_step(self, point: NewtonPoint, enough: float) -> tuple[NewtonPoint, NewtonStep, float, bool]:
        step = newton_step(self, point, enough, _MOST_FULL_CG_STEPS)
        return point, step, abs(float(np.vdot(point.gradient, step.change))), step.solved

    def _is_narrow(self, point: NewtonPoint, struggling: bool = False) -> bool:
        """Whether to whiten all columns. An L1 penalty changes a block within a step, and so affords fewer."""
        width = self.X.shape[1]
        return width <= self._most_whitened(point) and (width <= _NARROW or (struggling and not self.l1))

    @staticmethod
    def _most_whitened(point: NewtonPoint) -> int:
        return math.isqrt(_MOST_CELLS // point.parameters[-1].size)

    def _widen(self, point: NewtonPoint, step: NewtonStep) -> bool:
        """Whitens the columns whose parts of the step cancel each other, and says whether any of them is new."""
        known, width = len(self._whitened), self.X.shape[1]
        change, inverse = read(step.change[:-1], point.preconditioner.inverse)
        parts = (change**2 / np.where(inverse > 0, inverse, np.inf)).reshape(width, -1).max(axis=1)
        parts[self._whitened] = np.inf
        largest = np.argsort(-parts)[: self._most_whitened(point)]
        if step.solved:
            largest = largest[parts[largest] > 10 * abs(float(np.vdot(point.gradient, step.change)))]
        self._whiten(np.sort(largest))
        return len(self._whitened) > known

    def _whiten(self, columns: np.ndarray) -> None:
        if len(columns) > len(self._whitened):
            self._whitened, self._precision = columns, np.dtype(float)
            self._whitened_X = self.X if len(columns) == self.X.shape[1] else columns_of(self.X, columns)

    def _with_blocks(self, point: NewtonPoint) -> NewtonPoint:
        """The point, with a preconditioner that is exact among the whitened columns."""
        if len(self._whitened) == len(point.preconditioner.columns):
            return point
        point, state = point.gathered(), self.runner.as_dask(point.state)
        weights = [state]
        if point.parameters.ndim == 2:
            weights = [
                self.runner.keep_first(curvatures, self.X, self.loss, state, chosen.copy())[0]
                for chosen in np.eye(point.parameters.shape[1])
            ]
        penalties = np.append(np.full(len(self._whitened), self.penalty), self.intercept_penalty or 0)
        blocks = [
            HessianBlock(Hessian(self.runner, self._whitened_X, each, penalties), bool(self.l1)) for each in weights
        ]
        return replace(point, preconditioner=replace(point.preconditioner, columns=self._whitened, blocks=blocks))

    @property
    def last_hessian(self) -> Hessian | None:
        """The whole Hessian at the last point, if the fit had to find it. Only for one column of scores."""
        preconditioner = self.last.preconditioner
        return preconditioner.blocks[0].hessian if len(preconditioner.columns) == self.X.shape[1] else None

    def dot(self, a: Any, b: Any) -> Any:
        return np.vdot(a, b)

    def size(self, point: NewtonPoint) -> float:
        return float(point.size)

    def precondition(self, point: NewtonPoint, residual: Any) -> Any:
        return point.precondition(residual)

    def at(self, parameters: Any) -> NewtonPoint:
        given = self.loss, parameters[:-1], parameters[-1], *self.data
        state, *results = self.runner.record(evaluate, self.X, *given, kept=1)
        value, by_coef, by_intercept, *moments = self._fetched(results)
        preconditioner = Preconditioner.of_moments(moments, self.penalty, self.intercept_penalty)
        return self._penalized(parameters, value, by_coef, by_intercept, state, preconditioner)

    def _near(self, point: NewtonPoint, parameters: Any) -> NewtonPoint:
        """The point at the parameters, with the other's preconditioner."""
        results = self.runner.record(differentiate, self.X, self.loss, parameters[:-1], parameters[-1], *self.data)
        value, by_coef, by_intercept = self._fetched(results)
        return self._penalized(parameters, value, by_coef, by_intercept, None, point.preconditioner)

    def curved(self, point: NewtonPoint) -> NewtonPoint:
        """The point with its own curvature, as products with the Hessian need it."""
        return self.at(point.parameters) if point.state is None else point

    def _fetched(self, results: Sequence[Any]) -> Sequence[Any]:
        """A step's results, on the client if that solves with a Gram matrix."""
        return read(*results) if len(self._whitened) or self._forms_hessian else results

    def _penalized(
        self, parameters: Any, loss: Any, by_coef: Any, by_intercept: Any, state: Any, preconditioner: Preconditioner
    ) -> NewtonPoint:
        self._passes += 1
        by_coef = by_coef + self.penalty * parameters[:-1] if self.penalty else by_coef
        gradient = self._stack(by_coef, by_intercept + (self.intercept_penalty or 0) * parameters[-1])
        value = loss + self._penalty_of(parameters)
        return self._finished(
            NewtonPoint(parameters, value, gradient, state, preconditioner, gradient, self.loss.constrain)
        )

    def _penalty_of(self, parameters: Any) -> Any:
        parts = (self.penalty, parameters[:-1]), (self.intercept_penalty, parameters[-1])
        return sum(weight / 2 * np.vdot(part, part) for weight, part in parts if weight)

    def _finished(self, smooth: NewtonPoint) -> NewtonPoint:
        return smooth.recorded()

    def _shrink(self, parameters: Any) -> Any:
        return self._stack(self.penalty * parameters[:-1], (self.intercept_penalty or 0) * parameters[-1])

    def _stack(self, coef: Any, intercept: Any) -> Any:
        return stacked(coef, np.zeros(intercept.shape) if self.intercept_penalty is None else intercept)

    def hessian_times(self, point: NewtonPoint, change: Any) -> Any:
        """The Hessian times a change: in X's precision, unless columns are nearly parallel or a step is solved in full.
        The gradient is float64, so that the minimum stays where it is."""
        self._passes += 1
        given = change.astype(self._precision, copy=False)
        parts = self.runner.record(hessian_product, self.X, self.loss, point.state, given[:-1], given[-1])
        return self._stack(*self._fetched(parts)) + self._shrink(change)

    def direction(self, point: NewtonPoint, accuracy: float) -> NewtonStep:
        most_steps = min(MOST_CG_STEPS, 2 * point.gradient.size)
        return newton_step(self, point, accuracy**2 * self.size(point), most_steps)
