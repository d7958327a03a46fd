"""Tables with a row for each observation, in files and in frames: each row is used, refused or counted."""

import csv
import io
import re
import unicodedata
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from spores_dask import models
from spores_dask.cli.main import main
from spores_dask.cli.options import as_flags

CABINS = ["31,upper,1", "40,lower,0", "52,lower,3", "22,lower,2", "35,upper,1", "47,upper,4", "28,lower,1"]
FIT = "fit glm t.csv --target visits"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command, and gives its output or else its error. A fit is saved as `m`."""
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        saving = ["--out", "m", "--overwrite", "--quiet"] * line.startswith("fit")
        found, output = main([*line.split(), *saving]), capsys.readouterr()
        assert found == status, output.err
        return output.err if status else output.out

    return command


def write(*lines, name="t.csv"):
    Path(name).write_text("\n".join([*lines, ""]))


def rows_of(output):
    return list(csv.reader(io.StringIO(output)))[1:]


def least_squares(lines):
    ages, storeys, visits = zip(*(line.split(",") for line in lines), strict=True)
    design = np.c_[np.array(ages, float), np.array(storeys) == "upper", np.ones(len(lines))]
    return np.linalg.lstsq(design, np.array(visits, float))[0]


@pytest.mark.parametrize(
    ("line", "column"),
    [("52,NA,3", "storey"), ("52,,3", "storey"), ("NA,upper,3", "age"), ("52,upper,", "visits"), (",,", "age")],
)
def test_an_incomplete_row_is_refused_or_counted(run, line, column):
    write("age,storey,visits", *CABINS[:2], "", line, *CABINS[2:])
    said = run(FIT, 2)
    assert f"line 5: the column '{column}' has a missing value" in said and "--skip-incomplete" in said
    assert "Left out 1 of 8 rows" in run(f"{FIT} --skip-incomplete")
    np.testing.assert_allclose(models.load("m").coef_, least_squares(CABINS)[:2], rtol=1e-5)


def test_predict_writes_a_line_for_each_row(run):
    write("age,storey,visits", *CABINS)
    run(FIT)
    write("note,storey,age", "a,upper,30", "b,NA,30", ",,", "c,cellar,30", "d,lower,50", ",,", name="new.csv")
    assert "line 3: the column 'storey' has a missing value" in run("predict m new.csv", 2)
    found = [value for (value,) in rows_of(run("predict m new.csv --skip-incomplete"))]
    assert [bool(value) for value in found] == [True, False, False, False, True, False]
    np.testing.assert_allclose(
        [float(found[0]), float(found[4])], [[30, 1, 1], [50, 0, 1]] @ least_squares(CABINS), 1e-5
    )
    write("storey,age", "upper,30", "cellar,30", name="new.csv")
    assert "line 3: the column 'storey' has 'cellar', which the fit did not see" in run("predict m new.csv", 2)


def test_a_blank_line_in_a_single_column_is_a_missing_value(run):
    write("age,storey,visits", *CABINS)
    run(f"{FIT} --columns age")
    write("age", "30", "", "50", name="new.csv")
    assert "line 3: the column 'age'" in run("predict m new.csv", 2)
    assert len(rows_of(run("predict m new.csv --skip-incomplete"))) == 3


@pytest.mark.parametrize(
    ("fit", "lines"),
    [
        (FIT, ["age,storey,visits", *CABINS]),
        ("fit glm t.csv", ["1 1:2", "3 1:5", "2 1:3"]),
        ("fit pca t.csv --rank 1", ["a,b,c", "1.5,2,3", "2,1,5", "7,1,1"]),
        ("fit pca t.csv --rank 1", ["1 1:2 2:1", "3 1:5", "2 1:3 2:7"]),
        ("fit als t.csv --rank 1", ["user,item,rating", "ann,x,1", "bob,y,5", "ann,y,2"]),
    ],
)
def test_a_blank_line_gets_an_empty_prediction(run, fit, lines):
    write(*lines)
    run(fit)
    *before, last = (row[-1] for row in rows_of(run("predict m t.csv")))
    write(*lines[:-1], "", lines[-1], "")
    assert [row[-1] for row in rows_of(run("predict m t.csv"))] == [*before, "", last]


def test_only_wholly_empty_rows_at_the_end_are_left_out(run):
    write("age,storey,visits", *CABINS, ",upper,", ",,")
    assert "line 9: the column 'age' has a missing value." in run(f"{FIT} --columns age", 2)
    write("age,storey,visits", *CABINS, ",,")
    assert "Left out 1 of 8 rows" in run(f"{FIT} --columns age")


def test_a_named_target_does_not_settle_a_short_header(run):
    numbered = [f"{n},{line}" for n, line in enumerate(CABINS, 1)]
    write("age,storey,visits", *numbered)
    run(FIT)
    np.testing.assert_allclose(models.load("m").coef_, least_squares(CABINS)[:2], rtol=1e-5)
    write("patient,storey,visits", *numbered)
    assert re.search("line 1: .*--header", run(FIT, 2))
    assert "7 rows" in run(f"{FIT} --header")


def test_a_flag_keeps_na_as_an_id(run):
    write("user,item,rating", "DE,x,1", "NA,y,5", "DE,y,2")
    assert re.search("line 3: .*give --keep-na", run("fit als t.csv --rank 1", 2))
    run("fit als t.csv --rank 1 --keep-na")
    assert [row[0] for row in rows_of(run("predict m t.csv"))] == ["DE", "NA", "DE"]


@pytest.mark.parametrize("name", ["t.mtx", "t.h5ad", "t.csv --format dense"])
def test_the_zeros_of_a_dense_file_are_rated_or_not_as_the_user_says(run, name):
    values = np.array([[4.0, 0], [2, 3], [0, 3]])
    scipy.io.mmwrite("t.mtx", values)
    pd.DataFrame(values, columns=["a", "b"]).to_csv("t.csv", index=False)
    if name == "t.h5ad":
        pytest.importorskip("anndata").AnnData(values).write_h5ad(name)
    assert "--zeros rated or --zeros unrated" in run(f"fit als {name}", 2)
    for zeros, mean in (("rated", 2), ("unrated", 3)):
        run(f"fit als {name} --rank 1 --max-iter 2 --zeros {zeros}")
        assert models.load("m").mean_ == pytest.approx(mean)


def test_na_can_be_a_level(run):
    write("age,storey,visits", *(line.replace("lower", "NA") for line in CABINS))
    assert "--keep-na" in run(FIT, 2)
    run(f"{FIT} --keep-na")
    np.testing.assert_allclose(models.load("m").coef_, least_squares(CABINS)[:2], rtol=1e-5)
    assert all(value for (value,) in rows_of(run("predict m t.csv")))


def test_rows_that_look_like_comments_are_used_or_refused(run):
    write("name,x,visits", "a,1,1", "# 1 fan,2,5", "% off,3,4", "a,4,2", "# 1 fan,5,2")
    assert "line 3" in (said := run(FIT, 2)) and "--no-comments" in said
    assert "5 rows" in run(f"{FIT} --no-comments")


def test_parquet_has_its_own_nulls_and_types(run):
    frame = pd.DataFrame({"code": ["7", "70", "NA", "7", None, "70"], "visits": [1.0, 2, 3, 1, 9, 2]})
    frame.to_parquet("t.parquet")
    fit = "fit glm t.parquet --target visits"
    assert "--categorical code or --numeric code" in run(fit, 2)
    assert "row 5: the column 'code'" in run(f"{fit} --categorical code", 2)
    run(f"{fit} --categorical code --skip-incomplete")
    assert models.load("m").feature_names_ == ["code[70]", "code[NA]"]


@pytest.mark.parametrize(
    "labels",
    [["007", "7", "70"], ["9007199254740993", "9007199254740992"], ["1.1", "1.10"], ["-1", "1"], ["1e3", "1000"]],
)
def test_labels_keep_their_identity(run, labels):
    write("x,y", *(f"x{n},{label}" for n, label in enumerate(labels) for _ in range(3)))
    run("fit mlr t.csv --target y")
    assert [row[0] for row in rows_of(run("predict m t.csv"))][::3] == labels


def test_numbers_that_could_be_codes_need_a_flag(run):
    write("zip,y", "007,1", "7,1.0", "70,2", "70,2")
    assert "--categorical zip or --numeric zip" in run("fit glm t.csv --target y", 2)
    assert "(3 levels)" in run("fit glm t.csv --target y --categorical zip")
    assert "line 3: the column 'y' has '1.0'" in run("fit mlr t.csv --target y --numeric zip", 2)
    assert "(3 classes)" in run("fit mlr t.csv --target y --numeric zip --categorical y")


def test_a_binomial_target_of_counts_or_of_two_words(run):
    write("x,sick,well,all", "0,10,30,40", "1,30,10,40")
    fit = "fit glm t.csv --family binomial --target sick --columns x"
    assert re.search("line 2: the column 'sick' has 10.*--trials NAME or --failures NAME", run(fit, 2))
    for flag in ("--trials all", "--failures well"):
        run(f"{fit} {flag}")
        np.testing.assert_allclose(models.load("m").coef_, [np.log(9)], rtol=1e-4)
    assert "line 3: the column 'sick' has 30, which is more than" in run(f"{fit} --trials well", 2)
    write("x,sick", *["0,ill"] * 3, "0,well", "1,ill", *["1,well"] * 3)
    assert "the chance of 'well'" in run(fit)
    np.testing.assert_allclose(models.load("m").coef_, [np.log(9)], rtol=1e-4)
    write("x,sick", "0,ill", "1,well", "1,wel")
    assert "line 4: the column 'sick' has 'wel'" in run(fit, 2)


def test_predict_needs_the_offset_or_gives_the_rate(run):
    write("x,logged,y", f"0,{np.log(2)},2", f"1,{np.log(4)},12", f"1,{np.log(2)},6")
    run("fit glm t.csv --family poisson --target y --offset logged")
    models.GLM("poisson").fit(pd.read_csv("t.csv")[["x"]], [2, 12, 6], offset=np.log([2, 4, 2])).save("python")
    write("x,other", f"0,{np.log(10)}", "1,0", name="new.csv")
    for model in ("m", "python"):
        assert "--offset NAME, or ask for the rate with --no-offset" in run(f"predict {model} new.csv", 2)
        for flag, expected in (("--no-offset", [1, 3]), ("--offset other", [10, 3])):
            found = np.array(rows_of(run(f"predict {model} new.csv {flag}")), float)
            np.testing.assert_allclose(found.ravel(), expected, rtol=1e-4)


def test_a_huge_svmlight_index_is_refused_in_a_fit_and_unknown_in_a_prediction(run):
    write("1 1:1", "2 2:1", name="small.svm")
    write("1 1:1", "2 2:1 2000000000:1", name="huge.svm")
    assert "The limit is 16,777,216" in run("fit glm huge.svm", 2)
    run("fit glm small.svm --no-intercept")
    np.testing.assert_allclose(np.array(rows_of(run("predict m huge.svm")), float), [[1], [2]], rtol=1e-5)


def test_a_column_whose_name_is_a_number(run):
    write("x,0,2020", "1,3,5", "2,5,8", "3,7,11")
    assert "with quotes around a number" in run("fit glm t.csv --header --target 0 --columns 2020", 2)
    run("fit glm t.csv --header --target '0' --columns 2020")
    np.testing.assert_allclose(models.load("m").coef_, [2 / 3], rtol=1e-5)


def test_a_table_of_too_many_columns_is_refused(run):
    write(
        ",".join(f"x{n}" for n in range(20_000)),
        *[",".join(str(row * n % 7) for n in range(20_000)) for row in (1, 2, 3)],
    )
    assert "the limit is 10,000. Choose some with --columns" in run("fit glm t.csv --target x1", 2)
    assert "3 x 1" in run("fit glm t.csv --target x1 --columns x2")


@pytest.mark.parametrize("kind", ["als", "pnmf", "recommender"])
def test_pairs_are_predicted_in_their_order(run, kind):
    write("user,item,plays", *(f"{user},{item},{1 + (user + item) % 5}" for user in range(8) for item in range(5)))
    run(f"fit {kind} t.csv --rank 2 --max-iter 2")
    model, users, items = models.load("m"), [5, 1, 5, 0], [2, 1, 2, 1]
    expected = (model.predict if kind == "recommender" else model.predict_cells)(users, items)
    write("item,user,when,rating", *(f"{item},{user},1700000000,NA" for user, item in zip(users, items, strict=True)))
    np.testing.assert_allclose(np.array(rows_of(run("predict m t.csv")), float), np.c_[users, items, expected])
    write("user,item", "5,2", ",1", "0,1")
    assert "line 3: the column 'user' has a missing value" in run("predict m t.csv", 2)
    assert [bool(row[2]) for row in rows_of(run("predict m t.csv --skip-incomplete"))] == [True, False, True]
    write("%%MatrixMarket matrix coordinate pattern general", "8 5 3", "6 3", "2 2", "6 3", name="t.mtx")
    assert len(found := rows_of(run("predict m t.mtx"))) == 3 and found[0] == found[2] != found[1]


@pytest.mark.parametrize("name", ["t.csv", "t.mtx"])
def test_als_fits_repeated_ratings_as_their_mean_and_keeps_zeros(run, name):
    cells = [(user, item, 0 if item < 3 else 4) for user in range(1, 7) for item in range(1, 5)]
    lines = [" ".join(map(str, cell)) for cell in cells] * 2
    top = ["user item value"] if name == "t.csv" else ["%%MatrixMarket matrix coordinate real general", "6 4 48"]
    write(*top, *lines, name=name)
    assert "24 more repeated a cell (averaged)" in run(f"fit als {name} --rank 2 --reg 1e-3")
    np.testing.assert_allclose(np.array(rows_of(run(f"predict m {name}")), float), cells * 2, atol=0.05)
    assert "--duplicates" in run(f"fit als {name} --duplicates sum", 2)


@pytest.mark.parametrize(("scale", "flag"), [(0.001, ""), (1, "--format dense")])
def test_pca_of_a_dense_table(run, scale, flag):
    values = scale * np.random.default_rng(0).integers(2000, size=(8, 4))
    frame = pd.DataFrame(values, [f"cell{n}" for n in range(8, 0, -1)], list("wxyz"))
    frame.to_csv("t.csv")
    assert not flag or flag in run("fit pca t.csv", 2)
    run(f"fit pca t.csv --rank 1 {flag}")
    variances, axes = np.linalg.eigh(np.cov(values.T))
    np.testing.assert_allclose(models.load("m").explained_variance_, variances[-1:], rtol=1e-5)
    frame[list("zyxw")].assign(note="text").to_csv("t.csv")
    names, scores = zip(*rows_of(run("predict m t.csv")), strict=True)
    assert list(names) == list(frame.index)
    np.testing.assert_allclose(abs(np.array(scores, float)), abs((values - values.mean(0)) @ axes[:, -1]), rtol=1e-4)


def test_pca_writes_a_line_for_each_row_with_gaps(run):
    write("a,b,c", "1.5,2,3", "2,1,5", "7,1,1")
    run("fit pca t.csv --rank 1")
    first, second, _ = (score for _, score in rows_of(run("predict m t.csv")))
    write("a,b,c", "1.5,2,3", "4,NA,1", "2,1,5", ",,")
    assert re.search("line 3: the column 'b'.*--skip-incomplete", run("predict m t.csv", 2))
    assert rows_of(run("predict m t.csv --skip-incomplete")) == [["0", first], ["1", ""], ["2", second], ["3", ""]]


def test_empty_rows_among_triplets_get_empty_predictions(run):
    write("user,item,rating", "ann,x,1", ",,", "bob,y,5", "ann,y,2", ",,")
    run("fit als t.csv --rank 1")
    lines = rows_of(run("predict m t.csv"))
    assert [line[0] for line in lines] == ["ann", "", "bob", "ann", ""]
    assert [bool(line[2]) for line in lines] == [True, False, True, True, False]
    write("user,item", "ann,x", ",", "bob,")
    assert "line 4: the column 'item'" in run("predict m t.csv", 2)


def test_a_feature_that_could_be_thousands_needs_its_mark(run):
    write("x\tvisits", "1.200\t1", "2.300\t3", "3.100\t2")
    assert "--decimal" in run(FIT, 2)
    run(f"{FIT} --decimal ,")
    np.testing.assert_allclose(models.load("m").coef_, np.polyfit([1200, 2300, 3100], [1, 3, 2], 1)[:1], rtol=1e-5)


def test_pca_of_a_matrix_whose_names_repeat(run):
    anndata = pytest.importorskip("anndata")
    data = anndata.AnnData(scipy.sparse.csr_matrix(np.random.default_rng(0).random((6, 3))))
    data.var_names = ["a", "a", "b"]
    data.write_h5ad("t.h5ad")
    run("fit pca t.h5ad")
    assert len(rows_of(run("predict m t.h5ad"))) == 6


@pytest.mark.parametrize(
    ("message", "flagged"),
    [
        ("Raise max_iter or tol.", "Raise --max-iter or --tol."),
        ("Lower reg, give biases=True, or", "Lower --reg, give --biases, or"),
        ("Ratings need feedback='explicit'.", "Ratings need --feedback explicit."),
        ('Give `format` as "dense".', "Give --format dense."),
        ("To skip it, say that there is no `header`.", "To skip it, give --no-header."),
        ("Give `duplicates` as 'mean', 'last' or 'sum'.", "Give --duplicates mean, last or sum."),
        ("Fit it again, or give exclude_seen=False.", "Fit it again, or give --keep-seen."),
        ("l1_ratio must be at most 1", "--l1-ratio must be at most 1"),
        ("runs/alpha=1/max_iter.csv, line 2: the column 'max_iter' has 'reg=1'", None),
    ],
)
def test_advice_names_flags(message, flagged):
    assert as_flags(message) == (flagged or message)


def test_unicode_forms_are_one_level():
    towns = ["Alby", "Nöra", unicodedata.normalize("NFD", "Nöra")]
    for dtype in (object, "category"):
        model = models.GLM().fit(frame := pd.DataFrame({"town": towns * 2}, dtype=dtype), [0, 1, 3] * 2)
        assert model.feature_names_ == ["town[Nöra]"]
        np.testing.assert_allclose(model.predict(frame), [0, 2, 2] * 2, atol=1e-6)


def test_a_frames_columns_are_found_by_name():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)), columns=["age", "size"])
    table = table.assign(cost=1 + 2 * table["age"] - table["size"], note="text")
    model = models.GLM().fit(table[["age", "size"]], table["cost"])
    for other in (table, table[["size", "age"]], dd.from_pandas(table, 2)):
        np.testing.assert_allclose(model.predict(other), table["cost"], atol=1e-6)
    with pytest.raises(ValueError, match=r"lacks the columns \['size'\]"):
        model.predict(table[["age", "cost"]])
    with pytest.raises(ValueError, match=r"'age' .* index 3"):
        model.predict(table.assign(age=table.age.mask(table.index == 3)))


def test_a_new_level_has_a_coefficient_only_under_a_penalty():
    table, y, new = pd.DataFrame({"town": list("aabbc")}), [1, 1, 3, 3, 9], pd.DataFrame({"town": ["c"]})
    weights = [1, 1, 1, 1, 0]
    model = models.GLM().fit(table, y, weights)
    assert model.score(table, y, weights) == pytest.approx(1)
    with pytest.raises(ValueError, match="did not see, 'c'"):
        model.predict(new)
    with pytest.warns(UserWarning, match="coefficient 0"):
        np.testing.assert_allclose(models.GLM(alpha=1).fit(table, y, weights).predict(new), [2])


def test_text_that_holds_numbers_is_codes_or_is_refused():
    assert models.GLM().fit(pd.DataFrame({"zip": ["007", "7"] * 2}), [1, 2] * 2).feature_names_ == ["zip[7]"]
    with pytest.raises(ValueError, match="text that holds numbers"):
        models.GLM().fit(pd.DataFrame({"version": ["1.1", "1.10"] * 2}), [1, 2] * 2)
