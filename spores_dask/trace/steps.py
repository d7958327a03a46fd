"""A loop's step with its arguments: runs it for each iteration, and tells whether its last trace still holds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph

from ..compat.dask_internals import meta_of, redeclare, snapshot
from ..compat.tracers import package_of
from ..execute.constants import Traced
from ..execute.placeholders import placeholder, with_placeholders_apart
from ..io.arrays import asarray
from ..runtime.chunks import is_sparse
from . import hooks
from .arguments import is_array, planned_alone
from .checks import guarded
from .decorator import home_of
from .lazy import Lazy, node_of, waiting_for
from .lending import Loan
from .programs import Programs, detached, replayed
from .specs import ARRAY_KINDS, MATRICES, SCALAR_KINDS, Spec, copied, have_same_contents, in_usual_form, spec, spec_of
from .tape import Node, Tape, in_order, paused

KEPT_VARIANTS = 8


class Variant:
    """The runs of a step that do the same operations. Their leaves are constants, but for those that have changed."""

    def __init__(self, nodes: list[Node], outputs: list[Node], state: list[Node], varying: list[int]) -> None:
        self.nodes, self.outputs, self.state, self.varying = nodes, outputs, state, varying
        leaves = (at for at, node in enumerate(nodes) if node.operation is None and node not in state)
        self.values = {at: _kept(nodes[at]) for at in leaves}  # the last of each, by its position
        self.constants = {nodes[at]: detached(nodes[at]) for at in self.values if at not in varying}

    def changes(self, nodes: list[Node]) -> list[int]:
        return [at for at, value in self.values.items() if not _is_same(value, nodes[at].value)]


def _kept(leaf: Node) -> Any:
    if not (leaf.is_private or leaf.is_remote):
        leaf.value, leaf.is_private = copied(leaf.value), True
    return leaf.value


def _is_same(old: Any, new: Any) -> bool:
    if old is new or isinstance(old, Array):
        return old is new or old.name == new.name
    return have_same_contents(old, new) if type(old) in ARRAY_KINDS else repr(old) == repr(new)


class LoopStep:
    """The function `f` of a loop, with its first `state` and its further `args` as the user gave them.

    What it reads besides the state is a constant of its trace until it changes. From then on it is an *input*, which
    the trace takes after the state, and gives back as it is.
    """

    def __init__(
        self, f: Callable[..., Any], state: Sequence[Any], args: Sequence[Any], has_dense_inputs: bool = False
    ) -> None:
        """With `has_dense_inputs`, a change of a sparse or a Dask array gives a new trace, and no input."""
        self.f, self._args, self._programs, self._has_dense_inputs = f, tuple(args), Programs(), has_dense_inputs
        self.is_ours = package_of(getattr(f, "func", f)) == "spores_dask"
        self._kinds = [Array if self.is_ours else _kind(item) for item in state]  # in the plain loop
        self._is_shared = [False] * len(state)  # has an item the memory of another array?
        self._specs: dict[Any, Spec] = {}  # the first of each item, whose chunks the loop may change
        self._sized: dict[str, Array] = {}  # the Dask arrays among the arguments, by their names
        self._variants: LRUCache[Any, Variant] = LRUCache(KEPT_VARIANTS)
        self.variant: Variant | None = None
        self.changed: list[int] = []  # the inputs that the last run has changed

    def arguments(self) -> tuple[Any, ...]:
        """The arguments, with the trace's Dask arrays for their arrays."""
        return tuple(map(self._as_traced, self._args))

    def _as_traced(self, value: Any) -> Any:
        if isinstance(value, Array):
            return self._prepared(value)
        assert self.variant is not None
        for leaf, array in self.variant.constants.items():
            if type(value) in ARRAY_KINDS and leaf.spec is spec_of(value) and have_same_contents(leaf.value, value):
                return array
        return value

    def inputs(self) -> list[Array]:
        return [as_state(value, 0) for value in self.input_values()]

    def input_values(self) -> list[Any]:
        return [self.variant.values[at] for at in self.variant.varying] if self.variant else []

    def follow(self, state: Sequence[Array]) -> bool:
        """Runs the step on this state. Returns whether its trace is the same as before, given its inputs."""
        outputs, leaves = self._run(state)
        nodes = list(positions := in_order(outputs))
        key = *[_description(node, positions, leaves) for node in nodes], tuple(map(positions.get, outputs))
        for leaf in leaves:
            leaf.value = None  # a variant must not keep a state on the workers
        before, variant = self.variant, self._variants.get(key)
        varying, changes = (variant.varying, variant.changes(nodes)) if variant else ([], [])
        if variant is None or not set(changes) <= set(varying):
            if self._has_dense_inputs:
                changes = [at for at in changes if not (nodes[at].is_remote or nodes[at].spec.is_sparse)]
            variant = self._variants[key] = Variant(nodes, outputs, leaves, sorted({*varying, *changes}))
        variant.values |= {at: _kept(nodes[at]) for at in changes}
        self.variant, self.changed = variant, [variant.varying.index(at) for at in changes]
        return variant is before

    def trace(self, state: Sequence[Array]) -> Traced:
        """The trace of the last run, for a state with these dtypes and chunks that is followed by the inputs."""
        if self.variant is None:
            self.follow(state)
        variant = self.variant
        assert variant is not None
        before = tuple(map(placeholder, state))
        given = [*variant.state, *(variant.nodes[at] for at in variant.varying)]
        arrays = variant.constants | dict(zip(given, before, strict=True))
        replayed(variant.nodes, arrays)
        after = (*(snapshot(asarray(arrays[node])) for node in variant.outputs), *before[len(variant.state) :])
        for at, (old, new) in enumerate(zip(before, after, strict=True)):
            if old.shape != new.shape:
                raise ValueError(f"The step turns item {at} of the state from shape {old.shape} into {new.shape}")
            redeclare(new)
        graph = with_placeholders_apart(HighLevelGraph.merge(*(array.dask for array in (*after, *before))))
        return Traced(guarded(graph), before, after)

    def _run(self, state: Sequence[Array]) -> tuple[list[Node], list[Node]]:
        """The nodes of the next state, and of this one."""
        hooks.install()
        tape = Tape(self._programs, home_of(self.f), on_dask=True)
        loan = Loan(tape, self.f, self._args, self._prepared)
        leaves = [Node(self._spec(at, array), snapshot(array)) for at, array in enumerate(state)]
        try:
            outputs = self._outputs(tape, leaves, loan.arguments)
        finally:
            loan.settle(None, False)
        loan.recall()
        return outputs, leaves

    def _outputs(self, tape: Tape, leaves: list[Node], args: tuple[Any, ...]) -> list[Node]:
        given = [waiting_for(tape, leaf, _plain(kind, leaf)) for leaf, kind in zip(leaves, self._kinds, strict=True)]
        for lazy, is_shared in zip(given, self._is_shared, strict=True):
            lazy._cell.is_read_only = is_shared and not lazy._cell.spec.is_dask
        with tape.run():
            made = self.f(*given, *args)
        made = made if isinstance(made, tuple | list) else (made,)
        if len(made) != len(leaves):
            raise ValueError(
                f"The step has to return the next state, of {len(leaves)} arrays, but returned {len(made)}"
            )
        memory = [_memory(item) for item in (*made, *args)]
        self._is_shared = [key is not None and memory.count(key) > 1 for key in memory[: len(made)]]
        self._kinds = list(map(_next_kind, self._kinds, made))
        with paused():
            return [_node(tape, item, at) for at, item in enumerate(made)]

    def _spec(self, at: int, array: Array) -> Any:
        known: Any = spec_of(snapshot(array))
        return self._specs.setdefault((at, known.dtype, type(known.meta)), known)

    def _prepared(self, array: Array) -> Array:
        if array.name not in self._sized:
            self._sized[array.name] = snapshot(sized(asarray(array)))
        return self._sized[array.name]


