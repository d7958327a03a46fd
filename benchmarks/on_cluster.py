"""Whole fits on a cluster, and the algebra that is chosen for one. `python -m benchmarks.on_cluster` prints both."""

from typing import Any

import dask
import dask.array as da
import scipy.sparse

import spores_dask as sd
from spores_dask.api.checking import relative_error
from spores_dask.bench import training
from spores_dask.bench.data import settled
from spores_dask.cluster.connections import connected
from spores_dask.cluster.timing import timed_in_turns
from spores_dask.runtime.chunks import to_numpy

from . import environment

_TARGET = "local" if environment.TARGET == "threads" else environment.TARGET
# The columns' factors are `V @ B`, from a few features. One machine multiplies that out first, as the shorter product.
FOR_PARTITIONS = {
    "loss": "((X != 0) * (U @ (V @ B).T - X) ** 2).sum()",
    "scores": "((X != 0) * da.exp(-U @ (V @ B).T)).sum(axis=1).max()",
    "likelihood": "(X * da.log(U @ (V @ B).T)).sum()",
    "gradient": "(((X != 0) * (U @ (V @ B).T - X)) @ V).T @ U",
}


@environment.follows_scenario
class Fits:
    params, param_names = (list(training.FITS),), ("model",)

    def setup_cache(self) -> dict[str, Any]:
        with connected(_TARGET):
            operands = environment.operands(for_stock=False)
            return {name: training.measure_fit(name, operands) for name in training.FITS}

    def track_iteration(self, rows: dict[str, Any], name: str) -> float:
        return rows[name]["seconds"]

    def track_bytes_moved(self, rows: dict[str, Any], name: str) -> float:
        return rows[name]["bytes_moved"]

    def track_client_memory(self, rows: dict[str, Any], name: str) -> float:
        return rows[name]["client_memory"]

    track_iteration.unit = "seconds"  # type: ignore[attr-defined]
    track_bytes_moved.unit = track_client_memory.unit = "bytes"  # type: ignore[attr-defined]


@environment.follows_scenario
class Scaling:
    params, param_names, unit = (list(training.SCALINGS), list(training.WORKERS)), ("scaling", "workers"), "seconds"

    def track_sweep(self, scaling: str, workers: int) -> float:
        return training.measure_scaling(scaling, workers, environment.SIZE)["seconds"]


@environment.follows_scenario
class Spark:
    unit = "times"

    def setup(self) -> None:
        if not training.has_spark():
            raise NotImplementedError("pyspark is not installed")  # which asv takes for a skip

    def track_sweep_over_ours(self) -> float:
        with connected(_TARGET):
            operands = environment.operands(for_stock=False)
            return training.measure_spark(operands)["seconds"] / training.measure_fit("ALS", operands)["seconds"]


@environment.follows_scenario
class ForPartitions:
    """The time of the plan whose form is chosen as for one machine, over that of the one chosen with its shardings."""

    params, param_names, unit = (list(FOR_PARTITIONS),), ("expression",), "times"

    def track_gain(self, name: str) -> float:
        with connected(_TARGET):
            m, n, random = 400_000, 100_000, da.random.default_rng(0)
            X = sd.asarray(scipy.sparse.random_array((m, n), density=1e-5, rng=0), (m // 4, n))
            factors = (
                random.random((rows, k), chunks=(max(k, rows // 4), k)) for rows, k in ((m, 64), (n, 8), (8, 64))
            )
            array = eval(FOR_PARTITIONS[name], {"da": da, **dict(zip("XUVB", settled(X, *factors), strict=True))})

            def run(for_partitions: bool) -> Any:
                with dask.config.set({} if for_partitions else {"spores.ilp-time-limit": 0}):
                    return to_numpy(sd.compute(array)[0])

            if relative_error(run(True), run(False)) > 1e-9:
                raise AssertionError(f"the two plans for {name} differ")
            seconds = timed_in_turns({"with": lambda: run(True), "without": lambda: run(False)}, 7)
            return seconds["without"] / seconds["with"]


if __name__ == "__main__":
    for name in FOR_PARTITIONS:
        print(f"{name:10} {ForPartitions().track_gain(name):.2f} times as fast for the partitions", flush=True)
    print(*Fits().setup_cache().values(), sep="\n")
