import dask.array as da
import numpy as np
import pytest

import spores_dask as sd

from .helpers import dense, random_sparse, to_dask

x, v = random_sparse((12, 8)), np.arange(8.0)


def test_it_is_traced_once_and_takes_scalars_and_numpy_at_run_time():
    traces = []

    @sd.function
    def step(X, v, rate=1.0):
        traces.append(X)
        return v - rate * (X.T @ (X @ v)), X.sum()

    for scale in (1.0, 2.5):
        results = step(to_dask(scale * x, 5), v + scale, rate=scale)
        assert all(result.name.startswith("spores-") for result in results)
        np.testing.assert_allclose(results[0].compute(), v + scale - scale**3 * x.T @ x @ (v + scale))
        assert sd.compute(*results)[1] == scale * x.sum()
    assert len(traces) == 1
    step(to_dask(x, 4), v, rate=1.0)
    assert len(traces) == 2


def test_opaque_steps_are_bound_to_each_call():
    @sd.function
    def shifted(X, v):
        scores = (X @ v)[2:]
        return {"top": (scores - scores.max()) * 2, "same": v}

    X = to_dask(x, 5)
    for own, result in zip((v, -v), sd.compute(shifted(X, v), shifted(X, -v)), strict=True):
        np.testing.assert_allclose(result["top"], 2 * ((x @ own)[2:] - (x @ own)[2:].max()))
        np.testing.assert_array_equal(result["same"], own)


def test_an_integer_that_is_needed_joins_the_signature():
    total = sd.function(lambda X, axis, power, factor: (X**power).sum(axis=axis) * factor)
    for axis, power in ((0, 2), (1, 3)):
        np.testing.assert_allclose(dense(total(to_dask(x, 5), axis, power, 4).compute()), 4 * (x**power).sum(axis))


def test_a_python_number_does_not_widen_float32():
    assert sd.function(lambda a, b: a * b)(da.ones(3, dtype="f4"), 0.5).compute().dtype == np.float32


def test_later_changes_to_an_argument_are_not_seen():
    own = v.copy()
    result = sd.function(lambda X, v: X @ v)(to_dask(x, 5), own)
    own[:] = 0
    np.testing.assert_allclose(result.compute(), x @ v)


@pytest.mark.parametrize("f", [lambda X, a: X if a > 0 else -X, lambda X, a: X * float(X.sum())])
def test_a_branch_on_a_traced_value_is_an_error(f):
    with pytest.raises(sd.TracingError, match="needs the value of a traced argument"):
        sd.function(f)(to_dask(x, 5), 1.0)


def test_a_column_of_scipy_chunks_is_a_vector():
    X = to_dask(x, 4, "csr_matrix")
    (column,) = sd.compute(sd.function(lambda X: X[:, 2] * 2)(X))
    np.testing.assert_array_equal(dense(column), 2 * x[:, 2], strict=True)
