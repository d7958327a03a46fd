"""The linear models' quasi-Newton steps reach what other solvers do, in few passes and without Newton's products."""

import collections
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.model_selection import KFold

from spores_dask import models
from spores_dask.solvers import linear, quasi_newton
from spores_dask.solvers.lbfgs import Memory
from spores_dask.solvers.runners import Runner

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
rng = np.random.default_rng(0)
WIDE = scipy.sparse.csr_matrix(scipy.sparse.random_array((300, 1100), density=0.02, rng=0))
SCORES = WIDE @ (rng.normal(0, 3, 1100) * (rng.random(1100) < 0.1)) + rng.normal(size=300)
LEVELS = np.hstack([np.eye(count)[rng.integers(count, size=300)] for count in (3, 8)])  # each adds up to the intercept
TARGETS = LEVELS @ rng.normal(size=11) + rng.normal(size=300)


def steps_of(model, X, y):
    with mock.patch.object(Runner, "_build", autospec=True, side_effect=Runner._build) as build:
        model.fit(X, y)
    return collections.Counter(call.args[1].__name__ for call in build.call_args_list)


def lasso_objective(model, alpha):
    return ((WIDE @ model.coef_ + model.intercept_ - SCORES) ** 2).mean() / 2 + alpha * abs(model.coef_).sum()


def test_whole_steps_solve_a_quadratic_in_as_many_steps_as_conjugate_gradients():
    curvatures, x, memory = np.repeat([1.0, 3, 10, 30], 5), rng.normal(size=20), Memory(5, 0.05)
    for _ in range(5):  # one more than there are eigenvalues, since each step's length is mended by the next
        x = x + (step := memory.step(curvatures * x, lambda vector: vector))
        memory = memory.with_pair(step, curvatures * step, lambda vector: vector @ vector)
    assert abs(x).max() < 1e-9


def test_a_wide_lasso_needs_no_product_with_the_hessian():
    steps = steps_of(model := models.GLM(alpha=0.01, l1_ratio=1), WIDE, SCORES)
    expected = linear_model.Lasso(0.01, tol=1e-12).fit(WIDE, SCORES)
    assert lasso_objective(model, 0.01) == pytest.approx(lasso_objective(expected, 0.01), rel=1e-9)
    assert ((model.coef_ != 0) == (expected.coef_ != 0)).all() and 10 < np.count_nonzero(model.coef_) < 200
    assert steps["evaluate"] == 1 and steps["differentiate"] < 60 and not steps["hessian_product"]


def test_newton_takes_over_from_steps_that_are_slow(monkeypatch):
    monkeypatch.setattr(linear, "_MOST_QUASI_STEPS", 1)
    assert steps_of(model := models.GLM(alpha=0.01, l1_ratio=1), WIDE, SCORES)["hessian_product"]
    expected = linear_model.Lasso(0.01, tol=1e-12).fit(WIDE, SCORES)
    assert lasso_objective(model, 0.01) == pytest.approx(lasso_objective(expected, 0.01), rel=1e-8)


def test_a_narrow_path_forms_one_hessian_for_each_fold():
    alphas = np.geomspace(0.3, 1e-3, 8)
    steps = steps_of(model := models.GLM(alpha=list(alphas), l1_ratio=0.9, cv=KFold(2)), LEVELS, TARGETS)
    expected = linear_model.ElasticNetCV(l1_ratio=0.9, alphas=alphas, cv=KFold(2), tol=1e-12, max_iter=10**5)
    expected.fit(LEVELS, TARGETS)
    np.testing.assert_allclose(model.cv_deviance_, expected.mse_path_, rtol=1e-5)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    assert steps["gram"] == 2 + 2 and steps["differentiate"] <= 4 * len(alphas) and not steps["hessian_product"]


@pytest.mark.parametrize("seed", range(20))
def test_a_working_set_solves_a_lasso_of_dependent_columns_from_any_start(seed):
    random = np.random.default_rng(seed)
    columns, start = random.normal(size=(8, 15)), random.normal(size=15) * (random.random(15) < 0.5)
    matrix, pull = columns.T @ columns + 1e-8 * np.eye(15), columns.T @ random.normal(size=8)
    x = quasi_newton._lasso(matrix, matrix @ start - pull, start, np.full(15, 0.2))
    slope = matrix @ x - pull
    np.testing.assert_allclose(slope[x != 0], -0.2 * np.sign(x[x != 0]), atol=1e-6)
    assert abs(slope).max() <= 0.2 + 1e-6
