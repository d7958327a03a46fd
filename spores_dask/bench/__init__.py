"""The same source on stock Dask and through the optimizer, for asv and for `spores-dask bench`."""

from .cases import benchmark, benchmark_on

__all__ = ["benchmark", "benchmark_on"]
