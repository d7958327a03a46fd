"""`Executable`: what compiling gives. It is called any number of times, on any arguments of the right kind.

It names its inputs and results as the graph that it was compiled from did, but holds no keys and no tasks of its jobs.
A call gives lazy arrays. Their jobs run directly in this process where they can, and otherwise become Dask's tasks.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode

from ..cluster.placement import Addresses, kept, of_layer
from ..compat.clusters import sent_on_purpose
from ..compat.dask_internals import as_tasks, make_array, meta_of, unchecked_array
from ..compat.deferred import DeferredGraph, deferred_values
from ..config import suspended
from ..exceptions import OptimizerWarning
from ..ir.inputs import Chunks
from ..lift.layers import depth_first
from . import journal
from .binding import Binding, ChunkValues, name_token
from .executors import Launches, direct_threads, prepare_launches

if TYPE_CHECKING:
    from .rewriting import Rewriting


class Declared(NamedTuple):
    """What Dask has to know of one of the arrays that a call gives."""

    name: str
    chunks: Chunks
    meta: Any


class Argument(NamedTuple):
    """An array that an executable is called on."""

    name: str
    graph: HighLevelGraph | None  # None for an array in memory that is given by its one chunk
    chunks: ChunkValues | None = None  # if they are in this process's memory

    def add_to(self, graph: HighLevelGraph) -> None:
        if self.graph is not None:
            graph.layers.update(self.graph.layers)
            graph.dependencies.update(self.graph.dependencies)
            return
        for index, chunk in (self.chunks or {}).items():
            key = (self.name, *index)
            graph.layers[self.name] = MaterializedLayer({key: DataNode(key, chunk)})
            graph.dependencies[self.name] = set()
            sent_on_purpose(graph.layers[self.name], getattr(chunk, "nbytes", 0))


class _Layout(NamedTuple):
    """The layers that the outputs need, by what becomes of them in a call's graph."""

    constant: dict[str, set[str]]  # with their dependencies: these are shared by all calls
    copied: dict[str, tuple[dict[Any, Any], set[str]]]  # with their tasks too: these are Dask's, and get new keys
    numbers: dict[str, int]  # of all that get new names
    token: str


@dataclass(frozen=True, eq=False)
class Executable:
    bindings: tuple[Binding, ...]  # the jobs
    graph: HighLevelGraph  # the constants that they read, and the steps that are left to Dask
    parameters: tuple[str, ...]  # the layers that stand for the arguments
    outputs: tuple[Declared, ...]
    concerns: tuple[str, ...] = ()  # of which each call warns
    origin: "Rewriting | None" = field(default=None, repr=False)  # which each call notes in the journal
    _launches: dict[tuple[int, ...], Launches | None] = field(default_factory=dict, init=False, repr=False)
    _annotations: dict[int, dict[str, Any]] = field(default_factory=dict, init=False, repr=False)

    def __call__(self, arguments: Sequence[Argument], addresses: Addresses = ()) -> list[Array]:
        """The outputs as lazy arrays. With `addresses`, jobs that run side by side keep to their workers."""
        for concern in self.concerns:
            warnings.warn(concern, OptimizerWarning, stacklevel=3)
        journal.note(self.origin)
        call = _Call(self, arguments, addresses)
        in_memory = self._is_direct and all(argument.chunks is not None for argument in arguments)
        if not in_memory or dask.get_annotations() or dask.config.get("array_plugins", ()):
            return call.arrays
        names = [call.name_of(output.name) for output in self.outputs]
        return [
            unchecked_array(DeferredGraph(call, number, name), name, output.chunks, output.meta)
            for number, (name, output) in enumerate(zip(names, self.outputs, strict=True))
        ]

    def run(self, arguments: Sequence[Argument], threads: int) -> list[Any]:
        """The values of the outputs, computed in this process from arguments in its memory. They may share their
        memory with the arguments and with each other."""
        journal.note(self.origin)
        if (launches := self.launches(tuple(range(len(self.outputs))))) is not None:
            apart = len(self.outputs) if all(len(indices) == 1 for indices in launches.indices) else 0
            values = launches.run([argument.chunks for argument in arguments], threads, apart)
            return [chunk for (chunk,) in values] if apart else values
        with suspended():
            return list(dask.compute(*_Call(self, arguments, ()).arrays, scheduler="threads", num_workers=threads))

    def launches(self, numbers: tuple[int, ...]) -> Launches | None:
        """The launches that compute these outputs, or None if they need a task of Dask's."""
        if numbers not in self._launches:
            wanted = [self.outputs[number][:2] for number in numbers]
            self._launches[numbers] = prepare_launches(self.bindings, self.graph, self.parameters, wanted)
        return self._launches[numbers]

    @property
    def steps_left_to_dask(self) -> set[str]:
        """The layers that depend on the arguments, and are not planned."""
        return set(self._layout.copied)

    @cached_property
    def _is_direct(self) -> bool:
        return self.launches(tuple(range(len(self.outputs)))) is not None

    @cached_property
    def _layout(self) -> _Layout:
        graph = self.graph
        made = {name: set(binding.leaves) for binding in self.bindings for name in binding.results}
        edges = {**graph.dependencies, **made}
        needs = {name: edges[name] for name in depth_first([out.name for out in self.outputs], lambda n: [*edges[n]])}
        varying = {*self.parameters, *made}
        for name, sources in needs.items():  # each comes after its sources
            if not varying.isdisjoint(sources):
                varying.add(name)
        copied = {}
        for name in varying - made.keys() - set(self.parameters):
            keys = {key for layer in (name, *needs[name]) for key in graph.layers.get(layer, ())}
            copied[name] = as_tasks(graph.layers[name], keys), needs[name]
        constant = {name: sources for name, sources in needs.items() if name not in varying}
        renamed = sorted(varying - set(self.parameters))
        token = name_token(self.parameters, [binding.token for binding in self.bindings], renamed)
        return _Layout(constant, copied, {name: number for number, name in enumerate(renamed)}, token)


