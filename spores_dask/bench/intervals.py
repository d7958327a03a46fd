"""Confidence intervals for the ratio of two times: Yuen's, from the trimmed means of the samples' logarithms."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import scipy.special

CONFIDENCE = 0.99
_TRIMMED = 0.15  # of the samples at each end, where those lie that something else disturbed
Trend = Literal["slower", "faster", "no slower", "undecided"]


class Interval(NamedTuple):
    """The new time over the old, and its bounds."""

    ratio: float
    low: float
    high: float

    def trend(self, threshold: float) -> Trend:
        """Whether the time has changed by more than the threshold. A true change of just that size could never be
        decided, so "no slower" only has to rule out twice the threshold."""
        if self.low > 1 + threshold:
            return "slower"
        if self.high < 1 / (1 + threshold):
            return "faster"
        return "no slower" if self.high <= 1 + 2 * threshold else "undecided"

    def __str__(self) -> str:
        return f"{self.ratio:.2f}" + (f" ({self.low:.2f} to {self.high:.2f})" if self.high < math.inf else "")


def paired(old: Sequence[float], new: Sequence[float]) -> Interval:
    """The interval from samples that were taken in turns, so that a drift of the machine cancels in each pair."""
    return _interval(_trimmed_mean(np.log(new) - np.log(old)))


def unpaired(old: Sequence[float], new: Sequence[float]) -> Interval:
    return _interval(_trimmed_mean(-np.log(old)), _trimmed_mean(np.log(new)))


def by_majority(intervals: Sequence[Interval]) -> Interval:
    """The bounds that most of the intervals keep within. Of two, that is both."""
    ratios, lows, highs = zip(*intervals, strict=True)
    return Interval(statistics.median(ratios), statistics.median_low(lows), statistics.median_high(highs))


class _Mean(NamedTuple):
    value: float
    variance: float
    freedom: int  # its degrees


def _trimmed_mean(values: np.ndarray) -> _Mean:
    count, cut = len(values), int(_TRIMMED * len(values))
    kept = np.sort(values)[cut : count - cut]
    if len(kept) == 1:
        return _Mean(float(kept[0]), math.inf, 0)
    winsorized = np.clip(values, kept[0], kept[-1])
    return _Mean(float(kept.mean()), float(count * winsorized.var() / len(kept) / (len(kept) - 1)), len(kept) - 1)


def _interval(*terms: _Mean) -> Interval:
    """The interval for the exponential of a sum of independent means, with Welch's degrees of freedom."""
    ratio, variance = math.exp(sum(term.value for term in terms)), sum(term.variance for term in terms)
    if variance == math.inf:
        return Interval(ratio, 0, math.inf)
    if variance < 1e-24:
        return Interval(ratio, ratio, ratio)
    freedom = variance**2 / sum(term.variance**2 / term.freedom for term in terms)
    factor = math.exp(min(scipy.special.stdtrit(freedom, (1 + CONFIDENCE) / 2) * math.sqrt(variance), 100))
    return Interval(ratio, ratio / factor, ratio * factor)
