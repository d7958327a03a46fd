"""What a recommender has to beat."""

from typing import Any

import numpy as np
import pandas as pd
from dask.array.core import Array

from ..io.arrays import repeats_in
from ..models import Recommender
from ..models.entries import summary_of, with_values
from ..models.interactions import as_triplets
from ..models.measures import Hits
from .metrics import hits_of, rmse

_DAMPING = 5.0


def baselines(train: Any, columns: Any = None) -> dict[str, Recommender]:
    """Fitted recommenders without factors.

    "popularity" ranks items by their count of users. "biases" predicts the mean plus a bias for the user and one for
    the item, each damped as if by five more ratings; it is there if the values differ, and are not sums of repeats.
    """
    models = {"popularity": _popularity(train, columns)}
    if not _has_sums(train) and summary_of((ratings := as_triplets(train, columns, "mean")[0]).matrix).spread:
        models["biases"] = Recommender("explicit", 0, bias_reg=_DAMPING, columns=columns).fit(ratings)
    return models


def _popularity(train: Any, columns: Any) -> Recommender:
    counts = as_triplets(train, columns, "sum")[0]
    ones = counts._replace(matrix=with_values(counts.matrix, np.ones_like))
    return Recommender("implicit", 0, columns=columns).fit(ones)


def _has_sums(data: Any) -> bool:
    matrix = data[0] if isinstance(data, tuple) else data
    return isinstance(matrix, Array) and repeats_in(matrix, "sum") > 0


def compare(model: Any, train: Any, test: Any, k: int = 10) -> pd.DataFrame:
    """The metrics of a fitted model and of the baselines, a row for each. A model that only ranks has no RMSE.

    The coverage is the share of the model's items that are in the list of some user with held-out entries.
    """
    rows, columns = {}, model._columns_in(train) if isinstance(model, Recommender) else None
    for name, candidate in {"model": model, **baselines(train, columns)}.items():
        if name == "biases" and _has_sums(test):
            continue
        found = hits_of(candidate, test, k, covering=True)
        error = np.nan if getattr(candidate, "feedback", None) == "implicit" else rmse(candidate, test)
        rows[name] = error, *found
    return pd.DataFrame.from_dict(rows, "index", columns=["rmse", *(f"{metric}@{k}" for metric in Hits._fields)])
