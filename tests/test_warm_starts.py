"""A warm start on other data ends where a new fit does."""

import numpy as np
import pytest
import scipy.sparse
from scipy.special import kl_div
from sklearn import linear_model, svm

from spores_dask import models

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 4))
SCORES = X[:, 0] + rng.normal(size=300)


@pytest.mark.parametrize("scale", [30, 1000])
def test_a_glm_forgets_coefficients_under_which_the_means_explode(scale):
    y = np.round(np.exp(SCORES))
    expected = linear_model.PoissonRegressor(alpha=0, tol=1e-10).fit(X[::-1], y)
    model = models.GLM("poisson", warm_start=True).fit(X, y).fit(scale * X[::-1], y)
    np.testing.assert_allclose(scale * model.coef_, expected.coef_, atol=1e-4)


def test_a_classifier_forgets_coefficients_of_columns_in_other_units():
    expected = svm.LinearSVC(C=1e6, tol=1e-10).fit(X[::-1], SCORES > 0)
    model = models.L2SVM(warm_start=True).fit(X, SCORES > 0).fit(1e8 * X[::-1], SCORES > 0)
    np.testing.assert_allclose(1e8 * model.coef_, expected.coef_, atol=1e-3)


def test_a_second_path_also_begins_at_the_penalty_that_leaves_no_coefficient():
    model = models.GLM("gaussian", alpha="cv", l1_ratio=1, cv=2, warm_start=True).fit(X, SCORES).fit(X, SCORES)
    assert model.alphas_[0] == pytest.approx(abs(X.T @ (SCORES - SCORES.mean())).max() / len(X))


def test_pnmf_learns_rows_and_columns_that_had_no_entries():
    counts = np.outer(np.arange(1.0, 9), np.arange(1.0, 7))
    earlier = counts.copy()
    earlier[:2], earlier[:, :2] = 0, 0
    model = models.PNMF(1, tol=0, max_iter=60, warm_start=True, random_state=0).fit(scipy.sparse.csr_array(earlier))
    model.fit(scipy.sparse.csr_array(counts))
    assert kl_div(counts, model.row_factors_ @ model.components_).sum() < 1e-3
