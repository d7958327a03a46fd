"""Our time over stock Dask's where sparsity gives little or nothing: dense operands, and the half-full matrix H."""

from functools import partial

import dask
import dask.array as da
import numpy as np
import sparse

import spores_dask as sd
from spores_dask.cluster.timing import timed_in_turns

ROWS, COLS, CHUNK, REPEATS = 4000, 3000, 1000, 21
SHAPES = {
    "A": (ROWS, COLS),
    "B": (ROWS, COLS),
    "C": (COLS, 500),
    "U": (ROWS, 20),
    "V": (COLS, 20),
    "w": ROWS,
    "v": COLS,
}
EXPRESSIONS = (
    "A + B; 2 * A.T; A.sum(); exp(A).sum(); (A * B + 2 * A).sum(0); (2 * U + 1).sum(); A @ C; C.T @ C; U @ V.T; A @ v; "
    "A.T @ (w * (A @ v)); ((A - U @ V.T)**2).sum(); H @ V; H.T @ (w * (H @ v)); ((H - U @ V.T)**2).sum()"
)


class Dense:
    params, param_names, unit = (EXPRESSIONS.split("; "),), ("expression",), "times"

    def setup(self, expression: str) -> None:
        rng = da.random.default_rng(0)
        names = {name: rng.random(shape, chunks=CHUNK).persist() for name, shape in SHAPES.items()}
        H = sd.asarray(sparse.COO.from_numpy(np.maximum(names["A"].compute() - 0.5, 0)), chunks=CHUNK)
        self.array = eval(expression, {**names, "H": H, "exp": da.exp})

    def track_over_stock(self, expression: str) -> float:
        seconds = timed_in_turns({side: partial(side.compute, self.array) for side in (dask, sd)}, REPEATS)
        return seconds[sd] / seconds[dask]

    def track_left_to_dask(self, expression: str) -> int:
        return int(sd.optimize(self.array)[0] is self.array)
