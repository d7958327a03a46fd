"""A reordered product stays finite, and not zero, wherever the written one does."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest

import spores_dask as sd
from spores_dask.runtime import overflow

from .helpers import as_if_large, optimized, random_sparse, to_dask


def operands(a, b, w):
    rng = np.random.default_rng(0)
    values = {"A": rng.random((200, 3)) * a, "B": rng.random((3, 150)) * b, "w": rng.random(150) * w}
    values |= {"X": random_sparse((200, 150), 0.02) * a, "Y": random_sparse((150, 150), 0.02) * b}
    values |= {"u": np.log(a) + rng.random(200), "v": np.log(b) + rng.random(150)}
    return values, {name: to_dask(value, 70, "coo" if name in "XY" else "numpy") for name, value in values.items()}


@pytest.mark.parametrize("kernels", ["never", "always"])
@pytest.mark.parametrize("scales", [(1e-170, 1e170, 1e170), (1e170, 1e-170, 1e-170), (1e130, 1e-174, 1e-174)])
@pytest.mark.parametrize("text", ["(A @ B) @ w", "(X @ Y) @ w", "((np.exp(u)[:, None] * np.exp(v)) ** 2).sum(axis=1)"])
def test_factors_far_from_one(text, scales, kernels):
    values, arrays = operands(*scales)
    with as_if_large(kernels, expand_gain=1):
        array = eval(text, {"np": da, **arrays})
        plan = sd.explain(array)
        assert plan.cost_after < plan.cost_before
        np.testing.assert_allclose(optimized(array)[0], eval(text, {"np": np, **values}), rtol=1e-10)


def test_an_underflow_that_only_a_later_task_finds_harmful_is_an_error_or_is_run_again():
    values, arrays = operands(1e170, 1e-170, 1e-170)
    values["A"][:, 2], values["B"][2] = 0, 1  # so that not all of B @ w underflows
    A, B = (to_dask(values[name], 70, "numpy") for name in "AB")
    array = (A @ B) @ arrays["w"]
    expected = (values["A"] @ values["B"]) @ values["w"]
    with as_if_large():
        with pytest.raises(sd.AccuracyError, match="extended"):
            optimized(array)
        np.testing.assert_allclose(sd.compute(array)[0], expected, rtol=1e-10)
        with dask.config.set({"spores.precision": "extended"}):
            np.testing.assert_allclose(optimized(array)[0], expected, rtol=1e-10)


def test_a_harmless_underflow_has_each_factor_looked_at_once_in_a_job(monkeypatch):
    def attention(xp, A, H):
        scores = xp.where(A != 0, H @ H.T, -np.inf)
        return xp.exp(scores - scores.max(axis=1, keepdims=True)) @ H

    a, h = random_sparse((200, 200), 0.05) + np.eye(200), np.random.default_rng(0).random((200, 4))
    array, looks = attention(da, to_dask(a, (20, 200)), to_dask(h, -1, "numpy")), []
    look, end_step = overflow._largest_finite, overflow.RangeMonitor.end_step
    monkeypatch.setattr(overflow, "_largest_finite", lambda values: looks.append(values.size) or look(values))
    with (
        as_if_large("always", layout="rows", tuning={"slab-cells": 1}),
        mock.patch.object(overflow.RangeMonitor, "end_step", autospec=True, side_effect=end_step) as steps,
    ):
        np.testing.assert_allclose(optimized(array)[0], attention(np, a, h), rtol=1e-10)
    assert 0 < looks.count(h.size) <= len({call.args[0] for call in steps.call_args_list})


def test_what_overflows_as_written_is_still_infinite():
    _, arrays = operands(1e170, 1e170, 1e170)
    with as_if_large():
        assert np.isposinf(optimized((arrays["A"] @ arrays["B"]) @ arrays["w"])[0]).all()
