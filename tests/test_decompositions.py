"""PCA, and what ALS and PNMF have beyond their plain objectives."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn import decomposition
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import spores_dask as sd
from spores_dask import evaluation, models
from spores_dask.models import als, spectrum
from spores_dask.trace.checkpoints import FitCheckpoint

from .helpers import Ran, as_if_large, random_sparse, to_dask
from .test_checkpoints import as_version_1

x = random_sparse((300, 150), 0.1) * np.linspace(1, 3, 150)
x[:, 7], x[5] = 0, 0


@pytest.mark.parametrize("options", [{}, {"scale": True, "whiten": True}, {"optimize": False}])
def test_pca_agrees_with_scikit_learn_on_the_dense_matrix(options, tmp_path):
    models.PCA(4, **options).fit(to_dask(x, (100, 80))).save(tmp_path / "model")
    model, peer = models.load(tmp_path / "model"), decomposition.PCA(4, whiten="whiten" in options, svd_solver="full")
    expected = make_pipeline(StandardScaler(with_std="scale" in options), peer).fit(x)
    for name in (
        "singular_values_",
        "components_",
        "explained_variance_",
        "explained_variance_ratio_",
        "noise_variance_",
    ):
        np.testing.assert_allclose(getattr(model, name), getattr(peer, name), rtol=1e-7, atol=1e-7)
    with Ran() as ran:
        projected = model.transform(scipy.sparse.csr_array(x))
    assert any("matmul" in name for name in ran.names) != model.optimize
    np.testing.assert_allclose(projected, expected.transform(x), atol=1e-6)
    np.testing.assert_allclose(model.inverse_transform(projected), expected.inverse_transform(projected), atol=1e-6)


@pytest.mark.parametrize(
    ("matrix", "center"),
    [
        (x, False),
        (x + 1e7 * (np.arange(150) == 3), True),
        (np.kron(np.eye(6), x[:60, :30]), False),
        (x[:3].repeat(2, 0), True),
    ],
    ids=["truncated SVD", "a far mean", "repeated values", "rank below the components"],
)
def test_singular_values_agree_with_a_dense_svd(matrix, center):
    expected = np.linalg.svd(matrix - center * matrix.mean(axis=0), compute_uv=False)[:6]
    model = models.PCA(6, center).fit(scipy.sparse.csr_array(matrix))
    np.testing.assert_allclose(model.singular_values_, expected, rtol=1e-6, atol=1e-6 * expected[0])


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (scipy.sparse.csr_array, {}),
        (scipy.sparse.csr_array, {"optimize": False}),
        (np.asarray, {"scale": True}),
    ],
)
def test_constant_and_far_columns_change_no_component(form, options):
    near = np.c_[x, np.zeros((300, 2)), np.arange(300) % 7]
    far = near + np.r_[np.zeros(150), 1.7e18, 1e13 + 0.1, 1e12]
    centred = StandardScaler(with_std="scale" in options).fit_transform(near)
    peer, model = decomposition.PCA(3, svd_solver="full").fit(centred), models.PCA(3, **options).fit(form(far))
    np.testing.assert_allclose(model.components_, peer.components_, atol=1e-6)
    np.testing.assert_allclose(model.explained_variance_ratio_, peer.explained_variance_ratio_, rtol=1e-8)
    np.testing.assert_allclose(model.transform(form(far)), peer.transform(centred), atol=1e-3)  # `mean_` is rounded


@pytest.mark.parametrize("width", [40, 300])
def test_a_huge_column_drowns_no_component_and_a_redundant_one_adds_none(width):
    matrix = np.c_[random_sparse((300, width), 0.1), np.linspace(1e9, 2e9, 300)]
    expected = np.linalg.svd(matrix - matrix.mean(axis=0), compute_uv=False)[:3]
    np.testing.assert_allclose(models.PCA(3).fit(matrix).singular_values_, expected, rtol=1e-6)
    whitened = models.PCA(3, whiten=True).fit_transform(x[:, :2] @ np.random.default_rng(0).random((2, width)))
    np.testing.assert_allclose(whitened.std(axis=0, ddof=1), [1, 1, 0])


def test_more_components_than_the_rank_survive_sums_that_are_multiplied_out():
    rng = np.random.default_rng(0)
    low = scipy.sparse.random_array((700, 2), density=0.02, rng=rng) @ random_sparse((2, 600), 0.02)
    with as_if_large():
        model = models.PCA(4, random_state=0).fit(scipy.sparse.csr_array(low))
    expected = np.linalg.svd(low[:, low.any(axis=0)] - low.mean(axis=0)[low.any(axis=0)], compute_uv=False)
    np.testing.assert_allclose(model.singular_values_, expected[:4], atol=1e-9)


WIDE = random_sparse((400, 320), 0.1) * np.linspace(1, 3, 320)


@pytest.mark.parametrize(
    ("matrix", "searches"),
    [
        (WIDE, (1, 0)),
        (WIDE.astype("f4"), (1, 0)),
        (np.c_[WIDE, np.arange(400) % 7 * 1e3].astype("f4"), (0, 1)),
        ((WIDE + 300).astype("f4"), (0, 1)),
        ((WIDE + 100 * WIDE[:, :1]).astype("f4"), (1, 1)),
        (np.kron(np.eye(10), WIDE[:40, :32]), (1, 0)),
        (WIDE[:4].repeat(9, 0), (1, 1)),
    ],
    ids=["float64", "float32", "a huge column", "far means", "a huge component", "repeated values", "low rank"],
)
def test_a_search_for_components_agrees_with_a_dense_svd(matrix, searches):
    with (
        mock.patch.object(spectrum, "_covariance", wraps=spectrum._covariance) as covariance,
        mock.patch.object(spectrum, "_gram", wraps=spectrum._gram) as gram,
    ):
        model = models.PCA(6).fit(scipy.sparse.csr_array(matrix))
    centred, V = matrix - matrix.mean(axis=0, dtype=float), model.components_.T.astype(float)
    expected = np.linalg.svd(centred, compute_uv=False)[:6]
    assert (gram.call_count, covariance.call_count) == searches
    np.testing.assert_allclose(model.singular_values_, expected, rtol=1e-8, atol=1e-12 * expected[0])
    np.testing.assert_allclose(V.T @ V, np.eye(6), atol=10 * np.finfo(matrix.dtype).eps + 1e-11)
    residuals = np.linalg.norm(centred.T @ (centred @ V) - V * expected**2, axis=0)
    assert (residuals <= 2e-5 * expected**2 + 4 * np.finfo(matrix.dtype).eps * expected[0] ** 2).all()


def test_pnmf_starts_and_penalizes_as_scikit_learn_does():
    counts = np.random.default_rng(0).poisson(np.kron(np.diag([4.0, 3, 2]), np.ones((20, 10))) + 0.2) * 1.0
    options = {"init": "nndsvda", "max_iter": 300, "tol": 0, "alpha_W": 0.01, "l1_ratio": 0.5}
    model = models.PNMF(3, **options).fit(scipy.sparse.csr_array(counts))
    reference = decomposition.NMF(3, solver="mu", beta_loss="kullback-leibler", **options)
    np.testing.assert_allclose(model.row_factors_, reference.fit_transform(counts), atol=5e-3)
    assert (np.diff(model.loss_history_) <= 1e-9).all()
    given = models.PNMF(3, **options | {"init": (model.row_factors_, model.components_), "max_iter": 1}).fit(counts)
    np.testing.assert_allclose(given.loss_history_[0], model.loss_history_[-1], rtol=1e-6)
    columns = model.recommend(np.arange(60), 3)
    assert not np.take_along_axis(counts, columns, 1).any()
    assert counts[0, model.recommend(0, 3, exclude_seen=False)].all()


def test_pnmf_needs_fewer_iterations_than_plain_multiplicative_updates():
    rng = np.random.default_rng(0)
    W, H = start = rng.random((300, 3)), rng.random((3, 150))
    for _ in range(60):
        W = W * ((x / (W @ H + 1e-100)) @ H.T) / H.sum(axis=1)
        H = H * (W.T @ (x / (W @ H + 1e-100))) / W.sum(axis=0)[:, None]
    losses = models.PNMF(3, init=start, max_iter=45, tol=0).fit(scipy.sparse.csr_array(x)).loss_history_
    assert losses[-1] < scipy.special.kl_div(x, W @ H).sum() and (np.diff(losses) < 0).all()


def test_biases_alone_are_ridge_regression():
    model = models.ALS(0, biases=True, bias_reg=2, tol=0, max_iter=60).fit(scipy.sparse.csr_array(x))
    rows, cols = x.nonzero()
    design, mean = np.hstack([np.eye(300)[rows], np.eye(150)[cols]]), x[rows, cols].mean()
    expected = np.linalg.solve(design.T @ design + 2 * np.eye(450), design.T @ (x[rows, cols] - mean))
    np.testing.assert_allclose(np.r_[model.row_biases_, model.col_biases_], expected, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"biases": True}, {"feedback": "implicit"}])
def test_recommend_and_predict_agree_and_an_empty_row_gets_nothing_arbitrary(options):
    model = models.ALS(3, max_iter=4, tol=0, random_state=0, **options).fit(scipy.sparse.csr_array(x))
    columns, scores = model.recommend([0, 1, 5], 150, return_scores=True)
    for row, listed, score in zip([0, 1, 5], columns, scores, strict=True):
        assert sorted(listed[listed >= 0]) == np.flatnonzero(x[row] == 0).tolist()
        np.testing.assert_allclose(score[listed >= 0], model.predict(row, listed[listed >= 0]), atol=1e-6)
    merit = model.col_biases_ if "biases" in options else (x != 0).sum(axis=0)
    np.testing.assert_allclose(merit[columns[2]], np.sort(merit)[::-1])


def test_als_warns_when_the_mean_fits_better():
    with pytest.warns(sd.PoorFitWarning, match="worse than their mean"):
        models.ALS(3, max_iter=4, tol=0).fit(scipy.sparse.csr_array(x / 1000))


def test_a_search_tunes_the_factor_models_by_their_score():
    rng = np.random.default_rng(0)
    full = rng.random((120, 3)) @ rng.random((3, 40)) * 3
    X = scipy.sparse.csr_array(full * (rng.random(full.shape) < 0.6))
    model = models.ALS(3, reg=0.01, max_iter=8, tol=0, random_state=0)
    assert GridSearchCV(model, {"reg": [0.5, 0.01]}, cv=3).fit(X).best_params_ == {"reg": 0.01}
    train, test = evaluation.split(X)
    errors = (model.fit(train).row_factors_ @ model.col_factors_.T - full)[test.nonzero()]
    np.testing.assert_allclose([-model.score(test), evaluation.rmse(model, test)], np.sqrt(np.mean(errors**2)))


@pytest.mark.parametrize(
    ("model", "data", "dtype"),
    [
        (models.ALS(3, "implicit"), x, "f4"),
        (models.ALS(3, "implicit"), x * 1e9, "f8"),
        (models.ALS(3, "implicit"), x * 1e-60, "f8"),
        (models.ALS(3), x, "f8"),
        (models.PNMF(3), x.astype("f4"), "f4"),
        (models.PNMF(3), x.astype("f4") * 1e6, "f8"),
    ],
)
def test_the_default_precision_suits_the_feedback_and_the_values(model, data, dtype):
    model.set_params(max_iter=2, tol=0, random_state=0).fit(scipy.sparse.csr_array(data))
    assert model.row_factors_.dtype == dtype and model.row_factors_.any()


@pytest.mark.parametrize("version", [1, 2])
def test_als_goes_on_from_the_checkpoint_of_another_solver_and_precision(version, tmp_path, monkeypatch):
    def fit(data=x, **options):
        model = models.ALS(3, "implicit", max_iter=4, tol=0, checkpoint=tmp_path, checkpoint_every=2, random_state=0)
        return model.set_params(**options).fit(scipy.sparse.csr_array(data))

    with monkeypatch.context() as patch:
        patch.setattr(FitCheckpoint, "remove", lambda _: None)
        patch.setattr(als, "_RELAXATION", 0)
        patch.setattr(als, "sweep", lambda *arguments, sweep=als.sweep: sweep(*arguments))
        earlier = fit(dtype="float64").loss_history_
    if version == 1:
        as_version_1(*tmp_path.iterdir())
        with pytest.warns(UserWarning, match="version 1"), pytest.raises(ValueError, match="the data differs"):
            fit(2 * x)
    with pytest.warns(UserWarning, match="version 1") if version == 1 else contextlib.nullcontext():
        later = fit().loss_history_
    assert (later[:2] == earlier[:2]).all() and later[3] < earlier[3] and not list(tmp_path.iterdir())


def test_rounding_does_not_end_a_close_float32_fit_of_pnmf():
    random = np.random.default_rng(1)
    data = 100 * (random.random((60, 4)) @ random.random((4, 40)) + 5)
    data = (data * np.exp(0.01 * random.normal(size=data.shape))).astype(np.float32)
    with pytest.warns(ConvergenceWarning):
        single = models.PNMF(4, random_state=0).fit(data)
    double = models.PNMF(4, random_state=0, tol=0, dtype="float64").fit(data)
    assert single.components_.dtype == np.float32
    assert single.loss_history_[-1] == pytest.approx(double.loss_history_[-1], rel=0.02)
