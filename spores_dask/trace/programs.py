"""`Program`: all tapes of one structure, with their plans. Only a new one is replayed on Dask arrays for the lifter."""

import math
import operator
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import dask
import numpy as np
from cachetools import LRUCache
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph

from ..api.compute import compute
from ..compat.array_patches import assigning
from ..compat.dask_internals import meta_of, snapshot
from ..config import Settings, settings, suspended
from ..exceptions import AccuracyError
from ..execute.executable import Executable
from ..execute.placeholders import placeholder_of, with_placeholders_apart
from ..execute.rewriting import Rewriting
from ..io.arrays import as_csr, asarray, empty_meta
from ..lift.lifting import Lifting
from ..lower.passes import REPEATED
from ..plan.machine import Machine, current_machine
from ..runtime.chunks import is_sparse, to_numpy
from ..runtime.memo import IdentityMemo
from .arguments import Bound, bound, bound_in_place, is_worth_fusing, with_own_chunks
from .assignments import assigned
from .bounds import ArgumentFacts, Asked, still_hold
from .checks import guarded
from .hazards import checked_leaves, hazards, is_finite
from .operations import Operation, quietly
from .races import Race
from .specs import memory_of
from .spellings import INSTEAD
from .tape import Node, Tape, in_order, running, structure_of

_KEPT = 64  # programs for each function, and plans for each program
_LEAST_SECONDS = 5e-4  # NumPy and SciPy are left to run what takes them less
_REMEMBERED_CELLS = 2**18  # a larger leaf is not checked again for each program of a call
VAST_CELLS = 2**25  # a dense value that is this large, and larger than the inputs, is never built just to time it


def replayed(nodes: Sequence[Node], arrays: dict[Node, Any]) -> None:
    """Adds each pending node to `arrays`, as Dask would build it from those of its operands."""
    tokens, converted = (running.set(None), assigning.set(assigned)), dict[Node, Array]()
    try:
        with suspended():
            for node in nodes:
                if node not in arrays:
                    assert node.operation is not None
                    arrays[node] = node.operation.on_dask(_operands(node, node.operation, arrays, converted))
    finally:
        running.reset(tokens[0])
        assigning.reset(tokens[1])


def _operands(node: Node, operation: Operation, arrays: dict[Node, Any], converted: dict[Node, Array]) -> list[Any]:
    takes_positions, given = operation.function is operator.getitem or operation.function in INSTEAD, []
    for at, (operand, known) in enumerate(zip(node.operands, operation.specs, strict=True)):
        value = arrays[operand]
        if isinstance(value, np.ndarray) and not (at and takes_positions):
            value = converted[operand] = converted[operand] if operand in converted else asarray(value)
        elif known.kind in (int, float) and isinstance(value, Array):  # Python's numbers take the dtype of the arrays
            specs = operation.specs[operation.function.__name__ == "where" :]
            dtype = np.result_type(*(s.kind(0) if s.kind in (int, float) else s.dtype for s in specs))
            value = value if dtype == value.dtype else value.astype(dtype)
        given.append(value)
    return given


def as_dask(node: Node) -> Array:
    """The node as an expression of the actual arrays, which is not planned yet."""
    nodes = list(in_order([node]))
    arrays = {x: x.array for x in nodes if x.array is not None}
    arrays |= {leaf: detached(leaf) for leaf in nodes if leaf.operation is None and leaf not in arrays}
    replayed(nodes, arrays)
    for made, array in arrays.items():
        made.array = array
    return snapshot(arrays[node] if isinstance(arrays[node], Array) else asarray(arrays[node]))


def detached(leaf: Node) -> Any:
    """A leaf's value as an operand of Dask's, which later changes do not reach. What may be an index stays NumPy's."""
    if leaf.is_remote or leaf.spec.is_number:
        return leaf.value
    if leaf.spec.is_sparse:
        return asarray(leaf.value)
    values = np.asarray(leaf.value) if leaf.is_private else np.array(leaf.value)
    return values if values.dtype.kind in "biu" else asarray(values)


