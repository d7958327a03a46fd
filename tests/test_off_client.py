"""The steps around a fit stay on the workers, and give what they give in one process.

The workers are threads that talk over TCP, so that every message of the client can be counted.
"""

import gc
import logging
import pickle
from contextlib import contextmanager

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client, wait
from distributed.comm.tcp import TCP
from sklearn.base import clone

import spores_dask as sd
from spores_dask import evaluation, models
from spores_dask.bench.cases import CASES, arrays_of
from spores_dask.models import batches, ranking
from spores_dask.solvers import kept

RANDOM = np.random.default_rng(0)
A = scipy.sparse.random_array((30_000, 30), density=0.08, rng=0, format="csr")  # some rows are empty
A.data = np.ceil(5 * A.data)
ROWS, COLS = (RANDOM.integers(length, size=2000) for length in A.shape)
VECTOR = 8 * A.shape[0]  # bytes of one number for each row


@pytest.fixture(scope="module")
def off_client():
    """`with off_client()` asserts that no number for each row comes to the client, or leaves it in a graph."""
    ends, sent, received, write = set(), [], [], TCP.write

    async def counting_write(comm, *args, **kwargs):
        size = await write(comm, *args, **kwargs)
        if comm.local_address in ends:
            sent.append(size)
        elif comm.peer_address in ends and "spores-sample" not in repr(args[0]):  # the planner's, of a bounded size
            received.append(size)
        return size

    async def noting_connect(*args, **kwargs):
        comm = await connect(*args, **kwargs)
        ends.add(comm.local_address)
        return comm

    @contextmanager
    def counting(ids=0):
        sent.clear()
        received.clear()
        yield
        assert 0 < max(sent) < VECTOR + ids and 0 < sum(received) < VECTOR

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}
    with (
        pytest.MonkeyPatch.context() as patch,
        dask.config.set({"distributed.worker.profile.enabled": False}),
        Client(n_workers=2, threads_per_worker=1, processes=False, protocol="tcp", **options) as client,
    ):
        patch.setattr(TCP, "write", counting_write)
        patch.setattr(batches, "_MOST_ROWS", 11_000)
        connect, client.rpc.connect = client.rpc.connect, noting_connect
        ends.add(client.scheduler_comm.comm.local_address)
        yield counting


def on_workers(collection):
    wait(collection := collection.persist())
    return collection


@pytest.fixture(scope="module")
def X(off_client):
    return on_workers(sd.asarray(A, (16_000, 30)))


def in_one_process():
    return dask.config.set(scheduler="sync")


