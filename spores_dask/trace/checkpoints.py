"""A loop's state in a file, from which another process goes on. docs/files.md has the format."""

import json
import os
import re
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import dask.array as da
import fsspec
import numpy as np
import sparse
from dask.array.core import Array, normalize_chunks, slices_from_chunks
from dask.base import tokenize
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import Task
from fsspec.spec import AbstractBufferedFile

from ..api.compute import compute, optimize
from ..atomic import check_writable, locate, write_atomically
from ..cluster.placement import kept, of_layer
from ..compat.dask_internals import meta_of
from ..config import require_optimizer
from ..io.archives import PIECE_BYTES, open_locally, read_archive, read_member, write_archive
from ..io.arrays import asarray
from ..runtime.chunks import is_sparse, to_coo
from ..runtime.task import Portable
from .arguments import is_array
from .contents import contents_of
from .fingerprints import digest
from .steps import sized

FORMAT, VERSION = "spores-dask checkpoint", 2
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, OSError, zipfile.BadZipFile)
_BLOCK_BYTES = 2**16  # that are read ahead at a URL
_PLAIN = (str, bool, int, float, np.number, np.bool_, type(None))
_SAME = 1e-6, 1e-10  # of an array's own magnitude, and of the largest's: another cluster rounds differently
_SAME_LOSS = 2e-6  # of itself, in float32 too


class Saved(NamedTuple):
    iteration: int
    state: list[Any]
    sketch: list[list[float]]  # of the state that follows it, which only the same step and data give again
    notes: dict[str, Any]
    is_certain: bool = True  # does its file show that it is this loop's? If not, the loop has to reach it again.


def sketch(arrays: Sequence[Any]) -> list[list[float]]:
    """A sketch of each array, to compare within rounding: the sum of its magnitudes, and a sum that depends on where
    each value lies."""
    sums = []
    for array in map(asarray, arrays):
        values = abs(array) if array.dtype.kind == "c" else array.astype(float)
        weighted = values = da.where(da.isfinite(values), values, 0)
        for sizes in values.chunks[::-1]:
            weighted = (weighted * da.cos(da.arange(sum(sizes), chunks=(sizes,)))).sum(axis=-1)
        sums.append([abs(values).sum(), weighted])
    return [list(map(float, totals)) for totals in compute(sums)[0]]


def is_same(expected: list[list[float]], found: list[list[float]]) -> bool:
    sums = np.array(expected).reshape(-1, 2)
    return not (np.abs(np.array(found) - sums) > _SAME[0] * sums[:, :1] + _SAME[1] * sums[:, 0].max()).any()


