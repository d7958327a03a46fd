"""`spores.precision = "input"`: float32 is multiplied as float32, and nothing else changes."""

import dask
import dask.array as da
import numpy as np
import pytest

import spores_dask as sd
from spores_dask.api.compute import rewriting_of

from .helpers import as_if_large, optimized, random_sparse, to_dask
from .random_expressions import check

pytestmark = pytest.mark.filterwarnings("error::spores_dask.CancellationWarning")

# Its square is 1 + 2**-11 in float32, and 2**-24 more in float64.
ROOT, SQUARE = np.float32(1 + 2**-12), np.float32(1 + 2**-11)


@pytest.fixture(params=["never", "always"])
def single(request):
    with as_if_large(request.param, precision="input"):
        yield


def arrays_of(values, chunks=70):
    return {name: to_dask(value, chunks, "coo" if name == "X" else "numpy") for name, value in values.items()}


def products_of(array):
    """The dtypes in which the plan multiplies arrays."""
    (part,) = rewriting_of([array], {}).parts
    stages = [step.stage for step in part.lowered.schedule.pipeline.steps if step.stage.method in ("loop", "blas")]
    return {op.dtype for stage in stages for op in stage.ops if op.kind == "mul" and len(op.labels) > 1}


def remainder(X, a, b):
    """0 in float32."""
    return X @ (a * a - b)


def telling():
    values = {"X": np.eye(40, dtype="f4"), "a": np.full((40, 3), ROOT), "b": np.full((40, 3), SQUARE)}
    return tuple(arrays_of(values, 16).values())


def by_compute(*arrays):
    return optimized(remainder(*arrays))[0]


def by_function(*arrays, traced=sd.function(remainder)):  # noqa: B008
    return sd.compute(traced(*arrays))[0]


def by_iterate(X, a, b):
    return next(sd.iterate(lambda a, X, b: (remainder(X, a, b),), (a,), (X, b)))[0].compute()


def by_grad(X, a, b):
    return optimized(sd.grad(lambda w: (w * remainder(X, a, b)).sum())(a))[0]


@pytest.mark.parametrize("way", [by_compute, by_function, by_iterate, by_grad])
def test_the_option_reaches_every_entry_point_and_every_cache(way):
    arrays = telling()
    for precision, expected in [("double", 2**-24), ("input", 0), ("double", 2**-24)]:
        with as_if_large(precision=precision, expand=False):
            np.testing.assert_array_equal(way(*arrays), np.full((40, 3), expected, "f4"), strict=True)


def test_both_precisions_can_be_held_on_one_cluster(client):
    arrays, held = telling(), {}
    for precision in ("double", "input"):
        with dask.config.set({"spores.precision": precision}):
            (held[precision],) = sd.persist(remainder(*arrays))
    assert (held["double"].compute() == 2**-24).all() and not held["input"].compute().any()


def test_a_bad_value_is_refused():
    with dask.config.set({"spores.precision": "single"}), pytest.raises(ValueError, match="one of double, input"):
        sd.compute(da.ones(3))


@pytest.mark.parametrize(
    "expression",
    [
        lambda X, a, b: remainder(X, a.astype("f8"), b),
        lambda X, a, b: remainder(X, a.astype("f8"), b).astype("f4"),
        lambda X, a, b: sd.grad(lambda w: (w * remainder(X, a.astype("f8"), b)).sum())(a),
    ],
)
def test_what_is_written_in_float64_stays_so(expression):
    with as_if_large(precision="input", expand=False):
        assert (optimized(expression(*telling()))[0] == 2**-24).all()


