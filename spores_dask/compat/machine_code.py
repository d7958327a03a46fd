"""Where machine code is kept on disk, and how processes share numba's cache safely."""

import contextlib
import hashlib
import os
from functools import cache
from pathlib import Path
from typing import Any

import dask
import llvmlite
import numba
import platformdirs
from llvmlite import binding


def private_folder(name: str) -> Path | None:
    """A folder in the cache. None if it cannot be made, or if others could plant code in it."""
    root = dask.config.get("spores.cache-dir", None) or platformdirs.user_cache_dir("spores-dask")
    folder = Path(root).expanduser() / name
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    return None if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022) else folder


@cache
def target() -> str:
    """The compiler and the processor, which have to be part of the path of all cached code.

    numba numbers a function's variants in an index, and writes the index and the code apart, without a lock.
    So two processes that save at once can file one variant's code under another, for good. That cannot
    happen where a path only ever has one variant.
    """
    overrides = os.environ.get("NUMBA_ENABLE_AVX")
    return f"{numba.__version__} {llvmlite.__version__} {binding.get_process_triple()} {processor()} {overrides}"


def processor() -> tuple[str, str]:
    """The processor's name and features. numba's variables override them for our kernels too."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return name, os.environ.get("NUMBA_CPU_FEATURES", "")
    try:
        return binding.get_host_cpu_name(), os.environ.get(
            "NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten()
        )
    except RuntimeError:  # LLVM cannot tell the features on some systems
        return binding.get_host_cpu_name(), ""


def jit(function: Any) -> Any:
    """Compiles a function with numba at its first call for each signature, and keeps it in our cache."""
    dispatcher = numba.njit(nogil=True, error_model="numpy")(function)
    dispatcher._cache = DiskCache(function, "")
    return dispatcher


class DiskCache:
    """A cache of compiled code that replaces numba's, with a folder for each signature: see `target`."""

    cache_path = None

    def __init__(self, function: Any, version: str) -> None:
        self._function, self._version = function, version

    def _disk(self, signature: Any) -> Any:
        from numba.core.caching import FunctionCache, NullCache

        if (folder := private_folder("numba")) is None:
            return NullCache()
        key = hashlib.sha256(f"{target()} {self._version} {signature}".encode()).hexdigest()[:24]
        # numba runs this under its compiler lock, and reads the folder only now.
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder / key)
        try:
            return FunctionCache(self._function)
        finally:
            numba.config.CACHE_DIR = usual

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return self._disk(signature).load_overload(signature, context)
        except Exception:
            with contextlib.suppress(Exception):
                self._disk(signature).flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(Exception):
            self._disk(signature).save_overload(signature, result)

    def flush(self) -> None:
        """Does nothing. numba calls this to recompile, which cannot change the code."""
