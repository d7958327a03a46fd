"""`minimize`: a loss alone, with its gradient and Hessian products derived."""

import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult
from sklearn.exceptions import ConvergenceWarning
from tqdm.auto import tqdm

from ..trace.lazy import real
from ..trace.tape import paused
from . import probes
from .lbfgs import lbfgs
from .newton import newton
from .objectives import Objective, Point, objective_of
from .runners import attempts

_METHODS = {"newton-cg": newton, "l-bfgs": lbfgs}
_MOST_ITERATIONS = {"newton-cg": 200, "l-bfgs": 2000}
_ALIASES = {"l-bfgs-b": "l-bfgs", "lbfgs": "l-bfgs"}
_STALLED = 1e-4  # of the first gradient: with no more than this left, a line search that fails has met rounding
_FURTHER = 1e3  # each time that the parameters or the loss have grown by this factor, the loss is tested for a bound
# Times the start. At the first distance, rounding may stop a solver on a slope. At the second, it is given up.
_ROUNDED_AWAY, _FARTHEST = 1e12, 1e14
_STEEPEST = 1e14  # times the first gradient: a loss that falls this steeply is taken to fall into a pole
_ENDS = {
    0: "Converged.",
    1: "It reached max_iter. Raise max_iter or tol.",
    2: "No step lowers the loss, although its gradient is not small. Is it smooth, and has it a minimum in its domain?",
    3: "The loss keeps falling. It has no minimum, or none within 14 orders of magnitude of the start.",
    99: "The callback stopped it.",
}


def minimize(
    loss: Callable[..., Any],
    start: Any,
    args: Sequence[Any] = (),
    method: str = "newton-cg",
    *,
    tol: float = 1e-6,
    max_iter: int | None = None,
    callback: Callable[[OptimizeResult], Any] | None = None,
    verbose: bool = False,
) -> OptimizeResult:
    """Minimizes the scalar `loss(params, *args)`, and gives a `ConvergenceWarning` if it does not get there.

    Args:
        loss: Array algebra, as for `grad`. It runs for each evaluation, and is planned once.
        start: The first parameters: a dense array of floats or a float, or tuples, lists and dicts of them.
        args: Further arguments.
        method: "newton-cg", on derived Hessian products, or "l-bfgs".
        tol: Stops when the gradient's norm has fallen to this share of the largest that it had, and an
            iteration lowers the loss by no more than this share.
        max_iter: The most iterations: by default 200 for Newton-CG, and 2,000 for L-BFGS.
        callback: Is given `x`, `fun` and `nit` after each iteration, and may raise `StopIteration`.
        verbose: Shows a progress bar with the loss.

    Returns:
        SciPy's `OptimizeResult`, with `loss_history` for the loss after each iteration. `x` and `jac` have the
        structure of `start`. They hold NumPy arrays, or Dask arrays if they are large and on a cluster.
    """
    name = _ALIASES.get(str(method).lower(), str(method).lower())
    if name not in _MOST_ITERATIONS:
        raise ValueError(f"method must be one of {', '.join(_MOST_ITERATIONS)}, not {method!r}")
    max_iter = _MOST_ITERATIONS[name] if max_iter is None else max_iter
    if not isinstance(max_iter, numbers.Integral) or max_iter < 1:
        raise ValueError(f"max_iter must be an integer, 1 or more, not {max_iter!r}")
    if not (isinstance(tol, numbers.Real) and tol >= 0):
        raise ValueError(f"tol must be a number, 0 or more, not {tol!r}")
    given, contexts = args if isinstance(args, tuple | list) else (args,), attempts()
    while True:
        with next(contexts), paused():
            return _minimized(objective_of(loss, real(start), given), name, tol, max_iter, callback, verbose)


