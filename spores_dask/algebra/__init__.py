"""Arrays as relations over indices. Nothing here knows Dask, egglog or numba."""
