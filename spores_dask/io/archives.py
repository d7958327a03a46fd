"""NumPy's `.npz` files, written and read a piece at a time, so that an array need not fit in this process's memory."""

import math
import struct
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from dask.array.core import Array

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


def read_archive(file: IO[bytes], mapped_above: float = math.inf, checked: bool = True) -> dict[str, np.ndarray]:
    """Reads the arrays of an archive. Arrays of more than `mapped_above` bytes are read from the disk as they are used.
    A change stays in memory."""
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for info in archive.infolist():
            with archive.open(info) as member:
                is_mapped = info.file_size > mapped_above and info.compress_type == zipfile.ZIP_STORED
                array = _mapped(file, info, member) if is_mapped else None
                while array is not None and checked and member.read(PIECE_BYTES):  # the end checks the sum
                    pass
                arrays[info.filename.removesuffix(".npy")] = (
                    np.lib.format.read_array(archive.open(info), allow_pickle=False) if array is None else array
                )
    return arrays


def _mapped(file: IO[bytes], info: zipfile.ZipInfo, member: IO[bytes]) -> np.ndarray | None:
    if np.lib.format.read_magic(member) != (1, 0):
        return None
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
    if dtype.kind not in "biufc" or not shape or member.tell() + math.prod(shape) * dtype.itemsize != info.file_size:
        return None
    file.seek(info.header_offset)
    start = info.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    return np.asarray(np.memmap(file, dtype, "c", start + member.tell(), shape, "F" if is_fortran else "C"))
