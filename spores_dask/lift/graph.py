"""Walks a HighLevelGraph, and lifts all of it that is recognised."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph

from ..algebra.inputs import Input
from ..algebra.ir import Program, Ref
from . import contractions, elementwise, structure
from .expressions import Expressions
from .layers import Layers, Reading, UnsupportedError
from .statistics import statistics

# To lift another operation, add its reader here. A reader returns None for a layer that is not its own.
_BLOCKWISE_READERS = (
    elementwise.read_elementwise,
    structure.read_transpose,
    contractions.read_product,
    structure.read_squeeze,
    structure.read_constant,
)
_OTHER_READERS = (
    structure.read_rechunk,
    contractions.read_reduction,
    structure.read_unit_axes,
    structure.read_broadcast,
    structure.read_diagonal,
)
_Use = tuple[str, bool]  # a layer, and whether its elementwise arithmetic keeps its written order
_FUSABLE_ANNOTATIONS = ("priority", "retries", "resources", "span")


def _check_annotations(annotations: dict[str, Any]) -> None:
    """A fused task can take the greatest priority, retries and resources of its parts, and no more."""
    for key, value in annotations.items():
        if key not in _FUSABLE_ANNOTATIONS or callable(value):
            raise UnsupportedError(f"its annotation {key!r} belongs to its own tasks")


class Lifted(NamedTuple):
    """A program, and what its slots stand for."""

    program: Program
    inputs: tuple[Input, ...]
    leaves: tuple[str, ...]  # the layer of each input
    scalars: tuple[Any, ...]
    roots: tuple[str, ...]  # the layer of each output
    layers: tuple[str, ...]  # all that were lifted
    backgrounds: tuple[Any, ...]  # the fill value of each output, if stock Dask would make it sparse


class Survey(Layers):
    """Which of the layers under some arrays are recognised, and why the others are not."""

    def __init__(self, graph: HighLevelGraph, names: Sequence[str], known: Mapping[str, Input] | None = None) -> None:
        super().__init__(graph)
        self.known = known or {}
        self.names = names
        self.readings: dict[str, Reading] = {}
        self.reasons: dict[str, str] = {}
        self.left: set[str] = set()
        self.order = self._visit(names, self._read)

    def phases(self) -> list[list[str]]:
        """The recognised arrays that are wanted, by the user or by a layer that stays Dask's.

        Those in one list can be planned together: none needs another by way of such a layer.
        """
        depth: dict[str, int] = {}
        wanted = dict.fromkeys(self.names)
        for name in self.order:
            if name in self.readings:
                depth[name] = max([1, *(depth[source] for source in self.readings[name].inputs)])
            else:
                below = self._sources(name)
                deepest = max([0, *(depth[source] for source in below)])
                depth[name] = deepest + any(source in self.readings and depth[source] == deepest for source in below)
                wanted.update(dict.fromkeys(below))
        phases = defaultdict(list)
        for name in wanted:
            if name in self.readings:
                phases[depth[name]].append(name)
        return [phases[level] for level in sorted(phases)]

    def lift(self, roots: Sequence[str], computed: Iterable[str] = (), exact: bool = False) -> Lifted:
        """The program of the roots. Arrays in `computed` exist anyway, and are reused unless they are large."""
        reused = {name for name in computed if name not in roots and self._is_small(name)}
        expressions, refs = Expressions(exact), dict[_Use, Ref]()
        leaves, lifted = [], []

        def use(name: str, ordered: bool) -> _Use:
            reading = None if name in reused else self.readings.get(name)
            return name, reading is not None and bool(reading.inputs) and (ordered or reading.jumps) and not exact

        def inputs(user: _Use) -> list[_Use]:
            reading = None if user[0] in reused else self.readings.get(user[0])
            return [use(source, user[1] and not reading.sums) for source in reading.inputs] if reading else []

        # An array that is compared has the same digits for whoever else reads it whole.
        compared = self._compared()
        tops = [use(name, name in compared) for name in roots]
        for name, ordered in self._visit(tops, inputs):
            if name in self.readings and name not in reused:
                expressions.ordered = ordered
                refs[name, ordered] = self.readings[name].build(expressions, [refs[s] for s in inputs((name, ordered))])
                lifted.append(name)
            else:
                refs[name, ordered] = expressions.leaf(self._statistics(name, exact))
                leaves.append(name)
        program = Program(tuple(expressions.nodes), tuple(refs[top] for top in tops))
        inputs_, scalars = tuple(expressions.inputs), tuple(expressions.scalars)
        backgrounds = tuple(expressions.background(ref.node) for ref in program.outputs)
        return Lifted(program, inputs_, tuple(leaves), scalars, tuple(roots), tuple(lifted), backgrounds)

    def _compared(self) -> set[str]:
        """The layers whose last digits matter to a function that jumps."""
        found: set[str] = set()
        for name in reversed(self.order):
            reading = self.readings.get(name)
            if reading is not None and (reading.jumps or (name in found and not reading.sums)):
                found.update(reading.inputs)
        return found

    def leave(self, name: str, reason: str) -> None:
        """Leaves a recognised layer to Dask after all."""
        del self.readings[name]
        self.left.add(name)
        self.reasons[name] = reason
        self.order = self._visit(self.names, self._read)

    def _statistics(self, name: str, exact: bool) -> Input:
        if not exact:
            self.check_blocks(name)
            known, described = self.known.get(name), self.describe(name)
            if known and known.chunks == tuple([described.chunks[axis] for axis in described.axes]):
                return known  # unless the array's chunks were changed after its layer was made
            return statistics(self, name)
        described = self.describe(name)
        return Input(
            tuple((described.shape[n],) for n in described.axes),
            described.axes,
            described.dtype,
            None,
            "lazy",
        )

    def _is_small(self, name: str) -> bool:
        described = self.describe(name)
        return not described.sparse and math.prod(described.shape) <= 100 * max(described.shape, default=1)

    def _sources(self, name: str) -> list[str]:
        return sorted(source for source in self.dependencies.get(name, ()) if source in self.layers)

    def _read(self, name: str) -> Sequence[str]:
        """Records the layer's reading or reason, and returns the layers to visit next."""
        layer = self.layers[name]
        if name in self.left:
            return self._sources(name)
        try:
            for reader in _BLOCKWISE_READERS if isinstance(layer, Blockwise) else _OTHER_READERS:
                if (reading := reader(self, name)) is not None:
                    _check_annotations(layer.annotations or {})
                    for array in (name, *reading.inputs):
                        self.describe(array)
                    self.readings[name] = reading
                    return reading.inputs
            raise UnsupportedError("it is not a recognised operation")
        except UnsupportedError as reason:
            self.reasons[name] = str(reason)
        return self._sources(name)

    @staticmethod
    def _visit(roots: Sequence[Any], sources: Any) -> list[Any]:
        """Depth first and without recursion, each name after its sources."""
        order, seen, stack = [], set(), [(name, False) for name in reversed(roots)]
        while stack:
            name, finished = stack.pop()
            if finished:
                order.append(name)
            elif name not in seen:
                seen.add(name)
                stack.append((name, True))
                stack += [(source, False) for source in reversed(sources(name))]
        return order
