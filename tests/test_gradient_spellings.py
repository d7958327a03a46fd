"""Losses as NumPy, SciPy and pandas users spell them. Each is compared with differences of the plain function."""

import pickle
from functools import partial

import cloudpickle
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
from scipy.special import log_softmax, logsumexp

import spores_dask as sd

from .helpers import optimized
from .test_gradient_poles import by_differences

rng = np.random.default_rng(0)
Z, CUBE, DATA = rng.normal(size=(4, 3)), rng.normal(size=(4, 3, 2)), rng.normal(size=(5, 4))
ROWS, LABELS, WORDS = np.arange(4), np.array([0, 2, -1, 1]), np.array([[0, 0, 1], [2, 0, -1]])
TABLE = pd.DataFrame(DATA, list("vwxyz"), list("abcd"))
TARGET = pd.Series(rng.normal(size=5), TABLE.index)


def assert_as_plain(loss, at, *args, convert=lambda value: value):
    value, gradient = optimized(*sd.value_and_grad(loss)(convert(at), *map(convert, args)))
    np.testing.assert_allclose(value, loss(at, *args), equal_nan=False)
    np.testing.assert_allclose(gradient, by_differences(lambda x: loss(x, *args), at), 1e-5, 1e-7)


def weighted(x):
    """A sum in which every cell counts differently, so that another order shows."""
    return (np.sin(x) * np.arange(1, x.size + 1).reshape(x.shape)).sum()


@pytest.mark.parametrize("convert", [np.asarray, partial(da.from_array, chunks=2)], ids=["numpy", "dask"])
@pytest.mark.parametrize(
    ("step", "at"),
    [
        (lambda z: z[ROWS, LABELS], Z),
        (lambda z: (DATA[:4] @ z)[range(4), list(LABELS)], Z),
        (lambda z: z[ROWS[:, None], np.array([2, 0])], Z),
        (lambda z: z[WORDS], Z),
        (lambda z: z[:, 0][WORDS], Z),
        (lambda z: z[:, WORDS], CUBE),
        (lambda z: z[ROWS, :, LABELS % 2], CUBE),
        (lambda z: z[None, ..., LABELS, LABELS % 2], CUBE),
        (lambda z: z[ROWS > 1, [0, 2], 1], CUBE),
        (lambda z: np.take(z, WORDS, axis=0), Z),
        (lambda z: np.take_along_axis(z, LABELS[:, None], axis=1), Z),
        (lambda z: np.logaddexp.reduce(z + 1000, axis=1), Z),
        (lambda z: np.logaddexp2.reduce(z) + np.maximum.reduce(z, keepdims=True), Z),
        (lambda z: logsumexp(z + 1000, axis=1), Z),
        (lambda z: logsumexp(z, (0, 2), np.array([0, 2.0]), keepdims=True), CUBE),
        (lambda z: logsumexp([z[0], 2 * z[1]], axis=0), Z),
        (lambda z: logsumexp(Z, b=z**2), Z),
        (lambda z: scipy.special.softmax(z, axis=1), Z),
        (lambda z: log_softmax(z - 1000, 1)[ROWS, LABELS], Z),
        (lambda z: np.diff(z, axis=0), Z),
        (lambda z: np.broadcast_to(np.amax(z, 0) * [1, 2, 3], (5, 3)), Z),
    ],
)
def test_steps_that_dask_lacks(step, at, convert):
    assert_as_plain(lambda z: weighted(step(z)), at, convert=convert)


def cross_entropy(W, X, labels):
    return -log_softmax(X @ W, axis=1)[np.arange(len(labels)), labels].mean()


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array, lambda x: sd.asarray(scipy.sparse.csr_array(x))])
def test_labels_that_are_traced_or_lazy(kind):
    labels, gradient = np.array([0, 2, -1, 1, 1]), sd.grad(cross_entropy)
    expected = by_differences(lambda W: cross_entropy(W, DATA, labels), Z)
    for found in (gradient(Z, kind(DATA), da.from_array(labels, 2)), sd.function(gradient)(Z, kind(DATA), labels)):
        np.testing.assert_allclose(sd.compute(found)[0], expected, 1e-5)
    with pytest.raises(IndexError, match="index 3"):
        sd.compute(gradient(Z, kind(DATA), da.from_array(labels + 1)))


def test_picking_cells_of_a_product_builds_nothing_dense():
    U, (users, items) = np.ones((200_000, 2)), rng.integers(100_000, size=(2, 1000))
    gradient = sd.grad(lambda V: ((U @ V.T)[users, items] ** 2).sum() + (V[items.reshape(50, 20)] ** 2).sum())
    assert sd.explain(gradient(np.ones((100_000, 2)))).cost_after < 1


