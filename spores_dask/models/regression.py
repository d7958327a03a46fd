"""A GLM's data beside X, and what is solved on them before and after the fit proper."""

import copy
import itertools
import warnings
from typing import Any

import numpy as np
from dask.array.core import Array
from scipy import optimize, special
from sklearn.exceptions import ConvergenceWarning

from ..api.compute import compute
from ..solvers.linear import LinearNewton, scores
from ..solvers.orthants import SparseNewton
from ..solvers.runners import Runner
from ..solvers.whitening import columns_of
from .losses import LINKS, Deviance, IntervalDistance
from .targets import mean_of

_MARGINS = (0.5, 1e-2, 1e-4, 1e-6)  # of the way from a bound of the scores to the mean's score
_MOST_STEPS = 100
_THETAS = np.log([1e-8, 1e4])


def total_loss(X: Array, loss: Deviance, coef: Array, intercept: Array, *data: Any) -> Array:
    return loss.terms(scores(X, coef, intercept), *data)[1]


def escaping(X: Array, loss: Deviance, coef: Array, intercept: Array, by: Array, shift: Array, *data: Any) -> Array:
    """How many rows are all but fitted to 0 or 1, and would still be moved as far as ever by the next step."""
    y, weight, offset, *_ = data
    eta, link = scores(X, coef, intercept) + offset, LINKS[loss.link]
    mu = link.mean(eta)
    rest = link.complement(eta) if link.complement else np.inf
    gain = link.slope(eta, mu) * scores(X, by, shift)
    return (
        (weight > 0) & (((y == 0) & (mu < 0.01) & (-gain > mu / 2)) | ((y == 1) & (rest < 0.01) & (gain > rest / 2)))
    ).sum()


class Regression:
    """A regression problem. `theta` is the negative binomial's, and None for the other families."""

    def __init__(
        self, runner: Runner, X: Array, loss: Deviance, rows: tuple[Any, Any, Any], theta: float | None, intercept: bool
    ) -> None:
        self.runner, self.X, self.loss, self.theta, self.intercept = runner, X, loss, theta, intercept
        self.y, self.weights, self.offset = rows
        self.total_weight, self.count = map(float, compute(self.weights.sum(), (self.weights > 0).sum()))
        self._y, self.shares, self._offset = (
            runner.rows(column, X) for column in (self.y, self.weights / self.total_weight, self.offset)
        )

    def on_columns(self, columns: np.ndarray) -> "Regression":
        """The same problem, with the other columns' coefficients held at zero."""
        narrower = copy.copy(self)
        narrower.X = columns_of(self.X, columns)
        return narrower

    def data(self, shares: Any = None) -> tuple[Any, ...]:
        return self._y, self.shares if shares is None else shares, self._offset, self.theta

    def run(self, step: Any, parameters: np.ndarray, *more: Any, shares: Any = None) -> Any:
        return self.runner.compute(
            step, self.X, self.loss, parameters[:-1], parameters[-1, ...], *more, *self.data(shares)
        )

    def newton(self, alpha: float, l1_ratio: float, shares: Any = None) -> LinearNewton:
        args = (
            self.runner,
            self.X,
            self.loss,
            self.data(shares),
            alpha * (1 - l1_ratio),
            0.0 if self.intercept else None,
        )
        return SparseNewton(*args, l1=alpha * l1_ratio) if alpha * l1_ratio else LinearNewton(*args)

    def start(self) -> np.ndarray:
        """The parameters to start from. The coefficients are zero if all means are then within the family's range."""
        start, mean = np.zeros(self.X.shape[1] + 1), np.float64(mean_of(self.y, self.weights))
        with np.errstate(all="ignore"):
            middle = LINKS[self.loss.link].score(mean)
        if self.intercept:
            if self.loss.power is None and mean in (0, 1):
                raise ValueError(f"y has only one class: every label is {mean:g}")
            if not np.isfinite(middle):
                raise ValueError(f"The mean of y is {mean:g}, which is outside the range of the {self.loss.link} link")
            start[-1] = middle - mean_of(self.offset, self.weights)
        bounds = self.loss.bounds(middle)
        for margin in _MARGINS if np.isfinite(bounds).any() and np.isfinite(middle) else ():
            if self.newton(0, 0).at(start).is_in_domain:
                break
            inner = (float(bound if np.isinf(bound) else bound + margin * (middle - bound)) for bound in bounds)
            data = self.shares, self._offset, *inner
            search = LinearNewton(self.runner, self.X, IntervalDistance(), data, 0.0, 0.0 if self.intercept else None)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # any start in range will do
                start = solved(search, start, 1e-9)
        return start

    def estimate_theta(self, start: np.ndarray, alpha: float, l1_ratio: float, tol: float) -> np.ndarray:
        """Estimates theta by turns with the coefficients, which it returns."""
        y, weights, offset = compute(self.y, self.weights, self.offset)
        y, weights, offset = (column[weights > 0] for column in (y, weights, offset))
        counted = compute(self.weights > 0)[0]

        def loss(log_theta: float, mu: np.ndarray) -> float:
            size = np.exp(-log_theta)
            return weights @ (
                special.betaln(size, y + 1)
                + np.log(size + y)
                + size * np.log1p(mu / size)
                + special.xlog1py(y, size / mu)
            )

        for _ in range(_MOST_STEPS):
            start = solved(self.newton(alpha, l1_ratio), start, tol)
            mu = LINKS[self.loss.link].mean(
                self.runner.compute(scores, self.X, start[:-1], start[-1, ...])[counted] + offset
            )
            found = optimize.minimize_scalar(loss, bounds=_THETAS, args=(mu,), options={"xatol": 1e-7})
            self.theta, before = float(np.exp(found.x)), self.theta or 0
            if abs(self.theta - before) <= 1e-5 * before + 1e-6:
                break
        else:
            warnings.warn(
                f"theta did not settle in {_MOST_STEPS} fits. Give a number.", ConvergenceWarning, stacklevel=2
            )
        return start

    def separated_rows(self, newton: LinearNewton, first_loss: float, tol: float) -> int:
        """The number of rows whose scores grow without bound. At a minimum, the next step moves no score by much.
        Without one, it moves some as far as the last did."""
        point = newton.last
        unbounded = self.loss.link in ("log", "logit", "probit", "cloglog") and (
            self.loss.power is None or 1 <= self.loss.power < 2
        )
        if not (unbounded and 0 < newton.size(point) <= max(1e-6, 10 * tol) * max(point.value, 1e-6 * first_loss)):
            return 0
        step = np.asarray(newton.direction(newton.curved(point), 1e-2).change)
        return int(self.run(escaping, newton.solution, step[:-1], step[-1, ...]))


def solved(newton: LinearNewton, start: np.ndarray, tol: float) -> np.ndarray:
    for _, converged in itertools.islice(newton.resumed(start, tol)[0], _MOST_STEPS):
        if converged:
            break
    else:
        message = f"A fit that chooses alpha or theta, or that gives a score, did not converge in {_MOST_STEPS} steps."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return newton.solution
