"""The GLM on tables: categories, penalties, standard errors, and fits that have no easy start or no end."""

import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import statsmodels.api as sm
from sklearn import linear_model, svm
from sklearn.model_selection import GridSearchCV, KFold

import spores_dask as sd
from spores_dask import models

from .helpers import Ran

rng = np.random.default_rng(0)
ROWS = 600
TABLE = pd.DataFrame(
    {
        "age": rng.normal(40, 10, ROWS),
        "region": rng.choice(["north", "east", "south"], ROWS),
        "band": pd.Categorical(rng.choice([30, 10, 20], ROWS), [30, 10, 20, 99]),
        "code": rng.choice([7, 8, 11], ROWS),
    }
)
DESIGN = sm.add_constant(
    pd.get_dummies(
        TABLE.assign(band=TABLE.band.cat.remove_unused_categories()), columns=TABLE.columns[1:], drop_first=True
    )
).astype(float)
OFFSET, WEIGHTS = np.log(rng.uniform(0.5, 2, ROWS)), rng.uniform(0.5, 2, ROWS)
MEAN = np.exp(DESIGN.to_numpy() @ np.r_[-0.5, 0.02, rng.normal(0, 0.3, 6)] + OFFSET)
CLAIMS, SIZES = rng.poisson(MEAN * rng.gamma(2, 0.5, ROWS)), rng.gamma(3, MEAN / 3)


@pytest.mark.parametrize(
    ("family", "theirs", "y"),
    [
        ("poisson", sm.families.Poisson(), CLAIMS),
        ("negative_binomial", sm.families.NegativeBinomial(alpha=1.0), CLAIMS),
        ("gamma", sm.families.Gamma(sm.families.links.Log()), SIZES),
        ("binomial", sm.families.Binomial(), 1.0 * (CLAIMS > 0)),
    ],
)
def test_a_table_with_categories_and_exposure_agrees_with_statsmodels(family, theirs, y):
    with Ran() as ran:
        model = models.GLM(family, categorical=["code"], tol=1e-13).fit(TABLE, y, WEIGHTS, OFFSET)
    assert any(name.startswith("spores-") for name in ran.names)
    expected = sm.GLM(y, DESIGN, theirs, OFFSET, var_weights=WEIGHTS).fit(tol=1e-12)
    table = model.summary()
    names = "intercept age region[north] region[south] band[10] band[20] code[8] code[11]"
    assert table.index.tolist() == names.split()
    np.testing.assert_allclose(table.coef, expected.params, atol=1e-5)
    np.testing.assert_allclose(model.std_errors(), expected.bse, rtol=1e-4)
    np.testing.assert_allclose(table[["lower", "upper"]], expected.conf_int(), atol=1e-4)
    np.testing.assert_allclose([model.dispersion_, model.deviance_], [expected.scale, expected.deviance], rtol=1e-5)
    null = sm.GLM(y, DESIGN.const, theirs, OFFSET, var_weights=WEIGHTS).fit().deviance
    np.testing.assert_allclose(model.score(TABLE, y, WEIGHTS, OFFSET), 1 - expected.deviance / null, rtol=1e-5)


def test_theta_and_the_sandwich_agree_with_statsmodels():
    model = models.GLM("negative_binomial", theta="auto", categorical="code").fit(TABLE, CLAIMS, offset=OFFSET)
    expected = sm.NegativeBinomial(CLAIMS, DESIGN, offset=OFFSET).fit(method="newton", disp=0).params
    np.testing.assert_allclose([model.intercept_, *model.coef_, model.theta_], expected, atol=2e-4)
    model = models.GLM("poisson", categorical="code").fit(TABLE, CLAIMS, offset=OFFSET)
    sandwich = sm.GLM(CLAIMS, DESIGN, sm.families.Poisson(), OFFSET).fit(cov_type="HC0").bse
    found = model.std_errors(TABLE, CLAIMS, offset=OFFSET, robust=True)
    np.testing.assert_allclose(found, sandwich * np.sqrt(ROWS / (ROWS - 8)), rtol=1e-4)