def _minimized(
    objective: Objective, name: str, tol: float, max_iter: int, callback: Any, verbose: bool
) -> OptimizeResult:
    first = _with_numbers(objective.at(objective.start))
    if not first.is_in_domain:
        raise ValueError(f"At the start, the loss is {first.value} and its gradient's norm is {first.norm}")
    with tqdm(total=max_iter, desc="minimize", disable=not verbose) as bar:
        progress = _Progress(objective, first, tol, max_iter, callback, bar)
        while True:
            if progress.last.norm:
                with np.errstate(all="ignore"):
                    any(map(progress.is_over, _METHODS[name](objective, progress.last)))
            if not progress.goes_on(name):
                break
        bar.total = len(progress.history)
    if (status := progress.status) in (1, 2, 3):
        message = f"minimize did not converge in {len(progress.history)} iterations. {_ENDS[status]}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    elif not status and (unmoved := objective.unmoved(progress.last.parameters)):
        message = (
            f"minimize never moved start{unmoved[0]}, whose gradient is zero there. Unless that is its minimum, "
            "it is a saddle point, as it is for factors that are all 0: start from small random numbers."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    return OptimizeResult(
        **progress.so_far(),
        jac=objective.shaped(progress.last.gradient),
        success=not status,
        status=status,
        message=_ENDS[status],
        loss_history=np.array(progress.history),
        nfev=objective.evaluations,
        njev=objective.evaluations,
        nhev=objective.products,
    )


def _with_numbers(point: Point) -> Point:
    return point._replace(value=float(point.value), norm=float(point.norm))


class _Progress:
    """One rule for stopping, whichever solver runs."""

    def __init__(self, objective: Objective, first: Point, tol: float, max_iter: int, callback: Any, bar: Any) -> None:
        self.objective, self.tol, self.max_iter, self.callback, self.bar = objective, tol, max_iter, callback, bar
        self.last, self.steepest, self.history = first, first.norm, list[float]()
        self._status: int | None = None
        self._restarted_at = 0  # iterations
        self._first, self._size = first, max(1.0, float(objective.norm(first.parameters)))
        self._tested_at = 1.0  # how many times the start the parameters or the loss were then
        self._negligible = tol * min(1.0, abs(first.value))  # for a loss whose minimum is 0

    @property
    def status(self) -> int:
        status = self._stalled() if self._status is None else self._status
        return 2 if status == 0 and self._has_run_away(self.last, _ROUNDED_AWAY) else status

    def so_far(self) -> dict[str, Any]:
        return {"x": self.objective.shaped(self.last.parameters), "fun": self.last.value, "nit": len(self.history)}

    def is_over(self, point: Point) -> bool:
        point = _with_numbers(point)
        gain, self.last, self.steepest = self.last.value - point.value, point, max(self.steepest, point.norm)
        self.history.append(point.value)
        self.bar.set_postfix(loss=f"{point.value:.6g}", refresh=False)
        self.bar.update()
        if self._is_unbounded(point):
            self._status = 3
        elif self._has_converged(point, gain):
            self._status = 0
        elif len(self.history) >= self.max_iter:
            self._status = 1
        try:
            if self.callback:
                self.callback(OptimizeResult(self.so_far()))
        except StopIteration:
            self._status = 99
        if self.callback:
            self.objective.follow_arguments()
        return self._status is not None

    def goes_on(self, method: str) -> bool:
        """Resumes from a point that is clearly lower than where the solver stopped, and says whether to go on."""
        if self.callback and self.status in (0, 2) and self._restarted_at < len(self.history):
            point, self._restarted_at = _with_numbers(self.objective.at(self.last.parameters)), len(self.history)
            if point.is_in_domain and not np.isclose(point.value, self.last.value, 1e-9, 0):  # it has changed the loss
                self.last, self.steepest, self._status = point, max(self.steepest, point.norm), None
                return len(self.history) < self.max_iter
        for probe in (probes.probed, probes.off_saddle) if self.status in (0, 2) else ():
            point = probe(method, self.objective, self.last)
            least = max(self.tol, probes.ROUNDING) * max(abs(point.value), self._negligible)
            if self.last.value - point.value > least:
                self._status = None
                return not self.is_over(point)
        return False

    def _is_unbounded(self, point: Point) -> bool:
        """Whether the loss falls without end. Only a loss that has fallen below 0 is suspected."""
        if self._has_run_away(point, _FARTHEST):
            return True
        if point.value >= 0:
            return False
        if point.norm > _STEEPEST * max(1, self._first.norm):
            return True
        growth = max(self._distance(point) / self._size, -point.value / max(1, abs(self._first.value)))
        if growth < _FURTHER * self._tested_at:
            return False
        self._tested_at = growth
        return probes.falls_without_end(self.objective, self._first, point)

    def _has_run_away(self, point: Point, times: float) -> bool:
        is_on_slope = point.value < 0 and point.norm > _STALLED * self._first.norm
        return is_on_slope and self._distance(point) > times * self._size

    def _distance(self, point: Point) -> float:
        return float(self.objective.norm(point.parameters - self._first.parameters))

    def _has_converged(self, point: Point, gain: float) -> bool:
        """Whether the point is a minimum, within the tolerance. After a very steep start, a gradient is small long
        before the loss is near its minimum."""
        is_flat = point.norm <= self.tol * self.steepest and gain <= self.tol * max(abs(point.value), self._negligible)
        return is_flat or not point.norm or (gain <= probes.ROUNDING * abs(point.value) and not self._stalled())

    def _stalled(self) -> int:
        return 0 if self.last.norm <= _STALLED * self.steepest else 2
