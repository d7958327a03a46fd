"""Measures one case on both sides: warmed up, checked, and timed in turns."""

import statistics
import time
from functools import partial
from typing import Any

from ..api import rewriting_of
from ..checking import relative_error
from ..cluster import current_client, prepare_workers
from ..cost.stock import stock_bytes
from ..explanation import explain
from ..runtime.chunks import to_numpy
from ..timing import let_cluster_forget, samples_in_turns, seconds_of
from .cases import Case, arrays_of
from .data import Operands
from .meters import metered
from .peers import peer_fits

SIDES = ("baseline", "optimized")
BASELINE_SECONDS = 70.0
_CORNER = 1000  # rows and columns on which a case is checked when its baseline cannot run whole
_SLOW_BASELINE = 2.0  # seconds past which the baseline is timed once


def baseline_obstacle(case: Case, operands: Operands, limit: float = BASELINE_SECONDS) -> str | None:
    """Why stock Dask should not be tried, by the cost model's prediction."""
    arrays = arrays_of(case.expression, operands)
    rewriting = rewriting_of(arrays, {})
    machine, problems = rewriting.machine, [part.problem for part in rewriting.parts]
    if (
        max((stock_bytes(p.program, p.inputs, machine) for p in problems), default=0)
        > machine.task_memory * machine.threads
    ):
        return "out of memory"
    return "too slow" if explain(*arrays).cost_before * case.steps > limit else None


def measure(
    case: Case, operands: Operands, repeats: int, limit: float = BASELINE_SECONDS, peers: bool = False
) -> dict[str, Any]:
    """One row of the results. docs/benchmarks.md describes its fields."""
    obstacle, client = baseline_obstacle(case, operands, limit), current_client()
    if client is not None:
        prepare_workers(client, client.nthreads())  # or the baseline's answers are wrong
    plan = explain(*arrays_of(case.expression, operands), names=vars(operands))
    small = operands.corner(_CORNER)
    checked = {side: case.run(small, side == "optimized") for side in SIDES}  # which also warms sparse up
    actions = {side: partial(case.run, operands, side == "optimized") for side in SIDES}
    if obstacle:
        del actions["baseline"]
    actions["optimized"]()
    row: dict[str, Any] = {
        "name": case.name,
        "suite": case.suite,
        "baseline": {"skipped": obstacle},
        "plan": str(plan),
    }
    once = set()
    for side, action in actions.items():
        let_cluster_forget()
        start = time.perf_counter()
        values, measures = metered(action, client)
        if side == "baseline" and time.perf_counter() - start > _SLOW_BASELINE:
            once.add(side)
        predicted = plan.cost_after if side == "optimized" else plan.cost_before
        row[side] = {**measures, "predicted": predicted if case.steps == 1 else None}
        checked[side] = checked[side] if obstacle else values
    samples = samples_in_turns({side: action for side, action in actions.items() if side not in once}, repeats)
    for side, action in actions.items():
        row[side]["seconds"] = [seconds_of(action)] if side in once else samples[side]
    pairs = zip(map(to_numpy, checked["optimized"]), map(to_numpy, checked["baseline"]), strict=True)
    error = min(max(relative_error(*pair) for pair in pairs), 1e300)
    row["peers"] = {
        name: min(seconds_of(fit), seconds_of(fit))
        for name, fit in (peer_fits(case.name, operands) if peers else {}).items()
    }
    speedup = None if obstacle else median_seconds(row["baseline"]) / median_seconds(row["optimized"])
    return row | {"error": error, "agrees": error <= case.tolerance, "speedup": speedup}


def median_seconds(side: dict[str, Any]) -> float:
    return statistics.median(side["seconds"])
