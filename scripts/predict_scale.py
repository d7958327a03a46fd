"""What the cost model predicts for the masked ALS gradient on a billion entries. Nothing is computed."""

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes

from spores_dask.algebra.inputs import Input
from spores_dask.config import settings
from spores_dask.cost.machine import current_machine
from spores_dask.rewrite import Rewriting

ROWS, COLS, ENTRIES, RANK, CHUNKS = 10_240_000, 1_000_000, 10**9, 20, 2048
graph = HighLevelGraph({"X": {}}, {"X": set()})
X = da.Array(graph, "X", (ROWS // CHUNKS, COLS), shape=(ROWS, COLS), meta=np.empty((0, 0)))
U, V = (
    da.random.random((ROWS, RANK), chunks=(ROWS // 256, RANK)),
    da.random.random((COLS, RANK), chunks=(COLS // 8, RANK)),
)
gradient = ((X != 0) * (U @ V.T - X)) @ V + 0.1 * U
known = {
    a.name: Input(a.chunks, (0, 1), "float64", (ENTRIES // CHUNKS,) * CHUNKS if a is X else None, "cluster")
    for a in (X, U, V)
}

print(
    "| Workers | Seconds | Tasks | Moved | Arithmetic, s | Traffic, s | Scheduler, s |\n|---|---|---|---|---|---|---|"
)
for workers in (8, 64, 512):
    with dask.config.set({"spores.machine": {"workers": workers, "threads": 4 * workers, "task-memory": 4e9}}):
        machine = current_machine(settings())
        solution = Rewriting(gradient.dask, [gradient.name], settings(), machine, known=known).parts[0].solution
    schedule, tasks = solution.schedule, len(solution.templates)
    arithmetic = sum(
        step.seconds / min(machine.threads, cut.tasks)
        for g, cut in schedule.groups
        for step in map(schedule.pipeline.steps.__getitem__, g)
    )
    traffic = sum(cut.moved * machine.byte / min(workers, cut.tasks) for _, cut in schedule.groups)
    print(
        f"| {workers} | {schedule.seconds:.2f} | {tasks} | {format_bytes(int(schedule.moved))} |",
        f"{arithmetic:.2f} | {traffic:.2f} | {tasks * machine.task:.2f} |",
    )
