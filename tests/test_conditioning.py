"""Linear models reach their minimum whatever the columns' scale and angle, or say that they did not.

Each table comes with well-scaled columns of the same span, on which other solvers find the minimum.
"""

from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import statsmodels.api as sm
from scipy import optimize, special
from sklearn.exceptions import ConvergenceWarning

import spores_dask as sd
from spores_dask import models
from spores_dask.solvers import linear
from spores_dask.solvers.runners import Runner

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # no false alarm, of separation or of anything else

ROWS = 400
rng = np.random.default_rng(0)
START, DURATION = np.round(1.7e9 + 3e7 * rng.random(ROWS)), np.round(rng.uniform(0, 1200, ROWS))
YEAR = rng.integers(1990, 2021, ROWS).astype(float)
POWERS = ((YEAR - 2005) / 15)[:, None] ** [1, 2, 3]
NORMAL, ROTATION = rng.normal(size=(ROWS, 3)), np.linalg.qr(rng.normal(size=(3, 3)))[0]
TABLES = {  # the columns, their well-scaled twins, and the true scores
    "times": (np.c_[START, START + DURATION], np.c_[(START - 1.7e9) / 1e7, DURATION / 600], DURATION / 600 - 1),
    "years": (YEAR[:, None] ** [1, 2, 3], POWERS, POWERS[:, 2] - POWERS[:, 1]),
    "scales": (NORMAL * [1, 1e-4, 1e-8] @ ROTATION * [1e-6, 1, 1e6], NORMAL, NORMAL.sum(axis=1) / 3),
}
OTHERS = scipy.sparse.random_array((ROWS, 40), density=0.2, rng=0)
LOG = sm.families.links.Log()
FAMILIES = {
    "gaussian": (sm.families.Gaussian(), lambda rng, mean: rng.normal(np.log(mean))),
    "binomial": (sm.families.Binomial(), lambda rng, mean: rng.binomial(1, mean / (1 + mean))),
    "poisson": (sm.families.Poisson(), lambda rng, mean: rng.poisson(mean)),
    "negative_binomial": (sm.families.NegativeBinomial(alpha=1.0), lambda rng, mean: rng.geometric(1 / (1 + mean)) - 1),
    "gamma": (sm.families.Gamma(LOG), lambda rng, mean: rng.gamma(3, mean / 3)),
    "inverse_gaussian": (sm.families.InverseGaussian(LOG), lambda rng, mean: rng.wald(mean, 10)),
    "tweedie": (sm.families.Tweedie(LOG, 1.5), lambda rng, mean: rng.gamma(rng.poisson(2 * mean), 0.5)),
}


def drawn(family, scores):
    return FAMILIES[family][1](np.random.default_rng(1), np.exp(scores))


@pytest.fixture(params=["narrow", "wide"])
def widened(request, monkeypatch):
    """Makes a table sparse, and wider than the limits up to which all columns are whitened."""
    if request.param == "narrow":
        return lambda X: X
    monkeypatch.setattr(linear, "_MOST_CELLS", 30**2)
    return lambda X: scipy.sparse.hstack([OTHERS, X], format="csr")


def dense(X):
    return X.toarray() if scipy.sparse.issparse(X) else X


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_agrees_with_statsmodels(family):
    for name, (X, scaled, scores) in TABLES.items():
        y = drawn(family, scores)
        model, expected = models.GLM(family).fit(X, y), sm.GLM(y, sm.add_constant(scaled), FAMILIES[family][0])
        expected = expected.fit(tol=1e-12)
        assert model.deviance_ == pytest.approx(expected.deviance, rel=1e-7) and model.df_resid_ == expected.df_resid
        if name != "scales":  # whose last coefficient is another one
            assert model.summary().z.iloc[-1] == pytest.approx(expected.tvalues[-1], rel=1e-3)


def test_the_sandwich_keeps_its_digits():
    X, scaled, scores = TABLES["years"]
    y = drawn("poisson", scores)
    expected = sm.GLM(y, sm.add_constant(scaled), sm.families.Poisson()).fit(cov_type="HC0").bse[-1] / 15**3
    found = models.GLM("poisson").fit(X, y).std_errors(X, y, robust=True)[-1]
    assert found == pytest.approx(expected * np.sqrt(ROWS / (ROWS - 4)), rel=1e-3)


def test_nearly_parallel_columns_are_no_separation(widened):
    for X, scaled, scores in TABLES.values():
        y = drawn("binomial", 3 * scores)
        expected = sm.GLM(y, sm.add_constant(dense(widened(scaled))), sm.families.Binomial()).fit()
        assert models.GLM("binomial").fit(widened(X), y).deviance_ == pytest.approx(expected.deviance, rel=1e-6)


def test_separation_by_the_difference_of_two_columns_is_warned_of():
    with pytest.warns(sd.PoorFitWarning, match="separate"):
        models.GLM("binomial").fit(TABLES["times"][0], DURATION > 600)


def test_float32_columns_are_whitened_in_float64():
    X = TABLES["times"][0].astype(np.float32)
    start, end = X.astype(float).T
    y = drawn("binomial", TABLES["times"][2])
    expected = sm.GLM(y, sm.add_constant(np.c_[start / 1e9, end - start]), sm.families.Binomial()).fit()
    assert models.GLM("binomial", dtype="float32").fit(X, y).deviance_ == pytest.approx(expected.deviance, rel=1e-7)


