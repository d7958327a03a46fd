"""asv suites. What they measure is defined in `spores_dask.bench`, which `spores-dask bench` runs too."""
