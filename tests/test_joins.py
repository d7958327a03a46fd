"""A table that is made of keys into smaller ones is built only where that is cheaper."""

import itertools

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client

import spores_dask as sd
from spores_dask.bench.meters import bytes_sent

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
STEPS = """T.T @ (w * (T @ v)); T.T @ (w[:, None] * T); (T - T.mean(0)).T @ (T - T.mean(0))
((T[:, None] - C) ** 2).sum(2).argmin(1); np.log1p(T).max(1); (T > 0.7).sum(0)
T[w > 0.5].T @ S[w > 0.5]
((T @ C.T) ** 2 - T**2 @ C.T**2).sum(1); T[:, 1:30] @ v[1:30]; T[5:9]
(T - 1)[:, 1:30] @ v[1:30]; np.hstack([np.ones((600, 1)), T]).T @ w"""


def listed(text):
    return [part.strip() for part in text.replace("\n", ";").split(";")]


def written(text, module, values, table="star"):
    names = {"np": module, "sd": sd, **values}
    return eval(text, {**names, "T": eval(TABLES[table], names)})


def arrays(values=VALUES):
    return {name: to_dask(x, (250, -1)[: x.ndim], "coo" if name == "W" else "numpy") for name, x in values.items()}


def most_cells(plan):
    return max(np.prod(stage.shape) * stage.density for stage in plan.stages)


@pytest.fixture
def planned():
    with as_if_large(dense="always", expand_gain=1, extraction="greedy", node_limit=300):
        yield


@pytest.mark.parametrize(("text", "table"), list(zip(listed(STEPS), itertools.cycle(TABLES), strict=False)))
def test_a_step_on_a_join_does_not_build_it(text, table, planned):
    array = written(text, da, arrays(), table)
    (value,), expected, plan = sd.compute(array), written(text, np, VALUES, table), sd.explain(array)
    assert value.dtype == expected.dtype
    np.testing.assert_allclose(dense(value), expected, rtol=1e-9, atol=1e-11)
    is_gram = value.shape == (39, 39)  # whose block for two keys may copy the narrower table
    assert most_cells(plan) <= ROWS * (20 if is_gram else 6), plan


def test_takes_and_sums_by_groups_share_one_kernel():
    array = written("T.T @ (w * (T @ v))", da, arrays())
    with as_if_large("always"):
        plan, (value,) = sd.explain(array), sd.compute(array)
        assert sd.check(array) and "take" in plan.relational()
    methods = [stage.method for stage in plan.stages if ROWS in stage.shape or "one_hot" in stage.formula]
    assert methods.count("kernel, by keys") == methods.count("kernel, a copy for each index") == 2, plan
    np.testing.assert_allclose(value, written("T.T @ (w * (T @ v))", np, VALUES))


@pytest.mark.parametrize("kernels", ["never", "always"])
def test_a_sum_by_labels_skips_those_that_no_group_has(kernels):
    labels, w = np.array([-1, 0, 2, 3, 2**40, 2] * 50), VALUES["w"][:300]
    members = to_dask(labels, 120, "numpy")[:, None] == da.arange(3)
    with as_if_large(kernels):
        array = members.T.astype(float) @ to_dask(np.outer(w, w[:40]), (120, -1), "numpy")
        assert any("by keys" in stage.method for stage in sd.explain(array).stages)
        np.testing.assert_allclose(sd.compute(array)[0], (labels[:, None] == np.arange(3)).T @ np.outer(w, w[:40]))


def test_a_join_that_is_given_to_a_function_is_not_built_first(planned):
    given = arrays()
    result = sd.function(lambda T, w: T.T @ w)(T := written("T", da, given), given["w"])
    assert T.name not in result.dask.layers and not any("slice" in name for name in result.dask.layers)
    np.testing.assert_allclose(result.compute(), written("T.T @ w", np, VALUES))


def planned_gradient(rows, width, columns=()):
    """The plan of a least-squares gradient on a million facts, and a table of this shape."""
    S, R, V = (da.random.random(shape, chunks=-1) for shape in ((10**6, 5), (rows, width), (5 + width, *columns)))
    T = da.concatenate([S, R[da.random.randint(rows, size=10**6, chunks=-1)]], axis=1)
    return sd.explain(T.T @ (T @ V - 1))


def test_the_cost_of_a_step_grows_smoothly_with_the_width_of_a_table():
    costs = np.array([planned_gradient(1000, width).cost_after for width in (4, 256, 257, 1000)])
    assert costs.max() < 1.2 * costs.min(), costs


def test_a_narrow_table_with_few_repeats_is_copied():
    assert (10**6, 8) in [stage.shape for stage in planned_gradient(900_000, 8, (40,)).stages]
    assert (10**6, 200) not in [stage.shape for stage in planned_gradient(1000, 200, (40,)).stages]


