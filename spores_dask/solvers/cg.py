"""Conjugate gradients, on any vectors that can be added and scaled."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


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
        self.restart(x, residual)

    def restart(self, x: Any, residual: Any) -> None:
        """Goes on from another point, and forgets the earlier directions."""
        self.x, self.residual, self.direction = x, residual, self._precondition(residual)
        self.size = self._dot(residual, self.direction)  # the residual's square, in the preconditioner's metric

    def advance(self, length: Any, curved: Any) -> None:
        """Moves by `length` times the direction, whose product with A is `curved`, and finds the next direction."""
        direction, size = self.direction, self.size
        self.restart(self.x + length * direction, self.residual - length * curved)
        self.direction = self.direction + self._divide(self.size, size) * direction
