"""Data frames, lists, globs, URLs and partitioned folders; repeated cells, and given ids."""

import functools
import http.server
import threading

import dask.dataframe as dd
import fsspec
import pandas as pd
import polars
import pyarrow as pa
import pytest

import spores_dask as sd

from .helpers import cells_of, saved

FRAME = pd.DataFrame({"rating": [4, 2, 5, 3.5], "item": [70, 82, 70, 95], "user": ["ann", "ann", "bob", "cy"]})
CELLS = {("ann", 70): 4, ("ann", 82): 2, ("bob", 70): 5, ("cy", 95): 3.5}
FRAMES = {
    "pandas": lambda: FRAME,
    "filtered": lambda: FRAME.iloc[[3, 1, 0, 2]],
    "categories": lambda: FRAME.astype({"user": pd.CategoricalDtype(["zoe", "cy", "bob", "ann"])}),
    "grouped": lambda: FRAME.groupby(["user", "item"]).sum(),
    "Polars": lambda: polars.from_pandas(FRAME),
    "lazy Polars": lambda: polars.from_pandas(FRAME).lazy(),
    "Arrow": lambda: pa.Table.from_pandas(FRAME),
    "Dask": lambda: dd.from_pandas(FRAME, npartitions=3),
}


@pytest.mark.parametrize("name", FRAMES)
def test_a_data_frame(name):
    assert cells_of(FRAMES[name]()) == CELLS
    assert sd.read_triplets(FRAMES[name]()).row_ids.tolist() == ["ann", "bob", "cy"]


def test_a_missing_value_is_named():
    with pytest.raises(ValueError, match="row 2: 'rating' has no value"):
        sd.read_triplets(FRAME.assign(rating=[1, None, 2, 3]))


def _write_parts(folder):
    (folder / "more").mkdir()
    FRAME[:1].to_csv(folder / "a.csv", index=False)
    FRAME[1:].iloc[:, ::-1].to_csv(folder / "more" / "b.csv.gz", index=False)
    saved(folder, "", "_SUCCESS")


def test_lists_globs_and_nested_folders(tmp_path):
    _write_parts(tmp_path)
    for source in (tmp_path, [tmp_path / "more", tmp_path / "a.csv"], f"{tmp_path}/**/*.csv*", tmp_path.as_uri()):
        assert cells_of(source) == CELLS


@pytest.mark.parametrize("by", ["user", "year"])
def test_a_partitioned_folder(tmp_path, by):
    FRAME.assign(year=[2020, 2021] * 2).to_parquet(tmp_path / "t", partition_cols=[by])
    assert cells_of(tmp_path / "t") == CELLS


def test_an_index_in_parquet_is_no_value(tmp_path):
    dd.from_pandas(FRAME[["user", "item"]], npartitions=2).to_parquet(tmp_path / "pairs")
    assert cells_of(tmp_path / "pairs") == dict.fromkeys(CELLS, 1)
    FRAME.set_axis(["n", "what", "who"], axis=1).groupby(["who", "what"]).sum().to_parquet(tmp_path / "grouped")
    assert cells_of(tmp_path / "grouped") == CELLS


def test_a_delta_table_is_refused_by_name(tmp_path):
    FRAME.to_parquet(tmp_path / "part-0.parquet")
    (tmp_path / "_delta_log").mkdir()
    for source in (tmp_path, f"{tmp_path}/*.parquet"):
        with pytest.raises(ValueError, match="Delta table"):
            sd.read_triplets(source)


def test_urls(tmp_path):
    FRAME.to_csv(tmp_path / "r.csv.gz", index=False)
    fsspec.filesystem("memory").pipe("/ratings/0.parquet", FRAME.to_parquet())
    assert cells_of("memory://ratings") == CELLS
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert cells_of(f"http://127.0.0.1:{server.server_port}/r.csv.gz") == CELLS
            with pytest.raises(FileNotFoundError, match="absent"):
                sd.read_triplets(f"http://127.0.0.1:{server.server_port}/absent.csv")
        finally:
            server.shutdown()


def test_on_a_cluster_parts_and_partitions_stay_on_the_workers(tmp_path, client):
    _write_parts(tmp_path)
    for source in (tmp_path, FRAMES["Dask"]()):
        with pytest.warns(UserWarning, match="row_ids lacks 1"):
            found = sd.read_triplets(source, row_ids=["cy", "ann"])
        assert client.futures_of(found.matrix)
        assert found.matrix.compute().todense().tolist() == [[0, 0, 3.5], [4, 2, 0]]


REPEATED = "user,item,rating\n1,1,4\n2,2,1\n1,1,5\n"


@pytest.mark.parametrize(("duplicates", "value"), [("sum", 9), ("mean", 4.5), ("last", 5)])
def test_repeated_cells(tmp_path, duplicates, value):
    assert cells_of(saved(tmp_path, REPEATED), duplicates=duplicates) == {(1, 1): value, (2, 2): 1}


def test_a_repeated_cell_can_be_an_error(tmp_path):
    with pytest.raises(ValueError, match="row '1' and column '1' have more than one entry"):
        sd.read_triplets(saved(tmp_path, REPEATED), duplicates="error")


def test_given_ids_line_a_test_file_up_with_its_training_file(tmp_path):
    _, users, items = sd.read_triplets(FRAME)
    X, rows, cols = sd.read_triplets(saved(tmp_path, "user,item,rating\ncy,82,1\n"), row_ids=users, col_ids=items[::-1])
    assert (rows.tolist(), cols.tolist()) == (["ann", "bob", "cy"], [95, 82, 70])
    assert X.compute().todense().tolist() == [[0, 0, 0], [0, 0, 0], [0, 1, 0]]
    with pytest.raises(ValueError, match="each of them once"):
        sd.read_triplets(FRAME, row_ids=["ann", "ann"])