def test_a_dask_frame_stock_dask_and_a_saved_model_give_the_same(tmp_path):
    model = models.GLM("poisson", categorical=["code"]).fit(TABLE, CLAIMS, offset=OFFSET)
    lazy = dd.from_pandas(TABLE.assign(y=CLAIMS, offset=OFFSET), npartitions=3)
    other = models.GLM("poisson", categorical=["code"]).fit(lazy[list(TABLE)], lazy.y, offset=lazy.offset)
    stock = models.GLM("poisson", categorical=["code"], optimize=False).fit(TABLE, CLAIMS, offset=OFFSET)
    model.save(tmp_path / "model")
    shuffled = TABLE[TABLE.columns[::-1]].assign(band=TABLE.band.astype(int), code=TABLE.code.astype(float))
    for variant in (other, stock, models.load(tmp_path / "model")):
        pd.testing.assert_frame_equal(variant.summary(), model.summary(), atol=1e-6)
        np.testing.assert_allclose(variant.predict(shuffled, OFFSET), model.predict(TABLE, OFFSET), rtol=1e-6)
    with pytest.raises(ValueError, match="missing values"):
        model.predict(TABLE.assign(region=[None, *TABLE.region[1:]]), OFFSET)


@pytest.mark.parametrize(("shape", "l1_ratio"), [((200, 30), 0.5), ((40, 90), 1.0)])
def test_the_elastic_net_agrees_with_scikit_learn(shape, l1_ratio):
    rng = np.random.default_rng(1)
    x = (rng.normal(size=shape) + rng.normal(size=(shape[0], 1))) * (rng.random(shape) < 0.5)
    y = x[:, :5] @ [3, -2, 1, 0.5, 0.2] + rng.normal(size=len(x))
    model = models.GLM(alpha=0.05, l1_ratio=l1_ratio).fit(scipy.sparse.csr_array(x), y)
    expected = linear_model.ElasticNet(0.05, l1_ratio=l1_ratio, tol=1e-12, max_iter=10**5).fit(x, y)
    np.testing.assert_allclose([model.intercept_, *model.coef_], [expected.intercept_, *expected.coef_], atol=1e-4)
    np.testing.assert_array_equal(model.coef_ == 0, expected.coef_ == 0)
    with pytest.raises(ValueError, match="L1"):
        model.std_errors()


def test_the_lasso_reaches_its_minimum_on_columns_of_any_scale_and_mean():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(40, 120)) * 10 ** rng.uniform(-2, 2, 120) + 5
    y = x[:, :5].sum(axis=1) + rng.normal(size=40)
    fits = models.GLM(alpha=1, l1_ratio=1).fit(x, y), linear_model.Lasso(tol=1e-10, max_iter=10**6).fit(x, y)
    np.testing.assert_allclose(*(((fit.predict(x) - y) ** 2).mean() / 2 + abs(fit.coef_).sum() for fit in fits), 1e-6)
    x = rng.normal(size=(60, 2))
    assert models.GLM(alpha="cv", l1_ratio=1, cv=2).fit(x * [1e6, 1], x.sum(axis=1)).coef_[1] > 0.9


def test_rows_stay_paired_after_a_shuffle():
    table = TABLE.assign(y=3 * TABLE.age)
    merged = dd.from_pandas(table, 4).merge(dd.from_pandas(pd.DataFrame({"code": range(12), "z": 1}), 4), on="code")
    for shuffled in (merged, merged.shuffle("band"), dd.from_pandas(table, 4).set_index("code")):
        model = models.GLM().fit(shuffled[["age"]], shuffled.y)
        np.testing.assert_allclose([*model.coef_, model.score(shuffled[["age"]], shuffled.y)], [3, 1])
    with pytest.raises(ValueError, match="another order"):
        model.fit(table[["age"]], table.y[::-1])


def test_cross_validation_agrees_with_scikit_learn():
    x = np.random.default_rng(2).normal(size=(90, 20))
    y, folds = x[:, :3].sum(axis=1) + np.random.default_rng(3).normal(size=90), KFold(3)
    model = models.GLM(alpha="cv", l1_ratio=1, cv=folds).fit(x, y)
    expected = linear_model.LassoCV(alphas=model.alphas_, cv=folds, tol=1e-10).fit(x, y)
    assert not model.coef_path_[0].round(9).any() and model.coef_path_[1].any()
    np.testing.assert_allclose(model.cv_deviance_, expected.mse_path_, rtol=2e-3)
    np.testing.assert_allclose([model.alpha_, *model.coef_], [expected.alpha_, *expected.coef_], atol=1e-4)


