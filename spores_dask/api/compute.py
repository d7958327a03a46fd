"""`optimize`, `compute` and `persist`: as Dask's, with all the arrays planned together."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.array.core import Array
from dask.base import unpack_collections
from dask.highlevelgraph import HighLevelGraph

from ..cluster.connections import current_client
from ..compat.clusters import allowing, bytes_on_purpose
from ..compat.dask_internals import check_back_end, make_array, meta_of, redeclare, warn_of_expression_arrays
from ..compat.deferred import deferred_values
from ..config import settings, suspended
from ..execute import journal
from ..execute.executors import are_planned, direct_threads, joined_in_memory, run_on_scheduler
from ..execute.remedies import with_remedies
from ..execute.rewriting import Rewriting
from ..io.arrays import is_in_memory
from ..lift.statistics import Facts
from ..plan.machine import current_machine
from .checking import check_if_asked
from .facts import Computed


def optimize(*arrays: Any, traverse: bool = True) -> tuple[Any, ...]:
    """Equal arrays, with the same shape, dtype and chunks, that are cheaper to compute.

    Returns a tuple, in order. Arrays inside lists, tuples and dicts are optimized too, unless
    `traverse` is false. Anything else passes through.
    """
    collections, repack = _unpack(arrays, traverse)
    return repack(_optimized(collections, _planned(collections, {}, gathered=False)))


def compute(*arrays: Any, traverse: bool = True, **kwargs: Any) -> tuple[Any, ...]:
    """Optimizes and computes. Returns a tuple, in order. Keywords are those of `dask.compute`."""
    collections, repack = _unpack(arrays, traverse)
    if not kwargs and (values := deferred_values(collections)) is not None:
        return repack(values)
    return repack(with_remedies(partial(_compute, collections, kwargs), {}))


def persist(*arrays: Any, traverse: bool = True, **kwargs: Any) -> tuple[Any, ...]:
    """Optimizes and persists. Returns a tuple, in order. Keywords are those of `dask.persist`."""
    collections, repack = _unpack(arrays, traverse)
    return repack(with_remedies(partial(_persist, collections, kwargs), {}))


def _compute(collections: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    if are_planned(collections):
        return run_on_scheduler(collections, **options)
    if not options and all(isinstance(c, Array) and is_in_memory(c) for c in collections):
        if current_client():
            return _in_order(dask.compute, list(collections), {"scheduler": "sync"})  # no worker has anything to add
        if direct_threads() and (values := joined_in_memory(collections)) is not None:
            return values
    rewriting = _planned(collections, options, True, Computed(partial(compute, **options)))
    only_arrays = all(isinstance(collection, Array) for collection in collections)
    if rewriting and rewriting.bindings and only_arrays and not options and (threads := direct_threads()):
        launches = rewriting.executable(collections).launches(tuple(range(len(collections))))
        if launches is not None:
            return launches.run((), threads)
    optimized = _optimized(collections, rewriting)
    if are_planned(optimized):
        return run_on_scheduler(optimized, **options)
    return _in_order(dask.compute, optimized, options)


def _persist(collections: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    rewriting = _planned(collections, options, False, Computed(partial(compute, **options)))
    return _in_order(dask.persist, _optimized(collections, rewriting), options)


def rewriting_of(
    arrays: Sequence[Array], options: dict[str, Any], gathered: bool = False, facts: Facts | None = None
) -> Rewriting:
    check_back_end()
    for array in arrays:
        redeclare(array)
    current = settings()
    machine = current_machine(current, options.get("scheduler"), options.get("num_workers"))
    graph = arrays[0].dask if len(arrays) == 1 else HighLevelGraph.merge(*(array.dask for array in arrays))
    return Rewriting(graph, [array.name for array in arrays], current, machine, gathered=gathered, facts=facts)


def _unpack(arguments: tuple[Any, ...], traverse: bool) -> tuple[Sequence[Any], Callable[[Any], tuple[Any, ...]]]:
    if all(isinstance(argument, Array) for argument in arguments):
        return arguments, tuple
    if all(isinstance(argument, np.ndarray | np.generic) for argument in arguments):
        return (), lambda _: arguments
    return unpack_collections(*arguments, traverse=traverse)


def _planned(
    collections: Sequence[Any], options: dict[str, Any], gathered: bool, facts: Facts | None = None
) -> Rewriting | None:
    """The plan for the arrays among the collections, if any are to be optimized."""
    check_back_end()
    warn_of_expression_arrays(collections)
    arrays = [collection for collection in collections if isinstance(collection, Array)]
    if not arrays or not options.get("optimize_graph", True):
        return None
    rewriting = rewriting_of(arrays, options, gathered, facts)
    journal.note(rewriting)
    rewriting.warn()
    check_if_asked(rewriting)
    return rewriting


def _optimized(collections: Sequence[Any], rewriting: Rewriting | None) -> list[Any]:
    if rewriting is None or not rewriting.replaced:
        return list(collections)
    whole = rewriting.new_graph()

    def replaced(array: Array) -> Array:
        name, chunks, meta = rewriting.declared(array)
        graph = whole.cull_layers([name])
        if name != array.name:
            return make_array(graph, name, chunks, meta)
        if rewriting.replaced.isdisjoint(graph.layers):
            return array
        return make_array(graph, name, array.chunks, meta_of(array))

    return [replaced(c) if isinstance(c, Array) else c for c in collections]


def _in_order(run: Callable[..., Any], collections: list[Any], options: dict[str, Any]) -> list[Any]:
    """Applies Dask's function to the collections, and keeps their order. Dask returns mixed collections grouped by
    kind, so they are handed to it grouped already."""
    kinds = [getattr(collection, "__dask_optimize__", None) for collection in collections]
    order = sorted(range(len(collections)), key=lambda at: kinds.index(kinds[at]))
    nbytes = sum(bytes_on_purpose(collection.dask) for collection in collections if isinstance(collection, Array))
    with suspended(), allowing(nbytes):
        results = dict(zip(order, run(*(collections[at] for at in order), traverse=False, **options), strict=True))
    return [results[at] for at in range(len(collections))]
