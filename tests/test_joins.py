"""A table that is made of keys into smaller ones is built only where that is cheaper."""

import dask.array as da
import numpy as np
import pytest

import spores_dask as sd

from .helpers import as_if_large, dense, random_sparse, to_dask

ROWS = 600
_rng = np.random.default_rng(0)
VALUES = {
    "S": _rng.random((ROWS, 2)),
    "A": _rng.random((7, 20)) + 0.5,
    "B": _rng.random((30, 17)) + 0.5,
    "M": _rng.random((4, 11)),
    "W": random_sparse((30, 37), 0.1),
    "a": _rng.integers(-7, 6, ROWS),
    "b": _rng.integers(0, 29, ROWS).astype(np.uint8),
    "m": _rng.integers(0, 4, 30),
    "w": _rng.random(ROWS),
    "v": _rng.normal(size=39),
    "C": _rng.random((3, 39)),
}
TABLES = {
    "star": "np.concatenate([S, A[a], B[b]], axis=1)",
    "snowflake": "np.concatenate([S, np.concatenate([B, M[m], B[:, :9]], axis=1)[b]], axis=1)",
    "sparse": "np.concatenate([S, W[b]], axis=1)",
}
STEPS = """T.T @ (w * (T @ v)); T.T @ (w[:, None] * T); (T - T.mean(0)).T @ (T - T.mean(0)); (T * T).T @ w; T.var(0)
((T[:, None] - C) ** 2).sum(2).argmin(1); np.log1p(T).max(1); (T > 0.7).sum(0); (T * w[:, None]) @ C.T
T[w > 0.5].T @ S[w > 0.5]
((T @ C.T) ** 2 - T**2 @ C.T**2).sum(1); T[:, 1:30] @ v[1:30]; T[5:9]; np.hstack([np.ones((600, 1)), T]).T @ w"""


def listed(text):
    return [part.strip() for part in text.replace("\n", ";").split(";")]


def written(text, module, values, table="star"):
    names = {"np": module, "sd": sd, **values}
    return eval(text, {**names, "T": eval(TABLES[table], names)})


def arrays(values=VALUES):
    return {name: to_dask(x, (250, -1)[: x.ndim], "coo" if name == "W" else "numpy") for name, x in values.items()}


def most_cells(plan):
    return max(np.prod(stage.shape) * stage.density for stage in plan.stages)


@pytest.fixture(autouse=True)
def planned():
    with as_if_large(dense="always", expand_gain=1):
        yield


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("text", listed(STEPS))
def test_a_step_on_a_join_does_not_build_it(text, table):
    array = written(text, da, arrays(), table)
    (value,), expected, plan = sd.compute(array), written(text, np, VALUES, table), sd.explain(array)
    assert value.dtype == expected.dtype
    np.testing.assert_allclose(dense(value), expected, rtol=1e-9, atol=1e-11)
    is_gram = value.shape == (39, 39)  # whose block for two keys may copy the narrower table
    assert most_cells(plan) <= ROWS * (20 if is_gram else 6), plan
