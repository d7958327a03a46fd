"""Writes numba source for stages that share one loop over rows."""
