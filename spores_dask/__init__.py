"""Textbook sparse linear algebra on Dask arrays, at hand-fused speed."""

import importlib
from typing import TYPE_CHECKING

from . import hook as _hook
from .compat.patches import apply_patches as _apply_patches
from .exceptions import OptimizerWarning
from .hook import enabled
from .version import VERSION as __version__

if TYPE_CHECKING:
    from .api import compute, optimize, persist
    from .calibration import calibrate
    from .explanation import check, equivalent, explain
    from .io.arrays import asarray
    from .io.files import read_matrix, read_svmlight, read_triplets
    from .lift.placeholders import TracingError
    from .report.plan import Plan
    from .runtime.digits import CancellationWarning
    from .tracing import function

# These are imported when they are first used, so that a worker loads only what its tasks need.
_MODULES = {
    "api": ("compute", "optimize", "persist"),
    "calibration": ("calibrate",),
    "explanation": ("check", "equivalent", "explain"),
    "io.arrays": ("asarray",),
    "io.files": ("read_matrix", "read_svmlight", "read_triplets"),
    "lift.placeholders": ("TracingError",),
    "report.plan": ("Plan",),
    "runtime.digits": ("CancellationWarning",),
    "tracing": ("function",),
}

# All that importing changes in other libraries. docs/pipelines.md says why.
_hook.install()
_apply_patches()


def __getattr__(name: str) -> object:
    if name in ("models", "bench"):
        return importlib.import_module(f".{name}", __name__)
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f".{module}", __name__), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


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
