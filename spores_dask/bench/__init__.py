"""Benchmarks that run the same source on stock Dask and through the optimizer. asv and `spores-dask bench` share them."""

from .cases import benchmark

__all__ = ["benchmark"]
