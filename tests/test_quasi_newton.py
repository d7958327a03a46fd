"""The linear models' quasi-Newton steps reach what other solvers do, in few passes and without Newton's products."""

import collections
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.model_selection import KFold

from spores_dask import models
from spores_dask.models import working_sets
from spores_dask.models.regression import Regression
from spores_dask.runtime import workspaces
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
    with mock.patch.object(Runner, "_run", autospec=True, side_effect=Runner._run) as run:
        model.fit(X, y)
    return collections.Counter(call.args[1].__name__ for call in run.call_args_list)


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


@pytest.mark.parametrize("l1_ratio", [1, 0.7])
def test_a_wide_path_on_working_sets_is_that_of_all_columns(l1_ratio, monkeypatch):
    monkeypatch.setattr(working_sets, "_LEAST_COLUMNS", 100)
    alphas, options = [0.05, 0.02, 0.005], {"l1_ratio": l1_ratio, "tol": 1e-12, "max_iter": 10_000}
    with mock.patch.object(Regression, "on_columns", autospec=True, side_effect=Regression.on_columns) as narrowed:
        model = models.GLM(alpha=alphas, l1_ratio=l1_ratio, cv=KFold(2)).fit(WIDE, SCORES)
    assert {len(call.args[1]) for call in narrowed.call_args_list} == {100, 400}
    for coef, alpha in zip(model.coef_path_, alphas, strict=True):
        np.testing.assert_allclose(coef, linear_model.ElasticNet(alpha, **options).fit(WIDE, SCORES).coef_, atol=2e-3)
    expected = linear_model.ElasticNetCV(alphas=alphas, cv=KFold(2), **options).fit(WIDE, SCORES)
    np.testing.assert_allclose(model.cv_deviance_, expected.mse_path_, rtol=1e-3)


def test_a_column_that_helps_only_beside_another_joins_the_working_set(monkeypatch):
    monkeypatch.setattr(working_sets, "_LEAST_COLUMNS", 100)
    signal, nuisance = np.linalg.qr(np.c_[np.ones(300), SCORES, TARGETS])[0].T[1:] * 17
    X = scipy.sparse.hstack([WIDE, np.c_[signal + nuisance, nuisance]], format="csr")  # y is orthogonal to the last
    model = models.GLM(alpha=[0.1, 0.05], l1_ratio=1, cv=KFold(2)).fit(X, signal)
    expected = linear_model.Lasso(0.1, tol=1e-12).fit(X, signal).coef_
    assert expected[-1] < -0.5
    np.testing.assert_allclose(model.coef_path_[0], expected, atol=1e-4)


def start_and_end_times(seed, width, shift):
    """Only the difference of two columns tells y, and a third column is huge."""
    rng, x = np.random.default_rng(seed), scipy.sparse.random_array((600, 2400), density=0.02, rng=seed).toarray()
    y = x[:, :15] @ (3 * rng.normal(size=15)) + 0.3 * rng.normal(size=600)
    x[:, 22] = 10 * rng.normal(size=600) + 5 * y + shift
    x[:, 23], x[:, 1] = x[:, 22] + y / 2, 1e8 * x[:, 1]
    return scipy.sparse.csr_array(x[:, :width]), y


def test_a_column_with_a_huge_mean_enters_with_the_right_sign():
    plain, shifted = (models.GLM(alpha=0.03, l1_ratio=1).fit(*start_and_end_times(0, 400, s)) for s in (0, 1e9))
    assert shifted.loss_history_[-1] == pytest.approx(plain.loss_history_[-1], rel=1e-6)
    assert shifted.coef_[22] < -1.5


def test_folds_are_confirmed_where_columns_are_nearly_parallel():
    X, y = start_and_end_times(2, 2400, 0)
    found = models.GLM(alpha=[0.03], l1_ratio=1, cv=KFold(3)).fit(X, y).cv_deviance_[0]
    for deviance, (fitted, held) in zip(found, KFold(3).split(y), strict=True):
        alone = models.GLM(alpha=0.03, l1_ratio=1).fit(X[fitted], y[fitted])
        assert deviance == pytest.approx(((alone.predict(X[held]) - y[held]) ** 2).mean(), rel=3e-3)


def test_a_wide_path_may_end_without_a_penalty(monkeypatch):
    monkeypatch.setattr(working_sets, "_LEAST_COLUMNS", 500)
    model = models.GLM(alpha=[0.01, 0], l1_ratio=1, cv=2).fit(WIDE, SCORES)
    assert np.std(WIDE @ model.coef_path_[-1] - SCORES) < 1e-6


@pytest.mark.parametrize("family", ["binomial", "gamma"])
def test_the_usual_links_leave_no_row_to_numpy(family):
    y = SCORES > 0 if family == "binomial" else np.exp(SCORES / 5)
    with mock.patch.object(workspaces, "dense_evaluator", side_effect=workspaces.dense_evaluator) as by_numpy:
        assert steps_of(models.GLM(family, alpha=0.01), WIDE, y)["differentiate"]
    assert not [call for call in by_numpy.call_args_list if len(y) in call.args[0].sizes]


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
