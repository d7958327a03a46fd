"""asv's suites. `tracked` has the benchmarks of `spores_dask.bench`. The others are long, and run when asked for."""

import dask

# A series that times planning would else read an earlier run's plans. `first_calls` has processes of its own.
dask.config.set({"spores.plan-cache": 0})
