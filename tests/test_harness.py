"""The harness: its verdicts on planted faults, its peers, and a user's own benchmarks."""

import functools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pandas
import pytest
import scipy.sparse
from distributed import Client

import spores_dask as sd
from benchmarks import recommending, specialists
from spores_dask.bench import benchmark, benchmark_on, cases, peers
from spores_dask.bench.answers import distance, error_between, fingerprint
from spores_dask.bench.cases import CASES
from spores_dask.bench.checksums import checksums
from spores_dask.bench.comparison import compare
from spores_dask.bench.data import SIZES, Operands, Size, settled
from spores_dask.bench.peers import fit_peers
from spores_dask.bench.report import figures, page
from spores_dask.bench.results import load_run, summary, table, verdict
from spores_dask.bench.runner import measure, tally_of
from spores_dask.bench.stages import time_stages
from spores_dask.bench.third_answer import third_answer, wrong_sides
from spores_dask.cli.main import main
from spores_dask.cluster.connections import connected
from spores_dask.models import serving
from spores_dask.report.stages import CHECK
from spores_dask.runtime import jobs, stopwatch
from spores_dask.runtime.chunks import coo
from spores_dask.solvers.runners import Runner, StockRunner

FORMATS = Path(__file__).parent / "formats"


@pytest.fixture(scope="module")
def operands():
    return Operands.generate(Size(400, 60, 3000, (200, 60), rank=3))


@pytest.fixture(autouse=True)
def own_cases():
    before = dict(CASES)
    yield
    CASES.clear()
    CASES.update(before)


def faulty(is_wrong):
    def run(d, optimize):
        return [value * (1 + 1e-6 * is_wrong(d, optimize)) for value in right.run(d, optimize)]

    right = CASES["als_loss"]
    return right._replace(name="faulty", run=run)


@pytest.mark.parametrize(
    ("is_wrong", "limit", "expected"),
    [
        (lambda d, optimize: False, 70, "agree"),
        (lambda d, optimize: False, 0, "agree on a corner"),
        (lambda d, optimize: optimize, 70, "DIFFER: the optimizer is wrong"),
        (lambda d, optimize: optimize, 0, "DIFFER on a corner: the optimizer is wrong"),
        (lambda d, optimize: not optimize, 70, "DIFFER: stock Dask is wrong"),
        (lambda d, optimize: True, 70, "DIFFER: both are wrong"),
        (lambda d, optimize: optimize and d.X.shape[0] == 400, 70, "DIFFER: the optimizer is wrong"),
    ],
)
def test_the_wrong_side_is_named(operands, is_wrong, limit, expected):
    row = measure(faulty(is_wrong), operands, 1, limit)
    assert (verdict(row), bool(row["speedup"])) == (expected, expected == "agree")


def test_nobody_is_blamed_for_a_difference_that_no_corner_shows(operands):
    row = measure(faulty(lambda d, optimize: optimize and d is operands), operands, 1)
    assert (verdict(row), row["speedup"]) == ("DIFFER: neither is wrong on a corner", None)


@pytest.mark.parametrize(("optimized", "blamed"), [(True, "optimized"), (False, "baseline")])
def test_a_fit_that_steps_wrongly_is_named_though_it_reports_its_true_loss(operands, monkeypatch, optimized, blamed):
    def iterate(runner, step, *arguments):
        def wrongly(W, *rest):
            return step(W + 0.01, *rest)

        return right(runner, wrongly, *arguments)

    kind = Runner if optimized else StockRunner
    right = kind.iterate
    monkeypatch.setattr(kind, "iterate", iterate)
    assert measure(CASES["PNMF"], operands, 1)["wrong"] == [blamed]


@pytest.mark.filterwarnings("error::spores_dask.exceptions.PoorFitWarning")
@pytest.mark.parametrize("name", ["PCA", "Recommender"])
def test_a_model_agrees_with_numpy_on_both_sides_and_a_wrong_step_is_named(operands, monkeypatch, name):
    def build(runner, step, X, arguments):
        return right(runner, step, 1.01 * X, arguments)

    case, right = CASES[name], StockRunner._build
    monkeypatch.setattr(operands, "iterations", 1)
    answers = {side: case.run(operands, side == "optimized") for side in ("baseline", "optimized")}
    monkeypatch.setattr(StockRunner, "_build", build)
    assert wrong_sides(case, operands, answers | {"faulty": case.run(operands, False)}) == ["faulty"]


