"""Generalized linear models."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from ..api.compute import compute
from .base import Model
from .losses import LINKS, Deviance
from .newton import Newton, scores
from .targets import mean_of, per_row, per_row_or_constant, row_weights

POWERS = {
    "gaussian": 0,
    "binomial": None,
    "poisson": 1,
    "gamma": 2,
    "inverse_gaussian": 3,
    "tweedie": "power",
}


class GLM(RegressorMixin, Model):
    """Minimizes half the mean deviance plus `alpha / 2` times the squared coefficients, as scikit-learn does.

    Args:
        family: gaussian, binomial, poisson, gamma, inverse_gaussian or tweedie.
        link: identity, log, sqrt, inverse, inverse_squared, logit, probit or cloglog. "auto" is identity
            for gaussian and for a power of 0 or less, logit for binomial, and otherwise log.
        alpha: The weight of the L2 penalty. The intercept has none.
        fit_intercept: Whether there is an intercept.
        power: The tweedie family's variance is the mean to this power: 0 or less, or 1 or more.
        max_iter: The most Newton steps.
        tol: Stops when the objective is predicted to fall by less than this share. 0 runs every step.
        optimize: False runs the same source on stock Dask.
        verbose: Shows a progress bar with the loss.
        warm_start: Starts from the coefficients of the last fit.
        checkpoint: A folder. A fit that was cut off goes on from its last checkpoint there.
        checkpoint_every: The iterations from one checkpoint to the next.
    """

    intercept_: float

    _needed = ("coef_", "intercept_")

    def __init__(
        self,
        family: str = "gaussian",
        link: str | None = "auto",
        alpha: float = 0.0,
        fit_intercept: bool = True,
        *,
        power: float = 1.5,
        max_iter: int = 100,
        tol: float = 1e-9,
        optimize: bool = True,
        verbose: bool = False,
        warm_start: bool = False,
        checkpoint: Any = None,
        checkpoint_every: int = 10,
    ) -> None:
        self.family, self.link, self.alpha, self.fit_intercept, self.power = (
            family,
            link,
            alpha,
            fit_intercept,
            power,
        )
        self.max_iter, self.tol, self.optimize, self.verbose, self.warm_start = (
            max_iter,
            tol,
            optimize,
            verbose,
            warm_start,
        )
        self.checkpoint, self.checkpoint_every = checkpoint, checkpoint_every

    def fit(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> "GLM":
        self._check_loop()
        self._check("alpha")
        loss, engine = self._loss(), self._engine(self.optimize)
        X = engine.cut_as_tasks(self._matrix(X, reset=True))
        y, weights, offset = self._targets(y, X), row_weights(sample_weight, X), self._offset(offset, X)
        start = np.zeros(X.shape[1] + 1)
        if (coef := self._resumed("coef_", (X.shape[1],))) is not None:
            start[:-1], start[-1] = coef, self.intercept_ * self.fit_intercept
        elif self.fit_intercept:
            start[-1] = self._first_intercept(loss, y, weights, offset)
        data = tuple(engine.rows(values, X) for values in (y, weights / weights.sum(), offset))
        newton = Newton(engine, X, loss, data, float(self.alpha), 0.0 if self.fit_intercept else None)
        self._iterate(*newton.resumed(start, self.tol, **self._checkpoints))
        self.coef_, self.intercept_ = newton.parameters[:-1], float(newton.parameters[-1])
        return self

    def predict(self, X: Any, offset: Any = None) -> np.ndarray:
        """The expected value for each row."""
        check_is_fitted(self, "coef_")
        return LINKS[self._loss().link].mean(self._scores(self._matrix(X, reset=False), offset))

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The share of the deviance that is explained. For the gaussian family this is R²."""
        check_is_fitted(self, "coef_")
        X, loss = self._matrix(X, reset=False), self._loss()
        (y, weights), link = compute(self._targets(y, X), row_weights(sample_weight, X)), LINKS[loss.link]
        with np.errstate(all="ignore"):
            constant = np.full(len(y), link.score(np.average(y, weights=weights)))
            fitted, null = (weights @ loss.of(y, eta, link.mean(eta)) for eta in (self._scores(X, offset), constant))
            return float(1 - fitted / null) if null > 0 else float(fitted == 0)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.family != "gaussian"
        return tags

    def _scores(self, X: Any, offset: Any) -> np.ndarray:
        found = self._engine(self.optimize).compute(scores, X, self.coef_, np.asarray(self.intercept_))
        return found if offset is None else found + compute(self._offset(offset, X))[0]

    def _loss(self) -> Deviance:
        self._check_choice("family", POWERS)
        if self.link is not None:
            self._check_choice("link", ("auto", *LINKS))
        power: Any = POWERS[self.family]
        if self.family == "tweedie":
            self._check("power", -np.inf)
            if 0 < (power := self.power) < 1:
                raise ValueError(f"No tweedie distribution has a power between 0 and 1, as {power} is")
        usual = "logit" if power is None else "identity" if power <= 0 else "log"
        return Deviance(power, usual if self.link in ("auto", None) else str(self.link))

    def _targets(self, y: Any, X: Any) -> Any:
        y, power = per_row(y, "y", X), self._loss().power
        if power is None:
            outside, allowed = (y < 0) | (y > 1), "between 0 and 1"
        else:
            outside, allowed = ((y <= 0), "positive") if power >= 2 else ((y < 0) & (power > 0), "non-negative")
        if outside.any():
            first = compute(y[outside])[0][0]
            raise ValueError(f"y is out of the {self.family} family's range: it must be {allowed}, but has {first:g}")
        return y

    @staticmethod
    def _offset(offset: Any, X: Any) -> Any:
        return per_row_or_constant(offset, "offset", X, 0.0)

    def _first_intercept(self, loss: Deviance, y: Any, weights: Any, offset: Any) -> float:
        mean = np.float64(mean_of(y, weights))
        if loss.power is None and mean in (0, 1):
            raise ValueError(f"y has only one class: every label is {mean:g}")
        with np.errstate(all="ignore"):
            start = LINKS[loss.link].score(mean)
        if not np.isfinite(start):
            raise ValueError(f"The mean of y is {mean:g}, which is outside the range of the {loss.link} link")
        return float(start - mean_of(offset, weights))
