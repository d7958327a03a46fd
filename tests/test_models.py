import json
import pickle
import warnings
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sparse
from scipy import optimize, special
from sklearn import linear_model, svm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

import spores_dask as sd
from spores_dask import models
from spores_dask.execute.stepping import Stepper
from spores_dask.models import ranking
from spores_dask.plan.schedule import choice
from spores_dask.solvers.runners import runner_for
from spores_dask.solvers.steps import DirectCall

from .helpers import Ran, random_sparse, to_dask

rng = np.random.default_rng(0)
x = random_sparse((300, 12), 0.3) / 5
X = scipy.sparse.csr_array(x)
eta = x @ rng.normal(size=12) / 2
counts, amounts = rng.poisson(np.exp(eta)), rng.gamma(3, np.exp(eta) / 3)
classes = np.array(["a", "b", "c"])[(2 * x @ rng.normal(size=(12, 3)) + rng.gumbel(size=(300, 3))).argmax(axis=1)]
two, weights = classes == "a", rng.random(300) + 0.2
TIGHT = {"tol": 1e-12, "max_iter": 10_000}


def close(found, reference):
    parameters = [np.append(model.coef_, model.intercept_) for model in (found, reference)]
    return np.abs(parameters[0] - parameters[1]).max() < 0.005 * np.abs(parameters[1]).max()


@pytest.mark.parametrize(
    ("ours", "theirs", "y"),
    [
        (models.GLM("poisson", alpha=0.01), linear_model.PoissonRegressor(alpha=0.01, **TIGHT), counts),
        (models.GLM("gamma", alpha=0.01), linear_model.GammaRegressor(alpha=0.01, **TIGHT), amounts),
        (models.GLM("inverse_gaussian"), linear_model.TweedieRegressor(power=3, alpha=0, **TIGHT), amounts),
        (
            models.GLM("tweedie", fit_intercept=False),
            linear_model.TweedieRegressor(power=1.5, alpha=0, fit_intercept=False, **TIGHT),
            counts,
        ),
        (models.GLM(), linear_model.LinearRegression(), amounts),
        (models.GLM("binomial", alpha=1 / weights.sum()), linear_model.LogisticRegression(**TIGHT), two),
        (models.MLR(C=2), linear_model.LogisticRegression(C=2, **TIGHT), classes),
        (models.MLR(), linear_model.LogisticRegression(**TIGHT), two),
        (models.L2SVM(C=0.5), svm.LinearSVC(C=0.5, **TIGHT), classes),
        (models.L2SVM(fit_intercept=False), svm.LinearSVC(fit_intercept=False, **TIGHT), two),
    ],
)
def test_linear_models_agree_with_scikit_learn(ours, theirs, y):
    assert close(ours.fit(X, y, sample_weight=weights), theirs.fit(x, y, sample_weight=weights))
    if y is not two or not isinstance(ours, models.GLM):
        assert ours.score(X, y) == pytest.approx(theirs.score(x, y), abs=5e-3)


@pytest.mark.parametrize(("link", "mean"), [("probit", special.ndtr), ("cloglog", lambda z: -np.expm1(-np.exp(z)))])
def test_binomial_links_with_an_offset_maximize_the_likelihood(link, mean):
    def loss(p):
        mu = mean(x @ p[:-1] + p[-1] + weights)
        return -np.log(np.where(two, mu, 1 - mu)).sum()

    model = models.GLM("binomial", link).fit(X, two, offset=weights)
    np.testing.assert_allclose([*model.coef_, model.intercept_], optimize.minimize(loss, np.zeros(13)).x, atol=2e-3)


