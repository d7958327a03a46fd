"""Predicted against measured time, over expressions, chunkings and both schedulers. Usage: PLOT.png"""

import sys
from functools import partial

import dask
import numpy as np
from matplotlib.figure import Figure

import spores_dask as sd
from spores_dask.bench.cases import CASES
from spores_dask.bench.data import SIZES, Operands
from spores_dask.bench.runner import timed_median
from spores_dask.bench.targets import connected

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


def seconds(array, **options):
    with dask.config.set({f"spores.{key}": value for key, value in options.items()}):
        return timed_median(partial(sd.compute, array), 3)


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
                    predicted, measured = sd.explain(array).cost_after, seconds(array)
                    best = min(seconds(array, layout=layout) for layout in ("rows", "columns", "grid"))
                    points.append((predicted, measured))
                    regrets.append(measured / best)
                    print(
                        f"{target:8}{chunking:8}{name:22}predicted {predicted:.3f} measured {measured:.3f}",
                        f"best layout {best:.3f}",
                        flush=True,
                    )
        axes.loglog(*zip(*points, strict=True), "o", label="a local cluster" if target == "local" else target)
        ratios += [measured / predicted for predicted, measured in points]
    ends = np.array(axes.get_xlim())
    axes.fill_between(ends, ends / 2, ends * 2, alpha=0.15, color="grey", label="within a factor of 2")
    axes.legend()
    figure.savefig(sys.argv[1], dpi=90)
    print(f"Within a factor of 2: {sum(0.5 <= ratio <= 2 for ratio in ratios)} of {len(ratios)}")
    print(
        f"Within 1.3 of the best layout: {sum(r <= 1.3 for r in regrets)} of {len(regrets)}, worst {max(regrets):.2f}"
    )

    # A @ X has fewer numbers than X @ B, but takes 200 products for each entry of X rather than 60.
    d = Operands.generate(QUICK)
    rng = dask.array.random.default_rng(0)
    A, B = sd.persist(
        rng.random((200, QUICK.rows), chunks=(200, 5000)), rng.random((QUICK.cols, 60), chunks=(5000, 60))
    )
    chain = A @ d.X @ B
    print(f"A @ X @ B, by partitions {seconds(chain):.3f} s, by non-zeros {seconds(chain, cost='nonzeros'):.3f} s")


if __name__ == "__main__":
    main()
