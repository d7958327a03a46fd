"""Whole fits beside specialised libraries, to the same objective. `python -m benchmarks.specialists` prints them.

Each side's second fit is timed, on data in its own format. A peer has the settings with which it reaches our
objective soonest. A peer that is not installed is left out.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp
from sklearn import decomposition
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from spores_dask.bench.data import Operands, settled
from spores_dask.bench.peers import Fitted, Parts, as_scipy, fit_peers, timed_fit
from spores_dask.bench.results import spread_of
from spores_dask.cluster.connections import connected
from spores_dask.models import ALS, GLM, L2SVM, MLR, PCA, PNMF

from . import environment

SWEEPS, CONFIDENCE, REG, ALPHA, CLASSES = 10, 10.0, 0.1, 1e-5, 5
NET_COLUMNS = 2000  # glum's solver for the elastic net holds a dense Hessian
OURS, TUNED = "ours", "ours, tuned"  # with its defaults, and like the peers in float32 with the loosest tolerance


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


def _lasso(alpha: float, X: Any, y: np.ndarray, coef: np.ndarray, intercept: float) -> float:
    return ((X @ coef + intercept - y) ** 2).mean() / 2 + alpha * abs(coef).sum()


def _pca(X: Any, _: np.ndarray, V: np.ndarray) -> float:
    """Minus the variance in the span of the axes."""
    return -(X @ np.linalg.qr(V)[0]).var(axis=0).sum()


def _l2svm(X: Any, y: np.ndarray, coef: np.ndarray, _: Any) -> float:
    return (coef**2).sum() / 2 + (np.maximum(0, 1 - y * (X @ coef.ravel())) ** 2).sum()


def _mlr(X: Any, y: np.ndarray, coef: np.ndarray, intercept: np.ndarray) -> float:
    scores = X @ coef.T + intercept
    return (coef**2).sum() / 2 + (logsumexp(scores, axis=1) - scores[np.arange(len(y)), y]).sum()


def _elastic_net_contest(d: Operands) -> Contest:
    """A penalty that shrinks with the rows leaves some coefficients at zero, and some not, at every size."""
    (X,) = settled(d.features[:, :NET_COLUMNS])
    return Contest(GLM("poisson", alpha=2 / len(X), l1_ratio=0.5), (X, d.counts), _elastic_net, 1e-5)


def _lasso_contest(d: Operands) -> Contest:
    """The penalty is a fiftieth of the least that leaves no coefficient."""
    y = np.asarray(d.counts, float)
    alpha = abs(as_scipy(d.features).T @ (y - y.mean())).max() / len(y) / 50
    return Contest(GLM("gaussian", alpha=alpha, l1_ratio=1), (d.features, d.counts), partial(_lasso, alpha), 1e-5)


_SWEEPING: dict[str, Any] = {"max_iter": SWEEPS, "tol": 0, "random_state": 0}
CONTESTS: dict[str, Callable[[Operands], Contest]] = {
    "ALS": lambda d: Contest(ALS(d.rank, "implicit", CONFIDENCE, REG, **_SWEEPING), (d.X,), _als, 1e-2),
    "PNMF": lambda d: Contest(PNMF(d.rank, **_SWEEPING), (d.X,), _pnmf, 1e-2),
    "GLM": lambda d: Contest(GLM("poisson", alpha=ALPHA), (d.features, d.counts), _glm, 1e-5),
    "L2SVM": lambda d: Contest(L2SVM(fit_intercept=False), (d.features, 2 * d.labels(2) - 1), _l2svm, 1e-4),
    "MLR": lambda d: Contest(MLR(), (d.features, d.labels(CLASSES)), _mlr, 1e-4),
    "PCA": lambda d: Contest(PCA(d.rank), (d.X,), _pca, 1e-6),
    "elastic net": _elastic_net_contest,
    "lasso": _lasso_contest,
}


PAIRS = {
    f"{name}, {library}": (name, library)
    for library, names in {
        "implicit": ["ALS"],
        "sklearn": ["PNMF", "GLM", "L2SVM", "MLR", "PCA", "lasso"],
        "glum": ["GLM", "elastic net"],
        "skglm": ["lasso"],
    }.items()
    for name in names
}


@environment.follows_scenario
class AgainstSpecialists:
    params = (list(CONTESTS),)
    param_names = ("model",)
    unit = "times"

    def setup_cache(self) -> dict[str, dict[str, float]]:
        return _rows(list(CONTESTS))

    def track_fastest_peer_over_ours(self, rows: Any, name: str) -> float:
        return _ratio(rows[name])

    def track_fastest_peer_over_ours_tuned(self, rows: Any, name: str) -> float:
        return _ratio(rows[name], TUNED)

    def track_peer_over_ours(self, rows: Any, pair: str) -> float:
        name, library = PAIRS[pair]
        return rows[name].get(library, math.nan) / rows[name].get(OURS, math.nan)

    def track_seconds(self, rows: Any, name: str) -> float:
        return rows[name].get(OURS, math.nan)

    vars(track_peer_over_ours).update(params=(list(PAIRS),), param_names=("model and peer",))
    vars(track_seconds).update(unit="seconds")


@environment.follows_scenario
class DefaultPCA:
    """scikit-learn's PCA as it comes, which like ours converges to the last digits."""

    unit = "times"

    def track_sklearn_over_ours(self) -> float:
        with connected(environment.TARGET):
            return default_pca_ratio(environment.operands(for_stock=False))


