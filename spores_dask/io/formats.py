"""Tells a file's format from its content."""

import re
import zipfile
from collections.abc import Sequence

from .sources import ZARR_MARKERS, File
from .text import head

# What `format` takes, and what messages and saved models call it.
FORMATS = {
    "csv": "table",
    "parquet": "Parquet",
    "mtx": "Matrix Market",
    "svmlight": "svmlight",
    "npz": "npz",
    "h5ad": "h5ad",
    "zarr": "zarr",
    "cellranger": "Cell Ranger",
    "dense": "dense table",
}
TABLES = ("table", "Parquet", "data frame")
_MAGIC = {b"PAR1": "Parquet", b"\x89HDF": "h5ad"}
_SUFFIXES = {
    "mtx": "mtx",
    "mm": "mtx",
    "npz": "npz",
    "parquet": "parquet",
    "svm": "svmlight",
    "libsvm": "svmlight",
    "svmlight": "svmlight",
}
_JUDGED_BYTES = 1000  # of a line
_PAIR = rb"(?:^|\s+)\d+:[-+.\de]+"
# A number and a pair; several numbers or none, and only pairs; or any label and several pairs.
_SVMLIGHT = re.compile(
    rb"(?i)([-+.\de]+(\s+qid:\S+)?%s(\s[^,]*)?|(\d+(, ?\d+)*)?(%s)+|\S+(%s){2,})" % (_PAIR, _PAIR, _PAIR)
)


def identify(files: Sequence[File], given: str | None) -> tuple[list[File], str]:
    """The files as they are to be opened, and their one format."""
    if given not in (None, *FORMATS):
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {given!r}")
    if given == "cellranger" or (
        not given and any(re.search(r"barcodes\.tsv", file.path) for file in files) and len(files) > 1
    ):
        return list(files), FORMATS["cellranger"]
    found = [_identify(file, given) for file in files]
    kinds = {kind: file.name for file, kind in found}
    if len(kinds) > 1:
        raise ValueError(
            f"The files must be parts of one matrix, but are {kinds}. Choose some with a glob, or give `format` if "
            "they are all of one kind."
        )
    return [file for file, _ in found], found[0][1]


def _identify(file: File, given: str | None) -> tuple[File, str]:
    if file.is_zarr:
        return file, "zarr"
    with file.open() as stream:
        magic = stream.read(4)
        members = zipfile.ZipFile(stream).namelist() if magic == b"PK\x03\x04" and zipfile.is_zipfile(stream) else None
    if members is not None and not file.member:
        members = [name for name in members if not name.startswith("__MACOSX") and name[-1] != "/"]
        if any(name.rpartition("/")[2] in ZARR_MARKERS for name in members):
            return file._replace(is_zarr=True), "zarr"
        if any(name.endswith(".npy") for name in members):
            return file, "npz"
        if len(members) != 1:
            advice = "Save the workbook as CSV" if "xl/workbook.xml" in members else "Name one as zip://NAME::ARCHIVE"
            raise ValueError(f"{file} is a zip archive of {len(members)} files. {advice}.")
        return _identify(file._replace(member=members[0]), given)
    if given == "dense":
        return file, "Parquet" if magic == b"PAR1" else "table"
    if given or magic in _MAGIC:
        return file, FORMATS[given] if given else _MAGIC[magic]
    if magic == b"PK\x03\x04":
        raise ValueError(f"{file} is damaged or cut short, or cannot be unpacked")
    for line in [line.strip() for line in head(file).lines() if line.strip()][:50]:
        if b"%matrixmarket" in line[:30].lower():
            return file, "Matrix Market"
        line = line if len(line) < _JUDGED_BYTES else line[:_JUDGED_BYTES].rsplit(None, 1)[0]
        if b":" in line and _SVMLIGHT.fullmatch(line.partition(b"#")[0].strip()):
            return file, "svmlight"
    named = [_SUFFIXES.get(suffix) for suffix in file.name.lower().split(".")[1:][-2:]]
    return file, FORMATS[next(filter(None, named), "csv")]
