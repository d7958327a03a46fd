"""Textbook sparse linear algebra on Dask arrays, at hand-fused speed."""

from .api import compute, optimize, persist
from .explanation import equivalent, explain
from .hook import enabled
from .io.arrays import asarray
from .lift.placeholders import TracingError
from .report.plan import Plan
from .rewrite import OptimizerWarning
from .tracing import function
from .version import VERSION as __version__

__all__ = [
    "OptimizerWarning",
    "Plan",
    "TracingError",
    "__version__",
    "asarray",
    "enabled",
    "function",
    "compute",
    "equivalent",
    "explain",
    "optimize",
    "persist",
]
