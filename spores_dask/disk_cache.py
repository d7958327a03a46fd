"""The cache folder, in which plans and machine code outlive a process. Any trouble with it only costs that work again.

A file begins with a digest of its name and its contents, so that a damaged or renamed one is a miss.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import dask
import platformdirs

from .atomic import write_atomically
from .config import cache_bytes

Kind = Literal["plans", "kernels", "numba"]
_SUFFIXES: dict[Kind, str] = {"plans": ".plan", "kernels": ".o", "numba": ".numba"}
_DIGEST_BYTES = 32
_MOST_FILES = 4000  # each new file lists them all


def load(kind: Kind, name: str) -> bytes | None:
    if (folder := _private_folder(kind)) is None:
        return None
    path = folder / (name + _SUFFIXES[kind])
    try:
        saved = path.read_bytes()
    except OSError:
        return None
    digest, contents = saved[:_DIGEST_BYTES], saved[_DIGEST_BYTES:]
    if digest != _digest(name, contents):
        return None
    with suppress(OSError):
        os.utime(path)
    return contents


def save(kind: Kind, name: str, contents: bytes) -> None:
    limit = cache_bytes()
    if (folder := _private_folder(kind)) is None or _DIGEST_BYTES + len(contents) > limit:
        return
    with suppress(OSError), write_atomically(folder / (name + _SUFFIXES[kind]), overwrite=True, private=True) as file:
        file.write(_digest(name, contents) + contents)
    _trim(folder.parent, limit)


def _digest(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _private_folder(kind: Kind) -> Path | None:
    """The folder of one kind of file, or None if it cannot be made, or if others could plant code in it."""
    root = dask.config.get("spores.cache-dir", None) or platformdirs.user_cache_dir("spores-dask")
    folder = Path(root).expanduser() / kind
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        return None
    return folder


def _trim(root: Path, limit: int) -> None:
    """Deletes the files that were used longest ago. The root may be a user's folder, so only our own names count."""
    files = []
    for kind, suffix in _SUFFIXES.items():
        for path in (root / kind).glob(f"*{suffix}"):
            with suppress(OSError):  # another process may be trimming too
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
    for count, (_, size, path) in enumerate(sorted(files, reverse=True)):
        limit -= size
        if limit < 0 or count >= _MOST_FILES:
            with suppress(OSError):
                path.unlink()
