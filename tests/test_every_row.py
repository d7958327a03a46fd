"""Each line of a table is used as what the file says it is, or is refused with its line and what settles it."""

import gzip
import json
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file

import spores_dask as sd
from spores_dask.io import text
from spores_dask.io.arrays import repeats_in
from spores_dask.io.files import ReadOptions, find_parts, open_tables
from spores_dask.io.tables import MOST_COLUMNS, NumberError

from .helpers import cells_of, dense, saved

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RING = {(n, (n + step) % 20): 1 for n in range(20) for step in (1, 3)}
EDGES = "".join(f"{a}\t{b}\n" for a, b in RING)
WORDS = "1 2 3\n1 9 1\n2 4 2\n3 2 6\n"
COUNTED = {(1, 2): 3, (1, 9): 1, (2, 4): 2, (3, 2): 6}
FANS = "user,item,n\nann,x,1\n# 1 fan,x,5\n% off,y,4\n"

# The content, the line in doubt, an argument that settles it, and the cells.
DOUBTS = {
    "rows": (FANS, 3, {"comments": False}, {("ann", "x"): 1, ("# 1 fan", "x"): 5, ("% off", "y"): 4}),
    "comments": (FANS, 3, {"comments": True}, {("ann", "x"): 1}),
    "below the header": ("user,item\n# 1,x\nann,y\n", 2, {"comments": False}, {("# 1", "x"): 1, ("ann", "y"): 1}),
    "in the first line": ("% a,x,5\nb,x,2\nc,x,1\n", 1, {"comments": True}, {("b", "x"): 2, ("c", "x"): 1}),
    "in a further column": ("date,user,item\na,1,2\n# b,3,4\n", 3, {"comments": False}, {(1, 2): 1, (3, 4): 1}),
    "between spaces": ("doc word n\na 1 2\n# 3 4\n", 3, {"comments": False}, {("a", 1): 2, ("#", 3): 4}),
    "sizes of a graph": ("20\t40\n" + EDGES, 1, {"header": True}, RING),
    "an edge after all": ("20\t40\n" + EDGES, 1, {"header": False}, RING | {(20, 40): 1}),
    "a shape": ("20\t20\n" + EDGES, 1, {"header": True}, RING),
    "sizes above names": ("3 3\na b\na c\nb c\n", 1, {"header": True}, {("a", "b"): 1, ("a", "c"): 1, ("b", "c"): 1}),
    "sizes of a matrix": ("3 9 4\n" + WORDS, 1, {"header": True}, COUNTED),
    "sizes that do not fit": ("3\n9\n77\n" + WORDS, 1, {"header": True}, COUNTED),
    "row names": ("user,item,n\nr1,5,6,4\nr2,7,8,2\n", 1, {"header": True}, {(5, 6): 4, (7, 8): 2}),
    **{
        f"thousands between {mark!r}": (
            "user item count\n1 7 3\n2 8 1.200\n".replace(" ", mark),
            3,
            {"decimal": ","},
            {(1, 7): 3, (2, 8): 1200},
        )
        for mark in ("\t", " ", "|", "::")
    },
    "only thousands": ("user\titem\tvalue\n1\t7\t1.200\n", 2, {"decimal": "."}, {(1, 7): 1.2}),
    "thousands, sorted": (
        "user\titem\tsold\n" + "1\t7\t1.200\n" * 250 + "2\t7\t950\n",
        2,
        {"decimal": ","},
        {(1, 7): 300_000, (2, 7): 950},
    ),
    "Namibia": ("user,item\nDE,2\nNA,1\n", 3, {"keep_na": True}, {("NA", 1): 1, ("DE", 2): 1}),
    "sizes below the header": ("doc word count\n3 9 4\n" + WORDS, 2, {"comments": True}, COUNTED),
    "an entry below the header": ("doc word count\n3 9 4\n" + WORDS, 2, {"comments": False}, COUNTED | {(3, 9): 4}),
    "numbered users": ("user item n\n1 5 6 4\n2 7 8 2\n", 1, {"header": True}, {(5, 6): 4, (7, 8): 2}),
    "a time without a name": (
        '"user","item","rating"\n"1","5",4,978300760\n',
        1,
        {"header": True},
        {(5, 4): 978300760},
    ),
    "the count before the shape": ("4 3 9\n" + WORDS, 1, {"header": True}, COUNTED),
}


