"""Principal component analysis."""

from typing import Any

import numpy as np
from dask.array.core import Array
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state

from .base import Model, all_or_nothing, precision_of
from .batches import step_result
from .spectrum import centring, leading, project, resolved_share, without_offsets

_ROUNDING = 1e-13  # of a column's mean: a smaller deviation is that of a constant
_NOISE = 1e-7  # of the columns that a component adds up: a smaller singular value is rounding
_SINGLE_RANGE = 1e10  # of lengths, whose cubes float32 has to hold


def _moments(X: Array) -> tuple[Array, Array]:
    return X.mean(axis=0, dtype=float), X.astype(float).var(axis=0)


def _least(spreads: np.ndarray) -> float:
    """The least spread that is not 0, if there is one."""
    return spreads[spreads > 0].min() if spreads.any() else 0.0


def _gram_may_do(X: Array, sizes: np.ndarray, offsets: np.ndarray, scale: np.ndarray, count: int) -> bool:
    """Whether products with `X.T @ X` may do, given the lengths of the scaled columns and of their means."""
    lengths = np.r_[sizes.max(), scale]
    is_in_range = ((lengths > 1 / _SINGLE_RANGE) & (lengths < _SINGLE_RANGE)).all()
    rests = np.cumsum(np.sort(sizes) ** 2)[::-1][:count]  # the sums of squares without the longest columns
    last = (rests / np.arange(count, 0, -1)).min()  # no smaller than the last component's
    return is_in_range and last >= resolved_share(X) * (sizes.max() ** 2 + offsets @ offsets)


class PCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Model):
    """Principal components, with scikit-learn's attributes. X is centred and scaled in the algebra, and stays sparse.

    Args:
        n_components: How many.
        center: False gives a truncated SVD.
        scale: Divides each column by its standard deviation, `scale_`, as `StandardScaler` does.
        whiten: Gives each column of `transform`'s result a variance of 1, unless it has none.
        tol: Stops when each component's residual is below this share of its variance. The variances are then right
            to about its square, and the last components to a few times itself.
        dtype: In which X and the components are stored. "auto" is float32 for a float32 X, else float64. With float32
            the products are so too, unless that would blur a component.
        optimize: False runs the same source on stock Dask, which centres X as a dense matrix where it has to.
        random_state: Seeds the first vectors.
    """

    _needed = ("components_", "mean_", "scale_", "explained_variance_")
    _auto_dtype: Any = np.float64

    def __init__(
        self,
        n_components: int = 2,
        center: bool = True,
        *,
        scale: bool = False,
        whiten: bool = False,
        tol: float = 1e-5,
        dtype: Any = "auto",
        optimize: bool = True,
        random_state: Any = 0,
    ) -> None:
        self.dtype = dtype
        self.n_components, self.center, self.scale, self.whiten = n_components, center, scale, whiten
        self.tol, self.optimize, self.random_state = tol, optimize, random_state

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> "PCA":
        self._check("n_components", 1, whole=True)
        self._check("tol")
        runner, k = self._runner(self.optimize), self.n_components
        self._auto_dtype = precision_of(X)
        X = self._matrix(X, reset=True)
        if k > min(X.shape) or X.shape[0] < 1 + self.center:
            raise ValueError(f"n_components={k} is too many for {X.shape[0]} sample(s) with {X.shape[1]} feature(s)")
        m, X, optimized = X.shape[0], runner.sharded_as_tasks(X), self._runner(optimize=True)
        mean, variance = optimized.compute(_moments, X)
        if not np.isfinite(variance).all():
            raise ValueError("A column's variance overflows: the data is too large in magnitude. Scale it down.")
        varies = np.sqrt(variance) > _ROUNDING * abs(mean)
        is_scaled = varies & bool(self.scale)
        spreads = _least(np.where(is_scaled, 1, np.sqrt(variance) * varies)) * np.where(is_scaled, np.sqrt(variance), 1)
        spreads = np.maximum(spreads, np.sqrt(variance) / 100)  # a column that spreads widely gains little by a shift
        X, offsets = without_offsets(optimized, X, mean * bool(self.center), spreads)
        if offsets.any():
            X = runner.sharded_as_tasks(X)
            mean, variance = optimized.compute(_moments, X)
        centre = mean * bool(self.center)
        self.mean_, self.scale_ = offsets + centre, np.where(is_scaled, np.sqrt(variance), 1)
        random = check_random_state(self.random_state)
        sizes = np.sqrt(m * (variance + (mean - centre) ** 2)) / self.scale_
        tries_gram = _gram_may_do(X, sizes, np.sqrt(m) * centre / self.scale_, self.scale_, k)
        values, components, means = leading(runner, X, k, centre, self.scale_, self.tol, random, tries_gram)
        self.singular_values_ = values * (values >= _NOISE * abs(components) @ sizes)
        self.components_ = components.astype(X.dtype, copy=False)
        degrees = m - bool(self.center)  # scikit-learn's PCA and TruncatedSVD differ in this
        total = (variance / self.scale_**2).sum() * m / degrees
        self.explained_variance_ = np.maximum(self.singular_values_**2 - m * means**2, 0) / degrees
        self.explained_variance_ratio_ = self.explained_variance_ / (total or 1)
        others = min(X.shape) - k
        self.noise_variance_ = max(0.0, float(total - self.explained_variance_.sum())) / others if others else 0.0
        self.n_components_, self.n_samples_ = k, m
        return self

    def transform(self, X: Any, *, lazy: bool = False) -> Any:
        """The projections of the rows. With `lazy` they stay on the workers, as a Dask array."""
        check_is_fitted(self)
        directions = (self.components_ / self.scale_).T / np.where(self._spreads, self._spreads, np.inf)
        spreads = _least(np.sqrt(self.explained_variance_)) * self.scale_
        X, offsets = without_offsets(self._runner(optimize=True), self._matrix(X, reset=False), self.mean_, spreads)
        runner = self._runner(self.optimize)
        projected = step_result(runner, project, *centring(runner, X, self.mean_ - offsets), directions, lazy=lazy)
        return projected.astype(self._dtype, copy=False)

    def inverse_transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return (check_array(X) * self._spreads) @ self.components_ * self.scale_ + self.mean_

    @property
    def _spreads(self) -> Any:
        return np.sqrt(self.explained_variance_) if self.whiten else 1.0

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)
