"""Each shape that a kernel can take, against NumPy."""

import dask
import dask.array as da
import numpy as np
import pytest

import spores_dask as sd
from spores_dask import models
from spores_dask.api.compute import rewriting_of
from spores_dask.runtime import compiler
from spores_dask.runtime import kernels as calls
from spores_dask.runtime.program import Kernel

from .helpers import as_if_large, assert_optimized, random_sparse, to_dask

CHAINS = [
    "X.T @ (w * (X @ v)) + 0.1 * v",
    "X.T @ (U * (X @ V) - U * (U * (X @ V)).sum(axis=1, keepdims=True))",
    "((X != 0) * (U @ V.T - X)) @ V + 0.1 * U",
    "X.T @ (w / (1 + (X * np.log(U @ V.T + 1)).sum(axis=1)))",
]


def kernels_of(array):
    (part,) = rewriting_of([array], {}).parts
    steps = (step for template in part.lowered.templates for work, _ in template.job.passes for step in work.steps)
    return [step for step in steps if isinstance(step, Kernel)]


def written(text, rank, dtype="f8", chunks=(110, 40)):
    """The expression on Dask arrays, and its value. Some rows are empty, and so is one chunk."""
    rng, x = np.random.default_rng(0), random_sparse((200, 100), 0.4)
    x[::7] = x[110:, 80:] = 0
    values = {"U": rng.random((200, rank)), "V": rng.random((100, rank)), "w": rng.random(200), "v": rng.random(100)}
    arrays = {name: to_dask(array.astype(dtype), {0: 70, -1: -1}, "numpy") for name, array in values.items()}
    array = eval(text, {"np": da, "X": to_dask(x.astype(dtype), chunks), **arrays})
    return array, eval(text, {"np": np, "X": x, **values})


@pytest.mark.parametrize("text", CHAINS)
def test_blocks_of_rows(text):
    array, expected = written(text, 5)
    with as_if_large("always", layout="rows", tuning={"block-entries": 500}):
        assert any(kernel.block_entries == 500 for kernel in kernels_of(array))
        assert_optimized(array, expected)


@pytest.mark.parametrize("chunks", [(110, 40), (200, 100)])
def test_a_series_of_each_row_is_taken_in_blocks(chunks):
    array, expected = written("X.T @ (w * np.log(1 + np.exp(X @ v / 50)))", 1, chunks=chunks)
    with as_if_large("always", layout="rows", tuning={"series-entries": 300, "block-entries": 0}):
        assert [kernel.block_entries for kernel in kernels_of(array)[:1]] == [300]
        assert_optimized(array, expected)


@pytest.mark.parametrize(("rank", "lanes"), [(300, "<4 x double>"), (530, "masked.load.v16f64")])
def test_wide_factors_are_taken_in_vectors(rank, lanes, monkeypatch):
    monkeypatch.setattr(calls, "_BLOCK_CELLS", 7 * rank)
    x, rng = random_sparse((600, 560), 0.05), np.random.default_rng(0)
    u, v = rng.random((600, rank)), rng.random((560, rank))
    X, U, V = to_dask(x, (600, 280)), to_dask(u, -1, "numpy"), to_dask(v, -1, "numpy")
    array = ((X != 0) * (U @ V.T - X)) @ V + U
    with as_if_large("always", layout="rows"):
        assert any(lanes in kernel.source for kernel in kernels_of(array) if kernel.block_entries)
        assert_optimized(array, ((x != 0) * (u @ v.T - x)) @ v + u)


@pytest.mark.parametrize(("layout", "chunks"), [("rows", (110, 40)), ("rows", (30, 100)), ("grid", (110, 40))])
def test_float32_subtotals_of_columns_all_arrive(layout, chunks, monkeypatch):
    monkeypatch.setattr("spores_dask.runtime.program.LONG_SUM", 150)
    array, expected = written("X.T @ (U * w[:, None])", 19, "f4", chunks)
    with as_if_large("always", layout=layout, precision="input"):
        assert any(slot.role == "staged" for kernel in kernels_of(array) for slot in kernel.slots)
        assert_optimized(array, expected, rtol=1e-5)


def test_a_second_call_sees_values_that_were_changed_or_replaced():
    x, v = random_sparse((60, 50), 0.5), np.arange(50.0)
    X, product = to_dask(x, (30, 25)), sd.function(lambda X, v: X @ v)
    chunks = list(X.dask.values())
    with as_if_large("always"):
        np.testing.assert_allclose(sd.compute(product(X, v))[0], x @ v)
        for chunk in chunks:
            chunk.data *= 2
        np.testing.assert_allclose(sd.compute(product(X, v))[0], 2 * x @ v)
        for chunk in chunks:
            chunk.data = np.repeat(3 * chunk.data, 2)[::2]
        np.testing.assert_allclose(sd.compute(product(X, v))[0], 6 * x @ v)


@pytest.mark.parametrize("rank", [37, 48])
def test_strips_that_overlap_count_each_cell_once(rank):
    text = "X.T @ (np.exp(X @ V / 99) / np.exp(X @ V / 99).sum(axis=1, keepdims=True) - U)"
    array, expected = written(text, rank, chunks=(110, 100))
    with as_if_large("always", layout="rows", tuning={"most-lanes": 16}):
        sources = [kernel.source for kernel in kernels_of(array)]
        assert sources
        assert not any("masked" in source for source in sources)
        assert_optimized(array, expected)


def test_a_long_row_keeps_the_digits_of_float32():
    x, v = np.full((3, 200_000), 0.1, "f4"), np.ones((200_000, 4), "f4")
    array = (to_dask(x * (np.arange(3) < 1)[:, None], -1) @ to_dask(v, -1, "numpy")) ** 2 + 1
    with as_if_large("always", layout="rows", precision="input"):
        assert any(len(kernel.stages) > 1 for kernel in kernels_of(array))
        assert_optimized(array, np.repeat([[4e8], [1], [1]], 4, axis=1), rtol=4e-5)


def test_a_fit_reads_no_values_that_are_all_one(monkeypatch):
    formats, call = [], compiler.call
    monkeypatch.setattr(compiler, "call", lambda *given: (formats.append(given[1]), call(*given)))
    x, y = 1.0 * (random_sparse((90, 8), 0.3) > 0), np.random.default_rng(0).random(90)
    X = to_dask(x, (45, 8))
    for last in 1, 5:
        X.to_delayed()[-1, 0].compute().data[-1] = x.flat[np.flatnonzero(x)[-1]] = last
        formats.clear()
        with as_if_large("always"):
            model = models.GLM("gaussian", fit_intercept=False, tol=1e-10).fit(X, y)
        assert any(pieces.has_ones for pieces in formats)
        np.testing.assert_allclose(model.coef_, np.linalg.lstsq(x, y, rcond=None)[0], atol=1e-4)


@pytest.mark.parametrize("tuning", [3, {"lanes": 8}, {"most-lanes": -1}, {"gather-ahead": 1.5}])
def test_a_wrong_tuning_is_refused(tuning):
    array, _ = written("X @ V", 3)
    with dask.config.set({"spores.tuning": tuning}), pytest.raises(ValueError, match=r"spores\.tuning"):
        sd.compute(array)


def test_long_vectors_are_prefetched():
    array, expected = written(CHAINS[0], 1, chunks=(110, 100))
    counts = []
    for cells in 1000, 50:
        with as_if_large("always", layout="rows", tuning={"cached-cells": cells}):
            counts.append(sum(kernel.source.count("call void @llvm.prefetch") for kernel in kernels_of(array)))
            assert_optimized(array, expected)
    assert counts[0] < counts[1]
