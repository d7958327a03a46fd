"""Textbook sparse linear algebra on Dask arrays, at hand-fused speed."""

import importlib

from . import hook as _hook
from .api import compute, optimize, persist
from .calibration import calibrate
from .explanation import check, equivalent, explain
from .hook import enabled
from .io import concatenation as _concatenation
from .io.arrays import asarray
from .io.files import read_matrix, read_svmlight, read_triplets
from .lift.placeholders import TracingError
from .report.plan import Plan
from .rewrite import OptimizerWarning
from .runtime import sparse_cache as _sparse_cache
from .runtime import transfer as _transfer
from .runtime.digits import CancellationWarning
from .tracing import function
from .version import VERSION as __version__

# All that importing changes in other libraries. docs/pipelines.md says why.
_hook.install()
_concatenation.allow_mixed_concatenation()
_transfer.keep_fill_values()
_sparse_cache.cache_sparse_functions()


def __getattr__(name: str) -> object:
    if name not in ("models", "bench"):  # which are slow to import, and so wait until they are wanted
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f".{name}", __name__)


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
