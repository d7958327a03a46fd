"""`write_matrix`, and the formats that open lazily."""

import gzip
import json
import shutil
import subprocess
import sys
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import zarr

import spores_dask as sd

from .helpers import assert_optimized, cells_of, dense, random_sparse, to_dask

VALUES = random_sparse((23, 9), 0.3)
FRAME = pd.DataFrame({"user": ["007", "7", "就"], "item": [5, -2, 5], "rating": [1.5, 2, 3]})
CELLS = {("007", 5): 1.5, ("7", -2): 2, ("就", 5): 3}


@pytest.mark.parametrize("dtype", ["float64", "float32", "int16", "bool"])
def test_a_written_matrix_comes_back_and_anndata_reads_it(tmp_path, dtype):
    values = VALUES.astype(dtype)
    sd.write_matrix(to_dask(values, (5, 4)), tmp_path / "m.zarr")
    np.testing.assert_array_equal(dense(sd.read_matrix(tmp_path / "m.zarr").compute()), values, strict=True)
    np.testing.assert_array_equal(anndata.read_zarr(tmp_path / "m.zarr").X.toarray(), values, strict=True)


def test_it_opens_with_true_counts_and_streams(tmp_path):
    sd.write_matrix(to_dask(VALUES, 5), tmp_path / "m")
    X, v = sd.read_matrix(tmp_path / "m"), np.arange(9.0)
    plan = str(sd.explain(X.T @ (X @ v)))
    assert f"about {np.count_nonzero(VALUES)} entries, not computed yet" in plan and "guess" not in plan
    assert_optimized(X.T @ (X @ v), VALUES.T @ (VALUES @ v))


def test_ids_are_kept_and_version_1_opens(tmp_path):
    sd.write_matrix(sd.read_triplets(FRAME), tmp_path / "m")
    shutil.unpack_archive(Path(__file__).parent / "formats" / "matrix-v1.zip", tmp_path / "old")
    assert cells_of(tmp_path / "m") == cells_of(tmp_path / "old") == CELLS


def test_a_write_that_fails_loses_nothing(tmp_path):
    sd.write_matrix(VALUES, path := tmp_path / "m")
    broken = to_dask(VALUES, 5).map_blocks(lambda chunk: 1 / 0, meta=to_dask(VALUES, 5)._meta)
    with pytest.raises(FileExistsError):
        sd.write_matrix(VALUES, path)
    with pytest.raises(FileExistsError, match="not a stored matrix"):
        sd.write_matrix(VALUES, tmp_path, overwrite=True)
    with pytest.raises(ZeroDivisionError):
        sd.write_matrix(broken, path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]
    sd.write_matrix(2 * sd.read_matrix(path), path, overwrite=True)
    np.testing.assert_array_equal(dense(sd.read_matrix(path).compute()), 2 * VALUES)


@pytest.mark.parametrize("lost", ["data", "indices", "indptr"])
def test_a_lost_file_is_not_read_as_zeros(tmp_path, lost):
    sd.write_matrix(VALUES, tmp_path / "m")
    (tmp_path / "m" / "X" / lost / "0").unlink()
    with pytest.raises(ValueError, match="damaged"):
        sd.read_matrix(tmp_path / "m").compute()


def test_a_replaced_or_newer_matrix_is_refused(tmp_path):
    sd.write_matrix(VALUES, path := tmp_path / "m")
    X = sd.read_matrix(path)
    sd.write_matrix(-VALUES, path, overwrite=True)
    with pytest.raises(ValueError, match="changed since it was opened"):
        X.compute()
    attributes = json.loads((path / ".zattrs").read_text())
    attributes["spores-dask"]["version"] += 1
    (path / ".zattrs").write_text(json.dumps(attributes))
    with pytest.raises(ValueError, match="newer"):
        sd.read_matrix(path)


def test_workers_write_and_read(tmp_path, client):
    sd.write_matrix(to_dask(VALUES, 5), tmp_path / "m")
    np.testing.assert_array_equal(dense(sd.read_matrix(tmp_path / "m").compute()), VALUES)


@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix, np.asarray])
@pytest.mark.parametrize("kind", ["h5ad", "zarr"])
def test_anndata(tmp_path, form, kind):
    data = anndata.AnnData(form(VALUES))
    data.obs_names = [f"cell{n}" for n in range(23)]
    getattr(data, f"write_{kind}")(tmp_path / f"a.{kind}")
    X, cells, _ = sd.read_triplets(tmp_path / f"a.{kind}")
    assert "not computed yet" in str(sd.explain(X.T @ np.ones(23))) and cells.tolist() == list(data.obs_names)
    np.testing.assert_array_equal(dense(X.compute()), VALUES)


