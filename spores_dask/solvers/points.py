"""What a linear model's solver knows of the objective at some parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..execute.remote.arrays import read
from .preconditioners import Preconditioner
from .vectors import is_remote


@dataclass(frozen=True)
class NewtonPoint:
    parameters: Any
    value: Any
    gradient: Any
    state: Any  # of the rows, or None if the curvature was not measured here. The preconditioner is then an older one.
    preconditioner: Preconditioner
    smooth_gradient: Any  # without an L1 penalty's part
    constrain: Callable[[Any], Any]  # the loss's
    signs: Any = 1  # that an L1 penalty holds the coefficients to. Those with 0 stay at zero.

    @cached_property
    def is_in_domain(self) -> Any:
        return np.isfinite(self.value) & np.isfinite(self.gradient).all()

    @cached_property
    def size(self) -> Any:
        """Twice the gain that the preconditioner predicts."""
        if self.preconditioner.blocks:
            return np.vdot(self.gradient, self.precondition(self.gradient))
        return self.preconditioner.size(self.gradient, self.signs != 0)

    @cached_property
    def steepness(self) -> Any:
        """The square of the gradient by the coefficients, once the intercept is at its best."""
        return np.vdot(centred := self.preconditioner.centred(self.gradient), centred)

    def precondition(self, residual: Any, free: Any = None) -> Any:
        free = self.signs != 0 if free is None else free
        return self.constrain(self.preconditioner.solve(self.constrain(residual), free))

    def recorded(self) -> "NewtonPoint":
        """The point. If it is remote, the numbers that describe it are computed in the same graph."""
        if is_remote(self.gradient):
            _ = self.is_in_domain, self.size, self.steepness
        return self

    def gathered(self) -> "NewtonPoint":
        """The point with all but its state on the client."""
        if not is_remote(self.gradient):
            return self
        value, signs = read(self.value, self.signs)
        parameters, gradient, smooth = map(np.asarray, (self.parameters, self.gradient, self.smooth_gradient))
        known = self.preconditioner.gathered()
        return NewtonPoint(parameters, value, gradient, self.state, known, smooth, self.constrain, signs)
