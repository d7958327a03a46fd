"""Steps beside hand-fused numba loops and SystemDS, within one run. `python -m benchmarks.expert` prints them."""

import statistics
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from threadpoolctl import threadpool_limits

import spores_dask as sd
from spores_dask.api.checking import relative_error
from spores_dask.bench.cases import CASES
from spores_dask.cluster.connections import connected
from spores_dask.cluster.timing import timed_in_turns
from spores_dask.io.arrays import as_rows

from . import by_hand, environment, on_systemds

_CALLS, _REPEATS = ("compute", "function"), 9


@environment.follows_scenario
class AgainstExperts:
    params = (environment.names("expressions"), list(_CALLS))
    param_names = ("expression", "call")
    unit = "times"

    def setup_cache(self) -> dict[str, dict[str, float]]:
        return dict(_rows())

    def track_over_hand(self, rows: Any, name: str, call: str) -> float:
        return rows[name][call] / rows[name]["hand"]

    def track_over_systemds(self, rows: Any, name: str, call: str) -> float:
        return rows[name][call] / rows[name]["SystemDS"]


def _rows() -> Iterator[tuple[str, dict[str, float]]]:
    # Idle BLAS threads spin, and would slow the hand-fused loops.
    with connected(environment.TARGET), threadpool_limits(1, user_api="blas"):
        arrays = {name: value for name, value in vars(environment.operands(for_stock=False)).items() if name != "rank"}
        data = SimpleNamespace(**{name: as_rows(a) if name == "X" else a.compute() for name, a in arrays.items()})
        with on_systemds.timer(data) as systemds_seconds:
            for name in environment.names("expressions"):
                expected = getattr(by_hand, name)(data)
                yield name, _seconds(name, arrays, data, expected) | {"SystemDS": systemds_seconds(name, expected)}


def _seconds(name: str, arrays: dict[str, Any], data: Any, expected: Any) -> dict[str, float]:
    def textbook(**operands: Any) -> Any:
        namespace: Any = SimpleNamespace(**operands)
        return CASES[name].expression(namespace)

    def run(build: Any) -> Any:
        return sd.compute(build(**arrays))[0]

    optimized = {"compute": partial(run, textbook), "function": partial(run, sd.function(textbook))}
    if any(relative_error(call(), expected) > 1e-9 for call in optimized.values()):
        raise AssertionError(f"{name} differs from the hand-fused result")
    return timed_in_turns({"hand": partial(getattr(by_hand, name), data), **optimized}, _REPEATS)


def main() -> None:
    rows = []
    for name, row in _rows():
        print(f"{name:22}", *(f"{side} {1e3 * seconds:7.1f} ms " for side, seconds in row.items()), flush=True)
        rows.append(row)
    for call in _CALLS:
        ratios = [row[call] / row["hand"] for row in rows]
        print(f"{call}/hand: geometric mean {statistics.geometric_mean(ratios):.2f}, most {max(ratios):.2f}")


if __name__ == "__main__":
    main()
