"""The same fits by other libraries, for as many iterations. A library that is not installed is left out."""

import importlib
import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import scipy.sparse
from dask.array.core import Array

from ..io.arrays import as_rows
from .cases import CASES
from .data import Operands

ITERATIONS = Operands.iterations
_PEERS: dict[str, list[tuple[str, str, dict[str, Any]]]] = {
    "ALS": [("implicit.cpu.als", "AlternatingLeastSquares", {"iterations": ITERATIONS})],
    "PNMF": [
        (
            "sklearn.decomposition",
            "NMF",
            {"beta_loss": "kullback-leibler", "solver": "mu", "init": "random", "tol": 0},
        )
    ],
    "GLM": [
        ("sklearn.linear_model", "PoissonRegressor", {"alpha": 1e-4}),
        (
            "glum",
            "GeneralizedLinearRegressor",
            {"family": "poisson", "alpha": 1e-4, "l1_ratio": 0, "solver": "lbfgs"},
        ),
    ],
    "L2SVM": [("sklearn.svm", "LinearSVC", {"dual": False, "max_iter": ITERATIONS})],
    "MLR": [("sklearn.linear_model", "LogisticRegression", {"solver": "newton-cg", "max_iter": ITERATIONS})],
}


def as_scipy(X: Array) -> scipy.sparse.csr_matrix:
    """In the one form that all peers take."""
    rows = scipy.sparse.csr_matrix(as_rows(X))
    rows.indices, rows.indptr = scipy.sparse.safely_cast_index_arrays(rows)  # liblinear takes 32 bits only
    return rows


def peer_fits(name: str, operands: Operands) -> dict[str, Callable[[], None]]:
    """By library. GLM's peers take cheaper steps than Newton's, so they run until they converge."""
    installed = [peer for peer in _PEERS.get(name, ()) if importlib.util.find_spec(peer[0].partition(".")[0])]
    if not installed or (build := CASES[name].fit) is None:
        return {}
    X, *y = build(operands)[1]
    rows = as_scipy(X)
    sized = {
        "ALS": {"factors": operands.rank},
        "PNMF": {"n_components": operands.rank, "max_iter": ITERATIONS},
    }.get(name, {})

    def fitting(module: str, estimator: str, parameters: dict[str, Any]) -> Callable[[], None]:
        def fit() -> None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                model = getattr(importlib.import_module(module), estimator)(**parameters, **sized)
                model.fit(rows, *y, **({"show_progress": False} if name == "ALS" else {}))

        return fit

    return {peer[0].partition(".")[0]: fitting(*peer) for peer in installed}
