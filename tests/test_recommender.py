"""The recommender, and its evaluation."""

import copy
import pickle
from unittest import mock

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.metrics import ndcg_score
from sklearn.model_selection import GridSearchCV, KFold

import spores_dask as sd
from spores_dask import evaluation, models
from spores_dask.cli.main import main
from spores_dask.models import batches, ranking

from .helpers import Ran


def tastes(users=240, items=60):
    """Three groups of users, each of which mostly rates, and likes, its own third of the items."""
    rng = np.random.default_rng(0)
    liked = np.arange(users)[:, None] % 3 == np.arange(items) % 3
    user, item = np.nonzero(rng.random(liked.shape) < np.where(liked, 0.6, 0.08))
    rating = 2.0 * liked[user, item] - 1 + rng.normal(0, 0.3, items)[item] + rng.normal(0, 0.2, len(user))
    table = pd.DataFrame({"user": 1000 + 7 * user, "item": [f"film {n}" for n in item], "rating": rating.round(1)})
    return table.assign(timestamp=rng.permutation(len(table)))


TABLE = tastes()
TRAIN, TEST = evaluation.split(TABLE)
PAIRS = ["user", "item"]


def group(items):
    return {int(item.split()[1]) % 3 for item in items}


@pytest.fixture(scope="module")
def implicit():
    return models.Recommender(n_components=3, max_iter=6).fit(TRAIN[PAIRS])


@pytest.fixture(scope="module")
def explicit():
    return models.Recommender("explicit", 3, max_iter=6).fit(TRAIN)


def test_it_beats_the_baselines_and_says_what_it_chose(implicit, explicit):
    ranks, errors = evaluation.compare(implicit, TRAIN[PAIRS], TEST[PAIRS]), evaluation.compare(explicit, TRAIN, TEST)
    assert ranks["ndcg@10"]["model"] > 2 * ranks["ndcg@10"]["popularity"]
    assert errors.rmse["model"] < 0.6 * errors.rmse["biases"]
    assert f"reg={explicit.reg_:.3g}" in explicit.choice_ and explicit.reg_ in explicit.trials_["reg"]


def test_ratings_may_be_on_any_scale_and_zero_is_one(explicit):
    scaled = models.Recommender("explicit", 3, max_iter=6).fit(TRAIN.assign(rating=1000 * TRAIN.rating - 500))
    assert (TRAIN.rating == 0.5).any() and scaled.item_counts_.sum() == len(TRAIN)
    np.testing.assert_allclose(
        (scaled.predict(TEST.user, TEST.item) + 500) / 1000, explicit.predict(TEST.user, TEST.item), atol=1e-6
    )


def test_metrics_agree_with_dense_ones(implicit, explicit):
    users, items = np.unique(TEST.user), implicit.item_ids_.tolist()
    held, seen = (pd.crosstab(part.user, part.item).reindex(index=users, columns=items) > 0 for part in (TEST, TRAIN))
    scores = np.where(seen, -9, [implicit.predict(user, items) for user in users])
    found = np.take_along_axis(held.to_numpy(), np.argsort(-scores)[:, :5], 1).sum(axis=1)
    measures = evaluation.ndcg_at, evaluation.precision_at, evaluation.recall_at
    np.testing.assert_allclose(
        [measure(implicit, TEST[PAIRS], 5) for measure in measures],
        [ndcg_score(held, scores, k=5), found.mean() / 5, (found / held.sum(axis=1)).mean()],
    )
    errors = explicit.predict(TEST.user, TEST.item) - TEST.rating
    np.testing.assert_allclose(evaluation.rmse(explicit, TEST), np.sqrt((errors**2).mean()))


def test_requests(implicit):
    seen = set(TRAIN.item[TRAIN.user == 1007])
    found = implicit.recommend(1007, 4)
    assert list(found) == ["user", "item", "score"] and group(found.item) == {1} and not seen & set(found.item)
    np.testing.assert_allclose(found.score, np.sort(implicit.predict(1007, found.item))[::-1])
    assert seen <= set(implicit.recommend("1007", 20, keep_seen=True).item) | {n for n in seen if group([n]) != {1}}
    assert implicit.recommend(1007, 3, block=found.item[:1]).item.tolist() == found.item[1:].tolist()
    assert implicit.recommend(1007, allow=[found.item[3], *seen]).item.tolist() == [found.item[3]]
    counts = TRAIN.item.value_counts()
    assert counts[implicit.recommend("nobody", 5).item].tolist() == counts[:5].tolist()
    assert group(implicit.recommend("new", 5, ratings={"film 2": 1, "film 5": 1, "film 8": 1}).item) == {2}
    similar = implicit.similar_items(["film 3"], 5)
    assert group(similar.item) == {0} and set(similar["query"]) == {"film 3"} and "film 3" not in set(similar.item)