@pytest.mark.parametrize("kind", [models.L2SVM, models.MLR])
@pytest.mark.parametrize("count", [2, 3])
def test_classifiers_reach_the_minimum_of_their_objective(kind, count, widened):
    for X, _, scores in (TABLES["times"], TABLES["years"]):
        noise = np.random.default_rng(1).gumbel(size=(ROWS, count))
        labels, X = (2 * scores[:, None] * np.arange(count) + noise).argmax(axis=1), widened(X)
        design, Y = np.c_[dense(X), np.ones(ROWS)], labels[:, None] == (1 if count == 2 else np.arange(count))
        penalty = np.diag([1.0] * X.shape[1] + [kind is models.L2SVM])
        basis, triangle = np.linalg.qr(np.vstack([design, penalty]))

        def objective(flat, basis=basis, Y=Y):
            found, shrunk = np.split(basis @ flat.reshape(-1, Y.shape[1]), [ROWS])
            if kind is models.L2SVM:
                short = np.maximum(1 - (2 * Y - 1) * found, 0)
                loss, slope = short**2, -2 * short * (2 * Y - 1)
            elif count == 2:
                loss, slope = np.logaddexp(0, found) - Y * found, special.expit(found) - Y
            else:
                loss, slope = -special.log_softmax(found, axis=1) * Y, special.softmax(found, axis=1) - Y
            return loss.sum() + (shrunk**2).sum() / 2, (basis.T @ np.vstack([slope, shrunk])).ravel()

        least = optimize.minimize(
            objective, np.zeros(len(penalty) * Y.shape[1]), jac=True, method="L-BFGS-B", tol=1e-13
        )
        model = kind().fit(X, labels)
        reached = objective(triangle @ np.vstack([model.coef_.T, model.intercept_]))[0]
        assert reached == pytest.approx(least.fun, rel=1e-6)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_penalized_fits_reach_their_minimum(l1_ratio, widened):
    X, scaled, scores = TABLES["times"]
    X, scaled, y, alpha = widened(X), dense(widened(scaled)), drawn("binomial", scores), 2e-3
    width = X.shape[1]

    def objective(halves):
        """The other columns' coefficients are differences of two positive halves, and so are the twins'."""
        twins = halves[:width] - halves[width:-1]
        coef = np.r_[twins[:-2], twins[-2] / 1e7 - twins[-1] / 600, twins[-1] / 600]
        found, absolute = scaled @ twins + halves[-1], halves[: width - 2].sum() + halves[width:-3].sum()
        penalty = l1_ratio * (absolute + abs(coef[-2:]).sum()) + (1 - l1_ratio) * coef @ coef / 2
        return (np.logaddexp(0, found) - y * found).mean() + alpha * penalty

    bounds = [(0, None)] * (2 * width) + [(None, None)]
    least = optimize.minimize(
        objective, np.full(2 * width + 1, 0.01), bounds=bounds, tol=1e-12, options={"maxfun": 10**5}
    )
    model = models.GLM("binomial", alpha=alpha, l1_ratio=l1_ratio).fit(X, y)
    assert model.loss_history_[-1] == pytest.approx(least.fun, rel=1e-6)


def test_cross_validation_sees_what_parallel_columns_tell():
    X, scaled, scores = TABLES["times"]
    y = drawn("gaussian", scores)
    raw, twin = (models.GLM(alpha=[1e-9], cv=2).fit(columns, y) for columns in (X, scaled))
    np.testing.assert_allclose(raw.cv_deviance_, twin.cv_deviance_, rtol=1e-4)


def test_a_fit_that_cannot_tell_what_is_left_says_so(monkeypatch):
    monkeypatch.setattr(linear, "_MOST_CELLS", 1)
    monkeypatch.setattr(linear, "_MOST_FULL_CG_STEPS", 2)
    X, _, scores = TABLES["times"]
    with pytest.warns(ConvergenceWarning, match="stopped short"):
        models.GLM().fit(scipy.sparse.hstack([OTHERS, X]), drawn("gaussian", scores))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("scale", [1e170, 1e-170])
def test_columns_whose_squares_are_out_of_range_are_refused(scale):
    with pytest.raises(ValueError, match="Scale it"):
        models.GLM().fit(NORMAL * scale, NORMAL[:, 0])


def test_a_small_column_that_follows_from_large_ones_has_no_standard_error():
    X = np.c_[TABLES["times"][0], DURATION, NORMAL[:, 0]]
    model = models.GLM(fit_intercept=1).fit(X, NORMAL[:, 1])
    assert np.isnan(model.std_errors_).tolist() == [False, True, True, True, False] and model.df_resid_ == ROWS - 4


@pytest.mark.parametrize("model", [models.GLM("binomial", alpha=1e-2), models.L2SVM()])
def test_a_penalty_proves_an_ordinary_fit_without_a_gram_matrix(model):
    with mock.patch.object(Runner, "_run", autospec=True, side_effect=Runner._run) as run:
        X = scipy.sparse.random_array((ROWS, 400), density=0.02, rng=0)
        model.fit(X, drawn("binomial", X @ np.linspace(-1, 1, 400)))
    steps = [call.args[1].__name__ for call in run.call_args_list]
    assert "gram" not in steps and "hessian_product" not in steps and len(steps) <= 35
