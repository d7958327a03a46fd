"""Textbook sparse linear algebra on Dask arrays, at hand-fused speed."""

import importlib

from .api import compute, optimize, persist
from .calibration import calibrate
from .explanation import check, equivalent, explain
from .hook import enabled
from .io.arrays import asarray
from .io.files import read_matrix, read_svmlight, read_triplets
from .lift.placeholders import TracingError
from .report.plan import Plan
from .rewrite import OptimizerWarning
from .runtime.cancellation import CancellationWarning
from .tracing import function
from .version import VERSION as __version__


def __getattr__(name: str) -> object:
    if name != "models":  # which imports scikit-learn, and so waits until it is wanted
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(".models", __name__)


__all__ = [
    "CancellationWarning",
    "OptimizerWarning",
    "Plan",
    "TracingError",
    "__version__",
    "asarray",
    "calibrate",
    "check",
    "compute",
    "enabled",
    "equivalent",
    "explain",
    "function",
    "optimize",
    "persist",
    "read_matrix",
    "read_svmlight",
    "read_triplets",
]
