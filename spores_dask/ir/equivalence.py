"""Decides whether two outputs of a program are equal, by their canonical forms."""

import itertools
from collections.abc import Hashable
from fractions import Fraction

from .nodes import RECIPROCAL, Node, Program, Ref
from .polynomial import ONE, Expander, Polynomial, Term, TooLargeError, atom_of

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
