"""The losses of the linear models, as array algebra on each row's scores.

Their slopes are written out, since the same source runs on stock Dask, which cannot derive them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import Array
from scipy import special

from ..solvers.runners import tiny

_TINY = 1e-300
_LEAST_EXPONENT = -745  # whose exponential is above 0


class Link(NamedTuple):
    """Functions of NumPy or Dask arrays."""

    score: Callable[[Any], Any]  # of a mean
    mean: Callable[[Any], Any]  # of a score
    slope: Callable[[Any, Any], Any]  # of the mean, given the score and the mean
    complement: Callable[[Any], Any] | None = None  # 1 - mean, without rounding to 0


LINKS = {
    "identity": Link(lambda mu: mu, lambda eta: eta, lambda eta, mu: 1.0),
    "log": Link(np.log, np.exp, lambda eta, mu: mu),
    "sqrt": Link(np.sqrt, np.square, lambda eta, mu: 2 * eta),
    "inverse": Link(lambda mu: 1 / mu, lambda eta: 1 / eta, lambda eta, mu: -(mu**2)),
    "inverse_squared": Link(lambda mu: mu**-2.0, lambda eta: 1 / np.sqrt(eta), lambda eta, mu: -(mu**3) / 2),
    "logit": Link(
        special.logit,
        special.expit,
        lambda eta, mu: mu * special.expit(-eta),
        lambda eta: special.expit(-eta),
    ),
    "probit": Link(
        special.ndtri,
        special.ndtr,
        lambda eta, mu: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi),
        lambda eta: special.ndtr(-eta),
    ),
    "cloglog": Link(
        lambda mu: np.log(-np.log1p(-mu)),
        lambda eta: -np.expm1(-np.exp(eta)),
        lambda eta, mu: np.exp(eta - np.exp(eta)),
        lambda eta: np.exp(-np.exp(eta)),
    ),
}


class Tail(NamedTuple):
    """Beyond these scores a mean, or its complement, would soon round to 0. Its logarithm follows an asymptote."""

    low: float
    high: float
    loss: Callable[[Any], Any] = abs  # minus that logarithm, up to a constant
    slope: Callable[[Any], Any] = np.sign


_TAILS = {
    "log": Tail(-300, np.inf),
    "logit": Tail(-300, 300),
    "probit": Tail(-35, 35, lambda eta: (eta**2 + np.log(2 + eta**2)) / 2, lambda eta: eta + eta / (2 + eta**2)),
    "cloglog": Tail(
        -300,
        6,
        lambda eta: np.where(eta < 0, -eta, np.exp(np.minimum(eta, 600))),
        lambda eta: np.where(eta < 0, -1, np.exp(np.minimum(eta, 600))),
    ),
}


def _times_log(y: Any, mu: Any) -> Any:
    """`y * log(y / mu)`, which is 0 where y is. Unlike `xlogy`, this runs in a vectorized kernel."""
    return y * np.log(np.maximum(y / mu, _TINY))


class _Separable:
    """A loss in which each score has a term of its own."""

    @property
    def is_quadratic(self) -> bool:
        return False

    def curve(self, state: Array, change: Array) -> Array:
        return state * change

    def diagonal(self, state: Array) -> Array:
        return state

    def constrain(self, step: np.ndarray) -> np.ndarray:
        return step


@dataclass(frozen=True)
class Deviance(_Separable):
    """Half the deviance, with Fisher's expected curvature. The variance is `mean ** power`, or binomial for None.

    With a `theta` and a power of 1, it is the negative binomial's: `mean + theta * mean**2`.
    """

    power: float | None
    link: str

    @property
    def is_quadratic(self) -> bool:
        return self.power == 0 and self.link == "identity"

    def terms(self, scores: Array, *data: Any) -> tuple[Array, Array, Array, Array]:
        y, weight, offset, theta = data
        eta = scores + offset
        if (self.power, self.link) == (1, "log") and theta is None:  # the commonest, in a third of the operations
            low = _TAILS["log"].low
            curvature = mu = np.exp(np.maximum(eta, low))
            loss, by_score = _times_log(y, mu) - y + mu + y * np.maximum(low - eta, 0), mu - y
        elif (tail := _TAILS.get(self.link)) and (self.power is None or 1 <= self.power < 2):
            inner = np.minimum(np.maximum(eta, tail.low), tail.high)
            curvature, loss, by_score = self._rows(y, inner, theta)
            missed = np.where(eta < inner, y, 1 - y)  # the part of y that the mean all but rules out
            loss = np.where(eta == inner, loss, loss + missed * (tail.loss(eta) - tail.loss(inner)))
            by_score = np.where(eta == inner, by_score, by_score + missed * (tail.slope(eta) - tail.slope(inner)))
        else:
            curvature, loss, by_score = self._rows(y, eta, theta)
        # A row without weight may have a mean that is out of range.
        curvature, loss, by_score = (np.where(weight > 0, weight * term, 0) for term in (curvature, loss, by_score))
        return curvature, loss.sum(), by_score, curvature

    def _rows(self, y: Array, eta: Array, theta: Any) -> tuple[Array, Array, Array]:
        """Each row's curvature, loss and slope."""
        mu = LINKS[self.link].mean(eta)
        slope = LINKS[self.link].slope(eta, mu)
        gain = slope / self._variance(eta, mu, theta)
        return gain * slope, self.of(y, eta, mu, theta), gain * (mu - y)

    def bounds(self, inside: float) -> tuple[float, float]:
        """The bounds of the scores whose means are within the family's range, on the side of this score."""
        if self.power == 0 and self.link not in ("inverse", "inverse_squared"):
            return -np.inf, np.inf
        highest = 1 if self.power is None or LINKS[self.link].complement else np.inf
        with np.errstate(all="ignore"):
            low, high = sorted(LINKS[self.link].score(np.array([0.0, highest])))
        return (low, high) if inside > low else (-high, -low)

    def of(self, y: Any, eta: Any, mu: Any, theta: Any = None) -> Any:
        """Half the deviance of each row. It is infinite where the mean is outside the family's range.

        A mean that is compared has to be rounded as NumPy would, and so leaves the kernel. Hence the usual links are
        judged by the score, or not at all.
        """
        p = self.power
        if p == 0:
            return (y - mu) ** 2 / 2
        if p is None:
            rest = self._complement(eta, mu)
            half = _times_log(y, np.maximum(mu, _TINY)) + _times_log(1 - y, np.maximum(rest, _TINY))
            return half if LINKS[self.link].complement else np.where((mu >= 0) & (rest >= 0), half, np.inf)
        if theta is not None:
            half = _times_log(y, mu) - (y + 1 / theta) * np.log1p(theta * (y - mu) / (1 + theta * mu))
        elif p == 1:
            half = _times_log(y, mu) - y + mu
        elif p == 2:
            half = np.log(mu / y) + y / mu - 1
        else:
            half = (
                np.maximum(y, 0) ** (2 - p) / ((1 - p) * (2 - p))
                - y * mu ** (1 - p) / (1 - p)
                + mu ** (2 - p) / (2 - p)
            )
        return np.where(eta > _LEAST_EXPONENT if self.link == "log" else mu > 0, half, np.inf)

    def _complement(self, eta: Any, mu: Any) -> Any:
        complement = LINKS[self.link].complement
        return complement(eta) if complement else 1 - mu

    def _variance(self, eta: Array, mu: Array, theta: Any) -> Any:
        if self.power is None:
            return np.maximum(mu * self._complement(eta, mu), _TINY)
        return mu**self.power if theta is None else mu + theta * mu**2


