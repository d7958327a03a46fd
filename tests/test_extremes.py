"""Factors move out of `max` and `min`, so that a chain takes passes. Its values stay NumPy's."""

import cloudpickle
import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import spores_dask as sd
from spores_dask.api.compute import rewriting_of

from .helpers import as_if_large, dense, optimized, random_sparse, to_dask

N = 40
PATHS = "(A[:, :, None] * B[None])"
CHAIN = f"({PATHS}.max(axis=1) * v).max(axis=1)"
DISTANCES = "((D[:, :, None] + D[None]).min(axis=1) + v).min(axis=1)"


def values(**others):
    """A, B and u have both signs."""
    rng = np.random.default_rng(0)
    a, b = (random_sparse((N, N), 0.15, seed) * rng.normal(size=(N, N)) for seed in (1, 2))
    d, u, v = rng.random((N, N)), rng.normal(size=N), rng.random(N)
    return {"A": a, "B": b, "C": abs(b), "D": d, "S": rng.normal(size=(N, N)), "u": u, "v": v} | others


def both(text, data):
    arrays = {name: to_dask(value, 25, "coo" if name in "ABC" else "numpy") for name, value in data.items()}
    with np.errstate(all="ignore"):
        return eval(text, {"np": da, **arrays}), eval(text, {"np": np, **data})


def takes_passes(array):
    """Whether the plan makes no value with three long axes."""
    (part,) = rewriting_of([array], {}).parts
    program = part.lowered.program
    return all(program.nodes[at].shape.count(N) < 3 for at in program.needed)


@pytest.mark.parametrize(
    "text",
    [
        CHAIN,
        f"({PATHS}.min(axis=1) * (0.5 * v / v.sum())).min(axis=1)",
        f"({PATHS}.max(axis=1) * abs(u)[:, None]).max(axis=0)",
        f"({PATHS} * u).max(axis=(1, 2))",
        f"({PATHS} * u[:, None]).min()",
        f"{PATHS}.max(axis=1).max(axis=0)",
        f"(({PATHS}.max(axis=1)[:, :, None] * C[None]).max(axis=1) * v).max(axis=1)",
        "((S[:, :, None] * S.T[None]).max(axis=1) * (1 - v)).max(axis=1)",
        "(S[:, :, None] + A[None]).min(axis=(1, 2))",
        DISTANCES,
        "((np.log(D)[:, :, None] + np.log(D)[None]).max(axis=1) + np.log(v)).max(axis=1)",
        "np.minimum(np.minimum(A[:, :, None], B[None]).max(axis=1), u).max(axis=1)",
    ],
)
def test_a_chain_takes_passes(text):
    array, expected = both(text, values())
    with as_if_large(dense="always"):
        assert takes_passes(array)
        np.testing.assert_allclose(optimized(array)[0], expected, rtol=1e-14)


@pytest.mark.parametrize(
    "text",
    [
        f"({PATHS}.max(axis=1) * u).max(axis=1)",
        f"({PATHS}.max(axis=1) * (v - 0.5)).max(axis=1)",
        f"({PATHS}.max(axis=1) * v).min(axis=1)",
        "((1e20 * D[:, :, None] - 1e20 * D.T[None]).min(axis=1) + v).min(axis=1)",
        f"np.floor(100 * {CHAIN})",
    ],
)
def test_a_chain_stays_where_another_order_would_differ(text):
    array, expected = both(text, values())
    with as_if_large(dense="always"):
        assert not takes_passes(array)
        np.testing.assert_allclose(optimized(array)[0], expected, rtol=1e-14)


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(
    ("text", "name"),
    [
        (CHAIN, "v"),
        (DISTANCES, "D"),
        (DISTANCES, "v"),
        ("(u[:, None] * np.arange(-2.0, 3)).max(axis=1)", "u"),
        ("(S[:, :, None] + (-S.T)[None]).min(axis=(1, 2))", "S"),
        ("np.minimum(np.minimum(S[:, :, None], D[None]).max(axis=1), u).max(axis=1)", "S"),
    ],
)
def test_inf_and_nan_come_out_as_written(text, name, odd):
    data = values()
    data[name].flat[3] = odd
    array, expected = both(text, data)
    with as_if_large(dense="always"):
        np.testing.assert_allclose(optimized(array)[0], expected, rtol=1e-14)
        if (text, name, odd) == (DISTANCES, "D", np.inf):  # a missing edge
            assert takes_passes(array)


