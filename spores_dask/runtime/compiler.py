"""Compiles kernel source with numba, once for each process, and keeps the machine code on disk."""

import hashlib
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numba

from ..compat.numba_cache import private_folder, target
from . import elementary, intrinsics

_lock = threading.Lock()


def compiled(source: str) -> Callable[..., None]:
    """The function `kernel` of the source. It takes a table of 64-bit words, and releases the GIL."""
    with _lock:
        return _compile(source)


@lru_cache(maxsize=1024)
def _compile(source: str) -> Callable[..., None]:
    name = "spores_kernel_" + hashlib.sha256(_toolchain() + source.encode()).hexdigest()[:32]
    path = _save(name, source)
    module = ModuleType(name)
    exec(compile(source, str(path or name), "exec"), module.__dict__)
    if path is None:
        return _jit(module.kernel, cache=False)
    sys.modules[name] = module  # numba imports the module of a function that it finds in its cache
    try:
        return _jit(module.kernel, cache=True)
    except Exception:
        # A damaged or unwritable cache costs one compilation. A faulty kernel fails again below.
        _discard(path)
        return _jit(module.kernel, cache=False)
    finally:
        del sys.modules[name]


def _jit(function: Any, cache: bool) -> Callable[..., None]:
    return numba.njit("void(int64[::1])", nogil=True, cache=cache, error_model="numpy")(function)


@cache
def _toolchain() -> bytes:
    """All but its source that decides a kernel's machine code, with the intrinsics that it is written in."""
    sources = b"".join(Path(str(module.__file__)).read_bytes() for module in (intrinsics, elementary))
    return hashlib.sha256(target().encode() + sources).digest()


def _save(name: str, source: str) -> Path | None:
    """The source's file, beside which numba keeps machine code. None if the folder cannot be used."""
    if (folder := private_folder("kernels")) is None:
        return None
    path = folder / f"{name}.py"
    try:
        if not path.exists() or path.read_bytes() != source.encode():
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
                draft.write(source.encode())
            os.replace(draft.name, path)
    except OSError:
        return None
    return path


def _discard(path: Path) -> None:
    for stale in path.parent.glob(f"__pycache__/{path.stem}.*"):
        try:
            stale.unlink()
        except OSError:
            return
