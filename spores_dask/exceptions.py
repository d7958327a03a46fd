"""The package's own warnings and errors."""

from typing import Any


class OptimizerWarning(UserWarning):
    """Warns that work was left to Dask because planning failed or is not possible, or the best plan is cause for
    concern."""


class CancellationWarning(UserWarning):
    """Warns that multiplying a difference out cost a result its digits, and computing it again as written is taking
    long."""


class AccuracyError(FloatingPointError):
    """Raised when a plan cannot give the right result for these values. `remedy` has the options under which another
    plan can."""

    def __init__(self, message: str, **remedy: Any) -> None:
        super().__init__(message)
        self.remedy = remedy


class NeedsOptimizerError(RuntimeError):
    """Raised where `spores.optimize` is false, for what stock Dask cannot do at all."""

    def __str__(self) -> str:
        return f"{self.args[0]}, but spores.optimize is false"


class TracingError(TypeError):
    """A loss or a loop's step did something that cannot be followed on Dask arrays."""


class PoorFitWarning(UserWarning):
    """A fit ended, but its result should not be relied on."""
