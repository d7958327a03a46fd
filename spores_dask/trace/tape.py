"""`Tape`: the operations that one call of a function has put off, as a graph of `Node`s, and the `Cell`s that wait."""

import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from dask.array.core import Array

from ..compat.dask_internals import snapshot
from .operations import Operation, diagonal_matrix, transposition
from .specs import Spec, Unchanging, address_of, copied, have_same_contents, memory_of, owner_of, parts_of, spec_of

running: ContextVar["Tape | None"] = ContextVar("spores_tape", default=None)
open_tapes: set["Tape"] = set()  # of all threads
_KEPT_FACTS = 8
_NO_PRODUCTS: frozenset[Operation] = frozenset()


class Node:
    """A value that never changes. A *leaf* has it in `value`. Any other is the result of an operation that is pending.

    A *remote* node is made from a Dask array, so that NumPy cannot compute it.
    """

    __slots__ = (
        *("__weakref__", "address", "array", "depth", "errors", "is_constant", "is_lent", "is_private", "is_remote"),
        *("operands", "operation", "owner", "passes", "products", "scale", "spec", "value"),
    )

    def __init__(self, spec: Spec, value: Any, is_constant: bool = False, is_private: bool = False) -> None:
        self.spec, self.value, self.is_remote = spec, value, type(value) is Array
        self.operation: Operation | None = None
        self.operands: Sequence[Node] = ()
        self.is_constant = is_constant  # may a plan count on its value, until a call brings another?
        self.is_private = is_private  # is its value a copy that the function cannot reach?
        self.is_lent = False  # is it read where it lies although it is exposed?
        self.scale = value.data.size if spec.is_sparse and value is not None else spec.cells  # of its largest leaf
        self.depth, self.products = 0, _NO_PRODUCTS  # of the pending operations that it is made by
        self.passes = 0  # the plans that have computed it without keeping it
        self.owner: Callable[[], Cell | None] | None = None  # gives the cell that waits for it
        self.array: Any = None  # it as a Dask array, once it has been asked for as one
        self.address: Any = None  # of the array that a leaf was made for, or its name
        self.errors: Any = None  # what NumPy was to do about floating-point errors

    @property
    def is_large(self) -> bool:
        """Whether it is dense, and much larger than any leaf that it is made from."""
        return not self.spec.is_sparse and self.spec.cells > 4 * self.scale

    @property
    def cell(self) -> "Cell | None":
        cell = self.owner and self.owner()
        return cell if cell is not None and cell.node is self else None


def pending(operation: Operation, operands: Sequence[Node]) -> Node:
    node = Node(operation.result, None)
    node.operation, node.operands, node.scale, node.is_remote = operation, operands, 0, operation.result.is_dask
    for operand in operands:
        node.is_remote |= operand.is_remote
        if operand.scale > node.scale:
            node.scale = operand.scale
        if operand.depth >= node.depth:
            node.depth = operand.depth + 1
        if operand.products:
            node.products |= operand.products
    return node


def in_order(outputs: Iterable[Node]) -> dict[Node, int]:
    """The position of each node that the outputs need. It comes after its operands."""
    positions: dict[Node, int] = {}
    stack = list(outputs)[::-1]
    while stack:
        node = stack[-1]
        for operand in node.operands:
            if operand not in positions:
                stack.append(operand)
                break
        else:
            positions.setdefault(stack.pop(), len(positions))
    return positions


def structure_of(positions: dict[Node, int], outputs: Iterable[Node]) -> tuple[Any, ...]:
    """A key that is equal for graphs that differ only in the values of their leaves."""
    key: list[Any] = []
    for node in positions:
        key.append(node.operation or node.spec)
        for operand in node.operands:
            key.append(positions[operand])
    return *key, None, *[positions[node] for node in outputs]


