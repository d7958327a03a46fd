"""Every private name of Dask's that we use. Look here first when a new Dask release breaks something."""

from collections.abc import Callable
from typing import Any

import dask
import numpy as np
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.utils import typename

try:
    from dask._expr import HLGExpr, HLGFinalizeCompute, _ExprSequence
    from dask.array.core import _enforce_dtype as enforce_dtype
    from dask.array.wrap import _broadcast_trick_inner as broadcast_trick
    from dask.blockwise import _fuse_annotations as fuse_annotations
except ImportError as error:
    raise ImportError(
        f"spores_dask does not support Dask {dask.__version__} ({error}). "
        "Run `pip check` to see the versions that it needs."
    ) from error

__all__ = ["broadcast_trick", "enforce_dtype", "fuse_annotations"]

# Takes the merged graph of one call and the names of its arrays, and returns a graph with the same keys.
Rewrite = Callable[[HighLevelGraph, list[str]], HighLevelGraph]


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


def install_hook(is_on: Callable[[], bool], rewrite: Rewrite) -> Callable[[], None]:
    """Sends the graphs of `compute` and `persist` through `rewrite`, on the client. Returns the undoing."""
    original = _ExprSequence._simplify_down

    def simplify_down(sequence: Any) -> Any:
        if is_on() and (operands := _rewritten(sequence.operands, rewrite)) is not None:
            changed = _ExprSequence(*operands)
            return original(changed) or changed
        return original(sequence)

    def remove() -> None:
        _ExprSequence._simplify_down = original

    _ExprSequence._simplify_down = simplify_down
    return remove


def _rewritten(operands: list[Any], rewrite: Rewrite) -> list[Any] | None:
    inner = [operand.dsk if isinstance(operand, HLGFinalizeCompute) else operand for operand in operands]
    # No optimizer means `optimize_graph=False`.
    chosen = {
        at: expr
        for at, expr in enumerate(inner)
        if type(expr) is HLGExpr and expr.low_level_optimizer and not hasattr(expr.dsk, "rewritten")
    }
    if not chosen:
        return None
    names = {at: list(dict.fromkeys(map(_layer_of, dask.core.flatten(e.output_keys)))) for at, e in chosen.items()}
    merged = HighLevelGraph.merge(*(expr.dsk for expr in chosen.values()))
    if not all(name in merged.layers for own in names.values() for name in own):
        return None
    graph = rewrite(merged, [name for own in names.values() for name in own])
    if graph is merged:
        return None
    operands = list(operands)
    for at, expr in chosen.items():
        own = graph.cull_layers(names[at])
        own.rewritten = True
        fresh = HLGExpr(
            dsk=own,
            low_level_optimizer=expr.low_level_optimizer,
            output_keys=expr.output_keys,
            postcompute=expr.postcompute,
        )
        operands[at] = fresh if operands[at] is expr else fresh.finalize_compute()
    return operands


def _layer_of(key: Any) -> Any:
    return key[0] if isinstance(key, tuple) else key
