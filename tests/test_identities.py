import numpy as np
import pytest

import spores_dask as sd

from .catalog.identities import IDENTITIES, NON_IDENTITIES, build, is_derived
from .helpers import as_if_large, dense


@pytest.mark.parametrize("entry", IDENTITIES, ids=lambda entry: entry["name"])
def test_identity_is_equivalent_derived_and_computed(entry):
    left, right, expected = build(entry)
    assert sd.equivalent(left, right) is True
    assert is_derived(left, right)
    with as_if_large():
        assert not sd.explain(left, right).left_to_dask.keys() - {left.name, right.name}
        for value in sd.compute(left, right):
            np.testing.assert_allclose(dense(value), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("entry", NON_IDENTITIES, ids=lambda entry: entry["name"])
def test_near_miss_is_neither_equivalent_nor_derived(entry):
    left, right, _ = build(entry)
    assert sd.equivalent(left, right) is False
    assert left.shape != right.shape or not is_derived(left, right)
