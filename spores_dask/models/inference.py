"""A GLM's dispersion, and the standard errors of its coefficients from Fisher's information."""

from typing import Any

import numpy as np
from dask.array.core import Array

from .losses import Deviance
from .newton import scores
from .regression import Regression

MOST_COEFFICIENTS = 10_000  # the information is a dense square matrix
_SINGULAR = 1e-11  # of a centred and scaled information's eigenvalue


def residual_sums(X: Array, loss: Deviance, coef: Array, intercept: Array, *data: Any) -> tuple[Array, Array]:
    """The deviance and Pearson's statistic, for each unit of weight."""
    _, value, slope, curvature = loss.terms(scores(X, coef, intercept), *data)
    return 2 * value, (slope**2 / np.maximum(curvature, 1e-300)).sum()


def information(
    X: Array, loss: Deviance, coef: Array, intercept: Array, observed: bool, *data: Any
) -> tuple[Array, ...]:
    """What the slopes' products are expected to add up to, or what they do."""
    _, _, slope, curvature = loss.terms(scores(X, coef, intercept), *data)
    weights = slope**2 if observed else curvature
    return X.T @ (weights[:, None] * X), X.T @ weights, weights.sum()


def fit_statistics(problem: Regression, parameters: np.ndarray, degrees: float) -> tuple[float, float, float]:
    """The deviance, Pearson's statistic, and the dispersion, which is 1 where the family fixes it."""
    deviance, pearson = (float(own) * problem.total_weight for own in problem.run(residual_sums, parameters))
    fixed = problem.loss.power in (None, 1)
    return deviance, pearson, 1.0 if fixed else pearson / degrees if degrees > 0 else np.nan


def unit_errors(problem: Regression, parameters: np.ndarray, penalty: float, robust: bool) -> tuple[np.ndarray, int]:
    """The standard errors for a dispersion of 1, or the sandwich's, with the intercept's first and NaN for what the
    data does not determine. And the number of parameters that it does determine."""
    if len(parameters) > MOST_COEFFICIENTS + 1:
        raise ValueError(
            f"Standard errors are limited to {MOST_COEFFICIENTS:,} coefficients, not {len(parameters) - 1:,}"
        )
    first = int(problem.intercept)

    def matrix(observed: bool) -> np.ndarray:
        gram, sums, total = problem.run(information, parameters, observed)
        return np.block([[np.reshape(total, (1, 1)), sums[None]], [sums[:, None], gram]])[1 - first :, 1 - first :]

    H = matrix(False)
    H[range(first, len(H)), range(first, len(H))] += penalty
    basis = np.eye(len(H))  # of centred columns of unit length
    basis[:first, first:] = -H[:first, first:] / H[:first, :1]
    spreads = np.einsum("ij,ij->j", basis, H @ basis)
    varies = spreads > _SINGULAR * np.diag(H)
    basis /= np.sqrt(np.where(varies, spreads, np.where(np.diag(H) > 0, np.diag(H), 1)))
    values, vectors = np.linalg.eigh(basis.T @ H @ basis)
    known, directions = values > _SINGULAR * max(1, values[-1]), basis @ vectors
    halves = directions[:, known] / np.sqrt(values[known])
    if robust:
        inverse = halves @ halves.T
        variances = np.einsum("ij,ij->i", inverse @ matrix(True), inverse)
    else:
        variances = np.square(halves).sum(axis=1) / problem.total_weight
    loose = np.linalg.norm(directions[:, ~known], axis=1) > 1e-6 * np.linalg.norm(directions, axis=1)
    return np.where(loose, np.nan, np.sqrt(np.maximum(variances, 0))), int(known.sum())
