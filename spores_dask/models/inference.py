"""A GLM's dispersion, and the standard errors of its coefficients from Fisher's information."""

from typing import Any

import numpy as np
from dask.array.core import Array

from ..solvers.linear import scores
from ..solvers.whitening import Hessian
from .losses import Deviance
from .regression import Regression

MOST_COEFFICIENTS = 10_000  # the information is a dense square matrix
_LOOSE = 1e-11  # of a coefficient's error: a smaller part in a dependence among the columns is rounding


def residual_sums(X: Array, loss: Deviance, coef: Array, intercept: Array, *data: Any) -> tuple[Array, Array]:
    """The deviance and Pearson's statistic, for each unit of weight."""
    _, value, slope, curvature = loss.terms(scores(X, coef, intercept), *data)
    return 2 * value, (slope**2 / np.maximum(curvature, 1e-300)).sum()


def information(X: Array, loss: Deviance, coef: Array, intercept: Array, observed: bool, *data: Any) -> tuple[Array]:
    """What each row's squared slope is expected to be, or what it is."""
    _, _, slope, curvature = loss.terms(scores(X, coef, intercept), *data)
    return (slope**2 if observed else curvature,)


def fit_statistics(problem: Regression, parameters: np.ndarray, degrees: float) -> tuple[float, float, float]:
    """The deviance, Pearson's statistic, and the dispersion, which is 1 where the family fixes it."""
    deviance, pearson = (float(total) * problem.total_weight for total in problem.run(residual_sums, parameters))
    fixed = problem.loss.power in (None, 1)
    return deviance, pearson, 1.0 if fixed else pearson / degrees if degrees > 0 else np.nan


def unit_errors(
    problem: Regression, parameters: np.ndarray, penalty: float, robust: bool, expected: Hessian | None = None
) -> tuple[np.ndarray, int]:
    """The standard errors for a dispersion of 1, or the sandwich's, with the intercept's first and NaN for what the
    data does not determine. And the number of parameters that it does determine.

    `expected` is the information, if it is known.
    """
    if len(parameters) > MOST_COEFFICIENTS + 1:
        raise ValueError(
            f"Standard errors are limited to {MOST_COEFFICIENTS:,} coefficients, not {len(parameters) - 1:,}"
        )
    runner, X, width = problem.runner, problem.X, len(parameters) - 1

    def matrix(observed: bool, penalty: float) -> Hessian:
        coef, intercept = parameters[:-1], parameters[-1, ...]
        (weights,) = runner.keep_first(information, X, problem.loss, coef, intercept, observed, *problem.data())
        return Hessian(runner, X, weights, np.append(np.full(width, penalty), 0))

    expected = expected or matrix(False, penalty)
    whitened, flat, remeasured = expected.directions(np.append(np.ones(width, bool), bool(problem.intercept)))
    if robust:
        observed = matrix(True, 0)
        middle = whitened.T @ (observed.times(whitened) if remeasured else observed.matrix @ whitened)
        variances = np.einsum("ij,ij->i", whitened @ middle, whitened)
    else:
        variances = np.square(whitened).sum(axis=1) / problem.total_weight
    loose = np.linalg.norm(flat, axis=1) > _LOOSE * np.linalg.norm(whitened, axis=1)
    errors = np.where(loose, np.nan, np.sqrt(np.maximum(variances, 0)))
    return np.roll(errors, 1)[int(not problem.intercept) :], whitened.shape[1]
