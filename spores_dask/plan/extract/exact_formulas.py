"""Exact formulas, which compute single cells of a multiplied-out sum as they were written, should they lose their
digits."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...ir.inputs import Input, least_large
from ...ir.nodes import Node, Ref
from ..machine import Machine
from ..search.values import Form, Origin

_MOST_OPERATORS = 100
_LONGEST_INNER_SUM = 4096  # the outermost sum is taken in slices, and the others whole
_SMALL_CELLS = 2**22  # a sparse input of this size can be brought together, and made dense, for an inner sum
_BLAS_GAIN = 20  # how much cheaper a product is inside a sum


class ExactFormula(NamedTuple):
    forms: dict[int, Form]  # of the sum, and of the large values under it
    leaves: tuple[int, ...]  # the values that it reads
    cell_work: float  # operations for one cell


class ExactFormulas:
    def __init__(self, forms: dict[int, list[Form]], inputs: Sequence[Input], machine: Machine) -> None:
        self.inputs, self.machine, self.least_large = inputs, machine, least_large(inputs)
        self.basis = _basis(forms)

    def is_sum(self, value: int) -> bool:
        return value in self.basis and self.basis[value].node.op == "sum"

    def is_sum_of_squares(self, value: int) -> bool:
        body = self.basis.get(self.basis[value].node.operands[0].node)
        return body is not None and body.node.op == "mul" and len(set(body.node.operands)) == 1

    def has_square(self, value: int) -> bool:
        """Whether a factor of the sum's terms comes twice, as in a weighted distance."""
        pending, seen = [self.basis[value].node.operands[0]], set[Ref]()
        while pending:
            if (ref := pending.pop()) in seen:
                return True
            seen.add(ref)
            if (form := self.basis.get(ref.node)) and form.node.op == "mul":
                pending += [below.relabel(ref.labels) for below in form.node.operands]
        return False

    def of(self, value: int) -> ExactFormula | None:
        """A sum's exact formula, or None if a cell would need a long inner sum, or all of an input in one place."""
        top = self.basis[value].node
        sizes, rank = [*top.shape, *top.summed], len(top.shape)
        outer, forms, leaves, work = len(sizes), {value: self.basis[value]}, dict[int, None](), 0.0
        for count, (ref, share) in enumerate(self._walk(top.operands[0], sizes)):
            if count > _MOST_OPERATORS:
                return None
            if self._is_computed(ref.node):
                forms[ref.node] = self.basis[ref.node]
                work += share * math.prod(sizes[label] for label in ref.labels if label >= rank)
            elif self._can_read(ref, rank, outer):
                leaves[ref.node] = None
            else:
                return None
        fits = math.prod(sizes[outer:]) <= _LONGEST_INNER_SUM
        return ExactFormula(forms, tuple(leaves), work) if fits else None

    def _walk(self, start: Ref, sizes: list[int]) -> Iterator[tuple[Ref, float]]:
        """Each use of a value, and the share of an operation that a cell of it costs. Adds inner sums to `sizes`."""
        pending, seen = [(start, 1.0)], set()
        while pending:
            ref, share = pending.pop()
            if ref in seen:
                continue
            seen.add(ref)
            node = self.basis[ref.node].node if self._is_computed(ref.node) else None
            yield ref, share if node and node.op == "mul" else 1.0
            if node is not None:
                labels = [*ref.labels, *range(len(sizes), len(sizes) + len(node.summed))]
                sizes += node.summed
                pending += [(below.relabel(labels), 1 / _BLAS_GAIN if node.summed else 1.0) for below in node.operands]

    def _is_computed(self, value: int) -> bool:
        form = self.basis.get(value)
        if form is None or form.node.new_labels or form.node.op in ("lapack", "take", "concat"):
            return False
        return bool(form.node.operands) and form.node.is_large(self.least_large)

    def _can_read(self, ref: Ref, rank: int, outer: int) -> bool:
        node: Node | None = self.basis[ref.node].node if ref.node in self.basis else None
        if len(set(ref.labels)) < len(ref.labels):
            return False
        if node is not None and node.op == "one_hot":
            return max(ref.labels) < outer or node.size <= _SMALL_CELLS
        if node is None or node.op != "leaf" or not ref.labels:
            return True
        leaf, memory = self.inputs[node.attr], self.machine.task_memory * self.machine.threads
        # An input that streams through memory would have to stay there until the sum over its rows is known.
        streams = leaf.placement == "lazy" and ref.labels[0] >= rank and 24 * leaf.stored > memory / 2
        return not streams and not (leaf.sparse and max(ref.labels) >= outer and node.size > _SMALL_CELLS)


def _basis(forms: dict[int, list[Form]]) -> dict[int, Form]:
    """A form for each value of the basis, without a cycle. The search may have found that two nodes of the basis are
    equal, as a and (a - b) + b are. A value's form must not lead back to it, so they are chosen from the inputs up."""
    pending = {
        value: found for value, known in forms.items() if (found := [f for f in known if Origin.BASIS in f.origin])
    }
    basis: dict[int, Form] = {}
    while True:
        count = len(basis)
        for value, candidates in list(pending.items()):
            if ready := [form for form in candidates if not any(ref.node in pending for ref in form.node.operands)]:
                basis[value] = max(ready, key=lambda form: form.node.op == "sum")
                del pending[value]
        if len(basis) == count:
            return basis
