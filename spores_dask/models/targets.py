"""Labels, weights and offsets: one value for each row of X. A Dask array of numbers stays where it is.

A binomial target may also be two columns of counts, or two words.
"""

import re
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
from dask.array.core import Array
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from ..api.compute import compute
from ..io.arrays import asarray
from ..solvers.internals import current_client, densified
from ..solvers.runners import place


def as_vector(values: Any) -> Any:
    """A Dask series as a Dask array of numbers, or as pandas' series of anything else."""
    if not hasattr(values, "to_dask_array"):
        return values
    plain = values.ndim == 1 and isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"
    return values.to_dask_array(lengths=True) if plain else values.compute()


def per_row(values: Any, name: str, X: Array, numeric: bool = True, weights: Any = None) -> Any:
    """A row whose weight is 0 may have NaN or infinity, which becomes 0."""
    if values is None:
        raise ValueError(f"This estimator requires {name} to be passed, but the target {name} is None")
    if (
        isinstance(values := as_vector(values), Array)
        and values.ndim == 1
        and values.dtype.kind in "biuf"
        and current_client()
    ):
        vector = place(densified(values))
        vector = vector.compute_chunk_sizes() if np.isnan(vector.shape[0]) else vector
    else:
        vector = column_or_1d(
            compute(values)[0] if isinstance(values, Array) else values, warn=name == "y", input_name=name
        )
    if len(vector) != X.shape[0]:
        raise ValueError(
            f"Inconsistent numbers of samples: X has {X.shape[0]:,} rows, but {name} has length {len(vector):,}"
        )
    vector = vector.astype(np.float64) if numeric else vector
    if weights is not None and not np.isfinite(vector).all():
        vector = np.where(np.isfinite(vector) | (weights > 0), vector, 0)
    if vector.dtype.kind == "f" and not np.isfinite(vector).all():
        raise ValueError(f"Input {name} contains {'NaN' if np.isnan(vector).any() else 'infinity'}.")
    return place(asarray(vector, X.chunks[:1])) if numeric and current_client() else vector


def per_row_or_constant(values: Any, name: str, X: Array, default: float, weights: Any = None) -> Any:
    if not (values is None or np.isscalar(values)):
        return per_row(values, name, X, weights=weights)
    if not np.isfinite(value := np.array(default if values is None else values, float)[()]):
        raise ValueError(f"Input {name} contains {'NaN' if np.isnan(value) else 'infinity'}.")
    return da.full(X.shape[0], value, chunks=X.chunks[:1]) if current_client() else np.full(X.shape[0], value)


def row_weights(sample_weight: Any, X: Array) -> Any:
    weights = per_row_or_constant(sample_weight, "sample_weight", X, 1.0)
    least, most = compute(weights.min(), weights.max())
    if least < 0 or most == 0:
        raise ValueError("sample_weight must have no negative weight, and not all weights may be zero")
    return weights


def cut_like(X: Array, values: Any) -> Any:
    """One value for each row. A Dask array is cut as X is, so that no later sum has to cut it again."""
    if isinstance(values, Array) and values.chunks != X.chunks[:1]:
        return place(values.rechunk(X.chunks[:1], method="tasks"))
    return values


def mean_of(values: Any, weights: Any) -> float:
    return float(compute((values * weights).sum() / weights.sum())[0])


def classes_and_labels(y: Any, weights: Any, X: Array, model: str) -> tuple[np.ndarray, Any]:
    """The sorted classes, and the position of each row's among them."""
    if isinstance(y, Array):
        check_classification_targets(classes := np.repeat(da.unique(y).compute(), 2))  # as if each were seen twice
        classes = classes[::2]
        labels = y.map_blocks(classes.searchsorted, dtype=np.intp, meta=np.empty(0, np.intp))
    else:
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
    labels = per_row(labels, "y", X)
    first, last = compute(np.where(weights > 0, labels, len(classes)).min(), np.where(weights > 0, labels, 0).max())
    if first == last:
        raise ValueError(f"{model} needs at least 2 classes, but y has only one class: {classes[int(first)]}")
    return classes, labels


