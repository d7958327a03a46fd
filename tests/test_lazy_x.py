"""The models take an expression as X, and store it only where that pays."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.base import clone

import spores_dask as sd
from spores_dask import models
from spores_dask.solvers import storing
from spores_dask.solvers.runners import is_lazy

from .helpers import as_if_large, random_sparse, to_dask

ROWS = 900
_rng = np.random.default_rng(0)
S, R, KEY = _rng.random((ROWS, 2)), _rng.random((12, 30)), _rng.integers(11, size=ROWS)
WIDE = np.hstack([S, R[KEY]])
Y = _rng.poisson(np.exp(WIDE[:, 0] - WIDE[:, 5]))
COUNTS = random_sparse((200, 150), 0.03) + np.eye(200, 150) + np.eye(200, 150, -100)


@pytest.fixture
def kept_lazy(monkeypatch):
    """Whether each X that a model takes in stays an expression. Small arrays are treated as large ones would be."""
    found, decide = [], storing.stored_if_it_pays
    monkeypatch.setattr(storing, "LEAST_CELLS", 0)
    monkeypatch.setattr(models.base, "stored_if_it_pays", lambda *a: found.append(is_lazy(X := decide(*a))) or X)
    with as_if_large(extraction="greedy", node_limit=300):
        yield found


def joined(table=R):
    facts, rows, key = (to_dask(x, (400, -1)[: x.ndim], "numpy") for x in (S, table, KEY))
    return da.concatenate([facts, rows[key]], axis=1)


def logs(X):
    return np.log1p(X / X.sum(axis=1, keepdims=True) * 100)


def scaled_and_clipped(X):
    return np.minimum((logs(X) - logs(X).mean(axis=0)) / logs(X).std(axis=0), 5)


def regressed_out(X):
    depth = X.sum(axis=1, keepdims=True) - X.sum() / len(X)
    return logs(X) - depth @ (depth.T @ logs(X)) / (depth**2).sum()


def poisson_residuals(X):
    expected = X.sum(axis=1, keepdims=True) * X.sum(axis=0) / X.sum()
    return (X - expected) / np.sqrt(expected)


@pytest.mark.parametrize("steps", [scaled_and_clipped, regressed_out, poisson_residuals])
def test_pca_of_processed_counts(steps, kept_lazy):
    pca = models.PCA(2).fit(steps(to_dask(COUNTS, (80, -1))))
    assert kept_lazy == [True]
    np.testing.assert_allclose(pca.explained_variance_, np.linalg.eigvalsh(np.cov(steps(COUNTS).T))[:-3:-1])


def test_the_root_of_an_outer_product_of_negative_numbers(kept_lazy):
    rows, columns = (to_dask(-COUNTS.sum(axis=n), -1, "numpy") for n in (1, 0))
    X = storing.stored_if_it_pays(np.sqrt(rows[:, None] * (columns * 2)), np.dtype(float), da.sum)
    assert sd.compute(X.sum())[0] == pytest.approx(np.sqrt(2 * np.outer(COUNTS.sum(1), COUNTS.sum(0))).sum())


def test_a_linear_model_on_a_join(kept_lazy, tmp_path):
    table, weights = np.vstack([R[:-1], np.full((1, 30), np.nan)]), np.arange(ROWS) % 3
    glm = models.GLM("poisson", alpha=0.01, checkpoint=tmp_path)
    fitted, right = (clone(glm).fit(X, Y, weights) for X in (joined(table), WIDE))
    np.testing.assert_allclose(fitted.coef_, right.coef_, atol=1e-7)
    assert kept_lazy == [True, False]


def test_a_factor_model_on_a_join_that_does_not_fit(kept_lazy):
    pnmf = models.PNMF(2, max_iter=2, tol=0, random_state=0)
    with as_if_large(task_memory=WIDE.nbytes // 2, extraction="greedy"):
        fitted = clone(pnmf).fit(joined())
    assert kept_lazy == [True] and fitted.recommend([0], 1).tolist() == [[-1]]
    np.testing.assert_allclose(fitted.components_, pnmf.fit(WIDE).components_)


def test_new_rows_that_do_not_fit_are_not_stored(kept_lazy):
    pnmf = models.PNMF(2, max_iter=2, tol=0, random_state=0, optimize=False)
    right = pnmf.fit(WIDE).set_params(tol=0.1).transform(WIDE)
    with as_if_large(task_memory=WIDE.nbytes // 2, extraction="greedy", node_limit=100):
        np.testing.assert_allclose(pnmf.set_params(optimize=True).transform(joined()), right)
    assert kept_lazy == [True]


def test_explicit_ratings_that_do_not_fit_are_not_stored(kept_lazy):
    table = random_sparse(R.shape).astype(int)
    with as_if_large(task_memory=WIDE.nbytes // 20, extraction="greedy"):
        X = models.ALS()._matrix(to_dask(table, -1)[sd.asarray(KEY, 400)], reset=True)
        assert is_lazy(X) and sd.compute((X != 0).sum())[0] == np.count_nonzero(table[KEY])


def test_a_rating_of_zero_outlasts_rearranging(kept_lazy):
    table = scipy.sparse.csr_array(random_sparse(R.shape).astype(int))
    table.data[0] = 0
    ratings, als = sd.asarray(table), models.ALS()
    for X, copies in ((ratings.T, 1), (da.concatenate([ratings, ratings], axis=1), 2)):
        assert als._matrix(X, reset=True).compute().data.astype(bool).sum() == copies * table.nnz
    with pytest.raises(ValueError, match=r"stores zeros.*Index it with a NumPy array"):
        als.fit(ratings[sd.asarray(KEY)])


def test_an_expression_that_is_costly_in_each_cell_is_stored(kept_lazy):
    models.GLM()._matrix(da.tanh(to_dask(S, -1, "numpy") @ to_dask(R[:2], -1, "numpy")), reset=True)
    assert kept_lazy == [False]


def test_a_lazy_x_is_checked(kept_lazy):
    table = R.copy()
    table[KEY[0], 3] = np.inf
    with pytest.raises(ValueError, match=f"infinity .* in {(KEY[0] == KEY).sum()} entries"):
        models.PCA().fit(joined(table))
    assert kept_lazy == [True]


def tables():
    makers = pd.DataFrame({"maker": [7, 3, 5], "country": ["fr", "de", "none"], "age": [1.0, 4.0, np.nan]})
    items = pd.DataFrame({"maker": [7, 3] * 6, "price": R[:, 0], "kind": [1, 2, 3] * 4}, [f"i{n}" for n in range(12)])
    facts = pd.DataFrame({"item": items.index[KEY], "discount": S[:, 0], "day": np.where(S[:, 1] > 0.5, "sa", "su")})
    merged = facts.join(items, on="item").merge(makers, how="left").drop(columns=["item", "maker"])
    return facts, items, makers, merged


def test_a_glm_on_frames_and_keys(kept_lazy):
    facts, items, makers, merged = tables()
    others = {"item": models.Join(items, {"maker": makers})}
    join = models.Join(dd.from_pandas(facts, 2), others)
    glm = models.GLM("poisson", alpha=0.01, categorical=["kind"])
    fitted, right = (clone(glm).fit(X, Y) for X in (join, merged))
    assert fitted.feature_names_ == right.feature_names_ and "country[none]" not in fitted.feature_names_
    np.testing.assert_allclose(fitted.coef_, right.coef_, atol=1e-7)
    np.testing.assert_allclose(right.predict(models.Join(facts[:5], others)), fitted.predict(merged[:5]), rtol=1e-6)
    assert kept_lazy[0]


def test_a_join_that_cannot_be_read_in_one_way_is_refused():
    facts, items, *_ = tables()
    for given, error, message in [
        ({"item": items[1:]}, ValueError, "'item' has a key that its table lacks, 'i0', first in the row"),
        ({"item": items.iloc[[0, *range(12)]]}, ValueError, "has the key i0 twice"),
        ({"item": items.assign(day=1)}, ValueError, "Several tables of the Join have a column named 'day'"),
        ({"article": items}, ValueError, "a table for 'article', which is not one of the facts' columns"),
        ({"item": R}, TypeError, "The table for 'item' must be a data frame, not ndarray"),
    ]:
        with pytest.raises(error, match=message):
            models.GLM().fit(models.Join(facts, given), Y)
    numbered = items.reset_index(drop=True).assign(id=np.arange(12)[::-1])
    with pytest.raises(ValueError, match="no such column, and its index only numbers its rows"):
        models.GLM().fit(models.Join(facts.assign(item=KEY), {"item": numbered}), Y)
    for keys in (KEY + 2.0**60, pd.Categorical(KEY + 2.0**60), (KEY + 2**24).astype("float32")):
        table = items.assign(item=np.arange(12) + int(min(keys)))
        with pytest.raises(ValueError, match="too large for such floats to tell apart"):
            models.GLM().fit(models.Join(facts.assign(item=keys), {"item": table}), Y)
    with pytest.raises(ValueError, match="in another order"):
        models.GLM().fit(models.Join(facts, {"item": items}), pd.Series(Y)[::-1])
    with pytest.raises(TypeError, match="PCA takes no Join"):
        models.PCA().fit(models.Join(facts, {"item": items}))
