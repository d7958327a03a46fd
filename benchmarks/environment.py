"""The choices of a run, which asv can only pass as environment variables."""

import os
from typing import Any

from spores_dask.bench.cases import CASES, Case
from spores_dask.bench.data import SIZES, Operands
from spores_dask.bench.own import include

SIZE_NAME = os.environ.get("SPORES_BENCH_SIZE", "quick")
if SIZE_NAME not in SIZES:
    raise ValueError(f"SPORES_BENCH_SIZE must be one of {', '.join(SIZES)}, not {SIZE_NAME!r}")
RANK = int(os.environ.get("SPORES_BENCH_RANK", SIZES[SIZE_NAME].rank))
SIZE = SIZES[SIZE_NAME]._replace(rank=RANK)
TARGET = os.environ.get("SPORES_BENCH_SCHEDULER", "threads")
DATA = os.environ.get("SPORES_BENCH_DATA")
REPEATS = 3

for path in filter(None, os.environ.get("SPORES_BENCH_INCLUDE", "").split(os.pathsep)):
    include(path)


def operands(for_stock: bool = True) -> Operands:
    return Operands.read(DATA, RANK, for_stock) if DATA else Operands.generate(SIZE)


def operands_of(case: Case) -> Any:
    return case.source.operands() if case.source else operands()


def names(*suites: str) -> list[str]:
    return [name for name, case in CASES.items() if case.suite in suites]