def test_the_recommenders_series_fail_on_lists_that_are_not_the_best(operands, monkeypatch):
    def worst(seen, U, V, n):
        return right(seen, -U, V, n)

    assert min(recommending.timed(operands).values()) > 0
    right = serving.best_unseen
    monkeypatch.setattr(serving, "best_unseen", worst)
    with pytest.raises(AssertionError, match="not the best"):
        recommending.timed(operands)


@pytest.mark.parametrize("name", list(CASES))
def test_every_benchmark_has_a_third_answer_that_needs_neither_side(operands, monkeypatch, name):
    expected = CASES[name].run(operands, True)
    assert operands.scores.any()  # inputs are made first
    for kind in (Runner, StockRunner):
        monkeypatch.delattr(kind, "_build")
    for module, function in ((cases, "compute"), (da.Array, "__matmul__"), (da.Array, "__mul__")):
        monkeypatch.delattr(module, function)
    for value, right in zip(third_answer(CASES[name], operands), expected, strict=True):
        np.testing.assert_allclose(value, right, rtol=1e-5, atol=1e-9 * np.abs(right).max())


def test_a_users_benchmark_may_use_dask_and_divide_absent_entries_by_zero(operands):
    @benchmark
    def by_blocks(d):
        return d.U.map_blocks(np.sqrt).sum()

    @benchmark
    def dask_functions(d):
        return da.einsum("ik,jk->j", da.where(d.U > 0.5, d.U, 0), d.V)

    @benchmark
    def shares(d):  # which is 0 / 0 on the corner alone
        return (d.X / (d.X + float(d.X.shape[0] > 300))).sum(), d.U.sum()

    with np.errstate(all="ignore"):
        found = [verdict(measure(CASES[name], operands, 1)) for name in ("by_blocks", "dask_functions", "shares")]
    assert found == ["agree, with no third answer", "agree", "agree"]


