"""The optimizer's time over that of hand-fused numba loops, within one run."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import spores_dask as sd
from spores_dask.bench.cases import CASES
from spores_dask.bench.targets import connected
from spores_dask.checking import relative_error
from spores_dask.io.arrays import as_rows
from spores_dask.timing import timed_median

from . import by_hand, environment


class AgainstHand:
    params = (environment.names("expressions"), ["compute", "function"])
    param_names = ("expression", "call")
    unit = "times"

    def setup_cache(self) -> dict[Any, float]:
        with connected(environment.TARGET):
            arrays = {name: value for name, value in vars(environment.operands()).items() if name != "rank"}
            data = SimpleNamespace(**{name: as_rows(a) if name == "X" else a.compute() for name, a in arrays.items()})
            return {key: ratio for name in self.params[0] for key, ratio in _ratios(name, arrays, data).items()}

    def track_ratio(self, ratios: dict[Any, float], name: str, call: str) -> float:
        return ratios[name, call]


def _ratios(name: str, arrays: dict[str, Any], data: Any) -> dict[Any, float]:
    def textbook(**operands: Any) -> Any:
        namespace: Any = SimpleNamespace(**operands)
        return CASES[name].expression(namespace)

    def run(build: Any) -> Any:
        return sd.compute(build(**arrays))[0]

    expert, ratios = partial(getattr(by_hand, name), data), {}
    for call, build in (("compute", textbook), ("function", sd.function(textbook))):
        if relative_error(run(build), expert()) > 1e-9:
            raise AssertionError(f"{name} differs from the hand-fused result")
        ratios[name, call] = timed_median(partial(run, build), 5) / timed_median(expert, 5)
    return ratios
