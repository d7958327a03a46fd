"""Computes the few things that a plan has to know first, when the arrays are about to be computed anyway."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import dask
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from ..cluster.connections import any_client
from ..compat.dask_internals import declaration, unchecked_array
from ..config import settings
from ..ir.inputs import Chunks
from ..lift.layers import Layers
from ..lift.statistics import Bounds, Facts, bounds_of_chunk, joined_bounds
from ..runtime.chunks import to_numpy


class Computed(Facts):
    def __init__(self, compute: Callable[..., tuple[Any, ...]]) -> None:
        self._compute = compute
        self._values: dict[str, np.ndarray] = {}

    def values(self, layers: Layers, name: str) -> np.ndarray | None:
        if (known := self._values.get(name, super().values(layers, name))) is not None or not _can_wait():
            return known
        self._values[name] = to_numpy(self._compute(_array(layers, name))[0]).ravel()
        return self._values[name]

    def chunks(self, layers: Layers, names: Sequence[str]) -> dict[str, Chunks]:
        if not _can_wait():
            return {}
        blocks = [_array(layers, name).to_delayed(optimize_graph=False) for name in names]
        shapes = self._compute(*([dask.delayed(attrgetter("shape"))(block) for block in grid.flat] for grid in blocks))
        return {
            name: _chunks(np.reshape(dims, (*layers.grid(name), -1))) for name, dims in zip(names, shapes, strict=True)
        }

    def fill_value(self, layers: Layers, name: str) -> Any:
        if settings().speculate or not _can_wait():
            return None
        first = _array(layers, name).to_delayed(optimize_graph=False).flat[0]
        return self._compute(dask.delayed(getattr)(first, "fill_value", 0))[0]

    def bounds(self, layers: Layers, name: str) -> Bounds | None:
        if (known := super().bounds(layers, name)) is not None or not _can_wait():
            return known
        blocks = _array(layers, name).to_delayed(optimize_graph=False)
        return joined_bounds(self._compute(*map(dask.delayed(bounds_of_chunk), blocks.flat)))


def _can_wait() -> bool:
    return (client := any_client(None)) is None or not client.asynchronous


def _array(layers: Layers, name: str) -> Any:
    notes, graph = declaration(layers.layers[name]), HighLevelGraph(layers.layers, layers.dependencies)
    chunks: Any = tuple(sizes or (np.nan,) * n for sizes, n in zip(layers.sizes(name), layers.grid(name), strict=True))
    return unchecked_array(graph.cull_layers([name]), name, chunks, np.empty((0,) * len(chunks), notes["dtype"]))


def _chunks(shapes: np.ndarray) -> Chunks:
    """An array's chunks, from the shape of each block."""
    along = (np.moveaxis(shapes[..., axis], axis, 0) for axis in range(shapes.ndim - 1))
    return tuple(tuple(sizes.reshape(len(sizes), -1)[:, 0].tolist()) for sizes in along)