def test_a_row_that_differs_has_no_speedup_in_the_table_the_plot_or_the_mean(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(SIZES, "tiny", Size(400, 60, 3000, (200, 60), rank=3))
    CASES["faulty"] = faulty(lambda d, optimize: optimize)
    assert main(["bench", "--default=als_loss,faulty", "--size=tiny", "--repeats=1", f"--out={tmp_path}/run"]) == 1
    said = capsys.readouterr()
    assert [line.partition(":")[0] for line in said.err.splitlines()] == ["als_loss", "faulty"]  # and no bar
    right, wrong, mean = said.out.splitlines()[2:5]
    assert [re.findall(r"[\d.]+x", line) for line in (wrong, mean)] == [[], re.findall(r"[\d.]+x", right)]
    (axes,) = dict(figures(load_run(tmp_path / "run.json")))["Speed-up"].axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["als_loss"]
    assert "the optimizer is wrong" in (tmp_path / "run.html").read_text()


def test_a_row_of_format_version_1_that_differs_loses_its_speedup(tmp_path):
    stored = json.loads((FORMATS / "bench-v1.json").read_text())
    stored["rows"][0]["agrees"] = False
    (tmp_path / "old.json").write_text(json.dumps(stored))
    old, new = load_run(tmp_path / "old.json"), load_run(FORMATS / "bench-v2.json")
    assert "9.7x" in table(load_run(FORMATS / "bench-v1.json")) and "9.7x" not in table(old)
    assert "Speed-up" not in dict(figures(old))
    assert compare(old, new)[0].obstacle == "differed before" and compare(new, old)[0].regressions == ["failure"]


@pytest.mark.parametrize("name", ["PNMF", "GLM", "L2SVM", "MLR", "PCA"])
def test_peers_are_timed_beside_a_fit_and_reach_its_objective(operands, name):
    model, data = CASES[name].fit(operands)
    assert fit_peers(model, *data)["sklearn"].seconds > 0
    assert {"ours", "ours, tuned", "sklearn"} <= specialists.finishers(specialists.CONTESTS[name](operands)).keys()


def test_a_peer_counts_with_its_fastest_settings_that_reach_the_objective(operands, monkeypatch):
    def timed(peer, dtype, blas_threads, rows, y):
        tried = peer.settings["solver"], peer.settings["tol"], dtype, blas_threads
        seconds = (1 + (tried[0] != "lbfgs") + (dtype == "float64") + bool(blas_threads)) * -np.log10(tried[1])
        return peers.Fitted(seconds, tried)

    monkeypatch.setattr(peers, "_timed_peer", timed)
    model, data = CASES["MLR"].fit(operands)
    assert fit_peers(model, *data, reaches=lambda parts: parts[1] <= 1e-4)["sklearn"].parts == (
        "lbfgs",
        1e-4,
        "float32",
        None,
    )
    assert fit_peers(model, *data, reaches=lambda parts: parts[2] == "float64")["sklearn"].parts[:3] == (
        "lbfgs",
        1e-2,
        "float64",
    )
    assert fit_peers(model, *data, reaches=lambda parts: False) == {}


def test_our_fit_does_not_count_if_it_stops_short_of_a_peers(operands):
    contest = specialists.CONTESTS["L2SVM"](operands)
    contest.ours.set_params(max_iter=1, tol=0)
    assert list(specialists.finishers(contest)) == ["sklearn"]


def test_the_summary_has_a_median_and_a_range_for_each_baseline():
    run = load_run(FORMATS / "bench-v2.json")
    row = run["rows"][0] | {"optimized": run["rows"][0]["optimized"] | {"seconds": [1.0]}}
    run["rows"] = [row | {"speedup": speedup} for speedup in (0.5, 2, 1000, None)]
    run["rows"][0]["peers"] = {"glum": 3.0, "sklearn": 7.0}
    stock, libraries = summary(run)
    assert "stock Dask: median 2.0x of 3, from 0.5x to 1000.0x, geometric mean 10.0x" in stock and "1 more" in stock
    assert "fastest specialised library" in libraries and "3.0x" in libraries


def own_row(expression, operands, limit=70, **options):
    benchmark_on(lambda: operands, **options)(expression)
    case = CASES[expression.__name__]
    return measure(case, case.source.operands(), 1, limit)


def test_own_operands_may_be_of_any_kind_and_are_checked_on_their_corner():
    rng, shapes = np.random.default_rng(0), set()

    def mine(d):
        shapes.add((d.S.shape, d.T.shape))
        return d.iterations * d.S.T @ d.T.sum(axis=2) + d.corner[:, None]

    S = scipy.sparse.random_array((400, 60), density=0.1, rng=0)
    row = own_row(mine, {"S": S, "T": rng.random((400, 2, 3), "f4"), "corner": da.ones(60), "iterations": 2})
    assert verdict(row) == "agree" and shapes == {((400, 60), (400, 2, 3)), ((45, 45), (45, 2, 3))}
    assert row["operands"] == "S 400 x 60 sparse float64, T 400 x 2 x 3 float32, corner 60 float64"


def test_a_source_that_no_corner_suits_is_never_left_unchecked():
    def picked(d):
        return d.A[d.at].sum()

    whole, small = ({"A": np.ones((n, 2)), "at": [0, n - 1]} for n in (2000, 9))
    assert verdict(own_row(picked, whole)) == "agree, with no third answer"
    assert verdict(own_row(picked, whole, 0, small=lambda: small)) == "agree on a corner"
    with pytest.raises(ValueError, match="Nothing checks the result"):
        own_row(picked, whole, 0)


@pytest.mark.parametrize(
    ("operands", "cause"),
    [([np.ones(3)], "must return a dict"), ({"A": np.ones(3)}, "iterator cannot be compared")],
)
def test_a_mistake_in_a_benchmark_is_named(operands, cause):
    with pytest.raises(TypeError, match=cause):
        own_row(lambda d: (cell for cell in d.A), operands)
    with pytest.raises(TypeError, match="takes a function"):
        benchmark_on(operands)


def test_a_benchmark_that_is_not_seeded_is_told_so_and_no_side_is_blamed():
    with pytest.raises(ValueError, match="changes from call to call"):
        own_row(lambda d: d.A.sum() * np.random.default_rng().random(), {"A": np.ones(3)})


def test_sides_that_fill_the_same_array_are_still_told_apart():
    def filling(d):
        out[:] = dask.config.get("spores.optimize", True)
        return out

    out = np.zeros(2)
    assert not own_row(filling, {})["agrees"]


def shrink(U, X):
    return (U / ((X - U @ U.T) ** 2).sum(),)


SQUARE = {
    "X": scipy.sparse.random_array((600, 600), density=0.01, rng=0),
    "U": np.random.default_rng(0).random((600, 2)),
}


def test_a_loop_has_the_baseline_of_its_steps_and_counts_them_all():
    def once(d):
        return shrink(d.U, d.X)

    def looped(d):
        states = sd.iterate(shrink, (d.U,), (d.X,))
        return [next(states) for _ in range(3)][-1]

    step, loop = own_row(once, SQUARE), own_row(looped, SQUARE)
    assert verdict(loop) == "agree" and loop["baseline"]["tasks"] >= 3 * (step["baseline"]["tasks"] - 1)
    assert loop["optimized"]["passes"] == 3 * step["optimized"]["passes"] > 0
    assert loop["baseline"]["predicted"] == pytest.approx(3 * step["baseline"]["predicted"])


def test_a_step_that_defeats_the_optimizer_shows_in_the_counts():
    def planned(d):
        return (d.X * (d.U @ d.U.T)).sum()

    def defeated(d):
        return (d.X * (d.U @ d.U.T).map_blocks(lambda block: block)).sum()

    good, bad = (own_row(expression, SQUARE)["optimized"] for expression in (planned, defeated))
    assert (len(good["left"]), len(bad["left"])) == (0, 1) and good["predicted"] < bad["predicted"]
    assert 2 * good["allocated"] < bad["allocated"]


def test_a_gradient_is_timed_and_says_that_it_has_no_baseline():
    row = own_row(lambda d: sd.grad(lambda U: (d.X @ U).sum())(d.U), SQUARE)
    assert (row["baseline"]["skipped"], row["speedup"], row["agrees"]) == ("no baseline", None, True)
    assert verdict(row) == "not checked: a gradient needs the optimizer" and row["optimized"]["passes"] == 1


def test_any_callable_is_a_benchmark_such_as_a_fit_to_a_data_frame():
    def pipeline(d, rank):
        model = sd.models.PNMF(rank, max_iter=1, tol=0, random_state=0).fit(sd.read_triplets(d.ratings).matrix)
        return {"model": model, "best": d.ratings.groupby("user").rating.max()}

    ratings = pandas.DataFrame({"user": list("aabbcc"), "item": list("xyyzxz"), "rating": [1.0, 2, 3, 4, 5, 1]})
    benchmark_on(lambda: {"ratings": ratings})(functools.partial(pipeline, rank=2))
    row = measure(CASES["pipeline"], CASES["pipeline"].source.operands(), 1)
    assert (verdict(row), row["operands"], row["tolerance"]) == ("agree", "ratings 6 rows", 1e-5)
    names = ["['best'].index", "['best']", *(f"['model'].{a}_" for a in ("loss_history", "components", "row_factors"))]
    assert [part["name"] for part in row["answer"]] == names and row["optimized"]["passes"] > 1


def test_a_checksum_changes_with_a_cell_and_not_with_the_chunks():
    def of(matrix, chunks):
        return checksums({"X": sd.asarray(matrix, chunks)})["X"]

    X = scipy.sparse.random_array((40, 30), density=0.2, rng=0, format="csr")
    assert of(X, (40, 30)) == of(X, (7, 11)) == of(X.toarray(), (9, 30))
    assert len({of(other, (7, 11)) for other in (X, -X, X[::-1], X + scipy.sparse.eye_array(40, 30, k=29))}) == 4
    frame = pandas.DataFrame({"id": ["a", "b"], "time": [10**18, 2 * 10**18], "rating": [1, 2]})
    frames = frame, frame.assign(id=["a", "c"]), frame.assign(rating=[1, 3]), frame.assign(rating=[2, 4])
    assert len({checksums({"F": other})["F"] for other in frames}) == 4
    assert checksums({"F": pandas.Series([[1, 2], [3]])}) != checksums({"F": pandas.Series([[1, 2], [4]])})
    assert checksums({"steps": 10}) != checksums({"steps": 2})


def test_large_sparse_results_are_compared_without_their_zeros():
    def huge(*cells):
        return [coo(np.array([[5, 7, 9][: len(cells)]] * 2), np.array(cells), (10**6, 10**6))]

    assert [error_between(huge(4.0, 2.0), huge(4.0, *values)) for values in ([2.0, 0.0], [2.0, 1.0])] == [0, 0.25]
    same, moved = (distance(*fingerprint(huge(4.0, 2.0) + huge(*values))) for values in ([4.0, 2.0, 0.0], [2.0, 4.0]))
    assert same < 1e-12 and moved > 0.1


def stages_of(array):
    benchmark(lambda: array, name="staged")
    tally = tally_of(CASES["staged"], SimpleNamespace())
    return tally.plans[0].plan, time_stages(lambda: sd.compute(array), tally, 1)


@pytest.mark.parametrize("on_cluster", [False, True])
def test_each_stage_is_given_the_time_that_was_spent_in_it(on_cluster, monkeypatch):
    """The stopwatch's clock moves only within one stage, by a second for each slab."""

    def run_stage(stage, *arguments):
        if any(op.kind == "map" and op.attr.name == "tanh" for op in stage.ops):
            slabs.append(stage)
        return right(stage, *arguments)

    right, slabs = jobs.run_stage, []
    monkeypatch.setattr(jobs, "run_stage", run_stage)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: len(slabs)))
    local = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "dashboard_address": None}
    with Client(**local, protocol="tcp", host="127.0.0.1") if on_cluster else connected("threads"):
        (A,) = settled(da.ones((40, 30), chunks=(20, 30)))
        array = da.tanh((A.T @ A).map_blocks(np.sort)).sum()
        plan, found = stages_of(array)
        rows = {row["name"]: row for row in found}
    assert len(plan.stages) > 1 and slabs
    for stage in plan.stages:
        expected = len(slabs) / 2 * ("tanh" in stage.formula)
        assert (rows[stage.name]["seconds"], rows[stage.name]["predicted"]) == (expected, stage.seconds)
    assert {"left to Dask", "the whole call, by the clock"} <= rows.keys() and ("transfers" in rows) == on_cluster
    assert stopwatch.stop() == []


