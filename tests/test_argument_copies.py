"""The copy of a CSR argument, which calls share, is out of the reach of their results."""

import numpy as np
import pytest
import scipy.sparse

import spores_dask as sd


@pytest.mark.parametrize("view", [lambda X: X, lambda X: X[:30], lambda X: X.T.T, lambda X: X.reshape(40, 60)])
def test_changing_a_persisted_result_leaves_other_calls_alone(view):
    X, w = scipy.sparse.random_array((60, 40), density=0.1, rng=0, format="csr"), np.arange(40.0)
    expected, viewed = view(X.toarray()), sd.function(view)
    product, other, changed = sd.function(lambda X, w: X @ w)(X, w), viewed(X).persist(), viewed(X).persist()
    for chunk in changed.to_delayed().ravel():
        chunk.compute().data[:] = 0
    assert not changed.compute().todense().any()
    np.testing.assert_allclose(product.compute(), X @ w)
    np.testing.assert_array_equal(other.compute().todense(), expected)
