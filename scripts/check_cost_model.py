"""Predicted against measured time, over expressions, chunkings and both schedulers. Usage: PLOT.png"""

import sys
from functools import partial

import dask
import numpy as np
from matplotlib.figure import Figure

import spores_dask as sd
from spores_dask.bench.cases import CASES
from spores_dask.bench.data import SIZES, Operands
from spores_dask.cluster import connected
from spores_dask.timing import timed_in_turns

QUICK = SIZES["quick"]
CHUNKINGS = {
    "8, tall": QUICK._replace(chunks=(5000, 10_000)),
    "8, wide": QUICK._replace(chunks=(40_000, 1250)),
    "16": QUICK,
    "skewed": QUICK._replace(chunks=((30_000, 6000, 3000, 1000), (8000, 2000))),
    "100": QUICK._replace(chunks=(2000, 2000)),
    "1600": QUICK._replace(chunks=(500, 500)),
}
EXPRESSIONS = ("als_loss", "als_masked_gradient", "glm_hessian_product", "mlr_hessian_product")
PLANS = {
    "chosen": {},
    **{layout: {"spores.layout": layout} for layout in ("rows", "columns", "grid")},
    "non-zeros": {"spores.cost": "nonzeros"},
}
REPEATS = 5


def compute(array, options):
    with dask.config.set(options):
        sd.compute(array)


def time_plans(array, plans):
    """Seconds by name. Equal plans have equal keys, and only the first of them is timed."""
    distinct = {}
    for name in plans:
        with dask.config.set(PLANS[name]):
            distinct.setdefault(sd.optimize(array)[0].name, name)
    return timed_in_turns({name: partial(compute, array, PLANS[name]) for name in distinct.values()}, REPEATS)


def main():
    figure, ratios, regrets = Figure((5.5, 5), layout="constrained"), [], []
    axes = figure.subplots(subplot_kw={"xlabel": "predicted seconds", "ylabel": "measured seconds"})
    for target in ("threads", "local"):
        points = []
        with connected(target):
            for chunking, size in CHUNKINGS.items():
                d = Operands.generate(size)
                for name in EXPRESSIONS:
                    array = CASES[name].expression(d)
                    predicted, seconds = sd.explain(array).cost_after, time_plans(array, PLANS)
                    points.append((predicted, seconds["chosen"]))
                    regrets.append(seconds["chosen"] / min(seconds.values()))
                    timed = (f"{plan} {own:.3f}" for plan, own in seconds.items())
                    print(f"{target:8}{chunking:8}{name:22}predicted {predicted:.3f}", *timed, flush=True)
        axes.loglog(*zip(*points, strict=True), "o", label="a local cluster" if target == "local" else target)
        ratios += [measured / predicted for predicted, measured in points]
    ends = np.array(axes.get_xlim())
    axes.fill_between(ends, ends / 2, ends * 2, alpha=0.15, color="grey", label="within a factor of 2")
    axes.legend()
    figure.savefig(sys.argv[1], dpi=90)
    print(f"Within a factor of 2: {sum(0.5 <= ratio <= 2 for ratio in ratios)} of {len(ratios)}")
    print(f"Within 1.3 of the best plan: {sum(r <= 1.3 for r in regrets)} of {len(regrets)}, worst {max(regrets):.2f}")

    # A @ X has fewer numbers than X @ B, but takes 200 products for each entry of X rather than 60.
    d = Operands.generate(QUICK)
    rng = dask.array.random.default_rng(0)
    A, B = sd.persist(
        rng.random((200, QUICK.rows), chunks=(200, 5000)), rng.random((QUICK.cols, 60), chunks=(5000, 60))
    )
    print(
        "A @ X @ B:", *(f"{plan} {own:.3f}" for plan, own in time_plans(A @ d.X @ B, ("chosen", "non-zeros")).items())
    )


if __name__ == "__main__":
    main()
