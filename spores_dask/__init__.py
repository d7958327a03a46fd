"""Textbook sparse linear algebra on Dask arrays, at hand-fused speed."""

from .api import compute, optimize, persist
from .version import VERSION as __version__

__all__ = ["__version__", "compute", "optimize", "persist"]