def test_a_cell_ranger_folder(tmp_path):
    with gzip.open(tmp_path / "matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, scipy.sparse.coo_array(VALUES))
    (tmp_path / "features.tsv").write_text("".join(f"G{n}\tname\tGene Expression\n" for n in range(23)))
    (tmp_path / "barcodes.tsv").write_text("".join(f"AC-{n}\n" for n in range(9)))
    assert cells_of(tmp_path) == {(f"G{i}", f"AC-{j}"): VALUES[i, j] for i, j in np.argwhere(VALUES)}


def read(path):
    return dense(sd.read_matrix(path).compute())


def stored_as(matrix):
    return lambda root: anndata.io.write_elem(root, "X", matrix)


SQUARE = scipy.sparse.csr_matrix(VALUES[:9])
EDITS = {
    "append": lambda root: anndata.io.sparse_dataset(root["X"]).append(SQUARE),
    "as CSC": stored_as(SQUARE.tocsc()),
    "as dense": stored_as(SQUARE.toarray()),
    "as float32": stored_as(SQUARE.astype("float32")),
    "wider": stored_as(scipy.sparse.csr_matrix((SQUARE.data, SQUARE.indices, SQUARE.indptr), (9, 12))),
    "rows reversed": stored_as(SQUARE[::-1]),
    "all zeros": stored_as(SQUARE * 0),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("writer", ["ours", "zarr", "h5ad"])
def test_a_changed_matrix_is_read_as_it_now_is_or_refused(tmp_path, writer, edit):
    path = tmp_path / "m"
    if writer == "ours":
        sd.write_matrix(SQUARE, path)
    else:
        getattr(anndata.AnnData(SQUARE), f"write_{writer}")(path)
    earlier = sd.read_matrix(path)
    root = h5py.File(path, "r+") if writer == "h5ad" else zarr.open_group(path, mode="r+", use_consolidated=False)
    EDITS[edit](root)
    expected = scipy.sparse.csr_array(anndata.io.read_elem(root["X"])).toarray()
    if writer == "h5ad":
        root.close()
    np.testing.assert_array_equal(read(path), expected, strict=True)
    if edit in ("rows reversed", "all zeros"):
        np.testing.assert_array_equal(dense(earlier.compute()), expected)
    else:
        with pytest.raises(ValueError, match="changed since it was opened"):
            earlier.compute()


def test_changed_ids_are_read_as_they_now_are(tmp_path):
    sd.write_matrix(SQUARE, path := tmp_path / "m", col_ids=range(10, 19))
    root, names = zarr.open_group(path, mode="r+"), [f"0{n}" for n in range(9)]
    for axis in ("obs", "var"):
        anndata.io.write_elem(root, axis, pd.DataFrame(index=pd.Index(names, object, name="name")))
    assert [ids.tolist() for ids in sd.read_triplets(path)[1:]] == [names, names]
    EDITS["append"](root)
    with pytest.raises(ValueError, match="9 and 9 ids for a matrix of shape"):
        sd.read_triplets(path)


@pytest.mark.parametrize("writer", ["write_h5ad", "write_zarr"])
def test_new_values_are_never_paired_with_earlier_ids(tmp_path, writer):
    data, path = anndata.AnnData(SQUARE.copy()), tmp_path / "m"
    getattr(data, writer)(path)
    X = sd.read_triplets(path).matrix
    data.X = 2 * SQUARE
    getattr(data, writer)(path)
    np.testing.assert_array_equal(dense(X.compute()), 2 * SQUARE.toarray())
    getattr(data[::-1].copy(), writer)(path)
    with pytest.raises(ValueError, match="has other ids"):
        X.compute()


def before_0_7(root):
    notes = root["X"].attrs
    notes["h5sparse_format"], notes["h5sparse_shape"] = "csr", notes["shape"]
    for name in ("encoding-type", "encoding-version", "shape"):
        del notes[name]
    for axis, count in (("obs", 23), ("var", 9)):
        del root[axis]
        root[axis] = np.array([(f"{axis}{n}".encode(), n) for n in range(count)], [("index", "S6"), ("n", "i4")])


def of_fixed_length(root):
    root["X"].attrs["encoding-type"], root["obs"].attrs["_index"] = np.bytes_("csr_matrix"), np.bytes_("_index")


def big_endian(root):
    for name in ("data", "indices", "indptr"):
        values = root["X"].pop(name)[:]
        root["X"][name] = values.astype(values.dtype.newbyteorder(">"))


def linked(root):
    with h5py.File(other := f"{root.filename}.h5", "w") as file:
        root.copy("X", file)
    del root["X"]
    root["X"] = h5py.ExternalLink(other, "X")


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
@pytest.mark.parametrize("form", ["f2", ">f8", before_0_7, of_fixed_length, big_endian, linked])
def test_every_h5ad_that_anndata_reads(tmp_path, form):
    values = np.round(4 * VALUES)
    data = anndata.AnnData(scipy.sparse.csr_matrix(values) if callable(form) else values.astype(form))
    data.write_h5ad(path := tmp_path / "a.h5ad")
    if callable(form):
        with h5py.File(path, "r+") as root:
            form(root)
    X, cells, genes = sd.read_triplets(path)
    np.testing.assert_array_equal(dense(X.compute()), values)
    if form is not big_endian:  # which SciPy refuses
        expected = anndata.read_h5ad(path)
        assert (cells.tolist(), genes.tolist()) == (list(expected.obs_names), list(expected.var_names))


def test_an_h5ad_without_x_gives_its_only_layer(tmp_path):
    cells = pd.DataFrame(index=pd.CategoricalIndex(list("abcdefghi")))
    anndata.AnnData(obs=cells, layers={"counts": SQUARE}).write_h5ad(tmp_path / "one.h5ad")
    np.testing.assert_array_equal(read(tmp_path / "one.h5ad"), SQUARE.toarray())
    assert "".join(sd.read_triplets(tmp_path / "one.h5ad").row_ids) == "abcdefghi"
    anndata.AnnData(layers={"a": SQUARE, "b": SQUARE}).write_h5ad(tmp_path / "two.h5ad")
    with pytest.raises(ValueError, match=r"no X, and several other matrices: \['layers/a', 'layers/b'"):
        sd.read_matrix(tmp_path / "two.h5ad")


@pytest.mark.parametrize(("group", "genes"), [("matrix", "features/id"), ("GRCh38", "genes")])
def test_cell_ranger_in_hdf5(tmp_path, group, genes):
    counts = scipy.sparse.csc_array(VALUES)
    with h5py.File(path := tmp_path / "counts.h5", "w") as file:
        for name in ("data", "indices", "indptr", "shape"):
            file[f"{group}/{name}"] = np.asarray(getattr(counts, name))
        file[f"{group}/barcodes"] = np.array([f"AC-{n}" for n in range(9)], "S")
        file[f"{group}/{genes}"] = np.array([f"G{n}" for n in range(23)], "S")
    assert cells_of(path) == {(f"G{i}", f"AC-{j}"): VALUES[i, j] for i, j in np.argwhere(VALUES)}
    assert sd.read_matrix(path, format="cellranger").shape == VALUES.shape


@pytest.mark.parametrize("inside", [".", "m.zarr"])
@pytest.mark.parametrize("writer", ["ours", 2, 3])
def test_zipped_zarr(tmp_path, writer, inside):
    folder = tmp_path / "m.zarr"
    if writer == "ours":
        sd.write_matrix(VALUES, folder)
    else:
        root = zarr.open_group(folder, mode="w", zarr_format=writer)
        anndata.io.write_elem(root, "/", anndata.AnnData(scipy.sparse.csr_matrix(VALUES)))
    path = shutil.make_archive(str(folder), "zip", folder if inside == "." else tmp_path, inside)
    X, rows, _ = sd.read_triplets(path)
    np.testing.assert_array_equal(dense(X.compute()), VALUES)
    assert list(map(int, rows)) == list(range(23))


@pytest.mark.parametrize("form", [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_scanpy_works_on_what_we_read(tmp_path, form):
    import scanpy as sc

    def steps(counts):
        data = anndata.AnnData(counts)
        totals = sc.pp.calculate_qc_metrics(data, percent_top=None)[0]["total_counts"]
        sc.pp.normalize_total(data, target_sum=100)
        sc.pp.log1p(data)
        sc.pp.pca(data, 2, svd_solver="covariance_eigh")
        return np.c_[totals, abs(np.asarray(data.obsm["X_pca"]))]

    counts = np.random.default_rng(0).poisson(1, (30, 8)).astype("float32")
    anndata.AnnData(form(counts)).write_h5ad(tmp_path / "cells.h5ad")
    np.testing.assert_allclose(steps(sd.read_matrix(tmp_path / "cells.h5ad", (10, -1))), steps(counts), atol=1e-4)
    array = to_dask(counts, 10)
    assert anndata.AnnData(array).X is array


def test_anndata_may_be_imported_after_the_reading(tmp_path):
    scipy.sparse.save_npz(path := tmp_path / "m.npz", scipy.sparse.csr_array(VALUES))
    program = (
        "import sys, spores_dask as sd; X = sd.read_matrix(sys.argv[1]); assert 'anndata' not in sys.modules; "
        "import anndata; print(type(anndata.AnnData(X.T).X.compute()).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True).strip() == "csr_matrix"
