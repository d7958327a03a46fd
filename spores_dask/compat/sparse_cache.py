"""Carries the code that pydata/sparse has compiled from one process to the next.

Building an expression makes Dask try each operator on empty sparse arrays, and sparse then compiles for seconds, in
every new process. So when we first make a sparse array, we load what earlier processes compiled. That is sparse's own
code, as it would compile it again, and no function is replaced. A cache that fails only costs that time again.
"""

import atexit
import contextlib
import functools
import hashlib
import pickle
import sys
from pathlib import Path
from typing import Any

import sparse

from .machine_code import DiskCache, private_folder, target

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
    if (folder := private_folder("sparse")) is None:
        return
    for module, name in _FUNCTIONS:
        dispatcher = getattr(sys.modules.get(f"sparse.numba_backend.{module}"), name, None)
        if not hasattr(dispatcher, "overloads"):
            continue
        stem = f"{name}-{_digest(f'{target()} {sparse.__version__} {sys.version}')}"
        loaded = set()
        for path in folder.glob(f"{stem}-*"):
            with contextlib.suppress(Exception):
                loaded.add(_load(dispatcher, pickle.loads(path.read_bytes())))
        atexit.register(_save, dispatcher, loaded, folder / stem)


def _load(dispatcher: Any, signature: Any) -> Any:
    """Adds the code for a signature, as numba does from its own cache. Returns the signature, or None for a miss."""
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:
        if signature in dispatcher.overloads:
            return None
        code = DiskCache(dispatcher.py_func, sparse.__version__).load_overload(signature, dispatcher.targetctx)
        if code is None:
            return None
        dispatcher.targetctx.insert_user_function(code.entry_point, code.fndesc, [code.library])
        dispatcher.add_overload(code)
    return signature


def _save(dispatcher: Any, loaded: set[Any], stem: Path) -> None:
    """Saves each new variant's code in numba's form, and its signature in a file whose name begins with `stem`."""
    from numba.core.compiler_lock import global_compiler_lock

    with contextlib.suppress(Exception), global_compiler_lock:
        for signature in dispatcher.overloads.keys() - loaded:
            DiskCache(dispatcher.py_func, sparse.__version__).save_overload(signature, dispatcher.overloads[signature])
            Path(f"{stem}-{_digest(str(signature))}").write_bytes(pickle.dumps(signature))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
