"""A loop goes on from its own checkpoint, and from no other."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import spores_dask as sd
from spores_dask.trace import iteration as loops
from spores_dask.trace.checkpoints import FitCheckpoint, Saved
from spores_dask.trace.contents import contents_of

from .helpers import dense

FORMATS = Path(__file__).parent / "formats"
ROWS = np.arange(40.0).reshape(20, 2)
CORRECTED = np.r_[ROWS[:3], ROWS[3:4] + 1, ROWS[4:]]


def add_row(total, t, rows):
    return total + rows[t[None]][0], t + 1


def run(folder, count, step=add_row, start=0.0, args=(ROWS,)):
    """The iteration from which the loop went on, and its total after `count` more."""
    states = sd.iterate(step, (np.full(2, start), 0), args, checkpoint=folder, checkpoint_every=5)
    return states.iteration, list(itertools.islice(states, count))[-1][0].compute()


def as_version_1(path, **changes):
    with np.load(path) as archive:
        arrays = dict(archive)
    header = {key: value for key, value in json.loads(str(arrays["header"])).items() if key not in ("contents", "step")}
    path.unlink()
    np.savez(path.with_name("checkpoint.npz"), **arrays | {"header": json.dumps(header | {"version": 1} | changes)})


OTHERS = {
    "data": {"args": (CORRECTED,)},
    "lazy data": {"args": (da.from_array(CORRECTED, 7) * 1,)},
    "data in a closure": {"step": lambda total, t: add_row(total, t, da.asarray(CORRECTED)), "args": ()},
    "start": {"start": 1000.0},
    "step": {"step": lambda total, t, rows: add_row(total + (t < 2), t, rows)},
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("other", OTHERS)
def test_a_loop_that_differs_only_before_the_checkpoint_is_refused(other, version, tmp_path):
    run(tmp_path, 6)
    if version == 1:
        as_version_1(tmp_path / "checkpoint.npz")
    before = (tmp_path / "checkpoint.npz").read_bytes()
    with pytest.raises(ValueError, match="belongs to another loop"):
        run(tmp_path, 1, **OTHERS[other])
    assert (tmp_path / "checkpoint.npz").read_bytes() == before
    reached, total = run(tmp_path, 2)
    assert reached == 5 and (total == ROWS[:7].sum(axis=0)).all()


PROGRAM = """
import itertools, sys, numpy as np, scipy.sparse, spores_dask as sd
from spores_dask.execute.stepping import Stepper
advance, steps = Stepper.advance, []
Stepper.advance = lambda *args: steps.append(1) or advance(*args)
X, shift = scipy.sparse.random_array((30, 8), density=0.5, rng=0), np.arange(8.0)

def step(w, X):
    w = np.einsum("ij,j->i", np.eye(8), np.cumsum(w)) - X.T @ (X @ w) / 99
    return sd.asarray(shift).map_blocks(lambda b: b / 9) + w.map_blocks(lambda b: np.tanh(b) + len(shift))

states = sd.iterate(step, (np.zeros(8),), (X,), checkpoint=sys.argv[1], checkpoint_every=2)
list(itertools.islice(states, 3))
print(states.iteration, len(steps))
"""


def test_another_process_goes_on_without_repeating_an_iteration(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path)])
    monkeypatch.setattr(loops.Stepper, "advance", loops.Stepper.advance)
    exec(PROGRAM, {"__name__": "__main__"})
    again = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True)
    assert (capsys.readouterr().out, again.stdout) == ("3 3\n", "5 3\n"), again.stderr


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_opens(version, tmp_path):
    shutil.copy(FORMATS / f"checkpoint-v{version}.npz", tmp_path / "checkpoint.npz")
    X = scipy.sparse.eye_array(3)
    states = sd.iterate(lambda S, n, X: (S / 2 * (X != 0) + X, n + 1), (X, 0), (X,), checkpoint=tmp_path)
    assert states.iteration == 2
    S, n = next(states)
    assert (n.compute(), dense(S.compute())[1, 1]) == (3, 1.875)


def test_a_write_replaces_no_file_but_the_loops_own(tmp_path):
    first, second = (
        sd.iterate(lambda a: a + 1, (start,), checkpoint=tmp_path, checkpoint_every=1) for start in (0.0, 5.0)
    )
    (tmp_path / ".ratings.csv.part").write_text("half of a download")
    (tmp_path / f".{'0' * 32}.part").mkdir()
    next(first), next(first), next(second)
    with pytest.raises(ValueError, match="another loop"):
        next(second)
    (tmp_path / "checkpoint.npz").write_text("the user's")
    with pytest.raises(ValueError, match="not a checkpoint"):
        next(first)
    assert len(list(tmp_path.iterdir())) == 3 and (tmp_path / "checkpoint.npz").read_text() == "the user's"


def test_fits_share_a_folder(tmp_path):
    def checkpoints():
        fits = [({"reg": 1}, ROWS), ({"reg": 2}, ROWS), ({"reg": 1}, CORRECTED), ({"reg": {0: 1}}, ROWS)]
        return [FitCheckpoint(tmp_path, {"the model": "ALS", **settings}, [data]) for settings, data in fits]

    for n, checkpoint in enumerate(checkpoints()):
        assert checkpoint.read([(2,)]) is None
        checkpoint.write(Saved(n, [np.zeros(2)], [], {}))
    assert [checkpoint.read([(2,)]).iteration for checkpoint in checkpoints()] == [0, 1, 2, 3]
    as_version_1(Path(checkpoints()[1].path))
    checkpoints()[0].remove()
    assert checkpoints()[0].read([(2,)]) is None
    with pytest.warns(UserWarning, match="version 1"):
        assert checkpoints()[1].read([(2,)]).iteration == 1


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("dtype", [np.int8, np.float32, complex])
def test_a_digest_depends_on_each_cell_and_not_on_the_chunks(kind, dtype):
    rows = ROWS.astype(dtype)
    same = contents_of([sd.asarray(kind(rows), chunks) for chunks in (-1, (7, 1), (3, 2))])
    others = contents_of([sd.asarray(kind(other)) for other in (rows[::-1], -rows, CORRECTED.astype(dtype), rows.T)])
    assert len(set(same)) == 1 and len({*same, *others}) == 5
