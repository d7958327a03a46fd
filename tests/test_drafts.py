"""What a write leaves in its folder, when it is killed and when another runs beside it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from spores_dask import atomic
from spores_dask.atomic import write_atomically, write_folder_atomically

# It loads the one module, which spares the seconds that the package takes to import.
WRITER = """
import pathlib, runpy, sys
atomic, folder, when = runpy.run_path(sys.argv[1]), pathlib.Path(sys.argv[2]), sys.argv[3]

def pause():
    print("paused", flush=True)
    input()

if when == "file":
    with atomic["write_atomically"](folder / "model", True) as file:
        file.write(b"theirs")
        pause()
else:
    rename = pathlib.Path.rename
    pathlib.Path.rename = lambda old, new: (rename(old, new), when == "swap" and pause())
    with atomic["write_folder_atomically"](folder / "matrix", True, ["marker"]) as (new, _):
        (new / "marker").write_text("theirs")
        when == "folder" and pause()
"""


def paused_writer(folder, when):
    command = [sys.executable, "-c", WRITER, atomic.__file__, folder, when]
    writer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert writer.stdout.readline() == "paused\n"
    return writer


def write(path, contents=b"ours"):
    with write_atomically(path, overwrite=True) as file:
        file.write(contents)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("when", ["file", "folder", "swap"])
def test_the_next_write_clears_a_killed_one_and_nothing_else(when, tmp_path):
    (tmp_path / "matrix").mkdir()
    (tmp_path / "matrix" / "marker").write_text("old")
    (tmp_path / ".ratings.csv.part").write_text("half of a download")
    (tmp_path / ".spores-mine.part").mkdir()
    before = names(tmp_path)
    with paused_writer(tmp_path, when) as writer:
        writer.kill()
    assert len(set(names(tmp_path)) - set(before)) == 1
    if when == "file":
        write(tmp_path / "model")
        (tmp_path / "model").unlink()
    else:
        with pytest.raises(FileExistsError), write_folder_atomically(tmp_path / "matrix", False, ["marker"]):
            pass
    assert names(tmp_path) == before and (tmp_path / "matrix" / "marker").read_text() == "old"


def test_a_live_writer_keeps_its_draft(tmp_path):
    with paused_writer(tmp_path, "file") as writer:
        write(tmp_path / "model")
        writer.communicate("\n")
    assert writer.returncode == 0 and names(tmp_path) == ["model"] and (tmp_path / "model").read_text() == "theirs"


def test_threads_write_to_one_folder(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: write(tmp_path / str(n), b"%d" % n), range(60)))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {str(n): str(n) for n in range(60)}
