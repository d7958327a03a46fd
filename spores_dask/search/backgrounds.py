"""Rewrites that take a function of sparse arrays apart: its values at their entries, and its *background*,
which is its value in the cells where they are absent."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ..algebra.density import SPARSE_BELOW, densities, large_nodes
from ..algebra.inputs import Input
from ..algebra.ir import EITHER, FLOAT, RECIPROCAL, Builder, Function, Node, Program, Ref, mask_function, reachable

_SUBTRACT = Function("subtract", (FLOAT, FLOAT))
_IS_STORED = Function("cast", ("bool",), ((0,),))
_COUNT = "int64"


class Rewritten(NamedTuple):
    program: Program
    counterparts: dict[int, Ref]  # of each node of the program that it was made from
    cancelling: frozenset[int] = frozenset()  # its additions that may lose digits


class _Background(NamedTuple):
    value: Ref
    sources: frozenset[Ref]  # the value holds where all of these are zero

    def relabel(self, labels: Sequence[int]) -> "_Background":
        return _Background(self.value.relabel(labels), frozenset(ref.relabel(labels) for ref in self.sources))

    @property
    def labels(self) -> set[int]:
        """Those of the sources, or none if they differ."""
        found = {frozenset(source.labels) for source in self.sources}
        return set(*found) if len(found) == 1 else set()


class _Splitter(Builder):
    def __init__(self, program: Program, inputs: Sequence[Input]) -> None:
        super().__init__()
        self.old, self.outputs = program.nodes, program.outputs
        self.needed = reachable(program.nodes, (ref.node for ref in program.outputs))
        self.large, self.density = large_nodes(program, inputs), densities(program, inputs)
        self.zero, self.has_full_lines = self.const(0), any(leaf.sparse and leaf.has_full_lines for leaf in inputs)
        self.whole: dict[int, Ref] = {}  # each node, with the elementwise operators at its top as they were
        self.backgrounds: dict[int, _Background] = {}
        self.cancelling: set[int] = set()

    def keep(self, at: int, value: Ref) -> None:
        node, self.whole[at] = self.old[at], value
        self.backgrounds[at] = _Background(value, frozenset())
        if at in self.large and self.density[at] < SPARSE_BELOW:
            self.backgrounds[at] = _Background(self.zero, frozenset([value]))
        elif at in self.large and node.op in ("add", "mul", "scale", "map"):
            parts = [self.backgrounds[ref.node].relabel(ref.labels) for ref in node.operands]
            if any(part.sources for part in parts):
                self.backgrounds[at] = self._apply(node, parts)

    def copy(self, at: int, values: dict[int, Ref]) -> Ref:
        return self.like(self.old[at], [values[ref.node].relabel(ref.labels) for ref in self.old[at].operands])

    def finish(self, values: dict[int, Ref]) -> Rewritten:
        outputs = tuple(values[ref.node].relabel(ref.labels) for ref in self.outputs)
        return Rewritten(Program(tuple(self.nodes), outputs), values, frozenset(self.cancelling))

    def has_background(self, at: int) -> bool:
        value, sources = self.backgrounds[at]
        return bool(sources) and value != self.zero

    def may_be_untaken(self, at: int) -> bool:
        """Is the background a vector, of which some value may be in a line without absent cells?"""
        background = self.backgrounds[at]
        return self.has_full_lines and set() < set(background.value.labels) < background.labels

    def counted(self, node: Node) -> Ref | None:
        """A sum as its terms at the entries, plus the background times the number of cells that take it."""
        body, dtype = node.operands[0], node.dtype
        background, over = (
            self.backgrounds[body.node].relabel(body.labels),
            dict(enumerate(node.summed, len(node.shape))),
        )
        along = (background.labels & over.keys()) - set(background.value.labels)
        if not along or len(background.labels - along) > 1:
            return None
        pattern = self._pattern(background)
        at_entries = self.map(mask_function(dtype), (pattern, self.whole[body.node].relabel(body.labels)), dtype)
        absent = self._absent(pattern, along)
        elsewhere = self.map(mask_function(dtype), (absent, self.mul(absent, background.value, dtype)), dtype)
        rest = {label: size for label, size in over.items() if label not in along}
        return self.add(self.sum(at_entries, over, dtype), self.sum(elsewhere, rest, dtype), dtype)

    def split(self, at: int) -> Ref:
        """The background plus a sparse correction. A line in which no cell takes the background gets none."""
        background = self.backgrounds[at]
        value, pattern = background.value, self._pattern(background)
        if self.may_be_untaken(at):
            absent = self._absent(pattern, background.labels - set(value.labels))
            value = self.map(mask_function(), (absent, value))
        total = self.add(value, self.map(mask_function(), (pattern, self.map(_SUBTRACT, (self.whole[at], value)))))
        self.cancelling.add(total.node)
        return total

    def _pattern(self, background: _Background) -> Ref:
        return reduce(lambda a, b: self.map(EITHER, (a, b), "bool"), sorted(background.sources))

    def _absent(self, pattern: Ref, along: set[int]) -> Ref:
        """The number of absent cells along some labels, in integers, which are exact and are not rewritten."""
        over = {label: size for label, size in self.sizes([pattern]).items() if label in along}
        stored = self.sum(self.map(_IS_STORED, (pattern,), "bool"), over, _COUNT)
        return self.add(self.const(math.prod(over.values())), self.scale(-1, stored, _COUNT), _COUNT)

    def _apply(self, node: Node, parts: list[_Background]) -> _Background:
        values = [part.value for part in parts]
        sources = frozenset().union(*(part.sources for part in parts))
        if node.op == "map" and node.attr.name == "where" and values[0] == self.zero:
            return _Background(values[2], parts[0].sources | parts[2].sources)
        if self.zero in values and node.op in ("mul", "scale"):
            return parts[values.index(self.zero)]
        if self.zero in values and node.op == "add":
            return _Background(values[1 - values.index(self.zero)], sources)
        return _Background(self.like(node, values), sources)


def count_absent_cells(program: Program, inputs: Sequence[Input]) -> Rewritten:
    """`exp(X).sum(0)` becomes `mask(X, exp(X)).sum(0) + absent * exp(0)`. Nothing cancels that did not before."""
    splitter = _Splitter(program, inputs)
    for at in splitter.needed:
        node = program.nodes[at]
        counts = node.op == "sum" and splitter.has_background(node.operands[0].node)
        splitter.keep(at, (splitter.counted(node) if counts else None) or splitter.copy(at, splitter.whole))
    return splitter.finish(splitter.whole)


def split_backgrounds(program: Program, inputs: Sequence[Input], outermost: bool) -> Rewritten:
    """`exp(X)` becomes `1 + mask(X, exp(X) - 1)`, which the rules can then multiply out.

    With `outermost`, whole elementwise expressions are split, so that each takes one term for its entries.
    Otherwise only what cannot be multiplied out as it is: a map, and the shift of a full line, which may be
    far larger than what it leaves.
    """
    splitter = _Splitter(program, inputs)
    split, poles = dict[int, Ref](), set[int]()
    for at in splitter.needed:
        node = program.nodes[at]
        split[at] = splitter.copy(at, split if node.is_algebraic else splitter.whole)
        splitter.keep(at, split[at] if node.op == "sum" else splitter.copy(at, splitter.whole))
        background = splitter.backgrounds[at]
        if _has_pole(node, splitter, poles):
            poles.add(at)
        if not splitter.has_background(at) or not background.labels or at in poles:
            continue
        shift = node.op == "add" and splitter.may_be_untaken(at)
        if not node.is_algebraic or shift or (outermost and len(background.labels) == len(node.shape)):
            split[at] = splitter.split(at)
    return splitter.finish(split)


def _has_pole(node: Node, splitter: _Splitter, poles: set[int]) -> bool:
    """Is its background surely not finite? The correction would then be inf - inf."""
    if node.attr == RECIPROCAL:
        return splitter.backgrounds[node.operands[0].node].value == splitter.zero
    if node.op == "map":
        return node.attr.has_pole
    return node.op != "sum" and any(ref.node in poles and splitter.has_background(ref.node) for ref in node.operands)