def _description(node: Node, positions: dict[Node, int], state: list[Node]) -> Any:
    """What tells a node from others, apart from the dtypes, which the loop may have promoted."""
    if (operation := node.operation) is not None:
        return operation.function, operation.key, operation.spelling, *[positions[x] for x in node.operands]
    return state.index(node) if node in state else (node.spec.kind, node.spec.dtype, str(node.spec.shape))


def _kind(value: Any) -> type:
    if type(value) is Lazy:
        return np.generic if value._cell.spec.is_scalar else value._cell.spec.kind
    if not is_array(value):
        return np.generic
    return known.kind if (known := spec_of(in_usual_form(value))) else Array


def _next_kind(kind: type, item: Any) -> type:
    """An item keeps NumPy's meaning if it meets a Dask array, so that the loop is planned only once."""
    made = _kind(item)
    return kind if kind is Array or (made is Array and not issubclass(kind, MATRICES)) else made


def _plain(kind: type, leaf: Node) -> Spec:
    """The spec that an item has in the plain loop, now that the loop holds it as this leaf."""
    held = leaf.spec
    if kind is Array:
        return held
    if kind is np.generic:
        kind = np.ndarray if held.shape else held.dtype.type
    elif not issubclass(kind, np.ndarray) and not is_sparse(meta_of(leaf.value)):
        kind = np.matrix if issubclass(kind, MATRICES) else np.ndarray
    return spec(kind, held.shape, held.dtype, "C", None)


def _memory(item: Any) -> int | None:
    if type(item) is not Lazy or item._cell.spec.is_scalar:
        return id(item) if type(item) in ARRAY_KINDS else None
    cell = item._cell
    while cell.base is not None:
        cell = cell.base
    return id(cell)


def _node(tape: Tape, item: Any, at: int) -> Node:
    if type(item) in (bool, int, float, complex):
        item = np.asarray(item)[()]
    if not (type(item) is Lazy or type(item) in SCALAR_KINDS or spec_of(item)):
        item = as_state(item, at)
    return node_of(tape, item)  # type: ignore[return-value]


def as_state(value: Any, at: int) -> Array:
    if not (is_array(value) or isinstance(value, int | float | complex | np.number | np.bool_)):
        raise TypeError(f"A state is a tuple of arrays and numbers, but its item {at} is {type(value).__name__}")
    return planned_alone(sized(asarray(value)))


def sized(array: Array) -> Array:
    return snapshot(array).compute_chunk_sizes() if np.isnan(array.shape).any() else array