def copy_of(model):
    """The model with all its arrays on the client. The original keeps those that it has on the cluster."""
    duplicate = type(model).__new__(type(model))
    vars(duplicate).update(vars(model))
    for name, value in vars(model).items():
        if isinstance(value, kept.Kept):
            vars(duplicate)[name] = value.take(np.arange(value.shape[0]))
        elif isinstance(value, kept.KeptRows):
            vars(duplicate)[name] = value[np.arange(value.indptr.shape[0] - 1)]
    return duplicate


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:ALS fits its training data")
@pytest.mark.parametrize(
    ("model", "gathered"),
    [(models.ALS(2, biases=True, max_iter=1), 2**26), (models.PNMF(2, max_iter=1, tol=0.2), 0)],
    ids=["small ALS", "large PNMF"],
)
def test_a_factor_model_answers_on_the_workers(off_client, X, monkeypatch, model, gathered):
    monkeypatch.setattr(kept, "GATHERED_BYTES", gathered)
    train, test = evaluation.split(X)
    model = clone(model).set_params(random_state=0).fit(train)
    local, everyone = copy_of(model), np.arange(X.shape[0])
    with in_one_process():
        held = evaluation.split(A)[1]
        lists, scores = local.recommend(everyone, 3, return_scores=True)
        expected, factors = (local.score(held), evaluation.recall_at(local, held)), local.transform(A)
        np.testing.assert_array_equal(local.recommend(everyone, 3, lazy=True).compute(), lists)

    with off_client():
        np.testing.assert_allclose((model.score(test), evaluation.recall_at(model, test)), expected)
    with off_client():
        lazy = list(map(on_workers, [*model.recommend(everyone, 3, True, lazy=True), model.transform(X, lazy=True)]))
    for array, right in zip(lazy, (lists, scores, factors), strict=True):
        assert (array.shape, array.dtype) == (right.shape, right.dtype)
        np.testing.assert_allclose(array.compute(), right, atol=1e-6)
    with off_client():
        np.testing.assert_array_equal(model.recommend(ROWS, 3), lists[ROWS])
        np.testing.assert_array_equal(model.recommend(7, 3), lists[7])
    assert model.recommend([], 3, lazy=True).compute().shape == model.recommend([], 3).shape == (0, 3)

    rows, cols = np.append(ROWS, [-1, 5]), np.append(COLS, [5, -1])
    for given in ((rows, cols), (da.from_array(rows, 900), dd.from_pandas(pd.Series(cols, dtype="Int64"), 2))):
        for found in (model.predict_cells(*given, lazy=True).compute(), model.predict_cells(*given)):
            np.testing.assert_allclose(found, local.predict_cells(rows, cols))
    with pytest.raises(ValueError, match="row 30000 is out of range"):
        model.predict_cells(da.arange(30_001), 0, lazy=True).compute()
    assert model._seen.is_remote and kept.kept_of(model, "row_factors_").is_remote == (not gathered)

    if gathered:  # a user's change counts, although the cluster had a copy
        model.col_biases_[9] = 1e6
        assert (model.recommend(ROWS, 1, exclude_seen=False, lazy=True).compute() == 9).all()
    else:
        with in_one_process():
            right = local.score(A, new_rows=True)
        with off_client():
            np.testing.assert_allclose(model.score(X, new_rows=True), right, rtol=1e-6)
    assert (pickle.loads(pickle.dumps(model)).seen_ != (A - held != 0)).nnz == 0


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:ALS fits its training data")
def test_a_lazy_result_outlives_its_model(off_client):
    model = models.ALS(2, biases=True, max_iter=1).fit(on_workers(sd.asarray(A[:200])))
    rows, local = np.arange(200), copy_of(model)
    lazy = model.predict(rows, 3, lazy=True), model.recommend(rows, 3, lazy=True)
    del model
    gc.collect()
    with in_one_process():
        expected = local.predict(rows, 3), local.recommend(rows, 3)
    for found, right in zip(lazy, expected, strict=True):
        np.testing.assert_allclose(found.compute(), right)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_linear_models_and_pca_answer_on_the_workers(off_client, X):
    counts, weights = RANDOM.poisson(1.0, A.shape[0]) * 1.0, RANDOM.random(A.shape[0])
    words = np.array(["a", "b", "c"])[(A[:, 0].toarray() % 3).astype(int)]
    words[::5] = "b"
    with in_one_process():
        glm, mlr = models.GLM("poisson", max_iter=1).fit(A, counts), models.MLR(max_iter=1).fit(A, words)
        calls = glm.predict, mlr.predict, mlr.predict_proba, models.PCA(2, tol=0.1).fit(A).transform
        expected = [call(A) for call in calls]
        scores = glm.score(A, counts, weights), mlr.score(A, words, weights)
    counts, words, weights = (on_workers(da.from_array(values, 9000)) for values in (counts, words, weights))
    for call, right in zip(calls, expected, strict=True):
        with off_client():
            lazy = on_workers(call(X, lazy=True))
        assert (lazy.shape, lazy.dtype) == (right.shape, right.dtype)
        for found in (lazy.compute(), call(X)):
            assert np.array_equal(found, right) or np.allclose(found, right)
    with off_client():
        np.testing.assert_allclose((glm.score(X, counts, weights), mlr.score(X, words, weights)), scores)


CELLS = A.tocoo()
TABLE = pd.DataFrame(
    {"user": CELLS.row.astype(str), "item": np.char.add("film ", CELLS.col.astype(str)), "rating": CELLS.data}
)
TABLE = TABLE.assign(time=RANDOM.integers(9000, size=len(TABLE))).sample(frac=1, random_state=0, ignore_index=True)


@pytest.fixture(scope="module")
def table(off_client):
    return on_workers(dd.from_pandas(TABLE, 3))


@pytest.mark.parametrize("by", ["entry", "user", "time"])
def test_a_frame_is_split_on_the_workers(off_client, table, by):
    with off_client():
        train, test = map(on_workers, evaluation.split(table, 0.3, by))
    expected = evaluation.split(TABLE, 0.3, by)[1].index
    assert test.index.compute().equals(expected) and len(train) + len(expected) == len(TABLE)