def test_rows_without_weight_have_no_say():
    junk = pd.DataFrame({"age": [1e200], "region": ["aaa"], "band": TABLE.band[:1], "code": [0]})
    padded = pd.concat([junk, TABLE]), np.r_[np.nan, CLAIMS], np.r_[0, WEIGHTS], np.r_[-np.inf, OFFSET]
    with_junk = models.GLM("poisson", categorical="code").fit(*padded)
    without = models.GLM("poisson", categorical="code").fit(TABLE, CLAIMS, WEIGHTS, OFFSET)
    pd.testing.assert_frame_equal(with_junk.summary(), without.summary(), atol=1e-7)


def test_separation_and_undetermined_coefficients_are_warned_of():
    with pytest.warns(sd.PoorFitWarning, match="separate"):
        models.GLM("binomial").fit(TABLE[["age"]], 1.0 * (TABLE.age > 40))
    with pytest.warns(sd.PoorFitWarning, match="separate"):
        models.GLM("poisson").fit(TABLE, CLAIMS * (TABLE.region != "south"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        models.GLM("binomial").fit(TABLE[["age"]], 1.0 * (TABLE.age + np.random.default_rng(1).normal(0, 1, ROWS) > 40))
        twice = models.GLM().fit(TABLE.assign(months=12 * TABLE.age), SIZES)
    with pytest.warns(sd.PoorFitWarning, match=r"determine \['age', 'months'\]"):
        assert np.isfinite(twice.std_errors()).sum() == 6


def test_a_start_is_found_where_zero_coefficients_are_out_of_range():
    x = np.random.default_rng(4).uniform(1, 2, (200, 2))
    y = np.random.default_rng(5).poisson(x @ [2.0, 3.0])
    model = models.GLM("poisson", "identity", fit_intercept=False).fit(x, y)
    np.testing.assert_allclose(x.T @ (y / (x @ model.coef_) - 1), 0, atol=1e-2)
    model = models.GLM("inverse_gaussian", "inverse_squared", fit_intercept=False).fit(x, y + 1)
    np.testing.assert_allclose(x.T @ (y + 1 - model.predict(x)), 0, atol=0.1)
    with pytest.raises(ValueError, match="no coefficients keep all means"):
        models.GLM("poisson", "identity", fit_intercept=False).fit([[1.0], [-1.0]], [1, 2])


def test_offsets_pass_through_a_grid_search():
    with sklearn.config_context(enable_metadata_routing=True):
        model = models.GLM("poisson").set_fit_request(offset=True).set_score_request(offset=True)
        search = GridSearchCV(model, {"alpha": [0.01]}, cv=2).fit(TABLE, CLAIMS, offset=OFFSET)
    first = models.GLM("poisson", alpha=0.01).fit(TABLE[300:], CLAIMS[300:], offset=OFFSET[300:])
    expected = first.score(TABLE[:300], CLAIMS[:300], offset=OFFSET[:300])
    np.testing.assert_allclose(search.cv_results_["split0_test_score"], expected)
    with pytest.raises(ValueError, match="had an offset"):
        first.score(TABLE, CLAIMS)


@pytest.mark.parametrize(
    ("ours", "theirs", "weights"),
    [(models.MLR, linear_model.LogisticRegression, "balanced"), (models.L2SVM, svm.LinearSVC, {0: 1, 1: 2, 2: 5})],
)
def test_class_weights_agree_with_scikit_learn(ours, theirs, weights, tmp_path):
    x, y = DESIGN.to_numpy()[:, 2:], np.minimum(CLAIMS, 2)
    ours(class_weight=weights).fit(x, y).save(tmp_path / "model")
    model, expected = models.load(tmp_path / "model"), theirs(class_weight=weights, tol=1e-10).fit(x, y)
    np.testing.assert_allclose(model.decision_function(x), expected.decision_function(x), atol=2e-3)
    assert model.class_weight == weights
