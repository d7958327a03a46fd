"""A loop's state in a file, from which another process goes on. docs/files.md has the format."""

import json
import os
import uuid
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import sparse
from dask.array.core import Array, normalize_chunks, slices_from_chunks
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import Task

from ..api.compute import compute
from ..cluster.placement import kept, of_layer
from ..compat.dask_internals import meta_of
from ..io.archives import PIECE_BYTES, read_archive, write_archive
from ..io.arrays import asarray
from ..io.atomic import check_writable, write_atomically
from ..runtime.chunks import is_sparse, to_coo
from ..runtime.task import Portable

FORMAT, VERSION = "spores-dask checkpoint", 1
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, OSError, zipfile.BadZipFile)
_SAME = 1e-6, 1e-10  # of an array's own magnitude, and of the largest's: another cluster rounds differently


class Saved(NamedTuple):
    iteration: int
    state: list[Any]
    witness: list[list[float]]  # of the state that follows it, which only the same step and data give again
    notes: dict[str, Any]


def witness(arrays: Sequence[Any]) -> list[list[float]]:
    """For each array, the sum of its magnitudes, and a sum that depends on where each value lies."""
    sums = []
    for array in map(asarray, arrays):
        values = abs(array) if array.dtype.kind == "c" else array.astype(float)
        weighted = values = da.where(da.isfinite(values), values, 0)
        for sizes in values.chunks[::-1]:
            weighted = (weighted * da.cos(da.arange(sum(sizes), chunks=(sizes,)))).sum(axis=-1)
        sums.append([abs(values).sum(), weighted])
    return [list(map(float, own)) for own in compute(sums)[0]]


def _is_same(expected: list[list[float]], found: list[list[float]]) -> bool:
    sums = np.array(expected).reshape(-1, 2)
    return not (np.abs(np.array(found) - sums) > _SAME[0] * sums[:, :1] + _SAME[1] * sums[:, 0].max()).any()


def _as_json(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"A checkpoint's notes have to be JSON values, but one is {type(value).__name__}")
    return value.tolist()


class Checkpoint:
    """It belongs to a loop with these `settings`. A `start` is the witness of the first state, which may be random."""

    def __init__(
        self, folder: str | os.PathLike[str], settings: Mapping[str, Any], start: list[list[float]] | None = None
    ) -> None:
        plain = (str, bool, int, float, np.number, np.bool_, type(None))
        self.settings = {name: str(value) for name, value in settings.items() if isinstance(value, plain)}
        self.start = start
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.path = Path(folder, "checkpoint.npz").absolute()
        check_writable(self.path, overwrite=True)

    def write(self, saved: Saved) -> None:
        arrays, shapes = dict[str, Any](), []
        for n, array in enumerate(saved.state):
            shapes.append(list(map(int, array.shape)))
            if isinstance(array, Array) and is_sparse(meta_of(array)):
                whole = to_coo(compute(array)[0])
                arrays |= {f"{n}": whole.data, f"{n}-coords": whole.coords, f"{n}-fill": whole.fill_value}
            else:
                arrays[f"{n}"] = array
        header = {"format": FORMAT, "version": VERSION, "id": uuid.uuid4().hex, "shapes": shapes}
        header |= {"iteration": saved.iteration, "witness": saved.witness, "notes": saved.notes}
        header |= {"settings": self.settings, "start": self.start}
        with write_atomically(self.path, overwrite=True) as file:
            write_archive(file, {"header": json.dumps(header, default=_as_json), **arrays})

    def read(self, shapes: Sequence[tuple[int, ...]]) -> Saved | None:
        """Large arrays are read by the workers, if they can."""
        if not self.path.exists():
            return None
        try:
            with self.path.open("rb") as file:
                arrays = read_archive(file, PIECE_BYTES)
            if (header := json.loads(str(arrays["header"])))["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if (version := header["version"]) <= VERSION:
                state = [_restored(arrays, n, shape) for n, shape in enumerate(header["shapes"])]
                saved = Saved(int(header["iteration"]), state, header["witness"], dict(header["notes"]))
        except _DAMAGE as error:
            raise ValueError(f"{self.path} is damaged, or is not a checkpoint: {error}") from None
        if version > VERSION:
            raise ValueError(f"{self.path} has format version {version}, newer than {VERSION}. Upgrade spores-dask.")
        if (found := [own.shape for own in state]) != list(shapes):
            raise self.foreign(f"its arrays have the shapes {found}, and not {list(shapes)}")
        for name, value in header.get("settings", {}).items():
            if self.settings.get(name, value) != value:
                raise self.foreign(f"{name} was {value}, and is {self.settings[name]} now")
        if self.start and header.get("start") and not _is_same(header["start"], self.start):
            warnings.warn(
                f"The loop goes on from {self.path}, which began with another first state. Unless that was only "
                "another random draw, delete the file.",
                stacklevel=4,
            )
        self.start = header.get("start") or self.start
        return saved._replace(state=[self._on_workers(own, f"{n}", header["id"]) for n, own in enumerate(state)])

    def check(self, saved: Saved, found: list[list[float]]) -> None:
        if not _is_same(saved.witness, found):
            raise self.foreign(
                "its next state does not come out the same, so the data, the step or a random draw in it differs"
            )

    def foreign(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} belongs to another loop: {cause}. Delete it, or choose another folder.")

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def _on_workers(self, values: Any, member: str, identity: str) -> Any:
        if is_sparse(values) or values.nbytes <= PIECE_BYTES:
            return values
        chunks = normalize_chunks(("auto", *values.shape[1:]), values.shape, PIECE_BYTES, values.dtype)
        name = f"spores-restored-{uuid.uuid4().hex}"
        keys = [(name, *index) for index in np.ndindex(tuple(map(len, chunks)))]
        parts = zip(keys, slices_from_chunks(chunks), strict=True)
        tasks = {key: Task(key, _READ, str(self.path), identity, member, part[0]) for key, part in parts}
        try:
            return kept([of_layer(MaterializedLayer(tasks), name, chunks, values[:0])])[0]
        except FileNotFoundError:  # the workers do not share the client's files
            return values


def _restored(arrays: dict[str, np.ndarray], n: int, shape: list[int]) -> Any:
    if (coords := arrays.get(f"{n}-coords")) is None:
        return arrays[f"{n}"]
    return sparse.COO(coords, arrays[f"{n}"], tuple(shape), fill_value=arrays[f"{n}-fill"][()])


def read_rows(path: str, identity: str, member: str, rows: slice) -> np.ndarray:
    with Path(path).open("rb") as file:
        arrays = read_archive(file, PIECE_BYTES, checked=False)
    if json.loads(str(arrays["header"]))["id"] != identity:
        raise FileNotFoundError(f"{path} is no longer the checkpoint that was resumed")
    return np.array(arrays[member][rows])


_READ = Portable(read_rows)