def test_scipys_functions_are_found_however_they_are_named_and_stay_as_they_are():
    def imports(z):
        from scipy.special import softmax

        assert scipy.special.softmax(np.zeros(2))[0] == 0.5 and type(logsumexp(np.zeros(2))) is np.float64
        return 2 * softmax(z)[0, 0]

    alias, before = logsumexp, dict(vars(scipy.special))
    for loss in (imports, lambda z: alias(z), partial(logsumexp, axis=(0, 1)), logsumexp):
        assert_as_plain(loss, Z)
    assert vars(scipy.special) == before


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, X, y: ((X @ w - y) ** 2).sum(),
        lambda w, X, y: np.mean(np.logaddexp(0, -y * X.dot(w))),
        lambda w, X, y: (y - w[0] * X["a"] - X[["b", "c"]] @ w[1:3]).std() + np.var(y * w[3]),
        lambda w, X, y: ((X * w) ** 2).mean().max() + (X * w).sum(axis=1)["x"],
        lambda w, X, y: ((y.where(y > 0) - X.values @ w) ** 2).mean(),
        lambda w, X, y: (r := TARGET - TABLE @ w) @ r + np.where(y > 0, r, 0).sum() + r.to_numpy().std(),
        lambda w, X, y: w[(y > 0).astype(int)].sum() + np.dot(X, w).var(),
    ],
)
def test_pandas_keeps_its_meaning(loss):
    assert_as_plain(loss, Z[:, 0], TABLE, TARGET)


@pytest.mark.parametrize(
    ("loss", "X"),
    [
        (lambda w, X: X.multiply(w).power(2).sum(), scipy.sparse.csr_array(DATA)),
        (lambda w, X: ((X * w) ** 2).sum() / X.nnz, scipy.sparse.csr_matrix(DATA)),
        (lambda w, X: np.square(X * w[:, None]).sum(), DATA.view(np.matrix)),
        (lambda w, X: np.tanh(scipy.sparse.csr_matrix(X) * w).sum(), DATA),
        (lambda w, X: ((y := X @ w)[1:].__imul__(y[0]), y @ y)[1], DATA),
    ],
)
def test_scipys_meanings_and_writes_are_derived(loss, X):
    assert_as_plain(loss, Z[:, 0], X)
    assert sd.minimize(loss, Z[:, 0], (X,), callback=lambda _: next(iter(()))).loss_history[0] < loss(Z[:, 0], X)


def test_a_series_may_vary():
    gradient = sd.grad(lambda y: y.var() + y["x"])(TARGET)
    np.testing.assert_allclose(gradient.compute(), (TARGET - TARGET.mean()) / 2 + (TARGET.index == "x"))


@pytest.mark.parametrize(
    ("loss", "argument", "message"),
    [
        (lambda w, y: (TABLE @ w - y).sum(), TARGET[::-1], "labels differ"),
        (lambda w, y: (y * w[0]).cumsum().sum(), TARGET, "to_numpy"),
        (lambda w, X: (X * w[0]).sum().sum(), TABLE.assign(town="Alby"), "column 'town'"),
    ],
)
def test_what_would_have_another_meaning_is_refused(loss, argument, message):
    with pytest.raises(TypeError, match=message):
        sd.grad(loss)(Z[:, 0], argument)
    with pytest.raises(TypeError, match=message):
        sd.minimize(loss, Z[:, 0], (argument,))


@pytest.mark.parametrize("name", ["sum", "mean", "prod", "max", "std"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_pandas_skips_a_nan_that_the_loss_makes(name):
    assert (TARGET < 0).any() and (TARGET > 0).sum() > 1
    assert_as_plain(lambda w, y: getattr(np.log(y * w), name)(), np.arange(1.0, 6), TARGET)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_so_do_numpys_functions_that_call_pandas():
    assert_as_plain(lambda w, y: np.amax(z := np.sqrt(y * w)) + w[np.argmin(z)], np.arange(1.0, 6), TARGET)


@pytest.mark.parametrize(
    "pick",
    [
        lambda z: z[ROWS, LABELS],
        lambda z: z[WORDS],
        lambda z: np.take_along_axis(z, LABELS[:, None], axis=1),
        lambda z: np.logaddexp.reduce(z, axis=1),
    ],
)
def test_the_results_of_dasks_own_functions_take_these_steps_too(pick):
    def loss(z, module):
        return weighted(pick(module.where(z > 0, z, z * z)))

    expected = by_differences(partial(loss, module=np), Z)
    np.testing.assert_allclose(sd.grad(loss)(Z, da).compute(), expected, 1e-5, 1e-7)
    with pytest.raises(NotImplementedError):
        da.from_array(Z)[ROWS, LABELS]


def test_a_function_that_is_an_argument_stays_the_one_of_that_name():
    assert_as_plain(lambda z, link: weighted(link(z) * (2 if link is log_softmax else 1)), Z, log_softmax)


def test_a_function_that_a_loss_makes_can_be_sent_to_a_worker():
    def loss(z):
        return logsumexp(z), lambda: DATA.sum()

    assert pickle.loads(cloudpickle.dumps(sd.grad(loss, has_aux=True)(Z)[1]))() == DATA.sum()


@pytest.mark.parametrize(
    "smooth",
    [
        lambda z: np.where(z >= 1, np.maximum(z, 1), z),
        lambda z: np.where(z <= 1, np.minimum(1, z) ** 2, 2 * z - 1),
        lambda z: np.where(-2 * z < -2, 2 * z - 1, np.clip(z, -5, 1) ** 2),
    ],
)
def test_a_tie_with_any_number_takes_the_side_of_the_losss_comparison(smooth):
    assert_as_plain(lambda z: smooth(z).sum(), np.array([0.0, 1, 2]))