def test_an_absent_entry_absorbs_an_inf_that_the_program_makes():
    data = values()
    data["C"][data["A"].any(axis=0).argmax()] = 0
    array, _ = both("(A[:, :, None] * C[None] * (1 / C.sum(axis=1))[:, None]).max(axis=(1, 2))", data)
    shares = data["C"] / np.maximum(data["C"].sum(axis=1), 1e-300)[:, None]
    with as_if_large():
        assert takes_passes(array)
        np.testing.assert_allclose(optimized(array)[0], (data["A"][:, :, None] * shares).max(axis=(1, 2)), rtol=1e-14)


@pytest.mark.parametrize("precision", ["double", "input"])
def test_a_chain_of_float32(precision):
    array, expected = both(CHAIN, {name: value.astype("f4") for name, value in values().items()})
    with as_if_large("always", precision=precision):
        assert takes_passes(array)
        np.testing.assert_allclose(optimized(array)[0], expected, rtol=1e-6)


@pytest.mark.parametrize("text", [CHAIN, DISTANCES])
def test_signs_that_change_after_planning_are_noticed(text):
    data = values()
    arrays = {name: to_dask(value, -1, "coo" if name in "AB" else "numpy") for name, value in data.items()}
    with as_if_large(dense="always"):
        (planned,) = sd.optimize(eval(text, arrays))
    arrays["v"].dask[arrays["v"].name, 0][2] = -3
    with pytest.raises(sd.AccuracyError, match="reach from -3"):
        planned.compute()


@pytest.mark.parametrize("name", ["u", "v"])
def test_the_signs_of_a_lazy_factor_are_found_out(name):
    data = values()
    arrays = {"A": to_dask(data["A"], 25), "B": to_dask(data["B"], 25)}
    array = eval(CHAIN, arrays | {"v": da.from_array(data[name], 25).map_blocks(lambda block: block)})
    with as_if_large(), sd.enabled():
        np.testing.assert_allclose(dense(array.compute()), eval(CHAIN, data | {"v": data[name]}), rtol=1e-14)


def test_a_function_is_planned_again_when_signs_change():
    data = values()
    chain = sd.function(lambda A, B, v: ((A[:, :, None] * B[None]).max(axis=1) * v).max(axis=1))
    A, B = (to_dask(data[name], 25) for name in "AB")
    with as_if_large():
        for v, is_moved in ((data["v"], True), (data["u"], False), (3 * data["v"], True)):
            result = chain(A, B, to_dask(v, 25, "numpy"))
            np.testing.assert_allclose(dense(result.compute()), eval(CHAIN, data | {"v": v}), rtol=1e-14)
            assert (b"unless_negative" in cloudpickle.dumps(dict(result.dask))) == is_moved


def test_a_gradient_finds_the_extreme_of_a_chain():
    data = values()
    S = to_dask(data["S"], 25, "numpy")
    pairs = (data["S"][:, :, None] * data["S"]).max(axis=1)
    best = (pairs * data["v"]).argmax(axis=1)
    with as_if_large(dense="always"):
        gradient = sd.grad(lambda v: eval(CHAIN, {"A": S, "B": S, "v": v}).sum())(to_dask(data["v"], 25, "numpy"))
        np.testing.assert_allclose(optimized(gradient)[0], np.bincount(best, pairs[range(N), best], N), rtol=1e-12)


def test_two_hops_over_a_large_graph():
    graph = scipy.sparse.random_array((20_000, 20_000), density=2e-4, rng=0, format="csr")
    weights, A = np.random.default_rng(0).random(20_000), sd.asarray(graph)
    array = eval(CHAIN, {"A": A, "B": A, "v": da.from_array(weights)})
    assert sd.explain(array).cost_after < 0.05
    expected = (graph * (graph * weights).max(axis=1).toarray()).max(axis=1).toarray()
    np.testing.assert_allclose(dense(sd.compute(array)[0]), expected, rtol=1e-14)


@pytest.mark.parametrize(("text", "scale"), [(CHAIN, 1e200), (CHAIN.replace("A", "S").replace("B", "D"), 1e-200)])
def test_a_chain_keeps_the_range_of_the_written_order(text, scale):
    data = values()
    data |= {name: data[name] / scale for name in "AS"} | {name: data[name] * scale for name in "BDv"}
    array, expected = both(text, data)
    with as_if_large(dense="always"):
        assert takes_passes(array)
        np.testing.assert_allclose(dense(sd.compute(array)[0]), expected)
