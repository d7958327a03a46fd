import dask.array as da
import numpy as np
import pytest
import scipy.sparse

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


def test_a_python_number_meets_narrow_dtypes_as_in_numpy():
    above = sd.function(lambda a, threshold: (a > threshold).sum())
    assert [above(da.full(4, 0.1, dtype="f4"), threshold).compute() for threshold in (0.1, 0.05)] == [0, 4]
    assert sd.function(lambda a, n: ((a - n) > 0).sum())(da.ones(3, dtype="u1"), 2).compute() == 3


def test_masks_hold_and_read_only_views_are_copied():
    total, own = sd.function(lambda a: a.sum()), np.ones(3)
    assert total(np.ma.array([1.0, 2.0], mask=[0, 1])).compute() == 1
    result = total(np.broadcast_to(own, own.shape))
    own[:] = 0
    assert result.compute() == 3


def test_a_large_lazy_argument_is_fused_inside_a_container():
    X, U = sd.asarray(scipy.sparse.eye_array(300_000)), da.ones((300_000, 2))
    result = sd.function(lambda pair: (pair[0] * pair[1]).sum())((X, U @ U.T))
    assert len(dict(result.dask)) < 100 and dense(result.compute()) == 600_000
