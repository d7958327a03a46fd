"""Measures one case on both sides: warmed up, checked, and timed in turns."""

import statistics
from functools import partial
from typing import Any

from ..api.checking import relative_error
from ..api.compute import rewriting_of
from ..api.explanation import explain
from ..cluster.connections import current_client
from ..cluster.timing import let_cluster_forget, samples_in_turns
from ..cost.stock import stock_bytes
from ..runtime.chunks import to_numpy
from .cases import Case, arrays_of
from .data import Operands
from .meters import metered
from .peers import fit_peers
from .third_answer import wrong_sides

SIDES = ("baseline", "optimized")
BASELINE_SECONDS = 70.0
# Rows and columns of the corners on which both sides are held against the third answer:
_SMALL_CORNER = 300  # always, so it has to be cheap
_CORNER = 1000  # where a corner is the only check, because the baseline cannot run whole
_LARGE_CORNER = 4000  # for a difference that the others do not show; a dense matrix then takes 128 MB
_SLOW_BASELINE = 2.0  # seconds past which the baseline runs only once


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
    plan = explain(*arrays_of(case.expression, operands), names=vars(operands))
    corner = operands.corner(_CORNER if obstacle else _SMALL_CORNER)
    if not obstacle:
        corner.iterations = 1  # on stock Dask an iteration takes seconds, however small the data
    answers, wrong = _on_corner(case, corner)  # which also has sparse compile its functions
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
    for side, action in actions.items():
        let_cluster_forget()
        values, seconds, measures = metered(action, client)
        predicted = plan.cost_after if side == "optimized" else plan.cost_before
        row[side] = {**measures, "predicted": predicted if case.steps == 1 else None}
        if side == "baseline" and seconds > _SLOW_BASELINE:
            row[side]["seconds"] = [seconds]
        answers[side] = answers[side] if obstacle else values
    untimed = {side: action for side, action in actions.items() if "seconds" not in row[side]}
    for side, samples in samples_in_turns(untimed, repeats).items():
        row[side]["seconds"] = samples
    pairs = zip(map(to_numpy, answers["optimized"]), map(to_numpy, answers["baseline"]), strict=True)
    error = min(max(relative_error(*pair) for pair in pairs), 1e300)
    if error > case.tolerance and wrong == []:
        wrong = _on_corner(case, operands.corner(_LARGE_CORNER))[1]
    row["peers"] = {}
    if peers and case.fit:
        model, data = case.fit(operands)
        row["peers"] = {name: fitted.seconds for name, fitted in fit_peers(model, *data).items()}
    agrees = error <= case.tolerance and not wrong
    speedup = median_seconds(row["baseline"]) / median_seconds(row["optimized"]) if agrees and not obstacle else None
    return row | {"error": error, "wrong": wrong, "agrees": agrees, "speedup": speedup}


def _on_corner(case: Case, corner: Operands) -> tuple[dict[str, list[Any]], list[str] | None]:
    """Each side's answer, and the sides that are wrong."""
    answers = {side: case.run(corner, side == "optimized") for side in SIDES}
    return answers, wrong_sides(case, corner, answers)


def median_seconds(side: dict[str, Any]) -> float:
    return statistics.median(side["seconds"])
