"""What the estimators share: checks of data and parameters, and the loop over iterations."""

import numbers
import os
import warnings
from collections.abc import Collection, Iterator
from typing import Any, Self

import dask.array as da
import numpy as np
import scipy.sparse
import sparse
from dask.array.core import Array
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
from tqdm.auto import tqdm

from ..io.arrays import as_float64, asarray
from . import storage
from .engine import Engine, place
from .source import Source


def _faults(X: Array) -> tuple[Array, ...]:
    return da.isnan(X).sum(), da.isinf(X).sum(), (X < 0).sum()


def _is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


class Model(BaseEstimator):
    max_iter: int
    tol: float
    optimize: bool
    verbose: bool
    warm_start: bool
    _needed: tuple[str, ...]  # the fitted attributes without which a saved model is damaged
    _engine = Engine  # what runs the steps; the benchmarks' third answer has NumPy run them

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Writes the fitted model to a file that `spores_dask.models.load` reads."""
        if not type(self).__module__.startswith(f"{__package__}."):
            raise TypeError(f"Only the models of spores_dask.models can be saved, not {type(self).__name__}")
        check_is_fitted(self, self._needed)
        storage.write(path, type(self).__name__, self.get_params(), self._stored(), overwrite)

    def set_source(self, row_ids: Any = None, col_ids: Any = None, **facts: Any) -> Self:
        """Records what the training data called the rows and columns, for `spores-dask predict`. `save` keeps it.

        The model's own methods still take and give positions. A new fit forgets it, unless it is a warm start.

        Args:
            row_ids: For ALS and PNMF, the id of each row, as `read_triplets` gives them.
            col_ids: The same for the columns.
            facts: `zero_based`, whether svmlight's feature indices counted from 0; `id_columns`, the two
                columns of the table that held the ids; and `file_format`.
        """
        check_is_fitted(self, self._needed)
        source = Source(row_ids, col_ids, **facts)
        for name, ids, count in zip(("row_ids", "col_ids"), (row_ids, col_ids), self._id_counts, strict=True):
            if ids is not None and (np.shape(ids) != (count,) or len(set(map(str, ids))) < count):
                raise ValueError(f"{name} must be {count:,} different ids, one for each that the model has")
        self._forget_source()
        for name, value in source._asdict().items():
            if value is not None:
                setattr(self, f"{name}_", np.array(value) if np.ndim(value) else value)
        return self

    def get_source(self) -> Source:
        """What `set_source` recorded, as a named tuple with None for the rest."""
        return Source(*(getattr(self, f"{name}_", None) for name in Source._fields))

    @property
    def _id_counts(self) -> tuple[int, int]:
        return len(getattr(self, "row_factors_", ())), self.n_features_in_

    def _forget_source(self) -> None:
        for name in Source._fields:
            self.__dict__.pop(f"{name}_", None)

    def _stored(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if _is_fitted_attribute(name)}

    def _restore(self, arrays: dict[str, np.ndarray]) -> None:
        for name in {*filter(_is_fitted_attribute, arrays), *self._needed}:
            value = arrays[name].astype(object) if name == "feature_names_in_" else arrays[name]
            setattr(self, name, value if value.ndim else value.item())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _matrix(self, X: Any, reset: bool, nonnegative: bool = False) -> Array:
        """X as a persisted Dask array of finite numbers."""
        name = type(self).__name__
        if isinstance(X, Array | sparse.SparseArray):
            X = asarray(X)
            if X.ndim != 2 or 0 in X.shape or X.dtype.kind not in "biuf":
                raise ValueError(
                    f"{name} needs a real matrix with rows and columns, but X is {X.dtype} of shape {X.shape}"
                )
            X = X.compute_chunk_sizes() if np.isnan(X.shape).any() else X
            validate_data(self, scipy.sparse.coo_array(X.shape), reset=reset, skip_check_array=True)
        else:
            X = asarray(validate_data(self, X, reset=reset, accept_sparse="csr", dtype=np.float64))
        if reset and not (self.warm_start and self._id_counts[0] in (0, X.shape[0])):
            self._forget_source()
        X = place(as_float64(X))
        nans, infinities, negatives = self._engine(optimize=True).compute(_faults, X)
        if nans or infinities:
            raise ValueError(
                f"Input X contains {'NaN' if nans else 'infinity'}, in {int(nans or infinities):,} entries."
            )
        if nonnegative and negatives:
            raise ValueError(
                f"Negative values in data passed to {name}: {int(negatives):,} entries are below 0, but must be counts."
            )
        return X

    def _check(self, name: str, least: float = 0, whole: bool = False, strictly: bool = False) -> None:
        value = getattr(self, name)
        right_type = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
        if not (right_type and np.isfinite(value) and (value > least if strictly else value >= least)):
            kind, bound = (
                "an integer" if whole else "a finite number",
                f"above {least}" if strictly else f"{least} or more",
            )
            raise ValueError(f"{name} must be {kind}, {bound}, not {value!r}")

    def _check_choice(self, name: str, choices: Collection[str]) -> None:
        if not isinstance(value := getattr(self, name), str) or value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")

    def _check_loop(self) -> None:
        self._check("max_iter", 1, whole=True)
        self._check("tol")

    def _iterate(self, iterations: Iterator[tuple[float, bool]]) -> None:
        """Takes each iteration's loss, and whether it has converged, until it has or `max_iter` is reached."""
        history, converged = list[float](), False
        with tqdm(total=self.max_iter, desc=type(self).__name__, disable=not self.verbose) as bar:
            while len(history) < self.max_iter and not (converged and self.tol):
                loss, converged = next(iterations)
                if not np.isfinite(loss):
                    raise ValueError(f"The loss became {loss}: the data is too large in magnitude. Scale it down.")
                history.append(float(loss))
                bar.set_postfix(loss=f"{loss:.6g}", refresh=False)
                bar.update()
            bar.total = len(history)
        self.loss_history_, self.n_iter_ = np.array(history), len(history)
        if self.tol and not converged:
            message = f"{type(self).__name__} did not converge in {self.max_iter} iterations. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _resumed(self, attribute: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """What the last fit left, under `warm_start`."""
        if not self.warm_start or not hasattr(self, attribute):
            return None
        if (value := np.array(getattr(self, attribute), float)).shape != shape:
            raise ValueError(f"warm_start needs {attribute} of shape {shape}, but the last fit left {value.shape}")
        return value


def per_row(values: Any, name: str, X: Array, numeric: bool = True) -> np.ndarray:
    """A vector with one value for each row of X."""
    if values is None:
        raise ValueError(f"This estimator requires {name} to be passed, but the target {name} is None")
    vector = column_or_1d(values.compute() if isinstance(values, Array) else values, warn=name == "y", input_name=name)
    if len(vector) != X.shape[0]:
        raise ValueError(
            f"Inconsistent numbers of samples: X has {X.shape[0]:,} rows, but {name} has length {len(vector):,}"
        )
    vector = vector.astype(np.float64) if numeric else vector
    if vector.dtype.kind == "f" and not np.isfinite(vector).all():
        raise ValueError(f"Input {name} contains {'NaN' if np.isnan(vector).any() else 'infinity'}.")
    return vector


def row_weights(sample_weight: Any, X: Array) -> np.ndarray:
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(X.shape[0], 1.0 if sample_weight is None else sample_weight)
    weights = per_row(sample_weight, "sample_weight", X)
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must have no negative weight, and not all weights may be zero")
    return weights
