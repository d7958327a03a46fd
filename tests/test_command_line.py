import csv
import json
import socket
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from sklearn.datasets import dump_svmlight_file
from sklearn.linear_model import PoissonRegressor

import spores_dask as sd
from spores_dask.bench.cases import CASES, Case
from spores_dask.cli.main import main

from .helpers import random_sparse

RATINGS = "user;movie;rating\nann;Up;5\nann;Amélie;4,5\n=cmd();Up;4\n=cmd();Heat;2\ncy;Heat;5\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("ratings.csv").write_text(RATINGS)

    def command(*arguments, status=0):
        assert main(arguments) == status
        return "".join(capsys.readouterr())

    return command


def test_from_ratings_to_recommendations_under_the_users_ids(run):
    assert "Saved to model" in run("fit", "als", "ratings.csv", "--out", "model", "--rank", "2", "--plot", "loss.png")
    run("predict", "model", "--recommend", "1", "--rows", "ann", "=cmd()", "--out", "best.csv")
    rows = list(csv.reader(Path("best.csv").read_text().splitlines()))
    assert [row[:3] for row in rows[1:]] == [["ann", "1", "Heat"], ["'=cmd()", "1", "Amélie"]]
    assert "cy,Heat," in run("predict", "model", "ratings.csv") and Path("loss.png").stat().st_size
    assert "exists already" in run("fit", "pnmf", "ratings.csv", "--out", "model", status=2)
    assert "no row with the id 'zed'" in run("predict", "model", "--rows", "zed", status=2)


def test_from_svmlight_to_predictions(run):
    x = random_sparse((60, 5), 0.6)
    dump_svmlight_file(x, y := (x[:, 0] > 0) * 7, "data.svm", zero_based=False)
    run("fit", "mlr", "data.svm", "--out", "model", "-C", "100")
    assert [int(line.split(",")[0]) for line in run("predict", "model", "data.svm").split()[1:]] == y.tolist()


def test_fit_says_what_it_understood_and_takes_the_readers_arguments(run):
    Path("pairs.csv").write_text("alice,book\nbob,pen\ncy,ink\ncy,ink\n")
    Path("ratings.csv").write_bytes("user,item,n\n就,x,5\n植,x,3\n植,x,1\n".encode("shift_jis"))
    assert "--encoding" in run("fit", "als", "ratings.csv", "--out", "m", status=2)
    said = run("fit", "als", "ratings.csv", "--out", "m", "--encoding", "shift_jis", "--duplicates", "last")
    assert "rows from 'user', columns from 'item', values from 'n'" in said
    assert "2 x 1, 2 entries, 1 more repeated a cell (the last is kept)" in said
    assert "--header or --no-header" in run("fit", "pnmf", "pairs.csv", "--out", "n", status=2)


@pytest.mark.parametrize("name", ["claims.csv", "claims.parquet"])
def test_a_table_with_a_target(run, name):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(size=90), "area": rng.choice(["n", "s"], 90), "w": rng.random(90)})
    table = table.assign(logged=rng.random(90), claims=rng.poisson(3, 90))
    table.to_csv(name, index=False) if name.endswith("csv") else table.to_parquet(name)
    flags = ["--family", "poisson", "--target", "claims", "--weights", "w", "--offset", "logged"]
    assert "features 'age', 'area' (2 levels)" in run("fit", "glm", name, "--out", "m", *flags)
    design, scale = np.c_[table.age, table.area == "s"], np.exp(table.logged)
    reference = PoissonRegressor(alpha=0, tol=1e-9).fit(design, table.claims / scale, table.w * scale)
    predicted = list(map(float, run("predict", "m", name).split()[1:]))
    np.testing.assert_allclose(predicted, reference.predict(design) * scale, rtol=1e-4)
    run("fit", "mlr", name, "--out", "k", "--target", "area", "--columns", "age", "w")
    assert {line[0] for line in run("predict", "k", name).split()[1:]} <= {"n", "s"}


