"""Our fits by other libraries, for `--peers` and for asv. A library that is not installed is left out.

Each peer is tried with every solver and precision that suits the data, and gets all cores.
"""

import copy
import importlib.util
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.stats
from dask.array.core import Array
from threadpoolctl import threadpool_limits

from ..cluster.timing import seconds_of
from ..io.arrays import as_rows
from ..models.feedback import confidence

_BOTH, _DOUBLE = ("float64", "float32"), ("float64",)
_TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7)
_NARROW = 2000  # columns, up to which a solver that factors their dense products may win
_LONG_FIT = 5.0  # seconds; a first fit that is this long is as good as a second, unless the peer compiles as skglm does

Parts = tuple[Any, Any]  # the factors of the rows and columns, coefficients and intercept, or a mean and axes


class Fitted(NamedTuple):
    seconds: float
    parts: Parts
    settings: str = ""


class Peer(NamedTuple):
    estimator: str  # its full name, which begins with its library
    settings: dict[str, Any]
    dtypes: tuple[str, ...] = _BOTH
    tolerance: str | None = None  # the setting that ends a fit, which may be a count of iterations
    tolerances: tuple[float, ...] = _TOLERANCES  # the loosest first

    @property
    def library(self) -> str:
        return self.estimator.partition(".")[0]


def as_scipy(X: Array) -> scipy.sparse.csr_matrix:
    """A SciPy matrix in the one form that all peers take."""
    rows = scipy.sparse.csr_matrix(as_rows(X))
    rows.indices, rows.indptr = scipy.sparse.safely_cast_index_arrays(rows)  # liblinear takes 32 bits only
    return rows


def fit_peers(model: Any, X: Array, *y: Any, reaches: Callable[[Parts], bool] | None = None) -> dict[str, Fitted]:
    """The fastest fit of each library.

    With `reaches`, a fit counts only if it passes, and gets the loosest tolerance with which it does. Without, it
    runs as many iterations as ours where their methods are the same, and otherwise until it converges.
    """
    rows = as_scipy(X)
    if type(model).__name__ == "Recommender":
        rows.data = confidence(scipy.stats.gmean(rows.data[rows.data > 0]), rows.data)
    if model.get_params().get("feedback") == "implicit":
        rows.data = 1 + model.alpha * rows.data  # the peer takes confidences, and we counts
    best: dict[str, tuple[Fitted, Peer, str]] = {}
    for peer in _peers(model, X.shape[1], converge=reaches is not None):
        for dtype in peer.dtypes if importlib.util.find_spec(peer.library) else ():
            for tried in _tightening(peer) if reaches else [peer]:
                fitted = _timed_peer(tried, dtype, 1, rows, y)
                if peer.library in best and fitted.seconds > best[peer.library][0].seconds:
                    break
                if reaches is None or reaches(fitted.parts):
                    best[peer.library] = fitted, tried, dtype
                    break
    found = {}
    for library, (fitted, peer, dtype) in best.items():
        # implicit runs threads of its own, and its manual asks for one BLAS thread.
        other = fitted if library == "implicit" else _timed_peer(peer, dtype, None, rows, y)
        wins = other.seconds < fitted.seconds and (reaches is None or reaches(other.parts))
        found[library] = other if wins else fitted
    return found


def timed_fit(model: Any, *data: Any, long: float = np.inf) -> Fitted:
    """The second fit of a new copy, since the first imports and compiles. Or the first, if that is `long`."""
    parts = []

    def once() -> float:
        return seconds_of(lambda: parts.append(_fit(copy.deepcopy(model), *data)))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seconds = first if (first := once()) > long else once()
    return Fitted(seconds, parts[-1])


def _tightening(peer: Peer) -> list[Peer]:
    if peer.tolerance is None:
        return [peer]
    return [peer._replace(settings=peer.settings | {peer.tolerance: tolerance}) for tolerance in peer.tolerances]


def _timed_peer(peer: Peer, dtype: str, blas_threads: int | None, rows: Any, y: tuple[Any, ...]) -> Fitted:
    estimator = pkgutil.resolve_name(peer.estimator)  # first, since a limit holds only for a BLAS that is loaded
    settings = peer.settings | ({"dtype": dtype} if peer.library == "implicit" else {})
    data = rows.astype("float32" if peer.library == "implicit" else dtype).asformat(
        "csc" if peer.library == "glum" or estimator.__name__ == "Lasso" else "csr"
    )
    with threadpool_limits(blas_threads, user_api="blas"):
        fitted = timed_fit(estimator(**settings), data, *y, long=np.inf if peer.library == "skglm" else _LONG_FIT)
    chosen = [f"{key}={settings[key]}" for key in ("solver", "svd_solver", "dual", peer.tolerance) if key in settings]
    threads = "one BLAS thread" if blas_threads else "all BLAS threads"
    return fitted._replace(settings=", ".join([estimator.__name__, *chosen, dtype, threads]))


