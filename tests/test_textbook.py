import numpy as np
import pytest

import spores_dask as sd

from .catalog import tutorials
from .catalog.textbook import EXPRESSIONS, as_written, by_hand_names, operands, to_numpy
from .helpers import as_if_large, assert_optimized


@pytest.fixture(scope="module")
def small():
    return operands(230, 170, 600)


@pytest.fixture(scope="module")
def large():
    return operands(200_000, 100_000, 100_000)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_is_right_as_numpy_has_it(name, small):
    data, arrays = small
    expected = as_written(name, to_numpy(data), np)
    np.testing.assert_allclose(eval(EXPRESSIONS[name][1], by_hand_names(data)), expected, rtol=1e-8, atol=1e-9)
    with as_if_large():
        assert_optimized(as_written(name, arrays), expected)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_never_builds_the_dense_product(name, large):
    # Dask itself takes half a minute to write down the chunks of a dense tensor of the full size.
    data, arrays = operands(30_000, 20_000, 100_000) if "->ijk" in EXPRESSIONS[name][0] else large
    expression = as_written(name, arrays)
    assert max(np.prod(stage.shape) * stage.density for stage in sd.explain(expression).stages) < 1e8
    assert_optimized(expression, eval(EXPRESSIONS[name][1], by_hand_names(data)), rtol=1e-8)


@pytest.fixture(scope="module")
def for_tutorials():
    return tutorials.operands(40_000, 30_000, 200_000)


@pytest.mark.parametrize("name", tutorials.PROGRAMS)
def test_tutorial_programs_never_build_the_dense_product(name, for_tutorials):
    written, by_hand = tutorials.PROGRAMS[name]
    plan = sd.explain(expression := written(for_tutorials))
    assert max(np.prod(stage.shape) * stage.density for stage in plan.stages) < 1e8
    assert all(step.chunk_bytes < 1e8 for step in plan.steps_left.values())
    tutorials.compare(sd.compute(expression)[0], np.asarray(by_hand(for_tutorials)))
