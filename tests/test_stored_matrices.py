"""`write_matrix`, and the formats that open lazily."""

import gzip
import json
import shutil
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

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
