"""Held-out evaluation of recommenders and factor models, without a dense matrix."""

from .baselines import baselines, compare
from .metrics import ndcg_at, precision_at, recall_at, rmse
from .splits import split

__all__ = ["baselines", "compare", "ndcg_at", "precision_at", "recall_at", "rmse", "split"]
