"""A table that can be read in two ways is refused with the argument that settles it, and is then read right."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import spores_dask as sd

from .helpers import cells_of, saved

SHIFT_JIS = "user,item,rating\n就,x,5\n植,x,3\n".encode("shift_jis")
DOUBTS = {
    "names or data": ("alice,book\nbob,pen\ncy,ink\n", {"header": False}, {("alice", "book"): 1, ("bob", "pen"): 1}),
    "pandas' numbered columns": ("0,1,2\n50,60,4.5\n70,80,3\n", {"header": True}, {(50, 60): 4.5, (70, 80): 3}),
    "two delimiters": ("a,b;c\nd,e;f\na,e;c\n", {"delimiter": ";"}, {("a,b", "c"): 1, ("d,e", "f"): 1}),
    "thousands": ("u;i;plays\n1;1;1.500\n2;2;4,5\n", {"decimal": ","}, {(1, 1): 1500, (2, 2): 4.5}),
    "Shift JIS": (SHIFT_JIS, {"encoding": "shift_jis"}, {("就", "x"): 5, ("植", "x"): 3}),
    "Cyrillic": ("user,item,n\nИван,x,5\n".encode("cp1251"), {"encoding": "cp1251"}, {("Иван", "x"): 5}),
    "a time as the third column": ("1,2,1600000000\n3,4,1600000100\n", {"columns": [0, 1]}, {(1, 2): 1, (3, 4): 1}),
}


@pytest.mark.parametrize(("content", "settled", "some"), DOUBTS.values(), ids=DOUBTS)
def test_a_doubt_names_the_argument_that_settles_it(tmp_path, content, settled, some):
    with pytest.raises(ValueError, match=f"(?s)data.*`{next(iter(settled))}`"):
        sd.read_triplets(saved(tmp_path, content))
    assert cells_of(tmp_path / "data", **settled).items() >= some.items()


def test_a_doubt_shows_the_lines(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)line 1: .*1: 'alice,book'.*2: 'bob,pen'"):
        sd.read_triplets(saved(tmp_path, DOUBTS["names or data"][0]))


CLEAR = {
    "lists in a further column": ("userId,movieId,rating,genres\n1,2,4,A|B\n2,3,5,A|C\n", {(1, 2): 4, (2, 3): 5}),
    "the ends of edges": ("from,to\nann,bob\nbob,cy\n", {("ann", "bob"): 1, ("bob", "cy"): 1}),
    "typed names": ("user_id:token\titem_id:token\ttimestamp:float\n1\t2\t1600000000\n", {(1, 2): 1}),
    "a review over two lines": ('user,item,rating,text\n1,2,4,"a\n3,4,5,b"\n2,2,1,c\n', {(1, 2): 4, (2, 2): 1}),
    "pandas' index": (",user,item,rating\n0,5,6,4\n1,7,8,2\n", {(5, 6): 4, (7, 8): 2}),
    "files that were joined": ("user,item,n\n1,2,3\nuser,item,n\n4,5,6\n", {(1, 2): 3, (4, 5): 6}),
}


@pytest.mark.parametrize(("content", "cells"), CLEAR.values(), ids=CLEAR)
def test_a_clear_table_needs_no_argument(tmp_path, content, cells):
    assert cells_of(saved(tmp_path, content)) == cells


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1 0 3 2 0 1 4\n2 2 0 0 1 5 1\n0 1 1 3 0 0 2\n", "dense table"),
        ("gene,s1,s2\nA,0,3\nB,2,1\n", "dense table"),
        ("0 4 7 9 12\n1 2 7 30\n2 5 6 7 8\n3 1 9 11 14\n", "adjacency|fields"),
        ("3,8 1:0.5 4:2\n1,2 2:1 3:1\n", "multilabel"),
        ('{"user": 1, "item": 2}\n{"user": 2, "item": 3}\n', "`format`"),
    ],
)
def test_what_is_no_list_of_triplets_is_refused(tmp_path, content, cause):
    with pytest.raises(ValueError, match=cause):
        sd.read_matrix(saved(tmp_path, content))


def test_an_argument_without_effect_is_refused(tmp_path):
    pd.DataFrame({"user": [1], "item": [2]}).to_parquet(tmp_path / "t")
    with pytest.raises(ValueError, match="`delimiter` does not apply"):
        sd.read_triplets(tmp_path / "t", delimiter=";")


def test_a_zip_archive_of_one_file(tmp_path):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("r.csv", "user,item,n\n1,2,3\n")
    assert cells_of(saved(tmp_path, content.getvalue())) == {(1, 2): 3}


NAMES = st.text("abé,;| \"'#7就", min_size=1, max_size=6).map(lambda text: f"x{text}y")


@settings(max_examples=60)
@given(
    st.dictionaries(st.tuples(NAMES, NAMES), st.integers(1, 99).map(lambda n: n / 4), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.permutations(["user", "item", "rating", "note"]),
    st.booleans(),
)
def test_whatever_pandas_writes_comes_back(tmp_path_factory, cells, delimiter, encoding, order, index):
    frame = pd.DataFrame([(*cell, value, "a|b; c") for cell, value in cells.items()])
    path = tmp_path_factory.mktemp("frame") / "t"
    frame.set_axis(["user", "item", "rating", "note"], axis=1)[order].to_csv(
        path, sep=delimiter, encoding=encoding, index=index
    )
    assert cells_of(path) == cells


def test_one_long_id_takes_only_its_own_room(tmp_path):
    users = ["u" * 50_000, *(f"u{n}" for n in range(20_000))]
    X, rows, cols = sd.read_triplets(saved(tmp_path, "user,item,n\n" + "".join(f"{user},a,1\n" for user in users)))
    assert rows.nbytes < 10**6 and rows.tolist() == sorted(users)
    sd.models.ALS(1, max_iter=1, tol=0).fit(X).set_source(rows, cols).save(tmp_path / "m")
    assert (tmp_path / "m").stat().st_size < 10**7
    np.testing.assert_array_equal(sd.models.load(tmp_path / "m").get_source().row_ids, rows)


@pytest.mark.parametrize("header", ["index,user_id,item_id", "id,src,dst"])
def test_numbers_of_the_lines_are_neither_ids_nor_values(tmp_path, header):
    assert cells_of(saved(tmp_path, f"{header}\n0,5,6\n1,6,7\n2,7,5\n")) == {(5, 6): 1, (6, 7): 1, (7, 5): 1}


@pytest.mark.parametrize(
    "content",
    [
        "id,customer,sku\n0,5,6\n1,6,7\n2,7,5\n",
        "from,to,time\n1,2,3.5\n2,3,4.25\n",
        "gene,ctrl,treated\n" + "".join(f"g{n},{n * 7 % 31},{n * 5 % 23}\n" for n in range(30)),
        ",Alien,Heat,Up\n" + "".join(f"{n},{n % 5 + 1},{n % 4 + 1},{n % 3 + 2}\n" for n in range(30)),
    ],
    ids=["numbered lines", "a duration", "two samples", "three films"],
)
def test_three_columns_that_may_not_be_triplets_ask_for_columns(tmp_path, content):
    with pytest.raises(ValueError, match="`columns`"):
        sd.read_triplets(saved(tmp_path, content))


def test_an_id_that_one_part_has_as_a_float_is_one_id_or_an_error(tmp_path):
    for name, user, item in (("a", 1, 10), ("b", 2, 10.0)):
        part = pd.DataFrame({"user": [user], "item": [item]})
        part.to_parquet(tmp_path / f"_{name}.parquet")
        part.to_csv(tmp_path / f"{name}.csv", index=False)
    assert cells_of(tmp_path / "*.parquet") == {(1, 10): 1, (2, 10): 1}
    with pytest.raises(ValueError, match=r"both '10' and '10\.0'.*`col_ids`"):
        sd.read_triplets(tmp_path / "*.csv")
    assert cells_of(tmp_path / "*.csv", col_ids=[10]) == {(1, 10): 1, (2, 10): 1}
    assert cells_of(tmp_path / "*.csv", col_ids=["10", "10.0"]) == {(1, "10"): 1, (2, "10.0"): 1}


def test_a_position_that_is_another_column_s_name_is_refused():
    frame = pd.DataFrame([[1, 2, 3]], columns=[2, 0, 1])
    with pytest.raises(ValueError, match="could be the position"):
        sd.read_triplets(frame, columns=[2, 0, 1])
    assert cells_of(frame, columns=["2", "0", "1"]) == cells_of(frame, columns=["'2'", "'0'", "'1'"]) == {(1, 2): 3}
