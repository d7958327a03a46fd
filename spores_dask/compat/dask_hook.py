"""The patch that sends the graphs of Dask's own `compute` and `persist` through the optimizer."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph

from .dask_internals import (
    ExprSequence,
    HLGExpr,
    check_back_end,
    collections_to_expr,
    redeclare,
    warn_of_expression_arrays,
    why_unsupported,
)
from .patching import patching, wrap_in_place

# Takes the merged graph of one call and the names of its arrays, and returns a graph with the same keys
# and the layers that it replaced.
GraphRewrite = Callable[[HighLevelGraph, list[str]], tuple[HighLevelGraph, set[str]]]


def install_hook(is_on: Callable[[Iterable[Any]], bool], rewrite: GraphRewrite) -> None:
    """Rewrites on the client. Dask's own `array_optimize` would run on a cluster's scheduler, which need not
    have this package."""
    if why_unsupported():
        if is_on(()):
            check_back_end()
        return

    def optimizing(stock: Any, collections: Any, optimize_graph: bool = True, **options: Any) -> Any:
        expr = stock(collections, optimize_graph, **options)
        if not (optimize_graph and isinstance(expr, ExprSequence) and is_on(collections)):
            return expr
        warn_of_expression_arrays(collections)
        for collection in collections:
            if isinstance(collection, Array):
                redeclare(collection)
        return ExprSequence(*_in_runs(_rewritten(list(expr.operands), rewrite)))

    with patching("`enabled()` will optimize nothing"):
        wrap_in_place(collections_to_expr, optimizing)


def _rewritten(operands: list[Any], rewrite: GraphRewrite) -> list[Any]:
    names = {
        at: list(dict.fromkeys(key[0] if isinstance(key, tuple) else key for key in flatten(expr.output_keys)))
        for at, expr in enumerate(operands)
        if type(expr) is HLGExpr
    }
    names = {at: wanted for at, wanted in names.items() if all(name in operands[at].dsk.layers for name in wanted)}
    if not names:
        return operands
    merged = HighLevelGraph.merge(*(operands[at].dsk for at in names))
    graph, replaced = rewrite(merged, [name for wanted in names.values() for name in wanted])
    for at, wanted in names.items():
        if not replaced.isdisjoint(operands[at].dsk.layers):
            operands[at] = operands[at].substitute_parameters({"dsk": graph.cull_layers(wanted)})
    return operands


def _in_runs(operands: list[Any]) -> Iterator[Any]:
    """Yields the expressions in runs that keep their order. Dask regroups collections by their optimizer, and loses
    their order. So a kind that comes again after another gets an optimizer of its own."""
    seen = []
    for optimizer, run in itertools.groupby(operands, lambda expr: getattr(expr, "low_level_optimizer", None)):
        if optimizer is not None and optimizer in seen:
            run_optimizer = functools.partial(optimizer)
            yield from (expr.substitute_parameters({"low_level_optimizer": run_optimizer}) for expr in run)
        else:
            yield from run
        seen.append(optimizer)
