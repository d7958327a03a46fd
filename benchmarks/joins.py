"""Learning over a join: a GLM whose wide table would not fit, the same beside glum, and tables of any width.

`python -m benchmarks.joins [large] [glum] [widths]` prints the figures. glum has to be installed for its part.
"""

import importlib.util
import resource
import sys
import time
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd

import spores_dask as sd
from spores_dask.cluster.timing import timed_median

from . import environment

WIDTHS = (4, 8, 16, 32, 64, 100, 101, 128, 256, 257, 512, 1000)
_LARGE, _SMALL = 10_000_000, 200_000  # rows of the facts. The wide table has 500 columns.
_ALPHA = 1e-4


def _table(rng: np.random.Generator, name: str, rows: int, numbers: int, levels: int) -> pd.DataFrame:
    table = pd.DataFrame(rng.normal(size=(rows, numbers)), columns=[f"{name} {n}" for n in range(numbers)])
    return table.assign(**{f"{name} kind": pd.Categorical(rng.permutation(rows) % levels)}).rename_axis(name)


def sales(rows: int) -> tuple[Any, np.ndarray]:
    """Sales with keys into shops and items, each of which has numbers and a category, and a count for each sale."""
    rng = np.random.default_rng(0)
    tables = {"shop": _table(rng, "shop", 2000, 100, 45), "item": _table(rng, "item", max(2000, rows // 200), 200, 150)}
    facts = pd.DataFrame({f"sale {n}": rng.normal(size=rows) for n in range(5)}, copy=False)
    scores = 0.2 * facts["sale 0"].to_numpy()
    for key, table in tables.items():
        facts[key] = rng.integers(len(table), size=rows, dtype=np.int32)
        numbers, kinds = table.iloc[:, :-1].to_numpy(), table.iloc[:, -1].cat.codes.to_numpy()
        effects = numbers @ rng.normal(0, 0.02, numbers.shape[1]) + rng.normal(0, 0.2, kinds.max() + 1)[kinds]
        scores += effects[facts[key]]
    return sd.models.Join(facts, tables), rng.poisson(np.exp(scores)).astype(float)


def _fitted(model: Any, X: Any, y: np.ndarray) -> tuple[Any, float]:
    start = time.perf_counter()
    return model.fit(X, y), time.perf_counter() - start


def large_fit() -> dict[str, float]:
    """The peak is that of the whole process, with its data frames."""
    glm, seconds = _fitted(sd.models.GLM("poisson", alpha=_ALPHA), *sales(_LARGE))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": seconds, "peak bytes": peak, "bytes of the wide table": 8 * _LARGE * len(glm.coef_)}


def beside_glum() -> dict[str, float]:
    """glum gets the merged frame, whose making is not timed. Each side has fitted once before."""
    from glum import GeneralizedLinearRegressor

    join, y = sales(_SMALL)
    merged = join.facts
    for key, table in join.tables.items():
        merged = merged.join(table, on=key).drop(columns=key)
    ours = sd.models.GLM("poisson", alpha=_ALPHA, tol=1e-12)
    theirs = GeneralizedLinearRegressor(family="poisson", alpha=_ALPHA, l1_ratio=0, gradient_tol=1e-7)
    first = _fitted(ours, join, y)[1]
    theirs.fit(merged[:5000], y[:5000])
    figures = {"our first seconds": first, "our seconds": _fitted(ours, join, y)[1]}
    figures["glum's seconds"] = _fitted(theirs, merged, y)[1]
    if ours.feature_names_ != list(theirs.feature_names_):
        raise AssertionError("The two fits have different columns")
    return figures | {"largest difference of a coefficient": abs(ours.coef_ - theirs.coef_).max()}


def step_seconds(width: int, rows: int = 1_000_000) -> dict[str, float]:
    """The predicted and the measured seconds of a least-squares gradient, on a join with a table of this width."""
    rng = np.random.default_rng(0)
    values = rng.random((rows, 5)), rng.random((10_000, width)), rng.integers(10_000, size=rows), rng.random(5 + width)
    arrays = [sd.asarray(value).persist() for value in values]

    def gradient(S: Any, R: Any, key: Any, v: Any) -> Any:
        T = da.concatenate([S, R[key]], axis=1)
        return T.T @ (T @ v - 1)

    step = sd.function(gradient)
    sd.compute(step(*arrays))
    measured = timed_median(lambda: sd.compute(step(*arrays)), environment.REPEATS)
    return {"predicted": sd.explain(gradient(*arrays)).cost_total, "measured": measured}


class LargeFit:
    params, param_names, timeout = (["seconds", "peak bytes"],), ("figure",), 600

    def setup_cache(self) -> dict[str, float]:
        return large_fit()

    def track_fit(self, figures: dict[str, float], name: str) -> float:
        return figures[name]


class BesideGlum:
    params, param_names = (["our seconds", "glum's seconds", "largest difference of a coefficient"],), ("figure",)
    timeout = 600

    def setup_cache(self) -> dict[str, float]:
        return beside_glum() if importlib.util.find_spec("glum") else {}

    def track_fit(self, figures: dict[str, float], name: str) -> float:
        return figures.get(name, np.nan)


def track_largest_jump() -> float:
    """The largest factor by which a step's time grows from one width to the next."""
    seconds = np.array([step_seconds(width)["measured"] for width in WIDTHS])
    return float((seconds[1:] / seconds[:-1]).max())


track_largest_jump.unit = "times"  # type: ignore[attr-defined]

if __name__ == "__main__":
    parts = sys.argv[1:] or ["large", "glum", "widths"]
    for name, measure in (("large", large_fit), ("glum", beside_glum)):
        if name in parts:
            print(", ".join(f"{figure} {value:.3g}" for figure, value in measure().items()))
    for width in WIDTHS if "widths" in parts else ():
        print(f"{width:5}", ", ".join(f"{name} {1e3 * value:.1f} ms" for name, value in step_seconds(width).items()))