@pytest.mark.parametrize(("content", "line", "settled", "cells"), DOUBTS.values(), ids=DOUBTS)
def test_a_line_in_doubt_is_named_and_can_be_settled(tmp_path, content, line, settled, cells):
    with pytest.raises(ValueError, match=f"line {line}: .*`{next(iter(settled))}`"):
        sd.read_triplets(saved(tmp_path, content))
    assert cells_of(tmp_path / "data", **settled) == cells


CLEAR = {
    "comments": ("# made, by hand\nuser,item,n\n# part 1\n1,2,3\n% so, then\n####\n", {(1, 2): 3}),
    "comments between spaces": ("% bip weighted\n% 4 9\n1 2 3\n# second part\n2 2 1\n", {(1, 2): 3, (2, 2): 1}),
    "a header in a comment": ("# item,user,n\n1,2,3\n", {(2, 1): 3}),
    "punctuation as ids": ("doc,word\na,b\n#,%\n:,;\n", {("a", "b"): 1, ("#", "%"): 1, (":", ";"): 1}),
    "a quoted mark": ('user,item,n\n"# 1",x,5\n', {("# 1", "x"): 5}),
    "a bag of words": ("3\n9\n4\n" + WORDS, COUNTED),
    "two sizes": ("9 4\n" + WORDS, COUNTED),
    "a high first edge": ("20\t41\n" + EDGES, RING | {(20, 41): 1}),
    "three decimals": ("user\titem\tvalue\n1\t7\t1.200\n2\t7\t0.300\n", {(1, 7): 1.2, (2, 7): 0.3}),
    "quotes between tabs": (
        'user\titem\tcount\ttext\n1\t1\t1\t"good\n2\t2\t2\tbad\n3\t3\t3\t12"\n',
        {(1, 1): 1, (2, 2): 2, (3, 3): 3},
    ),
    "two lines between tabs": (
        'user\ttext\titem\tcount\n1\t"a\nb"\t2\t1\n3\tc\t4\t1\n5\td\t6\t1\n',
        {(1, 2): 1, (3, 4): 1, (5, 6): 1},
    ),
    "a spreadsheet's empty rows": ("user,item,n\n1,2,3\n,,\n4,5,6\n,,\n", {(1, 2): 3, (4, 5): 6}),
    "spaces in thousands": ("user;item;n\n1;7;1\xa0234,5\n", {(1, 7): 1234.5}),
    "both marks": ("user;item;n\n1;7;1.234,5\n2;7;2.000\n", {(1, 7): 1234.5, (2, 7): 2000}),
    "groups above the header": ("Details,,Values\nuser,item,n\n1,2,3\n", {(1, 2): 3}),
    "NumPy's integers": ("1.000000000000000000e+01 0.000000000000000000e+00 5.0e-01\n", {(10, 0): 0.5}),
    "R's 100000": ("user,item\n1e+05,1\n7,2\n", {(100_000, 1): 1, (7, 2): 1}),
    "Namibia": ('user,item\n"NA",1\nDE,2\nnull,2\n', {("NA", 1): 1, ("DE", 2): 1, ("null", 2): 1}),
    **{
        f"a nickname before {mark!r}": (
            'user,item,n\n"Weird" Al,x,1\nWeird Al,x,2\n"a ""b""","c" ,3\n'.replace(",", mark),
            {('"Weird" Al', "x"): 1, ("Weird Al", "x"): 2, ('a "b"', "c"): 3},
        )
        for mark in (",", "\t", "|", "::")
    },
    "escaped quotes": ('user,item,n\n"a","say \\"hi\\", ok",1\n"b","x",2\n', {("a", 'say "hi", ok'): 1, ("b", "x"): 2}),
    "a user called total": ("user,item,n\na,1,2\nb,1,2\ntotal,1,1\n", {("a", 1): 2, ("b", 1): 2, ("total", 1): 1}),
    "Excel's hint": ("sep=;\nuser;item\na,b;c\n", {("a,b", "c"): 1}),
    "R unquoted": ("user item count\n1 5 x 4\n2 7 y 2\n", {(5, "x"): 4, (7, "y"): 2}),
    **{
        f"R with {mark!r}": (
            '"user" "item"\n"a" "ann" "x"\n"b" "bob" "y"\n'.replace(" ", mark),
            {("ann", "x"): 1, ("bob", "y"): 1},
        )
        for mark in " \t,;"
    },
}


