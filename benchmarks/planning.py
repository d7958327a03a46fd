"""Planning by phase, a hit in the plan cache, and the start of a new process."""

from functools import partial
from typing import Any

import spores_dask as sd
from spores_dask.bench.cases import CASES
from spores_dask.cluster.timing import timed_median
from spores_dask.execute.rewriting import solve

from . import environment


@environment.follows_scenario
class Planning:
    params = (environment.names("expressions"), ["saturation", "greedy", "ilp", "lowering", "cache hit"])
    param_names = ("expression", "phase")
    unit = "seconds"

    def setup_cache(self) -> dict[str, Any]:
        operands, phases = environment.operands(), {}
        for name in self.params[0]:
            array = CASES[name].expression(operands)
            hit = timed_median(partial(sd.optimize, array), 20)
            solve.cache_clear()
            phases[name] = sd.explain(array).planning_seconds | {"cache hit": hit}
        return phases

    def track_phase(self, phases: dict[str, Any], name: str, phase: str) -> float:
        return phases[name].get(phase, 0.0)

    # asv would start a new history when the source changes.
    track_phase.version = "b807d5c7d95237a8dd497be51f8290275dfd58e9991253150462c268b57b6a8f"  # type: ignore[attr-defined]


class ColdStart:
    repeat, rounds = 3, 1

    def timeraw_import_dask_and_sparse(self) -> str:
        return "import dask.array, sparse"

    def timeraw_import(self) -> str:
        return "import spores_dask"

    def timeraw_first_loss(self) -> str:
        return """
        import dask.array as da, scipy.sparse, spores_dask as sd
        X = sd.asarray(scipy.sparse.random_array((16_000, 10_000), density=6e-4, rng=0))
        U, V = (da.random.random((n, 10)) for n in X.shape)
        sd.compute(((X - U @ V.T) ** 2).sum())
        """
