"""The patch that keeps Dask's warning of a large graph for graphs that are large by accident.

Data from the client's memory goes by way of the scheduler on purpose: only then can Dask restore it when a worker dies.
"""

import functools
from typing import Any

import dask
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes
from distributed import Client

_THRESHOLD = "distributed.admin.large-graph-warning-threshold"
_SLACK = 1.01  # for what pickling adds


def sent_on_purpose(layer: Any, nbytes: int) -> None:
    layer.spores_nbytes = nbytes


def bytes_on_purpose(graph: HighLevelGraph) -> int:
    return sum(getattr(layer, "spores_nbytes", 0) for layer in graph.layers.values())


def allowing(nbytes: int) -> Any:
    """A context in which a graph may be this much larger."""
    return dask.config.set(
        {_THRESHOLD: parse_bytes(dask.config.get(_THRESHOLD)) + int(nbytes * _SLACK)} if nbytes else {}
    )


def allow_data_in_graphs() -> None:
    submit = Client._graph_to_futures

    @functools.wraps(submit)
    def submitted(client: Any, *args: Any, **options: Any) -> Any:
        expression: Any = options.get("expr", args[0] if args else None)
        parts = expression.walk() if hasattr(expression, "walk") else ()
        graphs = (own for part in parts for own in part.operands if isinstance(own, HighLevelGraph))
        with allowing(sum(map(bytes_on_purpose, graphs))):
            return submit(client, *args, **options)

    Client._graph_to_futures = submitted
