"""What the linear models share: data frames as input, named coefficients, and rows without weight."""

import json
from typing import Any

import numpy as np
from dask.array.core import Array
from sklearn.utils.validation import check_is_fitted, validate_data

from ..api.compute import compute
from ..io.features import Feature
from ..solvers.runners import is_lazy, place
from .base import Model
from .frames import as_frame
from .targets import as_vector, row_weights


class LinearModel(Model):
    coef_: np.ndarray
    fit_intercept: bool
    categorical: Any
    _keeps_x = False

    @property
    def feature_names_(self) -> list[str]:
        """The name of each coefficient: a column's, or `column[level]`."""
        check_is_fitted(self, "coef_")
        if not (features := self._features):
            return list(getattr(self, "feature_names_in_", [f"x{n}" for n in range(self.n_features_in_)]))
        return [name for feature in features for name in feature.names]

    @property
    def _features(self) -> list[Feature]:
        return [Feature(*fields) for fields in json.loads(getattr(self, "columns_", "[]"))]

    def _with_references(self, features: list[Feature]) -> list[Feature]:
        """Marks the categories whose first level gets no column."""
        return features

    def _weighted(self, X: Any, sample_weight: Any, reset: bool) -> tuple[Array, Any]:
        """X and the weights. Rows without weight become empty, since a huge placeholder in one could overflow."""
        X = self._design(X, reset, sample_weight)
        weights = row_weights(sample_weight, X)
        if sample_weight is not None and compute(weights.min())[0] == 0:
            emptied = X * (weights > 0)[:, None]
            X = emptied if is_lazy(X) else place(emptied)
        return X, weights

    @property
    def _is_penalized(self) -> bool:
        """Whether the fit had a penalty. Only a GLM can be fitted without a penalty."""
        return bool(getattr(self, "alpha_", True))

    def _design(self, X: Any, reset: bool = False, sample_weight: Any = None) -> Array:
        frame = as_frame(X)
        counted = _counted(sample_weight, sum(frame.heights)) if frame else None
        if reset:
            self.__dict__.pop("columns_", None)
            named = [self.categorical] if isinstance(self.categorical, str | int) else self.categorical
            if frame:
                features = frame.features([] if named is None else list(named), counted)
                self.columns_ = json.dumps(self._with_references(features))
            elif named is not None:
                raise ValueError("categorical names columns, and so needs X to be a data frame")
        features = self._features
        has_levels = any(feature.levels is not None for feature in features)
        if not frame:
            if has_levels:
                raise ValueError(f"This model was fitted to a data frame with categories, and X is {type(X).__name__}")
            return self._matrix(X, reset)
        if not (features or reset):
            features = [Feature(name, None) for name in getattr(self, "feature_names_in_", frame.top.columns)]
        names = [feature.column for feature in features]
        lacking = [name for name in names if name not in frame.top.columns]
        is_plain = not (frame.lazy or has_levels)
        if is_plain and lacking and not hasattr(self, "feature_names_in_"):  # the fit's columns were only numbered
            return self._matrix(X, reset)
        if lacking:
            raise ValueError(f"X lacks the columns {lacking}, which the fit had")
        if is_plain and not frame.top[names].isna().any(axis=None):
            return self._matrix(frame.top[names], reset)
        if not sum(frame.heights) or not sum(feature.width for feature in features):
            raise ValueError("X needs rows, and a column that is a number or has several levels")
        validate_data(self, frame.top[names], reset=reset, skip_check_array=True)
        return self._checked(frame.encoded(features, counted, self._is_penalized), reset)


def _counted(sample_weight: Any, height: int) -> np.ndarray | None:
    """Which rows have weight. Weights that are wrong are refused later."""
    weights = np.asarray(compute(as_vector(sample_weight))[0])
    return (
        weights > 0
        if weights.shape == (height,) and weights.dtype.kind in "biuf" and weights.max(initial=0) > 0
        else None
    )
