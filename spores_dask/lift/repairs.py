"""Mends layers that stay Dask's, where stock Dask would give chunks of the wrong shape."""

from typing import Any

import scipy.sparse
import sparse
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task

from ..compat.dask_internals import as_tasks


def _on_scipy(layer: Any) -> bool:
    return (getattr(layer, "collection_annotations", None) or {}).get("chunk_type", "").startswith("scipy.sparse")


def needs_repair(graph: HighLevelGraph, name: str) -> bool:
    """SciPy's types keep two axes, or turn to another type, where indexing should drop one."""
    notes = getattr(graph.layers[name], "collection_annotations", None) or {}
    involved = (graph.layers.get(own) for own in (name, *graph.dependencies.get(name, ())))
    return len(notes.get("shape", ())) == 1 and any(map(_on_scipy, involved))


def repaired(graph: HighLevelGraph, name: str) -> MaterializedLayer:
    layer = graph.layers[name]
    keys = {key for source in (name, *graph.dependencies[name]) for key in graph.layers[source]}
    tasks = {
        key: Task(key, _as_vector, task, _on_scipy(layer)) if key[0] == name else task
        for key, task in as_tasks(layer, keys).items()
    }
    return MaterializedLayer(tasks, layer.annotations, layer.collection_annotations)


def _as_vector(chunk: Any, is_sparse: bool) -> Any:
    if not scipy.sparse.issparse(chunk):
        return chunk
    return sparse.COO.from_numpy(chunk.toarray().ravel()) if is_sparse else chunk.toarray().ravel()
