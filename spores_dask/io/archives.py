"""NumPy's `.npz` files, written and read a piece at a time, so that an array need not fit in this process's memory."""

import math
import os
import struct
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
from dask.array.core import Array

from ..atomic import StorageOptions, locate

PIECE_BYTES = 2**25
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member: the lengths of its name and of its extra field


def pieces(array: Array) -> Iterator[np.ndarray]:
    """Runs of whole rows. They are sliced where the chunks lie."""
    rows = max(1, PIECE_BYTES // max(1, array.dtype.itemsize * math.prod(array.shape[1:])))
    for low in range(0, len(array), rows) if array.ndim else [0]:
        yield np.asarray((array[low : low + rows] if array.ndim else array).compute())


def write_archive(file: IO[bytes], arrays: Mapping[str, Any]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if not isinstance(array, Array):
                    np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
                    continue
                header = {"descr": np.lib.format.dtype_to_descr(array.dtype), "fortran_order": False}
                np.lib.format.write_array_header_1_0(member, header | {"shape": tuple(map(int, array.shape))})
                for piece in pieces(array):
                    member.write(np.ascontiguousarray(piece, array.dtype).reshape(-1).view(np.uint8).data)


@contextmanager
def open_locally(path: str | os.PathLike[str], storage_options: StorageOptions = None) -> Iterator[IO[bytes]]:
    """Opens a file so that it can be mapped. One at a URL is first fetched to a temporary file."""
    fs, inner = locate(path, storage_options)
    if fs is None:
        with open(inner, "rb") as file:
            yield file
        return
    with tempfile.TemporaryDirectory(prefix="spores-", ignore_cleanup_errors=True) as folder:
        try:
            fs.get_file(inner, copy := os.path.join(folder, "archive"))
        except FileNotFoundError:
            raise FileNotFoundError(f"{path}: there is no such file") from None
        if not os.path.isfile(copy):
            raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
        with open(copy, "rb") as file:
            yield file


def read_archive(file: IO[bytes], mapped_above: float = math.inf) -> dict[str, np.ndarray]:
    """Reads the arrays of an archive. Arrays of more than `mapped_above` bytes are read from the disk as they are used.
    A change stays in memory."""
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            with archive.open(info) as member:
                array = _mapped(file, info, member) if info.file_size > mapped_above else None
                while array is not None and member.read(PIECE_BYTES):  # the end checks the sum
                    pass
                arrays[info.filename.removesuffix(".npy")] = (
                    np.lib.format.read_array(archive.open(info), allow_pickle=False) if array is None else array
                )
    return arrays


def read_member(file: IO[bytes], name: str, rows: slice | None = None) -> np.ndarray:
    """Reads one array of an archive, or a run of its rows, and nothing else. The file has to be seekable."""
    with zipfile.ZipFile(file) as archive:
        info = archive.getinfo(f"{name}.npy")
        with archive.open(info) as member:
            layout = None if rows is None else _layout(file, info, member)
        if rows is None or layout is None or layout.is_fortran:
            with archive.open(info) as member:
                return np.lib.format.read_array(member, allow_pickle=False)[... if rows is None else rows]
    values = np.empty((rows.stop - rows.start, *layout.shape[1:]), layout.dtype)
    file.seek(layout.start + rows.start * values[:1].nbytes)
    values.reshape(-1)[:] = np.frombuffer(file.read(values.nbytes), layout.dtype)
    return values


class _Layout(NamedTuple):
    """Where the values of an uncompressed array of numbers lie in its archive."""

    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    is_fortran: bool


def _layout(file: IO[bytes], info: zipfile.ZipInfo, member: IO[bytes]) -> _Layout | None:
    if info.compress_type != zipfile.ZIP_STORED or np.lib.format.read_magic(member) != (1, 0):
        return None
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
    if dtype.kind not in "biufc" or not shape or member.tell() + math.prod(shape) * dtype.itemsize != info.file_size:
        return None
    file.seek(info.header_offset)
    start = info.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    return _Layout(start + member.tell(), shape, dtype, is_fortran)


def _mapped(file: IO[bytes], info: zipfile.ZipInfo, member: IO[bytes]) -> np.ndarray | None:
    if (layout := _layout(file, info, member)) is None:
        return None
    return np.asarray(np.memmap(file, layout.dtype, "c", layout.start, layout.shape, "F" if layout.is_fortran else "C"))
