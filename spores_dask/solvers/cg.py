"""Conjugate gradients, on any vectors that can be added and scaled."""

import itertools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .vectors import is_remote

_MOST_AHEAD = 8  # steps in one graph. Each holds its vectors until the graph's numbers have been read.
_CAUTION = 0.8  # the share of the predicted steps that is sent, since one too many costs more than a further graph


class ConjugateGradients:
    """The recurrence that solves `A @ x = b`, from an `x` whose `residual` is `b - A @ x`.

    The caller multiplies `direction` by A, and decides how far to go and when to stop. Nothing here branches on a
    value, so it can be traced. With a `dot` of each row alone, every row is a problem of its own.
    """

    def __init__(
        self,
        x: Any,
        residual: Any,
        dot: Callable[[Any, Any], Any] = np.vdot,
        precondition: Callable[[Any], Any] = lambda residual: residual,
        divide: Callable[[Any, Any], Any] = operator.truediv,
    ) -> None:
        self._dot, self._precondition, self._divide = dot, precondition, divide
        self._start(x, residual)

    def _start(self, x: Any, residual: Any) -> None:
        self.x, self.residual, self.direction = x, residual, self._precondition(residual)
        self.size = self._dot(residual, self.direction)  # the residual's square, in the preconditioner's metric

    def advance(self, length: Any, curved: Any) -> None:
        """Moves by `length` times the direction, whose product with A is `curved`, and finds the next direction."""
        direction, size = self.direction, self.size
        self._start(self.x + length * direction, self.residual - length * curved)
        self.direction = self.direction + self._divide(self.size, size) * direction


def quotient(a: Any, b: Any) -> Any:
    """`a / b`, or 0 unless b is positive. With it, steps that are taken past the end of a solve stay finite."""
    if isinstance(b, float):  # for which NumPy's `where` takes far longer
        return a / (b if b > 0 else math.inf)
    return a / np.where(b > 0, b, np.inf)


class Pace:
    """Predicts how many more steps a solve takes, from how fast it and the one before it have converged."""

    def __init__(self) -> None:
        self._rate, self._longest = 0.0, 1  # the logarithm of a step's factor on the size, and the steps of a solve

    def ahead(self, steps: Iterator[Any], first: Any, enough: Any, may_break: bool = False) -> Iterator[Any]:
        """The steps of a solve from the size `first`. Each is a tuple that begins with the size after it.

        On a cluster, those that it will probably take to reach `enough` are recorded together, and so go into one
        graph. The caller may still stop after any of them. If it `may_break` off anywhere, few are risked at first.
        """
        size, count = first, 0
        for step in steps:
            recorded = deque([step])
            if is_remote(step[0]):
                wanted = self._steps_left(size, enough)
                recorded.extend(itertools.islice(steps, (min(wanted, count + 1) if may_break else wanted) - 1))
            while recorded:
                step = recorded.popleft()
                size, count = step[0], count + 1
                if is_remote(size) and size > 0 and first > 0:
                    self._rate, self._longest = (math.log(size) - math.log(first)) / count, max(self._longest, count)
                yield step

    def _steps_left(self, size: Any, enough: Any) -> int:
        most = min(_MOST_AHEAD, 2 * self._longest)
        if not (self._rate < 0 < enough < size < math.inf):
            return min(most, self._longest)
        return max(1, min(most, round(_CAUTION * (math.log(enough) - math.log(size)) / self._rate)))
