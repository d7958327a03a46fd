"""Fits several weightings of a GLM's rows along a path of penalties, on only those columns that can matter.

An L1 penalty holds a coefficient at zero for as long as its slope stays below the penalty. So the fits run on a copy of
a *working set* of columns, which they share, and one pass over all of X then shows whether each fit is the whole
problem's. If one is not, the set is chosen anew, and the fits go on.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..io.arrays import is_in_memory
from ..solvers.internals import current_client
from ..solvers.linear import LinearNewton
from .regression import Regression, solved, total_loss

_LEAST_COLUMNS, _GROWTH = 1000, 4  # of a working set. Its sizes are few, since each needs its own plans.
_ROOM = 1.5  # times the columns that are needed, so that a set lasts for some penalties
_MARGIN = 0.99  # of the penalty: a column with a larger slope is needed, since a fit's slopes are not exact
_LOOSE = 1e-7  # the tolerance of a fold's fits


class PathFits:
    """The fits to all rows and to some folds, each of which is given by its rows' shares. `solves` is the number of
    penalties for which a solver's Hessian may be expected to serve."""

    def __init__(
        self, problem: Regression, folds: Sequence[Any], start: np.ndarray, l1_ratio: float, tol: float, solves: int
    ) -> None:
        self.problem, self.l1_ratio, self.tol, self.solves = problem, l1_ratio, tol, solves
        self.shares, self.parameters = [None, *folds], np.tile(start, (1 + len(folds), 1))
        self._working, self._places = problem, np.arange(len(start))  # of the set's columns, and of the intercept
        self._solvers: dict[int, LinearNewton] = {}  # the last of each fit
        self._is_misleading = False
        self._slopes: np.ndarray | None = None  # each column's steepest in any fit, unless the set has all columns
        is_wide = problem.X.shape[1] >= 2 * _LEAST_COLUMNS
        if l1_ratio and is_wide and current_client() is None and is_in_memory(problem.X):
            self._places, self._slopes = self._places[-1:], self._steepest()

    def solve(self, alpha: float) -> None:
        """Moves all the `parameters` on to their best for this penalty."""
        self._widen(alpha, is_solved=False)
        while True:
            for n in range(len(self.shares)):
                self._solve(n, alpha)
            if self._slopes is not None:
                self._slopes = self._steepest()
            if not self._widen(alpha, is_solved=True):
                return

    def loss(self, fold: int, shares: Any) -> Any:
        """The loss of a fold's fit, on rows with these shares."""
        return self._working.run(total_loss, self.parameters[1 + fold, self._places], shares=shares)

    def _solve(self, n: int, alpha: float) -> None:
        newton = self._working.newton(alpha, self.l1_ratio, self.shares[n])
        newton.solves = self.solves
        newton.proves = not n or self._is_misleading  # a fold's columns lie at about the angles of all rows' columns
        self._solvers[n] = newton.following(self._solvers[n]) if n in self._solvers else newton
        tol = max(self.tol, _LOOSE) if n else self.tol
        self.parameters[n, self._places] = solved(newton, self.parameters[n, self._places], tol)
        self._is_misleading |= not n and newton.was_misled

    def _steepest(self) -> np.ndarray:
        fits = zip(self.shares, self.parameters, strict=True)
        points = (self.problem.newton(0, 0, shares).at(parameters) for shares, parameters in fits)
        with np.errstate(all="ignore"):
            slopes = np.max([abs(point.preconditioner.centred(point.gradient)) for point in points], axis=0)
        return np.nan_to_num(slopes, nan=np.inf)

    def _widen(self, alpha: float, is_solved: bool) -> bool:
        """Chooses another working set if this one lacks a column that is needed, and says whether it did. Unless the
        fits are solved for this penalty, the slopes are those of the one before."""
        if self._slopes is None:
            return False
        ranks = np.where(self.parameters[:, :-1].any(axis=0), np.inf, self._slopes)
        needed, size = np.flatnonzero(ranks >= _MARGIN * alpha * self.l1_ratio), _LEAST_COLUMNS
        if len(self._places) > 1 and np.isin(needed, self._places).all():
            return False
        count = len(needed) if is_solved or not alpha else np.isinf(ranks).sum()  # most that seem needed do not enter
        while size < max(_ROOM * count, len(self._places) - 1):
            size *= _GROWTH
        if 2 * size > len(ranks):
            self._working, self._places, self._slopes = self.problem, np.arange(len(ranks) + 1), None
        else:
            columns = np.sort(np.argsort(-ranks, kind="stable")[:size])
            self._working, self._places = self.problem.on_columns(columns), np.append(columns, len(ranks))
        return True
