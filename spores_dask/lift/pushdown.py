"""Pushes selections down to the leaves, so that only what is selected is computed.

An index that is longer than its axis selects nothing: it is the key of a join, and becomes a `take`. Parts that lie
side by side become a `concat`. Whether to build either is the planner's choice.

Parts along the longest axis, and those of an assignment, lie in different chunks. A large value that is made from them
has its *boundaries*, and a sum of it is taken part by part. Where nothing better can be done, selecting and putting
together are products with one-hot matrices.
"""

import math
from collections.abc import Mapping, Sequence
from functools import reduce

from ..ir.inputs import Input
from ..ir.nodes import FLOAT, Node, Ref, mask
from .derived import Derived, IndexArray, dense, index_name, name_of, taken
from .expressions import Expressions
from .indices import Index, overlap, within
from .layers import THIN, Described, Layers, depth_first

_FRESH = -10  # labels from here down are nobody else's
_TALLEST = 40  # operators under a small value that are worth computing again for a selection

Pick = tuple[Index, int]  # for a label: the positions, and the label that runs along them. Tied labels share that.
Segment = tuple[Index, Ref]  # of a concatenation: where it lies along the label, and its value, which is shorter there
KeptPositions = tuple[tuple[int, ...], Ref]  # some axes of a hidden array, and where they are not filtered away
_Request = tuple[int, tuple[Pick | None, ...]]  # a node, and a pick for each axis, whose label is the first tied axis


