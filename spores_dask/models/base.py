"""What the estimators share: checks of data and parameters, and the loop over iterations."""

import functools
import numbers
import os
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, Self, TypeVar, cast

import dask.array as da
import numpy as np
import scipy.sparse
import sparse
from dask.array.core import Array
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm.auto import tqdm

from ..io.arrays import as_float, asarray
from ..solvers.internals import FitCheckpoint, unchanging_values
from ..solvers.kept import kept_of
from ..solvers.runners import attempts, in_place, is_known_to_be_finite, is_lazy, place, runner_for
from ..solvers.storing import made_up, stored_if_it_pays, stored_parts
from . import storage
from .joins import Join
from .storage import Source

_FREE_ON_RESUMING = {"max_iter", "tol", "verbose", "warm_start"}
Method = TypeVar("Method", bound=Callable[..., Any])


def all_or_nothing(method: Method) -> Method:
    """Makes a method that raises leave its model as it was, and starts it again if the cluster has lost its solver's
    state. The method must change no attribute in place."""

    @functools.wraps(method)
    def guarded(model: Any, *arguments: Any, **options: Any) -> Any:
        before = dict(vars(model))
        for attempt in attempts():
            with attempt, unchanging_values():
                try:
                    return method(model, *arguments, **options)
                except BaseException:
                    vars(model).clear()
                    vars(model).update(before)
                    raise

    return cast(Method, guarded)


def _faults(X: Array) -> tuple[Array, ...]:
    return da.isnan(X).sum(), da.isinf(X).sum(), (X < 0).sum()


def _total(X: Array) -> Array:
    """A sum that is finite only if each cell is. It takes one product, and does not cancel if X is centred."""
    return abs(X @ da.sqrt(da.arange(1, 1 + X.shape[1]))).sum()


def precision_of(X: Any) -> type:
    """float32 for an array or a frame that holds nothing else, and otherwise float64."""
    dtypes = X.dtypes if hasattr(X, "dtypes") and hasattr(X, "columns") else [getattr(X, "dtype", None)]
    return np.float32 if all(str(dtype).lower() == "float32" for dtype in dtypes) else np.float64


def _is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


