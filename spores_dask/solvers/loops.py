"""Lets a later fit skip the tracing and lifting of its loop, which can take longer than all of its iterations."""

import pickle
import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from cachetools import LRUCache
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from ..compat.dask_internals import declaration, meta_of
from ..config import settings
from ..execute.constants import Traced, with_constants_computed
from ..execute.placeholders import placeholder
from ..lift.lifting import lift
from ..trace.arguments import bound
from ..trace.steps import LoopStep
from .steps import StepFunction

# Each has the names of its constants. They are placeholders, so that it holds nobody's data.
_traces: LRUCache[Any, tuple[Traced, list[str]]] = LRUCache(32)
_lock = threading.Lock()


class ModelLoop(LoopStep):
    """A model's step, whose arguments are data in this process's memory, its transposes, or part of the program."""

    def __init__(
        self, f: StepFunction, state: Sequence[Any], args: Sequence[Any], transposes: dict[str, Array]
    ) -> None:
        """`transposes` has the data that some of the arguments are the transposes of, by their names."""
        super().__init__(f, state, args)
        self._transposes, self.is_ours = transposes, True  # which is not run again for each iteration
        arrays = (transposes.get(value.name, value) for value in args if isinstance(value, Array))
        self._data = {array.name: bound(array) for array in arrays}

    def trace(self, state: Sequence[Array]) -> Traced:
        kinds = [(array.chunks, array.dtype, type(meta_of(array))) for array in state]
        key = self.f, settings(), *kinds, *map(self._kind, self._args)
        with _lock:
            known = _traces.get(key)
        traced, names = known = known or self._on_placeholders(state)
        with _lock:
            _traces[key] = known
        layers = dict(traced.graph.layers)
        for name, given in zip(names, self._data.values(), strict=True):
            chunks = {(name, *index): chunk for index, chunk in (given.argument.chunks or {}).items()}
            if name in layers:
                layers[name] = MaterializedLayer(chunks, None, dict(declaration(layers[name])))
        return traced._replace(graph=HighLevelGraph(layers, dict(traced.graph.dependencies)))

    def _kind(self, value: Any) -> Any:
        if not isinstance(value, Array):
            return pickle.dumps(value)
        name = self._transposes.get(value.name, value).name
        return name == value.name, list(self._data).index(name), self._data[name][1:]

    def _on_placeholders(self, state: Sequence[Array]) -> tuple[Traced, list[str]]:
        tracers: dict[str, Array] = {}

        def stand_in(value: Array) -> Array:
            if (source := self._transposes.get(value.name)) is not None:
                return stand_in(source).T
            return tracers.setdefault(value.name, placeholder(value))

        args = [stand_in(value) if isinstance(value, Array) else value for value in self._args]
        traced = LoopStep(self.f, state, args).trace(state)
        graph = with_constants_computed(traced._replace(before=(*traced.before, *tracers.values()))).graph
        known = {tracers[name].name: given.statistics for name, given in self._data.items() if given.statistics}
        lifter = cache(partial(lift, graph, [array.name for array in traced.after], (), known))
        return traced._replace(graph=graph, lifter=lifter), [tracer.name for tracer in tracers.values()]


def is_part_of_program(value: Any) -> bool:
    """Whether the value is a plain number or text, None, or a tuple of such."""
    if type(value) is tuple:
        return all(map(is_part_of_program, value))
    return value is None or isinstance(value, int | float | str | np.number | np.bool_)