def _fit(model: Any, *data: Any) -> Parts:
    match type(model).__name__:
        case "Recommender":
            return model.fit(*data).user_factors_, model.item_factors_
        case "PCA":
            return model.fit(*data).mean_, model.components_.T
        case "AlternatingLeastSquares":
            model.fit(*data, show_progress=False)
            return model.user_factors, model.item_factors
        case "ALS":
            return model.fit(*data).row_factors_, model.col_factors_
        case "PNMF" | "NMF":
            return model.fit_transform(*data), model.components_.T
    return model.fit(*data).coef_, model.intercept_


def _peers(model: Any, columns: int, converge: bool) -> Iterator[Peer]:
    """The likeliest winner first, so that the others can be given up early."""

    def params(*names: str) -> dict[str, Any]:
        return {name: getattr(model, name) for name in names}

    # Nothing checks a fit that need not converge, and in single precision a line search may give up early.
    narrow, dtypes = columns <= _NARROW, _BOTH if converge else _DOUBLE
    steps = {"max_iter": 1000 if converge else getattr(model, "max_iter", None)}
    counts = tuple(round(times * getattr(model, "max_iter", 0)) for times in (1, 1.5, 2, 3, 5))  # ours go further
    match type(model).__name__:
        case "ALS" | "Recommender":
            sized = {"factors": model.n_components, "iterations": model.max_iter, "regularization": model.reg}
            yield Peer(
                "implicit.cpu.als.AlternatingLeastSquares", sized | {"random_state": 0}, _BOTH, "iterations", counts
            )
        case "PNMF":  # no other solver has this loss
            method = {"beta_loss": "kullback-leibler", "solver": "mu", "init": "random"}
            shared = params("n_components", "max_iter", "tol", "random_state")
            yield Peer("sklearn.decomposition.NMF", method | shared, _BOTH, "max_iter", counts)
        case "PCA":
            shared = params("n_components", "random_state")
            searching = shared | {"svd_solver": "arpack", "tol": model.tol**0.5}  # ARPACK is given its square
            if model.n_components < columns:
                yield Peer("sklearn.decomposition.PCA", searching, dtypes, "tol", (1e-1, 1e-2, *_TOLERANCES))
            if narrow:
                yield Peer("sklearn.decomposition.PCA", shared | {"svd_solver": "covariance_eigh"}, dtypes)
        case "GLM" if model.family == "gaussian" and model.l1_ratio == 1:
            shared = params("alpha") | {"max_iter": 1000}
            yield Peer("skglm.Lasso", shared, dtypes, "tol", tuple(model.alpha * np.array([1e-1, 1e-2, *_TOLERANCES])))
            yield Peer("sklearn.linear_model.Lasso", shared, dtypes, "tol", (1e-1, 1e-2, *_TOLERANCES))
        case "GLM":  # their steps are cheaper than Newton's, so they always run until they converge
            for solver in ["irls-cd"] if model.l1_ratio else ["lbfgs", *["irls-ls"] * narrow]:
                shared = params("family", "alpha", "l1_ratio") | {"solver": solver, "max_iter": 1000}
                usable = dtypes if solver == "lbfgs" else _DOUBLE  # in float32 its inner loop stalls for minutes
                yield Peer("glum.GeneralizedLinearRegressor", shared, usable, "gradient_tol", (1e-2, *_TOLERANCES))
            for solver in [] if model.l1_ratio else ["lbfgs", *["newton-cholesky"] * narrow]:
                shared = params("alpha") | {"solver": solver, "max_iter": 1000}
                yield Peer("sklearn.linear_model.PoissonRegressor", shared, dtypes, "tol")
        case "L2SVM":  # liblinear has double precision only
            for dual in [True] * converge + [False]:
                shared = params("C", "fit_intercept") | steps | {"dual": dual, "random_state": 0}
                yield Peer("sklearn.svm.LinearSVC", shared, _DOUBLE, "tol", (1e-1, 1e-2, *_TOLERANCES))
        case "MLR":
            for solver in ["newton-cg", *["lbfgs", "sag"] * converge]:
                shared = params("C") | steps | {"solver": solver, "random_state": 0}
                yield Peer("sklearn.linear_model.LogisticRegression", shared, dtypes, "tol", (1e-2, *_TOLERANCES))
