"""Walks a HighLevelGraph, and finds a reading for each layer that is recognised."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph

from ..compat.dask_internals import declaration
from . import assignments, contractions, elementwise, filters, gradients, reductions, selections, solves, structure
from .idle import idle_maps, idle_moves
from .layers import Layers, Reading, UnsupportedError, depth_first, is_sparse_type
from .nominal import Unknowns
from .statistics import Facts

# To lift another operation, add its reader here. A reader returns None for a layer that is not its own.
_BLOCKWISE_READERS = (
    elementwise.read_elementwise,
    structure.read_transpose,
    contractions.read_product,
    structure.read_squeeze,
    structure.read_constant,
    selections.read_gather,
    filters.read_filter,
    solves.read_stacked,
)
_OTHER_READERS = (
    gradients.read_variable,
    gradients.read_gradient,
    filters.read_filter,
    filters.read_flat,
    structure.read_rechunk,
    reductions.read_reduction,
    structure.read_reshape,
    solves.read_solve,
    structure.read_unit_axes,
    structure.read_broadcast,
    structure.read_diagonal,
    structure.read_range,
    assignments.read_assignment,
    selections.read_indexing,
)
_FUSABLE_ANNOTATIONS = ("priority", "retries", "resources", "span")


def _check_annotations(annotations: dict[str, Any]) -> None:
    """Raises if an annotation cannot pass to a fused task. A fused task can take the greatest priority, retries and
    resources of its parts, and no more."""
    for key, value in annotations.items():
        if key not in _FUSABLE_ANNOTATIONS or callable(value):
            raise UnsupportedError(f"its annotation {key!r} belongs to its own tasks")


class Survey(Layers):
    """Which of the layers under some arrays are recognised, and why the others are not."""

    def __init__(
        self, graph: HighLevelGraph, names: Sequence[str], facts: Facts | None = None, steps_aside: bool = False
    ) -> None:
        super().__init__(graph)
        self.names, self.facts, self._steps_aside = names, facts or Facts(), steps_aside
        self.readings: dict[str, Reading] = {}
        self.reasons: dict[str, str] = {}
        self.differentiated: set[str] = set()
        self._left: dict[str, str] = {}
        self._unknowns = Unknowns(self, self.facts, depth_first(names, self._sources)) if self.has_unknowns else None
        self._walk()

    def phases(self) -> list[list[str]]:
        """The recognised arrays that are wanted, by the user or by a layer that stays Dask's.

        Those in one list can be planned together: none needs another by way of such a layer.
        """
        depth: dict[str, int] = {}
        wanted = dict.fromkeys(self.names)
        for name in self.order:
            if name in self.readings:
                reading = self.readings[name]
                earlier = (depth[need] + (need in self.readings) for need in reading.needs)
                depth[name] = max([1, *(depth[source] for source in reading.inputs), *earlier])
                wanted.update(dict.fromkeys(reading.needs))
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

    def compared(self) -> set[str]:
        """The layers whose last digits matter to a function that jumps."""
        found: set[str] = set()
        for name in reversed(self.order):
            reading = self.readings.get(name)
            if reading is not None and (reading.jumps or (name in found and (reading.picks or not reading.sums))):
                found.update(reading.inputs)
        return found

    @cached_property
    def typed_by_dask(self) -> set[str]:
        """The readings that are so, and those that are made from them and from no array that is declared sparse."""
        found, sparse = set[str](), set[str]()
        if any(reading.typed_by_dask for reading in self.readings.values()):
            for name in self.order:
                reading = self.readings.get(name)
                if reading is None or reading.typed_by_dask:
                    found.update([name] * bool(reading))
                    sparse.update([name] * is_sparse_type(declaration(self.layers[name]).get("chunk_type", "")))
                elif sparse.intersection(reading.inputs):
                    sparse.add(name)
                elif found.intersection(reading.inputs):
                    found.add(name)
        return found

    def needed_whole(self) -> set[str]:
        """The layers whose own chunks are read, by one that stays Dask's or as an index."""
        by_dask = (need for name in self.reasons for need in self.dependencies.get(name, ()))
        return {*by_dask, *(need for reading in self.readings.values() for need in reading.needs)}

    def wanted(self) -> set[str]:
        return {*self.names, *self.needed_whole()}

    def leave(self, reasons: Mapping[str, str]) -> None:
        """Leaves recognised layers to Dask after all."""
        self._left |= reasons
        self._walk()

    def _walk(self) -> None:
        is_stale = True
        while True:
            if self._unknowns and is_stale:
                self._unknowns.assume()
                self.readings, self.reasons = {}, {}
            self.readings = {name: reading for name, reading in self.readings.items() if name not in self._left}
            self.order = depth_first(self.names, self._read)
            if self._unknowns and self._unknowns.revise(self.order, self.readings, self.wanted()):
                is_stale = True
                continue
            self.differentiated = gradients.differentiated(self)
            idle = idle_moves(self) | (idle_maps(self) if self._steps_aside else {})
            if not (idle := {name: why for name, why in idle.items() if name not in self.differentiated}):
                return gradients.check_differentiable(self)
            self._left, is_stale = self._left | idle, False

    def read_from(self, name: str) -> Sequence[str]:
        reading = self.readings.get(name)
        return (*reading.inputs, *reading.needs) if reading else self._sources(name)

    def _sources(self, name: str) -> list[str]:
        return sorted(source for source in self.dependencies.get(name, ()) if source in self.layers)

    def _read(self, name: str) -> Sequence[str]:
        """Records the layer's reading or reason, and returns the layers to visit next."""
        layer = self.layers[name]
        if name in self.readings or name in self.reasons:
            return self.read_from(name)
        try:
            if name in self._left or name in self.unread:
                raise UnsupportedError(self._left.get(name, "its chunk sizes are unknown"))
            readers: Any = _BLOCKWISE_READERS if isinstance(layer, Blockwise) else _OTHER_READERS
            if isinstance(layer, Blockwise) and name not in self.names:  # a result needs all its cells anyway
                readers = partial(selections.read_equality, self.facts), *readers
            for reader in readers:
                if (reading := reader(self, name)) is not None:
                    _check_annotations(layer.annotations or {})
                    for array in (name, *reading.inputs, *reading.needs):
                        if self.describe(array).is_hidden and not reading.hides:
                            raise UnsupportedError("chunk sizes are unknown")
                    self.readings[name] = reading
                    return (*reading.inputs, *reading.needs)
            raise UnsupportedError("it is not a recognised operation")
        except UnsupportedError as reason:
            self.reasons[name] = str(reason)
        return self._sources(name)