class Cell:
    """What a lazy array holds now: a real `value`, or a `node` that is still to be computed.

    A cell with both has the same contents in memory and in a Dask array. A view of a pending cell has that as its
    `base`, follows each write to it, and becomes a real view when the base gets its value.
    """

    __slots__ = ("__weakref__", "base", "is_read_only", "lazy", "node", "source", "spec", "tape", "value", "views")

    def __init__(self, tape: "Tape", spec: Spec, node: Any, value: Any = None) -> None:
        self.tape, self.spec, self.node, self.value = tape, spec, node, value
        self.base: Cell | None = None
        self.views: tuple[weakref.ref[Cell], ...] = ()
        self.lazy: Any = None  # gives the lazy array
        self.source: Any = None  # the caller's Dask array
        self.is_read_only = False  # would a write have to reach an array that we cannot follow?

    def live_views(self) -> list["Cell"]:
        return [view for found in self.views if (view := found()) is not None and view.base is self]

    def fill(self, value: Any) -> None:
        for view in self.live_views():
            view.fill(view.node.operation.run([value]))
        self.value, self.node, self.base, self.views = value, None, None, ()

    def assign(self, node: Node) -> None:
        self.node = node
        if self.base is None:
            node.owner = weakref.ref(self)
        for view in self.live_views():
            view.assign(pending(view.node.operation, [node]))

    def root(self) -> "Cell":
        """The cell that has to be computed for this one. A small view of an array that has no other name is its own."""
        top, is_alone = self, True
        while top.base is not None:
            top = top.base
            is_alone = is_alone and top.lazy() is None and len(top.live_views()) == 1
        if is_alone and top.value is None and top.node.is_large and self.spec.cells < top.spec.cells:
            self.base, self.node.owner = None, weakref.ref(self)
            return self
        return top


