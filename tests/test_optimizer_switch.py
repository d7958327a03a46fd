"""With `spores.optimize` false nothing is planned, by any way in. With it true, the journal lists every plan's runs."""

import itertools

import dask
import numpy as np
import pytest
import scipy.sparse

import spores_dask as sd
from spores_dask.execute import journal

MATRIX = scipy.sparse.random_array((60, 40), density=0.2, rng=0, format="csr")
START = np.random.default_rng(0).random(40)


def step(v, X):
    return (X.T @ (X @ v) / 20,)


def enabled(X):
    with sd.enabled():
        return step(START, X)[0].compute()


WAYS = {
    "compute": lambda X: sd.compute(*step(START, X))[0],
    "persist": lambda X: sd.persist(*step(START, X))[0],
    "enabled": enabled,
    "function": lambda X: sd.function(step)(START, X)[0],
    "iterate": lambda X: next(sd.iterate(step, (START,), (X,)))[0],
}


def planned(action, optimize):
    """The action's result, and how often it ran jobs of ours."""
    X = sd.asarray(MATRIX).persist()
    with dask.config.set({"spores.optimize": optimize}), journal.recording() as ran:
        result = action(X)
    return result, sum(bool(rewriting.bindings) for rewriting in ran)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_in_honours_the_switch(way, optimize):
    result, runs = planned(WAYS[way], optimize)
    np.testing.assert_allclose(np.asarray(result), step(START, MATRIX)[0])
    assert bool(runs) == optimize


def test_each_iteration_of_a_loop_is_listed_and_the_plain_loop_agrees():
    def loop(count):
        return lambda X: np.asarray(next(itertools.islice(sd.iterate(step, (START,), (X,)), count - 1, None))[0])

    (_, short), (result, long) = planned(loop(2), True), planned(loop(5), True)
    assert long - short == 3
    np.testing.assert_allclose(planned(loop(5), False)[0], result)


@pytest.mark.parametrize("name", ["ALS", "PNMF", "GLM"])
def test_a_model_honours_the_switch(name):
    def fit(X):
        model = getattr(sd.models, name)(max_iter=1, tol=0)
        if name == "GLM":
            return model.fit(X, MATRIX @ START).loss_history_
        return model.set_params(n_components=2, random_state=0).fit(X).loss_history_

    (optimized, runs), (plain, none) = planned(fit, True), planned(fit, False)
    assert runs and not none
    np.testing.assert_allclose(plain, optimized, rtol=1e-5)


def test_what_stock_dask_cannot_do_is_refused(tmp_path):
    for action in (
        lambda X: sd.grad(lambda v: (X @ v).sum())(START),
        lambda X: sd.iterate(step, (START,), (X,), checkpoint=tmp_path),
        lambda X: sd.models.PNMF(2, checkpoint=tmp_path).fit(X),
    ):
        with pytest.raises(RuntimeError, match=r"needs the optimizer, but spores\.optimize is false"):
            planned(action, False)