def token_of(leaf: Node) -> Any:
    """What tells the value of a constant from others."""
    if leaf.spec.is_number:
        return leaf.value
    if leaf.is_remote:
        return leaf.value.name
    return leaf.value.tobytes() if isinstance(leaf.value, np.ndarray) else None


class Run(NamedTuple):
    """A plan with its arguments."""

    executable: Executable
    slots: list[Node]
    inputs: list[Bound]
    has_only_numbers_built_in: bool
    rests_on_bounds: bool  # of its arguments' values, which each call has to look at


class Program:
    """Numbers, positions and Dask arrays that the function finds itself are constants, until a call brings others."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.leaves = [at for at, node in enumerate(nodes) if node.operation is None]
        self._tokens: dict[int, Any] = {}  # the last of each constant, by its position
        self._varying: set[int] = set()
        self._executables: LRUCache[Any, tuple[Executable, Asked]] = LRUCache(_KEPT)
        self._lock = (
            threading.Lock()
        )  # guards the cache alone. Planning may wait for a cluster, whose tasks call again.
        self._with_arguments: IdentityMemo[Any] = IdentityMemo()  # the plans that have a lazy argument in them
        self.race, self.has_failed = Race(), False  # in memory

    def executable(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Node],
        bind: Callable[[Node], Bound],
        machine: Machine | None = None,
    ) -> Run:
        """The plan for these leaves, and its arguments. With a machine, it is for values in this process."""
        constants, slots, owners, is_kept = [], [], [], True
        for at in self.leaves:
            leaf = nodes[at]
            if leaf.is_remote and is_worth_fusing(leaf.value):
                # The plan holds the expression's data, so it must not outlive an argument, or pile up.
                constants.append((at, token := token_of(leaf)))
                owners += [] if leaf.is_constant else [leaf.value.dask]
                is_kept &= not leaf.is_constant or self._tokens.setdefault(at, token) == token
                continue
            if leaf.is_constant and at not in self._varying and (machine is None or leaf.spec.is_number):
                if self._tokens.setdefault(at, token := token_of(leaf)) == token:
                    constants.append((at, token))
                    continue
                self._varying.add(at)
            slots.append(leaf)
        inputs, current, in_memory = list(map(bind, slots)), settings(), machine is not None
        machine = machine or current_machine(current)
        key = *constants, *[given[1:] for given in inputs], current, machine, in_memory
        kept = {} if not is_kept else self._with_arguments.get(owners, dict) if owners else self._executables
        with self._lock:
            executable, asked = kept.get(key, (None, {}))
        if executable is None or (asked and not still_hold(asked, [given.argument for given in inputs])):
            by_slot = dict(zip(slots, inputs, strict=True))
            executable, asked = _compiled(nodes, outputs, by_slot, current, machine, in_memory)
            with self._lock:
                kept[key] = executable, asked
        return Run(executable, slots, inputs, all(nodes[at].spec.is_number for at, _ in constants), bool(asked))


def _compiled(
    nodes: Sequence[Node],
    outputs: Sequence[Node],
    slots: dict[Node, Bound],
    current: Settings,
    machine: Machine,
    in_memory: bool,
) -> tuple[Executable, Asked]:
    arrays = {leaf: placeholder_of(given.chunks, _meta(leaf, given)) for leaf, given in slots.items()}
    parameters = [array.name for array in arrays.values()]
    known = {name: x.statistics for name, x in zip(parameters, slots.values(), strict=True) if x.statistics is not None}
    arrays |= {leaf: detached(leaf) for leaf in nodes if leaf.operation is None and leaf not in slots}
    with quietly() if in_memory else nullcontext():
        replayed(nodes, arrays)
    results = [asarray(arrays[node]) if not isinstance(arrays[node], Array) else arrays[node] for node in outputs]
    results += hazards(nodes, arrays) if in_memory else []
    graph = guarded(with_placeholders_apart(HighLevelGraph.merge(*(array.dask for array in results))))
    always = current._replace(dense="always", kernels=REPEATED if current.kernels == "auto" else current.kernels)
    names, facts = [array.name for array in results], ArgumentFacts(parameters, [x.argument for x in slots.values()])
    dense = {name for name, node in zip(names, outputs, strict=False) if in_memory and not node.spec.is_sparse}
    adapt = partial(_with_dense_results, dense)
    rewriting = Rewriting(graph, names, always, machine, gathered=in_memory, known=known, facts=facts, adapt=adapt)
    return rewriting.executable(results, parameters), facts.asked


def _with_dense_results(names: set[str], lifting: Lifting) -> Lifting:
    """After `toarray`, a plan is to write into the array at once, and not to list the entries first."""
    parts = []
    for part in lifting.parts:
        pairs = zip(part.roots, part.outputs, strict=True)
        parts.append(part._replace(outputs=tuple(x._replace(sparse=False) if n in names else x for n, x in pairs)))
    return lifting._replace(parts=parts)


def _meta(leaf: Node, given: Bound) -> Any:
    if leaf.is_remote and type(meta := meta_of(leaf.value)) is given.chunk_type:
        return meta
    return empty_meta(len(given.chunks), given.dtype, not issubclass(given.chunk_type, np.ndarray))


class Programs:
    """The programs of one function."""

    def __init__(self) -> None:
        self._programs: LRUCache[Any, Program] = LRUCache(_KEPT)
        self._lock = threading.Lock()

    def _find(self, outputs: Sequence[Node]) -> tuple[Program, list[Node]]:
        key, nodes = structure_of(positions := in_order(outputs), outputs), list(positions)
        with self._lock:
            if (program := self._programs.get(key)) is None:
                program = self._programs[key] = Program(nodes)
        return program, nodes

    def lazily(self, outputs: Sequence[Node], tape: Tape) -> list[Array]:
        """The nodes as planned Dask arrays."""
        program, nodes = self._find(outputs)
        run = tape.run_of_results = program.executable(nodes, outputs, _bound)
        tape.is_needed, inputs = True, run.inputs
        if any(is_sparse(output.meta) and output.chunks for output in run.executable.outputs):
            # Its chunks may be views of an argument's copy. A change to them must not reach the results of other calls.
            inputs = list(map(with_own_chunks, inputs))
        return run.executable([given.argument for given in inputs])

    def values(self, outputs: list[Node], tape: Tape) -> None:
        """Settles nodes that are in memory, by a plan if that is faster."""
        program, nodes = self._find(outputs)
        race, is_vast = program.race, has_vast(nodes, outputs)
        is_needed = is_vast or settings().dense == "always"
        found, is_timed = None, race.planned < math.inf or race.written < _LEAST_SECONDS
        # What runs only once is not worth a plan.
        if not (is_needed or is_timed) and (race.runs or tape.is_repeat):
            found = _trial(program, nodes, outputs, tape)
        elif not program.has_failed and (is_needed or race.is_plans_turn()):
            began = time.perf_counter()
            if (found := _planned(program, nodes, outputs, tape, is_vast)) is not None:
                race.note(True, time.perf_counter() - began)
        del nodes  # so that each value is freed after its last use
        if found is None:
            began = time.perf_counter()
            as_written(outputs, tape)
            race.note(False, time.perf_counter() - began)
        else:
            for node, value in zip(outputs, found, strict=True):
                tape.settle(node, value)
        tape.is_needed |= is_needed
        tape.has_gain |= race.is_won_by_plan
        tape.is_undecided |= not is_timed and race.written > _LEAST_SECONDS


def as_written(outputs: Iterable[Node], tape: Tape) -> None:
    """Settles the nodes, and all that they need, by NumPy and SciPy."""
    stack = [node for node in in_order(outputs) if node.operation][::-1]
    while stack:
        node = stack.pop()
        assert node.operation is not None
        with np.errstate(**node.errors or {}):
            tape.settle(node, node.operation.run([operand.value for operand in node.operands]))


def _trial(program: Program, nodes: list[Node], outputs: list[Node], tape: Tape) -> list[Any] | None:
    """Times both ways on the same values. Gives the plan's results if it has won."""
    race, began = program.race, time.perf_counter()
    values, last_users = dict[Node, Any](), {operand: node for node in nodes for operand in node.operands}
    with np.errstate(all="ignore"):
        for node in nodes:
            values[node] = node.operation.run([values[x] for x in node.operands]) if node.operation else node.value
            for operand in node.operands:
                if last_users[operand] is node:
                    values.pop(operand, None)
    race.note(False, time.perf_counter() - began)
    del values
    if race.written < _LEAST_SECONDS:
        return None
    for run in range(3):  # the first makes the plan
        began = time.perf_counter()
        found = _planned(program, nodes, outputs, tape, False)
        race.note(True, time.perf_counter() - began if found is not None else 10 * race.written)
        if found is None or (run and race.planned > 2 * race.written):
            break
    return found if race.is_won_by_plan else None


