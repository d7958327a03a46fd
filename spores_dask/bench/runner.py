"""Measures one case on both sides: warmed up, counted, checked, and timed in turns."""

import gc
import statistics
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.system import CPU_COUNT

from ..cluster.connections import current_client
from ..cluster.timing import let_cluster_forget, samples_in_turns
from ..exceptions import NeedsOptimizerError
from ..execute import journal
from .answers import answer_of, error_between, fingerprint, has_model
from .cases import Case
from .meters import metered, tracing_memory
from .own import arrays_in, describe
from .peers import fit_peers
from .stages import time_stages
from .tally import Tally
from .third_answer import wrong_sides

SIDES = ("baseline", "optimized")
BASELINE_SECONDS = 70.0
REPEATS = 5
_MOST_REPEATS, _REPEAT_SECONDS = 25, 1.0  # a quick benchmark is repeated more often, within this time
_STAGE_REPEATS = 3
# Rows and columns of the corners on which both sides are held against the third answer:
_SMALL_CORNER = 300  # always, so it has to be cheap
_CORNER = 1000  # where a corner is the only check, because the baseline cannot run whole
_LARGE_CORNER = 4000  # for a difference that the others do not show; a dense matrix then takes 128 MB
_SLOW_BASELINE = 2.0  # seconds past which the baseline runs only once
_SINGLE_TOLERANCE = 1e-4  # where an operand or a result has single precision
_MODEL_TOLERANCE = 1e-5  # a fit's iterations amplify rounding


class _Checked(NamedTuple):
    """What running both sides on a corner has shown."""

    error: float | None = None  # between the sides
    wrong: list[str] | None = None  # the sides that differ from the third answer, if there is one


def baseline_obstacle(tally: Tally, limit: float = BASELINE_SECONDS) -> str | None:
    """Why stock Dask should not be tried, by the cost model's prediction for the plans that the optimized side ran."""
    if not all(runs.fits_stock_dask for runs in tally.plans):
        return "out of memory"
    return "too slow" if tally.predicted("baseline") > limit else None


def tally_of(case: Case, operands: Any) -> Tally:
    """Runs the optimized side once, and gives its plans."""
    with journal.recording(Tally(arrays_in(operands))) as tally:
        _run(case, operands, "optimized")
    return tally


def measure(
    case: Case, operands: Any, repeats: int | None = None, limit: float = BASELINE_SECONDS, peers: bool = False
) -> dict[str, Any]:
    """One row of the results. docs/benchmarks.md describes its fields."""
    _run(case, operands, "optimized")
    with warnings.catch_warnings(action="ignore"):  # the first run has given them
        return _measure_warm(case, operands, repeats, limit, peers)


def _measure_warm(case: Case, operands: Any, repeats: int | None, limit: float, peers: bool) -> dict[str, Any]:
    client, actions = current_client(), {side: partial(_run, case, operands, side) for side in SIDES}
    if client:
        gc.collect()  # a result of the first run that is still on the cluster would not be computed again
    let_cluster_forget()
    with tracing_memory(client) as allocated, journal.recording(Tally(arrays_in(operands))) as tally:
        results, _, measures = metered(actions["optimized"], client)
    answer = answer_of(results)
    case = case._replace(tolerance=_tolerance(case, operands, results, answer))
    row: dict[str, Any] = {
        "name": case.name,
        "suite": case.suite,
        "operands": describe(operands) if case.source else None,
        "optimized": {**measures, **allocated, **tally.counts(), "predicted": tally.predicted("optimized")},
        "plan": tally.text(),
        "outline": tally.outline(),
        "answer": fingerprint(results),
        "tolerance": case.tolerance,
    }
    del results
    try:
        row["baseline"], (error, wrong) = _baseline(case, operands, answer, baseline_obstacle(tally, limit))
    except NeedsOptimizerError as need:
        row["baseline"], (error, wrong) = {"skipped": "no baseline", "because": need.args[0]}, _Checked()
    agrees = (error or 0) <= case.tolerance and not wrong
    if error is None or not agrees:
        _check_repeatable(case, operands, answer)
    if "skipped" not in row["baseline"]:
        row["baseline"]["predicted"] = tally.predicted("baseline")
    untimed = {side: actions[side] for side in SIDES if not {"seconds", "skipped"} & row[side].keys()}
    samples = _samples(untimed, repeats)
    for side in untimed:
        row[side]["seconds"] = samples[side]
    row["reference"] = samples["reference"]
    row["stages"] = (
        [] if case.fit else time_stages(actions["optimized"], tally, min(repeats or REPEATS, _STAGE_REPEATS))
    )
    fits = {}
    if peers and case.fit:
        model, data = case.fit(operands)
        fits = fit_peers(model, *data)
    row["peers"] = {library: fit.seconds for library, fit in fits.items()}
    row["peer_settings"] = {library: fit.settings for library, fit in fits.items()}
    speedup = None
    if agrees and "seconds" in row["baseline"]:
        speedup = median_seconds(row["baseline"]) / median_seconds(row["optimized"])
    return row | {"error": error if answer else None, "wrong": wrong, "agrees": agrees, "speedup": speedup}