class Model(BaseEstimator):
    max_iter: int
    tol: float
    optimize: bool
    verbose: bool
    warm_start = False  # PCA and Recommender have no such argument
    dtype: Any
    _auto_dtype: Any = None  # what dtype="auto" stands for, in the models that take it
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int
    _needed: tuple[str, ...]  # the fitted attributes without which a saved model is damaged
    _keeps_x = True  # may the model, or a lazy result, hold parts of X? It then needs a copy.
    _runner = staticmethod(runner_for)  # what runs the steps; the benchmarks' third answer has NumPy run them

    def save(
        self, path: str | os.PathLike[str], overwrite: bool = False, *, storage_options: dict[str, Any] | None = None
    ) -> None:
        """Writes the fitted model to a path or an fsspec URL, which `spores_dask.models.load` reads."""
        if not type(self).__module__.startswith(f"{__package__}."):
            raise TypeError(f"Only the models of spores_dask.models can be saved, not {type(self).__name__}")
        self._check_fitted()
        storage.write(path, type(self).__name__, self._saved_parameters(), self._stored(), overwrite, storage_options)

    def set_source(self, row_ids: Any = None, col_ids: Any = None, **facts: Any) -> Self:
        """Records what the training data called the rows and columns, for `spores-dask predict`. `save` keeps it.

        The model's own methods still take and give positions. A new fit forgets it, unless it is a warm start.

        Args:
            row_ids: For ALS and PNMF, the id of each row, as `read_triplets` gives them.
            col_ids: The same for the columns.
            facts: `zero_based`, whether svmlight's feature indices counted from 0; `id_columns`, the two
                columns of the table that held the ids; and `file_format`.
        """
        self._check_fitted()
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
        return kept_of(self, "row_factors_").shape[0] if "row_factors_" in vars(self) else 0, self.n_features_in_

    @property
    def _dtype(self) -> np.dtype:
        if self._auto_dtype and isinstance(self.dtype, str) and self.dtype == "auto":
            return np.dtype(self._auto_dtype)
        if self.dtype not in (np.float32, np.float64, "float32", "float64", "f4", "f8", float):
            raise ValueError(f"dtype must be float32 or float64, not {self.dtype!r}")
        return np.dtype(self.dtype)

    def _check_fitted(self) -> None:
        """Raises unless the model is fitted, without reading the attributes, which would gather them."""
        check_is_fitted(self, [name for name in self._needed if name not in vars(self)])

    def _forget_source(self) -> None:
        for name in Source._fields:
            self.__dict__.pop(f"{name}_", None)

    def _saved_parameters(self) -> dict[str, Any]:
        parameters = self.get_params() | {"dtype": self._dtype.name}
        return {name: value for name, value in parameters.items() if not name.startswith("checkpoint")}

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
        """X as a Dask array of finite numbers: persisted, or an expression of arrays that are."""
        name = type(self).__name__
        if isinstance(X, Join):
            raise TypeError(f"{name} takes no Join. Give its arrays: `concatenate([facts, table[key]], axis=1)`.")
        if isinstance(X, Array | sparse.SparseArray):
            X = asarray(X)
            if X.ndim != 2 or 0 in X.shape or X.dtype.kind not in "biuf":
                raise ValueError(
                    f"{name} needs a real matrix with rows and columns, but X is {X.dtype} of shape {X.shape}"
                )
            X = X.compute_chunk_sizes() if np.isnan(X.shape).any() else X
            validate_data(self, scipy.sparse.coo_array(X.shape), reset=reset, skip_check_array=True)
        else:
            dtypes = [np.float64, np.float32]
            X = validate_data(self, X, reset=reset, accept_sparse="csr", dtype=dtypes, ensure_all_finite=False)
            X = asarray(X) if self._keeps_x else in_place(X)
        return self._checked(X, reset, nonnegative)

    def _checked(self, X: Array, reset: bool, nonnegative: bool = False) -> Array:
        name = type(self).__name__
        if reset and not (self.warm_start and self._id_counts[0] in (0, X.shape[0])):
            self._forget_source()
        X = self._taken_in(X)
        if is_known_to_be_finite(X, nonnegative):
            return X
        if is_lazy(X) and not nonnegative and np.isfinite(self._runner(optimize=True).compute(_total, X)):
            return X
        nans, infinities, negatives = self._runner(optimize=True).compute(_faults, X)
        if nans or infinities:
            kind = "NaN" if nans else f"infinity or a value too large for {X.dtype}"
            raise ValueError(f"Input X contains {kind}, in {int(nans or infinities):,} entries.")
        if nonnegative and negatives:
            raise ValueError(
                f"Negative values in data passed to {name}: {int(negatives):,} entries are below 0, but must be counts."
            )
        return X

    def _taken_in(self, X: Array) -> Array:
        if not self._runner(self.optimize).optimize:
            return place(as_float(X, self._dtype))
        return stored_if_it_pays(X, self._dtype, self._typical_step)

    def _typical_step(self, X: Array) -> Any:
        """What a fit does to X again and again, on made-up arrays."""
        rows, columns = made_up(X.chunks[:1]), made_up(X.shape[1:])
        return X.T @ (rows * (X @ columns))

    def _check(
        self, name: str, least: float = 0, whole: bool = False, strictly: bool = False, most: float = np.inf
    ) -> None:
        value = getattr(self, name)
        right_type = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
        if not (right_type and np.isfinite(value) and (value > least if strictly else value >= least)):
            kind, bound = (
                "an integer" if whole else "a finite number",
                f"above {least}" if strictly else f"{least} or more",
            )
            raise ValueError(f"{name} must be {kind}, {bound}, not {value!r}")
        if value > most:
            raise ValueError(f"{name} must be at most {most}, not {value!r}")

    def _check_choice(self, name: str, choices: Collection[str]) -> None:
        if not isinstance(value := getattr(self, name), str) or value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")

    def _check_loop(self) -> None:
        self._check("max_iter", 1, whole=True)
        self._check("tol")
        self._check("checkpoint_every", 1, whole=True)
        if self.checkpoint is not None and not self.optimize:
            raise ValueError("A checkpoint needs optimize=True")

    def _checkpoint_of(self, X: Array, *others: Any) -> FitCheckpoint | None:
        """The file of a fit to this data, which includes any start that the user or an earlier fit gave."""
        if self.checkpoint is None:
            return None
        data = (*(stored_parts(X) if is_lazy(X) else [X]), *others)
        return FitCheckpoint(self.checkpoint, self._checkpoint_settings(), data)

    def _checkpoint_settings(self) -> dict[str, Any]:
        settings = {name: value for name, value in self._saved_parameters().items() if name not in _FREE_ON_RESUMING}
        return {"the model": type(self).__name__, **settings}

    def _iterate(
        self, iterations: Iterator[tuple[float, bool]], history: list[float], checkpoint: FitCheckpoint | None
    ) -> None:
        """Takes each iteration's loss, and whether it has converged, until it has or `max_iter` is reached.

        `history` has the losses up to the checkpoint, if the fit goes on from one.
        """
        if len(history) >= self.max_iter:
            raise ValueError(
                f"The checkpoint in {self.checkpoint} is from iteration {len(history)} already. "
                "Raise max_iter, or delete it."
            )
        converged = False
        with tqdm(total=self.max_iter, initial=len(history), desc=type(self).__name__, disable=not self.verbose) as bar:
            while len(history) < self.max_iter and not (converged and self.tol):
                loss, converged = next(iterations)
                if not np.isfinite(loss):
                    raise ValueError(
                        f"The loss became {loss}: the data is too large for {self._dtype}, or the penalty too small."
                    )
                history.append(float(loss))
                bar.set_postfix(loss=f"{loss:.6g}", refresh=False)
                bar.update()
            bar.total = len(history)
        self.loss_history_, self.n_iter_ = np.array(history), len(history)
        if checkpoint:
            checkpoint.remove()
        if self.tol and not converged:
            message = f"{type(self).__name__} did not converge in {self.max_iter} iterations. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)

    def _resumed(self, attribute: str, shape: tuple[int, ...]) -> Any:
        """What the last fit left, under `warm_start`, or else None."""
        if not self.warm_start or attribute not in vars(self):
            return None
        if (value := kept_of(self, attribute).as_it_is().astype(float)).shape != shape:
            raise ValueError(f"warm_start needs {attribute} of shape {shape}, but the last fit left {value.shape}")
        return value
