"""Each part of the search finds plans that the others miss, and those give NumPy's answers."""

import itertools

import dask
import numpy as np
import pytest
import scipy.sparse

import spores_dask as sd
from spores_dask.plan.extract import greedy, ilp, presolve
from spores_dask.plan.extract.options import Goal, Option

from .catalog import searched
from .helpers import as_if_large, dense, optimized, random_sparse, to_dask

# The catalog's arrays at a hundredth of their length get the same plans on a machine that is so much slower.
SLOW = {
    "spores.machine": {"threads": 2, "entry": 8e-8, "element": 7e-8, "multiply-add": 6e-9},
    "spores.kernels": "never",
}


def cost(arrays, **options):
    with dask.config.set({f"spores.{key}": value for key, value in options.items()}):
        return sd.explain(arrays).cost_after


@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("regression: 12 normal equations", {"extraction": "greedy"}),
        ("mechanics: 12 reduced loads", {"extraction": "greedy"}),
        ("signals: a polynomial filter", {"iteration_limit": 0}),
        ("language models: three adapters", {"iteration_limit": 0}),
        ("text: an ensemble of four classifiers", {"iteration_limit": 0}),
    ],
)
def test_a_part_of_the_search_finds_a_cheaper_plan_with_the_same_values(name, without):
    case = (searched.FOR_THE_INTEGER_PROGRAM | searched.FOR_SATURATION)[name]
    data, arrays = searched.operands(case, 2000)
    written = searched.as_written(case, arrays)
    with dask.config.set(SLOW):
        assert 1.5 * cost(written) < cost(written, **without)
        for found, expected in zip(optimized(*written), searched.as_written(case, data), strict=True):
            np.testing.assert_allclose(found, dense(expected), rtol=1e-10)


@pytest.mark.parametrize(
    ("text", "shapes", "options"),
    [
        ("[X @ v for v in V]", {"X": (600, 300, 40.0), "V*8": (300,)}, {"kernels": "always"}),
        ("[X.T @ (w * (X @ v)) for v in V]", {"X": (600, 300, 60.0), "w": (600,), "V*5": (300,)}, {}),
        (
            "[y @ D for y in Y] + [(D.T @ B).T, D.T @ C]",
            {"D": (600, 90), "Y*4": (600,), "B": (600, 2), "C": (600, 3)},
            {},
        ),
        ("[X @ v for v in V] + [X @ (X @ V[0])]", {"X": (300, 300, 60.0), "V*6": (300,)}, {}),
        ("[(D * v).sum(axis=1) for v in V]", {"D": (20, 400, 30), "V*6": (20, 400, 1)}, {}),
    ],
)
def test_products_that_share_a_matrix_merge(text, shapes, options):
    case = searched.Case(text, shapes)
    data, arrays = searched.operands(case, 2000)
    written = searched.as_written(case, arrays)
    with dask.config.set(SLOW), dask.config.set({f"spores.{key}": value for key, value in options.items()}):
        assert any("concat" in stage.formula for stage in sd.explain(written).stages)
        for found, expected in zip(optimized(*written), searched.as_written(case, data), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("precision", ["double", "input"])
def test_a_wide_product_keeps_each_nan_and_dtype_to_itself(precision):
    x, vectors = random_sparse((600, 300)).astype("f4"), list(np.random.default_rng(0).random((6, 300), "f4"))
    vectors[0][7], vectors[1], vectors[2] = np.nan, np.arange(300), vectors[2] > 0.5
    X = to_dask(x, 200)
    written = [X @ to_dask(v, 200, "numpy") for v in vectors]
    with dask.config.set(SLOW | {"spores.precision": precision}):
        assert any("concat" in stage.formula for stage in sd.explain(written).stages)
        for found, v in zip(optimized(*written), vectors, strict=True):
            np.testing.assert_allclose(found, scipy.sparse.csr_array(x) @ v, rtol=1e-5)


def test_forty_products_share_a_gram_matrix_without_branching(monkeypatch):
    monkeypatch.setattr(ilp._Model, "branch", None)
    N, B = searched.operands(searched.FOR_THE_INTEGER_PROGRAM["text: 40 sparse Gram products"], 200_000)[1].values()
    assert cost([N.T @ (N @ b) for b in B]) < 1.1 * cost([(N.T @ N) @ b for b in B])


def test_many_small_squares_keep_their_digits():
    """Through `R.T @ R`, which all could share, no digit would be left."""
    rng = np.random.default_rng(0)
    r = rng.random((600, 4)) @ rng.random((4, 8)) + 1e-8 * rng.random((600, 8))
    null = np.linalg.svd(r, full_matrices=False)[2][4:].T
    weights = [null @ rng.random((4, 2)) for _ in range(12)]
    R = to_dask(r, (200, 8), "numpy")
    with as_if_large(dense="always"):
        found = optimized(*(((R @ to_dask(w, 8, "numpy")) ** 2).sum(axis=0) for w in weights))
    np.testing.assert_allclose(found, [((r @ w) ** 2).sum(axis=0) for w in weights], rtol=1e-5)


def test_the_integer_program_also_sees_what_is_multiplied_out():
    rng = np.random.default_rng(0)
    d, centres = rng.random((2000, 30)), rng.random((24, 30))
    D = to_dask(d, (500, 30), "numpy")
    written = [(D - c).T @ (D - c) for c in (to_dask(c, 30, "numpy") for c in centres)]
    with dask.config.set(SLOW):
        plan = sd.explain(written)
        assert "chosen: expanded by the integer program" in str(plan)
        assert 3 * plan.cost_after < cost(written, extraction="greedy")
        np.testing.assert_allclose(optimized(*written), [(d - c).T @ (d - c) for c in centres], rtol=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_pruning_keeps_a_cheapest_choice(seed):
    rng, goals = np.random.default_rng(seed), [Goal("dense", n) for n in range(6)]

    def drawn(count):
        return Option("loop", tuple(goals[n] for n in rng.permutation(6)[:count]), 10 * rng.random() ** 3)

    def least(table):
        choices = (dict(zip(table, chosen, strict=True)) for chosen in itertools.product(*table.values()))
        return min(greedy.price(used) for choice in choices if (used := greedy.in_order(choice, goals[:2])))

    table = {goal: [drawn(1), drawn(2), drawn(2)] for goal in goals[:2]}
    table |= {goal: [Option("source", (), 20 * rng.random()), drawn(1), drawn(2)] for goal in goals[2:]}
    for goal in goals[:2]:
        table[goal].append(Option("source", (), 30.0))
    start = greedy.in_order(greedy.greedy(table), goals[:2])
    kept = presolve.pruned(table, goals[:2], start, greedy.price(start) + 1e-9)
    assert sum(map(len, kept.values())) < sum(map(len, table.values()))
    assert least(kept) == pytest.approx(least(table))
