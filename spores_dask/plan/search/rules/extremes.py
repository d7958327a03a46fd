"""Moves factors out of `max` and `min`, so that a chain (`ir.chains`) takes one label at a time.

A factor may be negative, so both ends of each partial result are kept. An end that nothing reads is never computed.
"""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ....ir.chains import SIGNS_HOLD, Chain, chain_of, compared
from ....ir.functions import Call
from ....ir.inputs import Input
from ....ir.nodes import FLOAT, Node, Program, Ref
from ....lift.non_finite import reached
from .rewriter import Rewriter, Rewritten

_ABSORBING = Call("absorbing", (FLOAT,), ((0,),))
_CHECKS = {"mul": Call("unless_negative", (FLOAT,) * 3), "add": Call("unless_mixed_signs", (FLOAT,) * 3)}


class _Ends(NamedTuple):
    """The least and the greatest of a product of factors, along the labels that have been taken."""

    least: Ref
    greatest: Ref
    has_absent_cells: bool


def with_factors_moved(old: Program, inputs: Sequence[Input]) -> Rewritten | None:
    """The program with each chain taken label by label, or None if it has none."""
    if not (chains := _chains(old, inputs)):
        return None
    program, values = Rewriter(old, inputs), dict[int, Ref]()
    for at in old.needed:
        node = old.nodes[at]
        if at in chains:
            extreme, chain = chains[at]
            factors, signed = ([ref.on(values) for ref in refs] for refs in (chain.factors, chain.signed))
            value = _by_labels(program, extreme, chain._replace(factors=factors, signed=signed))
            values[at] = value.relabel(node.operands[0].labels) if node.op == "map" else value
        else:
            values[at] = program.like(node, node.on(values).operands)
    return program.finish(values)


def _chains(program: Program, inputs: Sequence[Input]) -> dict[int, tuple[Node, Chain]]:
    """The extreme and the chain of each node that may be rewritten."""
    if not any(node.op == "fold" for node in program.nodes):
        return {}
    large, is_compared, found = program.large(inputs), compared(program), {}
    non_finite = reached(program, inputs, lambda leaf: leaf.has_inf or leaf.has_nan)
    for at in program.needed:
        node = program.nodes[at]
        is_marked = node.op == "map" and node.attr == SIGNS_HOLD
        extreme = node.operands[0].node if is_marked else at
        chain = chain_of(program, extreme, large, with_signs=is_marked)
        if chain is None or (chain.regroups and at in is_compared):
            continue
        if chain.operator != "mul" or extreme not in non_finite:  # inf * 0 is NaN, also where 0 is at neither end
            found[at] = program.nodes[extreme], chain
    return found


def _by_labels(program: Rewriter, extreme: Node, chain: Chain) -> Ref:
    """The extreme's value. The label whose factors span the fewest entries goes first."""
    parts = [_Ends(ref, ref, program.is_sparse(ref)) for ref in chain.factors]

    def having(label: int) -> list[_Ends]:
        return [part for part in parts if label in part.least.labels]

    def work(label: int) -> float:
        group = having(label)
        cells = math.prod(chain.sizes[n] for n in _labels(group))
        return cells * min(program.densities[part.least.node] for part in group)

    while bound := sorted(label for label in _labels(parts) if label >= len(extreme.shape)):
        group = having(min(bound, key=work))
        rest = [part for part in parts if part not in group]
        over = {label: chain.sizes[label] for label in bound if label in _labels(group) - _labels(rest)}
        parts = [*rest, _folded(program, _combined(program, chain, group), over, chain.operator)]
    ends = _combined(program, chain, parts)
    value = ends.greatest if extreme.attr == "maximum" else ends.least
    if chain.signed:
        return program.map(_CHECKS[chain.operator], (value, *_bounds(program, chain.signed)), extreme.dtype)
    return program.map(Call("cast", (FLOAT,)), (value,), extreme.dtype)  # whose zeros absorb nothing, as a fold's


def _labels(parts: Sequence[_Ends]) -> set[int]:
    return {label for part in parts for label in part.least.labels}


def _combined(program: Rewriter, chain: Chain, parts: Sequence[_Ends]) -> _Ends:
    def apply(a: Ref, b: Ref) -> Ref:
        if chain.operator in ("mul", "add"):
            return program.make(chain.operator, (a, b))
        return _pairwise(program, chain.operator, [a, b])

    def pair(a: _Ends, b: _Ends) -> _Ends:
        has_absent_cells = a.has_absent_cells or b.has_absent_cells
        # A product may swap the ends. In a sum of terms of any sign, inf - inf may lie at the far end.
        if chain.operator == "mul" or (chain.operator == "add" and not chain.signed):
            pairs = itertools.product((a.least, a.greatest), (b.least, b.greatest))
            corners = list(dict.fromkeys(itertools.starmap(apply, pairs)))
            least, greatest = (_pairwise(program, name, corners) for name in ("minimum", "maximum"))
            return _Ends(least, greatest, has_absent_cells)
        return _Ends(apply(a.least, b.least), apply(a.greatest, b.greatest), has_absent_cells)

    return reduce(pair, sorted(parts, key=lambda part: program.nodes[part.least.node].size))


def _folded(program: Rewriter, ends: _Ends, over: dict[int, int], operator: str) -> _Ends:
    least = program.fold("minimum", (ends.least,), over, FLOAT)
    greatest = program.fold("maximum", (ends.greatest,), over, FLOAT)
    if operator == "mul" and ends.has_absent_cells:  # which stay 0 against the inf of a later factor
        least, greatest = program.map(_ABSORBING, (least,)), program.map(_ABSORBING, (greatest,))
    return _Ends(least, greatest, ends.has_absent_cells)


def _pairwise(program: Rewriter, name: str, values: Sequence[Ref]) -> Ref:
    return reduce(lambda a, b: program.map(Call(name, (FLOAT, FLOAT), ((0, 1),)), (a, b)), values)


def _bounds(program: Rewriter, values: Sequence[Ref]) -> list[Ref]:
    """The least and the greatest cell of all these values."""
    wholes = dict.fromkeys(Ref(ref.node, tuple(range(len(ref.labels)))) for ref in values)
    return [
        _pairwise(program, name, [program.fold(name, (ref,), program.sizes([ref]), FLOAT) for ref in wholes])
        for name in ("minimum", "maximum")
    ]