def test_explain_parses_and_never_evaluates(run):
    assert "sum((X - U @ V')^2)" in run("explain", "((X - U @ V.T)**2).sum()", "X=ratings.csv", "U=3x2", "V=3x2")
    assert "kernel on entries of X" in run("explain", "pnmf", "--size", "tiny")
    for text in (
        "__import__('pathlib').Path('made').touch()",
        "X.__class__",
        "9**9**9**9",
        "[X for X in X]",
        "X +",
    ):
        assert "error" in run("explain", text, "X=3x3", status=2)
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit als absent.csv --out m", "absent.csv: there is no such file"),
        ("fit glm ratings.csv --out m", "line 1"),
        ("fit als ratings.csv --out nowhere/m", "no folder nowhere"),
        ("fit als ratings.csv --out m --reg -1", "--reg must be"),
        ("fit glm ratings.csv --out m --power 1.2", "--power has no effect without --family tweedie"),
        ("predict ratings.csv --recommend 1", "not a saved model"),
        ("bench nothing", "There is no benchmark 'nothing'"),
        ("bench --compare ratings.csv ratings.csv", "not a benchmark run"),
    ],
)
def test_a_mistake_gets_a_message(run, arguments, message):
    assert message in run(*arguments.split(), status=2)


def test_a_scheduler_that_does_not_answer(run, monkeypatch):
    monkeypatch.setattr("spores_dask.cluster.connections.CONNECT_SECONDS", 0.5)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "does not answer" in run("bench", "--scheduler", f"tcp://127.0.0.1:{unused.getsockname()[1]}", status=2)


