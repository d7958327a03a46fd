"""Saved models and checkpoints at fsspec URLs."""

import itertools
import uuid

import fsspec
import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone

import spores_dask as sd
from spores_dask import models
from spores_dask.cli.main import main
from spores_dask.models import storage
from spores_dask.trace import checkpoints

X = scipy.sparse.random_array((60, 20), density=0.3, rng=0)
MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def folder():
    yield (url := f"memory://{uuid.uuid4().hex}")
    if MEMORY.exists(url):
        MEMORY.rm(url, recursive=True)


@pytest.fixture(scope="module")
def model():
    return models.PNMF(2, max_iter=6, tol=0, random_state=0).fit(X)


def names_in(folder):
    return [path.rpartition("/")[2] for path in MEMORY.find(folder)]


def test_a_model_is_saved_and_loaded(model, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAPPED_BYTES", 0)
    options = {"path": str(tmp_path), "target_protocol": "file"}
    for url, given in ((f"{folder}/a", None), (f"file://{tmp_path}/b", None), ("dir://c", options)):
        models.save(model, url, storage_options=given)
        with pytest.raises(FileExistsError, match="exists already"):
            model.save(url, storage_options=given)
        model.save(url, overwrite=True, storage_options=given)
        loaded = models.load(url, storage_options=given)
        np.testing.assert_array_equal(loaded.recommend(range(60)), model.recommend(range(60)))
    assert names_in(folder) == ["a"] and sorted(path.name for path in tmp_path.iterdir()) == ["b", "c"]


@pytest.mark.parametrize("name", ["run[1]/a", "r?n*/a", "a*"])
def test_a_name_is_no_pattern(model, folder, name):
    MEMORY.pipe(f"{folder}/run1/a", b"other")
    model.save(f"{folder}/{name}")
    np.testing.assert_array_equal(models.load(f"{folder}/{name}").components_, model.components_)
    assert len(names_in(folder)) == 2 and MEMORY.cat(f"{folder}/run1/a") == b"other"


def test_a_failed_save_leaves_the_old_file_and_no_draft(model, folder, monkeypatch):
    def half(file, arrays):
        file.write(b"half")
        raise KeyboardInterrupt

    MEMORY.pipe(f"{folder}/a", b"old")
    monkeypatch.setattr(storage, "write_archive", half)
    with pytest.raises(KeyboardInterrupt):
        model.save(f"{folder}/a", overwrite=True)
    assert names_in(folder) == ["a"] and MEMORY.cat(f"{folder}/a") == b"old"


def test_a_wrong_url_is_named(model, folder):
    MEMORY.pipe(f"{folder}/a", b"old")
    for call, error, cause in (
        (lambda: models.load(f"{folder}/a"), ValueError, f"{folder}/a is damaged"),
        (lambda: models.load(f"{folder}/b"), FileNotFoundError, f"{folder}/b: there is no such file"),
        (lambda: models.load(folder), IsADirectoryError, "is a folder"),
        (lambda: model.save(folder, overwrite=True), IsADirectoryError, "is a folder"),
        (lambda: model.save("nothing://a"), ValueError, "nothing"),
        (lambda: model.save("a", storage_options={"anon": True}), ValueError, "are for a URL"),
    ):
        with pytest.raises(error, match=cause):
            call()


def test_a_loop_goes_on_from_a_url(folder, monkeypatch):
    monkeypatch.setattr(checkpoints, "PIECE_BYTES", 2**10)  # so that tasks read it, side by side
    start = np.arange(3000.0).reshape(-1, 3)
    for count, resumed in ((3, 0), (1, 2)):
        loop = sd.iterate(lambda a: a + 1, (start,), checkpoint=folder, checkpoint_every=2)
        assert loop.iteration == resumed
        *_, (found,) = itertools.islice(loop, count)
        np.testing.assert_array_equal(found.compute(), start + 3)
    assert names_in(folder) == ["checkpoint.npz"]
    with pytest.raises(ValueError, match=f"{folder}/checkpoint.npz belongs to another loop"):
        sd.iterate(lambda a: a + 1, (-start,), checkpoint=folder)


def test_a_fit_goes_on_from_a_url_and_deletes_its_checkpoint(model, folder, monkeypatch):
    resumed = clone(model).set_params(checkpoint=folder, checkpoint_every=4)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoint, "remove", lambda _: None)
        resumed.fit(X)
    with pytest.raises(ValueError, match="from iteration 4 already"):
        clone(resumed).set_params(max_iter=3).fit(X)
    np.testing.assert_allclose(resumed.fit(X).loss_history_, model.loss_history_)
    assert not names_in(folder)


def test_the_commands_take_urls_and_keep_what_they_read(folder, capsys):
    MEMORY.pipe(f"{folder}/in/plays.csv", b"user,item,count\n7,10,5\n7,20,4\n9,30,5\n9,20,1\n")
    fit = ["fit", "pnmf", f"{folder}/in", "--rank", "1", "--overwrite", "--out"]
    assert main([*fit, f"{folder}/in/plays.csv"]) == 2 and "is read by this command" in capsys.readouterr().err
    assert main([*fit, f"{folder}/model"]) == 0
    assert main(["predict", f"{folder}/model", "--recommend", "1", "--rows", "7", "--out", f"{folder}/out.csv"]) == 0
    assert MEMORY.cat(f"{folder}/out.csv").decode().splitlines()[1].startswith("7,1,30,")
