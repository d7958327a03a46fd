"""Predicts seconds: the machine, the work of each operator, and what stock Dask would take."""
