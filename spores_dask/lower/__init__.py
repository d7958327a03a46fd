"""Turns stages into Dask tasks: groups that run together, their cuts, and the graph."""