@pytest.mark.parametrize(("content", "cells"), CLEAR.values(), ids=CLEAR)
def test_a_table_that_speaks_for_itself(tmp_path, content, cells):
    assert cells_of(saved(tmp_path, content)) == cells


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("user,item,n\n1,2,3\n1,,4\n", {}, "line 3: column 'item' is empty"),
        ("user,item,n\n1,2,3\n1,3,NA\n", {}, "line 3: the value 'NA' in column 'n' is missing"),
        ("user,item,n\n1,2,3\n1,3\n4,5,6\n", {}, "line 3: .*no column 'n'"),
        ("user,item,n\na,b,3\nc\0,d,3\n", {}, "line 3: .*column 'user' has a NUL"),
        ("user,item,n\n1,2,3\nNA,3,4\n", {}, "line 3: the id 'NA' in column 'user' is missing"),
        ('"user","item"\n"a","x"\nNA,"y"\n', {"row_ids": ["a", "NA"]}, "line 3: the id 'NA' .* is missing"),
        ("user,item\nNA,x\nDE,NA\n", {"row_ids": ["DE", "NA"]}, "line 3: the id 'NA' in column 'item' could"),
        ("user,item,n\n1,2,3\n\\N,3,4\n", {}, "line 3: the id .* in column 'user' is missing"),
        ("user,item,n\n1,9.78014E+12,3\n2,034545104X,4\n", {}, "spreadsheet has rounded.*`col_ids`"),
        ("user,item,n\na,1,2\nb,2,3\nTotal,3,5\n,,\n", {}, "line 4: .*total of the rows above"),
        ("ann,,\nbob,x,1\ncy,x,2\n", {}, "line 1: expected 3 fields"),
        ("ann,x\nbob,x,1\ncy,x,2\n", {"header": False}, "line 1: expected 3 fields"),
        ("user,item,rating\n1,2,4\n1,2,5\n", {}, "more than one entry.*`duplicates`"),
    ],
)
def test_a_row_that_cannot_be_used_is_named(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=message):
        sd.read_triplets(saved(tmp_path, content), **options)


def test_a_listed_id_is_not_missing(tmp_path):
    assert cells_of(saved(tmp_path, "user,item\nNA,1\nDE,2\n"), row_ids=["NA", "DE"]) == {("NA", 1): 1, ("DE", 2): 1}


def test_asarray_notes_the_cells_that_it_adds_up():
    entries = scipy.sparse.coo_array(([4.0, 5, 0], ([0, 0, 1], [1, 1, 0])))
    X = sd.asarray(entries)
    assert (repeats_in(X, "sum"), X.compute().data.tolist()) == (1, [9, 0])
    assert not repeats_in(sd.asarray(entries.tocsr()), "sum")


def test_entries_that_given_ids_leave_out_are_counted(tmp_path):
    with pytest.warns(UserWarning, match="2 of the table's 4 entries are left out"):
        sd.read_triplets(saved(tmp_path, WORDS), row_ids=[2, 3])


def _with_gaps(path, kinds, **given):
    options = ReadOptions(**given)
    (table,) = open_tables(path, *find_parts(path, options), options, gaps=True)
    return [
        (batch.where(row).rpartition(", ")[2], *(batch.columns[n][row].as_py() for n in kinds))
        for part in table.parts(kinds)
        for batch in part()
        for row in range(len(batch.columns[0]))
    ]


