"""What each part of the search is worth, found by switching it off.

`python -m benchmarks.search costs` compares the predicted costs of 36 programs. `python -m benchmarks.search times`
runs the programs of tests/catalog/searched.py, which each need one part, with that part and without it. Further words
pick programs by their names.
"""

import runpy
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import dask
import numpy as np

import spores_dask as sd
from spores_dask.api.checking import relative_error
from spores_dask.bench.cases import CASES
from spores_dask.cluster.timing import timed_in_turns
from spores_dask.execute.rewriting import solve
from spores_dask.models import als, losses, pnmf
from spores_dask.plan.search import explore
from spores_dask.runtime.chunks import to_numpy
from spores_dask.solvers import linear

from . import environment
from .textbook import CATALOG

SEARCHED = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "catalog" / "searched.py"))
Switch = Callable[[], AbstractContextManager[Any]]
VARIANTS: dict[str, Switch] = {
    "without seeds": partial(dask.config.set, {"spores.seeds": False}),
    "without saturation": partial(dask.config.set, {"spores.iteration-limit": 0}),
    "without the integer program": partial(dask.config.set, {"spores.extraction": "greedy"}),
    "with sampled matches": partial(dask.config.set, {"spores.matching": "sample"}),
    "without wide products": partial(mock.patch.object, explore, "offer_wide_products", return_value=False),
    "without chains": partial(mock.patch.object, explore, "with_factors_moved", return_value=None),
}
_NEEDING = {
    "without the integer program": SEARCHED["FOR_THE_INTEGER_PROGRAM"],
    "without saturation": SEARCHED["FOR_SATURATION"],
    "without wide products": SEARCHED["FOR_WIDE_PRODUCTS"],
    "without chains": SEARCHED["FOR_CHAINS"],
}
TIMED = {name: (variant, case) for variant, cases in _NEEDING.items() for name, case in cases.items()}
_CLEARLY = 1.05
_LENGTH = 200_000


class Gain(NamedTuple):
    seconds: float  # with all parts
    measured: float  # the time without the part, over that
    predicted: float


def programs() -> Iterator[tuple[str, Any]]:
    d, arrays = environment.operands(), CATALOG["operands"](200_000, 100_000, 1_000_000)[1]
    yield from ((name, CASES[name].expression(d)) for name in environment.names("expressions"))
    yield from ((name, CATALOG["as_written"](name, arrays)) for name in CATALOG["EXPRESSIONS"])
    for feedback in ("explicit", "implicit"):
        yield f"{feedback} ALS step", als.improve_rows(d.X, d.U, d.V, d.w[:, None], feedback == "implicit", 10.0)
        yield f"{feedback} ALS loss", als.squared_error(d.X, d.U, d.V, feedback == "implicit", 10.0)
    yield "PNMF step", pnmf.update_both(d.X, d.U, d.V.T)
    yield "PNMF divergence", pnmf.divergence(d.X, d.U, d.V.T)
    yield "GLM point", linear.evaluate(d.X, losses.Deviance(1, "log"), d.v, d.v.mean(), d.w, 2 * d.w, 0.0, None)
    yield "MLR product", linear.hessian_product(d.X, losses.Softmax(), d.P, d.V, np.ones(d.rank))


def _planned(make: Callable[[], Any], switch: Switch = nullcontext) -> Any:
    """Calls `make` with no plan at hand, since the caches do not know of every switch."""
    solve.cache_clear()
    with dask.config.set({"spores.plan-cache": 0}), switch():
        return make()


def ratios() -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {variant: {} for variant in VARIANTS}
    for name, arrays in programs():
        whole = _planned(partial(sd.explain, arrays)).cost_after
        for variant, switch in VARIANTS.items():
            found[variant][name] = _planned(partial(sd.explain, arrays), switch).cost_after / whole
    return found


def gain(name: str) -> Gain:
    """Runs both plans in turns, after planning and compiling. Neither is left to Dask."""
    variant, case = TIMED[name]
    written = SEARCHED["as_written"](case, SEARCHED["operands"](case, _LENGTH)[1])

    def plan() -> tuple[float, Callable[[], Any]]:
        with dask.config.set({"spores.dense": "always"}):
            return sd.explain(written).cost_after, partial(sd.compute, *sd.optimize(*written))

    (cost, run), (other_cost, run_other) = _planned(plan), _planned(plan, VARIANTS[variant])
    if max(map(relative_error, map(to_numpy, run()), map(to_numpy, run_other()))) > 1e-9:
        raise AssertionError(f"the two plans for {name} differ")
    seconds = timed_in_turns({"with": run, "without": run_other}, 5)
    return Gain(seconds["with"], seconds["without"] / seconds["with"], other_cost / cost)


@environment.follows_scenario
class Parts:
    params, param_names, unit = (list(VARIANTS),), ("variant",), "times"

    def setup_cache(self) -> dict[str, dict[str, float]]:
        return ratios()

    def track_cost(self, found: dict[str, dict[str, float]], variant: str) -> float:
        return statistics.geometric_mean(found[variant].values())


class Gains:
    """A program's run time without the part of the search that it needs, over that with all parts."""

    params, param_names, unit = (list(TIMED),), ("program",), "times"

    def track_gain(self, name: str) -> float:
        return gain(name).measured


def print_costs() -> None:
    for variant, by_name in ratios().items():
        changed = [f"{name} {ratio:.3g}" for name, ratio in by_name.items() if max(ratio, 1 / ratio) > _CLEARLY]
        print(f"{variant}: {len(changed)} of {len(by_name)} change by over 5%:", ", ".join(changed))


def print_times(words: list[str]) -> None:
    for name, (variant, _) in TIMED.items():
        if not words or any(word in f"{name} {variant}" for word in words):
            seconds, measured, predicted = gain(name)
            print(f"{name}: {1e3 * seconds:.0f} ms; {variant} {measured:.2f} times that (predicted {predicted:.2f})")


if __name__ == "__main__":
    if sys.argv[1:2] != ["times"]:
        print_costs()
    if sys.argv[1:2] != ["costs"]:
        print_times(sys.argv[2:])
