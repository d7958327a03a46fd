"""Measures one case on both sides: warmed up, checked, and timed in turns."""

import statistics
from functools import partial
from typing import Any

from dask.array.core import Array

from ..api.compute import rewriting_of
from ..api.explanation import explain
from ..cluster.connections import current_client
from ..cluster.timing import let_cluster_forget, samples_in_turns
from ..plan.stock import stock_bytes
from ..report.plan import Plan
from .answers import error_between, fingerprint
from .cases import Case, arrays_of
from .meters import metered
from .own import arrays_in, describe
from .peers import fit_peers
from .stages import time_stages
from .third_answer import wrong_sides

SIDES = ("baseline", "optimized")
BASELINE_SECONDS = 70.0
# Rows and columns of the corners on which both sides are held against the third answer:
_SMALL_CORNER = 300  # always, so it has to be cheap
_CORNER = 1000  # where a corner is the only check, because the baseline cannot run whole
_LARGE_CORNER = 4000  # for a difference that the others do not show; a dense matrix then takes 128 MB
_SLOW_BASELINE = 2.0  # seconds past which the baseline runs only once
_SINGLE_TOLERANCE = 1e-4  # where an operand or a result has single precision


def baseline_obstacle(case: Case, operands: Any, limit: float = BASELINE_SECONDS) -> str | None:
    """Why stock Dask should not be tried, by the cost model's prediction."""
    arrays = _dask_arrays(case, operands)
    rewriting = rewriting_of(arrays, {})
    machine, problems = rewriting.machine, [part.problem for part in rewriting.parts]
    if (
        max((stock_bytes(p.program, p.inputs, machine) for p in problems), default=0)
        > machine.task_memory * machine.threads
    ):
        return "out of memory"
    return "too slow" if explain(*arrays).cost_before * case.steps > limit else None


def measure(
    case: Case, operands: Any, repeats: int, limit: float = BASELINE_SECONDS, peers: bool = False
) -> dict[str, Any]:
    """One row of the results. docs/benchmarks.md describes its fields."""
    obstacle, client = baseline_obstacle(case, operands, limit), current_client()
    arrays = _dask_arrays(case, operands)
    plan = explain(*arrays, names=vars(operands))
    if any(array.dtype in ("float32", "complex64") for array in (*arrays, *arrays_in(operands).values())):
        case = case._replace(tolerance=max(case.tolerance, _SINGLE_TOLERANCE))
    # This also has sparse compile its functions.
    answers, wrong = _on_corner(case, operands, _CORNER if obstacle else _SMALL_CORNER, obstacle)
    actions = {side: partial(_run, case, operands, side) for side in SIDES}
    if obstacle:
        del actions["baseline"]
    actions["optimized"]()
    row: dict[str, Any] = {
        "name": case.name,
        "suite": case.suite,
        "operands": describe(operands) if case.source else None,
        "baseline": {"skipped": obstacle},
        "plan": str(plan),
        "outline": _outline(plan),
        "tolerance": case.tolerance,
    }
    for side, action in actions.items():
        let_cluster_forget()
        values, seconds, measures = metered(action, client)
        predicted = plan.cost_after if side == "optimized" else plan.cost_before
        row[side] = {**measures, "predicted": predicted if case.steps == 1 else None}
        if side == "baseline" and seconds > _SLOW_BASELINE:
            row[side]["seconds"] = [seconds]
        if side == "optimized":
            row["answer"] = fingerprint(values)
        answers[side] = answers[side] if obstacle else values
    untimed = {side: action for side, action in actions.items() if "seconds" not in row[side]}
    for side, samples in samples_in_turns(untimed, repeats).items():
        row[side]["seconds"] = samples
    error = error_between(answers["optimized"], answers["baseline"])
    if error > case.tolerance and wrong == []:
        wrong = _on_corner(case, operands, _LARGE_CORNER)[1]
    row["stages"] = [] if case.fit else time_stages(arrays, plan, repeats)
    fits = {}
    if peers and case.fit:
        model, data = case.fit(operands)
        fits = fit_peers(model, *data)
    row["peers"] = {library: fit.seconds for library, fit in fits.items()}
    row["peer_settings"] = {library: fit.settings for library, fit in fits.items()}
    agrees = error <= case.tolerance and not wrong
    speedup = median_seconds(row["baseline"]) / median_seconds(row["optimized"]) if agrees and not obstacle else None
    return row | {"error": error, "wrong": wrong, "agrees": agrees, "speedup": speedup}


def _run(case: Case, operands: Any, side: str) -> list[Any]:
    try:
        return case.run(operands, side == "optimized")
    except Exception as error:
        error.add_note("(optimized)" if side == "optimized" else "(on stock Dask)")
        raise


def _dask_arrays(case: Case, operands: Any) -> tuple[Array, ...]:
    arrays = arrays_of(case.expression, operands)
    if not arrays or not all(isinstance(array, Array) for array in arrays):
        given = ", ".join(type(array).__name__ for array in arrays) or "nothing"
        raise TypeError(f"{case.name} must return a Dask array or a tuple of them, not computed, but gave {given}")
    return arrays


def _outline(plan: Plan) -> list[str]:
    """The plan without its predictions, and without the names that Dask gives its layers."""
    stages = (f"{stage.formula}  ({stage.method}; tasks: {stage.tasks})" for stage in plan.stages if not stage.is_check)
    return [*stages, *sorted(f"left to Dask: {reason}" for reason in plan.left_to_dask.values())]


def _on_corner(
    case: Case, operands: Any, most: int, obstacle: str | None = None
) -> tuple[dict[str, list[Any]], list[str] | None]:
    """Each side's answer, and the sides that are wrong."""
    corner: Any = case.source.corner(operands, most) if case.source else operands.corner(most)
    if case.fit and most == _SMALL_CORNER:
        corner.iterations = 1  # on stock Dask an iteration takes seconds, however small the data
    try:
        answers = {side: _run(case, corner, side) for side in SIDES}
    except Exception as error:  # a user's source may index, reshape or solve in a way that only the whole allows
        if not case.source or case.source.small:
            raise
        if obstacle:
            raise ValueError(
                f"Nothing checks the result: stock Dask is skipped ({obstacle}), and a corner of the operands fails "
                f"({type(error).__name__}: {error}). Give benchmark_on small ones, with `small`."
            ) from None
        return {}, None
    return answers, wrong_sides(case, corner, answers)


def median_seconds(side: dict[str, Any]) -> float:
    return statistics.median(side["seconds"])
