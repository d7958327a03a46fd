"""`enabled()`: Dask's own `compute` and `persist` go through the optimizer."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import dask
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph

from ..compat.dask_hook import install_hook
from ..compat.dask_internals import check_back_end
from ..compat.deferred import install_shortcut
from ..config import is_suspended, settings
from ..ir.marks import has_variables

_lock = threading.Lock()
_open_blocks = 0


@contextmanager
def enabled() -> Iterator[None]:
    """Optimizes every `.compute()`, `dask.compute`, `persist`, `client.compute` and `client.persist`.

    Like Dask's configuration, it holds for the whole process, until the last open block in any thread
    ends. Setting `spores.enabled` to true does the same.
    """
    global _open_blocks
    check_back_end()
    with _lock:
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1


def _is_on(collections: Iterable[Any]) -> bool:
    """Whether these collections are to be optimized. Stock Dask cannot compute a gradient."""
    if is_suspended.get():
        return False
    graphs = (getattr(array.dask, "layers", ()) for array in collections if isinstance(array, Array))
    return _open_blocks > 0 or bool(dask.config.get("spores.enabled", False)) or any(map(has_variables, graphs))


def _rewrite(graph: HighLevelGraph, names: Sequence[str]) -> tuple[HighLevelGraph, set[str]]:
    # Every process that imports the package installs the hook. A worker never needs the planner.
    from ..execute import journal
    from ..execute.rewriting import Rewriting
    from ..plan.machine import current_machine
    from .checking import check_if_asked
    from .facts import Computed

    current = settings()
    rewriting = Rewriting(
        graph, names, current, current_machine(current), keep_names=True, facts=Computed(dask.compute)
    )
    journal.note(rewriting)
    rewriting.warn()
    check_if_asked(rewriting)
    return (rewriting.new_graph() if rewriting.replaced else graph), rewriting.replaced


def install() -> None:
    install_hook(_is_on, _rewrite)
    install_shortcut()
