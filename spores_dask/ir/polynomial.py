"""The paper's canonical form, which decides whether two values are equal: a polynomial of sum-product terms.

Its coefficients are rational. A term is a product of indexed atoms, summed over its bound indices. Free indices count
from 0 and bound ones from -1 downwards, numbered canonically, so terms that differ only in the names of their bound
indices are equal tuples.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from .nodes import RECIPROCAL, Node, Program, Ref, UnknownOperatorError

EYE = -1  # the atom of the identity matrix
Indices = tuple[int, ...]
Factor = tuple[int, Indices]


class Term(NamedTuple):
    factors: tuple[Factor, ...]
    bound: tuple[int, ...]  # the sizes of indices -1, -2, ...


Polynomial = dict[Term, Fraction]
ONE = Term((), ())


class TooLargeError(ValueError):
    """Raised when the canonical form is past its size limit."""


class Expander:
    """Multiplies nodes out. `atom` returns None to look inside a node, or the atom that stands for it."""

    def __init__(
        self,
        nodes: Sequence[Node],
        atom: Callable[[int], Polynomial | None],
        term_limit: int,
        step_limit: int,
    ) -> None:
        self.nodes, self.atom = nodes, atom
        self.term_limit, self.step_limit, self.steps = term_limit, step_limit, 0
        self.symmetries: dict[int, list[Indices]] = {EYE: [(0, 1), (1, 0)]}
        self._expanded: dict[int, Polynomial] = {}

    def of(self, ref: Ref) -> Polynomial:
        """The polynomial of a reference, whose free indices are the reference's labels."""
        if ref.node not in self._expanded:
            atom = self.atom(ref.node)
            self._expanded[ref.node] = self.expand(self.nodes[ref.node]) if atom is None else atom
        return self.rename(self._expanded[ref.node], ref.labels)

    def expand(self, node: Node) -> Polynomial:
        parts = [self.of(ref) for ref in node.operands]
        match node.op:
            case "const":
                return self._collect([(ONE, node.attr)])
            case "eye":
                return atom_of(EYE, 2)
            case "copy":
                return parts[0]
            case "scale":
                return self._collect((term, c * node.attr) for term, c in parts[0].items())
            case "add":
                return self._collect(itertools.chain(*(part.items() for part in parts)))
            case "mul":
                pairs = itertools.product(*(part.items() for part in parts))
                return self._collect((self._times(a, b), c * d) for (a, c), (b, d) in pairs)
            case "sum":
                return self._collect(self._summed(term, c, node.over) for term, c in parts[0].items())
        raise UnknownOperatorError(node, "the canonical form")

    def rename(self, polynomial: Polynomial, labels: Sequence[int]) -> Polynomial:
        if list(labels) == list(range(len(labels))):
            return polynomial
        new = dict(enumerate(labels))
        return self._collect(self._tidy(_substitute(t.factors, new), t.bound, c) for t, c in polynomial.items())

    def _collect(self, terms: Iterable[tuple[Term, Fraction]]) -> Polynomial:
        total: Polynomial = {}
        for term, coefficient in terms:
            total[term] = total.get(term, 0) + coefficient
            if len(total) > self.term_limit:
                raise TooLargeError(f"it has more than {self.term_limit:,} terms when multiplied out")
        return {term: coefficient for term, coefficient in total.items() if coefficient}

    def _times(self, a: Term, b: Term) -> Term:
        apart = {-1 - n: -1 - n - len(a.bound) for n in range(len(b.bound))}
        return self._tidy([*a.factors, *_substitute(b.factors, apart)], a.bound + b.bound, Fraction(1))[0]

    def _summed(self, term: Term, coefficient: Fraction, over: dict[int, int]) -> tuple[Term, Fraction]:
        binders = {label: -1 - len(term.bound) - n for n, label in enumerate(over)}
        return self._tidy(_substitute(term.factors, binders), (*term.bound, *over.values()), coefficient)

    def _tidy(self, factors: list[Factor], bound: Sequence[int], coefficient: Fraction) -> tuple[Term, Fraction]:
        factors, merged = _apply_identities(factors)
        used = {index for _, indices in factors for index in indices}
        sizes = {-1 - n: size for n, size in enumerate(bound) if -1 - n not in merged}
        repeats = math.prod(size for index, size in sizes.items() if index not in used)
        return self._number(factors, {i: size for i, size in sizes.items() if i in used}), coefficient * repeats

    def _number(self, factors: list[Factor], sizes: dict[int, int]) -> Term:
        """The term with its bound indices numbered canonically. Parts that share none are numbered apart, which keeps
        powers cheap."""
        parts = sorted(self._search(part, {i: sizes[i] for i in bound}, sizes) for bound, part in _connected(factors))
        result: list[Factor] = []
        bound: tuple[int, ...] = ()
        for part in parts:
            result += _substitute(part.factors, {-1 - n: -1 - n - len(bound) for n in range(len(part.bound))})
            bound += part.bound
        return Term(tuple(result), bound)

    def _search(self, factors: list[Factor], colours: dict[int, int], sizes: dict[int, int]) -> Term:
        """The least numbering, by colour refinement, trying each way to break a tie that remains."""
        self.steps += len(factors)
        if self.steps > self.step_limit:
            raise TooLargeError(f"multiplying it out takes more than {self.step_limit:,} steps")
        colours = self._refine(factors, colours)
        ties = [colour for colour, count in Counter(colours.values()).items() if count > 1]
        if not ties:
            order = sorted(colours, key=colours.__getitem__)
            numbered = _substitute(factors, {index: -1 - n for n, index in enumerate(order)})
            return Term(tuple(sorted(map(self._least, numbered))), tuple(sizes[index] for index in order))
        tied = [index for index, colour in colours.items() if colour == min(ties)]
        whole = sorted(map(self._least, factors))
        choices = (
            [tied[0]]
            + [  # indices that can be swapped give the same result
                index
                for index in tied[1:]
                if sorted(map(self._least, _substitute(factors, {index: tied[0], tied[0]: index}))) != whole
            ]
        )
        return min(self._search(factors, colours | {index: -1}, sizes) for index in choices)

    def _refine(self, factors: list[Factor], colours: dict[int, int]) -> dict[int, int]:
        while True:
            count = len(set(colours.values()))
            if count == len(colours):
                return colours
            seen: dict[int, list[Factor]] = {index: [] for index in colours}
            for atom, indices in factors:
                for index in colours.keys() & indices:
                    view = tuple(-1 if i == index else i if i >= 0 else -3 - colours[i] for i in indices)
                    seen[index].append(self._least((atom, view)))
            signature = {index: (colours[index], tuple(sorted(seen[index]))) for index in colours}
            rank = {key: n for n, key in enumerate(sorted(set(signature.values())))}
            colours = {index: rank[signature[index]] for index in colours}
            if len(rank) == count:
                return colours

    def _least(self, factor: Factor) -> Factor:
        atom, indices = factor
        if atom not in self.symmetries:
            return factor
        return atom, min(tuple(indices[n] for n in order) for order in self.symmetries[atom])


