"""Measures one case on both sides: warmed up, checked, and timed in turns."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ..api import rewriting_of
from ..checking import relative_error
from ..cost.machine import current_client
from ..cost.stock import stock_bytes
from ..explanation import explain
from ..runtime.transfer import keep_fill_values
from .cases import Case, arrays_of, as_numbers
from .data import Operands
from .meters import metered
from .peers import peer_fits

SIDES = ("baseline", "optimized")
BASELINE_SECONDS = 70.0
_RELEASE_SECONDS = 0.06  # a client sends its messages in batches, every 10 ms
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
        client.run(keep_fill_values)  # or the baseline's answers are wrong
    plan = explain(*arrays_of(case.expression, operands), names=vars(operands))
    small = operands.corner(_CORNER)
    checked = {side: case.run(small, side == "optimized") for side in SIDES}  # which also warms sparse up
    actions: dict[str, Callable[[], Any]] = {
        side: partial(case.run, operands, side == "optimized") for side in SIDES[bool(obstacle) :]
    }
    actions["optimized"]()
    row: dict[str, Any] = {
        "name": case.name,
        "suite": case.suite,
        "baseline": {"skipped": obstacle},
        "plan": str(plan),
    }
    for side, action in actions.items():
        let_cluster_forget()
        start = time.perf_counter()
        values, measures = metered(action, client)
        seconds = time.perf_counter() - start
        predicted = plan.cost_after if side == "optimized" else plan.cost_before
        row[side] = {**measures, "predicted": predicted if case.steps == 1 else None, "seconds": []}
        row[side]["seconds"] += [seconds] * (side == "baseline" and seconds > _SLOW_BASELINE)
        checked[side] = checked[side] if obstacle else values
    timed = {side: action for side, action in actions.items() if not row[side]["seconds"]}
    for _ in range(repeats):
        for side, action in timed.items():
            row[side]["seconds"].append(_seconds(action))
    pairs = zip(as_numbers(checked["optimized"]), as_numbers(checked["baseline"]), strict=True)
    error = min(max(relative_error(*pair) for pair in pairs), 1e300)
    row["peers"] = {
        name: min(_seconds(fit), _seconds(fit))
        for name, fit in (peer_fits(case.name, operands) if peers else {}).items()
    }
    speedup = None if obstacle else median_seconds(row["baseline"]) / median_seconds(row["optimized"])
    return row | {"error": error, "agrees": error <= case.tolerance, "speedup": speedup}


def median_seconds(side: dict[str, Any]) -> float:
    return statistics.median(side["seconds"])


def let_cluster_forget() -> None:
    """A result stays on a cluster for a moment after its last use, and would be found there, not computed."""
    if (client := current_client()) is not None:
        time.sleep(_RELEASE_SECONDS)
        client.nthreads()  # answered after the release


def _seconds(action: Callable[[], Any]) -> float:
    let_cluster_forget()
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def timed_median(action: Callable[[], Any], repeats: int) -> float:
    """After one run to warm up."""
    action()
    return statistics.median(_seconds(action) for _ in range(repeats))