def test_a_new_users_ratings_are_fitted_by_ridge_regression(explicit):
    V, base = np.c_[explicit.item_factors_, np.ones(60)], explicit.mean_ + explicit.item_biases_
    ratings, penalties = (
        np.array([1, -1, 0, 0.5]),
        [explicit.reg_ * TRAIN.rating.std(ddof=0)] * 3 + [explicit.bias_reg_],
    )
    terms = np.linalg.solve(V[:4].T @ V[:4] + np.diag(penalties), V[:4].T @ (ratings - base[:4]))
    found = explicit.recommend("new", 3, ratings=dict(zip(explicit.item_ids_[:4], ratings, strict=True)))
    np.testing.assert_allclose(found.score, np.sort((base + V @ terms)[4:])[:-4:-1])


def test_many_lists_are_made_by_several_tasks(implicit, monkeypatch):
    calls = lambda: implicit.recommend(n=3), lambda: implicit.similar_items(implicit.item_ids_, 3)
    expected = [call() for call in calls]
    for name, value in (("_BATCH_CELLS", 0), ("_FEWEST_ROWS", 25), ("_FETCHED_ROWS", 0)):
        monkeypatch.setattr(batches, name, value)
    for call, right in zip(calls, expected, strict=True):
        with Ran() as ran:
            pd.testing.assert_frame_equal(call(), right)
        assert any(name.startswith("spores_task") for name in ran.names)


