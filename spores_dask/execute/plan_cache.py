"""Keeps plans on disk, so that a new process need not search again. Any trouble with a file only costs that search.

A file's name is a digest of the problem and of the code that solves it. It holds a digest of its name and its
contents, and then the plan's records, compressed.
"""

import hashlib
import importlib.metadata
import os
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..compat.machine_code import private_folder, target
from ..config import IMPORTED_AT, plan_cache_bytes
from ..lower.lowering import Lowered
from ..plan.planner import Problem
from ..version import VERSION
from . import records

_SOURCE = Path(__file__).parents[1]
_LIBRARIES = ("egglog", "highspy", "numpy", "scipy")  # another version may find another plan
_DIGEST_BYTES = 32
_MOST_FILES = 2000  # each new plan lists them all


def kept_or_made(problem: Problem, make: Callable[[Problem], Lowered]) -> Lowered:
    limit = plan_cache_bytes()
    if not limit or (path := _path(problem)) is None:
        return make(problem)
    if (lowered := _load(path)) is None:
        _save(path, lowered := make(problem), limit)
    return lowered


def _path(problem: Problem) -> Path | None:
    with suppress(OSError, TypeError, importlib.metadata.PackageNotFoundError):
        if (code := _code_digest()) and (folder := private_folder("plans")):
            return folder / f"{hashlib.sha256(code + records.dumps(problem)).hexdigest()}.plan"
    return None


@cache
def _code_digest() -> bytes | None:
    """A digest of our source and of the libraries' versions, or None if the source on disk may not be the code that
    runs."""
    versions = VERSION, sys.version, target(), *map(importlib.metadata.version, _LIBRARIES)
    digest, paths = hashlib.sha256(repr(versions).encode()), sorted([*_SOURCE.rglob("*.py"), *_SOURCE.rglob("*.egg")])
    for path in paths:
        source = path.read_bytes()
        if IMPORTED_AT < path.stat().st_mtime <= time.time():
            return None
        digest.update(f"{path.relative_to(_SOURCE)} {len(source)} ".encode() + source)
    return digest.digest() if Path(__file__) in paths else None


def _seal(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()


def _load(path: Path) -> Lowered | None:
    with suppress(OSError, ValueError, zlib.error):
        saved = path.read_bytes()
        seal, contents = saved[:_DIGEST_BYTES], saved[_DIGEST_BYTES:]
        if seal == _seal(path, contents) and isinstance(lowered := records.loads(zlib.decompress(contents)), Lowered):
            with suppress(OSError):
                os.utime(path)
            return lowered
    return None


def _save(path: Path, lowered: Lowered, limit: int) -> None:
    """Writes a plan to its file. Of two writers, each renames a whole file into place."""
    with suppress(OSError, TypeError):
        contents = zlib.compress(records.dumps(lowered), level=1)
        if _DIGEST_BYTES + len(contents) <= limit:
            handle, draft = tempfile.mkstemp(dir=path.parent)
            try:
                with open(handle, "wb") as file:
                    file.write(_seal(path, contents) + contents)
                os.replace(draft, path)
            finally:
                Path(draft).unlink(missing_ok=True)
    with suppress(OSError):
        _trim(path.parent, limit)


def _trim(folder: Path, limit: int) -> None:
    """Deletes the files that were used longest ago, among them any draft that a killed process has left."""
    files = []
    for entry in os.scandir(folder):
        with suppress(OSError):  # another process may be trimming too
            files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for count, (_, size, path) in enumerate(sorted(files, reverse=True)):
        if (limit := limit - size) < 0 or count >= _MOST_FILES:
            with suppress(OSError):
                os.unlink(path)
