"""What each part of the search is worth: the predicted cost of 36 programs without it, over that with all parts.

`python -m benchmarks.search` prints the same as a table.
"""

import statistics
from collections.abc import Iterator
from typing import Any

import dask
import numpy as np

import spores_dask as sd
from spores_dask.bench.cases import CASES
from spores_dask.models import als, losses, pnmf
from spores_dask.solvers import linear

from . import environment
from .textbook import CATALOG

VARIANTS: dict[str, dict[str, Any]] = {
    "without seeds": {"spores.seeds": False},
    "without saturation": {"spores.iteration-limit": 0},
    "without the integer program": {"spores.extraction": "greedy"},
    "with sampled matches": {"spores.matching": "sample"},
}
_CLEARLY = 1.05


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


def ratios() -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {variant: {} for variant in VARIANTS}
    for name, arrays in programs():
        whole = sd.explain(arrays).cost_after
        for variant, options in VARIANTS.items():
            with dask.config.set(options):
                found[variant][name] = sd.explain(arrays).cost_after / whole
    return found


class Parts:
    params, param_names, unit = (list(VARIANTS),), ("variant",), "times"

    def setup_cache(self) -> dict[str, dict[str, float]]:
        return ratios()

    def track_cost(self, found: dict[str, dict[str, float]], variant: str) -> float:
        return statistics.geometric_mean(found[variant].values())


if __name__ == "__main__":
    for variant, by_name in ratios().items():
        changed = [f"{name} {ratio:.3g}" for name, ratio in by_name.items() if max(ratio, 1 / ratio) > _CLEARLY]
        print(f"{variant}: {len(changed)} of {len(by_name)} change by over 5%:", ", ".join(changed))