def default_pca_ratio(d: Operands) -> float:
    rows = as_scipy(d.X)
    ours, theirs = timed_fit(PCA(d.rank), d.X), timed_fit(decomposition.PCA(d.rank, random_state=0), rows)
    if not math.isclose(_pca(rows, *ours.parts), _pca(rows, *theirs.parts), rel_tol=1e-8):
        raise AssertionError("The two sets of components explain different variances")
    return theirs.seconds / ours.seconds


def _rows(names: list[str]) -> dict[str, dict[str, float]]:
    return {name: {side: fit.seconds for side, fit in fits.items()} for name, fits in _contests(names)}


def _contests(names: list[str]) -> Iterator[tuple[str, dict[str, Fitted]]]:
    with connected(environment.TARGET):
        operands = environment.operands(for_stock=False)
        for name in names:
            yield name, finishers(CONTESTS[name](operands))


def finishers(contest: Contest) -> dict[str, Fitted]:
    """The sides that reach the best objective. A peer stops as soon as it reaches ours."""
    model, (X, *y), objective, slack = contest
    rows = as_scipy(X)

    def value(parts: Parts) -> float:
        return objective(rows, *y, *(np.asarray(part, float) for part in parts))

    def reaches(parts: Parts) -> bool:
        return value(parts) - goal <= slack * abs(goal)

    with threadpool_limits(1, user_api="blas"):
        default_fit = timed_fit(model, X, *y)
        goal = value(default_fit.parts)
        looser = (tol for tol in np.logspace(-1, -8, 8) if tol > model.tol > 0)
        options = ({"dtype": "float32", "tol": tol} for tol in (*looser, model.tol))
        tried = (
            timed_fit(clone(model).set_params(**settings), X, *y)._replace(settings=f"float32, tol={settings['tol']:g}")
            for settings in options
        )
        tuned = next((fit for fit in tried if reaches(fit.parts)), default_fit)
    fits = {OURS: default_fit, TUNED: tuned} | fit_peers(model, X, *y, reaches=reaches)
    best = min(value(fit.parts) for fit in fits.values())
    return {side: fit for side, fit in fits.items() if goal - best <= slack * abs(best) or side not in (OURS, TUNED)}


def _ratio(row: dict[str, float], column: str = OURS) -> float:
    peers = [seconds for side, seconds in row.items() if side not in (OURS, TUNED)]
    return min(peers, default=math.nan) / row.get(column, math.nan)


def main() -> None:
    rows = []
    for name, fits in _contests(sys.argv[1:] or list(CONTESTS)):
        rows.append({side: fit.seconds for side, fit in fits.items()})
        lines = (f"  {side:12}{fit.seconds:7.2f} s  {fit.settings}".rstrip() for side, fit in fits.items())
        print(
            f"{name}: ratio {_ratio(rows[-1]):.2f}, tuned {_ratio(rows[-1], TUNED):.2f}", *lines, sep="\n", flush=True
        )
    for column in (OURS, TUNED):
        if ratios := [ratio for row in rows if not math.isnan(ratio := _ratio(row, column))]:
            print(f"The fastest tuned library's time to the same objective, over {column}: {spread_of(ratios)}")


if __name__ == "__main__":
    main()
