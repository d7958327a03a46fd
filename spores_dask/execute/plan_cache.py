"""Keeps plans on disk, so that a new process need not search again.

A plan's name is a digest of the problem and of the code that solves it. It is saved as compressed records.
"""

import hashlib
import importlib.metadata
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from .. import disk_cache
from ..compat.machine_code import target
from ..config import IMPORTED_AT, keeps_plans_on_disk
from ..lower.lowering import Lowered
from ..plan.planner import Problem
from ..version import VERSION
from . import records

_SOURCE = Path(__file__).parents[1]
_LIBRARIES = ("egglog", "highspy", "numpy", "scipy")  # another version may find another plan


def kept_or_made(problem: Problem, make: Callable[[Problem], Lowered]) -> Lowered:
    if not keeps_plans_on_disk() or (name := _name(problem)) is None:
        return make(problem)
    if (lowered := _load(name)) is None:
        lowered = make(problem)
        _save(name, lowered)
    return lowered


def _name(problem: Problem) -> str | None:
    with suppress(OSError, TypeError, importlib.metadata.PackageNotFoundError):
        if code := _code_digest():
            return hashlib.sha256(code + records.dumps(problem)).hexdigest()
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


def _load(name: str) -> Lowered | None:
    with suppress(ValueError, zlib.error):
        if contents := disk_cache.load("plans", name):
            lowered = records.loads(zlib.decompress(contents))
            return lowered if isinstance(lowered, Lowered) else None
    return None


def _save(name: str, lowered: Lowered) -> None:
    with suppress(TypeError):  # it holds a value that has no record
        disk_cache.save("plans", name, zlib.compress(records.dumps(lowered), level=1))
