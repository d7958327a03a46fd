"""For each value, the sparse patterns outside which it is zero."""

import itertools
import math
from collections.abc import Mapping, Sequence

from ..algebra.inputs import Input
from ..algebra.ir import RECIPROCAL, Node, Ref
from ..search.values import Form

# The stored entries of one sparse value, or of any of several that have the same labels.
Pattern = tuple[Ref, ...]
_KEPT = 4  # patterns for each value
_SKEW = 3.0  # real matrices have heavy rows, so their products take more work than uniform ones


def relabel(pattern: Pattern, labels: Mapping[int, int] | Sequence[int]) -> Pattern:
    return tuple(sorted({ref.relabel(labels) for ref in pattern}))


def labels_of(pattern: Pattern) -> tuple[int, ...]:
    return tuple(dict.fromkeys(pattern[0].labels))


def label_sizes(node: Node) -> tuple[int, ...]:
    return node.shape + node.summed


class Patterns:
    """A pattern belongs to a sparse input, the identity, or a product or sum that makes a new one."""

    def __init__(self, forms: dict[int, list[Form]], inputs: Sequence[Input]) -> None:
        self.forms, self.inputs = forms, inputs
        self.stored: dict[int, float] = {}  # of the values that own a pattern
        self._patterns: dict[int, list[Pattern]] = {value: [] for value in forms}
        self._settle(list(forms))
        leaves = {value: form.node for value, own in forms.items() for form in own if form.node.op == "leaf"}
        # A sparse vector is stored densely, but its zeros are still absent entries.
        vectors = {value for value, node in leaves.items() if inputs[node.attr].sparse and len(node.shape) < 2}
        self.sparse_vectors = self._spread_zeros(vectors, through_sums=False)
        # So may be the zeros of a row sum. Moving a factor out of the sum must not turn 0 into 0 * inf.
        self.hollow = self._spread_zeros(vectors | set(filter(self.is_sparse, forms)), through_sums=True)

    def of(self, ref: Ref) -> list[Pattern]:
        """With the fewest entries first."""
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

    def product_work(self, a: Ref, b: Ref) -> float:
        """The multiplications in a product of two sparse values."""
        shared = math.prod(n for label, n in zip(a.labels, self._shape(a.node), strict=True) if label in b.labels)
        stored = self.stored_in(a.node), self.stored_in(b.node)
        diagonal = any(n <= shared for n in stored)
        return stored[0] * stored[1] / shared * (1 if diagonal else _SKEW)

    def is_product(self, node: Node) -> bool:
        """Does it multiply two sparse values that each have a label of their own?"""
        if node.op != "mul" or not all(map(self._is_sparse_throughout, node.operands)):
            return False
        a, b = (set(ref.labels) for ref in node.operands)
        return bool(a - b and b - a)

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
        pending = [value for value in values if any(not form.node.operands for form in self.forms[value])]
        for _ in range(50):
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
        if not any(below):
            return []
        if node.op == "sum":
            return [pattern for pattern in below[0] if max(pattern[0].labels) < len(node.shape)]
        zero_sets = {"add": ((0, 1),), "mul": ((0,), (1,))}.get(node.op, ((0,),))
        found = []
        for zeros in node.attr.zero_when if node.op == "map" else zero_sets:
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
        if node.op == "eye":
            return node.shape[0]
        if self.is_product(node):
            return min(node.size, self.product_work(*node.operands))
        if node.op != "sum":
            return None
        rank = len(node.shape)
        kept = [p for p in self.of(node.operands[0]) if 2 <= sum(n < rank for n in labels_of(p)) < len(labels_of(p))]
        return min(node.size, self._cells(kept[0], node.shape)) if kept else None

    def _spread_zeros(self, start: set[int], through_sums: bool) -> set[int]:
        """These values, and those that are zero wherever these are."""
        found, size = set(start), 0
        while len(found) > size:
            size = len(found)
            for value, forms in self.forms.items():
                nodes = (form.node for form in forms if through_sums or form.node.op != "sum")
                if value not in found and any(_keeps_hollow(node, found) for node in nodes):
                    found.add(value)
        return found


def _keeps_hollow(node: Node, hollow: set[int]) -> bool:
    below = [ref.node in hollow for ref in node.operands]
    if node.op == "map":
        return node.attr != RECIPROCAL and any(all(below[n] for n in zeros) for zeros in node.attr.zero_when)
    return all(below) if node.op == "add" else any(below)
