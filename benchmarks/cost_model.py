"""The cost model beside measured times, and what it predicts for a billion entries.

`python -m benchmarks.cost_model PLOT.png` draws predicted against measured time.
"""

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from matplotlib.figure import Figure

import spores_dask as sd
from spores_dask.bench.cases import CASES
from spores_dask.bench.data import Operands
from spores_dask.cluster.connections import connected
from spores_dask.cluster.timing import timed_in_turns
from spores_dask.config import settings
from spores_dask.execute.placeholders import placeholder
from spores_dask.execute.rewriting import Rewriting, solve
from spores_dask.ir.inputs import Input, Output
from spores_dask.ir.loops import Loop
from spores_dask.ir.sharding import Axis, Mesh
from spores_dask.lift.lifting import lift
from spores_dask.models.als import sweep
from spores_dask.plan.machine import current_machine
from spores_dask.plan.planner import Problem
from spores_dask.plan.sharding import task_count, ties_of
from spores_dask.plan.traffic import graph_bytes, scheduling

from . import environment

M, N = environment.SIZE[:2]
TARGETS = {"threads": "threads", "local": "a local cluster"}
CHUNKINGS: dict[str, Any] = {
    "8, tall": (M // 8, N),
    "8, wide": (M, N // 8),
    "16": (M // 8, N // 2),
    "skewed": (tuple(M * share // 40 for share in (30, 6, 3, 1)), (N * 4 // 5, N // 5)),
    "100": (M // 20, N // 5),
    "1600": (M // 80, N // 20),
}
EXPRESSIONS = ["als_loss", "als_masked_gradient", "glm_hessian_product", "mlr_hessian_product"]
PLANS = {
    "chosen": {},
    **{layout: {"spores.layout": layout} for layout in ("rows", "columns", "grid")},
    "non-zeros": {"spores.cost": "nonzeros"},
}
FIGURES = ["seconds", "tasks", "bytes moved", "arithmetic, s", "traffic, s", "scheduler, s", "edges", "graph bytes"]


@environment.follows_scenario
class Predictions:
    params, param_names = (list(TARGETS), list(CHUNKINGS), EXPRESSIONS), ("target", "chunks", "expression")
    unit = "times"

    def setup_cache(self) -> dict[tuple[str, ...], tuple[float, dict[str, float]]]:
        """The predicted seconds, and each plan's measured ones."""
        points: Any = {}
        for target in TARGETS:
            with connected(target):
                for chunking, chunks in CHUNKINGS.items():
                    operands = Operands.generate(environment.SIZE._replace(chunks=chunks))
                    for name in EXPRESSIONS:
                        array = CASES[name].expression(operands)
                        points[target, chunking, name] = sd.explain(array).cost_after, _time_plans(array, PLANS)
        return points

    def track_measured_over_predicted(self, points: Any, *point: str) -> float:
        return points[point][1]["chosen"] / points[point][0]

    def track_chosen_over_fastest(self, points: Any, *point: str) -> float:
        return points[point][1]["chosen"] / min(points[point][1].values())


@environment.follows_scenario
def track_chosen_over_nonzeros() -> float:
    """A @ X has fewer numbers than X @ B, but takes 200 products for each entry of X rather than 60."""
    X, rng = Operands.generate(environment.SIZE).X, da.random.default_rng(0)
    A, B = sd.persist(rng.random((200, M), chunks=(200, X.chunks[0])), rng.random((N, 60), chunks=(X.chunks[1], 60)))
    seconds = _time_plans(A @ X @ B, ("chosen", "non-zeros"))
    return seconds["chosen"] / seconds.get("non-zeros", seconds["chosen"])


def _time_plans(array: da.Array, plans: Iterable[str]) -> dict[str, float]:
    """Equal plans have equal keys, and only the first of them is timed."""

    def under(plan: str, call: Any) -> Any:
        with dask.config.set(PLANS[plan]):
            return call(array)[0]

    distinct = {under(plan, sd.optimize).name: plan for plan in reversed(list(plans))}
    return timed_in_turns({plan: partial(under, plan, sd.compute) for plan in distinct.values()}, 5)


class BillionEntries:
    """The masked ALS gradient on workers of 4 threads. Nothing is computed."""

    params = ([8, 64, 512], FIGURES)
    param_names = ("workers", "figure")

    def track_predicted(self, workers: int, figure: str) -> float:
        m, n, entries, rank, chunks = 10_240_000, 1_000_000, 10**9, 20, 2048
        X = da.Array(
            HighLevelGraph({"X": {}}, {"X": set()}), "X", (m // chunks, n), shape=(m, n), meta=np.empty((0, 0))
        )
        U, V = da.random.random((m, rank), chunks=(m // 256, rank)), da.random.random((n, rank), chunks=(n // 8, rank))
        gradient, stored = ((X != 0) * (U @ V.T - X)) @ V + 0.1 * U, (entries // chunks,) * chunks
        known = {
            a.name: Input(a.chunks, (0, 1), 2, "float64", stored if a is X else None, "cluster") for a in (X, U, V)
        }
        with dask.config.set({"spores.machine": {"workers": workers, "threads": 4 * workers, "task-memory": 4e9}}):
            machine = current_machine(settings())
            plan: Any = Rewriting(gradient.dask, [gradient.name], settings(), machine, known=known).parts[0].lowered
        return _figures(plan, machine)[self.params[1].index(figure)]


class BillionSweep:
    """A whole sweep of explicit ALS on the same matrix, as the step of a loop."""

    params = ([8, 16, 32, 64, 256, 512], FIGURES)
    param_names = ("workers", "figure")

    def track_predicted(self, workers: int, figure: str) -> float:
        return _sweep_figures(workers)[self.params[1].index(figure)]


def _sweep_figures(workers: int) -> tuple[float, ...]:
    m, n, entries, rank = 10_240_000, 1_024_000, 10**9, 20
    with dask.config.set({"spores.machine": {"workers": workers, "threads": 4 * workers, "task-memory": 4e9}}):
        machine = current_machine(settings())
    tasks = task_count(2 * entries + m * rank, machine)
    X, U, V = (placeholder(da.empty(shape, chunks=-1)) for shape in ((m, n), (m, rank), (n, rank)))
    edges = [tuple(length * at // tasks for at in range(tasks + 1)) for length in (m, n)]
    mesh = Mesh(tuple(Axis(frozenset([(X.name, at)]), edges[at]) for at in range(2)))

    def kept(array: Any, is_sparse: bool) -> Input:
        stored = (entries // tasks,) * tasks if is_sparse else None
        chunks = mesh.sharding(array.name, array.shape, is_sparse).chunks(array.shape)
        return Input(chunks, (0, 1), 2, "float64", stored, "tasks")

    inputs = {a.name: kept(a, a is X) for a in (X, U, V)}
    results = sweep(U, V, U, X, X.T, 0.1, 0.1, False, 1.0)
    known = {X.name: inputs[X.name]._replace(chunks=X.chunks, entries=(entries,))}
    (part,) = lift(results[-1].dask, [result.name for result in results], (), known).parts
    slot = part.leaves.index(X.name)
    outputs = tuple(Output(kept(result, False).chunks, "float64", False) for result in results)
    mesh = mesh.extended(ties_of(part.program, part.leaves, part.roots, part.outputs))
    loop = Loop(frozenset([slot]), mesh.renamed(dict(enumerate(part.leaves))), ((slot, kept(X.T, True)),))
    plan = solve(Problem(part.program, tuple(map(inputs.__getitem__, part.leaves)), outputs, machine, settings(), loop))
    return _figures(plan, machine)


def _figures(plan: Any, machine: Any) -> tuple[float, ...]:
    groups, steps = plan.schedule.groups, plan.schedule.pipeline.steps
    arithmetic = sum(steps[at].seconds / min(machine.threads, cut.tasks) for group, cut in groups for at in group)
    each_time = [template for template in plan.templates if not template.resident]
    tasks, edges = len(each_time), sum(len(template.after) + len(template.chunks) for template in each_time)
    parts = arithmetic, machine.transfer(plan.schedule.link), scheduling(tasks, edges, machine)
    return plan.schedule.seconds, tasks, plan.schedule.moved, *parts, edges, graph_bytes(tasks, edges)


def main(path: str) -> None:
    points, figure = Predictions().setup_cache(), Figure((5.5, 5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "predicted seconds", "ylabel": "measured seconds"})
    for target, label in TARGETS.items():
        pairs = [(predicted, seconds["chosen"]) for key, (predicted, seconds) in points.items() if key[0] == target]
        axes.loglog(*zip(*pairs, strict=True), "o", label=label)
    ends = np.array(axes.get_xlim())
    axes.fill_between(ends, ends / 2, ends * 2, alpha=0.15, color="grey", label="within a factor of 2")
    axes.legend()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
