"""A graph that is built when it is first read, and the patch that computes its array without reading it.

Building a graph, and the passes that Dask's `compute` makes over one, take far longer than a small array's arithmetic.
"""

import contextvars
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol

import dask
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from distributed import Client, Worker

from .patching import patching, wrap_in_place


class Source(Protocol):
    """Arrays that can be had as graphs, or computed without any. Each has a number."""

    def graph(self, number: int) -> HighLevelGraph: ...

    def values(self, numbers: tuple[int, ...], joined: bool) -> list[Any] | None:
        """The arrays' values, or None if Dask has to compute them. Unless `joined`, each is its chunks, row by row."""


class DeferredGraph(HighLevelGraph):
    """The graph of the source's array that has this number and name."""

    def __init__(self, source: Source, number: int, name: str) -> None:
        self.source, self.number, self.name = source, number, name
        self.key_dependencies: dict[Any, Any] = {}

    @cached_property
    def _built(self) -> HighLevelGraph:
        # An empty context keeps the reader's annotations out of the layers.
        return contextvars.Context().run(self.source.graph, self.number)

    @cached_property
    def layers(self) -> Any:  # type: ignore[override]
        return self._built.layers

    @cached_property
    def dependencies(self) -> Any:  # type: ignore[override]
        return self._built.dependencies

    def __reduce__(self) -> tuple[Any, ...]:
        return HighLevelGraph, (self.layers, self.dependencies)


def deferred_values(collections: Sequence[Any], joined: bool = True) -> list[Any] | None:
    """The values of the collections, if they are arrays of one source that can compute them now."""
    source, numbers = None, []
    for array in collections:
        if not isinstance(array, Array) or type(graph := array.dask) is not DeferredGraph or graph.name != array.name:
            return None
        if source is not None and graph.source is not source:
            return None
        source = graph.source
        numbers.append(graph.number)
    return None if source is None else source.values(tuple(numbers), joined)


def has_default_scheduler() -> bool:
    """Whether nothing can have taken the place of Dask's threads. Dask is far slower to find that it has no client."""
    config = dask.config.config
    if config.get("scheduler") or config.get("get"):
        return False
    return not (getattr(Client, "_instances", True) or getattr(Worker, "_instances", True))


def install_shortcut() -> None:
    def compute(stock: Any, collection: Any, /, **options: Any) -> Any:
        values = None if options else deferred_values((collection,))
        return stock(collection, **options) if values is None else values[0]

    with patching("`.compute()` of a traced function's result will be slower"):
        wrap_in_place(Array.compute, compute)
