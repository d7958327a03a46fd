"""Warnings that every step of the pipeline may give."""


class OptimizerWarning(UserWarning):
    """Work was left to Dask because planning failed or is not possible, or no plan fits in memory."""
