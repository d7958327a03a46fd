"""A traced step, planned for the present workers, with its constants beside the tasks that read them."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial

from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from ..cluster.connections import current_client
from ..cluster.placement import Addresses, kept, of_layer
from ..compat.clusters import allowing_arrays
from ..compat.dask_internals import Alias, declaration, make_array, meta_of
from ..config import Settings
from ..io.arrays import empty_meta
from ..ir.inputs import Chunks, Input, Output
from ..ir.loops import Loop
from ..lift.chunk_types import DENSE
from ..lift.layers import Layers
from ..lift.lifting import Lifted, Lifting
from ..lift.statistics import statistics
from ..lower.lowering import Lowered, Once
from ..plan.machine import Machine
from ..report.plan import Plan
from ..runtime.chunks import is_sparse
from . import sharding
from .binding import Binding, chunk_values
from .constants import Traced, varying, with_computed
from .derived import add_derived
from .executable import Argument, Executable, persisted
from .placeholders import named_placeholder
from .residency import held_copy
from .rewriting import Rewriting

_WORTH_TRANSPOSING = 0.1  # of a task's overhead: a quicker pass over a matrix gains nothing from a transposed copy


class Stepper:
    """The arrays that it keeps have names of their own in the plan, and `_makers` says how each is made."""

    def __init__(self, traced: Traced, state: Sequence[Array], machine: Machine, settings: Settings) -> None:
        self.machine, self.loop, self._traced = machine, Loop(frozenset(), ()), traced
        self.settings = settings._replace(dense="always")
        self._state = {tracer.name: array for tracer, array in zip(traced.before, state, strict=True)}
        self._makers: dict[str, Callable[[], Array]] = {}
        self._constants: dict[str, Array] = {}
        self._samples: dict[str, sharding.Sample] = {}
        self._other_orientation: dict[str, str] = {}  # for a held matrix, the name of its other orientation
        self._held: dict[str, Array] = {}
        self._addresses: Addresses = ()
        self._largest = 0  # cells or entries of an input
        names = [array.name for array in traced.after]
        self.rewriting = Rewriting(traced.graph, names, self.settings, machine, adapt=self._adapted)
        self._executable = self._compiled()

    def settle(self, addresses: Addresses) -> None:
        """Makes all that stays the same from one iteration to the next."""
        self._addresses, self._held = addresses, {}
        needed = [name for name in self._executable.parameters if name in self._makers]
        self._held = dict(zip(needed, map(self._made, needed), strict=True))

    def release(self) -> None:
        self._held = {}

    def placed(self, state: Sequence[Array]) -> tuple[Array, ...]:
        with allowing_arrays(state):  # a first state is often made from NumPy arrays
            return tuple(kept([self._pinned(self._sharded(array)) for array in state]))

    def advance(self, state: Sequence[Array]) -> tuple[Array, ...]:
        given = (*state, *self._held.values())
        arguments = [Argument(array.name, array.dask, chunk_values(array.dask, array.name)) for array in given]
        made = self._executable(arguments, self._addresses)
        same = dict(zip(self._state, state, strict=True))
        arrays = (same.get(old.name, new) for old, new in zip(self._traced.after, made, strict=True))
        pairs = zip(arrays, state, strict=True)
        return tuple(
            persisted([new if new.chunks == old.chunks else self._pinned(self._sharded(new)) for new, old in pairs])
        )

    def is_dense(self, at: int) -> bool:
        """Whether that item of the next state is planned to be dense."""
        result = self.rewriting.results.get(self._traced.after[at].name)
        return result is not None and not result.sparse

    def plan(self, names: dict[str, str]) -> Plan:
        rewriting, results = self.rewriting, [array.name for array in self._traced.after]
        names = names | {
            _held_name(name, is_transposed): called + "'" * is_transposed
            for name, called in names.items()
            for is_transposed in (False, True)
        }
        dependencies = self._traced.graph.dependencies
        left = {name: why for name, why in rewriting.reasons.items() if dependencies.get(name)}
        return Plan(rewriting.parts, self.machine, left, results, names, rewriting.lifting, rewriting.concerns)

    def _sharded(self, array: Array) -> Array:
        return sharding.resharded(array, self._chunks(array))

    def _chunks(self, array: Array) -> Chunks:
        return self.loop.chunks(array.shape, is_sparse(meta_of(array))) if array.size else array.chunks

    def _pinned(self, array: Array) -> Array:
        return sharding.pinned_to_workers(array, self.loop, self._addresses, is_sparse(meta_of(array)))

    def _made(self, name: str) -> Array:
        if name not in self._held:
            self._held[name] = self._makers[name]()
        return self._held[name]

    def _adapted(self, lifting: Lifting) -> Lifting:
        graph = HighLevelGraph(dict(self._traced.graph.layers), dict(self._traced.graph.dependencies))
        for part in lifting.parts:
            add_derived(graph, part.derived)
        changing = varying(graph, [*self._state, *(name for part in lifting.parts for name in part.roots)])
        leaves = {
            name: leaf
            for part in lifting.parts
            for name, leaf in zip(part.leaves, part.inputs, strict=True)
            if (name in self._state or name not in changing) and not leaf.pattern_only
        }
        graph = with_computed(graph, constant := [name for name in leaves if name not in self._state])
        for name in constant:
            leaf, layer = leaves[name], MaterializedLayer(graph.layers[name].mapping)
            meta = empty_meta(leaf.ndim, declaration(graph.layers[name]).get("dtype", leaf.dtype), leaf.sparse)
            self._constants[name] = of_layer(layer, name, sharding.user_chunks(leaf), meta)
            is_matrix = leaf.sparse and leaf.ndim == len(leaf.axes) == 2 and leaf.fill is None
            if is_matrix and leaf.stored * self.machine.entry > _WORTH_TRANSPOSING * self.machine.task:
                self._samples[name] = sharding.sample_of(self._constants[name], leaf.stored, self.machine)
        if leaves:
            anchor = max(leaves, key=lambda name: (name in self._samples, leaves[name].stored))
            sample = self._samples.get(anchor, sharding.NO_ENTRIES)
            self.loop = Loop(
                frozenset(), sharding.choose_axes(leaves[anchor], sample, [*leaves.values()], self.machine)
            )
            self._largest = max(leaf.stored for leaf in leaves.values())
        return lifting._replace(parts=[self._in_loop(part) for part in lifting.parts])

    def _in_loop(self, part: Lifted) -> Lifted:
        """The program with the arrays that the loop keeps in the place of those that it was traced on."""
        leaves, inputs, transposed = list(part.leaves), list(part.inputs), []
        for slot, (name, leaf) in enumerate(zip(part.leaves, part.inputs, strict=True)):
            if name in self._state:
                leaves[slot], inputs[slot] = _held_name(name), self._state_input(name, leaf)
            elif name in self._constants:
                source = self._constants[name]
                keeps_chunks = leaf.sparse or leaf.stored == self._largest or not self.machine.is_cluster
                held = inputs[slot] = sharding.beside_tasks(leaf, self.loop, self.machine, keeps_chunks)
                leaves[slot] = _held_name(name)
                self._makers[leaves[slot]] = partial(self._beside_tasks, source, leaf, held)
                if name in self._samples:
                    copy = sharding.transposed_copy(leaf, self._samples[name], self.loop, self.machine)
                    other = _held_name(name, transposed=True)
                    self._makers[other] = partial(self._transposed, leaves[slot], copy)
                    self._other_orientation |= {leaves[slot]: other}
                    transposed.append((slot, copy))
        constant = frozenset(slot for slot, name in enumerate(part.leaves) if name in self._constants)
        outputs = tuple(self._state_output(name, out, part) for name, out in zip(part.roots, part.outputs, strict=True))
        loop = self.loop._replace(constant=constant, transposed=tuple(transposed))
        return part._replace(leaves=tuple(leaves), inputs=tuple(inputs), outputs=outputs, loop=loop)

    def _state_input(self, name: str, leaf: Input) -> Input:
        start, chunks = self._state[name], self._chunks(self._state[name])
        if leaf.sparse and not start.dask.dependencies[start.name]:
            leaf = leaf._replace(entries=statistics(Layers(start.dask), start.name).entries or leaf.entries)
        held = sharding.beside_tasks(leaf, self.loop, self.machine, False)
        return held._replace(chunks=tuple(chunks[axis] for axis in leaf.axes))

    def _state_output(self, name: str, output: Output, part: Lifted) -> Output:
        pairs = zip(self._traced.before, self._traced.after, strict=True)
        if name in part.fixed or (old := next((old for old, new in pairs if new.name == name), None)) is None:
            return output
        dense = Output(self._chunks(old), output.dtype, False, DENSE)
        return output._replace(chunks=dense.chunks) if is_sparse(meta_of(old)) else dense

    def _beside_tasks(self, source: Array, leaf: Input, held: Input) -> Array:
        array, layer = (
            sharding.resharded(source, sharding.user_chunks(held)),
            self._traced.graph.layers.get(source.name),
        )
        if layer is not None and self.machine.holds_in_place(leaf):
            how = array.chunks, self.loop.axes, self._addresses
            return held_copy(layer, current_client(), how, lambda: kept([self._pinned(array)])[0])
        return kept([self._pinned(array)])[0] if self._addresses or array is not source else source

    def _transposed(self, name: str, copy: Input) -> Array:
        return kept([sharding.transposed(self._made(name), copy, self.loop, self._addresses, self.machine.threads)])[0]

    def _computed_once(self, binding: Binding, outputs: Sequence[Output], at: int) -> Array:
        """One of a program's constant values. All of a program's constant values are made together."""
        reads = {binding.leaves[slot] for template in binding.templates for slot, _ in template.chunks}
        sources = {name: self._made(name) for name in reads}
        graph, token = HighLevelGraph.merge(*(source.dask for source in sources.values())), uuid.uuid4().hex
        names = [f"spores-once-{n}-{token}" for n in range(len(outputs))]
        leaves = [sources[name].name if name in reads else name for name in binding.leaves]
        inputs = [
            leaf if name in reads else leaf._replace(placement="lazy")
            for name, leaf in zip(binding.leaves, binding.inputs, strict=True)
        ]
        binding._replace(token=token, inputs=inputs, leaves=leaves, results=names, addresses=self._addresses).add_to(
            graph
        )
        arrays = [
            make_array(graph, name, output.chunks, empty_meta(len(output.chunks), output.dtype, bool(output.sparse)))
            for name, output in zip(names, outputs, strict=True)
        ]
        self._held |= dict(zip(binding.results, kept(arrays), strict=True))
        return self._held[binding.results[at]]

    def _with_further_inputs(self, binding: Binding, once: Once) -> Binding:
        results = [f"once-{n}-{binding.token}" for n in range(len(once.outputs))]
        leaves = [
            *binding.leaves,
            *(self._other_orientation[binding.leaves[slot]] for slot in once.transposed),
            *results,
        ]
        binding = binding._replace(inputs=once.inputs, leaves=leaves)
        first = binding._replace(templates=once.templates, results=results)
        self._makers |= {name: partial(self._computed_once, first, once.outputs, n) for n, name in enumerate(results)}
        return binding

    def _compiled(self) -> Executable:
        """The step as a function of the state and of the arrays that the loop keeps."""
        rewriting, reads, bindings = self.rewriting, set[str](), []
        planned: list[Lowered] = [part.lowered for part in rewriting.parts if part.lowered]
        for binding, lowered in zip(rewriting.bindings, planned, strict=True):
            assert lowered.once is not None
            binding = self._with_further_inputs(binding, lowered.once)
            slots = {slot for template in binding.templates for slot, _ in template.chunks}
            inputs = [
                leaf if slot in slots else leaf._replace(placement="lazy") for slot, leaf in enumerate(binding.inputs)
            ]
            bindings.append(binding._replace(inputs=inputs))
            reads.update(binding.leaves[slot] for slot in slots)
        layers, dependencies = dict(rewriting.graph.layers), dict(rewriting.graph.dependencies)
        layers |= {name: MaterializedLayer({}) for name in self._makers}
        dependencies |= {name: set() for name in self._makers}
        for (
            traced
        ) in self._traced.before:  # steps that stay Dask's read the state in the chunks that they were traced on
            held = named_placeholder(_held_name(traced.name), self._chunks(traced), meta_of(traced))
            source = sharding.resharded(held, traced.chunks)
            aliases = {key: Alias(key, (source.name, *key[1:])) for key in flatten(traced.__dask_keys__())}
            layers |= {
                **source.dask.layers,
                traced.name: MaterializedLayer(aliases, None, declaration(layers[traced.name])),
            }
            dependencies |= {**source.dask.dependencies, traced.name: {source.name}}
        graph = rewriting.repaired_graph(HighLevelGraph(layers, dependencies))
        parameters = (*map(_held_name, self._state), *sorted(reads & self._makers.keys()))
        outputs = tuple(map(rewriting.declared, self._traced.after))
        return Executable(tuple(bindings), graph, parameters, outputs, tuple(rewriting.concerns))


def _held_name(name: str, transposed: bool = False) -> str:
    return f"{'transposed' if transposed else 'held'}-{name}"
