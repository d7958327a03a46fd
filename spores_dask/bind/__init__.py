"""Step 4: ties jobs to the keys of actual arrays, which makes them layers of a Dask graph."""