def test_workers_in_other_processes_report_their_fused_stages(client):
    (X,) = settled(sd.asarray(scipy.sparse.random_array((4000, 300), density=0.1, rng=0), (2000, 300)))
    array = X.T @ da.tanh(X @ np.ones(300))
    with dask.config.set({"spores.kernels": "always"}):
        plan, found = stages_of(array)
        rows = [row for row in found if row["formulas"]]
    assert all(row["seconds"] > 0 for row in rows) and len(rows) < len(plan.stages)
    assert sum(row["predicted"] for row in rows) == pytest.approx(sum(stage.seconds for stage in plan.stages))


def test_all_checks_for_cancellation_share_one_line():
    (X,) = settled(sd.asarray(scipy.sparse.random_array((2000, 2000), density=1e-3, rng=0)))
    plan, stages = stages_of(*shrink(da.random.default_rng(0).random((2000, 4)).persist(), X))
    assert sum(stage.is_check for stage in plan.stages) > 1
    assert [stage["name"] for stage in stages if stage["formulas"] == [CHECK]] == ["checks"]
    assert not any("-check" in stage["name"] for stage in stages)


def test_every_format_version_opens_and_a_users_text_stays_text():
    runs = [load_run(FORMATS / f"bench-v{n}.json") for n in (1, 2, 3, 4)]
    runs[2]["rows"][0]["operands"] = runs[2]["rows"][0]["stages"][0]["formulas"][0] = "<script>"
    pages = list(map(page, runs))
    assert all(run["rows"][0]["name"] in text for run, text in zip(runs, pages, strict=True))
    assert "the whole call" in table(runs[2]) and pages[2].count("&lt;script&gt;") == 2 and "<script>" not in pages[2]