def has_vast(nodes: Iterable[Node], outputs: Sequence[Node]) -> bool:
    """Whether the way to the outputs, as it is written, leads through a vast dense value."""
    return any(node.is_large and node.spec.cells > VAST_CELLS and node not in outputs for node in nodes)


def _bound(leaf: Node) -> Bound:
    return bound(leaf.value, leaf.is_private)


def _bound_in_place(tape: Tape, leaf: Node) -> Bound:
    if not leaf.spec.is_sparse:
        return bound(leaf.value, is_private=True)
    return tape.fact("bound", leaf, bound_in_place)  # type: ignore[no-any-return]


def _is_finite(tape: Tape, leaf: Node) -> bool:
    return bool(tape.fact("finite", leaf, is_finite)) if leaf.scale > _REMEMBERED_CELLS else is_finite(leaf.value)


def _planned(program: Program, nodes: list[Node], outputs: list[Node], tape: Tape, is_vast: bool) -> list[Any] | None:
    """The values, or None where inf and NaN are in play. NumPy and SciPy then say what becomes of those."""
    if not is_vast and not all(_is_finite(tape, leaf) for leaf in checked_leaves(nodes)):
        return None
    current = settings()
    machine = current_machine(current, "sync" if dask.config.get("scheduler", None) == "sync" else "threads")
    try:
        executable, _, inputs, *_ = program.executable(nodes, outputs, partial(_bound_in_place, tape), machine)
    except Exception:  # Dask lacks what NumPy has
        if current.strict:
            raise
        program.has_failed = True
        return None
    try:
        values = executable.run([given.argument for given in inputs], machine.threads)
    except AccuracyError:
        if not is_vast:
            return None
        values = list(compute(*map(as_dask, outputs), scheduler="threads"))  # which knows the remedies
    taken, found = {key for at in program.leaves for key in memory_of(nodes[at].value)}, []
    for value, node in zip(values, outputs, strict=False):
        found.append(as_spec(value if taken.isdisjoint(memory_of(value)) else value.copy(), node.spec))
        taken |= memory_of(found[-1])
    results = (Node(node.spec, value) for node, value in zip(outputs, found, strict=True))  # which the next plan reads
    is_right = is_vast or (all(map(is_finite, values[len(found) :])) and all(_is_finite(tape, x) for x in results))
    return found if is_right else None


def as_spec(value: Any, known: Any) -> Any:
    """A computed value with the type and the layout that the plain function would have."""
    if known.is_sparse:
        return known.kind(as_csr(value))
    value = np.require(to_numpy(value), known.dtype, ["W", "F" if known.layout == "F" else "C"])
    return value[()] if known.is_scalar else value.view(np.matrix) if known.kind is np.matrix else value
