import bz2
import gzip
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
import scipy.sparse
import sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

import spores_dask as sd
from spores_dask.io import pieces, text

from .helpers import dense, random_sparse, saved

BANNER = "%%MatrixMarket matrix coordinate real general\n"
RATINGS = [("ann", "Amélie", 4.5), ("bob", "Up", 3.0), ("ann", "Up", 1.25), ("cy", "007", 2.0)]


def read(path, **options):
    return dense(sd.read_matrix(path, **options).compute())


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric"])
@pytest.mark.parametrize("dtype", [float, int])
def test_matrix_market_reads_as_scipy_does(tmp_path, form, symmetry, dtype):
    values = random_sparse((9, 9), 0.4).astype(dtype)
    values = {"general": values[:7], "symmetric": values + values.T, "skew-symmetric": values - values.T}[symmetry]
    scipy.io.mmwrite(tmp_path / "m.mtx", form(values), symmetry=symmetry)
    np.testing.assert_array_equal(read(tmp_path / "m.mtx", chunks=4), values, strict=True)


@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lzma.compress, lambda data: data.decode().encode("utf-16")]
)
def test_compressed_and_utf16(tmp_path, pack):
    path = saved(tmp_path, pack((BANNER + "2 2 3\n2 1 4\n1 2 0.5\n2 1 1\n").encode()))
    assert read(path).tolist() == [[0, 0.5], [5, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BANNER + "3 3 2\n1 1 1\n4 1 1\n", "line 4: the row index 4 is out of range"),
        (BANNER + "3 3 1\n1 0 1\n", "line 3: the column index 0"),
        (BANNER + "3 3 5\n1 1 1\n", "declares 5 entries, but the file has 1"),
        (BANNER + "3 3 1\n1 1 1\n2 2 2\n", "declares 1 entries, but the file has 2"),
        (BANNER + "3 3 1\n\n1 1 1,5\n", "line 4: '1,5' is not a real number"),
        (BANNER + "3 3 1\n1 1 1.5x\n", "line 3: '1.5x'"),
        (BANNER + "3 3 1\n1 1 1 7\n", "line 3: expected 3 numbers, found 4"),
        (BANNER.replace("real", "integer") + "3 3 1\n1 1 1.5\n", "line 3: '1.5' is not a 64-bit integer"),
        (BANNER.replace("real", "complex") + "3 3 1\n1 1 1 2\n", "line 1: the field 'complex'"),
        (BANNER + "99999999999999 3 1\n1 1 1\n", "line 2: the size .* is too large"),
        pytest.param(gzip.compress((BANNER + "3 3 1\n1 1 1\n").encode())[:-12], "damaged or cut short", id="cut gzip"),
        ("", "is empty"),
        ("user,item,rating\n1,2,3\n1,3,good\n", "line 3: the value 'good'"),
        ("1,2,good\n1,3,4\n2,3,4\n", "line 1: the value 'good'"),
        ("u;i;r\n1;2;1,234\n", "line 2: the comma in '1,234'"),
        ("1,2,3\n1,3,4\n2,3\n4,4,4\n", "line 3: expected 3 fields, found 2"),
        ("1 1:2 3:4\n0 2:x\n", "line 2: '2:x' is not"),
    ],
)
def test_a_broken_file_is_named_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"data.*{message}"):
        sd.read_matrix(saved(tmp_path, content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        sd.read_matrix(tmp_path / "absent.mtx")


@settings(max_examples=80)
@given(
    delimiter=st.sampled_from([",", ";", "\t", "::", " ", "|"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", " \n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    top=st.sampled_from([[], [["User", "Movie", "Rating", "When"]], [["Ratings"], ["who", "what", "how", "when"]]]),
    quoted=st.booleans(),
    comma=st.booleans(),
)
def test_a_table_reads_the_same_however_it_was_saved(
    tmp_path_factory, delimiter, newline, encoding, top, quoted, comma
):
    comma &= quoted or delimiter != ","
    rows = [
        *top,
        *([user, film, str(value).replace(".", "," if comma else "."), "17"] for user, film, value in RATINGS),
    ]
    content = "".join(delimiter.join(f'"{field}"' if quoted else field for field in row) + newline for row in rows)
    matrix, users, films = sd.read_triplets(saved(tmp_path_factory.mktemp("table"), content.encode(encoding)))
    values = dense(matrix.compute())
    assert {(users[i], films[j], values[i, j]) for i, j in zip(*values.nonzero(), strict=True)} == set(RATINGS)


@settings(max_examples=40)
@given(
    st.integers(0, 99),
    st.sampled_from([" ", "\t", "   "]),
    st.sampled_from(["\n", "\r\n", " \n\n", "\r"]),
    st.booleans(),
)
def test_matrix_market_reads_the_same_however_it_was_saved(tmp_path_factory, seed, space, newline, shouting):
    values = random_sparse((6, 5), seed=seed) / 8
    entries = [
        f"{i + 1} {j + 1} {values[i, j]:e}" for i, j in np.random.default_rng(seed).permutation(np.argwhere(values))
    ]
    content = "\ufeff" + f"{BANNER}% Größe\n6 5 {len(entries)}\n" + "\n".join(entries)
    content = (content.upper() if shouting else content).replace(" ", space).replace("\n", newline)
    np.testing.assert_array_equal(read(saved(tmp_path_factory.mktemp("mtx"), content)), values)


def test_columns_are_found_by_name_and_ids_keep_their_kind(tmp_path):
    table = pa.table({"rating": [5, 3], "movieId": [10, 2], "userId": ["007", "7"]})
    pyarrow.parquet.write_table(table, tmp_path / "r.parquet", row_group_size=1)
    for path in (tmp_path / "r.parquet", saved(tmp_path, "rating,movieId,userId\n5,10,007\n3,2,7\n")):
        matrix, users, films = sd.read_triplets(path)
        assert (dense(matrix.compute()).tolist(), users.tolist(), films.tolist()) == (
            [[0, 5], [3, 0]],
            ["007", "7"],
            [2, 10],
        )


def test_whole_ids_that_were_saved_with_a_point(tmp_path):
    assert sd.read_triplets(saved(tmp_path, "10.0,1.0,5\n9.0,1.0,3\n")).row_ids.tolist() == [9, 10]


@pytest.mark.parametrize("zero_based", [True, False])
def test_svmlight_with_comments_and_queries(tmp_path, zero_based):
    values, y = random_sparse((8, 5), 0.5), np.arange(8.0)
    dump_svmlight_file(values, y, str(tmp_path / "d"), zero_based=zero_based, comment="made up", query_id=y.astype(int))
    X, labels = sd.read_svmlight(tmp_path / "d", n_features=7)
    np.testing.assert_array_equal(dense(X.compute()), np.pad(values, [(0, 0), (0, 2)]))
    np.testing.assert_array_equal(labels, y)
    with pytest.raises(ValueError, match=r"line \d+: the feature index"):
        sd.read_svmlight(tmp_path / "d", n_features=3)


def test_npz_of_both_libraries(tmp_path):
    values = random_sparse((8, 5))
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.csc_array(values))
    sparse.save_npz(tmp_path / "b.npz", sparse.COO.from_numpy(values))
    np.testing.assert_array_equal(read(tmp_path), np.vstack([values, values]))


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_large_file_is_read_in_pieces_into_balanced_chunks(tmp_path, monkeypatch, request, on_cluster):
    monkeypatch.setattr(text, "BLOCK_BYTES", 2**18)
    monkeypatch.setattr(pieces, "ON_WORKERS_ABOVE", 0)
    rng = np.random.default_rng(0)
    coords = (3000 * rng.random(300_000) ** 2).astype(int), rng.integers(0, 4000, 300_000)
    matrix = scipy.sparse.coo_array((rng.integers(1, 9, 300_000), coords), (3000, 4000))
    scipy.io.mmwrite(tmp_path / "m.mtx", matrix)
    client = request.getfixturevalue("client") if on_cluster else None
    X = sd.read_matrix(tmp_path / "m.mtx")
    counts = [block.compute().nnz for block in X.blocks]
    assert len(counts) > 2 and max(counts) < 1.3 * min(counts)
    assert (X.compute().tocsr() != matrix.tocsr()).nnz == 0
    assert not on_cluster or len(client.futures_of(X)) == len(counts)


def test_public_data_reads_as_scipy_and_scikit_learn_read_it(shared_data):
    for path in (*shared_data.glob("*.mtx.gz"), *shared_data.glob("mtx/*.mtx")):
        if "complex" not in path.name:
            found, expected = sd.read_matrix(path).compute(), scipy.io.mmread(path)
            found = found.tocsr() if isinstance(found, sparse.COO) else found
            assert (found.dtype, abs(found - expected).max()) == (expected.dtype, 0), path.name
    for path in shared_data.glob("*.svm.gz"):
        (X, y), expected = sd.read_svmlight(path), load_svmlight_file(path)
        assert (X.compute().tocsr() != expected[0]).nnz == 0 and (y == expected[1]).all(), path.name


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ("x,y,value\n1,2,9\n", {(1, 2, 9)}),
        ("id,user_id,item_id,timestamp\n70,1,2,999\n", {(1, 2, 1)}),
        ("who,what,rating,note\n1,2,9,x\n", {(1, 2, 9)}),
        ("user,word,count\n%,1,3\n% a comment\n%C3,2,1\n", {("%", 1, 3), ("%C3", 2, 1)}),
        ("u;i;r\n" + "1;1;1\n" * 300 + "2;2;1,234\n3;3;4,5\n", {(1, 1, 300), (2, 2, 1.234), (3, 3, 4.5)}),
    ],
    ids=["coordinates", "serial number", "further column", "percent sign", "late decimal comma"],
)
def test_tables_that_invite_a_wrong_guess(tmp_path, content, cells):
    matrix, rows, cols = sd.read_triplets(saved(tmp_path, content))
    values = dense(matrix.compute())
    assert {(rows[i], cols[j], values[i, j]) for i, j in zip(*values.nonzero(), strict=True)} == cells


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("review_id,user_id,business_id,stars\n1,2,3,4\n", "cannot tell which of the columns"),
        ("u;i;r\n" + "1;1;1\n" * 300 + "2;2;1,234\n", "line 302: the comma in '1,234'"),
        ("user,item,rating\n", "has no triplets"),
    ],
    ids=["two candidates", "late thousands", "header alone"],
)
def test_an_ambiguous_table_is_refused(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        sd.read_triplets(saved(tmp_path, content))


def test_a_part_may_hold_a_header_alone(tmp_path):
    saved(tmp_path, "user,item,rating\n", "0.csv"), saved(tmp_path, "user,item,rating\n1,2,3\n", "1.csv")
    assert read(tmp_path).tolist() == [[3]]


@pytest.mark.parametrize("form", [sparse.COO.from_numpy, sparse.GCXS.from_numpy, lambda x: sparse.COO(x - 1) + 1])
def test_npz_of_sparse_keeps_its_format_and_fill_value(tmp_path, form):
    values = random_sparse((8, 5))
    sparse.save_npz(tmp_path / "m.npz", form(values))
    np.testing.assert_array_equal(read(tmp_path / "m.npz"), values)


def test_npz_is_not_taken_at_its_word(tmp_path):
    stored = {"format": "coo", "data": [1.0, 2.0], "coords": [[5, 0], [1, 1]], "fill_value": 0.0}
    np.savez(tmp_path / "long.npz", shape=(2**31 - 1, 2), **stored)
    assert sd.read_matrix(tmp_path / "long.npz").compute().coords.tolist() == [[0, 5], [1, 1]]
    np.savez(tmp_path / "short.npz", shape=(3, 2), **stored)
    with pytest.raises(ValueError, match=r"short\.npz.*outside its shape"):
        sd.read_matrix(tmp_path / "short.npz")


@settings(max_examples=40)
@given(st.integers(0, 99), st.sampled_from([" ", "\t", "  "]), st.sampled_from(["\n", "\r\n", " # a: b\n\n", "\r"]))
def test_svmlight_reads_the_same_in_any_order_and_however_it_was_saved(tmp_path_factory, seed, space, newline):
    rng, values = np.random.default_rng(seed), random_sparse((6, 5), 0.5, seed) / 8
    lines = [
        space.join([f"{label:+}", "QID:3", *(f"{j + 1}:{row[j]:E}" for j in rng.permutation(row.nonzero()[0]))])
        for label, row in enumerate(values)
    ]
    X, y = sd.read_svmlight(saved(tmp_path_factory.mktemp("svm"), "\ufeff" + newline.join(lines)), n_features=5)
    np.testing.assert_array_equal(dense(X.compute()), values)
    np.testing.assert_array_equal(y, np.arange(6))


IDS = st.sampled_from(["0", "7", "8", "41", "-3", "2147483647", "2147483648", "007", "-0", "0x1F", "+7", "77.0", "ann"])


@settings(max_examples=80)
@given(st.lists(st.tuples(IDS, IDS), max_size=4), st.booleans())
def test_ids_keep_their_spelling_wherever_in_the_file_they_are(tmp_path_factory, late, compressed):
    cells = [(str(n % 50), str(3 * n + 100)) for n in range(250)] + late
    content = "".join(f"{row},{col},0.05\n" for row, col in cells).encode()
    path = saved(tmp_path_factory.mktemp("ids"), gzip.compress(content) if compressed else content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_BYTES", 700)
        matrix, rows, cols = sd.read_triplets(path)
    entries = matrix.compute()
    found = {(str(rows[i]), str(cols[j])): value for i, j, value in zip(*entries.coords, entries.data, strict=True)}
    assert found == pytest.approx({cell: 0.05 * cells.count(cell) for cell in cells})
    assert len(rows) == len({row for row, _ in cells}) and len(cols) == len({col for _, col in cells})
