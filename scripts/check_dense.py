"""Our time over stock Dask's where sparsity gives little or nothing: dense operands, and a half-full matrix."""

from functools import partial

import dask
import dask.array as da
import numpy as np
import sparse

import spores_dask as sd
from spores_dask.timing import timed_in_turns

ROWS, COLS, CHUNK, REPEATS = 4000, 3000, 1000, 21


def main():
    rng = da.random.default_rng(0)
    shapes = (ROWS, COLS), (ROWS, COLS), (COLS, 500), (ROWS, 20), (COLS, 20), ROWS, COLS
    A, B, C, U, V, w, v = dask.persist(*(rng.random(shape, chunks=CHUNK) for shape in shapes))
    H = sd.asarray(sparse.COO.from_numpy(np.maximum(A.compute() - 0.5, 0)), chunks=CHUNK)
    expressions = {
        "A + B": A + B,
        "2 * A.T": 2 * A.T,
        "A.sum()": A.sum(),
        "exp(A).sum()": da.exp(A).sum(),
        "(A * B + 2 * A).sum(0)": (A * B + 2 * A).sum(0),
        "(2 * U + 1).sum()": (2 * U + 1).sum(),
        "A @ C": A @ C,
        "C.T @ C": C.T @ C,
        "U @ V.T": U @ V.T,
        "A @ v": A @ v,
        "A.T @ (w * (A @ v))": A.T @ (w * (A @ v)),
        "((A - U @ V.T)**2).sum()": ((A - U @ V.T) ** 2).sum(),
        "H @ V": H @ V,
        "H.T @ (w * (H @ v))": H.T @ (w * (H @ v)),
        "((H - U @ V.T)**2).sum()": ((H - U @ V.T) ** 2).sum(),
    }
    for name, array in expressions.items():
        seconds = timed_in_turns({side: partial(side.compute, array) for side in (dask, sd)}, REPEATS)
        graph = "Dask's" if sd.optimize(array)[0] is array else "ours"
        print(f"{name:26} stock {1e3 * seconds[dask]:7.1f} ms  ratio {seconds[sd] / seconds[dask]:.2f}  graph {graph}")


if __name__ == "__main__":
    main()
