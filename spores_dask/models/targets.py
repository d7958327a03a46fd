"""Labels, weights and offsets: one value for each row of X. A Dask array of numbers stays where it is."""

from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from ..api.compute import compute
from ..cluster.connections import current_client
from ..compat.indexing import densified
from ..io.arrays import asarray
from .engine import place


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
