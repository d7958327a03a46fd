"""Finds the files that hold the data, from what a user names: paths, folders, globs, URLs, or a list of those."""

import glob
import hashlib
import io
import os
import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import fsspec

ZARR_MARKERS = (".zgroup", "zarr.json")
# These keep replaced parts on disk, and only their logs say which parts count.
_LOGS = {"_delta_log": "a Delta", ".hoodie": "a Hudi", "metadata": "an Iceberg"}
_ICEBERG_LOG = re.compile(r"/(version-hint\.text|[^/]*\.metadata\.json(\.gz)?)$")


class File(NamedTuple):
    fs: Any
    path: str
    name: str  # as the user would say it
    size: int
    encoding: str | None = None
    partition: tuple[tuple[str, str], ...] = ()  # from the folders above it that are named key=value
    member: str | None = None  # of a zip archive
    is_zarr: bool = False

    def __str__(self) -> str:
        return self.name

    @contextmanager
    def open(self) -> Iterator[Any]:
        with ExitStack() as stack:
            file = stack.enter_context(self.fs.open(self.path))
            if self.member:
                file = stack.enter_context(zipfile.ZipFile(file)).open(self.member)
            yield _Nameless(file)


class _Nameless(io.BufferedReader):
    """Libraries then go by the content. A browser may have unpacked a file and left `.gz` in its name."""

    name = None


def find_files(source: Any, storage_options: dict[str, Any] | None = None) -> list[File]:
    """The files that a source names. A list keeps its order. Other parts are sorted by name, with part 2 before part
    10."""
    if isinstance(source, list | tuple):
        if odd := [entry for entry in source if not isinstance(entry, str | os.PathLike)]:
            raise TypeError(f"A list must hold paths, globs or URLs, not {type(odd[0]).__name__}. Make one data frame.")
        files = [file for entry in source for file in find_files(entry, storage_options)]
        if len({(file.fs, file.path) for file in files}) < len(files) or not files:
            raise ValueError(f"The list {source} must name some files, and none of them twice")
        return files
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Expected a path, a glob, a URL, a list of those or a data frame, not {type(source).__name__}")
    name = os.fsdecode(source)
    if "://" in name:
        fs, path = fsspec.url_to_fs(name, **storage_options or {})
    else:
        fs, path = fsspec.filesystem("file"), os.path.abspath(os.path.expanduser(name)).replace(os.sep, "/")
    if "http" in fs.protocol:
        return [_from_web(fs, path)]
    fs.invalidate_cache()
    if fs.exists(path):
        root, found = path.rstrip("/"), [path]
    else:
        root = re.split(r"[*?[]", path)[0].rpartition("/")[0]
        # `*.csv` and `_*` ask for a name such as `_2023.csv`, and `*` does not ask for `_SUCCESS`.
        asked = not re.search(r"/[^_/]*\*$", path)
        matches = fs.glob(path) if glob.has_magic(path) else []
        found = [
            match
            for match in matches
            if not _is_hidden(re.sub("/_+(?=[^/]*$)", "/", match[len(root) :]) if asked else match[len(root) :])
        ]
    if not found:
        raise FileNotFoundError(f"{name}: there is no such file or folder")
    files = [file for match in found for file in _below(fs, fs.info(match), root, name if found == [path] else None)]
    if found != [path] or fs.isdir(path):
        parts = [PurePosixPath(file.path) for file in files if file.path.endswith((".parquet", ".orc", ".avro"))]
        for folder in sorted({folder for part in parts for folder in part.parents[:-1]}):
            _refuse_logged(fs, str(folder))
    if not files:
        raise ValueError(f"{name} must hold the parts of one matrix, but holds no files")
    return sorted(files, key=lambda file: [int(s) if s.isdigit() else s for s in re.split(r"([0-9]+)", file.path)])


def _below(fs: Any, info: dict[str, Any], root: str, root_name: str | None) -> Iterator[File]:
    path = info["name"].rstrip("/")
    name = root_name.rstrip("/") + path[len(root) :] if root_name else path
    if not (info["type"] == "directory" or (info.get("islink") and fs.isdir(path))):
        keys = re.findall(r"/([^/=]+)=([^/]*)(?=/)", path[len(root) :])
        if info["size"] or path == root:
            yield File(fs, path, name, info["size"], partition=tuple((unquote(k), unquote(v)) for k, v in keys))
    elif any(fs.exists(f"{path}/{marker}") for marker in ZARR_MARKERS):
        yield File(fs, path, name, 0, is_zarr=True)
    else:
        for entry in fs.ls(path, detail=True):
            if entry["name"].rstrip("/") != path and not _is_hidden(entry["name"][len(path) :]):
                yield from _below(fs, entry, root, root_name)


def _is_hidden(relative: str) -> bool:
    return any(part.startswith(".") or (part.startswith("_") and "=" not in part) for part in relative.split("/"))


def _refuse_logged(fs: Any, folder: str) -> None:
    for log, kind in _LOGS.items():
        path = f"{folder}/{log}"
        if fs.isdir(path) and (log != "metadata" or any(map(_ICEBERG_LOG.search, fs.ls(path, detail=False)))):
            raise ValueError(
                f"{folder} is {kind} table, whose folder may hold parts that were deleted or replaced. Load it with "
                "its own library and pass the data frame, or pass a list of its current files."
            )


def _from_web(fs: Any, url: str) -> File:
    """A local copy of a file on the web. A file is fetched once and whole, because many servers cannot send a range of
    it."""
    if url.rstrip("/").endswith(".zarr"):
        return File(fs, url.rstrip("/"), url, 0, is_zarr=True)
    path = os.path.join(_downloads().name, hashlib.sha256(url.encode()).hexdigest())
    try:
        fs.get_file(url, path)
    except FileNotFoundError:
        raise FileNotFoundError(f"{url}: there is no such file") from None
    except Exception as error:  # aiohttp's errors share no base with Python's own
        raise OSError(f"{url} cannot be fetched: {error}") from None
    return File(fsspec.filesystem("file"), path, url, os.path.getsize(path))


@cache
def _downloads() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="spores-")