def test_bench_saves_reports_compares_and_keeps_an_interrupted_run(run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setitem(CASES, "mine", None)
    monkeypatch.setitem(CASES, "stop", Case("stop", "late", interrupt, CASES["als_loss"].expression))
    Path("mine.py").write_text(
        "from spores_dask.bench import benchmark\n@benchmark\ndef mine(d): return (d.U @ d.V.T - d.X).sum()"
    )
    run("bench", "mine", "stop", "--include", "mine.py", "--size", "tiny", "--out", "old", status=130)
    old = json.loads(Path("old.json").read_text())
    assert [row["agrees"] for row in old["rows"]] == [True] and not old["complete"]
    assert (
        "data:image/png" in Path("old.html").read_text()
        and "http" not in Path("old.html").read_text().split("base64")[0]
    )
    assert "No regression in 1" in run("bench", "--compare", "old.json", "old.json")
    old["rows"][0]["optimized"]["seconds"] = [10.0, 11.0]
    Path("new.json").write_text(json.dumps(old))
    assert "REGRESSION" in run("bench", "--compare", "old.json", "new.json", status=1)


def test_a_run_of_format_version_1_opens(run):
    stored = str(Path(__file__).parent / "formats" / "bench-v1.json")
    assert "als_loss" in run("bench", "--compare", stored, stored)


def test_held_out_cells_use_the_columns_of_the_fit_and_may_have_new_ids(run):
    Path("train.csv").write_text("b,a,v\n1,2,4\n2,2,2\n3,1,3\n")
    Path("test.csv").write_text("b,a\n3,1\n9,2\n")
    run("fit", "als", "train.csv", "--columns", "a", "b", "v", "--out", "model", "--reg", "1e-9")
    output = run("predict", "model", "test.csv")
    assert "does not know 1 of the 2 column ids" in output and "\n2,9,3.0\n" in output
    assert float(output.split("\n1,3,")[1].split()[0]) == pytest.approx(3, abs=1e-3)


def test_held_out_rows_may_have_more_or_fewer_features(run):
    Path("train.svm").write_text("1 1:1\n2 2:1\n3 1:1 2:1\n")
    run("fit", "glm", "train.svm", "--out", "model", "--no-intercept")
    for line, expected in (("0 1:1\n", 1), ("0 2:1 7:5\n", 2)):
        Path("test.svm").write_text(line)
        output = run("predict", "model", "test.svm")
        assert float(output.split()[1]) == pytest.approx(expected, abs=1e-3) and ("warning" in output) == ("7" in line)


def test_overwriting_spares_inputs_and_keeps_links_and_permissions(run):
    Path("model").touch(0o600)
    Path("link").symlink_to("model")
    run("fit", "pnmf", "ratings.csv", "--out", "link", "--overwrite")
    assert Path("link").is_symlink() and Path("model").stat().st_mode & 0o777 == 0o600
    for out in ("link", "ratings.csv"):
        assert "is read by" in run("predict", "model", "ratings.csv", "--out", out, "--overwrite", status=2)
    assert "two outputs" in run("fit", "als", "ratings.csv", "--out", "a.png", "--plot", "a.png", "--force", status=2)
    assert Path("ratings.csv").read_text() == RATINGS


def test_a_run_that_ended_early_does_not_pass_a_comparison(run):
    old = json.loads((Path(__file__).parent / "formats" / "bench-v1.json").read_text())
    Path("new.json").write_text(json.dumps(old | {"complete": False}))
    Path("old.json").write_text(json.dumps(old | {"rows": [*old["rows"], old["rows"][0] | {"name": "later"}]}))
    assert "ended before it" in run("bench", "--compare", "old.json", "new.json", status=1)


@pytest.fixture
def numbered(run):
    """One matrix in each format. The table's ids could pass for positions."""
    Path("r.csv").write_text("user,item,rating\n1,10,5\n1,20,4\n2,30,5\n2,20,1\n3,10,2\n3,30,4\n")
    triplets = sd.read_triplets("r.csv")
    rows = scipy.sparse.csr_array(triplets.matrix.compute().todense())
    scipy.io.mmwrite("r.mtx", rows)
    scipy.sparse.save_npz("r.npz", rows)
    dump_svmlight_file(rows, [0] * 3, "r.svm", zero_based=False)
    Path("cells.csv").write_text("user,item\n1,2\n")
    return triplets


@pytest.mark.parametrize("kind", ["ALS", "PNMF"])
def test_a_model_without_ids_says_so_in_every_mode(run, numbered, kind):
    model = getattr(sd.models, kind)(2, max_iter=2, tol=0, random_state=0).fit(numbered.matrix)
    model.save("model")
    for mode in ("--recommend 1", "r.mtx", "r.npz", "r.svm"):
        assert "no ids for its rows and columns, so they are positions" in run("predict", "model", *mode.split()), mode
    said = "If you mean positions from 0, give --positions"
    for mode in ("--rows 1", "cells.csv"):
        assert said in run("predict", "model", *mode.split(), status=2)
        assert "\n1," in run("predict", "model", *mode.split(), "--positions")

    with pytest.raises(ValueError, match="col_ids must be 3 different ids"):
        model.set_source(numbered.row_ids, [10, 10, 30])
    model.set_source(numbered.row_ids, numbered.col_ids).save("named")
    output = run("predict", "named", "r.csv")
    assert "warning" not in output
    assert float(output.split("\n3,30,")[1]) == pytest.approx(model.row_factors_[2] @ model.col_factors_[2])
    assert "matched by position" in run("predict", "named", "r.mtx")

    assert model.set_params(warm_start=True).fit(numbered.matrix).get_source().col_ids.tolist() == [10, 20, 30]
    model.set_params(warm_start=False).fit(numbered.matrix[::-1]).save("refitted")
    assert said in run("predict", "refitted", "--rows", "1", status=2)


@pytest.mark.parametrize(
    ("file", "best", "unnamed"),
    [
        ("r.csv", "1,1,30,", None),
        ("r.mtx", "1,1,3,", None),
        ("r.svm", "1,1,1,", "rows,"),
        ("r.npz", "1,1,0,", "rows and"),
    ],
)
def test_recommendations_are_in_the_training_files_terms_or_say_that_they_are_positions(
    run, numbered, file, best, unnamed
):
    run("fit", "als", file, "--out", "model", "--rank", "2")
    output = run("predict", "model", "--recommend", "1", "--rows", "1")
    assert f"\n{best}" in output and (f"no ids for its {unnamed}" in output if unnamed else "warning" not in output)
    assert "matched by position" not in run("predict", "model", file)


def test_a_linear_model_never_guesses_how_features_are_numbered(run):
    model = sd.models.GLM(fit_intercept=False).fit(np.eye(3), [1.0, 2.0, 3.0])
    model.save("bare")
    model.set_source(zero_based=True).save("told")
    for arguments, text, expected in (
        ("bare", "0 0:1", 1),
        ("bare", "0 3:1", 3),
        ("bare", "# Column indices are one-based\n0 1:1", 1),
        ("told", "0 1:1", 2),
        ("bare --zero-based", "0 1:1", 2),
        ("bare --no-zero-based", "0 1:1", 1),
    ):
        Path("test.svm").write_text(text)
        name, *flags = arguments.split()
        assert float(run("predict", name, "test.svm", *flags).split()[1]) == pytest.approx(expected, abs=1e-3)
    assert "--zero-based or --no-zero-based" in run("predict", "bare", "test.svm", status=2)