def atom_of(atom: int, rank: int) -> Polynomial:
    return {Term(((atom, tuple(range(rank))),), ()): Fraction(1)}


def _substitute(factors: Iterable[Factor], new: Mapping[int, int]) -> list[Factor]:
    return [(atom, tuple([new.get(index, index) for index in indices])) for atom, indices in factors]


def _apply_identities(factors: list[Factor]) -> tuple[list[Factor], set[int]]:
    """Gives the indices that identity matrices tie together one name. Returns the names that went."""
    ties = [indices for atom, indices in factors if atom == EYE]
    if not ties:
        return factors, set()
    groups: list[set[int]] = []
    for tie in ties:
        touching = [group for group in groups if group.intersection(tie)]
        groups = [group for group in groups if group not in touching] + [set(tie).union(*touching)]
    new = {index: max(group) for group in groups for index in group if index != max(group)}
    between_free = [(EYE, (index, kept)) for index, kept in new.items() if index >= 0]
    return _substitute((factor for factor in factors if factor[0] != EYE), new) + between_free, set(new)


def _connected(factors: list[Factor]) -> list[tuple[set[int], list[Factor]]]:
    parts: list[tuple[set[int], list[Factor]]] = []
    for factor in factors:
        linked, members, apart = {index for index in factor[1] if index < 0}, [factor], []
        for indices, others in parts:
            if indices & linked:
                linked, members = linked | indices, members + others
            else:
                apart.append((indices, others))
        parts = [*apart, (linked, members)]
    return parts


TERM_LIMIT = 5_000
STEP_LIMIT = 200_000
RANK_LIMIT = 6  # of an opaque map, whose axes are tried in every order


def same_value(program: Program) -> bool:
    """Whether the two outputs are equal for all values of the leaves. Raises `TooLargeError` past the limits."""
    forms = _CanonicalForms(program.nodes)
    # In dependency order, so that a deep program does not recurse deeply.
    for at in program.needed:
        forms.expander.of(Ref(at, tuple(range(len(program.nodes[at].shape)))))
    left, right = map(forms.expander.of, program.outputs)
    return left == right


class _CanonicalForms:
    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self.nodes = nodes
        self.expander = Expander(nodes, self._atom, TERM_LIMIT, STEP_LIMIT)
        self._atoms: dict[Hashable, int] = {}

    def _atom(self, at: int) -> Polynomial | None:
        node = self.nodes[at]
        if node.op == "map":
            return self._map(node)
        if node.operator.algebraic:
            return None
        operands = tuple(frozenset(self.expander.of(ref).items()) for ref in node.operands)
        return atom_of(
            self._atoms.setdefault((operands, node._replace(operands=())), len(self._atoms)), len(node.shape)
        )

    def _map(self, node: Node) -> Polynomial:
        """An atom for the function and its canonical arguments, whichever way round its axes are."""
        arguments, outside = [self.expander.of(ref) for ref in node.operands], Fraction(1)
        if node.attr == RECIPROCAL and arguments[0].keys() == {ONE}:
            return {ONE: 1 / arguments[0][ONE]}
        if node.attr == RECIPROCAL and len(arguments[0]) == 1:
            ((term, coefficient),) = arguments[0].items()
            arguments, outside = [{term: Fraction(1)}], 1 / coefficient
        used = sorted({i for part in arguments for term in part for _, ids in term.factors for i in ids if i >= 0})
        if len(used) > RANK_LIMIT:
            raise TooLargeError(f"it applies {node.attr.name} to an array of more than {RANK_LIMIT} dimensions")

        def spelled(order: tuple[int, ...]) -> tuple:
            labels = [order.index(axis) if axis in order else 0 for axis in range(len(node.shape))]
            parts = [tuple(sorted(self.expander.rename(part, labels).items())) for part in arguments]
            return tuple(sorted(parts) if node.attr.function.commutes else parts)

        spellings = {order: spelled(order) for order in itertools.permutations(used)}
        least = min(spellings.values())
        orders = [order for order, spelling in spellings.items() if spelling == least]
        atom = self._atoms.setdefault((node.attr.name, node.attr.dtypes, node.dtype, least), len(self._atoms))
        if len(orders) > 1:
            self.expander.symmetries[atom] = [tuple(map(orders[0].index, order)) for order in orders]
        return {Term(((atom, min(orders)),), ()): outside}
