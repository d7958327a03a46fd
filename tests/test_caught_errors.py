"""A function that catches the error of a tracer is refused, since its `except` branch gives other values."""

import dask
import numpy as np
import pytest
from distributed import Client

import spores_dask as sd


def normalized(x):
    try:
        total = float(x.sum())
    except TypeError:
        total = 1.0
    return x / total


def assert_refused():
    x = np.arange(3.0)
    with pytest.raises(sd.TracingError, match="catches the error"):
        sd.function(normalized)(x)
    with pytest.raises(sd.TracingError, match="catches the error"):
        next(sd.iterate(normalized, (x,)))
    with pytest.raises(sd.TracingError, match="catches the error"):
        sd.grad(lambda x: normalized(x)[1])(x)


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
def test_a_caught_request_for_a_value_is_refused(scheduler):
    with dask.config.set(scheduler=scheduler):
        assert_refused()


def test_so_it_is_on_a_cluster():
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        assert_refused()
