"""The sparse patterns outside which each value is zero."""

import itertools
import math
from collections.abc import Mapping, Sequence

from ...ir.inputs import Input
from ...ir.nodes import Node, Ref
from ...ir.zeros import SKEW, SPARSE_BELOW, density, has_absent_cells, has_exact_zeros, zero_sets
from ..search.values import Form

# The stored entries of one sparse value, or of any of several that have the same labels.
Pattern = tuple[Ref, ...]
_KEPT = 4  # patterns for each value
_ROUNDS = 50  # estimates around a cycle of forms may fall for ever


def relabel(pattern: Pattern, labels: Mapping[int, int] | Sequence[int]) -> Pattern:
    return tuple(sorted({ref.relabel(labels) for ref in pattern}))


def labels_of(pattern: Pattern) -> tuple[int, ...]:
    return tuple(dict.fromkeys(pattern[0].labels))


class Patterns:
    """A pattern belongs to a sparse input, the identity, or a product or sum that makes a new one."""

    def __init__(self, forms: dict[int, list[Form]], inputs: Sequence[Input]) -> None:
        self.forms, self.inputs = forms, inputs
        self.stored: dict[int, float] = {}  # of the values that own a pattern
        self._patterns: dict[int, list[Pattern]] = {value: [] for value in forms}
        self._settle(list(forms))
        # A sparse vector is stored densely, but its zeros are still absent cells.
        self.with_absent_cells = self._spread_zeros(through_sums=False)
        # So may be the zeros of a row sum. Moving a factor out of the sum must not turn 0 into 0 * inf.
        self.with_empty_sums = self._spread_zeros(through_sums=True)
        self.with_exact_zeros = self._spread_exact_zeros()

    def of(self, ref: Ref) -> list[Pattern]:
        """A value's patterns, with the fewest entries first."""
        return [relabel(pattern, ref.labels) for pattern in self._patterns[ref.node]]

    def is_sparse(self, value: int) -> bool:
        return bool(self._patterns[value])

    def entries(self, pattern: Pattern) -> float:
        if len(labels_of(pattern)) < len(pattern[0].labels):
            return min(self.stored[pattern[0].node], *self._shape(pattern[0].node))
        return sum(self.stored[ref.node] for ref in pattern)

    def stored_in(self, value: int) -> float:
        """The entries of a sparse value, if it were computed."""
        return self._cells(self._patterns[value][0], self._shape(value))

    def fills_up(self, value: int) -> bool:
        """Whether the value is a sum that is expected to reach all its cells. Those are quicker to add up densely than
        to sort."""
        summed = any(form.node.op == "sum" for form in self.forms[value])
        return summed and value in self.stored and self.stored_in(value) >= math.prod(self._shape(value))

    def product_work(self, a: Ref, b: Ref) -> float:
        """The multiplications in a product of two sparse values."""
        shared = math.prod(n for label, n in zip(a.labels, self._shape(a.node), strict=True) if label in b.labels)
        stored = self.stored_in(a.node), self.stored_in(b.node)
        diagonal = any(n <= shared for n in stored)
        return stored[0] * stored[1] / shared * (1 if diagonal else SKEW)

    def is_product(self, node: Node) -> bool:
        """Whether the node multiplies two sparse values that each have a label of their own."""
        if node.op != "mul" or not all(map(self._is_sparse_throughout, node.operands)):
            return False
        a, b = (set(ref.labels) for ref in node.operands)
        return bool(a - b and b - a)

    def sparse_parts(self, concat: Node) -> list[bool]:
        """Whether each part of a `concat` has a pattern, and all the axes that its entries need."""
        parts = zip(concat.operands, concat.attr, strict=False)
        return [self.is_sparse(ref.node) and len(ref.labels) == len(concat.shape) - (n == 1) for ref, n in parts]

    def entries_side_by_side(self, concat: Node) -> float:
        across = concat.size / sum(concat.attr)
        parts = zip(concat.operands, concat.attr, self.sparse_parts(concat), strict=False)
        return sum(self.stored_in(ref.node) if is_sparse else length * across for ref, length, is_sparse in parts)

    def _is_sparse_throughout(self, ref: Ref) -> bool:
        return any(len(labels_of(pattern)) == len(ref.labels) for pattern in self._patterns[ref.node])

    def _shape(self, value: int) -> tuple[int, ...]:
        return self.forms[value][0].node.shape

    def _cells(self, pattern: Pattern, sizes: Sequence[int]) -> float:
        return self.entries(pattern) * math.prod(n for label, n in enumerate(sizes) if label not in pattern[0].labels)

    def _settle(self, values: list[int]) -> None:
        users: dict[int, set[int]] = {value: set() for value in values}
        for value in values:
            for form in self.forms[value]:
                for ref in form.node.operands:
                    users[ref.node].add(value)
        pending = [
            value
            for value in values
            if any(not form.node.operands or form.node.new_labels for form in self.forms[value])
        ]
        for _ in range(_ROUNDS):
            changed = [value for value in sorted(pending) if self._update(value)]
            pending = list({user for value in changed for user in users[value]})

    def _update(self, value: int) -> bool:
        shape = self._shape(value)
        if len(shape) < 2:
            return False  # a vector is always stored densely
        found = set(self._patterns[value])
        for form in self.forms[value]:
            found.update(self._inherited(form.node))
            if (stored := self._own(form.node)) is not None and stored < 0.99 * self.stored.get(value, math.inf):
                self.stored[value] = stored
                found.add((Ref(value, tuple(range(len(shape)))),))
        best = sorted(found, key=lambda pattern: (len(pattern), self._cells(pattern, shape), pattern))[:_KEPT]
        changed, self._patterns[value] = best != self._patterns[value], best
        return changed

    def _inherited(self, node: Node) -> list[Pattern]:
        below = [self.of(ref) for ref in node.operands]
        if not any(below) or node.op in ("fold", "top"):
            return []
        if node.op == "sum":
            return [pattern for pattern in below[0] if max(pattern[0].labels) < len(node.shape)]
        found = []
        for zeros in zero_sets(node):
            for parts in itertools.product(*(below[n] for n in zeros)):
                union = tuple(sorted(set(itertools.chain(*parts))))
                aligned = all(sorted(ref.labels) == sorted(labels_of(union)) for ref in union)
                if len(union) == 1 or aligned:
                    found.append(union)
        return [pattern for pattern in found if len(labels_of(pattern)) > 1]

    def _own(self, node: Node) -> float | None:
        """The number of entries, if the node makes a pattern of its own."""
        if node.op == "leaf":
            return max(1, self.inputs[node.attr].stored) if self.inputs[node.attr].sparse else None
        if node.op in ("eye", "one_hot"):
            return node.size * density(node, (), self.inputs)
        if self.is_product(node):
            return min(node.size, self.product_work(*node.operands))
        if node.op == "concat":
            stored = self.entries_side_by_side(node)
            return stored if stored < SPARSE_BELOW * node.size else None
        if node.op != "sum":
            return None
        rank = len(node.shape)
        kept = [p for p in self.of(node.operands[0]) if 2 <= sum(n < rank for n in labels_of(p)) < len(labels_of(p))]
        return min(node.size, self._cells(kept[0], node.shape)) if kept else None

    def _spread_exact_zeros(self) -> set[int]:
        """The values whose zeros all absorb inf and NaN, in some form."""
        found, size = set[int](), -1
        while len(found) > size:
            size = len(found)
            for value in self.forms.keys() - found:
                nodes = (form.node for form in self.forms[value])
                if any(has_exact_zeros(node, [ref.node in found for ref in node.operands]) for node in nodes):
                    found.add(value)
        return found

    def _spread_zeros(self, through_sums: bool) -> set[int]:
        """The values that have absent cells in some form."""
        found, size = set[int](), -1
        while len(found) > size:
            size = len(found)
            for value in self.forms.keys() - found:
                nodes = (form.node for form in self.forms[value] if through_sums or not form.node.reduces)
                if any(has_absent_cells(n, [ref.node in found for ref in n.operands], self.inputs) for n in nodes):
                    found.add(value)
        return found