def persisted(arrays: Sequence[Array]) -> list[Array]:
    """Computes the arrays and keeps their chunks: directly if they come from one call that allows it."""
    if (values := deferred_values(arrays, joined=False)) is None:
        return kept(arrays)
    keys = (flatten(array.__dask_keys__()) for array in arrays)
    layers = (MaterializedLayer(dict(zip(*pair, strict=True))) for pair in zip(keys, values, strict=True))
    return [of_layer(layer, a.name, a.chunks, meta_of(a)) for layer, a in zip(layers, arrays, strict=True)]


class _Call:
    """An executable with its arguments."""

    def __init__(self, executable: Executable, arguments: Sequence[Argument], addresses: Addresses) -> None:
        self.executable, self.arguments, self.addresses = executable, arguments, addresses
        self.layout = executable._layout
        self.token = name_token(self.layout.token, [argument.name for argument in arguments])

    def name_of(self, layer: str) -> str:
        """The name in this call's graph of one of the executable's layers."""
        if (number := self.layout.numbers.get(layer)) is not None:
            return f"spores-result-{number}-{self.token}"
        parameters = self.executable.parameters
        return self.arguments[parameters.index(layer)].name if layer in parameters else layer

    def values(self, numbers: tuple[int, ...], joined: bool) -> list[Any] | None:
        if not (threads := direct_threads()) or (launches := self.executable.launches(numbers)) is None:
            return None
        return launches.run([argument.chunks for argument in self.arguments], threads, 0 if joined else len(numbers))

    def graph(self, number: int) -> HighLevelGraph:
        return self.arrays[number].dask

    @cached_property
    def arrays(self) -> list[Array]:
        """The outputs, with their graphs built."""
        executable, constant = self.executable, self.layout.constant
        graph = HighLevelGraph({name: executable.graph.layers[name] for name in constant}, dict(constant))
        for argument in self.arguments:
            argument.add_to(graph)
        for binding in executable.bindings:
            leaves, results = (list(map(self.name_of, names)) for names in (binding.leaves, binding.results))
            token = name_token(binding.token, self.token)
            binding._replace(token=token, leaves=leaves, results=results, addresses=self.addresses).add_to(graph)
        self._copy_layers(graph)
        return [self._array(number, graph) for number in range(len(executable.outputs))]

    def _array(self, number: int, graph: HighLevelGraph) -> Array:
        """Builds one output. Dask's constructor would take a quarter of each call, to work out the same annotations."""
        (old, chunks, meta), known = self.executable.outputs[number], self.executable._annotations
        name = self.name_of(old)
        culled, layer = graph.cull_layers([name]), graph.layers[name]
        if number in known and layer.collection_annotations is None and not dask.config.get("array_plugins", ()):
            layer.collection_annotations = dict(known[number])
            return unchecked_array(culled, name, chunks, meta)
        array = make_array(culled, name, chunks, meta)
        known[number] = dict(layer.collection_annotations)
        return array

    def _copy_layers(self, graph: HighLevelGraph) -> None:
        copied_keys = {key for tasks, _ in self.layout.copied.values() for key in tasks}

        def renamed(key: Any) -> Any:
            name, *index = key if isinstance(key, tuple) else (key,)
            if (new := self.name_of(name)) == name and key in copied_keys:
                new = f"{name}-{self.token}"
            return (new, *index) if isinstance(key, tuple) else new

        for name, (tasks, needs) in self.layout.copied.items():
            # An alias takes its new key only if that is among the substitutions.
            copies = (
                task.substitute({k: renamed(k) for k in (key, *task.dependencies)}, renamed(key))
                for key, task in tasks.items()
            )
            annotations = self.executable.graph.layers[name].annotations
            graph.layers[self.name_of(name)] = MaterializedLayer({task.key: task for task in copies}, annotations)
            graph.dependencies[self.name_of(name)] = set(map(self.name_of, needs))
