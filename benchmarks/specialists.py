"""Whole fits beside specialised libraries, to the same objective. `python -m benchmarks.specialists` prints them.

Each side's second fit is timed, on data in its own format. A peer that is not installed is left out.
"""

import importlib.util
import math
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from scipy.special import logsumexp
from sklearn.decomposition import NMF
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from spores_dask.bench.data import Operands
from spores_dask.bench.peers import as_scipy
from spores_dask.cluster import connected
from spores_dask.models import ALS, GLM, L2SVM, MLR, PNMF

from . import environment

SWEEPS, CONFIDENCE, REG, ALPHA, CLASSES = 10, 10.0, 0.1, 1e-5, 5
Fit = Callable[[], tuple[Any, Any]]


class Contest(NamedTuple):
    objective: Callable[[Any, Any], float]  # of what a fit returns
    slack: float  # how far above the best objective a fit may end, relatively
    fits: dict[str, Fit]  # "ours", and peers, each beginning with the name of its module


def _at_entries(X: Any, U: np.ndarray, V: np.ndarray) -> Any:
    rows, cols = X.tocoo().coords
    return sum(np.ascontiguousarray(u)[rows] * np.ascontiguousarray(v)[cols] for u, v in zip(U.T, V.T, strict=True))


def _linear(make: Callable[[], Any], X: Any, y: np.ndarray) -> Fit:
    return lambda: ((model := make().fit(X, y)).coef_, model.intercept_)


def _als(d: Operands) -> Contest:
    X = as_scipy(d.X)
    weights = scipy.sparse.csr_matrix((1 + CONFIDENCE * X.data, X.indices, X.indptr), X.shape)

    def objective(U: np.ndarray, V: np.ndarray) -> float:
        fitted = _at_entries(X, U, V)
        everywhere = ((U.T @ U) * (V.T @ V)).sum() + REG * ((U**2).sum() + (V**2).sum())
        return everywhere + (weights.data * (1 - fitted) ** 2 - fitted**2).sum()

    def peer() -> tuple[Any, Any]:
        from implicit.cpu.als import AlternatingLeastSquares

        model = AlternatingLeastSquares(d.rank, REG, dtype=np.float64, iterations=SWEEPS, random_state=0)
        model.fit(weights, show_progress=False)
        return model.user_factors, model.item_factors

    def ours() -> tuple[Any, Any]:
        model = ALS(d.rank, "implicit", CONFIDENCE, REG, max_iter=SWEEPS, tol=0, random_state=0).fit(d.X)
        return model.row_factors_, model.col_factors_

    return Contest(objective, 1e-2, {"ours": ours, "implicit": peer})


def _pnmf(d: Operands) -> Contest:
    X = as_scipy(d.X)
    settings: dict[str, Any] = {"n_components": d.rank, "max_iter": SWEEPS, "tol": 0, "random_state": 0}

    def objective(W: np.ndarray, H: np.ndarray) -> float:
        return (X.data * (np.log(X.data / _at_entries(X, W, H.T)) - 1)).sum() + W.sum(axis=0) @ H.sum(axis=1)

    def fit(model: Any, matrix: Any) -> Fit:
        return lambda: (model.fit_transform(matrix), model.components_)

    peer = NMF(beta_loss="kullback-leibler", solver="mu", init="random", **settings)
    return Contest(objective, 1e-2, {"ours": fit(PNMF(**settings), d.X), "sklearn": fit(peer, X)})


def _glm(d: Operands) -> Contest:
    X, y = as_scipy(d.features), d.counts

    def objective(coef: np.ndarray, intercept: float) -> float:
        scores = X @ coef + intercept
        return (np.exp(scores) - y * scores).mean() + ALPHA / 2 * coef @ coef

    def glum() -> Any:
        from glum import GeneralizedLinearRegressor

        return GeneralizedLinearRegressor(family="poisson", alpha=ALPHA, l1_ratio=0, solver="lbfgs", gradient_tol=1e-7)

    fits = {
        "ours": _linear(lambda: GLM(family="poisson", alpha=ALPHA), d.features, y),
        "sklearn": _linear(lambda: PoissonRegressor(alpha=ALPHA, tol=1e-7, max_iter=999), X, y),
        "glum": _linear(glum, X.tocsc(), y),
    }
    return Contest(objective, 1e-5, fits)


def _l2svm(d: Operands) -> Contest:
    X, y = as_scipy(d.features), 2 * d.labels(2) - 1

    def objective(coef: np.ndarray, _: Any) -> float:
        return (coef**2).sum() / 2 + (np.maximum(0, 1 - y * (X @ coef.ravel())) ** 2).sum()

    fits = {
        "ours": _linear(lambda: L2SVM(C=1, fit_intercept=False), d.features, y),
        "sklearn primal": _linear(lambda: LinearSVC(dual=False, fit_intercept=False), X, y),
        "sklearn dual": _linear(lambda: LinearSVC(dual=True, fit_intercept=False), X, y),
    }
    return Contest(objective, 1e-4, fits)


def _mlr(d: Operands) -> Contest:
    X, y = as_scipy(d.features), d.labels(CLASSES)

    def objective(coef: np.ndarray, intercept: np.ndarray) -> float:
        scores = X @ coef.T + intercept
        return (coef**2).sum() / 2 + (logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]).sum()

    fits = {
        "ours": _linear(lambda: MLR(C=1), d.features, y),
        "sklearn lbfgs": _linear(lambda: LogisticRegression(solver="lbfgs", tol=1e-6, max_iter=999), X, y),
        "sklearn newton-cg": _linear(lambda: LogisticRegression(solver="newton-cg", tol=1e-6, max_iter=999), X, y),
    }
    return Contest(objective, 1e-4, fits)


CONTESTS = {"ALS": _als, "PNMF": _pnmf, "GLM": _glm, "L2SVM": _l2svm, "MLR": _mlr}


class AgainstSpecialists:
    params = (list(CONTESTS),)
    param_names = ("model",)
    unit = "times"

    def setup_cache(self) -> dict[str, dict[str, float]]:
        return _rows(list(CONTESTS))

    def track_fastest_peer_over_ours(self, rows: Any, name: str) -> float:
        return _ratio(rows[name])


def _rows(names: list[str]) -> dict[str, dict[str, float]]:
    with connected(environment.TARGET), threadpool_limits(1, user_api="blas"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        operands = environment.operands(for_stock=False)
        return {name: _seconds(CONTESTS[name](operands)) for name in names}


def _seconds(contest: Contest) -> dict[str, float]:
    """Of the sides that reach the best objective."""
    runs = {}
    for side, fit in contest.fits.items():
        if side == "ours" or importlib.util.find_spec(side.split()[0]):
            fit()
            start = time.perf_counter()
            fitted = [np.asarray(part, float) for part in fit()]
            runs[side] = time.perf_counter() - start, contest.objective(*fitted)
    best = min(value for _, value in runs.values())
    return {side: seconds for side, (seconds, value) in runs.items() if value - best <= contest.slack * abs(best)}


def _ratio(row: dict[str, float]) -> float:
    peers = [seconds for side, seconds in row.items() if side != "ours"]
    return min(peers, default=math.nan) / row.get("ours", math.nan)


def main() -> None:
    rows = _rows(sys.argv[1:] or list(CONTESTS))
    for name, row in rows.items():
        print(f"{name:6} ratio {_ratio(row):5.2f} ", *(f"{side} {seconds:.2f} s " for side, seconds in row.items()))
    print(f"fastest peer/ours: geometric mean {statistics.geometric_mean(map(_ratio, rows.values())):.2f}")


if __name__ == "__main__":
    main()
