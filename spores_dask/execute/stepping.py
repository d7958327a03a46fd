"""A traced step, planned for the present workers, with its constants beside the tasks that read them."""

import dataclasses
import uuid
from collections.abc import Callable, Hashable, Sequence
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
from ..ir.sharding import Mesh, Sharding, alike, transposes
from ..lift.chunk_types import DENSE
from ..lift.layers import Layers
from ..lift.lifting import Lifted, Lifting
from ..lift.statistics import statistics
from ..lower.lowering import Lowered
from ..plan.machine import Machine
from ..plan.sharding import Sample, beside_tasks, choose_mesh, may_be_transposed, ties_of, transposed_copy, with_reach
from ..report.plan import Plan
from ..runtime.chunks import is_sparse
from ..runtime.memo import IdentityMemo
from .binding import Binding, chunk_values
from .constants import Traced, varying, with_computed
from .derived import add_derived
from .executable import Argument, Executable, persisted
from .placeholders import named_placeholder
from .residency import resident, shared
from .rewriting import Rewriting
from .sharding import pinned_to_workers, resharded, sample_of, transposed, user_chunks

_samples: IdentityMemo[Sample] = IdentityMemo()  # of layers on a cluster, where each costs a graph


class Stepper:
    """The arrays that it keeps have names of their own in the plan, and `_makers` says how each is made.

    Its axes are cut as those of the mesh that it is `like`, if they are as long. Unless the step `feeds_back`, its
    results are not the next state, and may have any shapes.
    """

    def __init__(
        self,
        traced: Traced,
        state: Sequence[Array],
        machine: Machine,
        settings: Settings,
        like: Mesh | None = None,
        feeds_back: bool = True,
    ) -> None:
        self.machine, self._mesh, self._traced, self._like = machine, Mesh(), traced, like or Mesh()
        self._models = traced.before if feeds_back else traced.after  # as which each result is sharded
        self.settings = settings._replace(dense="always")
        self._state = {tracer.name: array for tracer, array in zip(traced.before, state, strict=True)}
        self._makers: dict[str, Callable[[], Array]] = {}
        self._constants: dict[str, Array] = {}
        self._samples: dict[str, Sample] = {}
        self._held: dict[str, Array] = {}
        self._addresses: Addresses = ()
        self._largest = 0  # cells or entries of an input
        names = [array.name for array in traced.after]
        self.rewriting = Rewriting(
            traced.graph, names, self.settings, machine, adapt=self._adapted, lifter=traced.lifter
        )
        self._executable = self._sent = self._compiled()

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    def settle(self, addresses: Addresses) -> None:
        """Makes all that stays the same from one iteration to the next."""
        self._addresses, self._held = addresses, {}
        needed = [name for name in self._executable.parameters if name in self._makers]
        self._held = dict(zip(needed, map(self._made, needed), strict=True))
        if addresses:
            bindings = tuple(binding.with_jobs_sent(addresses) for binding in self._executable.bindings)
            self._sent = dataclasses.replace(self._executable, bindings=bindings)

    def release(self) -> None:
        self._held, self._sent = {}, self._executable

    def placed(self, state: Sequence[Array]) -> tuple[Array, ...]:
        with allowing_arrays(state):  # a first state is often made from NumPy arrays
            return tuple(kept([self._placed(name, array) for name, array in zip(self._state, state, strict=True)]))

    def shardings(self, state: Sequence[Array]) -> list[Sharding]:
        """Where each item of a state lies."""
        return [self._sharding(name, array) for name, array in zip(self._state, state, strict=True)]

    def result_shardings(self) -> list[Sharding]:
        """Where each result is to lie."""
        return [self._mesh.sharding(array.name, array.shape) for array in self._models]

    def results(self, state: Sequence[Array]) -> list[Array]:
        """The step's results, as lazy arrays."""
        given = (*state, *self._held.values())
        arguments = [Argument(array.name, array.dask, chunk_values(array.dask, array.name)) for array in given]
        return self._sent(arguments, self._addresses)

    def advance(self, state: Sequence[Array]) -> tuple[Array, ...]:
        made = self.results(state)
        same = dict(zip(self._state, state, strict=True))
        arrays = (same.get(old.name, new) for old, new in zip(self._traced.after, made, strict=True))
        items = zip(self._state, arrays, state, strict=True)
        placed = [new if new.chunks == old.chunks else self._placed(name, new) for name, new, old in items]
        return tuple(persisted(placed))

    def is_dense(self, at: int) -> bool:
        """Whether that item of the next state is planned to be dense."""
        result = self.rewriting.results.get(self._traced.after[at].name)
        return result is not None and not result.sparse

    def plan(self, names: dict[str, str]) -> Plan:
        rewriting, results = self.rewriting, [array.name for array in self._traced.after]
        names = names | {_held_name(name): called for name, called in names.items()}
        dependencies = self._traced.graph.dependencies
        left = {name: why for name, why in rewriting.reasons.items() if dependencies.get(name)}
        return Plan(rewriting.parts, self.machine, left, results, names, rewriting.lifting, rewriting.concerns)

    def _sharding(self, name: str, array: Array) -> Sharding:
        """The sharding of an array that takes the place of the traced one of that name."""
        return self._mesh.sharding(name, array.shape, is_sparse(meta_of(array)))

    def _chunks(self, name: str, array: Array) -> Chunks:
        return self._sharding(name, array).chunks(array.shape) if array.size else array.chunks

    def _placed(self, name: str, array: Array) -> Array:
        sharded = resharded(array, self._chunks(name, array))
        return pinned_to_workers(sharded, self._sharding(name, array), self._addresses)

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
            self._constants[name] = of_layer(layer, name, user_chunks(leaf), meta)
            if may_be_transposed(leaf, self.machine):
                draw = partial(sample_of, self._constants[name], leaf.stored, self.machine)
                self._samples[name] = (
                    _samples.get([graph.layers[name]], draw, self.machine) if self.machine.is_cluster else draw()
                )
        ties = [tie for part in lifting.parts for tie in ties_of(part.program, part.leaves, part.roots, part.outputs)]
        ties += [transposes(name, _transposed_name(_held_name(name))) for name in self._samples]
        for old, new in zip(self._models, self._traced.after, strict=True):
            ties.append(alike(old.name, new.name, old.ndim))
        self._mesh = choose_mesh(leaves, self._samples, ties, self.machine)
        if [axis.edges[-1] for axis in self._mesh.axes] == [axis.edges[-1] for axis in self._like.axes]:
            pairs = zip(self._like.axes, self._mesh.axes, strict=True)
            self._mesh = self._mesh._replace(axes=tuple(a._replace(dimensions=b.dimensions) for a, b in pairs))
        self._largest = max((leaf.stored for leaf in leaves.values()), default=0)
        return lifting._replace(parts=[self._in_loop(part) for part in lifting.parts])

    def _in_loop(self, part: Lifted) -> Lifted:
        """The program with the arrays that the loop keeps in the place of those that it was traced on."""
        leaves, inputs, copies = list(part.leaves), list(part.inputs), []
        for slot, (name, leaf) in enumerate(zip(part.leaves, part.inputs, strict=True)):
            if name in self._state:
                leaves[slot], inputs[slot] = _held_name(name), self._state_input(name, leaf)
            elif name in self._constants:
                source = self._constants[name]
                keeps_chunks = leaf.sparse or leaf.stored == self._largest or not self.machine.is_cluster
                sharding = self._mesh.sharding(name, leaf.shape, leaf.sparse)
                held = inputs[slot] = beside_tasks(leaf, sharding, self.machine, keeps_chunks)
                leaves[slot] = _held_name(name)
                self._makers[leaves[slot]] = partial(self._beside_tasks, source, leaf, held)
                if name in self._samples:
                    inputs[slot] = with_reach(held, self._samples[name], sharding, self.machine)
                    columns = self._mesh.axis((name, 1), leaf.shape[1])
                    copy = transposed_copy(leaf, self._samples[name], columns, self.machine)
                    self._makers[_transposed_name(_held_name(name))] = partial(self._transposed, name, copy)
                    copies.append((slot, copy))
        constant = frozenset(slot for slot, name in enumerate(part.leaves) if name in self._constants)
        outputs = tuple(self._state_output(name, out, part) for name, out in zip(part.roots, part.outputs, strict=True))
        loop = Loop(constant, self._mesh.renamed(dict(enumerate(part.leaves))), tuple(copies))
        return part._replace(leaves=tuple(leaves), inputs=tuple(inputs), outputs=outputs, loop=loop)

    def _state_input(self, name: str, leaf: Input) -> Input:
        start, chunks = self._state[name], self._chunks(name, self._state[name])
        if leaf.sparse and not start.dask.dependencies[start.name]:
            leaf = leaf._replace(entries=statistics(Layers(start.dask), start.name).entries or leaf.entries)
        held = beside_tasks(leaf, self._mesh.sharding(name, leaf.shape, leaf.sparse), self.machine, False)
        return held._replace(chunks=tuple(chunks[axis] for axis in leaf.axes))

    def _state_output(self, name: str, output: Output, part: Lifted) -> Output:
        pairs = zip(self._models, self._traced.after, strict=True)
        if name in part.fixed or (old := next((old for old, new in pairs if new.name == name), None)) is None:
            return output
        dense = Output(self._chunks(old.name, old), output.dtype, False, DENSE)
        return output._replace(chunks=dense.chunks) if is_sparse(meta_of(old)) else dense

    def _beside_tasks(self, source: Array, leaf: Input, held: Input) -> Array:
        array, sharding = resharded(source, user_chunks(held)), self._sharding(source.name, source)

        def pinned() -> Array:
            return kept([pinned_to_workers(array, sharding, self._addresses)])[0]

        layer = self._traced.graph.layers.get(source.name)
        if layer is not None and self.machine.holds_in_place(leaf):
            return resident(layer, current_client(), (array.chunks, sharding, self._addresses), pinned)
        if array is source and not self._addresses:
            return source
        return self._shared((source.name, array.chunks, sharding), pinned)

    def _shared(self, identity: Hashable, make: Callable[[], Array]) -> Array:
        return shared(current_client(), (identity, self._addresses), make) if self._addresses else make()

    def _transposed(self, name: str, copy: Input) -> Array:
        matrix = self._made(_held_name(name))
        source = self._sharding(name, matrix)
        target = self._mesh.sharding(_transposed_name(_held_name(name)), copy.shape, sparse=True)
        make = partial(transposed, matrix, source, copy, target, self._addresses, self.machine.threads)
        return self._shared((matrix.name, "transposed", copy.chunks, target), lambda: kept([make()])[0])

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

    def _with_further_inputs(self, binding: Binding, lowered: Lowered) -> Binding:
        once = lowered.once
        assert once is not None
        results = [f"once-{n}-{binding.token}" for n in range(len(once.outputs))]
        leaves = [
            *binding.leaves,
            *(_transposed_name(binding.leaves[slot]) for slot in once.transposed),
            *results,
        ]
        binding = binding._replace(inputs=once.inputs, leaves=leaves)
        first = binding._replace(templates=lowered.once_templates, results=results)
        self._makers |= {name: partial(self._computed_once, first, once.outputs, n) for n, name in enumerate(results)}
        return binding

    def _compiled(self) -> Executable:
        """The step as a function of the state and of the arrays that the loop keeps."""
        rewriting, reads, bindings = self.rewriting, set[str](), []
        planned: list[Lowered] = [part.lowered for part in rewriting.parts if part.lowered]
        for binding, lowered in zip(rewriting.bindings, planned, strict=True):
            binding = self._with_further_inputs(binding, lowered)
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
            held = named_placeholder(_held_name(traced.name), self._chunks(traced.name, traced), meta_of(traced))
            source = resharded(held, traced.chunks)
            aliases = {key: Alias(key, (source.name, *key[1:])) for key in flatten(traced.__dask_keys__())}
            layers |= {
                **source.dask.layers,
                traced.name: MaterializedLayer(aliases, None, declaration(layers[traced.name])),
            }
            dependencies |= {**source.dask.dependencies, traced.name: {source.name}}
        graph = rewriting.repaired_graph(HighLevelGraph(layers, dependencies))
        parameters = (*map(_held_name, self._state), *sorted(reads & self._makers.keys()))
        outputs = tuple(map(rewriting.declared, self._traced.after))
        return Executable(tuple(bindings), graph, parameters, outputs, tuple(rewriting.concerns), rewriting)


def _held_name(name: str) -> str:
    return f"held-{name}"


def _transposed_name(held_name: str) -> str:
    return f"transposed-{held_name}"
