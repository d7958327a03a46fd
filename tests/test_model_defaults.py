"""Defaults of the models that could mislead: offsets, ratings, indexes, targets, and fits that raise."""

import pickle
import unicodedata
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
import statsmodels.api as sm
from sklearn import linear_model
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold

import spores_dask as sd
from spores_dask import evaluation, models

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 2))
EXPOSURE = rng.uniform(500, 2000, 60)
CLAIMS = rng.poisson(EXPOSURE * np.exp(0.3 * X[:, 0] - 5))
COUNTS = scipy.sparse.random_array((40, 30), density=0.3, rng=0, format="csr")
USERS, ITEMS = np.divmod(np.arange(300), 10)
STARS = pd.DataFrame({"user": USERS, "item": ITEMS, "given": 3.0 + ITEMS % 3})
TWICE = pd.concat([STARS.assign(given=STARS.given - 1), STARS.assign(given=STARS.given + 1)])


def als(**options):
    return models.ALS(1, reg=1e-3, max_iter=6, tol=0, random_state=0, **options)


def recommender(feedback="explicit"):
    return models.Recommender(feedback, 0, bias_reg=1e-3)


def as_scipy(table):
    return scipy.sparse.coo_array((table.given, (table.user, table.item)))


def test_a_fit_with_an_offset_asks_for_one(tmp_path):
    model = models.GLM("poisson").fit(X, CLAIMS, offset=np.log(EXPOSURE))
    model.save(tmp_path / "model")
    for copy in (model, models.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        for method, arguments in ((copy.predict, [X]), (copy.score, [X, CLAIMS]), (copy.summary, [X, CLAIMS])):
            with pytest.raises(ValueError, match="offset=0"):
                method(*arguments)
        assert copy.predict(X, offset=0) @ EXPOSURE == pytest.approx(CLAIMS.sum())
    assert model.fit(X, CLAIMS).predict(X).sum() == pytest.approx(CLAIMS.sum())


def test_repeated_ratings_are_averaged_or_refused(tmp_path):
    TWICE.to_csv(path := tmp_path / "stars.csv", index=False)
    columns = list(TWICE)
    summed, entries = sd.read_triplets(path, columns=columns, duplicates="sum"), as_scipy(TWICE)
    sd.write_matrix(summed.matrix, tmp_path / "stored")
    scipy.sparse.save_npz(tmp_path / "stars.npz", entries)
    averaged = als().fit(entries)
    for matrix in (summed.matrix.persist(), sd.asarray(entries), sd.read_matrix(tmp_path / "stored")):
        for call in (als().fit, recommender().fit, averaged.transform, averaged.score):
            with pytest.raises(ValueError, match="duplicates"):
                call(evaluation.split(matrix)[0])
        with pytest.raises(ValueError, match="duplicates"):
            evaluation.rmse(averaged, matrix)
    train, test = evaluation.split(entries)
    assert train.nnz + test.nnz == entries.nnz and evaluation.rmse(als().fit(train), test) < 0.05
    advised = als().fit(sd.read_matrix(path, columns=columns, duplicates="mean"))
    fits = [recommender().fit(data) for data in (entries, TWICE, path)]
    for model in (averaged, advised, *fits):
        np.testing.assert_allclose(model.predict([5, 5, 5], [0, 1, 2]), [3, 4, 5], atol=0.05)
    assert recommender().fit(tmp_path / "stars.npz").mean_ == pytest.approx(STARS.given.mean())
    assert list(evaluation.compare(recommender("implicit").fit(summed), summed, summed).index) == [
        "model",
        "popularity",
    ]
    with pytest.raises(ValueError, match="list of entries"):
        als().fit(TWICE)


@pytest.mark.parametrize("options", [{}, {"biases": True, "bias_reg": 1e-3}, {"dtype": "float32"}])
def test_a_rating_of_zero_is_a_rating(options, tmp_path):
    table = STARS.assign(given=np.where(ITEMS < 5, 0, 4))
    table.to_csv(tmp_path / "stars.csv", index=False)
    for matrix in (sd.read_matrix(tmp_path / "stars.csv"), as_scipy(table)):
        model = als(**options).fit(matrix)
        np.testing.assert_allclose([*model.predict([1, 1], [1, 7]), model.mean_], [0, 4, 2], atol=0.05)


def test_a_cell_that_arithmetic_makes_zero_is_no_rating():
    ratings, shown = sd.asarray(as_scipy(STARS)), np.random.default_rng(0).random((30, 10)) < 0.7
    for matrix in (ratings * shown, sd.compute(ratings * shown)[0], ratings.compute().todense() * shown):
        assert als().fit(matrix).mean_ == pytest.approx(STARS.given[shown.ravel()].mean())


def test_pnmf_leaves_out_what_a_row_has_seen():
    model = models.PNMF(3, max_iter=5, tol=0, random_state=0).fit(COUNTS)
    rows = np.arange(40)
    assert not COUNTS.toarray()[rows[:, None], model.recommend(rows, 3)].any()
    assert COUNTS.toarray()[rows[:, None], model.recommend(rows, 3, exclude_seen=False)].any()
    old = models.load(Path(__file__).parent / "formats" / "release-0.1.0" / "PNMF.npz")
    with pytest.raises(ValueError, match="exclude_seen=False"):
        old.recommend(0, 1)
    assert old.recommend(0, 1, exclude_seen=False) == (old.row_factors_[0] @ old.components_).argmax()


@pytest.mark.parametrize("kind", [models.ALS, models.PNMF])
def test_new_rows_have_one_score_whatever_the_output(kind):
    model = kind(2, max_iter=2, tol=0, random_state=0).fit(COUNTS[:20])
    expected = model.score(COUNTS[20:], new_rows=True)
    assert model.set_output(transform="pandas").score(COUNTS[20:]) == pytest.approx(expected)
    with pytest.raises(ValueError, match="new_rows"):
        model.score(scipy.sparse.vstack([COUNTS[:19], COUNTS[39:]]))


def test_a_series_is_never_paired_against_its_index():
    frame = pd.DataFrame({"x": np.arange(50.0)})
    y = 2 * frame.x
    shuffled, model = y.sample(frac=1, random_state=0), models.GLM().fit(frame, y)
    users, items, given = (STARS[name] for name in STARS)
    for call in (
        lambda: model.fit(frame, shuffled),
        lambda: model.fit(frame[:40], y[10:]),
        lambda: model.fit(frame.to_numpy(), y, shuffled),
        lambda: model.fit(dd.from_pandas(frame, 2), dd.from_pandas(shuffled, 2, sort=False)),
        lambda: model.score(frame, shuffled),
        lambda: model.predict(frame, offset=shuffled),
        lambda: models.MLR().fit(frame, shuffled > 9),
        lambda: recommender().fit(STARS[["user", "item"]], given[::-1]),
        lambda: recommender().fit(STARS).predict(users, items[::-1]),
        lambda: als().fit(as_scipy(STARS)).predict(users, items[::-1]),
    ):
        with pytest.raises(ValueError, match="index"):
            call()
    by_parts = dd.from_pandas(frame, 2).reset_index(drop=True)
    for pair in ((frame, shuffled.loc[frame.index]), (frame, np.asarray(y)), (by_parts, y)):
        np.testing.assert_allclose(model.fit(*pair).coef_, [2])


def test_a_frame_of_users_gives_its_ids():
    model = recommender().fit(STARS[(USERS + ITEMS) % 2 == 0].astype({"user": str}).assign(item=lambda t: t.item + 100))
    frame = pd.DataFrame({"user": ["1", "2"]})
    for users in (frame, dd.from_pandas(frame, 2)):
        assert model.recommend(users, 2).user.tolist() == ["1", "1", "2", "2"]
    assert model.recommend("1", allow=pd.DataFrame({"item": [102]})).item.tolist() == [102]
    with pytest.raises(TypeError, match="one column"):
        model.recommend(STARS)
    with pytest.raises(ValueError, match="Swap"):
        model.predict([101], ["1"])
    with pytest.raises(ValueError, match="no factors"):
        model.similar_items(101)


def test_an_id_is_found_in_either_unicode_form():
    model = recommender().fit(pd.DataFrame({"user": ["N\u00f6ra", "Al"], "item": 1, "rating": [1, 5]}))
    assert model.predict(unicodedata.normalize("NFD", "N\u00f6ra"), 1) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("model", "good", "bad"),
    [
        (models.GLM("poisson"), (pd.DataFrame({"a": ["u", "v"] * 30}), CLAIMS), (X, -CLAIMS)),
        (models.MLR(), (X, CLAIMS > 8), (X[:, :1], np.ones(60))),
        (models.PCA(2), (X,), (X[:, :1],)),
        (als(), (COUNTS,), (da.full((3, 3), np.nan),)),
        (models.PNMF(2, max_iter=2, tol=0), (COUNTS,), (X,)),
        (recommender(), (STARS,), (STARS.assign(given=1),)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_fit_that_raises_leaves_the_model_as_it_was(model, good, bad):
    for state in (clone(model), model.fit(*good)):
        before = dict(vars(state))
        with pytest.raises(ValueError, match=r"\w"):
            state.fit(*bad)
        assert vars(state).keys() == before.keys() and all(vars(state)[name] is before[name] for name in before)


@pytest.mark.filterwarnings("error")
def test_a_fit_that_raises_at_its_end_leaves_no_trace():
    model = models.GLM("poisson", max_iter=1)
    with pytest.raises(ConvergenceWarning):
        model.fit(X, CLAIMS)
    assert vars(model) == model.get_params()


def test_parallel_fits_share_a_folder_of_checkpoints(tmp_path):
    def scores(**options):
        model = models.ALS(2, "implicit", max_iter=4, tol=0, random_state=0, **options)
        search = GridSearchCV(model, {"reg": [0.01, 1]}, cv=2, n_jobs=2, refit=False, error_score="raise")
        with joblib.parallel_backend("threading"):
            return search.fit(COUNTS).cv_results_["mean_test_score"]

    np.testing.assert_allclose(scores(checkpoint=str(tmp_path), checkpoint_every=1), scores())
    assert not list(tmp_path.iterdir())


def test_binomial_counts_agree_with_statsmodels():
    successes = np.random.default_rng(1).binomial(CLAIMS, 1 / (1 + np.exp(-X[:, 1])))
    counts = np.c_[successes, CLAIMS - successes] * (np.arange(60) > 0)[:, None]
    expected = sm.GLM(counts[1:], sm.add_constant(X[1:]), sm.families.Binomial()).fit()
    frame = pd.DataFrame(counts, columns=["yes", "no"])
    for y in (counts, counts.tolist(), frame, da.from_array(counts, 20), dd.from_pandas(frame, 2)):
        model = models.GLM("binomial").fit(X, y)
        np.testing.assert_allclose(model.summary()[["coef", "std_error"]].T, [expected.params, expected.bse], atol=1e-4)
    assert model.score(X, counts) == pytest.approx(1 - expected.deviance / expected.null_deviance)
    with pytest.raises(ValueError, match="negative"):
        model.fit(X, counts - 1)


def test_binomial_words(tmp_path):
    flags = CLAIMS > 8
    words, expected = np.where(flags, "yes", "no"), models.GLM("binomial").fit(X, flags)
    backwards = pd.Series(pd.Categorical(words, ["yes", "maybe", "no"]))
    for y, sign in ((backwards, -1), (words.tolist(), 1), (dd.from_pandas(pd.Series(words), 2), 1), (words, 1)):
        model = models.GLM("binomial").fit(X, y)
        np.testing.assert_allclose(sign * model.coef_, expected.coef_)
        assert model.classes_.tolist() == ["no", "yes"][::sign]
    model.save(tmp_path / "model")
    assert models.load(tmp_path / "model").score(X, backwards) == pytest.approx(expected.score(X, flags))
    for call, first, cause in (
        (model.fit, "n/a", "two different"),
        (model.score, "n/a", "n/a"),
        (model.fit, None, "NaN"),
    ):
        with pytest.raises(ValueError, match=cause):
            call(X, [first, *words[1:]])


def test_groups_stay_in_one_fold():
    groups, y, alphas = np.array(list("abcdef"))[np.arange(60) % 6], X.sum(axis=1), [0.1, 0.01]
    expected = linear_model.LassoCV(alphas=alphas, cv=list(GroupKFold(3).split(X, y, groups)), tol=1e-10).fit(X, y)
    for cv in (GroupKFold(3), 3):
        model = models.GLM(alpha=alphas, l1_ratio=1, cv=cv).fit(X, y, groups=groups)
        np.testing.assert_allclose(model.cv_deviance_, expected.mse_path_, rtol=1e-2)
    for ignoring in (models.GLM(), models.GLM(alpha=alphas, cv=KFold(3))):
        with pytest.raises(ValueError, match="groups"):
            ignoring.fit(X, y, groups=groups)
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(models.GLM(), {"alpha": alphas}, cv=GroupKFold(2)).fit(X, y, groups=groups)
    assert search.best_params_ == {"alpha": 0.01}


@pytest.mark.parametrize("lazy", [False, True])
def test_the_advice_on_an_index_works_as_written(lazy):
    frame, exposure = pd.DataFrame(X), pd.Series(np.log(EXPOSURE))
    model = models.GLM("poisson").fit(frame, CLAIMS, offset=exposure)
    shuffled = exposure.sample(frac=1, random_state=0)
    given = {"X": frame, "offset": dd.from_pandas(shuffled, 2, sort=False) if lazy else shuffled}
    with pytest.raises(ValueError, match="X and offset") as error:
        model.predict(**given)
    by_index, by_position = (eval(code, {"np": np, **given}) for code in str(error.value).split("`")[1::2])
    np.testing.assert_allclose(model.predict(frame, by_index), model.predict(frame, exposure))
    np.testing.assert_array_equal(by_position, shuffled)


def test_indexes_that_cannot_pair_rows_are_not_advised_and_all_series_are_compared():
    y = pd.Series(CLAIMS)
    with pytest.raises(ValueError, match="cannot pair"):
        models.GLM().fit(pd.DataFrame(X, y.index // 2), y.set_axis(y.index[::-1] // 2))
    with pytest.raises(ValueError, match="y and offset"):
        models.GLM().fit(pd.DataFrame(X, y.index + 100), y, offset=y[::-1])


@pytest.mark.parametrize("names", [["won", "trials"], ["N", "cases"], ["failures", "successes"]])
def test_binomial_counts_whose_names_say_otherwise_are_refused(names):
    with pytest.raises(ValueError, match="column_stack"):
        models.GLM("binomial").fit(X, pd.DataFrame(np.c_[CLAIMS, CLAIMS + 2], columns=names))


def test_a_recommender_says_what_to_give_in_place_of_a_dict_a_series_or_a_reader_argument():
    model = recommender().fit(STARS)
    with pytest.raises(TypeError, match="list of ids"):
        model.recommend({"user": [1, 2]})
    with pytest.raises(TypeError, match="to_dict"):
        model.recommend(99, ratings=pd.Series({1: 5.0}))
    with pytest.raises(ValueError, match="give that to `read_triplets`"):
        model.recommend(99, ratings=pd.DataFrame({"item": [1], "rating": [5.0]}))
