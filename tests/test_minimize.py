from contextlib import nullcontext

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

import spores_dask as sd

from .helpers import Ran

x = scipy.sparse.random_array((300, 8), density=0.4, rng=0, format="csr")
y = np.sign(x @ np.linspace(-2, 2, 8) + np.random.default_rng(0).normal(size=300))
START = {"w": np.zeros(8), "b": 0.0}
METHODS = ["newton-cg", "l-bfgs"]


def logistic(p, X, y, scale=1.0):
    return scale * (da.logaddexp(0, -y * (X @ p["w"] + p["b"])).sum() + (p["w"] ** 2).sum() / 2)


def assert_at_the_minimum(result):
    right, found = LogisticRegression(tol=1e-10).fit(x, y), dask.compute(result.x)[0]
    np.testing.assert_allclose([*found["w"], found["b"]], [*right.coef_[0], *right.intercept_], atol=1e-4)
    assert result.success and result.fun == result.loss_history[-1] and result.nit == len(result.loss_history)
    assert (np.diff(result.loss_history) <= 0).all()


@pytest.mark.parametrize("scale", [1.0, 1e-12])
@pytest.mark.parametrize("method", METHODS)
def test_it_reaches_scikit_learns_minimum(method, scale):
    with Ran() as ran:
        result = sd.minimize(logistic, START, (x, y, scale), method)
    assert_at_the_minimum(result)
    assert type(result.x["w"]) is np.ndarray and bool(result.nhev) == (method == "newton-cg")
    assert any(name.startswith("spores-stages") for name in ran.names)


@pytest.mark.parametrize("method", METHODS)
def test_it_steps_back_from_where_the_loss_is_not_defined(method):
    result = sd.minimize(lambda a: (100 * a - da.log(a)).sum(), np.full(3, 0.5, np.float32), method=method)
    np.testing.assert_allclose(result.x, 0.01, 1e-4)
    assert result.success and result.x.dtype == np.float32


@pytest.mark.parametrize("method", METHODS)
def test_a_steep_start_does_not_end_it_early(method):
    result = sd.minimize(lambda a: (da.exp(a) - 2 * a).sum(), np.array([30.0, 0]), method=method)
    np.testing.assert_allclose(result.x, np.log(2), 1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_a_flat_valley_is_no_silent_success(method):
    years = np.c_[np.ones(60), np.linspace(2000, 2010, 60)]
    target = 3 * years[:, 1] - 6000 + np.random.default_rng(0).normal(size=60)
    result = sd.minimize(lambda w, A: ((A @ w - target) ** 2).sum(), np.zeros(2), (years,), method)
    assert result.fun == pytest.approx(np.linalg.lstsq(years, target)[1][0], 1e-5)
    with pytest.warns(ConvergenceWarning, match=r"never moved start\[0\]"):
        sd.minimize(lambda p: p[0] ** 2 + (p[1] - 1) ** 2, (0.0, 0.0), method=method)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("loss", "start", "least"),
    [
        (lambda a: ((a**2 - 1) ** 2).sum(), np.zeros(3), 0),
        (lambda a: ((a**2 - 1) ** 2).sum(), np.array([0, 0.5]), 0),
        (lambda p: (p[0] * p[1] + p[2] - 1) ** 2 + p[2] ** 2, (0.0, 0.0, 0.0), 0),
        (lambda p: ((p[0] @ p[1].T - np.diag([3.0, 2, 1])) ** 2).sum(), (np.ones((3, 2)), np.ones((3, 2))), 1),
        (lambda a: (a**3 + a**4).sum(), np.zeros(1), -27 / 256),
    ],
)
def test_it_leaves_a_maximum_and_a_saddle(loss, start, least, method):
    result = sd.minimize(loss, start, method=method)
    assert result.success and result.fun == pytest.approx(least, abs=1e-5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("status", [1, 99])
def test_the_callback_the_bar_and_the_warning(method, status, capsys):
    def callback(so_far):
        seen.append(so_far)
        if so_far.nit == 2 and status == 99:
            raise StopIteration

    seen = []
    with pytest.warns(ConvergenceWarning, match="max_iter") if status == 1 else nullcontext():
        result = sd.minimize(logistic, START, (x, y), method, max_iter=2, callback=callback, verbose=True)
    assert (result.status, result.success, [step.fun for step in seen]) == (status, False, list(result.loss_history))
    assert (seen[-1].x["w"] == result.x["w"]).all() and "loss=" in capsys.readouterr().err


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "loss",
    [
        lambda a: -(a**2).sum(),
        lambda a: a.sum(),
        lambda a: -(a**3).sum(),
        lambda a: -np.exp(a).sum(),
        lambda a: -np.log(a).sum(),
        lambda a: np.log(a).sum(),
        lambda a: (a[0] - 3) ** 2 + a[1],
        lambda a: (a[0] - a[1]) ** 2 + a[1],
    ],
)
def test_a_loss_without_a_minimum_ends_soon(loss, method):
    with pytest.warns(ConvergenceWarning, match="no minimum|a minimum in its domain"):
        result = sd.minimize(loss, np.array([1.0, 2]), method=method)
    assert not result.success and result.nit < 80 and result.nfev < 500 and np.isfinite(result.x).all()


