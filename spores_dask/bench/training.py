"""Whole fits on a cluster: what an iteration costs there, how that scales, and Spark MLlib's ALS beside ours.

An iteration is the difference between a long and a short fit, so that loading and gathering count on neither side.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..cluster.connections import connected, current_client
from ..config import settings
from ..io.arrays import as_rows
from ..plan.machine import current_machine
from .cases import CASES, outcome
from .data import Operands, Size
from .meters import bytes_sent, metered

FITS = ("ALS", "PNMF", "GLM", "L2SVM", "MLR")
SCALINGS, WORKERS = ("strong", "weak"), (1, 2, 4)
_SHORT, _LONG, _REPEATS = 1, 5, 2
_SPARK = {"driver.host": "127.0.0.1", "driver.bindAddress": "127.0.0.1", "ui.enabled": "false", "driver.memory": "4g"}


def measure_fit(name: str, operands: Operands) -> dict[str, Any]:
    """Measures an iteration of a model's fit on the current cluster."""
    fit = CASES[name].fit
    assert fit is not None
    model, data = fit(operands)
    return _per_iteration(name, lambda count: outcome(model.set_params(max_iter=count), data))


def measure_scaling(scaling: str, workers: int, size: Size) -> dict[str, Any]:
    """Measures ALS on a local cluster of its own. In weak scaling the rows grow with the workers."""
    if scaling == "weak":
        size = size._replace(rows=size.rows * workers, entries=size.entries * workers)
    with connected("local", workers):
        return measure_fit("ALS", Operands.generate(size)) | {"name": f"ALS, {scaling} scaling"}


def has_spark() -> bool:
    return importlib.util.find_spec("pyspark") is not None


def measure_spark(operands: Operands) -> dict[str, Any]:
    """Measures Spark's ALS in local mode, with as many threads as we have. It solves each row exactly, so its sweep
    gains more."""
    import pandas
    from pyspark.ml.recommendation import ALS
    from pyspark.sql import SparkSession

    entries, threads = as_rows(operands.X).tocoo(), current_machine(settings()).threads
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    options = {**_SPARK, "ui.showConsoleProgress": "false", "sql.execution.arrow.pyspark.enabled": "true"}
    builder = SparkSession.builder.master(f"local[{threads}]")
    with builder.config(map={f"spark.{key}": value for key, value in options.items()}).getOrCreate() as spark:
        table = spark.createDataFrame(
            pandas.DataFrame({"user": entries.row, "item": entries.col, "rating": entries.data})
        )
        model = ALS(rank=operands.rank, regParam=0.3, numUserBlocks=2 * threads, numItemBlocks=2 * threads)
        table.cache()
        row = _per_iteration("Spark MLlib's ALS", lambda count: model.setMaxIter(count).fit(table).userFactors.count())
    return row | {"bytes_moved": None, "client_memory": None}


def _per_iteration(name: str, fit: Callable[[int], Any]) -> dict[str, Any]:
    def spent(count: int) -> tuple[float, int, int]:
        before = bytes_sent(current_client())
        _, seconds, measures = metered(lambda: fit(count), None)
        return seconds, bytes_sent(current_client()) - before, measures["peak_memory"]

    fit(_LONG)
    short, long = (min(spent(count) for _ in range(_REPEATS)) for count in (_SHORT, _LONG))
    seconds, moved = np.maximum(np.subtract(long, short)[:2] / (_LONG - _SHORT), 0).tolist()
    seconds = seconds or long[0] / _LONG  # an upper bound, where noise hides the difference
    threads = current_machine(settings()).threads
    return {"name": name, "threads": threads, "seconds": seconds, "bytes_moved": int(moved), "client_memory": long[2]}
