"""Compiles a model's steps, and finds them again: within a fit, and in later fits on data of the same shape.

What is no array among a step's arguments is part of its program. So is a lazy X, whose expression the plan looks into.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from ..cluster.placement import of_layer
from ..compat.dask_internals import unchecked_array
from ..compat.deferred import DeferredGraph
from ..config import settings
from ..execute import journal
from ..execute.binding import ChunkValues
from ..execute.executable import Declared, Executable
from ..execute.executors import Launches, direct_threads
from ..execute.placeholders import placeholder
from ..execute.rewriting import Rewriting
from ..ir.inputs import Input
from ..lift.layers import Layers, UnsupportedError
from ..lift.statistics import statistics
from ..lower.passes import REPEATED
from ..plan.machine import Machine, current_machine
from ..runtime.chunks import to_numpy
from ..runtime.memo import IdentityMemo
from ..trace.arguments import bound

StepFunction = Callable[..., Any]
# A step on few cells runs inline if it is one job, as a list of settled calls. To give that up, each further job has to
# save many times what the scheduler takes for a task.
_FEW_CELLS, _SPLITTING = 2**18, 16


class _Compiled(NamedTuple):
    executable: Executable
    launches: Launches | None  # if it can run in this process without a graph
    is_tuple: bool


_shared: LRUCache[Any, _Compiled] = LRUCache(128)  # made from placeholders alone, so that they hold nobody's data
_lock = threading.Lock()
_data: IdentityMemo[tuple[Any, ChunkValues | None]] = IdentityMemo()


class _Kept:
    """A result in this process's memory. The next step reads its chunks, so its graph is seldom built."""

    def __init__(self, declared: Declared, blocks: ChunkValues) -> None:
        self.declared, self.blocks = declared._replace(name=f"spores-kept-{os.urandom(16).hex()}"), blocks

    def array(self) -> Array:
        return unchecked_array(DeferredGraph(self, 0, self.declared.name), *self.declared)

    def graph(self, number: int) -> HighLevelGraph:
        layer = MaterializedLayer({(self.declared.name, *index): block for index, block in self.blocks.items()})
        return of_layer(layer, *self.declared).dask

    def values(self, numbers: tuple[int, ...], joined: bool) -> None:
        return None


class DirectCall(NamedTuple):
    """A step with its arguments, all of which are in this process's memory."""

    compiled: _Compiled
    arguments: list[Any]  # the chunks of each
    threads: int

    def results(self, kept: int) -> Any:
        """The first `kept` results as Dask arrays, and the others as NumPy's."""
        executable, launches, is_tuple = self.compiled
        assert launches is not None
        journal.note(executable.origin)
        values = launches.run(self.arguments, self.threads, kept)
        for at, declared in enumerate(executable.outputs[:kept]):
            blocks = dict(zip(launches.indices[at], values[at], strict=True))
            values[at] = _Kept(declared, blocks).array()
        values[kept:] = [value if type(value) is np.ndarray else to_numpy(value) for value in values[kept:]]
        return tuple(values) if is_tuple else values[0]


