"""The patch that spares pydata/sparse compiling for arrays without entries.

Building an expression makes Dask try each operator on such arrays. With an empty cache, sparse would compile for
five seconds to do nothing.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

# By function, what it returns if its first array is empty. None stands for its own source, which Python can run.
_ANSWERS: dict[str, Callable[..., Any] | None] = {
    "_common.nan_check": lambda *args: any(np.isnan(own).any() for own in _unpacked(args)),
    "_umath._match_arrays": None,
    "_coo.core._calc_counts_invidx": None,
    "_coo.core._validate_coo_coords": None,
    "_coo.indexing._compute_mask": lambda *_: (np.empty(0, np.intp), False),
    "_coo.indexing._compute_multi_mask": lambda *_: (np.empty(0, np.intp), np.empty(0, np.intp)),
}


def compile_for_entries_only() -> None:
    """A function that this version of sparse lacks is passed over."""
    from numba.core.dispatcher import Dispatcher

    for path, answer in _ANSWERS.items():
        module, _, name = path.rpartition(".")
        function = getattr(sys.modules.get(f"sparse.numba_backend.{module}"), name, None)
        if isinstance(function, Dispatcher):
            # numba asks this for something to call, whenever it has no code for the arguments' types.
            compiling = partial(Dispatcher._compile_for_args, function)
            function._compile_for_args = partial(_callee, answer or function.py_func, compiling)


def _callee(answer: Callable[..., Any], compiling: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    first = next((own for own in _unpacked(args) if isinstance(own, np.ndarray)), None)
    return answer if first is not None and not first.size else compiling(*args, **keywords)


def _unpacked(args: tuple[Any, ...]) -> list[Any]:
    """numba hands a function's `*args` on as one tuple."""
    return [item for own in args for item in (own if isinstance(own, tuple) else [own])]