@dataclass(frozen=True)
class IntervalDistance(_Separable):
    """Half the squared distance of each score from an interval."""

    def terms(self, scores: Array, *data: Any) -> tuple[Array, Array, Array, Array]:
        weight, offset, low, high = data
        beyond = (eta := scores + offset) - np.minimum(np.maximum(eta, low), high)
        curvature = weight * (beyond != 0)
        return curvature, (weight * beyond**2).sum() / 2, weight * beyond, curvature


@dataclass(frozen=True)
class SquaredHinge(_Separable):
    """The squared hinge loss. With several columns of scores, each class stands against the rest."""

    def terms(self, scores: Array, *data: Any) -> tuple[Array, Array, Array, Array]:
        labels, classes, weight, among_the_rest = data
        if scores.ndim == 2:
            labels, weight = labels[:, None], weight[:, None]
        if among_the_rest is not None:
            weight = np.where(labels == classes, weight, among_the_rest[:, None])
        sign = np.where(labels == classes, 1.0, -1.0)
        shortfall, curvature = da.maximum(1 - sign * scores, 0), 2 * weight * (sign * scores < 1)
        return curvature, (weight * shortfall**2).sum(), -2 * weight * sign * shortfall, curvature


@dataclass(frozen=True)
class Softmax:
    is_quadratic = False

    def terms(self, scores: Array, *data: Any) -> tuple[Array, Array, Array, Array]:
        labels, classes, weight = data
        Y, weight = labels[:, None] == classes, weight[:, None]
        shifted = scores - scores.max(axis=1, keepdims=True)
        odds = da.exp(shifted)
        total = odds.sum(axis=1, keepdims=True)
        P, loss = odds / total, da.log(total) - (Y * shifted).sum(axis=1, keepdims=True)
        return weight * P, (weight * loss).sum(), weight * (P - Y), weight * P * (1 - P)

    def curve(self, state: Array, change: Array) -> Array:
        Q = state * change
        return Q - state * (Q.sum(axis=1, keepdims=True) / da.maximum(state.sum(axis=1, keepdims=True), tiny(state)))

    def diagonal(self, state: Array) -> Array:
        return state * (1 - state / da.maximum(state.sum(axis=1, keepdims=True), tiny(state)))

    def constrain(self, step: np.ndarray) -> np.ndarray:
        return step - step.mean(axis=-1, keepdims=True)