def test_an_update_learns_new_users_and_items(implicit):
    fans = TRAIN.user[(TRAIN.user - 1000) // 7 % 3 == 0].unique()
    news = pd.DataFrame({"user": [*fans[:50], *[3] * 8], "item": ["new 0"] * 50 + [f"film {3 * n}" for n in range(8)]})
    model = pickle.loads(pickle.dumps(implicit)).update(news)
    assert "new 0" in set(model.recommend(fans[-1], 12).item) and group(model.recommend(3, 5).item) == {0}
    assert model.item_counts_.sum() == len(TRAIN) + len(news) and model.reg_ == implicit.reg_


@pytest.mark.parametrize("feedback", ["implicit", "explicit"])
def test_a_small_update_solves_its_own_users_and_items_and_many_bring_on_a_fit(feedback, request, tmp_path):
    before = request.getfixturevalue(feedback)
    news = pd.DataFrame({"user": [3, 3, 1007], "item": ["film 0", "film 3", "new 0"], "rating": [1.0, 0, 1]})
    model = copy.copy(before).update(news[PAIRS] if feedback == "implicit" else news)
    changed = (model.user_factors_[:-1] != before.user_factors_).any(axis=1)
    assert before.user_ids_[changed].tolist() == [1007] and model.item_factors_[-1].any()
    assert model.item_counts_.sum() == len(TRAIN) + 3 == before.item_counts_.sum() + 3
    V, rated = model.item_factors_.astype(float), np.isin(model.item_ids_, ["film 0", "film 3"])
    if feedback == "implicit":
        slope = ((1 + model.alpha_ * rated) * (rated - V @ model.user_factors_[-1])) @ V
    else:
        slope = (np.array([1, 0]) - model.mean_ - model.item_biases_[rated] - model.user_biases_[-1]) @ V[rated]
        slope = (slope - V[rated] @ model.user_factors_[-1] @ V[rated]) / TRAIN.rating.std(ddof=0)
    np.testing.assert_allclose(slope, model.reg_ * model.user_factors_[-1], rtol=1e-4)
    model.save(tmp_path / "model")
    more = TEST[: len(TRAIN) // 100 - 1]
    assert models.load(tmp_path / "model").update(more[PAIRS] if feedback == "implicit" else more).n_unswept_ == 0


def test_coverage_counts_the_listed_items(implicit):
    lists = implicit.recommend(TEST.user.unique(), 1)
    coverage = evaluation.compare(implicit, TRAIN[PAIRS], TEST[PAIRS], k=1)["coverage@1"]
    assert coverage["popularity"] < coverage["model"] == lists.item.nunique() / 60


@pytest.mark.parametrize("decay", [0, 0.02])
def test_short_columns_are_passed_over_and_change_no_list(decay):
    rng = np.random.default_rng(0)
    U, V = (
        rng.integers(-2, 3, (300, 4)),
        rng.integers(-2, 3, (500, 4)) * 2 ** -np.round(decay * rng.permutation(500)[:, None]),
    )
    U, seen = U * 1.0, rng.random((300, 500)) < np.linspace(0, 1, 300)[:, None] ** 9
    order = np.argsort(np.where(seen, np.inf, -U @ V.T), axis=1, kind="stable")
    with mock.patch.object(ranking, "_best_of_all", wraps=ranking._best_of_all) as scored:
        lists = ranking.best_unseen(scipy.sparse.csr_array(seen), U, V, 3)[0]
    np.testing.assert_array_equal(lists, np.where(np.take_along_axis(seen, order, 1), -1, order)[:, :3])
    assert not decay or sum(np.prod(call.args[0].shape) for call in scored.call_args_list) < seen.size / 2
    places = ranking.places_of(scipy.sparse.csr_array(seen), U, V, *np.nonzero(~seen), 3)
    np.testing.assert_array_equal(places, np.argsort(order)[~seen].clip(max=3))


def test_stock_dask_and_a_search(explicit):
    given = {"reg": explicit.reg_, "bias_reg": explicit.bias_reg_, "max_iter": 2}
    model, stock = (
        models.Recommender("explicit", 3, optimize=optimize, **given).fit(TRAIN) for optimize in (True, False)
    )
    np.testing.assert_allclose(model.predict(TEST.user, TEST.item), stock.predict(TEST.user, TEST.item), atol=1e-8)
    search = GridSearchCV(model.set_params(max_iter=6), {"reg": [1e3, 2]}, cv=KFold(2, shuffle=True, random_state=0))
    assert search.fit(TRAIN).best_params_ == {"reg": 2}


def test_one_saved_model_serves_python_and_the_command_line(implicit, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TRAIN[PAIRS].to_csv("train.csv", index=False), TEST[PAIRS].to_csv("test.csv", index=False)
    assert main(["fit", "recommender", "train.csv", "--rank", "3", "--max-iter", "6", "--out", "fitted"]) == 0
    assert implicit.choice_ in capsys.readouterr().out
    pd.testing.assert_frame_equal(models.load("fitted").recommend(), implicit.recommend())
    implicit.save("saved")
    assert main(["predict", "saved", "--recommend", "2", "--users", "1007", "77", "--out", "found.csv"]) == 0
    pd.testing.assert_frame_equal(pd.read_csv("found.csv"), implicit.recommend([1007, 77], 2))
    assert main(["evaluate", "test.csv", "--model", "saved"]) == 0
    assert f"{implicit.score(TEST[PAIRS]):.4f}" in capsys.readouterr().out


@pytest.mark.parametrize("by", ["entry", "user", "time"])
def test_a_split_is_a_partition_whatever_the_chunks(by):
    train, test = evaluation.split(TABLE, 0.25, by)
    pd.testing.assert_frame_equal(pd.concat([train, test]).sort_index(), TABLE)
    assert abs(len(test) / len(TABLE) - 0.25) < 0.01
    assert evaluation.split(dd.from_pandas(TABLE, 3), 0.25, by)[1].compute().index.equals(test.index)
    if by == "time":
        assert train.timestamp.max() < test.timestamp.min()
        return
    assert by == "entry" or (abs(test.user.value_counts() - TABLE.user.value_counts() / 4) < 1).all()
    whole = sd.read_matrix(TABLE)
    (train, test), again = evaluation.split(whole, 0.25, by), evaluation.split(whole.rechunk(25), 0.25, by)[1]
    train, test, again, whole = (part.compute() for part in (train, test, again, whole))
    assert train.nnz + test.nnz == whole.nnz and not (train + test != whole).any() and not (again != test).any()


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: models.Recommender().fit(TRAIN), "Ratings need feedback='explicit'"),
        (lambda: models.Recommender("explicit").fit(TRAIN[PAIRS]), "no ratings"),
        (lambda: models.Recommender(reg="best").fit(TRAIN), "reg must be"),
        (lambda: evaluation.split(TABLE[PAIRS], by="time"), "which of the columns"),
        (lambda: evaluation.split(TABLE, 20), "between 0 and 1"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises(ValueError, match=cause):
        mistake()


def test_later_entries_have_to_line_up_with_the_fit(explicit):
    for call in (explicit.update, explicit.score, lambda ratings: explicit.recommend(ratings=ratings)):
        with pytest.raises(ValueError, match="no ratings"):
            call(TEST[PAIRS])
        with pytest.raises(ValueError, match="A matrix has positions"):
            call(sd.read_matrix(TEST))
    train, test = (table.iloc[:, :3].set_axis(list("abc"), axis=1) for table in (TRAIN, TEST))
    model = models.Recommender("explicit", 0, bias_reg=1).fit(train)
    assert model.score(test[list("bca")]) == model.score(test)
    np.testing.assert_array_equal(model.predict(test[list("ba")]), model.predict(test.a, test.b))
    with pytest.warns(UserWarning, match="listed, as text"):
        model.fit(TRAIN.assign(user=TRAIN.user + 0.5))


def test_movietweetings(shared_data):
    train, test = evaluation.split(sd.read_matrix(shared_data / "movietweetings_100k.mtx.gz"))
    errors = evaluation.compare(models.Recommender("explicit").fit(train), train, test).rmse
    assert errors["model"] <= errors["biases"] < 1.6