def test_unscaled_columns_converge():
    scales = 10.0 ** np.linspace(-4, 5, 12)
    plain, scaled = (models.GLM("poisson").fit(data, counts) for data in (x, (x + 50 * (np.arange(12) == 3)) * scales))
    np.testing.assert_allclose(scaled.coef_ * scales, plain.coef_, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "options", "y"),
    [
        (models.ALS, {"n_components": 3, "random_state": 0}, None),
        (models.ALS, {"n_components": 3, "feedback": "implicit", "dtype": "f8", "random_state": 0}, None),
        (models.PNMF, {"n_components": 3, "random_state": 0}, None),
        (models.GLM, {"family": "poisson"}, counts),
        (models.L2SVM, {}, two),
        (models.MLR, {}, classes),
    ],
)
def test_stock_dask_gives_the_same_losses_and_a_saved_model_the_same_answers(kind, options, y, tmp_path, monkeypatch):
    data = to_dask(x, (100, 6))
    model, baseline = (kind(max_iter=3, tol=0, optimize=optimize, **options) for optimize in (True, False))
    optimized, stock = (_steps_of_a_fit(estimator, data, y, monkeypatch) for estimator in (model, baseline))
    assert stock.keys() == optimized.keys() and optimized
    assert all(seen == {True} for seen in optimized.values()), f"a step was left to stock Dask: {optimized}"
    assert all(seen == {False} for seen in stock.values()), f"a step of the baseline was optimized: {stock}"
    np.testing.assert_allclose(model.loss_history_, baseline.loss_history_, rtol=1e-5)
    assert model.n_iter_ == 3 and (np.diff(model.loss_history_) <= 1e-12).all()
    model.save(tmp_path / "model")
    for copy in (models.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        method = "transform" if y is None else "predict"
        np.testing.assert_array_equal(getattr(copy, method)(X[:5]), getattr(model, method)(X[:5]))
    assert model.set_params(warm_start=True, max_iter=1).fit(data, y).loss_history_[0] <= baseline.loss_history_[-1] * (
        1 + 1e-9
    )


def _steps_of_a_fit(model, data, y, monkeypatch):
    """For each step of the iterations, whether our tasks made its results. Totals of X are always optimized."""
    kind = type(runner_for(model.optimize))
    steps, build, advance = {}, kind._build, Stepper.advance

    def advancing(stepper, state):
        with Ran() as ran:
            state = advance(stepper, state)
        steps.setdefault("loop", set()).add(bool(ran.names) and all(name.startswith("spores-") for name in ran.names))
        return state

    def spying(runner, step, *arguments):
        results = build(runner, step, *arguments)
        if step.__name__ not in ("_faults", "_counts", "_totals"):
            arrays = results if isinstance(results, tuple) else (results,)
            arrays = results.compiled.executable.outputs if isinstance(results, DirectCall) else arrays
            steps.setdefault(step.__name__.replace("with_x_first", "loop"), set()).update(
                array.name.startswith("spores-") for array in arrays
            )
        return results

    with monkeypatch.context() as patch:
        patch.setattr(kind, "_build", spying)
        patch.setattr(Stepper, "advance", advancing)
        model.fit(data, y)
    return steps


@pytest.mark.parametrize("feedback", ["explicit", "implicit"])
def test_als_reports_its_objective_and_solves_new_rows(feedback):
    model = models.ALS(3, feedback, 2, 0.5, penalty="plain", max_iter=5, tol=0, dtype="f8", random_state=0).fit(X)
    U, V = model.row_factors_, model.col_factors_
    W, T = (1 + 2 * x, x > 0) if feedback == "implicit" else (x != 0, x)
    assert model.loss_history_[-1] == pytest.approx(
        (W * (T - U @ V.T) ** 2).sum() + 0.5 * ((U**2).sum() + (V**2).sum())
    )
    solved = [np.linalg.solve(V.T * w @ V + 0.5 * np.eye(3), V.T @ (w * t)) for w, t in zip(W[:9], T, strict=False)]
    np.testing.assert_allclose(model.transform(X[:9]), solved, atol=1e-7)
    best = np.argsort(np.where(x[:4] != 0, np.inf, -U[:4] @ V.T), axis=1)[:, :2]
    np.testing.assert_array_equal(model.recommend(range(4), 2), best)
    assert (model.recommend(0, 12) == -1).sum() == (x[0] != 0).sum()
    np.testing.assert_allclose(model.predict([0, 1], [2, 3]), (U @ V.T)[[0, 1], [2, 3]])


@pytest.mark.parametrize("form", [np.asarray, sparse.COO.from_numpy, scipy.sparse.csc_matrix, da.from_array])
def test_pnmf_with_empty_rows_and_columns(form):
    padded = np.pad(x, 1)
    model = models.PNMF(3, max_iter=20, tol=0, random_state=0)
    WH = model.fit_transform(form(padded)) @ model.components_
    assert model.loss_history_[-1] == pytest.approx(special.kl_div(padded, WH).sum())
    assert (np.diff(model.loss_history_) <= 0).all()


@pytest.mark.parametrize(
    ("model", "data", "y", "message"),
    [
        (models.ALS(), to_dask(np.where(x == 1, np.nan, x), 100), None, "NaN"),
        (models.MLR(), to_dask(np.where(x == 1, np.inf, x), 100), two, "infinity"),
        (models.PNMF(), -X, None, "Negative"),
        (models.ALS(feedback="implicit"), -X, None, "Negative"),
        (models.GLM("gamma"), X, counts, "must be positive"),
        (models.GLM("binomial"), X, counts, "between 0 and 1"),
        (models.L2SVM(), X, np.ones(300), "one class"),
        (models.GLM(), X, counts[1:], "300 rows, but y has length 299"),
        (models.GLM("normal"), X, counts, "family must be one of"),
        (models.ALS(0), X, None, "n_components must be"),
    ],
)
def test_bad_input_is_named(model, data, y, message):
    with pytest.raises(ValueError, match=message):
        model.fit(data, y)


def test_not_converging_warns_and_the_bar_shows_the_loss(capsys):
    with pytest.warns(ConvergenceWarning):
        models.GLM("poisson", max_iter=1, verbose=True).fit(X, counts)
    assert "loss=" in capsys.readouterr().err


def test_pipeline_and_grid_search():
    search = GridSearchCV(make_pipeline(MaxAbsScaler(), models.MLR()), {"mlr__C": [1e-4, 1]}, cv=2).fit(X, classes)
    assert search.best_params_ == {"mlr__C": 1}


def test_saved_files_are_guarded(tmp_path):
    path, model = tmp_path / "model", models.GLM().fit(X, amounts)
    model.save(path)
    with pytest.raises(FileExistsError):
        model.save(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match="damaged"):
        models.load(path)
    np.savez(tmp_path / "new.npz", header=json.dumps({"format": "spores-dask model", "version": 3}))
    with pytest.raises(ValueError, match="newer"):
        models.load(tmp_path / "new.npz")
    np.savez(tmp_path / "pickled.npz", header=np.array({}, object))
    with pytest.raises(ValueError, match="damaged"):
        models.load(tmp_path / "pickled.npz")


def test_a_model_of_format_version_1_opens():
    model = models.load(Path(__file__).parent / "formats" / "model-v1.npz")
    assert model.col_ids_[model.recommend(0, 1)].tolist() == ["Heat"] and model.n_components == 2


def test_models_of_format_version_2_open():
    recommender, glm = (
        models.load(Path(__file__).parent / "formats" / f"{name}-v2.npz") for name in ("recommender", "glm")
    )
    assert recommender.recommend("ann", 1).item.tolist() == [30] and recommender.predict("bob", 30) > 4
    assert glm.summary().index.tolist() == ["intercept", "area[south]"]
    np.testing.assert_allclose(glm.predict(pd.DataFrame({"area": ["south", "north"]})), [4, 2], rtol=1e-4)


def test_public_data(shared_data):
    glm = models.GLM("poisson", alpha=0).fit(*sd.read_svmlight(shared_data / "randhie.svm.gz"))
    expected = [0.7004, -0.0525, -0.2471, 0.0353, -0.0346, 0.2717, 0.0339, -0.0126, 0.0541, 0.2061]
    np.testing.assert_allclose([glm.intercept_, *glm.coef_], expected, atol=3e-4)
    train, test = (sd.read_svmlight(shared_data / f"banking77_{part}.svm.gz", 2320) for part in ("train", "test"))
    assert models.MLR(C=1).fit(*train).score(*test) > 0.885
    ratings = sd.read_matrix(shared_data / "movietweetings_100k.mtx.gz").compute()
    held = np.random.default_rng(0).random(ratings.nnz) < 0.1
    with warnings.catch_warnings(), dask.config.set(scheduler="threads"):
        als = models.ALS(random_state=0).fit(sparse.COO(ratings.coords[:, ~held], ratings.data[~held], ratings.shape))
    errors = [
        np.sqrt(np.mean((ratings.data[held] - guess) ** 2))
        for guess in (als.predict(*ratings.coords[:, held]), als.mean_)
    ]
    print("held-out RMSE of ALS and of the mean:", errors)
    assert errors[0] < 0.95 * errors[1]


def test_als_does_not_recommend_what_was_rated_zero():
    ratings = scipy.sparse.coo_array(([0, 4, 5, 3], ([0, 0, 1, 1], [0, 1, 1, 2])), (2, 3))
    assert models.ALS(1).fit(sd.asarray(ratings)).recommend([0], 2).tolist() == [[2, -1]]


def test_a_line_search_that_finds_no_way_down_warns(monkeypatch):
    monkeypatch.setattr("spores_dask.solvers.line_search._MOST_TRIALS", 1)
    rng = np.random.default_rng(0)
    x = rng.random((50, 3))
    with pytest.warns(ConvergenceWarning, match="stopped short"):
        models.GLM("poisson", link="identity").fit(x, rng.poisson(np.maximum(0, 20 * x[:, 0] - 12)))


@pytest.mark.parametrize(("kind", "unknown"), [(models.ALS, x[x != 0].mean()), (models.PNMF, 0)], ids=["ALS", "PNMF"])
def test_factor_models_predict_cells_and_recommend(kind, unknown):
    model = kind(3, max_iter=3, tol=0, random_state=0).fit(X)
    fitted = model.row_factors_ @ model.col_factors_.T
    np.testing.assert_allclose(model.predict_cells([1, -1, 1], [2, 2, -1]), [fitted[1, 2], unknown, unknown])
    allowed = np.where(x[1] != 0, -np.inf, fitted[1])
    assert model.recommend(1, 3).tolist() == np.argsort(-allowed)[:3].tolist()
    with pytest.raises(ValueError, match="row -2 is out of range"):
        model.predict_cells([-2], [0])


def test_many_recommendations_are_ranked_by_compiled_code():
    rng, model = np.random.default_rng(0), models.ALS(3)
    model.row_factors_, model.col_factors_ = rng.normal(size=(12_000, 3)), rng.normal(size=(6000, 3))
    model.mean_ = 0.0
    model._seen = scipy.sparse.vstack([np.arange(6000)[None] > 1, scipy.sparse.random(11_999, 6000, 1e-2) > 0]).tocsr()
    with mock.patch.object(ranking, "rank_dense", wraps=ranking.rank_dense) as compiled:
        columns, scores = model.recommend(np.arange(12_000), 4, return_scores=True)
    assert compiled.called
    expected = np.where(model.seen_[:50].toarray(), -np.inf, model.row_factors_[:50] @ model.col_factors_.T)
    np.testing.assert_allclose(scores[:50], -np.sort(-expected)[:, :4])
    np.testing.assert_array_equal(columns[1:50], np.argsort(-expected)[1:, :4])
    assert columns[0, 2:].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("model", "y", "fitted", "dtype"),
    [
        (models.ALS(3, biases=True, max_iter=4, tol=0, random_state=0), None, "row_factors_", "f4"),
        (models.PNMF(3, max_iter=4, tol=0, random_state=0), None, "components_", "f4"),
        (models.Recommender("implicit", 3, reg=1, alpha=2, max_iter=3), None, "user_factors_", "f4"),
        (models.PCA(3), None, "components_", "f4"),
        (models.GLM("poisson", alpha=0.01), counts, "coef_", "f8"),
        (models.MLR(tol=1e-10), classes, "coef_", "f8"),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "fit") else "",
)
def test_float32_gives_the_fit_of_float64(model, y, fitted, dtype, tmp_path):
    with mock.patch.object(choice, "narrowed", wraps=choice.narrowed) as narrowed:
        clone(model).set_params(dtype=np.float32).fit(X, y).save(tmp_path / "model")
    fits = models.load(tmp_path / "model"), clone(model).set_params(dtype="float64").fit(X, y)
    found, expected = (getattr(fit, fitted) for fit in fits)
    assert narrowed.called and found.dtype == dtype and not np.array_equal(found, expected)
    np.testing.assert_allclose(found, expected, atol=2e-4 * abs(expected).max())
    with pytest.raises(ValueError, match="dtype must be float32 or float64"):
        clone(model).set_params(dtype="half").fit(X, y)