@pytest.mark.parametrize("block_bytes", [4, 2**20])
def test_gaps_keep_their_rows_and_lines(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    path = saved(tmp_path, "town,age\n,\nAlby,NA\n\n# note\n,\n,3\n\n")
    rows = [("line 2", None, None), ("line 3", "Alby", None), ("line 6", None, None), ("line 7", None, 3)]
    assert _with_gaps(path, {0: str, 1: float}, header=True) == rows
    rows = [("line 2", 1), ("line 3", None), ("line 4", 2), ("line 5", None)]
    assert _with_gaps(saved(tmp_path, 'age\n1\n\n2\n""\n\n'), {0: float}, header=True) == rows
    with pytest.raises(NumberError, match="line 3: the column 'age' has '5 kg'") as caught:
        _with_gaps(saved(tmp_path, "town,age\na,1\nb,5 kg\n"), {0: str, 1: float}, header=True)
    assert caught.value.column == 1


def test_gaps_in_parquet(tmp_path):
    pd.DataFrame({"town": ["a", None], "age": [np.nan, 2]}).to_parquet(tmp_path / "t")
    assert _with_gaps(tmp_path / "t", {0: str, 1: float}) == [("row 1", "a", None), ("row 2", None, 2)]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("block_bytes", [5, 8, 9])
def test_each_line_is_in_one_block(tmp_path, monkeypatch, newline, block_bytes):
    monkeypatch.setattr(text, "BLOCK_BYTES", block_bytes)
    assert cells_of(saved(tmp_path, EDGES.replace("\n", newline))) == RING


def _measurements(names, rows=300):
    rng = np.random.default_rng(0)
    ranges = zip(names, [(150, 200), (50, 100), (18, 80)], strict=True)
    return pd.DataFrame({name: rng.integers(*bounds, rows) for name, bounds in ranges})


@pytest.mark.parametrize(
    "frame",
    [
        _measurements(["height", "weight", "age"]),
        _measurements(["height", "weight", "age"], 5),
        _measurements(["price", "area", "score"]),
        _measurements(["price", "reviews", "rating"]),
        _measurements(["x1", "x2", "x3"]),
        *(_measurements([0, 1, 2], rows) for rows in (5, 30, 300)),
        *(pd.DataFrame(np.random.default_rng(0).integers(0, top, (80, 3))) for top in (5, 256, 100_000)),
        _measurements([0, 1, 2], 40) * [1, 500, 1] % [1000, 10**6, 4],
        _measurements(["r", "g", "b"], 60),
        _measurements(["id", "height", "weight"], 4),
        _measurements(["name", "income", "age"]).assign(name=[f"p{n}" for n in range(300)]),
    ],
    ids=lambda frame: f"{len(frame)} of {frame.columns[0]} and {frame.columns[2]}",
)
def test_three_columns_of_measurements_are_no_triplets(tmp_path, frame):
    frame.to_csv(tmp_path / "t", index=False, header=frame.columns[0] != 0)
    for source in (frame, tmp_path / "t"):
        with pytest.raises(ValueError, match=r"dense table.*`columns`"):
            sd.read_matrix(source)
    assert sd.read_matrix(frame, columns=[0, 1, 2], duplicates="sum").shape == tuple(frame.nunique()[:2])


@pytest.mark.parametrize("order", ["shuffled ratings", "sorted counts"])
def test_whole_triplets_without_a_header_are_still_read(tmp_path, order):
    rng = np.random.default_rng(0)
    pairs = [divmod(int(n), 900) for n in rng.choice(40 * 900, 300, replace=False)]
    pairs, top = (sorted(pairs), 5000) if order == "sorted counts" else (pairs, 6)
    cells = {pair: int(rng.integers(1, top)) for pair in pairs}
    assert cells_of(saved(tmp_path, "".join(f"{a} {b} {n}\n" for (a, b), n in cells.items()))) == cells


@pytest.mark.parametrize("names", ["land,2019,2020,2022", "sample,400,402,404"])
def test_numbers_that_name_the_columns_are_no_row(tmp_path, names):
    path = saved(tmp_path, f"{names}\nPeru,1.5,2,7\nChad,4,5.5,1\n")
    with pytest.raises(ValueError, match=r"line 1: .*`header`"):
        sd.read_matrix(path, format="dense")
    assert sd.read_matrix(path, format="dense", header=True).compute().tolist() == [[1.5, 2, 7], [4, 5.5, 1]]


def test_svmlight_labels_that_a_float_would_merge_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"line 2: the label '9007199254740993'"):
        sd.read_svmlight(saved(tmp_path, "1e20 1:1\n9007199254740993 1:1\n9007199254740992 2:1\n"))