class Tape:
    """What a call has to know while its function runs.

    An array is *exposed* if the function can reach its memory other than through a lazy array. We would not see a write
    to it, so a pending operation reads a copy. Any other array is read where it lies, and is copied before a write.
    """

    def __init__(self, programs: Any, home: str, on_dask: bool) -> None:
        self.programs, self.home = programs, home  # the function's plans, and its package
        self.on_dask = on_dask  # are the results to be Dask arrays, as opposed to values?
        self.thread, self.lock = threading.get_ident(), threading.RLock()
        self.trusts = False  # is it known which arrays are exposed? Otherwise all are taken to be.
        self.filters = list(warnings.filters)  # of warnings, as the caller has set them
        self.least_cells = 0  # in its operands, for an operation on values to be put off
        self.picks = 0  # how often the function has taken a few cells of an array
        self.numbers: set[int] = set()  # the ids of the floats among the arguments
        self.variables: dict[Node, Any] = {}  # of the losses that are running: see `forcing.handed`
        self.has_broken_gradient = False  # was the value of one asked for?
        self.has_looked = False  # has the function had a value, or a real array?
        self.run_of_results: Any = None  # the plan that gave them
        self.is_repeat = False  # has the function had such arguments before?
        self.has_gain = False  # has a plan run that beats NumPy and SciPy?
        self.is_undecided = False  # has a program been timed, to find that out?
        self.is_needed = False  # has a plan run for which the plain function is no alternative?
        self._lazies: list[weakref.ref[Any]] = []
        self._leaves: dict[Any, weakref.ref[Node]] = {}  # by the address of the value that each was made for
        self._exposed: dict[int, Any] = {}  # by `memory_of`
        self._facts: dict[Any, tuple[list[weakref.ref[Any]], set[int], Any]] = {}  # with the arrays' owners and memory

    @contextmanager
    def run(self) -> Iterator[None]:
        open_tapes.add(self)
        token = running.set(self)
        try:
            yield
        finally:
            running.reset(token)
            open_tapes.discard(self)

    def note(self, lazy: "weakref.ref[Any]") -> None:
        self._lazies.append(lazy)
        if not len(self._lazies) % 1024:
            self._lazies = [found for found in self._lazies if found() is not None]

    def lazies(self) -> list[Any]:
        """The lazy arrays that something still refers to."""
        return [lazy for found in self._lazies if (lazy := found()) is not None]

    def leaf(self, value: Any, spec: Spec, is_foreign: bool) -> Node:
        """The node for what a value holds now. A *foreign* value has come by another way than the arguments."""
        if spec.is_number or spec.is_scalar:
            return Node(spec, value, type(value) in (int, float) and id(value) not in self.numbers, True)
        if spec.is_dask:
            known = (found := self._leaves.get(value.name)) and found()
            if known and known.spec is spec:
                return known
            self._add(value.name, node := Node(spec, snapshot(value), is_foreign))
            node.address = value.name
            return node
        if _is_transpose(value, spec):  # so that a plan sees one matrix in `X` and `X.T`
            source = self.leaf(turned := value.T, spec_of(turned), is_foreign)  # type: ignore[arg-type]
            return pending(transposition(source.spec), [source])
        if spec.is_sparse and not self.on_dask and _is_diagonal(value):  # so that a plan scales by it
            source = self.leaf(diagonal := value.data[0], spec_of(diagonal), is_foreign)  # type: ignore[arg-type]
            return pending(diagonal_matrix(source.spec, spec), [source])
        is_fixed, key = type(value) is Unchanging, (spec, address_of(value))
        is_exposed = not is_fixed and (is_foreign or self.is_exposed(value))
        if known := (found := self._leaves.get(key)) and found():
            is_copy = known.is_private and not is_fixed
            if have_same_contents(known.value, value) if is_copy else not is_exposed:
                return known
        is_positions = is_foreign and spec.dtype.kind in "biu" and not spec.is_sparse
        node = Node(spec, copied(value) if is_exposed else value, is_positions, is_exposed or is_fixed)
        node.address = key[1]
        self._add(key, node)
        return node

    def settle(self, node: Node, value: Any) -> None:
        """Makes a pending node a leaf, and gives the cell that waits for it its value."""
        cell = node.cell
        node.value, node.operation, node.operands, node.depth, node.products = value, None, (), 0, _NO_PRODUCTS
        node.scale = value.data.size if node.spec.is_sparse else node.spec.cells
        if not node.spec.is_scalar:
            key = node.spec, address_of(value)
            self._add(id(node) if key in self._leaves else key, node)
        if cell is not None:
            cell.fill(value)

    def _add(self, key: Any, leaf: Node) -> None:
        if (found := self._leaves.get(key)) and (known := found()):
            self._leaves[id(known)] = found  # which `before_write` still has to find
        self._leaves[key] = weakref.ref(leaf)
        if not len(self._leaves) % 256:
            self._leaves = {key: found for key, found in self._leaves.items() if found()}

    def fact(self, name: str, leaf: Node, find: Callable[[Any], Any]) -> Any:
        """What `find` gives for a leaf's value. It is remembered until that may have been written to."""
        value = leaf.value
        owners = list(map(owner_of, parts_of(value)))
        if leaf.is_private or leaf.is_lent or not all(isinstance(owner, np.ndarray) for owner in owners):
            return find(value)
        known = self._facts.pop(key := (name, leaf.spec, address_of(value)), None)
        if known is None or any(owner() is None for owner in known[0]):
            known = list(map(weakref.ref, owners)), memory_of(value), find(value)
        self._facts = dict([*self._facts.items(), (key, known)][-_KEPT_FACTS:])
        return known[2]

    def is_exposed(self, value: Any) -> bool:
        if not self.trusts:
            return True
        for key in memory_of(value) if self._exposed else ():
            if key in self._exposed and self._exposed[key]() is not None:
                return True
        return False

    def before_write(self, values: Sequence[Any] | None = None) -> None:
        """Gives pending operations a copy of whatever they read of these values' memory, or of any."""
        memory = None if values is None else set(itertools.chain.from_iterable(map(memory_of, values)))
        with self.lock:
            self._facts = {key: x for key, x in self._facts.items() if memory is not None and memory.isdisjoint(x[1])}
            for key, found in list(self._leaves.items()):
                if (node := found()) is None:
                    del self._leaves[key]
                elif node.is_private or node.is_remote:
                    continue
                elif memory is None or not memory.isdisjoint(memory_of(node.value)):
                    node.value, node.is_private = copied(node.value), True

    def expose(self, value: Any) -> None:
        self.before_write([value])
        for owner in map(owner_of, parts_of(value)):
            if isinstance(owner, np.ndarray):
                self._exposed[id(owner)] = weakref.ref(owner)
            else:
                self._exposed[0] = object


def lent_leaf(matrix: Any) -> Node:
    """A node that reads a SciPy matrix where it lies, for an operation that is computed at once."""
    if matrix.format == "csc":
        source = lent_leaf(matrix.T)
        return pending(transposition(source.spec), [source])
    node = Node(spec_of(matrix), matrix)  # type: ignore[arg-type]
    node.is_lent = True
    return node


def _is_transpose(value: Any, spec: Spec) -> bool:
    if spec.is_sparse:
        return bool(value.format == "csc")
    base = value.base
    return spec.layout == "F" and len(spec.shape) == 2 and isinstance(base, np.ndarray) and base.flags.c_contiguous


def _is_diagonal(matrix: Any) -> bool:
    return matrix.format == "dia" and list(matrix.offsets) == [0] and matrix.shape == 2 * matrix.data.shape[1:]


def current_tape() -> Tape | None:
    """The tape of the function that this thread runs. Dask's threads inherit the context of their caller."""
    tape = running.get()
    return tape if tape is not None and tape in open_tapes and tape.thread == threading.get_ident() else None


@contextmanager
def paused() -> Iterator[None]:
    """Lets the code within have real arrays, even if a traced function has called it."""
    token = running.set(None)
    try:
        yield
    finally:
        running.reset(token)
