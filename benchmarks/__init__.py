"""asv suites. What they measure is defined in `spores_dask.bench`, which `spores-dask bench` runs too."""

import dask

# A series that times planning would else read an earlier run's plans. `first_calls` has processes of its own.
dask.config.set({"spores.plan-cache": 0})
