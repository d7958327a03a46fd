"""The paper's comparison of match sampling and of extractors: planning time by phase, and each plan's run time."""

import itertools
import sys
from functools import partial

import dask

import spores_dask as sd
from spores_dask.bench.cases import CASES
from spores_dask.bench.data import SIZES, Operands
from spores_dask.cluster.timing import timed_median
from spores_dask.models.als import improve_rows

PHASES = ("saturation", "greedy", "ilp", "lowering")
d = Operands.generate(SIZES[sys.argv[1] if len(sys.argv) > 1 else "quick"])
arrays = {name: case.expression(d) for name, case in CASES.items() if case.suite == "expressions"}
half = improve_rows(d.X, d.U, d.V, 0.1, True, 10.0)
arrays["unrolled_als_sweep"] = improve_rows(d.X.T, d.V, half, 0.1, True, 10.0)
sd.explain(d.X @ d.V @ d.V.T @ d.V)  # imports egglog

print(f"{'ms':22} {'matches':7} {'extractor':9}", *(f"{heading:>10}" for heading in (*PHASES, "run")))
for (name, array), matching, extraction in itertools.product(arrays.items(), ("all", "sample"), ("greedy", "ilp")):
    with dask.config.set({"spores.matching": matching, "spores.extraction": extraction}):
        plan = sd.explain(array)
        run = f"{timed_median(partial(sd.compute, array), 5) * 1e3:.0f}" if plan.cost_after < 2 else "too slow"
    times = (f"{plan.planning_seconds.get(phase, 0) * 1e3:10.0f}" for phase in PHASES)
    print(f"{name:22} {matching:7} {extraction:9}", *times, f"{run:>10}", flush=True)
