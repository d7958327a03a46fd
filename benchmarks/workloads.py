"""The benchmarks of `tracked` at the size of the long suites, with the workload as a parameter."""

from contextlib import ExitStack
from typing import Any

from spores_dask.bench.cases import CASES
from spores_dask.bench.runner import SIDES, baseline_obstacle, tally_of
from spores_dask.bench.tracking import NOT_MEASURED, checked, remembered
from spores_dask.bench.workbench import workbench
from spores_dask.cluster.timing import let_cluster_forget

from . import environment


class _Timed:
    """asv times these itself, so `asv profile` works on them."""

    param_names = ("workload", "side")
    number, repeat, rounds, warmup_time = 1, 5, 2, 0
    cluster = ExitStack()  # an empty one, because asv calls teardown after a skip too

    def setup(self, name: str, side: str) -> None:
        with ExitStack() as stack:
            self.operands = stack.enter_context(workbench(environment.SCENARIO)).operands(CASES[name])
            if side == "baseline" and (obstacle := baseline_obstacle(tally_of(CASES[name], self.operands))):
                raise NotImplementedError(obstacle)  # which is how asv is told to skip
            CASES[name].run(self.operands, side == "optimized")
            let_cluster_forget()
            self.cluster = stack.pop_all()

    def teardown(self, name: str, side: str) -> None:
        self.cluster.close()

    def time_run(self, name: str, side: str) -> None:
        CASES[name].run(self.operands, side == "optimized")

    time_run.version = "51c4e4f3aeadb73cacf1254524e997ee8f1ea3ca9e140f220fce22600a77e88f"  # type: ignore[attr-defined]


@environment.follows_scenario
class Expressions(_Timed):
    params = (environment.names("expressions", "custom"), list(SIDES))


@environment.follows_scenario
class Fits(_Timed):
    params = (environment.names("fits"), list(SIDES))


def _series(unit: str, version: str, **parameters: list[str]) -> Any:
    """asv drops a series' past results when its version changes, and that is a hash of its source unless given."""

    def decorate(track: Any) -> Any:
        track.unit, track.version = unit, version
        track.param_names, track.params = ["workload", *parameters], [list(CASES), *parameters.values()]
        return track

    return decorate


@environment.follows_scenario
class Measures:
    """One measurement of a workload gives all these series. A wrong result fails them."""

    def setup_cache(self) -> None:
        """Makes asv keep a folder for the rows."""

    def setup(self, name: str, *_: str) -> None:
        def measure() -> dict[str, Any]:
            with workbench(environment.SCENARIO) as bench:
                return bench.row(CASES[name])

        self.row = checked(remembered(name, measure))

    @_series("times", "875049ef2e7ff3ff89b7611c9a6897a5f98da5d6ad8046da6d583220ea14737e")
    def track_speedup(self, name: str) -> float:
        return self.row["speedup"] or NOT_MEASURED

    @_series("relative", "d752e3cb4a17c51792888ccec65b0ea92c7a8ef2d490f67c9cc1566dec35b7b9")
    def track_error(self, name: str) -> float:
        return max(self.row["error"] or 0, 1e-12)  # below this it is rounding, and no change

    @_series("bytes", "361c6ca701cf0e190c621fa7588cb7c0ad28458e718cc273f2764a8bacc108e0", side=list(SIDES))
    def track_peak_memory(self, name: str, side: str) -> float:
        return self.row[side].get("peak_memory", NOT_MEASURED)

    @_series("bytes", "4bcbca549e4ccb314a0861bb77d0646621d71dd5f8fb8b784f0a83dfd674b14c", side=list(SIDES))
    def track_bytes_moved(self, name: str, side: str) -> float:
        return self.row[side].get("bytes_moved", NOT_MEASURED)

    @_series("tasks", "fdfb6c4c3b80cf3b82dd332375ee2d712b78137dae61ec3c3c4b62852e8cf247", side=list(SIDES))
    def track_tasks(self, name: str, side: str) -> float:
        return self.row[side].get("tasks", NOT_MEASURED)

    @_series("seconds", "22fdf2ac1ac24208cdf2989dd13eac17e1d35c1d1fc7732066e555c5c4c1789a", side=list(SIDES))
    def track_predicted_cost(self, name: str, side: str) -> float:
        return self.row[side].get("predicted") or NOT_MEASURED