@pytest.mark.parametrize("names", ["guest,restaurant,grade", "shop_id,article_id,sold", "u,v,w", "a,b,weight"])
def test_triplets_with_unusual_names_are_still_read(tmp_path, names):
    cells = {divmod(int(n), 20): 1 for n in np.random.default_rng(0).choice(400, 150, replace=False)}
    assert cells_of(saved(tmp_path, names + "".join(f"\n{a},{b},1" for a, b in cells))) == cells


def _ratings(names):
    return "user,item,n\n" + "".join(f"{name},x,1\n" for name in [*names, "ann"])


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1250", ["Wałęsa"]),
        ("cp1250", ["Dvořák", "Čapek", "Novák"]),
        ("cp1250", ["Poznań"]),
        *(("cp1250", ["Müller", "José", "André", "Jörg", name]) for name in ("Wałęsa", "Toruń", "Kovač", "Erdős")),
        ("cp1257", ["Müller", "José", "Jānis"]),
        ("cp1254", ["Müller", "José", "Jörg", "Şahin"]),
        ("iso2022_jp", ["山田"]),
        ("cp1254", ["Erdoğan"]),
        ("cp1254", ["Ayşe", "Gül", "Yılmaz"]),
        ("cp1257", ["Bērziņš"]),
        ("cp1253", ["Νίκος"]),
        ("mac_roman", ["Müller"]),
        ("mac_roman", ["María", "García", "Díaz"]),
        ("mac_roman", ["José", "François"]),
        ("cp850", ["Müller", "Köln"]),
        ("gbk", ["北京"]),
    ],
)
def test_an_encoding_that_cannot_be_told_is_asked_for(tmp_path, encoding, names):
    path = saved(tmp_path, _ratings(names).encode(encoding))
    with pytest.raises(ValueError, match=r"line 2: .*`encoding`"):
        sd.read_triplets(path)
    assert cells_of(path, encoding=encoding).keys() == {(name, "x") for name in [*names, "ann"]}


@pytest.mark.parametrize(
    "names",
    [
        ["Amélie"],
        ["Müller", "Größe"],
        ["José", "Peña", "María"],
        ["Men\u2019s shoes", "Kid\u2019s hat", "l\u2019art", "Café"],
        ["Thérèse", "Müller", "Muñoz", "João", "Søren", "Niccolò", "Åsa", "Benoît", "Anaïs", "Inês"],
        ["Zoë", "François", "Søren", "João", "Björk", "André"],
    ],
)
def test_a_western_export_from_excel_opens(tmp_path, names):
    assert cells_of(saved(tmp_path, _ratings(names).encode("cp1252"))).keys() == {(n, "x") for n in [*names, "ann"]}


def test_two_encodings_in_one_file_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"line 4: .*`encoding`"):
        sd.read_triplets(saved(tmp_path, _ratings(["Amélie"]).encode() + "André,x,1\n".encode("cp1252")))


def test_an_accent_is_one_id_in_either_unicode_form(tmp_path):
    apart = unicodedata.normalize("NFD", "Zoë")
    path = saved(tmp_path, f"user,item\nZoë,x\n{apart},y\n")
    assert cells_of(path) == {("Zoë", "x"): 1, ("Zoë", "y"): 1}
    assert cells_of(path, row_ids=[apart]) == {(apart, "x"): 1, (apart, "y"): 1}


def test_svmlight_follows_its_note_in_each_part(tmp_path):
    values = np.array([[0.0, 1, 2], [0, 3, 0]])
    for name, zero_based in (("a", True), ("b", False)):
        dump_svmlight_file(values, [0, 1], str(tmp_path / name), zero_based=zero_based, comment="held out")
    np.testing.assert_array_equal(dense(sd.read_svmlight(tmp_path / "a")[0].compute()), values)
    np.testing.assert_array_equal(dense(sd.read_matrix(tmp_path).compute()), np.vstack([values, values]))
    assert sd.read_svmlight(tmp_path / "a", zero_based=False)[0].shape == (2, 2)


