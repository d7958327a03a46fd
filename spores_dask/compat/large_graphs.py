"""Keeps Dask's warning of a large graph, in our own calls, for graphs that are large by accident.

Data from the client's memory goes by way of the scheduler on purpose: only then can Dask restore it when a worker dies.
"""

from typing import Any

import dask
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes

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
