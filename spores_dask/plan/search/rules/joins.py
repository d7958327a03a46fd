"""The laws of `take` and `concat`, which move work from a join to its tables.

With k a key, and K its one-hot matrix:

    f(concat(A, B), C)       = concat(f(A, C1), f(B, C2))    where C1 and C2 are the slices of C
    Σ_j concat_j(A, B)       = Σ_j A + Σ_j B                 and so for `max`, `min` and `prod`
    take(concat(A, B), k)    = concat(take(A, k), take(B, k))
    f(take(A, k), take(B, k), c) = take(f(A, B, c), k)       where c is the same for every key
    Σ_j take(A, k)           = take(Σ_j A, k)
    Σ_i take(A, k) * r       = Σ_s A * (Σ_i K * r)           a sum by groups
    take(A, k)               = Σ_s K * A

They have any number of operands and labels, which egglog's patterns have not, so they rewrite whole programs. Both
sides of each are forms of one value. The equalities then reorder either program, and cost picks among all their parts.

A group's total of 0 wins over inf and NaN, so that a row which no key names has no say. But the weights of a named row
may add up to 0 too. So the last two laws take further steps unless the table is known to be finite.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import NamedTuple

from ....ir.functions import Call
from ....ir.inputs import Input
from ....ir.nodes import FLOAT, Node, Program, Ref, mask, parts_of, unused_label
from ....ir.zeros import has_absent_cells, has_exact_zeros
from ....lift.non_finite import reached
from ..values import ValueGraph
from .rewriter import Rewriter, Rewritten

_MOST_NODES = 4000  # past this, nothing more is taken apart: a Gram matrix has a block for each pair of parts
_MOST_FACTORS, _MOST_KEYS = 12, 3  # of one product; each order of its keys is a form
_DEEPEST = 24  # operators that a slice is pushed through
_ABSORBING = Call("absorbing", (FLOAT,), ((0,),))
_SEAL = Call("cast", (FLOAT,), ((0,),))
_NAN_UNLESS_FINITE = Call("nan_unless_finite", (FLOAT,), ((0,),))
_IS_ZERO, _IS_NOT_ZERO = Call("equal", (FLOAT, FLOAT)), Call("not_equal", (FLOAT, FLOAT), ((0, 1),))
# The functions that are finite wherever their arguments are, unless they overflow as a product can.
_FINITE_EVERYWHERE = {
    "absolute", "absorbing", "add", "cast", "cos", "fabs", "mask", "maximum", "minimum", "multiply", "negative", "sign",
    "sin", "special.expit", "square", "subtract", "tanh", "where",
}  # fmt: skip

Sizes = Mapping[int, int]


class _Key(NamedTuple):
    positions: Ref  # with one label
    rows: int  # of the table

    @property
    def label(self) -> int:
        return self.positions.labels[0]


class _Parts(NamedTuple):
    label: int
    spans: list[range]
    refs: list[Ref]


def has_joins(program: Program) -> bool:
    return any(program.nodes[at].operator.moves for at in program.needed)


def factorized(program: Program, inputs: Sequence[Input]) -> tuple[Rewritten, list[tuple[Ref, Ref]]]:
    """The program with the laws applied from left to right, and pairs of equal values where there was a choice."""
    factorizer = _Factorizer(program, inputs)
    return factorizer.run(lambda _, node: factorizer.rewritten(node)), factorizer.equal


def offer_sparse_takes(graph: ValueGraph, program: Program, inputs: Sequence[Input], values: Mapping[int, Ref]) -> None:
    """Gives each `take` of a sparse table its one-hot product, which is the way to build it sparsely. Unless the table
    is finite, that is sealed in a cast, or the search would find a sum by groups that lacks the further steps."""
    if not has_joins(program):
        return
    is_sparse, is_finite = dict[int, bool](), _finite_nodes(program, inputs)
    for at in program.needed:
        node = program.nodes[at]
        is_sparse[at] = has_absent_cells(node, [is_sparse[ref.node] for ref in node.operands], inputs)
        if node.op == "take" and is_sparse[at]:
            product = graph.one_hot_product(node.on(values))
            graph.merge(values[at], product if is_finite[at] else graph.map(_SEAL, (product,)))


def large_takes_as_products(old: Program, inputs: Sequence[Input]) -> Rewritten:
    """The program with take(A, k) = Σ_s K * A, which can be multiplied out. A table that may not be finite is checked
    as the plan runs, and one that is known not to be stays as it is."""
    non_finite, is_finite = reached(old, inputs, lambda leaf: leaf.has_inf or leaf.has_nan), _finite_nodes(old, inputs)

    def as_product(program: Rewriter, node: Node) -> Ref | None:
        if node.op != "take" or node.dtype != FLOAT or not node.is_large(program.least_large):
            return None
        if program.at in non_finite:
            return None
        product = program.one_hot_product(node)
        if is_finite[program.at]:
            return product
        (index, table), ((row, rows),) = node.operands, node.over.items()
        counts = program.sum(program.one_hot(index, row, rows), program.sizes([index]))
        total = program.sum(program.map(mask(), (counts, table)), {**program.sizes([table]), row: rows})
        return program.mul(program.map(Call("unless_table_non_finite", (FLOAT,)), (total,)), product)

    return Rewriter(old, inputs).run(as_product)


def _finite_nodes(program: Program, inputs: Sequence[Input]) -> list[bool]:
    found: list[bool] = []
    for node in program.nodes:
        found.append(_is_finite(node, [found[ref.node] for ref in node.operands], inputs))
    return found


def _is_finite(node: Node, operands: Sequence[bool], inputs: Sequence[Input]) -> bool:
    """Whether a node is known to hold neither inf nor NaN, given the same of its operands. Overflow is not foreseen."""
    if "float" not in node.dtype:
        return True
    if node.op == "leaf":
        return inputs[node.attr].is_finite
    return all(operands) and node.op != "lapack" and (node.op != "map" or node.attr.name in _FINITE_EVERYWHERE)


class _Factorizer(Rewriter):
    """A builder whose operators apply the laws. A table, or a part, takes the label that the whole has."""

    def __init__(self, old: Program, inputs: Sequence[Input]) -> None:
        self._has_take: list[bool] = []  # is it one, or a product with one?
        self._has_inf: list[bool] = []  # is it made from an input that is known to hold inf?
        self._is_finite: list[bool] = []
        self._has_exact_zeros: list[bool] = []
        super().__init__(old, inputs)
        self.equal: list[tuple[Ref, Ref]] = []
        self._built: set[int] = set()  # concatenations that are not taken apart
        self._slices: dict[tuple[Ref, int, range], Ref] = {}
        self._least = min((old.nodes[at].size for at in old.needed if old.nodes[at].op == "concat"), default=0)

    def intern(self, node: Node) -> Ref:
        ref = super().intern(node)
        if ref.node == len(self._has_take):
            below = [operand.node for operand in node.operands]
            has_take = node.operator.elementwise and node.op != "add" and any(self._has_take[n] for n in below)
            self._has_take.append(has_take or node.op == "take")
            is_source = node.op == "leaf" and self.inputs[node.attr].has_inf
            self._has_inf.append(is_source or any(self._has_inf[n] for n in below))
            self._is_finite.append(_is_finite(node, [self._is_finite[n] for n in below], self.inputs))
            self._has_exact_zeros.append(has_exact_zeros(node, [self._has_exact_zeros[n] for n in below]))
        return ref

    def rewritten(self, node: Node) -> Ref | None:
        if node.op == "concat":
            return self._with_columns_together(node)
        if node.op == "take":
            (index, table), along = node.operands, len(node.shape)
            if (span := self._span(index)) is None or set(index.labels) & set(table.labels):
                return self._taken(table, along, index, node.dtype)
            sliced = self._sliced(table, along, span)
            return sliced.renamed(along, index.labels[0]) if index.labels else sliced
        if node.operator.elementwise or (node.op in ("sum", "fold") and len(node.operands) == 1):
            return self._applied(node, node.operands, node.over)
        return None

    def _span(self, index: Ref) -> range | None:
        """The positions of an index, if it is a slice."""
        node = self.nodes[index.node]
        if node.op == "const":
            return range(int(node.attr), int(node.attr) + 1)
        return node.attr if node.op == "table" and isinstance(node.attr, range) and node.attr.step == 1 else None

    def _applied(self, node: Node, operands: Sequence[Ref], over: Sizes) -> Ref:
        """An elementwise operator or a reduction, on operands with any labels."""
        found = self._by_parts(node, operands, over) or self._on_table(node, operands, over)
        if found is None and node.op == "sum" and self._has_take[operands[0].node]:
            coefficient, factors = self._factors(operands[0], node.dtype)
            if len(factors) <= _MOST_FACTORS and any(map(self._key, factors)):
                found = self.scale(coefficient, self._contracted(factors, over, node.dtype), node.dtype)
        return found or self._plain(node, operands, over)

    def _plain(self, node: Node, operands: Sequence[Ref], over: Sizes) -> Ref:
        if node.op == "sum":
            return self.sum(operands[0], over, node.dtype)
        if node.op == "fold":
            return self.fold(node.attr, operands, over, node.dtype)
        return self.make(node.op, operands, attr=node.attr, dtype=node.dtype)

    def _with_columns_together(self, node: Node) -> Ref:
        """The concatenation, with each run of single columns as one part. Nothing is saved by taking those apart."""
        (label, refs), parts, lengths = parts_of(node), [], []
        pairs = zip(refs, node.attr, strict=True)
        for are_columns, group in itertools.groupby(pairs, lambda pair: pair[1] == 1 and len(pair[0].labels) <= 1):
            run, run_lengths = zip(*group, strict=True)
            if are_columns and len(run) > 1:
                run, run_lengths = (self.concat(label, run, run_lengths, node.dtype),), (len(run),)
                self._built.add(run[0].node)
            parts += run
            lengths += run_lengths
        return self.concat(label, parts, lengths, node.dtype)

    def _parts(self, ref: Ref) -> _Parts | None:
        node = self.nodes[ref.node]
        if node.op != "concat" or ref.node in self._built:
            return None
        axis, parts = parts_of(node)
        spans = [range(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(node.attr)])]
        return _Parts(ref.labels[axis], spans, [part.relabel(ref.labels) for part in parts])

    def _by_parts(self, node: Node, operands: Sequence[Ref], over: Sizes) -> Ref | None:
        """The operator on each part of a concatenation. A small result, such as a gradient, is put together."""
        wide = (ref for ref in operands if self.nodes[ref.node].size >= self._least)
        if len(self.nodes) > _MOST_NODES or (parts := next(filter(None, map(self._parts, wide)), None)) is None:
            return None
        label, results = parts.label, []
        for span in parts.spans:
            sliced = [self._sliced(ref, label, span) for ref in operands]
            narrower = {**over, label: len(span)} if label in over else over
            results.append(self._applied(self._for_part(node, operands, sliced), sliced, narrower))
        if label not in over:
            return self.concat(label, results, list(map(len, parts.spans)), node.dtype)
        if node.op == "sum":
            return reduce(partial(self.add, dtype=node.dtype), results)
        return reduce(lambda a, b: self.map(Call(node.attr, (node.dtype,) * 2), (a, b), node.dtype), results)

    def _for_part(self, node: Node, operands: Sequence[Ref], sliced: Sequence[Ref]) -> Node:
        """What a function is known to be at the absent cells of the whole does not hold for a part without any."""
        if node.op != "map" or node.attr.fill_kind == "pole":
            return node
        if all(self.is_sparse(whole) == self.is_sparse(part) for whole, part in zip(operands, sliced, strict=True)):
            return node
        return node._replace(attr=node.attr._replace(fill_kind=""))

    def _sliced(self, ref: Ref, label: int, span: range, depth: int = _DEEPEST) -> Ref:
        if len(span) == self.sizes([ref]).get(label, len(span)):
            return ref
        if (ref, label, span) not in self._slices:
            self._slices[ref, label, span] = self._slice(ref, label, span, depth)
        return self._slices[ref, label, span]

    def _slice(self, ref: Ref, label: int, span: range, depth: int) -> Ref:
        """Takes a slice below large values, which are then never made whole."""
        node, parts = self.nodes[ref.node], self._parts(ref)
        if parts is not None and parts.label == label:
            pieces, lengths = [], []
            for whole, part in zip(parts.spans, parts.refs, strict=True):
                if inside := range(max(span.start - whole.start, 0), min(span.stop, whole.stop) - whole.start):
                    pieces.append(self._sliced(part, label, inside, depth))
                    lengths.append(len(inside))
            return self.concat(label, pieces, lengths, node.dtype)
        if parts is not None:
            pieces = [self._sliced(part, label, span, depth) for part in parts.refs]
            return self.concat(parts.label, pieces, list(map(len, parts.spans)), node.dtype)
        if (key := self._key(ref)) is not None and key.label != label:
            return self._taken(self._sliced(self._table(ref), label, span, depth), key.label, key.positions, node.dtype)
        if depth and node.is_large(self.least_large) and (node.operator.elementwise or node.op == "sum"):
            over = dict(enumerate(node.summed, unused_label(ref)))
            operands = [operand.relabel([*ref.labels, *over]) for operand in node.operands]
            return self._applied(node, [self._sliced(below, label, span, depth - 1) for below in operands], over)
        return self.slice(ref, label, span, node.dtype)

    def _key(self, ref: Ref) -> _Key | None:
        """The key of a `take` that is longer than its table."""
        node = self.nodes[ref.node]
        if node.op != "take":
            return None
        index = node.operands[0]
        if len(index.labels) != 1 or self.nodes[index.node].size <= node.summed[0]:
            return None
        return _Key(index.relabel(ref.labels), node.summed[0])

    def _table(self, take: Ref) -> Ref:
        index, table = self.nodes[take.node].operands
        return table.relabel([*take.labels, take.labels[index.labels[0]]])

    def _taken(self, table: Ref, label: int, index: Ref, dtype: str) -> Ref:
        parts = self._parts(table)
        if parts is None or parts.label == label or parts.label in index.labels:
            return self.take(table, label, index, dtype)
        taken = [self._taken(part, label, index, self.nodes[part.node].dtype) for part in parts.refs]
        return self.concat(parts.label, taken, list(map(len, parts.spans)), dtype)

    def _on_table(self, node: Node, operands: Sequence[Ref], over: Sizes) -> Ref | None:
        """The operator on the table, if all that varies along a key's label is taken by that key."""
        if node.op == "map" and (node.attr.function.raises or (node.attr.name == "power" and "int" in node.dtype)):
            return None  # a row that no key names must not raise
        for key in filter(None, map(self._key, operands)):
            if any(key.label in ref.labels and self._key(ref) != key for ref in operands):
                continue
            across = {label: size for label, size in over.items() if label != key.label}
            if over and not across:
                return None
            tables = [self._table(ref) if key.label in ref.labels else ref for ref in operands]
            table = self._applied(node, tables, across)
            taken = self._taken(table, key.label, key.positions, self.nodes[table.node].dtype)
            return self._applied(node, [taken], {key.label: over[key.label]}) if key.label in over else taken
        return None

    def _factors(self, ref: Ref, dtype: str, depth: int = _MOST_FACTORS // 2) -> tuple[Fraction, list[Ref]]:
        """A product's constant and its factors, as far as is needed to reach each `take`. The mask of a filter is a
        factor whose zeros absorb."""
        node = self.nodes[ref.node]
        if not (depth and self._has_take[ref.node] and node.dtype == dtype and node.operator.elementwise):
            return Fraction(1), [ref]
        operands = [operand.relabel(ref.labels) for operand in node.operands]
        if node.op == "map":
            is_filter = node.attr.name == "where" and operands[2] == self.zero and len(operands[0].labels) == 1
            if not (is_filter and dtype == FLOAT and self.nodes[operands[0].node].dtype == "bool"):
                return Fraction(1), [ref]
            coefficient, factors = self._factors(operands[1], dtype, depth - 1)
            return coefficient, [self.map(_ABSORBING, operands[:1]), *factors]
        found = [self._factors(operand, dtype, depth - 1) for operand in operands]
        coefficient = math.prod((factor for factor, _ in found), start=node.attr if node.op == "scale" else Fraction(1))
        return coefficient, [factor for _, factors in found for factor in factors]

    def _contracted(self, factors: Sequence[Ref], over: Sizes, dtype: str) -> Ref:
        """A sum of a product. Where it runs over keys, each of them may be the first to be grouped by, or none."""
        groups: dict[_Key, list[Ref]] = defaultdict(list)
        for factor in factors:
            if (key := self._key(factor)) is not None:
                groups[key].append(factor)
        for label, key in itertools.product(over, groups):
            holders = [factor for factor in factors if label in factor.labels]
            varying = [factor for factor in holders if key.label in factor.labels]
            if label != key.label and varying and all(factor in groups[key] for factor in varying):
                tables = [self._table(factor) if factor in varying else factor for factor in holders]
                table = self._contracted(tables, {label: over[label]}, dtype)
                rest = [factor for factor in factors if factor not in holders]
                others = {other: size for other, size in over.items() if other != label}
                return self._contracted([*rest, self.take(table, key.label, key.positions, dtype)], others, dtype)
        # Sums do not distribute over inf.
        keys = [k for k in groups if k.label in over and not any(self._has_inf[ref.node] for ref in groups[k])]
        forms = [self._by_groups(factors, over, key, dtype) for key in keys] if len(keys) <= _MOST_KEYS else []
        forms.append(self.sum(self._product(factors, dtype), over, dtype))
        self.equal += [(forms[0], form) for form in forms[1:]]
        return forms[0]

    def _by_groups(self, factors: Sequence[Ref], over: Sizes, key: _Key, dtype: str) -> Ref:
        row = max(unused_label(*factors), max(over) + 1)
        tables = [self._table(factor).renamed(key.label, row) for factor in factors if self._key(factor) == key]
        outside = [*tables, *(factor for factor in factors if key.label not in factor.labels)]
        inside = [factor for factor in factors if key.label in factor.labels and self._key(factor) != key]
        later = {label: size for label, size in over.items() if any(label in ref.labels for ref in outside)}
        now = {label: size for label, size in over.items() if label not in later}
        members, later = self.one_hot(key.positions, row, key.rows), {**later, row: key.rows}
        totals = self._contracted([members, *inside], now, dtype)
        value = self._contracted([totals, *outside], later, dtype)
        are_counts = all(self.nodes[ref.node].dtype == "bool" and self.is_sparse(ref) for ref in inside)
        if dtype != FLOAT or are_counts or all(self._is_finite[table.node] for table in tables):
            return value
        # A group that has terms, and whose total is 0, still gives NaN against inf and NaN.
        patterns = [self._pattern(ref) for ref in inside if self.is_sparse(ref) or self._has_exact_zeros[ref.node]]
        counts = self._contracted([members, *patterns], now, dtype)
        cancelled = self.map(mask(), (counts, self.map(_IS_ZERO, (totals, self.zero), "bool")))
        hidden = self._contracted([self.map(_ABSORBING, (cancelled,)), *outside], later, dtype)
        return self.add(value, self.map(_NAN_UNLESS_FINITE, (hidden,)))

    def _pattern(self, ref: Ref) -> Ref:
        """Where a value is not 0."""
        if self.nodes[ref.node].dtype == "bool":
            return ref
        return self._applied(Node("map", (), (), attr=_IS_NOT_ZERO, dtype="bool"), [ref, self.zero], {})

    def _product(self, factors: Sequence[Ref], dtype: str) -> Ref:
        """Multiplies the pair with the smallest result first, and of equal ones that which stays on a table."""
        node, factors = Node("mul", (), (), dtype=dtype), list(factors)

        def cells(pair: tuple[int, int]) -> float:
            a, b = (factors[n] for n in pair)
            sizes = self.sizes([a, b])
            for key in filter(None, map(self._key, (a, b))):
                if all(key.label not in ref.labels or self._key(ref) == key for ref in (a, b)):
                    sizes[key.label] = key.rows
            return math.prod(sizes.values()) * min(self.densities[a.node], self.densities[b.node])

        while len(factors) > 1:
            m, n = min(itertools.combinations(range(len(factors)), 2), key=cells)
            pair = factors.pop(n), factors.pop(m)
            factors.append(self._on_table(node, pair, {}) or self.mul(*pair, dtype))
        return factors[0]
