"""Indexes a sparse array without entries, and then a scalar, whose coordinates are empty although it has an entry."""

import numpy as np
import sparse

import spores_dask  # noqa: F401

empty = sparse.COO(np.empty((2, 0), np.intp), np.empty(0), (4, 5), fill_value=2.0)
np.testing.assert_array_equal(empty[1:3, ::-2].todense(), np.full((2, 3), 2.0))
assert sparse.COO(np.empty((0, 1), np.intp), np.array([5.0]), ())[()] == 5
