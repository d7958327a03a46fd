"""Textbook sparse linear algebra on Dask arrays, at hand-fused speed."""

from .api import compute, optimize, persist
from .explanation import equivalent, explain
from .report.plan import Plan
from .rewrite import OptimizerWarning
from .version import VERSION as __version__

__all__ = ["OptimizerWarning", "Plan", "__version__", "compute", "equivalent", "explain", "optimize", "persist"]
