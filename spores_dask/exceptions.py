"""The package's own warnings and errors."""


class OptimizerWarning(UserWarning):
    """Work was left to Dask because planning failed or is not possible, or the best plan is cause for concern."""


class CancellationWarning(UserWarning):
    """Multiplying a difference out cost the result most of its digits, and recomputing it would take too long."""


class TracingError(TypeError):
    """A traced function did something that cannot be repeated without running it."""


class PoorFitWarning(UserWarning):
    """A fit ended, but its result should not be relied on."""