def by_class(weights: Any, class_weight: Any, classes: np.ndarray, labels: Any) -> Any:
    """The rows' weights times their classes'. "balanced" gives each class the same total."""
    if class_weight is None:
        return weights
    if isinstance(class_weight, str) and class_weight == "balanced":
        (totals,) = compute(np.bincount(labels.astype(np.intp), weights, minlength=len(classes)))
        factors = totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)
    elif isinstance(class_weight, dict):
        factors = compute_class_weight(class_weight, classes=classes, y=classes)
    else:
        raise ValueError(f"class_weight must be None, 'balanced' or a dict, not {class_weight!r}")
    if not np.isfinite(factors).all() or (factors < 0).any() or np.count_nonzero(factors) < 2:
        raise ValueError("class_weight must be finite, not negative, and above 0 for at least two classes")
    labels = labels.astype(np.intp)
    return weights * (labels.map_blocks(factors.take, dtype=float) if isinstance(labels, Array) else factors[labels])


_TRIALS = re.compile(r"n|((n|num|total)[_ .]?)?(trials|attempts|total)")


def count_columns(y: Any) -> list[Any]:
    """The successes and the failures, or nothing unless y has two columns."""
    if hasattr(type(y), "iloc") and y.ndim == 2:
        if len(y.columns) != 2:
            return []
        _check_names(*y.columns)
        return [y.iloc[:, [n]][name] for n, name in enumerate(y.columns)]
    if hasattr(type(y), "to_dask_array"):
        return []
    if len(names := getattr(y, "columns", ())) == 2:
        _check_names(*names)
    counts = y if isinstance(y, Array) else np.asarray(y)
    return [counts[:, 0], counts[:, 1]] if counts.shape[1:] == (2,) else []


def _check_names(first: Any, second: Any) -> None:
    """Raises if the names say that the columns are not the successes and then the failures."""
    names = [str(name).lower() for name in (first, second)]
    if _TRIALS.fullmatch(names[0]) or _TRIALS.fullmatch(names[1]) or ("fail" in names[0] and "succe" in names[1]):
        raise ValueError(
            f"The two columns of y count the successes and then the failures, but are named {first!r} and {second!r}. "
            "Give `np.column_stack([successes, failures])`, where the failures are the trials less the successes."
        )


def shares_and_trials(successes: Any, failures: Any) -> tuple[Any, Any]:
    if min(compute(successes.min(), failures.min())) < 0:
        raise ValueError("The two columns of y count the successes and the failures, and so cannot be negative")
    trials = successes + failures
    return successes / np.where(trials > 0, trials, 1), trials


def two_words(y: Any, weights: Any) -> np.ndarray | None:
    """The failure and the success, in a category's order or else sorted. None if y holds numbers."""
    if (labels := _labels(y)) is None:
        return None
    counted = labels[_has_weight(labels, weights)].dropna()
    if not all(isinstance(word, str) for word in counted.unique()):
        raise ValueError("y mixes text with other values")
    words = counted.drop_duplicates().sort_values().tolist()
    if len(words) != 2:
        raise ValueError(f"A binomial y of text needs two different words, but has {len(words):,}: {words[:5]}")
    return np.array(words)


def as_numbers(y: Any, words: np.ndarray | None, weights: Any) -> Any:
    """y with 0 and 1 for the two words, and NaN for a missing one."""
    if (labels := _labels(y)) is None:
        return y
    numbers = pd.Index([] if words is None else words.tolist(), object).get_indexer(labels.astype(object))
    if len(unknown := labels[(numbers < 0) & labels.notna() & _has_weight(labels, weights)]):
        known = "numbers" if words is None else words.tolist()
        raise ValueError(f"y has {unknown.iloc[0]!r}, and the fit had {known}")
    return np.where(numbers < 0, np.nan, numbers)


def _labels(y: Any) -> pd.Series | None:
    """y as a series, unless it holds only numbers."""
    if y is None or getattr(getattr(y, "dtype", None), "kind", "O") in "biuf":
        return None
    (y,) = compute(y) if isinstance(y, Array) else (y,)
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    labels = pd.Series(y if isinstance(y, pd.Series | pd.Categorical) else np.asarray(y, object).ravel())
    distinct = labels.dropna().drop_duplicates().astype(object)
    return None if pd.to_numeric(distinct, errors="coerce").notna().all() else labels


def _has_weight(labels: pd.Series, weights: Any) -> np.ndarray:
    if len(labels) != len(weights):
        raise ValueError(f"Inconsistent numbers of samples: X has {len(weights):,} rows, but y has {len(labels):,}")
    return compute(weights > 0)[0]