@pytest.mark.parametrize("seed", range(6))
def test_a_split_of_parts_takes_the_share_that_sorting_all_lines_gives(seed, monkeypatch):
    monkeypatch.setattr(evaluation.frame_splits, "_SAMPLES", 4)
    random = np.random.default_rng(seed)
    lines = pd.DataFrame(random.integers([9, 30, 4 + 20 * seed], size=(200, 3)), columns=["user", "item", "time"])
    share, frame = random.uniform(0.02, 0.98), dd.from_pandas(lines, 4)
    frame, lines = frame.map_partitions(lambda part: part[~part.index.isin(range(50, 100))]), lines.drop(range(50, 100))
    with in_one_process():
        late, drawn = (evaluation.split(frame, share, by)[1].compute() for by in ("time", "entry"))
    choices = [int((lines.time > moment).sum()) for moment in np.unique(lines.time)[:-1]]
    assert len(late) == min(choices, key=lambda count: abs(count - share * len(lines)))
    assert late.time.min() > lines.drop(late.index).time.max()
    cells = [len(part.drop_duplicates(["user", "item"])) for part in (lines, drawn, lines.drop(drawn.index))]
    assert cells[1] == round(share * cells[0]) and cells[0] == cells[1] + cells[2]


def test_all_users_lists_go_from_the_workers_to_parquet(off_client, table, tmp_path):
    train, test = evaluation.split(table)
    model = models.Recommender("explicit", 2, reg=5.0, bias_reg=2.0, max_iter=1).fit(train)
    local, held = copy_of(model), test.compute()
    with in_one_process():
        lists, score, values = local.recommend(n=4), local.score(held), local.predict(held)
        users = ["nobody", *local.user_ids_[ROWS[:400] // 2]]
        some = local.recommend(users, 2, block=["film 3"])
        ndcg = evaluation.ndcg_at(local, held)
        lazy = local.recommend(dd.from_pandas(pd.Series(users), 2), 2, block=["film 3"], lazy=True)
        pd.testing.assert_frame_equal(lazy.compute(), some, check_dtype=False)
    with off_client(ids=model.user_ids_.nbytes):
        model.recommend(n=4, lazy=True).to_parquet(tmp_path)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path).reset_index(drop=True), lists, check_dtype=False)
    pd.testing.assert_frame_equal(model.recommend(users, 2, block=["film 3"]), some)
    np.testing.assert_allclose((model.score(test), evaluation.ndcg_at(model, test)), (score, ndcg))
    np.testing.assert_allclose(model.predict(test, lazy=True).compute(), values)
    with off_client(ids=model.user_ids_.nbytes):
        found = model.predict(test[["user"]], test.item)
    np.testing.assert_allclose(found, values)
    with pytest.raises(ValueError, match="Swap them"):
        model.predict(test.item, test.user, lazy=True)
    assert model._ratings.is_remote


def test_the_benchmarks_of_a_cluster_are_planned_for_all_its_workers(off_client):
    cases = [case for case in CASES.values() if case.suite == "cluster"]
    operands = cases[0].source.operands()
    for case in cases:
        stages = sd.explain(*arrays_of(case.expression, operands), names=vars(operands)).stages
        assert min(stage.tasks for stage in stages if "entries of X" in stage.method) >= 2


@pytest.mark.parametrize("compiled", [0, 2**24])
@pytest.mark.parametrize(("cells", "n"), [(2**22, 7), (4, 7), (13, 29), (40, 1)])
def test_of_equal_scores_the_first_column_is_the_better_in_any_tiles(monkeypatch, compiled, cells, n):
    for name, value in (("_COMPILED_CELLS", compiled), ("_TILE_CELLS", cells), ("_TILE_COLUMNS", 1)):
        monkeypatch.setattr(ranking, name, value)
    U, V, seen = RANDOM.integers(2, size=(50, 2)) * 1.0, RANDOM.integers(3, size=(30, 2)) * 1.0, A[:50]
    expected = np.argsort(np.where(seen.toarray(), np.inf, -U @ V.T), kind="stable")[:, :n]
    expected[np.take_along_axis(seen.toarray(), expected, axis=1) > 0] = -1
    np.testing.assert_array_equal(ranking.best_unseen(seen, U, V, n)[0], expected)