def _as_json(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(f"A checkpoint's notes have to be JSON values, but one is {type(value).__name__}")
    return value.tolist()


class Checkpoint:
    """The file of one loop in its folder, which may be a URL. Another loop's file is refused, and is never replaced.

    Attributes:
        settings: The loop's numbers and words, as text.
        contents: A digest of its first state and of each of its data, by what a message calls them.
        step: A digest of all that its step computes and reads.
    """

    def __init__(self, folder: str | os.PathLike[str], settings: Mapping[str, Any]) -> None:
        self.settings = {name: str(value) for name, value in settings.items() if isinstance(value, _PLAIN)}
        self.contents: dict[str, str] = {}
        self.step: str | None = None
        self._id: str | None = None  # of the file that this loop last wrote or read
        fs, inner = locate(folder)
        self._folder = os.path.abspath(inner) if fs is None else os.fsdecode(folder)
        self.path = self._path_of("checkpoint.npz")
        if fs is None:
            os.makedirs(inner, exist_ok=True)
        else:
            check_writable(self.path, overwrite=True)
            fs.makedirs(inner, exist_ok=True)

    def _path_of(self, name: str) -> str:
        return f"{self._folder.removesuffix('/')}/{name}"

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
        header |= {"iteration": saved.iteration, "witness": saved.sketch, "notes": saved.notes}
        header |= {"settings": self.settings, "contents": self.contents, "step": self.step}
        if (old := _header_of(self.path)) and old["id"] != self._id and not self._is_ours(old):
            raise self.foreign(self._difference(old) or "its step is another")
        with write_atomically(self.path, overwrite=True) as file:
            write_archive(file, {"header": json.dumps(header, default=_as_json), **arrays})
        self._id = str(header["id"])

    def read(self, shapes: Sequence[tuple[int, ...]], further: bool = False) -> Saved | None:
        """The saved state, if there is one, which may have `further` arrays. Large ones are read by the workers, if
        they can."""
        check_writable(self.path, overwrite=True)
        if not _exists(self.path):
            return None
        with open_locally(self.path) as file, _reading(self.path):
            arrays = read_archive(file, PIECE_BYTES)
        header = _checked_header(self.path, arrays)
        with _reading(self.path):
            state = [_restored(arrays, n, shape) for n, shape in enumerate(header["shapes"])]
            saved = Saved(int(header["iteration"]), state, header["witness"], dict(header["notes"]))
        if (found := [array.shape for array in state[: len(shapes) if further else None]]) != list(shapes):
            raise self.foreign(f"its arrays have the shapes {found}, and not {list(shapes)}")
        if cause := self._difference(header):
            raise self.foreign(cause)
        is_certain, self._id = header["id"] == self._id or self._is_ours(header), header["id"]
        state = [self._on_workers(array, f"{n}", header["id"]) for n, array in enumerate(state)]
        return saved._replace(state=state, is_certain=is_certain)

    def is_as_left(self) -> bool:
        """Whether the file is the one that this loop last wrote or read. The same loop may run twice at once."""
        header = _header_of(self.path)
        return header is not None and header["id"] == self._id

    def _difference(self, header: dict[str, Any]) -> str:
        """What shows that the file is another loop's, if anything."""
        for name, value in header["settings"].items():
            if self.settings.get(name, value) != value:
                return f"{name} was {value}, and is {self.settings[name]} now"
        for name, value in header["contents"].items():
            if self.contents.get(name, value) != value:
                return f"{name} had other values"
        return ""

    def _is_ours(self, header: dict[str, Any]) -> bool:
        return (header["contents"], header["step"]) == (self.contents, self.step) and not self._difference(header)

    def check(self, saved: Saved, found: list[list[float]]) -> None:
        if not is_same(saved.sketch, found):
            raise self.foreign(
                "its next state does not come out the same, so the data, the step or a random draw in it differs"
            )

    def foreign(self, cause: str) -> ValueError:
        return ValueError(f"{self.path} belongs to another loop: {cause}. Delete it, or choose another folder.")

    def remove(self) -> None:
        fs, inner = _located(self.path)
        with suppress(FileNotFoundError):
            fs.rm_file(inner)

    def _on_workers(self, values: Any, member: str, identity: str) -> Any:
        if is_sparse(values) or values.nbytes <= PIECE_BYTES:
            return values
        chunks = normalize_chunks(("auto", *values.shape[1:]), values.shape, PIECE_BYTES, values.dtype)
        name = f"spores-restored-{uuid.uuid4().hex}"
        keys = [(name, *index) for index in np.ndindex(tuple(map(len, chunks)))]
        parts = zip(keys, slices_from_chunks(chunks), strict=True)
        tasks = {key: Task(key, _READ, self.path, identity, member, part[0]) for key, part in parts}
        try:
            return kept([of_layer(MaterializedLayer(tasks), name, chunks, values[:0])])[0]
        except FileNotFoundError:  # the workers do not share the client's files, or its access to a URL
            return values


class FitCheckpoint(Checkpoint):
    """The file of one fit in a folder that others may share. A model's `settings` and `data` decide all that it does.

    Items of `data` that are no arrays are ignored.

    Attributes:
        loss_of: For a state that ends in its loss, computes that from the other items. A saved state is then known by
            its loss, and not by the state after it, which another release's solver does not reach.
    """

    loss_of: Callable[..., float] | None = None

    def __init__(self, folder: str | os.PathLike[str], settings: Mapping[str, Any], data: Sequence[Any]) -> None:
        require_optimizer("A checkpoint")
        plain = {name: value if isinstance(value, _PLAIN) else tokenize(value) for name, value in settings.items()}
        super().__init__(folder, plain)
        arrays = optimize(*(sized(asarray(value)) for value in data if is_array(value)))
        self.contents = {"the data": digest(contents_of(arrays))}
        self.path = self._path_of(f"checkpoint-{digest([sorted(self.settings.items()), self.contents])}.npz")
        if not _exists(self.path):  # another release may have had other settings, and so another name
            self.path = next(filter(self._may_be_ours, self._others()), self.path)

    @classmethod
    def is_in(cls, folder: str | os.PathLike[str], settings: Mapping[str, Any]) -> bool:
        """Whether the folder has the file of a fit with these settings, to whatever data."""
        probe = cls(folder, settings, ())
        probe.contents = {}
        return any(map(probe._may_be_ours, probe._others()))

    def _others(self) -> list[str]:
        fs, inner = _located(self._folder)
        try:
            names = [path.rstrip("/").rpartition("/")[2] for path in fs.ls(inner, detail=False)]
        except FileNotFoundError:  # an object store has no empty folders
            return []
        return [self._path_of(name) for name in sorted(names) if re.fullmatch(r"checkpoint.*\.npz", name)]

    def read(self, shapes: Sequence[tuple[int, ...]], further: bool = False) -> Saved | None:
        saved = super().read(shapes, further)
        if saved and not saved.is_certain:
            warnings.warn(
                f"The fit goes on from {self.path} if its loss comes out as saved. That file has format "
                "version 1, which holds no digest of the data.",
                stacklevel=4,
            )
            *items, loss = saved.state
            if self.loss_of and not np.isclose(self.loss_of(*items), loss, rtol=_SAME_LOSS, atol=0):
                raise self.foreign("its loss does not come out the same, so the data differs")
        return saved and saved._replace(is_certain=True)

    def check(self, saved: Saved, found: list[list[float]]) -> None:
        if self.loss_of is None:
            super().check(saved, found)

    def _may_be_ours(self, path: str) -> bool:
        with suppress(ValueError):
            header = _header_of(path)
            return header is not None and "the model" in header["settings"] and not self._difference(header)
        return False


def _located(path: str) -> tuple[Any, str]:
    fs, inner = locate(path)
    return fs or fsspec.filesystem("file"), inner


def _exists(path: str) -> bool:
    fs, inner = _located(path)
    return fs.exists(inner)


def _opened(path: str) -> Any:
    """A file for reading parts. `fs.open` would give all readers of a file in `memory://` one position."""
    fs, inner = locate(path)
    return open(inner, "rb") if fs is None else AbstractBufferedFile(fs, inner, block_size=_BLOCK_BYTES)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint: {error}") from None


def _header_of(path: str) -> dict[str, Any] | None:
    """The header alone, or None if there is no such file."""
    with _reading(path):
        try:
            with _opened(path) as file:
                text = read_member(file, "header")
        except FileNotFoundError:
            return None
    return _checked_header(path, {"header": text})


def _checked_header(path: str, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    with _reading(path):
        if (header := json.loads(str(arrays["header"])))["format"] != FORMAT:
            raise ValueError(f"its format is {header['format']!r}")
        if (version := header["version"]) <= VERSION:
            named = {name: dict(header.get(name, {})) for name in ("settings", "contents")}
            return header | named | {"id": header["id"], "step": header.get("step")}
    raise ValueError(f"{path} has format version {version}, newer than {VERSION}. Upgrade spores-dask.")


def _restored(arrays: dict[str, np.ndarray], n: int, shape: list[int]) -> Any:
    if (coords := arrays.get(f"{n}-coords")) is None:
        return arrays[f"{n}"]
    return sparse.COO(coords, arrays[f"{n}"], tuple(shape), fill_value=arrays[f"{n}-fill"][()])


def read_rows(path: str, identity: str, member: str, rows: slice) -> np.ndarray:
    try:
        file = _opened(path)
    except Exception as error:  # each file system has errors of its own for what a worker lacks
        raise FileNotFoundError(f"A worker cannot open {path}: {error}") from None
    with file:
        if json.loads(str(read_member(file, "header")))["id"] != identity:
            raise FileNotFoundError(f"{path} is no longer the checkpoint that was resumed")
        return read_member(file, member, rows)


_READ = Portable(read_rows)
