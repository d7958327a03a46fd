"""Step 1: from the layers of a Dask graph to programs. To lift another spelling, add a reader to `survey`."""
