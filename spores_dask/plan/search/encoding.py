"""Translates linear algebra into relational terms for egglog, and its e-graph back into values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from ...ir.functions import Call
from ...ir.inputs import Input
from ...ir.nodes import AT, FLOAT, RECIPROCAL, Program, Ref, UnknownOperatorError
from ...ir.zeros import densities
from .egraph import Tables
from .values import ValueGraph

MAP_DEPTH = 4  # how far a pattern is pushed through a chain of maps
LEAST_WIDTH = 4  # with 3, the rules miss the best plans of matrix chains and of the low-rank loss


def _rational(value: Fraction | int) -> str:
    return f'(bigrat (from-string "{value.numerator}") (from-string "{value.denominator}"))'


class Encoded(NamedTuple):
    """A region as text for egglog. Its text numbers the values as they occur, so it is the same for each repetition of
    an expression."""

    text: str  # commands that put it into an e-graph
    values: tuple[int, ...]  # by that number


class Encoding:
    """Translates the regions of one program, whose nodes have the given values."""

    def __init__(self, program: Program, inputs: Sequence[Input], graph: ValueGraph, values: dict[int, Ref]) -> None:
        self.nodes, self.inputs, self.graph, self.values = program.nodes, inputs, graph, values
        self._large, self._densities = program.large(inputs), densities(program, inputs)
        self._indices: dict[tuple[int, int], int] = {}  # by size, and count among those of that size
        self._functions: dict[tuple[Call, str], int] = {(RECIPROCAL, FLOAT): 0}
        self._facts: dict[str, None] = {}
        self._numbers: dict[int, int] = {}
        self._sizes: dict[int, int] = {}  # of the region's indices
        self._atoms: set[int] = set()
        self._width = LEAST_WIDTH

    def encode(self, root: int, atoms: set[int]) -> Encoded:
        self._facts, self._numbers, self._sizes, self._atoms, self._width = {}, {}, {}, atoms, LEAST_WIDTH
        taken = Counter[int]()
        self._operator(root, [self._fresh(size, taken) for size in self.nodes[root].shape], taken, MAP_DEPTH)
        sizes = [f"(set (size {index}) {_rational(size)})" for index, size in sorted(self._sizes.items())]
        return Encoded("\n".join([f"(set (width) {self._width})", *sizes, *self._facts]), tuple(self._numbers))

    def _fresh(self, size: int, taken: Counter[int]) -> int:
        taken[size] += 1
        index = self._indices.setdefault((size, taken[size]), len(self._indices))
        self._sizes[index] = size
        return index

    def _relation(self, at: int, indices: Sequence[int]) -> str:
        value, listed = self.graph.find(self.values[at]).relabel(indices), "(Nil)"
        for index in reversed(value.labels):
            listed = f"(Cons {index} {listed})"
        node, number = self.nodes[at], self._numbers.setdefault(value.node, len(self._numbers))
        if node.op == "leaf" and self.inputs[node.attr].sparse and len(node.shape) > 1:
            self._facts[f"(sparse-input {number})"] = None
        return f"(Rel {number} {listed})"

    def _term(self, at: int, indices: Sequence[int], taken: Counter[int], maps: int) -> str:
        node = self.nodes[at]
        if node.op == "const":
            return f"(Const {_rational(node.attr)})"
        if node.op == "eye":
            return f"(Delta {indices[0]} {indices[1]})"
        if node.op == "map" and len(node.operands) <= 2 and maps:
            return self._map(at, indices, maps)
        if at in self._atoms or maps < MAP_DEPTH:
            return self._relation(at, indices)
        return self._operator(at, indices, taken, maps)

    def _operator(self, at: int, indices: Sequence[int], taken: Counter[int], maps: int) -> str:
        """The factors of a join get different bound indices, so that aggregates can move out of it. The
        terms of a union get the same ones, so that aggregates can merge."""
        node = self.nodes[at]
        bound = [self._fresh(size, taken) for size in node.summed]
        self._width = max(self._width, len(node.shape) + len(bound))
        before, parts = taken.copy(), []
        for ref in node.operands:
            in_use = before.copy() if node.op == "add" else taken
            parts.append(self._term(ref.node, ref.relabel([*indices, *bound]).labels, in_use, maps))
            taken |= in_use
        term = parts[0]
        if node.op in ("add", "mul"):
            term = f"({'Union' if node.op == 'add' else 'Join'} {parts[0]} {parts[1]})"
        elif node.op == "scale":
            term = f"(Scale {_rational(node.attr)} {term})"
        elif node.op not in ("sum", "copy"):
            raise UnknownOperatorError(node, "the search")
        for index in bound:
            term = f"(Agg {index} {term})"
        return self._named(at, indices, term)

    def _map(self, at: int, indices: Sequence[int], maps: int) -> str:
        node = self.nodes[at]
        function = self._functions.setdefault((node.attr, node.dtype), len(self._functions))
        parts = [self._term(ref.node, ref.relabel(indices).labels, Counter(), maps - 1) for ref in node.operands]
        term = self._named(at, indices, f"(Map{len(parts)} {function} {' '.join(parts)})")
        for zeros in node.attr.zero_sets:
            if len(zeros) == 1:
                self._facts[f"(keeps-zero-of {function} {zeros[0]})"] = None
        # A reciprocal is computed as a division, where it is used.
        if at in self._large and self._densities[at] == 1 and node.attr != RECIPROCAL:
            self._facts[f"(costly {term})"] = None
        return term

    def _named(self, at: int, indices: Sequence[int], term: str) -> str:
        name = self._relation(at, indices)
        self._facts[f"(union {name} {term})"] = None
        return name

    def decode(self, tables: Tables, values: Sequence[int]) -> None:
        """Adds every term of a region's e-graph to the value graph."""
        rows = list(self._rows(tables, values))
        users = defaultdict(list)
        missing = [len(set(children)) for _, children, _ in rows]
        for at, (_, children, _) in enumerate(rows):
            for child in set(children):
                users[child].append(at)
        ready = [at for at, count in enumerate(missing) if not count]
        found: dict[int, Ref] = {}
        for at in ready:
            owner, children, make = rows[at]
            value = make(*(found[child] for child in children))
            if owner in found:
                self.graph.merge(found[owner], value)
                continue
            found[owner] = value
            for user in users[owner]:
                missing[user] -= 1
                if not missing[user]:
                    ready.append(user)

    def _rows(self, tables: Tables, values: Sequence[int]) -> Iterable[tuple[int, Sequence[int], Callable[..., Ref]]]:
        """Each term's class, its children's classes, and how to make its value from theirs."""
        graph, functions = self.graph, list(self._functions)
        sizes = [size for size, _ in self._indices]
        lists = {owner: pair for *pair, owner in tables["Cons"] + tables["Nil"]}
        for number, rest, owner in tables["Rel"]:
            indices = []
            while lists.get(rest):
                index, rest = lists[rest]
                indices.append(index)
            if rest in lists:
                yield owner, (), partial(graph.distinct, Ref(values[number], tuple(indices)))
        for constant, owner in tables["Const"]:
            yield owner, (), partial(graph.const, constant)
        for i, j, owner in tables["Delta"]:
            if i != j:
                yield owner, (), partial(graph.source, "eye", (i, j), (sizes[i], sizes[j]), None)
        for constant, a, owner in tables["Scale"]:
            yield owner, (a,), partial(graph.scale, constant)
        for name, make in (("Join", graph.mul), ("Union", graph.add), ("At", partial(self._make_map, AT, FLOAT))):
            for *children, owner in tables[name]:
                yield owner, children, make
        for index, a, owner in tables["Agg"]:
            yield owner, (a,), partial(graph.sum, over={index: sizes[index]})
        for function, *operands, owner in tables["Map1"] + tables["Map2"]:
            yield owner, operands, partial(self._make_map, *functions[function])

    def _make_map(self, function: Call, dtype: str, *operands: Ref) -> Ref:
        return self.graph.map(function, operands, dtype)
