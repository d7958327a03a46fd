"""Chooses a GLM's penalty by cross-validation. A fold is a set of weights, so no rows are copied."""

import numbers
import warnings
from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import GroupKFold, KFold, check_cv

from ..api.compute import compute
from .regression import Regression
from .targets import per_row
from .working_sets import PathFits

_PER_DECADE = 8
_PATIENCE = 6  # penalties in a row that are worse than the best, after which a path of our own ends


class Path(NamedTuple):
    alphas: np.ndarray  # from the largest
    parameters: np.ndarray  # for each of them, on all rows
    deviances: np.ndarray  # the mean on the held-out rows, for each of them and each fold

    @property
    def best(self) -> int:
        return int(self.deviances.mean(axis=1).argmin())


def cross_validated(
    problem: Regression, start: np.ndarray, alphas: Any, l1_ratio: float, cv: Any, groups: Any, tol: float
) -> Path:
    """The cross-validated path of penalties. Without `alphas`, it runs from the smallest penalty that leaves no
    coefficient, downwards."""
    own_path = alphas is None
    if own_path:
        point = problem.newton(0, 0).at(start).gathered()
        top = (abs(point.gradient[:-1]).max() or 1) / max(l1_ratio, 1e-3)
        # A column of small values needs a smaller penalty to enter.
        inverses = point.preconditioner.inverse
        apart = np.log10(inverses.max() / inverses[inverses > 0].min()) if inverses.any() else 0
        decades = round(min(20, 4 + apart / 2 if l1_ratio else 7 + apart))
        alphas = np.geomspace(top, top * 10.0**-decades, 1 + _PER_DECADE * decades)
    alphas, folds = np.sort(alphas)[::-1].astype(float), _folds(problem, cv, groups)
    fits = PathFits(problem, [fitted for fitted, _ in folds], start, l1_ratio, tol, min(len(alphas), _PER_DECADE))
    parameters, deviances = [], []
    for alpha in alphas.tolist():
        fits.solve(alpha)
        parameters.append(fits.parameters[0].copy())
        losses = [fits.loss(n, held) for n, (_, held) in enumerate(folds)]
        deviances.append(2 * np.nan_to_num(losses, nan=np.inf, posinf=np.inf))
        means = np.mean(deviances, axis=1)
        if own_path and len(means) > _PATIENCE and means[-_PATIENCE:].min() > 1.01 * means.min():
            break
    return Path(alphas[: len(deviances)], np.array(parameters), np.array(deviances))


def _folds(problem: Regression, cv: Any, groups: Any) -> list[list[Any]]:
    """The folds, each as the shares of the rows that it is fitted to, and of those that it is judged by."""
    y, weights = compute(problem.y, problem.weights)
    if groups is not None:
        (groups,) = compute(per_row(groups, "groups", problem.X, numeric=False))
    if isinstance(cv, numbers.Integral):
        rows = np.flatnonzero(weights)
        if groups is None:
            parts = KFold(cv, shuffle=True, random_state=0).split(rows)
        else:
            parts = GroupKFold(cv).split(rows, groups=groups[rows])
        splits = [(rows[a], rows[b]) for a, b in parts]
    elif groups is None:
        splits = list(check_cv(cv).split(y[:, None], y))
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "The groups parameter is ignored")
            try:
                splits = list(check_cv(cv).split(y[:, None], y, groups))
            except UserWarning as error:
                raise ValueError(f"{error}. Give a splitter such as GroupKFold, or a number of folds.") from None
    folds: list[list[Any]] = []
    for split in splits:
        parts = [weights * np.bincount(np.arange(len(y))[rows], minlength=len(y)) for rows in split]
        if not all(part.any() for part in parts):
            raise ValueError("A fold of cv has no row with any weight")
        folds.append([problem.runner.rows(part / part.sum(), problem.X) for part in parts])
    return folds
