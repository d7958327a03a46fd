"""Textbook sparse linear algebra on Dask arrays, at hand-fused speed."""

import importlib
from typing import TYPE_CHECKING

from .api.enabled import enabled
from .api.enabled import install as _install_hook
from .compat.patches import apply_patches as _apply_patches
from .exceptions import AccuracyError, CancellationWarning, OptimizerWarning, PoorFitWarning, TracingError
from .version import VERSION as __version__

if TYPE_CHECKING:
    from .api.calibration import calibrate as calibrate
    from .api.compute import compute as compute
    from .api.compute import optimize as optimize
    from .api.compute import persist as persist
    from .api.explanation import check as check
    from .api.explanation import equivalent as equivalent
    from .api.explanation import explain as explain
    from .cluster.connections import connect as connect
    from .io.arrays import asarray as asarray
    from .io.files import read_matrix as read_matrix
    from .io.files import read_svmlight as read_svmlight
    from .io.files import read_triplets as read_triplets
    from .io.writing import write_matrix as write_matrix
    from .report.plan import Plan as Plan
    from .solvers.minimizing import minimize as minimize
    from .trace.decorator import function as function
    from .trace.gradients import grad as grad
    from .trace.gradients import value_and_grad as value_and_grad
    from .trace.iteration import iterate as iterate

# These are imported when they are first used, so that a worker loads only what its tasks need.
_MODULES = {
    "api.calibration": ("calibrate",),
    "api.compute": ("compute", "optimize", "persist"),
    "api.explanation": ("check", "equivalent", "explain"),
    "cluster.connections": ("connect",),
    "trace.gradients": ("grad", "value_and_grad"),
    "solvers.minimizing": ("minimize",),
    "io.arrays": ("asarray",),
    "io.files": ("read_matrix", "read_svmlight", "read_triplets"),
    "io.writing": ("write_matrix",),
    "trace.iteration": ("iterate",),
    "report.plan": ("Plan",),
    "trace.decorator": ("function",),
}
__all__ = [
    "AccuracyError",
    "CancellationWarning",
    "OptimizerWarning",
    "PoorFitWarning",
    "TracingError",
    "__version__",
    "enabled",
]
__all__ += [name for names in _MODULES.values() for name in names]

# All that importing changes in other libraries. docs/pipelines.md says why.
_install_hook()
_apply_patches()


def __getattr__(name: str) -> object:
    if name in ("models", "evaluation", "bench"):
        return importlib.import_module(f".{name}", __name__)
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(f".{module}", __name__), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