@pytest.mark.parametrize("method", METHODS)
def test_a_distant_minimum_below_zero_is_found(method):
    result = sd.minimize(lambda a: (a**2 - 2e12 * a).sum(), np.zeros(2), method=method)
    assert result.success and result.x == pytest.approx(1e12)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("loss", "start", "expected"),
    [
        (lambda a: (100 * a - np.log(a)).sum(), [5, 50], [0.01, 0.01]),
        (lambda a: (a - np.array([1e-3, 1, 30]) * np.log(a)).sum(), [900, 1e-4, 2], [1e-3, 1, 30]),
        (lambda a: (a - 0.2 * np.sqrt(a)).sum(), [40, 3], [0.01, 0.01]),
        (lambda a: -(999 * np.log(a) + np.log(1 - a)).sum(), [0.5, 0.01], [0.999, 0.999]),
        (lambda a: np.log(a[1]) + (1e-4 + (a[0] - 3) ** 2) / a[1], [0, 5], [3, 1e-4]),
    ],
)
def test_it_finds_a_minimum_near_the_edge_of_the_domain(loss, start, expected, method):
    result = sd.minimize(loss, np.array(start, float), method=method)
    assert result.success and result.x == pytest.approx(expected, 1e-2)


def test_the_usual_spellings_start_from_zeros():
    data, target, labels = x[:20].toarray(), y[:20], np.array([1.0, 0, 0, 0, 0])
    ridge = sd.minimize(lambda w: np.linalg.norm(data @ w - target) ** 2 + np.linalg.norm(w) ** 2, np.zeros(8))
    np.testing.assert_allclose(ridge.x, np.linalg.solve(data.T @ data + np.eye(8), data.T @ target), atol=1e-5)
    odds = sd.minimize(lambda z: (np.maximum(z, 0) - z * labels + np.log1p(np.exp(-abs(z)))).sum(), np.zeros(1))
    assert odds.x == pytest.approx(np.log(1 / 4), abs=1e-4)


def test_pandas_arguments_and_scipys_functions():
    table, target = pd.DataFrame(x.toarray()), pd.Series(y)
    fit = sd.minimize(lambda w, X, y: ((X @ w - y) ** 2).sum(), pd.Series(np.zeros(8)), (table, target))
    np.testing.assert_allclose(fit.x, np.linalg.lstsq(table, y)[0], atol=1e-5)

    def loss(W, X, labels):
        scores = X @ W
        return (logsumexp(scores, axis=1) - scores[np.arange(300), labels]).sum() + (W**2).sum()

    fit = sd.minimize(loss, np.zeros((8, 2)), (x, (target > 0).astype(int)))
    right = LogisticRegression(tol=1e-10, fit_intercept=False).fit(x, y)
    np.testing.assert_allclose(fit.x[:, 1] - fit.x[:, 0], right.coef_[0], atol=1e-4)


@pytest.mark.parametrize("change", ["closure", "argument", "series"])
def test_a_change_to_the_loss_is_followed(change):
    shift, target, offset = 0.0, np.ones(3), pd.Series(np.zeros(3))

    def loss(a, target, offset):
        return (np.cosh(a - target - offset - shift)).sum()

    def callback(progress):
        nonlocal shift
        if progress.nit == 1:
            shift -= change == "closure"
            target[:] -= change == "argument"
            offset.iloc[:] -= float(change == "series")

    found = sd.minimize(loss, np.full(3, 6.0), (target, offset), callback=callback)
    np.testing.assert_allclose(found.x, 0, atol=1e-3)


def test_a_loss_may_count_its_calls_and_draw_from_a_seed():
    calls = []

    def loss(a):
        calls.append(len(calls))
        return ((a - np.random.default_rng(0).random(3)) ** 2).sum()

    np.testing.assert_allclose(sd.minimize(loss, np.zeros(3)).x, np.random.default_rng(0).random(3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "adam"}, ValueError, "newton-cg, l-bfgs"),
        ({"start": np.zeros(3, int)}, TypeError, "start, which is an integer"),
        ({"start": x}, TypeError, "no sparse"),
        ({"start": -np.ones(3)}, ValueError, "the loss is nan"),
        ({"max_iter": 0}, ValueError, "max_iter"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        sd.minimize(lambda a: da.log(a).sum(), **{"start": np.ones(3)} | options)
