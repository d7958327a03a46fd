"""Slices, masks and joins: the tests' tutorial programs at 200,000 x 100,000, and a minibatch beside SciPy.

`python -m benchmarks.selections` prints the minibatch's figure.
"""

import runpy
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

import spores_dask as sd
from spores_dask.bench.meters import metered
from spores_dask.cluster.timing import timed_in_turns

from . import environment

CATALOG = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "catalog" / "tutorials.py"))
_BATCH, _REPEATS = 2048, 15


class Tutorials:
    params, param_names = (list(CATALOG["PROGRAMS"]),), ("program",)

    def setup(self, name: str) -> None:
        operands = CATALOG["operands"](200_000, 100_000, 1_000_000)
        written, by_hand = CATALOG["PROGRAMS"][name]
        (value,), self.seconds, self.measures = metered(lambda: sd.compute(written(operands)), None)
        CATALOG["compare"](value, by_hand(operands))

    def track_first_call(self, name: str) -> float:
        return self.seconds

    def track_peak_memory(self, name: str) -> float:
        return self.measures["peak_memory"]

    track_first_call.unit, track_peak_memory.unit = "seconds", "bytes"  # type: ignore[attr-defined]


@environment.follows_scenario
def track_minibatch() -> float:
    """SciPy's time over ours, for a gradient on random rows."""
    d = environment.operands(for_stock=False)
    X, U, V = scipy.sparse.csr_array(d.X.compute().tocsr()), d.U.compute(), d.V.compute()
    batch = np.random.default_rng(0).integers(len(U), size=_BATCH)
    step = sd.function(lambda X, U, V, batch: ((X != 0) * (U @ V.T - X))[batch] @ V)

    def by_hand() -> Any:
        rows = X[batch].tocoo()
        rows.data = np.einsum("pk,pk->p", U[batch][rows.row], V[rows.col]) - rows.data
        return rows @ V

    sides = {"ours": lambda: sd.compute(step(d.X, d.U, d.V, batch))[0], "scipy": by_hand}
    CATALOG["compare"](sides["ours"](), by_hand())
    seconds = timed_in_turns(sides, _REPEATS)
    return seconds["scipy"] / seconds["ours"]


track_minibatch.unit = "times"  # type: ignore[attr-defined]

if __name__ == "__main__":
    print(f"A minibatch's gradient is {track_minibatch():.1f} times as fast as SciPy's")
