"""The target of machine code, and numba's code in our cache folder."""

import contextlib
import hashlib
import os
import pickle
import sys
from functools import cache
from typing import Any

import llvmlite
import numba
from llvmlite import binding

from .. import disk_cache
from ..version import BUILD


@cache
def target() -> str:
    """The compiler and the processor, which have to be part of the name of all cached code."""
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
    dispatcher._cache = NumbaCache(function, BUILD, is_plain=True)
    return dispatcher


class NumbaCache:
    """Takes the place of numba's cache of one function, with a file for each signature.

    numba's own writes an index and the code apart, without a lock. So two processes that save at once can file one
    signature's code under another, for good.

    Code that `is_plain` only loops over arrays. It is loaded without the half second that numba takes to import all
    that it could compile.
    """

    cache_path = None

    def __init__(self, function: Any, version: str, is_plain: bool = False) -> None:
        self._is_plain = is_plain
        self._source = f"{function.__module__}.{function.__qualname__} {version} {sys.version}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        from numba.core.compiler import CompileResult
        from numba.core.runtime import rtsys

        with contextlib.suppress(Exception):
            if (contents := disk_cache.load("numba", self._name(signature))) is not None:
                if self._is_plain:
                    rtsys.initialize(context)
                else:
                    context.refresh()
                return CompileResult._rebuild(context, *pickle.loads(contents))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        from numba.core.serialize import dumps

        with contextlib.suppress(Exception):
            if not result.library.has_dynamic_globals:  # which are addresses in this process
                disk_cache.save("numba", self._name(signature), dumps(result._reduce()))

    def flush(self) -> None:
        """numba calls this to recompile, which cannot change the code."""

    def _name(self, signature: Any) -> str:
        return hashlib.sha256(f"{target()} {self._source} {signature}".encode()).hexdigest()[:48]