class Steps:
    """The steps of one fit. Those that hold the parts of a lazy X must not outlive it."""

    def __init__(self) -> None:
        self._own: LRUCache[Any, _Compiled] = LRUCache(32)
        self._last: dict[StepFunction, tuple[list[Any], DirectCall]] = {}  # with what `_outline` says of each argument

    def repeated(self, step: StepFunction, X: Array, arguments: Sequence[Any]) -> DirectCall | None:
        """The step's last direct call with new values in its NumPy arrays, if nothing else differs."""
        outlines, last = self._last.get(step, (None, None))
        if last is None or outlines != list(map(_outline, (X, *arguments))) or direct_threads() != last.threads:
            return None
        given = arguments if is_lazy(X) else (X, *arguments)
        arrays = [value for value in given if isinstance(value, np.ndarray | Array)]
        chunks = [
            _as_one_chunk(value) if isinstance(value, np.ndarray) else known
            for value, known in zip(arrays, last.arguments, strict=True)
        ]
        return DirectCall(last.compiled, chunks, last.threads)

    def call(self, step: StepFunction, X: Array, arguments: Sequence[Any]) -> Any:
        """`step(X, *arguments)` as a `DirectCall`, or else as planned arrays. None if X is just data, and the step
        cannot be called directly."""
        has_lazy_x, threads = is_lazy(X), direct_threads()
        if not (has_lazy_x or threads):
            return None
        given = arguments if has_lazy_x else (X, *arguments)
        kinds, chunks = [], []
        for value in given:
            if isinstance(value, np.ndarray | Array):
                kind, blocks = _described(value, has_lazy_x)
                chunks.append(blocks)
            else:
                kind = type(value), value
            kinds.append(kind)
        is_in_memory = None not in chunks
        if not (has_lazy_x or is_in_memory):
            return None
        key = step, has_lazy_x and X.name, settings(), self._machine, *kinds
        known = self._own if has_lazy_x else _shared
        try:
            with _lock:
                compiled = known[key]
        except TypeError:  # an argument cannot be a key
            return None
        except KeyError:
            compiled = self._compiled(step, [X] * has_lazy_x, given, kinds)
            with _lock:
                known[key] = compiled
        if threads and is_in_memory and compiled.launches is not None:
            self._last[step] = list(map(_outline, (X, *arguments))), DirectCall(compiled, chunks, threads)
            return self._last[step][1]
        made = compiled.executable([bound(x).argument for x in given if isinstance(x, np.ndarray | Array)])
        return tuple(made) if compiled.is_tuple else made[0]

    @cached_property
    def _machine(self) -> Machine:
        return current_machine(settings())

    def _compiled(self, step: StepFunction, built_in: list[Array], given: Sequence[Any], kinds: list[Any]) -> _Compiled:
        tracers = [placeholder(value) if isinstance(value, np.ndarray | Array) else value for value in given]
        arrays = {x.name: (x, kind[0]) for x, kind in zip(tracers, kinds, strict=True) if isinstance(x, Array)}
        results, current = step(*built_in, *tracers), settings()
        outputs = results if isinstance(results, tuple) else (results,)
        known = {name: found for name, (x, leaf) in arrays.items() if (found := _statistics(x, leaf))}
        machine, cells = self._machine, sum(x.size for x in built_in) + sum(leaf.stored for leaf in known.values())
        if cells <= _FEW_CELLS and not machine.is_cluster:
            machine = machine._replace(task=_SPLITTING * machine.task)
        rewriting = Rewriting(
            HighLevelGraph.merge(*(array.dask for array in outputs)),
            [array.name for array in outputs],
            current._replace(dense="always", kernels=REPEATED if current.kernels == "auto" else current.kernels),
            machine,
            known=known,
        )
        executable = rewriting.executable(outputs, list(arrays))
        launches = None if executable.concerns else executable.launches(tuple(range(len(outputs))))
        return _Compiled(executable, launches, isinstance(results, tuple))


def is_lazy(X: Array) -> bool:
    """Whether the array is made from others, and is not just data."""
    return bool(X.dask.dependencies[X.name])


def _outline(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype
    return value.name if isinstance(value, Array) else (type(value), value)


def _as_one_chunk(values: np.ndarray) -> ChunkValues:
    return {(0,) * values.ndim: np.asarray(values)}


def _described(value: Any, has_lazy_x: bool) -> tuple[Any, ChunkValues | None]:
    """All that a plan knows of an array, and its chunks if they are in this process's memory."""
    if isinstance(value, np.ndarray):
        return ("dense", value.shape, value.dtype), _as_one_chunk(value)
    if has_lazy_x:  # the plan of a join gains from knowing that values are finite
        return _measured(value)
    if type(graph := value.dask) is DeferredGraph and type(kept := graph.source) is _Kept:
        name, chunks, meta = kept.declared
        if name == value.name and type(meta) is np.ndarray:
            return ("dense", chunks, meta.dtype), kept.blocks
    return _data.get([graph], lambda: (None, None) if is_lazy(value) else _measured(value), value.name)


def _measured(array: Array) -> tuple[Any, ChunkValues | None]:
    given = bound(array)
    return given[1:], given.argument.chunks


def _statistics(tracer: Array, leaf: Input | str | None) -> Input | None:
    """The values of a solver's dense arrays are new in each call, and are not looked at."""
    if not isinstance(leaf, str):
        return leaf
    with suppress(UnsupportedError):
        return statistics(Layers(tracer.dask), tracer.name)._replace(placement="memory")
    return None
