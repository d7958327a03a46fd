"""Whole fits beside specialised libraries, to the same objective. `python -m benchmarks.specialists` prints them.

Each side's second fit is timed, on data in its own format. A peer that is not installed is left out.
"""

import math
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp
from threadpoolctl import threadpool_limits

from spores_dask.bench.data import Operands
from spores_dask.bench.peers import as_scipy, fit_peers, timed_fit
from spores_dask.cluster.connections import connected
from spores_dask.models import ALS, GLM, L2SVM, MLR, PCA, PNMF

from . import environment

SWEEPS, CONFIDENCE, REG, ALPHA, CLASSES = 10, 10.0, 0.1, 1e-5, 5


class Contest(NamedTuple):
    ours: Any
    data: tuple[Any, ...]
    objective: Callable[..., float]  # of the data, with X as SciPy's, and of a fit's two parts
    slack: float  # how far above the best objective a fit may end, relatively


def _at_entries(X: Any, U: np.ndarray, V: np.ndarray) -> Any:
    rows, cols = X.tocoo().coords
    return sum(np.ascontiguousarray(u)[rows] * np.ascontiguousarray(v)[cols] for u, v in zip(U.T, V.T, strict=True))


def _als(X: Any, U: np.ndarray, V: np.ndarray) -> float:
    fitted, everywhere = _at_entries(X, U, V), ((U.T @ U) * (V.T @ V)).sum() + REG * ((U**2).sum() + (V**2).sum())
    return everywhere + ((1 + CONFIDENCE * X.data) * (1 - fitted) ** 2 - fitted**2).sum()


def _pnmf(X: Any, U: np.ndarray, V: np.ndarray) -> float:
    return (X.data * (np.log(X.data / _at_entries(X, U, V)) - 1)).sum() + U.sum(axis=0) @ V.sum(axis=0)


def _glm(X: Any, y: np.ndarray, coef: np.ndarray, intercept: float) -> float:
    scores = X @ coef + intercept
    return (np.exp(scores) - y * scores).mean() + ALPHA / 2 * coef @ coef


def _elastic_net(X: Any, y: np.ndarray, coef: np.ndarray, intercept: float) -> float:
    scores = X @ coef + intercept
    return (np.exp(scores) - y * scores).mean() + (abs(coef).sum() + coef @ coef / 2) / len(y)


def _pca(X: Any, _: np.ndarray, V: np.ndarray) -> float:
    """Minus the variance in the span of the axes."""
    return -(X @ np.linalg.qr(V.astype(float))[0]).var(axis=0).sum()


def _l2svm(X: Any, y: np.ndarray, coef: np.ndarray, _: Any) -> float:
    return (coef**2).sum() / 2 + (np.maximum(0, 1 - y * (X @ coef.ravel())) ** 2).sum()


def _mlr(X: Any, y: np.ndarray, coef: np.ndarray, intercept: np.ndarray) -> float:
    scores = X @ coef.T + intercept
    return (coef**2).sum() / 2 + (logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]).sum()


_SWEEPING: dict[str, Any] = {"max_iter": SWEEPS, "tol": 0, "random_state": 0}
CONTESTS: dict[str, Callable[[Operands], Contest]] = {
    "ALS": lambda d: Contest(ALS(d.rank, "implicit", CONFIDENCE, REG, **_SWEEPING), (d.X,), _als, 1e-2),
    "PNMF": lambda d: Contest(PNMF(d.rank, **_SWEEPING), (d.X,), _pnmf, 1e-2),
    "GLM": lambda d: Contest(GLM("poisson", alpha=ALPHA), (d.features, d.counts), _glm, 1e-5),
    "L2SVM": lambda d: Contest(L2SVM(fit_intercept=False), (d.features, 2 * d.labels(2) - 1), _l2svm, 1e-4),
    "MLR": lambda d: Contest(MLR(), (d.features, d.labels(CLASSES)), _mlr, 1e-4),
    "PCA": lambda d: Contest(PCA(d.rank), (d.X,), _pca, 1e-6),
    # A penalty that shrinks with the rows leaves some coefficients at zero, and some not, at every size.
    "elastic net": lambda d: Contest(
        GLM("poisson", alpha=2 / len(d.X), l1_ratio=0.5), (d.features, d.counts), _elastic_net, 1e-5
    ),
}


class AgainstSpecialists:
    params = (list(CONTESTS),)
    param_names = ("model",)
    unit = "times"

    def setup_cache(self) -> dict[str, dict[str, float]]:
        return _rows(list(CONTESTS))

    def track_fastest_peer_over_ours(self, rows: Any, name: str) -> float:
        return _ratio(rows[name])

    def track_seconds(self, rows: Any, name: str) -> float:
        return rows[name].get("ours", math.nan)

    track_seconds.unit = "seconds"  # type: ignore[attr-defined]


def _rows(names: list[str]) -> dict[str, dict[str, float]]:
    with connected(environment.TARGET), threadpool_limits(1, user_api="blas"):
        operands = environment.operands(for_stock=False)
        return {name: _seconds(CONTESTS[name](operands)) for name in names}


def _seconds(contest: Contest) -> dict[str, float]:
    """Of the sides that reach the best objective."""
    ours, (X, *y), objective, slack = contest
    fits, rows = {"ours": timed_fit(ours, X, *y)} | fit_peers(ours, X, *y, same_objective=True), as_scipy(X)
    values = {side: objective(rows, *y, *fit.parts) for side, fit in fits.items()}
    best = min(values.values())
    return {side: fit.seconds for side, fit in fits.items() if values[side] - best <= slack * abs(best)}


def _ratio(row: dict[str, float]) -> float:
    peers = [seconds for side, seconds in row.items() if side != "ours"]
    return min(peers, default=math.nan) / row.get("ours", math.nan)


def main() -> None:
    rows = _rows(sys.argv[1:] or list(CONTESTS))
    for name, row in rows.items():
        print(f"{name:11} ratio {_ratio(row):5.2f} ", *(f"{side} {seconds:.2f} s " for side, seconds in row.items()))
    print(f"fastest peer/ours: geometric mean {statistics.geometric_mean(map(_ratio, rows.values())):.2f}")


if __name__ == "__main__":
    main()
