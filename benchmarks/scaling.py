"""The masked ALS gradient as the problem and the cluster grow."""

import itertools
from typing import Any

from spores_dask.bench.scaling import DIMENSIONS, FACTORS, measure_point
from spores_dask.cluster.connections import connected

from . import environment


@environment.follows_scenario
class Problem:
    params = (list(DIMENSIONS), list(FACTORS))
    param_names = ("dimension", "factor")

    def setup_cache(self) -> dict[Any, Any]:
        with connected(environment.TARGET):
            points = itertools.product(DIMENSIONS, FACTORS)
            return {point: measure_point(environment.SIZE, *point, environment.REPEATS) for point in points}

    def track_time(self, points: dict[Any, Any], dimension: str, factor: float) -> float:
        return points[dimension, factor]["seconds"]

    def track_peak_memory(self, points: dict[Any, Any], dimension: str, factor: float) -> float:
        return points[dimension, factor]["peak_memory"]

    track_time.unit, track_peak_memory.unit = "seconds", "bytes"  # type: ignore[attr-defined]


@environment.follows_scenario
class Workers:
    params = ([1, 2, 4],)
    param_names = ("workers",)
    unit = "seconds"

    def track_time(self, workers: int) -> float:
        with connected("local", workers):
            return measure_point(environment.SIZE, "entries", 1, environment.REPEATS)["seconds"]
