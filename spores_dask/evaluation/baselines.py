"""What a recommender has to beat."""

from typing import Any

import numpy as np
import pandas as pd

from ..models import Recommender
from ..models.entries import summary_of, with_values
from ..models.interactions import as_triplets
from .metrics import hits_of, rmse

_DAMPING = 5.0


def baselines(train: Any, columns: Any = None) -> dict[str, Recommender]:
    """Fitted recommenders without factors.

    "popularity" ranks items by their count of users. "biases" predicts the mean plus a bias for the user and one for
    the item, each damped as if by five more ratings; it is there if the values differ.
    """
    biases = Recommender("explicit", 0, bias_reg=_DAMPING, columns=columns)
    ratings = as_triplets(train, columns, "mean")[0]
    popularity = Recommender("implicit", 0, columns=columns).fit(
        ratings._replace(matrix=with_values(ratings.matrix, np.ones_like))
    )
    return {"popularity": popularity} | ({"biases": biases.fit(ratings)} if summary_of(ratings.matrix).spread else {})


def compare(model: Any, train: Any, test: Any, k: int = 10) -> pd.DataFrame:
    """The metrics of a fitted model and of the baselines, a row for each. A model that only ranks has no RMSE."""
    rows, columns = {}, model._columns_in(train) if isinstance(model, Recommender) else None
    for name, own in {"model": model, **baselines(train, columns)}.items():
        found = hits_of(own, test, k)
        error = np.nan if getattr(own, "feedback", None) == "implicit" else rmse(own, test)
        rows[name] = error, found.precision(), found.recall(), found.ndcg()
    return pd.DataFrame.from_dict(
        rows, "index", columns=["rmse", *(f"{own}@{k}" for own in ("precision", "recall", "ndcg"))]
    )
