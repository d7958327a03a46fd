"""The `spores-dask` command."""
