"""Gives each large expression its canonical polynomial as a form, with every term in a good order.

The rules would reach these forms too, but a power of a long sum passes the node limit first.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ...ir.inputs import Input
from ...ir.nodes import Program, Ref
from ...ir.polynomial import EYE, Expander, Polynomial, Term, TooLargeError, atom_of
from ...ir.zeros import densities
from .values import ValueGraph

TERM_LIMIT = 150
STEP_LIMIT = 20_000


class _Factor(NamedTuple):
    value: Ref
    density: float


def _labels(group: list[_Factor]) -> set[int]:
    return {label for factor in group for label in factor.value.labels}


class Seeder:
    def __init__(self, program: Program, inputs: Sequence[Input], graph: ValueGraph, values: dict[int, Ref]) -> None:
        self.nodes, self.graph, self.values = program.nodes, graph, values
        self.densities = densities(program, inputs)

    def seed(self, at: int, atoms: set[int], expanding: bool) -> None:
        """Adds the forms of a value's polynomial to the graph. Without `expanding`, sums are atoms, so that only the
        order of products changes."""

        def atom(below: int) -> Polynomial | None:
            node = self.nodes[below]
            opaque = below in atoms or (node.op == "add" and not expanding)
            return atom_of(below, len(node.shape)) if opaque else None

        try:
            polynomial = Expander(self.nodes, atom, TERM_LIMIT, STEP_LIMIT).expand(self.nodes[at])
        except TooLargeError:
            return
        # Terms with the same axes are added first, so that the small ones meet before they are broadcast.
        terms = [self.graph.scale(c, self._term(term, self.nodes[at].shape)) for term, c in polynomial.items()]
        terms.sort(key=lambda term: (len(term.labels), sorted(term.labels)))
        self.graph.merge(self.values[at], reduce(self.graph.add, terms) if terms else self.graph.const(0))

    def _term(self, term: Term, shape: tuple[int, ...]) -> Ref:
        sizes = dict(enumerate(shape)) | {-1 - n: size for n, size in enumerate(term.bound)}
        factors = [self._factor(atom, indices, sizes) for atom, indices in term.factors]
        if not factors:
            return self.graph.const(1)
        whole, sampled = (self._eliminate(factors, sizes, sampling) for sampling in (False, True))
        self.graph.merge(whole, sampled)
        if (contracted := self._in_one_pass(factors, sizes)) is not None:
            self.graph.merge(whole, self._eliminate(contracted, sizes, sampling=False))
        return whole

    def _in_one_pass(self, factors: list[_Factor], sizes: dict[int, int]) -> list[_Factor] | None:
        """Sums all but the first axis of a sparse tensor at once. One at a time, each would store a sparse result."""
        tensor = min(factors, key=lambda factor: factor.density)
        bound = {index for index in tensor.value.labels[1:] if index < 0}
        if tensor.density == 1 or len(bound) < 2:
            return None
        return self._contract(factors, [factor for factor in factors if bound & set(factor.value.labels)], sizes)

    def _contract(self, factors: list[_Factor], group: list[_Factor], sizes: dict[int, int]) -> list[_Factor]:
        """The factors, with those of the group multiplied, and summed over the indices that only they have."""
        rest = [factor for factor in factors if factor not in group]
        over = {index: sizes[index] for index in sorted(_labels(group) - _labels(rest)) if index < 0}
        density = min(1.0, math.prod(f.density for f in set(group)) * math.prod(over.values()))
        return [*rest, _Factor(self.graph.sum(self._product(group, sizes), over), density)]

    def _factor(self, atom: int, indices: tuple[int, ...], sizes: dict[int, int]) -> _Factor:
        if atom == EYE:
            return _Factor(self.graph.source("eye", indices, [sizes[i] for i in indices], None), 1 / sizes[indices[0]])
        return _Factor(self.graph.distinct(self.values[atom].relabel(indices)), self.densities[atom])

    def _eliminate(self, factors: list[_Factor], sizes: dict[int, int], sampling: bool) -> Ref:
        """Sums out the cheapest index first. With `sampling`, a result that a sparse factor is going to
        multiply is taken to be computed at that factor's entries only, and comes first."""

        def having(index: int) -> list[_Factor]:
            return [factor for factor in factors if index in factor.value.labels]

        def work(index: int) -> tuple[bool, float, int]:
            group = having(index)
            spanned = _labels(group)
            covering = [f for f in factors if set(f.value.labels) <= spanned] if sampling else group
            density = math.prod(sorted(f.density for f in set(covering))[:2]) if len(group) > 1 else group[0].density
            kept = math.prod(sizes[n] for n in spanned - {index})
            sampled = density < 1 and all(factor.density == 1 for factor in group)
            return not sampled, kept * (sizes[index] * density + (density if sampled else 1)), index

        while bound := [index for index in _labels(factors) if index < 0]:
            factors = self._contract(factors, having(min(bound, key=work)), sizes)
        return self._product(factors, sizes)

    def _product(self, factors: list[_Factor], sizes: dict[int, int]) -> Ref:
        """Multiplies the pair with the smallest result first."""

        def cells(a: _Factor, b: _Factor) -> float:
            return math.prod(sizes[n] for n in {*a.value.labels, *b.value.labels}) * min(a.density, b.density)

        factors = list(factors)
        while len(factors) > 1:
            pairs = ((m, n) for n in range(len(factors)) for m in range(n))
            m, n = min(pairs, key=lambda pair: cells(factors[pair[0]], factors[pair[1]]))
            b, a = factors.pop(n), factors.pop(m)
            factors.append(_Factor(self.graph.mul(a.value, b.value), min(a.density, b.density)))
        return factors[0].value
