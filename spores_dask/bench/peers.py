"""Our fits by other libraries, for `--peers` and for asv. A library that is not installed is left out."""

import copy
import importlib.util
import pkgutil
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.stats
from dask.array.core import Array

from ..cluster.timing import seconds_of
from ..io.arrays import as_rows
from ..models.feedback import confidence


class Fitted(NamedTuple):
    seconds: float
    parts: tuple[
        Any, Any
    ]  # the factors of the rows and of the columns, the coefficients and intercept, or mean and axes


def as_scipy(X: Array) -> scipy.sparse.csr_matrix:
    """In the one form that all peers take."""
    rows = scipy.sparse.csr_matrix(as_rows(X))
    rows.indices, rows.indptr = scipy.sparse.safely_cast_index_arrays(rows)  # liblinear takes 32 bits only
    return rows


def fit_peers(ours: Any, X: Array, *y: Any, same_objective: bool = False) -> dict[str, Fitted]:
    """By the peer's name. Each runs as many iterations as ours, or else is set to reach our objective."""
    fitted, rows = {}, as_scipy(X)
    if type(ours).__name__ == "Recommender":
        rows.data = confidence(scipy.stats.gmean(rows.data[rows.data > 0]), rows.data)
    if ours.get_params().get("feedback") == "implicit":
        rows.data = 1 + ours.alpha * rows.data  # the peer takes confidences, and we counts
    for name, estimator, settings in _peers(ours, same_objective):
        if importlib.util.find_spec(name.split()[0]):
            peer = pkgutil.resolve_name(f"{name.split()[0]}.{estimator}")
            fitted[name] = timed_fit(peer(**settings), rows.tocsc() if name == "glum" else rows, *y)
    return fitted


def timed_fit(model: Any, *data: Any) -> Fitted:
    """The second fit of a new copy, since the first imports and compiles."""
    parts = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        seconds = [seconds_of(lambda: parts.append(_fit(copy.deepcopy(model), *data))) for _ in range(2)]
    return Fitted(seconds[1], parts[1])


def _fit(model: Any, *data: Any) -> tuple[Any, Any]:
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


def _peers(ours: Any, same_objective: bool) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's name, which begins with its library, its estimator in that library, and the settings."""

    def own(*names: str) -> dict[str, Any]:
        return {name: getattr(ours, name) for name in names}

    def tight(**settings: Any) -> dict[str, Any]:
        return settings if same_objective else {}

    match type(ours).__name__:
        case "PCA":
            shared = own("n_components", "random_state") | {"svd_solver": "arpack"}
            yield "sklearn", "decomposition.PCA", shared | {"tol": ours.tol**0.5}  # ARPACK is given its square
        case "GLM" if ours.l1_ratio:
            shared = own("family", "alpha", "l1_ratio")
            yield "glum", "GeneralizedLinearRegressor", shared
        case "ALS" | "Recommender":
            sized = {"factors": ours.n_components, "iterations": ours.max_iter, "random_state": 0}
            yield (
                "implicit",
                "cpu.als.AlternatingLeastSquares",
                sized | tight(regularization=ours.reg, dtype=np.float64),
            )
        case "PNMF":
            method = {"beta_loss": "kullback-leibler", "solver": "mu", "init": "random"}
            yield "sklearn", "decomposition.NMF", method | own("n_components", "max_iter", "tol", "random_state")
        case "GLM":  # their steps are cheaper than Newton's, so they always run until they converge
            yield "sklearn", "linear_model.PoissonRegressor", own("alpha") | tight(tol=1e-7, max_iter=999)
            shared = own("family", "alpha") | {"l1_ratio": 0, "solver": "lbfgs"}
            yield "glum", "GeneralizedLinearRegressor", shared | tight(gradient_tol=1e-7)
        case "L2SVM":
            shared = own("C", "fit_intercept", "max_iter") | tight(max_iter=1000)
            yield "sklearn", "svm.LinearSVC", shared | {"dual": False}
            if same_objective:
                yield "sklearn dual", "svm.LinearSVC", shared | {"dual": True}
        case "MLR":
            shared = own("C", "max_iter") | tight(tol=1e-6, max_iter=999)
            yield "sklearn", "linear_model.LogisticRegression", shared | {"solver": "newton-cg"}
            if same_objective:
                yield "sklearn lbfgs", "linear_model.LogisticRegression", shared | {"solver": "lbfgs"}
