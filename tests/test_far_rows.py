"""A row whose mean rounds to 0 or 1 keeps its say in a linear fit."""

import numpy as np
import pytest
from scipy import optimize, special

from spores_dask import models

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
rng = np.random.default_rng(0)
NEAR, CHANCE = rng.normal(size=200), rng.random(200)
LOG_CHANCES = {  # of a success and of a failure
    "logit": lambda eta: (special.log_expit(eta), special.log_expit(-eta)),
    "probit": lambda eta: (special.log_ndtr(eta), special.log_ndtr(-eta)),
    "cloglog": lambda eta: (np.log(-np.expm1(-np.exp(eta))), -np.exp(eta)),
}


def minimum(loss, slope):
    return optimize.minimize(loss, [slope, 0], method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-13}).x


@pytest.mark.parametrize(
    ("link", "far", "model"),
    [
        ("logit", 999, models.GLM("binomial")),
        ("logit", -999, models.MLR(C=1e6)),
        ("probit", -60, models.GLM("binomial", "probit")),
        ("cloglog", 7, models.GLM("binomial", "cloglog")),
    ],
)
def test_a_far_row_with_the_unlikely_label_pulls_on_the_fit(link, far, model):
    x, y = np.r_[far, NEAR], np.r_[far < 0, special.expit(2 * NEAR) > CHANCE].astype(int)
    weights = np.r_[1, np.full(200, 1e4 if link == "cloglog" else 500)]
    best = minimum(lambda b: -np.average(np.where(y, *LOG_CHANCES[link](b[0] * x + b[1])), weights=weights), 0.1)
    model.fit(x[:, None], y, weights)
    np.testing.assert_allclose(np.append(model.coef_, model.intercept_), best, atol=2e-4)


@pytest.mark.parametrize("count", [0, 1])
def test_a_poisson_mean_may_round_to_zero(count):
    x = np.r_[2000, abs(NEAR)]
    y, weights = np.r_[count, np.random.default_rng(1).poisson(np.exp(2 - x[1:]))], np.r_[1, np.full(200, 500)]
    best = minimum(lambda b: np.average(np.exp(eta := b[0] * x + b[1]) - y * eta, weights=weights), -1)
    model = models.GLM("poisson").fit(x[:, None], y, weights)
    np.testing.assert_allclose(np.append(model.coef_, model.intercept_), best, atol=2e-4)
    assert np.isfinite(model.std_errors()).all()


@pytest.mark.parametrize("far", [1e8, 1e12])
@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (models.GLM("binomial"), 2),
        (models.GLM("binomial", alpha=0.01, l1_ratio=1), 2),
        (models.MLR(), 2),
        (models.MLR(), 3),
    ],
)
def test_a_far_row_with_the_likely_label_does_not_end_the_fit(model, classes, far):
    X = np.c_[NEAR, np.roll(NEAR, 1)]
    y = np.digitize(X @ [2, 1] + special.logit(CHANCE), [0, 1][: classes - 1])
    X[0, 0], y[0] = 30, classes - 1
    expected = model.fit(X, y).coef_  # the row is already fitted as certain
    X[0, 0] = far
    np.testing.assert_allclose(model.fit(X, y).coef_, expected, atol=2e-3)
