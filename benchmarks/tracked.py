"""Each benchmark's own series, as `spores-dask bench --init` sets them up in a user's repository."""

from pathlib import Path

from spores_dask.bench.cases import BUILT_IN
from spores_dask.bench.tracking import Scenario, suites

globals().update(suites(Path(__file__).parent, Scenario(size="small"), names=[*BUILT_IN, "custom"]))
