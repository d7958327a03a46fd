"""Where machine code is kept on disk, and how processes share numba's cache safely."""

import os
from functools import cache
from pathlib import Path

import dask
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
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on some systems, and numba then uses none
        features = ""
    overrides = [os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX")]
    return f"{numba.__version__} {binding.get_process_triple()} {binding.get_host_cpu_name()} {features} {overrides}"
