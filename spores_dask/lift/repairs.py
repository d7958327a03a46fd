"""Mends layers that stay Dask's, where stock Dask would give chunks of the wrong shape."""

from typing import Any

import scipy.sparse
import sparse
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task

from ..dask_internals import as_tasks


def needs_repair(layer: Any) -> bool:
    """SciPy's types keep two axes, or turn to another type, where indexing should drop one."""
    notes = getattr(layer, "collection_annotations", None) or {}
    return notes.get("chunk_type", "").startswith("scipy.sparse") and len(notes.get("shape", ())) == 1


def repaired(graph: HighLevelGraph, name: str) -> MaterializedLayer:
    layer = graph.layers[name]
    keys = {key for source in (name, *graph.dependencies[name]) for key in graph.layers[source]}
    tasks = {
        key: Task(key, _as_vector, task) if key[0] == name else task for key, task in as_tasks(layer, keys).items()
    }
    return MaterializedLayer(tasks, layer.annotations, layer.collection_annotations)


def _as_vector(chunk: Any) -> Any:
    return sparse.COO.from_numpy(chunk.toarray().ravel()) if scipy.sparse.issparse(chunk) else chunk