@pytest.mark.parametrize("table", ["snowflake", "sparse"])
def test_gradients_reach_the_tables_and_skip_the_rows_that_no_key_names(table, planned):
    name = "W" if table == "sparse" else "B"
    values = VALUES | {name: np.vstack([VALUES[name][:-1], np.full((1, VALUES[name].shape[1]), np.nan)])}
    given = arrays(values)

    def loss(v, R):
        return ((written("T", da, given | {name: R}, table) @ v * given["w"]) ** 2).sum()

    gradients = sd.grad(loss, argnums=(0, 1))(given["v"], given[name])
    by_v, by_table = map(dense, sd.compute(*gradients))
    T, w, v, step = written("T", np, values, table), values["w"], values["v"], np.zeros_like(by_table)
    np.testing.assert_allclose(by_v, 2 * T.T @ (w**2 * (T @ v)))
    step[:-1] = (values[name][:-1] != 0) * np.random.default_rng(1).normal(size=step[:-1].shape)
    ahead, behind = (written("T", np, values | {name: values[name] + n * step}, table) @ v * w for n in (1, -1))
    assert (by_table * step).sum() == pytest.approx((ahead @ ahead - behind @ behind) / 2)
    assert not by_table[-1].any()
    assert most_cells(sd.explain(sd.grad(loss, argnums=1)(given["v"], arrays()[name]))) <= ROWS * 6


def with_cancelling_weights(value):
    """Values in which the weights of row 3 of B and W add up to 0. It holds the value, as the unnamed last does."""
    values = {name: VALUES[name].copy() for name in "BWw"}
    named = np.flatnonzero(VALUES["b"] == 3)
    values["w"][named] = 0
    values["w"][named[:2]] = 1, -1
    for name in "BW":
        values[name][3, 2] = values[name][-1, 4] = value
    return VALUES | values


@pytest.mark.parametrize(
    ("text", "value", "is_lazy"),
    [
        ("B[b].T @ w", np.nan, False),
        ("B[b].T @ w", np.inf, True),
        ("W[b].T @ w", np.nan, True),
        ("np.log(B[b]).T @ w", -1, False),
        ("B[b].T @ (B[b] * w[:, None])", np.nan, True),
        ("B[b][b != 4].T @ w[b != 4]", np.nan, True),
        ("B[b][b != 3].T @ w[b != 3]", np.nan, True),
        ("(B[b] - S[:, :1]).T @ w", np.nan, False),
        ("(B[b] - S[:, :1]).T @ w", np.nan, True),
    ],
)
def test_a_named_row_keeps_its_nan_though_its_weights_cancel(text, value, is_lazy, planned):
    values = with_cancelling_weights(value)
    given = arrays(values)
    if is_lazy:
        given |= {name: given[name].map_blocks(lambda chunk: chunk, meta=given[name]._meta) for name in "BW"}
    array = eval(text, {"np": da, **given})
    with np.errstate(invalid="ignore"):
        expected = eval(text, {"np": np, **values})
    np.testing.assert_allclose(dense(sd.compute(array)[0]), expected)
    assert np.isnan(expected).any() != ("b != 3" in text)
    assert "one_hot" in sd.explain(array).after or ("S" in text and not is_lazy)


@pytest.mark.parametrize(
    ("text", "name", "wrong"), [("T.T @ w", "a", 7), ("T @ v", "a", -8), ("T[:, 3:] * 2", "b", 30)]
)
def test_a_key_out_of_range_raises(text, name, wrong):
    key = VALUES[name].copy()
    key[-3] = wrong
    with pytest.raises(IndexError, match=f"index {wrong} is out of bounds"):
        sd.compute(written(text, da, arrays(VALUES | {name: key})))


@pytest.mark.parametrize(
    "changed",
    [
        {"A": np.empty((7, 0))},
        {"A": VALUES["A"][:1], "a": np.zeros(ROWS, int)},
        {"S": np.empty((0, 2)), "a": np.empty(0, int), "b": np.empty(0, int)},
    ],
    ids=["no columns", "one row", "no facts"],
)
def test_tables_may_be_all_but_empty(changed, planned):
    values = VALUES | changed
    (value,) = sd.compute(written("(T * T).sum(0)", da, arrays(values)))
    np.testing.assert_allclose(value, written("(T * T).sum(0)", np, values))


def test_a_key_into_a_table_without_rows_raises():
    with pytest.raises(IndexError):
        sd.compute(written("T.sum(0)", da, arrays(VALUES | {"A": np.empty((0, 20))})))


def test_on_a_cluster_the_facts_and_their_keys_stay_in_place():
    rng, rows = np.random.default_rng(0), 120_000
    S, R, key, v = rng.random((rows, 5)), rng.random((20, 50)), rng.integers(20, size=rows), rng.random(55)

    def gradient(S, R, key, v, module=da):
        T = module.concatenate([S, R[key]], axis=1)
        return T.T @ (T @ v - 1)

    options = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "dashboard_address": None}
    slow = {"spores.machine": {"element": 1e-6, "entry": 1e-6}, "spores.kernels": "never"}
    with Client(**options) as client, dask.config.set(slow):
        given = sd.persist(sd.asarray(S, (rows // 8, -1)), sd.asarray(R), sd.asarray(key, rows // 8))
        step = sd.function(gradient)
        for _ in range(2):
            client.amm.run_once()  # which drops the spare copies of chunks
            before = bytes_sent(client)
            (value,) = sd.compute(step(*given, v))
        assert bytes_sent(client) - before < key.nbytes / 20
        assert sd.explain(gradient(*given, v)).bytes_moved < key.nbytes / 20
        del given
    np.testing.assert_allclose(value, gradient(S, R, key, v, np))
