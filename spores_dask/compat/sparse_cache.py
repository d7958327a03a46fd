"""Carries the code that pydata/sparse has compiled from one process to the next.

Building an expression makes Dask try each operator on empty sparse arrays, and sparse then compiles for seconds, in
every new process. So when we first make a sparse array, we load what earlier processes compiled. That is sparse's own
code, as it would compile it again, and no function is replaced. A cache that fails only costs that time again.
"""

import atexit
import contextlib
import functools
import sys
from typing import Any

import sparse

from .machine_code import NumbaCache

# Those that Dask reaches with empty arrays. One that this version of sparse lacks is passed over.
_FUNCTIONS = (
    ("_common", "nan_check"),
    ("_umath", "_match_arrays"),
    ("_coo.core", "_calc_counts_invidx"),
    ("_coo.core", "_validate_coo_coords"),
    ("_coo.indexing", "_compute_mask"),
    ("_coo.indexing", "_compute_multi_mask"),
)


@functools.cache
def load_sparse_code() -> None:
    """Loads the saved code, and has what is compiled from now on saved when the process ends."""
    from numba.core.compiler_lock import global_compiler_lock

    for module, name in _FUNCTIONS:
        dispatcher: Any = getattr(sys.modules.get(f"sparse.numba_backend.{module}"), name, None)
        if not hasattr(dispatcher, "overloads"):
            continue
        saved, loaded = NumbaCache(dispatcher.py_func, sparse.__version__), set()
        with contextlib.suppress(Exception), global_compiler_lock:
            for code in saved.load_all(dispatcher.targetctx):
                loaded.add(tuple(code.signature.args))
                if tuple(code.signature.args) not in dispatcher.overloads:  # as numba adds code from its own cache
                    dispatcher.targetctx.insert_user_function(code.entry_point, code.fndesc, [code.library])
                    dispatcher.add_overload(code)
        atexit.register(_save, dispatcher, saved, loaded)


def _save(dispatcher: Any, saved: NumbaCache, loaded: set[Any]) -> None:
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:
        for signature in dispatcher.overloads.keys() - loaded:
            saved.save_overload(signature, dispatcher.overloads[signature])
