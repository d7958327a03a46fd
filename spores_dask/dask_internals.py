"""Every private name of Dask's that we use. Look here first when a new Dask release breaks something."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import dask
import numpy as np
from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.utils import typename

try:
    from dask._expr import HLGExpr, _ExprSequence
    from dask._task_spec import convert_legacy_graph
    from dask.array.core import _enforce_dtype as enforce_dtype
    from dask.array.wrap import _broadcast_trick_inner as broadcast_trick
    from dask.blockwise import _fuse_annotations as fuse_annotations
except ImportError as error:
    raise ImportError(
        f"spores_dask does not support Dask {dask.__version__} ({error}). "
        "Run `pip check` to see the versions that it needs."
    ) from error

__all__ = ["broadcast_trick", "enforce_dtype", "fuse_annotations"]

# Takes the merged graph of one call and the names of its arrays, and returns a graph with the same keys
# and the layers that it replaced.
Rewrite = Callable[[HighLevelGraph, list[str]], tuple[HighLevelGraph, set[str]]]


def check_back_end() -> None:
    if dask.array.Array is not Array:
        raise RuntimeError(
            "spores_dask does not support Dask's expression back end for arrays. "
            "Set `array.query-planning` to false before dask.array is imported."
        )


def meta_of(array: Array) -> Any:
    return array._meta


def make_array(graph: HighLevelGraph, name: str, chunks: tuple[tuple[int, ...], ...], meta: Any) -> Array:
    """An array whose meta is taken as it is. Dask would slice it, which makes sparse compile for seconds."""
    array = Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), meta.dtype))
    array._meta = meta
    graph.layers[name].collection_annotations["chunk_type"] = typename(type(meta))
    return array


def known_workers(client: Any) -> dict[str, Any]:
    """An asynchronous client cannot be asked, so it gives what it last heard."""
    info = client._scheduler_identity if client.asynchronous else client.scheduler_info(n_workers=-1)
    return info.get("workers", {})


def as_tasks(layer: Any, keys: set[Any]) -> dict[Any, Any]:
    """The layer's tasks as graph nodes, whichever way they were written. `keys` are those that they may name."""
    return convert_legacy_graph(dict(layer), keys)


def install_hook(is_on: Callable[[], bool], rewrite: Rewrite) -> None:
    """Sends the graphs of `compute` and `persist` through `rewrite`, on the client.

    Dask's own `array_optimize` would run on a cluster's scheduler, which need not have this package.
    """
    original = dask.base.collections_to_expr

    @functools.wraps(original)
    def collections_to_expr(collections: Any, optimize_graph: bool = True, **options: Any) -> Any:
        expr = original(collections, optimize_graph, **options)
        if not (optimize_graph and is_on() and isinstance(expr, _ExprSequence)):
            return expr
        return _ExprSequence(*_in_runs(_rewritten(list(expr.operands), rewrite)))

    for name in ("dask.base", "distributed.client"):  # imported later, distributed takes ours
        if name in sys.modules:
            sys.modules[name].collections_to_expr = collections_to_expr  # type: ignore[attr-defined]


def _rewritten(operands: list[Any], rewrite: Rewrite) -> list[Any]:
    names = {
        at: list(dict.fromkeys(key[0] if isinstance(key, tuple) else key for key in flatten(expr.output_keys)))
        for at, expr in enumerate(operands)
        if type(expr) is HLGExpr
    }
    names = {at: own for at, own in names.items() if all(name in operands[at].dsk.layers for name in own)}
    if not names:
        return operands
    merged = HighLevelGraph.merge(*(operands[at].dsk for at in names))
    graph, replaced = rewrite(merged, [name for own in names.values() for name in own])
    for at, own in names.items():
        if not replaced.isdisjoint(operands[at].dsk.layers):
            operands[at] = operands[at].substitute_parameters({"dsk": graph.cull_layers(own)})
    return operands


def _in_runs(operands: list[Any]) -> Iterator[Any]:
    """Dask regroups collections by their optimizer, and loses their order. So a kind that comes again
    after another gets an optimizer of its own."""
    seen = []
    for optimizer, run in itertools.groupby(operands, lambda expr: getattr(expr, "low_level_optimizer", None)):
        if optimizer is not None and optimizer in seen:
            own = functools.partial(optimizer)
            yield from (expr.substitute_parameters({"low_level_optimizer": own}) for expr in run)
        else:
            yield from run
        seen.append(optimizer)
