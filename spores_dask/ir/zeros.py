"""Where a value is zero or constant. The lifter, the search and the extractor all ask here.

A cell is *absent* if a sparse input stores nothing there, or if it is zero because others are. Such a zero is
exact, also against inf and NaN. All else follows from each operator's zero sets.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .functions import ZeroSets
from .inputs import Input
from .nodes import Node, Program, Ref

SPARSE_BELOW = 0.5  # visiting entries costs about twice what visiting dense cells does
SKEW = 3.0  # real matrices have heavy rows, so their products take more work than uniform ones


def zero_sets(node: Node) -> ZeroSets:
    return node.attr.zero_sets if node.op == "map" else node.operator.zero_sets


def absorbing_operands(node: Node) -> list[int]:
    """The operands whose absent cells make the node zero, also against inf and NaN."""
    candidates = node.attr.function.absorbs if node.op == "map" else (0, 1) if node.op == "mul" else ()
    return [n for n in candidates if (n,) in zero_sets(node)]


def has_absent_cells(node: Node, operands: Sequence[bool], inputs: Sequence[Input]) -> bool:
    """Whether a node has absent cells, given which of its operands have."""
    if node.op in ("leaf", "eye", "one_hot"):
        return node.op != "leaf" or inputs[node.attr].sparse
    if node.operator.moves:
        return operands[1] if node.op == "take" else any(operands)
    return any(all(operands[n] for n in zeros) for zeros in zero_sets(node))


def has_exact_zeros(node: Node, operands: Sequence[bool]) -> bool:
    """Whether every zero of the node absorbs inf and NaN, stored or not, given the same of its operands.

    A gradient asks for that with the function `absorbing`.
    """
    if node.op == "map" and node.attr.function.exact_zeros:
        return True
    if node.operator.moves:
        return operands[1] if node.op == "take" else all(operands[:-1])
    return any(all(operands[n] for n in zeros) for zeros in zero_sets(node))


def density(node: Node, operands: Sequence[float], inputs: Sequence[Input]) -> float:
    """The paper's sparsity invariant: the share of the cells that may be non-zero, given that of its operands."""
    if node.op == "leaf":
        return min(1.0, inputs[node.attr].stored / node.size)
    if node.op in ("eye", "one_hot"):
        return 1 / (math.prod(node.new_labels.values()) if node.operands else node.shape[0])
    if node.op == "take":
        return operands[1]
    if node.op == "concat":
        return sum(share * length for share, length in zip(operands, node.attr, strict=False)) / sum(node.attr)
    if node.op == "mul" and all(set(a.labels) - set(b.labels) for a, b in itertools.permutations(node.operands)):
        return min(*operands, SKEW * math.prod(operands))  # entries meet by chance, and not cell by cell
    return min([1.0, *(sum(operands[n] for n in zeros) * math.prod(node.summed) for zeros in zero_sets(node))])


def densities(program: Program, inputs: Sequence[Input]) -> list[float]:
    found: list[float] = []
    for node in program.nodes:
        found.append(density(node, [found[ref.node] for ref in node.operands], inputs))
    return found


class FillValue(NamedTuple):
    """A node's value wherever all of its *sources* are zero. A node with absent cells is its own source.

    The lifter knows the scalars, so there the value is a number, or None if it varies from cell to cell. The search
    does not, so there it is a `Ref`.
    """

    value: Any
    sources: frozenset[Ref] = frozenset()

    def relabel(self, labels: Sequence[int]) -> "FillValue":
        value = self.value.relabel(labels) if isinstance(self.value, Ref) else self.value
        return FillValue(value, frozenset([ref.relabel(labels) for ref in self.sources]))

    @property
    def labels(self) -> set[int]:
        """The labels of the sources, or none if they differ."""
        found = {frozenset(source.labels) for source in self.sources}
        return set(*found) if len(found) == 1 else set()


def fill_value(
    node: Node, parts: Sequence[FillValue], zero: Any, evaluate: Callable[[Node, list[Any]], Any], truth: bool | None
) -> FillValue:
    """A node's fill value, given those of its operands, in the node's labels. `truth` is that of the first one's value,
    if it is known."""
    if node.op == "map" and node.attr.name == "where" and truth is not None:
        taken = parts[1 if truth else 2]
        return FillValue(taken.value, parts[0].sources | taken.sources)
    for zeros in zero_sets(node):
        if all(parts[n].sources and parts[n].value == zero for n in zeros):
            return FillValue(zero, frozenset().union(*(parts[n].sources for n in zeros)))
    sources = frozenset().union(*(part.sources for part in parts))
    return FillValue(evaluate(node, [part.value for part in parts]), sources)
