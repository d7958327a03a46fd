"""The tests' textbook expressions at 200,000 x 100,000 with a million entries: the first call, planning included."""

import runpy
from pathlib import Path

import spores_dask as sd
from spores_dask.api.checking import relative_error
from spores_dask.bench.meters import metered

CATALOG = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "catalog" / "textbook.py"))
_HOPELESS_SECONDS = 60


class Textbook:
    params, param_names = (list(CATALOG["EXPRESSIONS"]),), ("expression",)

    def setup(self, name: str) -> None:
        data, arrays = CATALOG["operands"](200_000, 100_000, 1_000_000)

        def first_call() -> object:
            expression = CATALOG["as_written"](name, arrays)
            if (plan := sd.explain(expression, names=arrays)).cost_after > _HOPELESS_SECONDS or plan.left_to_dask:
                raise AssertionError(f"{name} has no plan that can be run:\n{plan}")
            return sd.compute(expression)[0]

        value, self.seconds, self.measures = metered(first_call, None)
        if relative_error(value, eval(CATALOG["EXPRESSIONS"][name][1], CATALOG["by_hand_names"](data))) > 1e-8:
            raise AssertionError(f"{name} differs from the answer by hand")

    def track_first_call(self, name: str) -> float:
        return self.seconds

    def track_peak_memory(self, name: str) -> float:
        return self.measures["peak_memory"]

    track_first_call.unit, track_peak_memory.unit = "seconds", "bytes"  # type: ignore[attr-defined]
