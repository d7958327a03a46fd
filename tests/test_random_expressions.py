"""`scripts/fuzz` runs these on many more examples."""

import os

import numpy as np
import pytest
from hypothesis import assume, given, note, seed, settings
from hypothesis import strategies as st

import spores_dask as sd

from .helpers import as_if_large, dense, optimized
from .random_expressions import expressions

EXAMPLES, SEED = int(os.environ.get("SPORES_FUZZ_EXAMPLES", 120)), int(os.environ.get("SPORES_FUZZ_SEED", 0))


def check(drawn, count, **options):
    sources, results = drawn
    assume(results)
    note("\n".join(pair.text for pair in sources + results))
    wanted = results[-count:]
    with as_if_large(**options):
        arrays = [pair.array for pair in wanted]
        plan = sd.explain(*arrays)
        note(str(plan))
        lifted = not any(array.name in plan.left_to_dask or not array.dask.dependencies[array.name] for array in arrays)
        values = optimized(*arrays) if lifted and not plan.left_to_dask else map(dense, sd.compute(*arrays))
    for pair, value in zip(wanted, values, strict=True):
        assert (value.shape, value.dtype) == (pair.value.shape, pair.value.dtype)
        np.testing.assert_allclose(
            value, pair.value, rtol=0, atol=max(pair.noise, 1e-11 * np.abs(pair.value * 1.0).max())
        )


@pytest.mark.filterwarnings("ignore")
@seed(SEED)
@settings(max_examples=EXAMPLES)
@given(expressions(), st.integers(1, 3), st.sampled_from(["auto", "auto", "rows", "columns", "grid"]))
def test_random_expressions_agree_with_numpy(drawn, count, layout):
    check(drawn, count, layout=layout, expand_gain=1, node_limit=400)


@pytest.mark.filterwarnings("ignore")
@seed(SEED)
@settings(max_examples=EXAMPLES // 5)
@given(expressions(), st.integers(1, 3), st.sampled_from(["rows", "rows", "columns", "grid"]))
def test_random_expressions_agree_with_numpy_in_kernels(drawn, count, layout):
    check(drawn, count, layout=layout, expand_gain=1, node_limit=400, kernels="always")