def _baseline(case: Case, operands: Any, answer: list[Any], obstacle: str | None) -> tuple[dict[str, Any], _Checked]:
    """The baseline's measures, and how it compares with the optimized side's answer."""
    if obstacle:
        return {"skipped": obstacle}, _on_corner(case, operands, _CORNER, obstacle)
    wrong = _on_corner(case, operands, _SMALL_CORNER).wrong  # this also has sparse compile its functions
    let_cluster_forget()
    results, seconds, measures = metered(partial(_run, case, operands, "baseline"), current_client())
    error = error_between(answer, answer_of(results))
    if error > case.tolerance and wrong == []:
        wrong = _on_corner(case, operands, _LARGE_CORNER).wrong
    timed = {"seconds": [seconds]} if seconds > _SLOW_BASELINE else {}
    return {**measures, **timed}, _Checked(error, wrong)


def _check_repeatable(case: Case, operands: Any, answer: list[Any]) -> None:
    """Raises if the optimized side differs from itself, so that neither a side nor a commit is blamed for chance."""
    if error_between(answer_of(_run(case, operands, "optimized")), answer) > case.tolerance:
        raise ValueError("The answer changes from call to call. Seed whatever is random, and change no operand.")


def _samples(actions: Mapping[str, Callable[[], Any]], repeats: int | None) -> dict[str, list[float]]:
    """Times the actions in turns with the reference."""
    samples = samples_in_turns({**actions, "reference": _reference}, repeats or REPEATS)
    more = min(_MOST_REPEATS, int(_REPEAT_SECONDS / statistics.median(samples["optimized"]))) - REPEATS
    if repeats is None and more > 0:
        for name, seconds in samples_in_turns(
            {"optimized": actions["optimized"], "reference": _reference}, more
        ).items():
            samples[name] += seconds
    return samples


def _reference() -> None:
    """Fixed work for every core. Its time tells a later comparison how fast this machine was at the moment."""
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        list(
            pool.map(
                lambda seed: np.random.default_rng(seed).random(2**16).argsort(kind="stable"), range(2 * CPU_COUNT)
            )
        )


def _run(case: Case, operands: Any, side: str) -> list[Any]:
    try:
        return case.run(operands, side == "optimized")
    except Exception as error:
        error.add_note("(optimized)" if side == "optimized" else "(on stock Dask)")
        raise


def _tolerance(case: Case, operands: Any, results: list[Any], answer: list[Any]) -> float:
    if any(array.dtype in ("float32", "complex64") for array in (*answer, *arrays_in(operands).values())):
        return max(case.tolerance, _SINGLE_TOLERANCE)
    if has_model(results):
        return max(case.tolerance, _MODEL_TOLERANCE)
    return case.tolerance


def _on_corner(case: Case, operands: Any, most: int, obstacle: str | None = None) -> _Checked:
    try:
        corner: Any = case.source.corner(operands, most) if case.source else operands.corner(most)
        if case.fit and most == _SMALL_CORNER:
            corner.iterations = 1  # on stock Dask an iteration takes seconds, however small the data
        answers = {side: answer_of(_run(case, corner, side)) for side in SIDES}
    except NeedsOptimizerError:
        raise
    except Exception as error:  # a user's source may index, reshape or solve in a way that only the whole allows
        if not case.source or case.source.small:
            raise
        if obstacle:
            raise ValueError(
                f"Nothing checks the result: stock Dask is skipped ({obstacle}), and a corner of the operands fails "
                f"({type(error).__name__}: {error}). Give benchmark_on small ones, with `small`."
            ) from None
        return _Checked()
    return _Checked(error_between(answers["optimized"], answers["baseline"]), wrong_sides(case, corner, answers))


def median_seconds(side: dict[str, Any]) -> float:
    return statistics.median(side["seconds"])
