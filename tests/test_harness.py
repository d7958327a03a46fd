"""The harness's verdicts. Faults are planted in one side or both, and the third answer has to find them."""

import json
import re
from pathlib import Path

import dask.array as da
import numpy as np
import pytest

from benchmarks import recommending, specialists
from spores_dask.bench import benchmark, cases
from spores_dask.bench.cases import CASES
from spores_dask.bench.comparison import compare
from spores_dask.bench.data import SIZES, Operands, Size
from spores_dask.bench.peers import fit_peers
from spores_dask.bench.report import figures
from spores_dask.bench.results import load_run, table, verdict
from spores_dask.bench.runner import measure
from spores_dask.bench.third_answer import third_answer
from spores_dask.cli.main import main
from spores_dask.models import serving
from spores_dask.models.engine import Engine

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
    def iterate(engine, step, *arguments):
        def wrongly(W, *rest):
            return step(W + 0.01, *rest)

        return right(engine, wrongly if engine.optimize == optimized else step, *arguments)

    right = Engine.iterate
    monkeypatch.setattr(Engine, "iterate", iterate)
    assert measure(CASES["PNMF"], operands, 1)["wrong"] == [blamed]


@pytest.mark.filterwarnings("error::spores_dask.exceptions.PoorFitWarning")
@pytest.mark.parametrize("name", ["PCA", "Recommender"])
def test_a_new_model_agrees_with_stock_dask_and_a_wrong_step_is_named(operands, monkeypatch, name):
    def build(engine, step, X, arguments):
        return right(engine, step, X if engine.optimize else 1.01 * X, arguments)

    assert verdict(measure(CASES[name], operands, 1)) == "agree"
    right = Engine._build
    monkeypatch.setattr(Engine, "_build", build)
    assert measure(CASES[name], operands, 1)["wrong"] == ["baseline"]


def test_the_recommenders_series_fail_on_lists_that_are_not_the_best(operands, monkeypatch):
    def worst(optimize, seen, U, V, n):
        return right(optimize, seen, -U, V, n)

    assert min(recommending.timed(operands).values()) > 0
    right = serving.best_unseen
    monkeypatch.setattr(serving, "best_unseen", worst)
    with pytest.raises(AssertionError, match="not the best"):
        recommending.timed(operands)


@pytest.mark.parametrize("name", list(CASES))
def test_every_benchmark_has_a_third_answer_that_needs_neither_side(operands, monkeypatch, name):
    expected = CASES[name].run(operands, True)
    assert operands.scores.any()  # inputs are made first
    for module, function in ((Engine, "_build"), (cases, "compute"), (da.Array, "__matmul__"), (da.Array, "__mul__")):
        monkeypatch.delattr(module, function)
    for value, own in zip(third_answer(CASES[name], operands), expected, strict=True):
        np.testing.assert_allclose(value, own, rtol=1e-5, atol=1e-9 * np.abs(own).max())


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
    assert main(["bench", "--default", "als_loss,faulty", "--size", "tiny", "--out", str(tmp_path / "run")]) == 1
    right, wrong, mean = capsys.readouterr().out.splitlines()[2:5]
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
    assert "differed before" in compare(old, new)[0] and compare(new, old)[1]


@pytest.mark.parametrize("name", ["PNMF", "GLM", "L2SVM", "MLR", "PCA"])
def test_peers_are_timed_beside_a_fit_and_reach_its_objective(operands, name):
    model, data = CASES[name].fit(operands)
    assert fit_peers(model, *data)["sklearn"].seconds > 0
    assert {"ours", "sklearn"} <= specialists._seconds(specialists.CONTESTS[name](operands)).keys()