def test_an_index_that_pandas_stores_as_a_note(tmp_path):
    frame = pd.DataFrame(
        {"film": [7, 8, 7], "stars": [5, 4, 3], "votes": [1, 2, 1]}, pd.RangeIndex(2, 8, 2, name="user")
    )
    frame.to_parquet(tmp_path / "t", row_group_size=2)
    for source in (frame, tmp_path / "t", pa.Table.from_pandas(frame)):
        assert cells_of(source) == {(2, 7): 5, (4, 8): 4, (6, 7): 3}
    frame.to_parquet(tmp_path / "cut", partition_cols=["votes"])
    with pytest.raises(ValueError, match="lost its index 'user'"):
        sd.read_triplets(tmp_path / "cut")


@pytest.mark.parametrize("source", ["", "data", "data/day=1", "data/*/*.parquet", "**/*.parquet"])
def test_an_iceberg_table_is_refused_from_any_of_its_folders(tmp_path, source):
    (tmp_path / "data" / "day=1").mkdir(parents=True)
    (tmp_path / "metadata").mkdir()
    pd.DataFrame({"user": [7], "item": [9]}).to_parquet(part := tmp_path / "data" / "day=1" / "0.parquet")
    assert cells_of(tmp_path / source) == {(7, 9): 1}
    saved(tmp_path / "metadata", json.dumps({"format-version": 2}), "00001-a.metadata.json")
    with pytest.raises(ValueError, match="Iceberg"):
        sd.read_triplets(f"{tmp_path}/{source}")
    assert cells_of([part]) == {(7, 9): 1}


def test_formats_without_ids_give_their_own_numbers(tmp_path):
    path = saved(tmp_path, "%%MatrixMarket matrix coordinate real general\n2 2 2\n1 1 5\n2 2 0\n")
    assert cells_of(path) == cells_of(path, format="mtx") == {(1, 1): 5, (2, 2): 0}
    with pytest.raises(ValueError, match='`format` as "svmlight"'):
        sd.read_triplets(saved(tmp_path, "1 2:5\n"))
    assert cells_of(path, format="svmlight") == {(0, 2): 5}


def test_a_member_of_an_archive_can_be_named_as_advised(tmp_path):
    with zipfile.ZipFile(tmp_path / "two.zip", "w") as archive:
        archive.writestr("words.txt", WORDS), archive.writestr("README", "Words")
    with pytest.raises(ValueError, match="zip://NAME::ARCHIVE"):
        sd.read_triplets(tmp_path / "two.zip")
    assert cells_of(f"zip://words.txt::{tmp_path}/two.zip") == COUNTED


def test_a_long_run_of_digits_is_an_id(tmp_path):
    for name in ("1" * 100_000 + "x", "1" * 100_000):
        assert cells_of(saved(tmp_path, f"a,b,c\n{name},2,3\n{name},3,4\n")) == {(name, 2): 3, (name, 3): 4}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_line_beyond_the_limit_is_refused(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(text, "LONGEST_LINE", 2**16)
    monkeypatch.setattr(text, "BLOCK_BYTES", 2**15)
    for above in (0, 20_000):
        with pytest.raises(ValueError, match=f"line {above + 1}: the line is longer than the limit"):
            sd.read_matrix(saved(tmp_path, pack(b"1,2,3\n" * above + b"7" * 2**19 + b",2,3\n")))


def test_a_table_beyond_the_limit_of_columns_is_refused(tmp_path):
    with pytest.raises(ValueError, match="limit of 65,536 columns"):
        sd.read_matrix(saved(tmp_path, ("1," * MOST_COLUMNS + "1\n") * 2))


def test_a_huge_svmlight_index_allocates_nothing(tmp_path):
    path = saved(tmp_path, "1 2000000000:4 1:2\n0 2:1\n")
    assert sd.read_matrix(path).compute().coords.tolist() == [[0, 0, 1], [0, 1_999_999_999, 1]]
    with pytest.raises(ValueError, match="too many to list"):
        sd.read_triplets(path, format="svmlight")
    with pytest.raises(ValueError, match=r"line 1: .*limit of 2,147,483,646"):
        sd.read_matrix(saved(tmp_path, "1 3000000000:4\n"))