@pytest.mark.parametrize(
    "text",
    ["((X != 0) * (U @ V.T - X)) @ V + 0.1 * U", "X.T @ (U * np.exp(X @ V / 50))", "((1 + 3 * X) * (U @ V.T)) @ V"],
)
def test_products_are_float32(text, single):
    rng = np.random.default_rng(0)
    values = {"X": random_sparse((150, 120), 0.03), "U": rng.random((150, 21)), "V": rng.random((120, 21))}
    array = eval(text, {"np": da, **arrays_of({name: array.astype("f4") for name, array in values.items()})})
    expected = eval(text, {"np": np, **values})
    assert products_of(array) == {"float32"}
    np.testing.assert_allclose(optimized(array)[0], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("text", ["X.T @ U", "X.T.copy() @ U", "U.T @ U", "(U * U).sum(axis=0)", "(X * U).sum()"])
def test_long_sums_keep_their_digits(text, single):
    """Added one by one in float32, these terms would be wrong by 1e-3."""
    values = {"X": np.ones((200_000, 2), "f4"), "U": np.full((200_000, 2), 0.1, "f4")}
    arrays = arrays_of(values, -1) | {"Y": to_dask(values["X"].T, -1)}
    array = eval(text.replace("X.T.copy()", "Y"), arrays)
    expected = eval(text, {name: array.astype(float) for name, array in values.items()})
    np.testing.assert_allclose(optimized(array)[0], expected, rtol=2e-5)


def test_a_multiplied_out_loss_keeps_the_digits_that_it_has_as_written(single):
    rng = np.random.default_rng(0)
    u, v = (rng.random((n, 2)).astype("f4") * (rng.random((n, 1)) < 0.1) for n in (300, 200))
    x = (u @ v.T * (1 + 2e-3 * rng.normal(size=(300, 200)))).astype("f4")
    X, U, V = arrays_of({"X": x, "U": u, "V": v}).values()
    loss, term = ((X - U @ V.T) ** 2).sum(), U.T @ U  # a result that the loss shares
    assert sd.explain(loss, term).expanded
    np.testing.assert_allclose(optimized(loss, term)[0], ((x - u.astype(float) @ v.T) ** 2).sum(), rtol=1e-6)


def test_cells_that_lose_their_float32_digits_are_recomputed(single):
    rng = np.random.default_rng(0)
    x, u = random_sparse((200, 150), 0.01).astype("f4"), rng.random((200, 3)).astype("f4")
    x[:, 0] = 3e4 + rng.random(200)  # which float64 could afford
    values = {"X": x, "m": x.mean(axis=0), "U": u}
    X, m, U = arrays_of(values).values()
    product = (X - m).T @ U
    assert sd.explain(product).expanded and "float32" in products_of(product)
    np.testing.assert_allclose(optimized(product)[0], (x - values["m"].astype(float)).T @ u, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("weight", [None, np.linspace(1, 2, 32, dtype="f4")])
def test_distances_within_far_clusters_keep_their_digits(weight):
    rng = np.random.default_rng(0)
    a = (rng.random((2000, 32)) + 1000 * rng.random((4, 32))[np.arange(2000) % 4]).astype("f4")

    def distances(a):
        squares = (a[:, None] - a[None, :500]) ** 2
        return (squares if weight is None else weight * squares).sum(axis=2)

    lazy = distances(sd.asarray(a))
    with dask.config.set({"spores.precision": "input"}):
        assert sd.explain(lazy).expanded
        np.testing.assert_allclose(optimized(lazy)[0], distances(a), rtol=1e-4)


def test_each_row_of_a_product_has_a_cell_that_equals_its_maximum(single):
    rng = np.random.default_rng(0)
    u, v = rng.random((90, 20)).astype("f4"), rng.random((80, 20)).astype("f4")
    U, V = arrays_of({"U": u, "V": v}).values()
    scores = U @ V.T
    picked = (scores == scores.max(axis=1, keepdims=True)) @ V
    np.testing.assert_array_equal(optimized(picked)[0], v[(u.astype(float) @ v.T).argmax(axis=1)])


@pytest.mark.parametrize("seed", [1, 2, 3, 4, 5, 7, 8])
def test_random_programs(seed):
    assert check(seed, "never" if seed % 4 else "always", "input")