class Selecting(Expressions):
    def __init__(self, layers: Layers, rational: bool = False) -> None:
        super().__init__(rational)
        self.layers = layers
        self.leaves: list[str] = []  # the layer of each input
        self.derived: dict[str, Derived] = {}
        self.skipped: list[Ref] = []  # what stock Dask would compute, and we need not
        self.masks: dict[str, Ref] = {}  # that filter hidden arrays
        self.keys: dict[Index, Ref] = {}  # the values of indices that are part of the program
        self._arrays: dict[str, tuple[Described, Input, Ref]] = {}
        self._names: dict[int, str] = {}  # of the nodes that are such an array
        self._taken: dict[_Request, Ref] = {}
        self._concatenations: dict[int, tuple[int, list[Segment]]] = {}
        self._boundaries: dict[int, dict[int, tuple[Index, ...]]] = {}
        self._heights: list[int] = []
        self._joined: set[int] = set()

    def read(self, name: str, described: Described, statistics: Input, derived: Derived | None = None) -> Ref:
        if name not in self._arrays:
            self._arrays[name] = described, statistics, self.leaf(statistics)
            self.leaves += [name] * (len(self.inputs) - len(self.leaves))
            self._names[self._arrays[name][2].node] = name
            self.derived |= {name: derived} if derived else {}
        return self._arrays[name][2]

    def stored(self, ref: Ref) -> Ref:
        """A mask that is true at the entries of a sparse array. Only an input's may hold a zero."""
        if (node := self.nodes[ref.node]).op == "variable":
            return self.stored(node.operands[0].relabel(ref.labels))
        if node.op != "leaf" or not self.inputs[node.attr].sparse:
            return self.function("not_equal", (ref, self.const(0)), (FLOAT, FLOAT), "bool")
        pattern = self.leaf(self.inputs[node.attr]._replace(pattern_only=True, dtype="bool"))
        self.leaves.append(self.leaves[node.attr])
        return Ref(pattern.node, ref.labels)

    def select(self, ref: Ref, picks: Mapping[int, Pick]) -> Ref:
        """A pick of one position drops its label."""
        request, labels = _request(ref, picks)
        for needed in depth_first([request], self._below):
            if needed not in self._taken:
                self._taken[needed] = self._take(needed)
        return self._taken[request].relabel(labels)

    def concatenate(self, label: int, parts: Sequence[Segment], dtype: str) -> Ref:
        """The parts cover the axis, and do not overlap."""
        parts = [part for part in parts if part[0].length]
        if len(parts) == 1 and parts[0][0].takes_all:
            return parts[0][1]
        ring = FLOAT if "float" in dtype else "int64"
        if is_beside := self._lie_side_by_side(label, parts):
            lengths = [index.length for index, _ in parts]
            whole = self.concat(label, [ref for _, ref in parts], lengths, FLOAT if ring == FLOAT else dtype)
        else:
            nonzero = (part for part in parts if self._fill_values[part[1].node] != (0, set()))
            terms = [self._scattered(label, *part, ring) for part in nonzero]
            whole = reduce(lambda a, b: self.add(a, b, ring), terms) if terms else self.const(0)
            whole = self.cast(whole, ring, dtype) if dtype == "uint64" else whole
        if label in whole.labels and all({*ref.labels} <= {*whole.labels} for _, ref in parts):
            axes = {label: axis for axis, label in enumerate(whole.labels)}
            self._concatenations[whole.node] = axes[label], [(index, ref.relabel(axes)) for index, ref in parts]
            boundaries = self._boundaries.get(whole.node, {}) | {axes[label]: tuple(index for index, _ in parts)}
            self._boundaries |= {} if is_beside or self.is_small(whole.node) else {whole.node: boundaries}
        return whole

    def sum(self, a: Ref, over: Mapping[int, int], dtype: str = FLOAT) -> Ref:
        if not (a.node in self._boundaries and over.keys() & a.labels):
            return super().sum(a, over, dtype)
        label, parts = self._split(a)
        if label not in over:
            return self.concatenate(label, [(index, self.sum(part, over, dtype)) for index, part in parts], dtype)
        totals = [self.sum(part, {**over, label: index.length}, dtype) for index, part in parts]
        return reduce(lambda a, b: self.add(a, b, dtype), totals)

    def fold(self, reducer: str, operands: Sequence[Ref], over: Mapping[int, int], dtype: str) -> Ref:
        if not (operands[0].node in self._boundaries and over.keys() & operands[0].labels):
            return super().fold(reducer, operands, over, dtype)
        label, parts = self._split(operands[0])
        if label not in over:
            return self.concatenate(
                label, [(index, self.fold(reducer, [part], over, dtype)) for index, part in parts], dtype
            )
        totals = [self.fold(reducer, [part], {**over, label: index.length}, dtype) for index, part in parts]
        return reduce(lambda a, b: self.function(reducer, (a, b), (dtype, dtype), dtype), totals)

    def intern(self, node: Node) -> Ref:
        ref = super().intern(node)
        if ref.node == len(self._heights):
            self._heights.append(1 + max((self._heights[ref.node] for ref in node.operands), default=0))
            is_join = node.op == "take" and self.nodes[node.operands[0].node].size > node.summed[0]
            if (
                len(node.shape) > 1
                and not node.reduces
                and (is_join or any(r.node in self._joined for r in node.operands))
            ):
                self._joined.add(ref.node)
            if self._boundaries and not node.reduces and not self.is_small(ref.node):
                below = ((ref, self._boundaries.get(ref.node, {})) for ref in node.operands)
                boundaries = {ref.labels[axis]: indices for ref, found in below for axis, indices in found.items()}
                if boundaries := {label: indices for label, indices in boundaries.items() if label < len(node.shape)}:
                    self._boundaries[ref.node] = boundaries
        return ref

    def kept(self, name: str) -> list[KeptPositions]:
        described = self.layers.describe(name)
        if described.flat and described.filters:
            return [(described.axes, self._all_of(described.filters[0]))]
        return [((n,), self._all_of(masks).relabel([n])) for n, masks in enumerate(described.filters) if masks]

    def masked(self, x: Ref, chosen: Ref, dtype: str) -> Ref:
        """The value with zero where it is not chosen, even if it is NaN there. A mask of an axis goes below large
        algebra, which the search could not look into otherwise."""

        def where(pattern: Ref, value: Ref, dtype: str) -> Ref:
            return self.function("where", (pattern, value, self.const(0)), ("bool", dtype, dtype), dtype)

        def below(use: tuple[int, int]) -> list[tuple[int, int]]:
            node, axis = self.nodes[use[0]], use[1]
            is_beside = node.op == "concat" and node.dtype == FLOAT and axis not in node.operands[-1].labels
            is_open = ((node.is_algebraic and node.op != "copy") or is_beside) and not self.is_small(use[0])
            return [(ref.node, ref.labels.index(axis)) for ref in node.operands if is_open and axis in ref.labels]

        if len(chosen.labels) != 1 or chosen.labels[0] not in x.labels:
            return where(chosen, x, dtype)
        top, made = (x.node, x.labels.index(chosen.labels[0])), dict[tuple[int, int], Ref]()
        for at, axis in depth_first([top], below):
            node, pattern = self.nodes[at], Ref(chosen.node, (axis,))
            parts = [
                made[ref.node, ref.labels.index(axis)].relabel(ref.labels) if axis in ref.labels
                else self.mul(pattern, ref) if node.op == "add" or (node.op == "concat" and n < len(node.attr)) else ref
                for n, ref in enumerate(node.operands if below((at, axis)) else ())
            ]  # fmt: skip
            whole = Ref(at, tuple(range(len(node.shape))))
            made[at, axis] = (
                self.like(node, parts) if parts else where(pattern, whole, dtype if at == x.node else FLOAT)
            )
        return made[top].relabel(x.labels)

    def unflattened(self, x: Ref, label: int, sizes: Mapping[int, int]) -> Ref:
        """The value with new labels of these sizes in the place of one, row by row. Large values are made with them
        from the start."""

        def below(use: tuple[int, int]) -> list[tuple[int, int]]:
            node = self.nodes[use[0]]
            is_open = (node.operator.elementwise or node.op == "sum") and not self.is_small(use[0])
            return [(ref.node, ref.labels.index(use[1])) for ref in node.operands if is_open and use[1] in ref.labels]

        def renamed(ref: Ref, labels: Sequence[int]) -> Ref:
            return Ref(ref.node, tuple(axis if axis in sizes else labels[axis] for axis in ref.labels))

        if len(sizes) == 1 or label not in x.labels:
            return Ref(x.node, tuple(next(iter(sizes)) if axis == label else axis for axis in x.labels))
        flat = self.const(0)
        for new, size in sizes.items():
            flat = self.add(self.scale(size, flat, "int64"), self.positions(new, size), "int64")
        top, made = (x.node, x.labels.index(label)), dict[tuple[int, int], Ref]()
        for at, axis in depth_first([top], below):
            node, size = self.nodes[at], self.nodes[at].shape[axis]
            if below((at, axis)):
                parts = (
                    renamed(made[ref.node, ref.labels.index(axis)], ref.labels) if axis in ref.labels else ref
                    for ref in node.operands
                )
                made[at, axis] = self.like(node, list(parts))
            else:
                ring, whole = FLOAT if "float" in node.dtype else "int64", Ref(at, tuple(range(len(node.shape))))
                spread = self._product(self.one_hot(flat, axis, size), whole, ring, is_exact=not self._sparse[at])
                made[at, axis] = Expressions.sum(self, spread, {axis: size}, ring)
                made[at, axis] = self.cast(made[at, axis], ring, node.dtype if node.dtype == "uint64" else ring)
        return renamed(made[top], x.labels)

    def _all_of(self, masks: frozenset[str]) -> Ref:
        refs = map(self.masks.__getitem__, sorted(masks))
        return reduce(lambda a, b: self.function("logical_and", (a, b), ("bool", "bool"), "bool"), refs)

    def values_of(self, index: Index, label: int) -> Ref:
        if index in self.keys:
            return self.keys[index].relabel([label])
        if isinstance(index.positions, range):
            start = self.scalar(index.positions.start, "int64")
            if index.length == 1:
                return start
            steps = self.scale(index.positions.step, self.positions(label, index.length), "int64")
            return self.add(steps, start, "int64")
        return self.read(index_name(index), *dense(((index.length,),), "int64"), self._array(index)).relabel([label])

    def _array(self, index: Index) -> IndexArray:
        return IndexArray(index, len(self.layers.describe(index.layer).chunks[0]) if index.layer else 0)

    def _lie_side_by_side(self, label: int, parts: Sequence[Segment]) -> bool:
        """Whether the parts follow each other along an axis that is not the longest."""
        end = 0
        for index, _ in parts:
            if not (isinstance(index.positions, range) and index.positions == range(end, end := end + index.length)):
                return False
        return any(size > end for other, size in self.sizes(ref for _, ref in parts).items() if other != label)

    def _split(self, a: Ref) -> tuple[int, list[Segment]]:
        axis, indices = next(iter(self._boundaries[a.node].items()))
        label = a.labels[axis]
        self.skipped.append(a)
        return label, [(index, self.select(a, {label: (index, label)})) for index in indices]

    def is_small(self, at: int) -> bool:
        """Whether the value is cheap to store. A matrix that is made from a join is not, however thin it is."""
        node = self.nodes[at]
        return at not in self._joined and node.size <= THIN * max(node.shape, default=1)

    def _way(self, request: _Request) -> str:
        at, picks = request
        node, picked = self.nodes[at], {axis: pick[0] for axis, pick in enumerate(picks) if pick}
        if not picked:
            return "keep"
        if node.op == "table" and isinstance(node.attr, range):
            return "count"
        if keys := _join_keys(picks):
            if at in self._concatenations:
                return "join" if self._concatenations[at][0] in keys else "rejoin"
            # The laws of joins lead back from the leaves, but not to them.
            is_open = node.operator.elementwise or node.op == "sum"
            return "push" if is_open and at not in self._names and not self.is_small(at) else "join"
        if at in self._names:
            return "copy"
        if at in self._concatenations and (axis := self._concatenations[at][0]) in picked:
            return "multiply" if picked[axis].layer else "rejoin"
        if at in self._concatenations:
            return "rejoin"
        if node.op == "lapack" and picked.keys() & {ref.labels[0] for ref in node.operands[2:]}:
            return "multiply"
        if node.op == "take" and len({pick[1] for pick in picks if pick}) < len(picked):
            return "multiply"
        if node.op == "variable":  # whose derivative has to reach all of it
            return "multiply"
        if (
            not node.operands
            or picked.keys() & node.new_labels
            or (node.op == "one_hot" and len(picked) == len(picks) - 1)
        ):
            return "multiply"
        shrinks = all(2 * index.length <= index.size for index in picked.values())
        return "push" if not self.is_small(at) or (shrinks and self._heights[at] <= _TALLEST) else "multiply"

    def _below(self, request: _Request) -> list[_Request]:
        if request in self._taken or self._way(request) != "push":
            return []
        picks = {axis: pick for axis, pick in enumerate(request[1]) if pick}
        return [_request(ref, picks)[0] for ref in self.nodes[request[0]].operands]

    def _take(self, request: _Request) -> Ref:
        at, node = request[0], self.nodes[request[0]]
        whole, picks = Ref(at, tuple(range(len(node.shape)))), {n: pick for n, pick in enumerate(request[1]) if pick}
        match self._way(request):
            case "push":
                requests = (_request(ref, picks) for ref in node.operands)
                return self.like(node, [self._taken[below].relabel(labels) for below, labels in requests])
            case "copy":
                return self._copied(self._names[at], picks)
            case "count":
                steps = self.scale(node.attr.step, self.values_of(picks[0][0], 0), "int64")
                return self.add(steps, self.scalar(node.attr.start, "int64"), "int64")
            case "join":
                keys = _join_keys(request[1])
                table = self.select(whole, {axis: pick for axis, pick in picks.items() if axis not in keys})
                for axis, index in keys.items():
                    table = self.take(table, axis, self.values_of(index, axis), self.nodes[table.node].dtype)
                return table
            case "rejoin":
                return self._rejoined(at, picks)
            case "multiply":
                return self._multiplied(whole, picks)
        return whole

    def _copied(self, name: str, picks: Mapping[int, Pick]) -> Ref:
        """A leaf of its own, which reads only the chunks and the rows that it needs."""
        axes = self._arrays[name][1].axes
        for group in sorted({label for _, label in picks.values()}):
            tied = {axes[axis]: index for axis, (index, label) in picks.items() if label == group}
            derived, described, statistics = taken(name, *self._arrays[name][:2], tied)
            self.derived |= {index_name(index): self._array(index) for index in tied.values()}
            self.read(
                name := name_of("take", *derived[:3], [index.token for index in tied.values()]),
                described,
                statistics,
                derived,
            )
        return self._arrays[name][2].relabel({axis: n for n, axis in enumerate(axes)})

    def _rejoined(self, at: int, picks: Mapping[int, Pick]) -> Ref:
        (axis, parts), dtype = self._concatenations[at], self.nodes[at].dtype
        if axis not in picks:
            return self.concatenate(axis, [(index, self.select(ref, picks)) for index, ref in parts], dtype)
        (index, label), pieces = picks[axis], []
        tied = {n: other for n, (other, group) in picks.items() if group == label and n != axis}
        if any(other.layer for other in tied.values()):
            return self._multiplied(Ref(at, tuple(range(len(self.shape(at))))), picks)
        for part, ref in parts:
            places, inside = overlap(index, part)
            if places.length:
                local_picks = {n: (within(other, places), label) for n, other in tied.items()} | {axis: (inside, label)}
                pieces.append((places, self.select(ref, {**picks, **local_picks})))
        return self.concatenate(label, pieces, dtype)

    def _multiplied(self, x: Ref, picks: Mapping[int, Pick]) -> Ref:
        """The longest axis first, so that tied points never meet all of it."""
        dtype = self.nodes[x.node].dtype
        ring = FLOAT if "float" in dtype else "int64"
        for label, (index, new) in sorted(picks.items(), key=lambda item: -item[1][0].size):
            chosen = self._indicator(index, _FRESH - new, label, few=_FRESH - new in x.labels and index.size <= THIN)
            x = self.sum(self._product(chosen, x, ring), {label: index.size}, ring)
        x = self.cast(x, ring, dtype) if dtype == "uint64" else x
        return Ref(x.node, tuple(_FRESH - label if label <= _FRESH else label for label in x.labels))

    def _scattered(self, label: int, index: Index, part: Ref, ring: str) -> Ref:
        chosen, over = self._indicator(index, _FRESH, label), {_FRESH: index.length}
        if label not in part.labels:
            return self._product(self.sum(chosen, over, "int64"), part, ring, is_exact=True)
        moved = Ref(part.node, tuple(_FRESH if axis == label else axis for axis in part.labels))
        return Expressions.sum(self, self._product(chosen, moved, ring), over, ring)

    def _indicator(self, index: Index, along: int, label: int, few: bool = False) -> Ref:
        values = self.values_of(index, along)
        if index.length > 1 and not few:
            return self.one_hot(values, label, index.size)
        return self.function("equal", (values, self.positions(label, index.size)), ("int64",) * 2, "bool")

    def _product(self, chosen: Ref, x: Ref, ring: str, is_exact: bool = False) -> Ref:
        """The value at the chosen cells, as a product where that is allowed. The search may look into a product, and
        not into a mask. That pays only if the result is too large to store. And only an absent cell keeps inf and NaN
        out of a product."""
        sizes = self.sizes([chosen, x])
        kept = [size for label, size in sizes.items() if label not in x.labels or label not in chosen.labels]
        is_small = math.prod(kept) <= THIN * max(kept, default=1)
        if ring == FLOAT and (is_exact or is_small or self.ordered or not self.is_sparse(chosen)):
            return self.map(mask(), (chosen, x))
        return self.mul(chosen, x, ring)


def _join_keys(picks: Sequence[Pick | None]) -> dict[int, Index]:
    """The indices that are longer than their axes, and tied to no other."""
    labels = [pick[1] for pick in picks if pick]
    untied = {axis: pick[0] for axis, pick in enumerate(picks) if pick and labels.count(pick[1]) == 1}
    return {axis: index for axis, index in untied.items() if index.length > index.size}


def _request(ref: Ref, picks: Mapping[int, Pick]) -> tuple[_Request, list[int]]:
    """The picks by the node's own axes, and the user's label for each axis of the result."""
    labels = [picks[label][1] if label in picks else label for label in ref.labels]
    picked = [picks[label][1] if label in picks else None for label in ref.labels]
    by_axis = (
        (picks[label][0], picked.index(new))
        if new is not None and not (picks[label][0].takes_all and picked.count(new) == 1)
        else None
        for label, new in zip(ref.labels, picked, strict=True)
    )
    return (ref.node, tuple(by_axis)), labels
