"""How well a fitted model meets held-out entries.

For a `Recommender` they are a table or anything else that it is fitted to. For `ALS` and `PNMF` they are a matrix of
the fit's shape. A list is a user's best unseen items, and every held-out item is relevant, also one that the model does
not know. The means are over the users that have held-out entries.
"""

from typing import Any

import numpy as np
from dask.array.core import Array

from ..io.arrays import asarray
from ..io.tables import is_frame
from ..models import ALS, PNMF, Recommender
from ..models.entries import as_ratings
from ..models.measures import Hits
from ..models.ranking import check_count


def rmse(model: Any, test: Any) -> float:
    """The root of the mean squared error of the predicted values."""
    if getattr(model, "feedback", None) == "implicit":
        raise ValueError("A model of implicit feedback predicts no ratings. Measure it by ndcg_at, or fit explicit.")
    if isinstance(model, Recommender):
        return model._rmse(model._triplets(test))
    X = _cells(model, test)
    return model._rmse(X)


def precision_at(model: Any, test: Any, k: int = 10) -> float:
    """The share of a list's `k` places that hold a held-out item."""
    return hits_of(model, test, k).precision


def recall_at(model: Any, test: Any, k: int = 10) -> float:
    """The share of a user's held-out items that are among the first `k`."""
    return hits_of(model, test, k).recall


def ndcg_at(model: Any, test: Any, k: int = 10) -> float:
    """A held-out item in place p gains `1 / log2(p + 1)`. This is a list's gain over the most that it could have."""
    return hits_of(model, test, k).ndcg


def hits_of(model: Any, test: Any, k: int, covering: bool = False) -> Hits:
    check_count(k, "k")
    if isinstance(model, Recommender):
        return model._hits(model._triplets(test), k, covering)
    X = _cells(model, test)
    return model._hits(X, k, covering=covering)


def _cells(model: Any, test: Any) -> Array:
    if not isinstance(model, ALS | PNMF):
        raise TypeError(f"Expected a fitted Recommender, ALS or PNMF, not {type(model).__name__}")
    model._check_fitted()
    if is_frame(test) or isinstance(test, str):
        raise TypeError("ALS and PNMF work by position. Read the table with the fit's `row_ids` and `col_ids`.")
    if isinstance(test, tuple):
        test, *ids = test
        if any(a is not None and not np.array_equal(a, b) for a, b in zip(model.get_source(), ids, strict=False)):
            raise ValueError(
                "The held-out entries have other ids than the fit. Read them with `row_ids` and `col_ids`."
            )
    if model._predicts_ratings:
        test = as_ratings(test)
    if (X := asarray(test)).shape != model._shape:
        raise ValueError(f"The held-out entries must be a matrix of the fit's shape {model._shape}, not {X.shape}")
    return X
