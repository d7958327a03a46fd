"""Reverse mode on the intermediate form.

A node's *adjoint* is the derivative of the loss by it, and has the node's own labels, or fewer. The adjoints are made
in the builder that holds the loss, so equal parts of the loss and of all its gradients are one node.

Where the loss is finite, a zero wins over inf and NaN in each product of the chain rule. Most products cannot meet
that case, since inf or NaN in a factor would have reached the loss. Only in the others is a factor made `absorbing`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from ..ir.functions import FINITE_ONLY, STEEP
from ..ir.nodes import FLOAT, Node, Ref, UnknownOperatorError
from ..ir.zeros import zero_sets
from .formulas import Formula, evaluated
from .layers import MeaninglessError, depth_first
from .pushdown import Selecting
from .slopes import absorbing, absorbing_by_parts, is_finite, is_never_negative, name_of, times_sign, unscaled

_TRANSPOSED = {"solve": "solve", "solve_lower": "solve_upper", "solve_upper": "solve_lower"}


class DerivativeError(MeaninglessError, TypeError):
    """Raised when a step has no derivative that we know."""


class Adjoint(NamedTuple):
    """The derivative of the loss by a value. It is zero where the guard is false. That is applied late, so that it also
    hides a NaN of the branch not taken."""

    term: Formula
    guard: Ref | None = None
    hides: bool = False  # may the node be inf or NaN where the term is zero, although the loss is finite?
    steep: bool = False  # may the term be inf or NaN, although the loss is finite?


class _Loss(NamedTuple):
    nodes: Collection[int]
    active: Collection[int]  # those that vary
    sides: Mapping[tuple[int, float], int]  # of a node at a value: 1 if the loss compares it as just above, -1 below


def adjoint_of(e: Selecting, loss: Ref, variable: str, sides: Mapping[tuple[int, float], int]) -> Adjoint | None:
    """The loss's adjoint of a variable, or None if the loss does not vary with it."""
    below, active = sorted(_below(e, loss.node)), set[int]()
    for at in below:
        node = e.nodes[at]
        if "float" in node.dtype and (_is(node, variable) or any(ref.node in active for ref in node.operands)):
            active.add(at)
    whole = _Loss(set(below), active, sides)
    found, of_variable = defaultdict(list, {loss.node: [Adjoint(Formula(e, None))]}), list[Adjoint]()
    for at in sorted(active, reverse=True):
        if not found[at]:
            continue
        if _is(e.nodes[at], variable):
            of_variable += found[at]
            continue
        step = _Step(e, at, _merged(e, found[at]), whole)
        for ref, share in step.shares():
            if share.term.factor:
                found[ref.node].append(step.to_operand(ref, share))
    return _merged(e, of_variable) if of_variable else None


def applied(e: Selecting, adjoint: Adjoint) -> Formula:
    term, guard = adjoint.term, adjoint.guard
    if guard is None:
        return term
    return Formula(e, e.masked(term.rest, guard, FLOAT) if term.rest else guard, term.factor)


def guarded(e: Selecting, adjoint: Adjoint, guard: Ref) -> Adjoint:
    if adjoint.guard not in (None, guard):
        guard = e.function("logical_and", (adjoint.guard, guard), ("bool", "bool"), "bool")  # type: ignore[arg-type]
    return Adjoint(adjoint.term, guard)


def _is(node: Node, variable: str) -> bool:
    return node.op == "variable" and node.attr == variable


def _below(e: Selecting, top: int) -> list[int]:
    return depth_first([top], lambda at: [ref.node for ref in e.nodes[at].operands])


def _merged(e: Selecting, adjoints: list[Adjoint]) -> Adjoint:
    if len({adjoint.guard for adjoint in adjoints}) > 1:
        adjoints = [_unguarded(e, adjoint) for adjoint in adjoints]
    # One way on which any inf or NaN would reach the loss is enough to show that there is none.
    is_exposed = any(not (adjoint.hides or _is_sparse(e, adjoint.term)) for adjoint in adjoints)
    return Adjoint(
        reduce(add, (adjoint.term for adjoint in adjoints)),
        adjoints[0].guard,
        hides=not is_exposed and any(adjoint.hides for adjoint in adjoints),
        steep=any(adjoint.steep for adjoint in adjoints),
    )


def _unguarded(e: Selecting, adjoint: Adjoint) -> Adjoint:
    return adjoint if adjoint.guard is None else adjoint._replace(term=applied(e, adjoint), guard=None, hides=True)


def _is_sparse(e: Selecting, term: Formula) -> bool:
    return term.rest is not None and e.is_sparse(term.rest)


def _pattern(e: Selecting, top: int) -> Ref:
    """The pattern of a node with absent cells: true where it has an entry, even one whose value is 0."""

    def operands(at: int) -> list[Ref]:
        node = e.nodes[at]
        sets = ([node.operands[n] for n in zero_set] for zero_set in zero_sets(node))
        return next((refs for refs in sets if all(map(e.is_sparse, refs))), [])

    made = dict[int, Ref]()
    for at in depth_first([top], lambda at: [ref.node for ref in operands(at)]):
        node, parts = e.nodes[at], [Formula(e, e.distinct(ref.on(made))) for ref in operands(at)]
        count = reduce(add, parts).sum(node.over) if parts else Formula(e, Ref(at, tuple(range(len(node.shape)))))
        made[at] = count.call("not_equal", 0).ref
    return made[top]


class _Step:
    """Hands one node's adjoint on to its operands. All labels are the node's."""

    def __init__(self, e: Selecting, at: int, adjoint: Adjoint, loss: _Loss) -> None:
        self.e, self.node, self.loss = e, e.nodes[at], loss
        self.value = Ref(at, tuple(range(len(self.node.shape))))
        # An absent cell absorbs a pole in a product. In a sum of products, the search could take the pole out.
        if self.node.op == "sum" and e.is_sparse(self.value) and self._has_pole(adjoint.term):
            adjoint = guarded(e, adjoint, _pattern(e, at))
        self.adjoint = adjoint if self.node.operator.elementwise else _unguarded(e, adjoint)

    def shares(self) -> Iterator[tuple[Ref, Adjoint]]:
        """Yields each operand that varies, with its part of the adjoint, not yet summed."""
        node = self.node
        if node.op == "mul" and node.operands[0] == node.operands[1]:
            yield self._of_square(node.operands[0])
            return
        for n, ref in enumerate(node.operands):
            if ref.node in self.loss.active:
                yield ref, self._share(n)

    def to_operand(self, ref: Ref, share: Adjoint) -> Adjoint:
        e, sizes = self.e, dict(enumerate(self.node.sizes))
        if len(ref.labels) > len(set(ref.labels)):
            return share._replace(term=self._on_diagonal(ref, share.term), hides=True)
        is_cellwise = self.node.op not in ("lapack", "top", "concat")  # otherwise the rule has summed already
        over = {label: size for label, size in sizes.items() if label not in ref.labels and is_cellwise}
        if over:
            share = _unguarded(e, share)
            # The sum of an empty line is a zero like any other.
            share = share._replace(term=share.term.sum(over), hides=share.hides or _is_sparse(e, share.term))
        axes = {label: axis for axis, label in enumerate(ref.labels)}
        return share._replace(term=share.term.relabel(axes), guard=share.guard and share.guard.relabel(axes))

    def _share(self, n: int) -> Adjoint:
        node, adjoint = self.node, self.adjoint
        match node.op:
            case "add" | "sum" | "copy" | "variable":
                return adjoint
            case "scale":
                return adjoint._replace(term=adjoint.term * node.attr)
            case "mul":
                return self._times(Formula(self.e, node.operands[1 - n]))
            case "map":
                return self._of_function(n)
            case "fold" if node.attr == "multiply":
                return self._times(self._product_of_others())
            case "fold":
                return self._times(self._share_of_extreme())._replace(hides=True)
            case "take":
                return self._of_take()
            case "concat":
                return self._of_part(n)
            case "top":
                return adjoint._replace(term=self._of_ranking(adjoint.term), hides=True)
            case "lapack" if node.attr == "cholesky":
                return adjoint._replace(term=self._of_cholesky(adjoint.term))
            case "lapack":
                return adjoint._replace(term=self._of_solve(n, adjoint.term))
        raise UnknownOperatorError(node, "reverse mode")

    def _times(self, factor: Formula) -> Adjoint:
        g = self.adjoint.term
        if self.adjoint.hides and not is_finite(self.e, factor):
            g = absorbing_by_parts(g, self.loss.nodes)
        if self.adjoint.steep and not (factor.rest and self._is_sparse_input(factor.rest)):
            factor = absorbing_by_parts(factor, self.loss.nodes)
        return self.adjoint._replace(term=g * factor)

    def _is_sparse_input(self, ref: Ref) -> bool:
        return self.e.nodes[ref.node].op == "leaf" and self.e.is_sparse(ref)

    def _of_square(self, root: Ref) -> tuple[Ref, Adjoint]:
        """An operand and its adjoint, for a product of a value with itself. The square of a norm or of an absolute
        value is smooth, although they are not."""
        inner = self.e.nodes[root.node]
        if name_of(inner) == "sqrt":
            return inner.operands[0].relabel(root.labels), self.adjoint
        if name_of(inner) in ("absolute", "fabs"):
            root = inner.operands[0].relabel(root.labels)
        return root, self._times(2 * Formula(self.e, root))

    def _of_function(self, n: int) -> Adjoint:
        e, adjoint, name, operands = self.e, self.adjoint, self.node.attr.name, self.node.operands
        if name in ("where", "mask") and n:
            test = "logical_not" if n == 2 else "" if e.nodes[operands[0].node].dtype == "bool" else "cast"
            return guarded(e, adjoint, e.function(test, operands[:1], ("bool",), "bool") if test else operands[0])
        hides = adjoint.hides or name not in FINITE_ONLY
        if name in ("absorbing", "unless_absorbed"):
            return adjoint._replace(term=self._derivative(n, adjoint.term), hides=hides)
        g, slope, is_steep = adjoint.term, self._derivative(n, Formula(e, None)), self._is_steep()
        if (adjoint.hides or is_steep) and not is_finite(e, slope):
            g = absorbing(g)
        if adjoint.steep:
            term = g * absorbing(slope)
        elif name in ("absolute", "fabs") and slope.rest and slope.rest.node in self.loss.nodes and not self._side():
            term = times_sign(g, slope.rest)
        else:
            term = self._derivative(n, g)  # in the formula's order, in which nothing underflows early
        is_steep = is_steep and n == 0
        if is_steep and self._is_norm():  # whose minimum is at 0, so that 0 is among its slopes there
            rest = Formula(e, operands[0]).call("not_equal", 0).call("where", Formula(e, term.rest), 0)
            term, is_steep = rest * term.factor, False
        return Adjoint(term, adjoint.guard, hides, adjoint.steep or is_steep)

    def _derivative(self, n: int, g: Formula) -> Formula:
        e, formulas = self.e, self.node.attr.function.derivatives
        if n >= len(formulas) or not formulas[n]:
            name, by = self.node.attr.name, f" by its argument {n + 1}" * bool(formulas)
            raise DerivativeError(f"Cannot differentiate `{name}`{by}: spores_dask does not know that derivative.")
        terms = {letter: Formula(e, ref) for letter, ref in zip("abc", self.node.operands, strict=False)}
        return g * 0 + evaluated(formulas[n], g=g, y=Formula(e, self.value), t=Formula(e, None, self._side()), **terms)

    def _side(self) -> int:
        """Where the first operand counts at a tie with a number: on the side to which the loss's comparisons put it."""
        e, (a, *others) = self.e, self.node.operands
        direction, number = 1, e.constant(others[0]) if others and self.node.attr.name != "copysign" else 0
        if number is None:
            direction, number, a = -1, e.constant(a), others[0]
        return 0 if number is None else direction * self._side_at(a, number)

    def _side_at(self, ref: Ref, number: float) -> int:
        """A bound, such as the other one of `clip`, keeps its operand's side."""
        at, factor = unscaled(self.e, ref)
        node, number = self.e.nodes[at], number / factor
        side = self.loss.sides.get((at, number), 0)
        if not side and name_of(node) in ("maximum", "minimum"):
            varying = [operand for operand in node.operands if self.e.constant(operand) is None]
            side = self._side_at(varying[0], number) if len(varying) == 1 else 0
        return side if factor > 0 else -side

    def _is_steep(self) -> bool:
        """Whether the function can have a finite value and a slope that is not."""
        if "power" in self.node.attr.name and (exponent := self.e.constant(self.node.operands[1])) is not None:
            return 0 < exponent < 1
        return self.node.attr.name in STEEP

    def _is_norm(self) -> bool:
        """Whether a steep function is a root of what is never negative."""
        name, operands = self.node.attr.name, self.node.operands
        is_root = name in ("sqrt", "cbrt") or ("power" in name and self.e.constant(operands[1]) is not None)
        return is_root and is_never_negative(self.e, operands[0])

    def _share_of_extreme(self) -> Formula:
        """Each value's part in the derivative of an extreme. Equal values share it equally."""
        e, node, x = self.e, self.node, self.node.operands[0]
        if e.holds_sum(x):
            hit = Formula(e, e.is_extreme(x, self.value))
        else:
            hit = Formula(e, e.function("equal", (x, self.value), (node.dtype,) * 2, "bool"))
        return hit / hit.sum(node.over)

    def _product_of_others(self) -> Formula:
        """The product of the other factors, found without dividing by a zero. The one other zero stays a factor, so
        that the next derivative is right too."""
        e, x, over = self.e, Formula(self.e, self.node.operands[0]), self.node.over
        is_zero = x.call("equal", 0)
        rest, zeros = is_zero.call("where", 1, x), is_zero.call("where", x, 0)
        count, other = is_zero.sum(over) - is_zero, zeros.sum(over) - zeros
        factor = (count < 1).call("where", 1, (count < 2).call("where", other, 0))
        return Formula(e, e.fold("multiply", [rest.ref], over, FLOAT)) / rest * factor

    def _of_take(self) -> Adjoint:
        """Each value goes back to its row of the table. A row that no key names may hold anything."""
        e, index, ((label, size),) = self.e, self.node.operands[0], self.node.over.items()
        if index.labels:
            term = self.adjoint.term * Formula(e, e.one_hot(index, label, size))
            return self.adjoint._replace(term=term, hides=True)
        chosen = e.function("equal", (index, e.positions(label, size)), ("int64",) * 2, "bool")
        return guarded(e, self.adjoint, chosen)._replace(steep=self.adjoint.steep)

    def _of_part(self, n: int) -> Adjoint:
        """A part of a `concat` gets its slice of the adjoint."""
        e, node, term = self.e, self.node, self.adjoint.term
        (axis,), part, start = node.operands[-1].labels, node.operands[n], sum(node.attr[:n])
        along = next((label for label in part.labels if label in node.over), axis)
        if term.rest is not None:
            sliced = e.slice(term.rest, axis, range(start, start + node.attr[n]), e.nodes[term.rest.node].dtype)
            term = Formula(e, sliced.renamed(axis, along), term.factor)
        sizes = dict(enumerate(node.shape)) | {axis: node.attr[n] if along == axis else 1}
        over = {label: size for label, size in sizes.items() if label not in part.labels}
        return self.adjoint._replace(term=term.sum(over), hides=self.adjoint.hides or _is_sparse(e, term))

    def _of_ranking(self, g: Formula) -> Formula:
        """Each value goes back to its position."""
        e, node = self.e, self.node
        ((label, size),), part = node.over.items(), len(node.shape) - 1

        def picked(values: Ref, which: tuple[int, int]) -> Formula:
            return (
                Formula(e, e.source("table", (part,), (2,), which, "int64"))
                .call("where", Formula(e, values), 0)
                .sum({part: 2})
            )

        positions = e.function("cast", ((picked(self.value, (0, 1)) - 1).ref,), (FLOAT,), "int64")
        places = {axis: n for axis, n in node.new_labels.items() if axis not in (label, part)}
        if positions.labels:
            chosen = e.one_hot(positions, label, size)
        else:
            chosen = e.function("equal", (positions, e.positions(label, size)), ("int64",) * 2, "bool")
        return applied(e, Adjoint(picked(g.ref, (1, 0)), chosen)).sum(places)

    def _of_solve(self, n: int, g: Formula) -> Formula:
        e, node = self.e, self.node
        row, column, made = (ref.labels[0] for ref in node.operands[2:])
        by_side = self._solved(_TRANSPOSED[node.attr], _swapped(node.operands[0], row, column), g, made, row, column)
        if self.adjoint.hides:  # a system that the loss leaves out may hold NaN
            by_side = absorbing(g.call("absolute").sum({made: node.summed[0]}).call("unless_absorbed", by_side))
        by_side = Formula(e, _swapped(by_side.ref, made, row))
        others = {
            axis: size for axis, size in enumerate(node.shape) if axis != made and axis not in node.operands[n].labels
        }
        if n:
            return self._summed_to(node.operands[1], by_side, others, (row,))
        share = -(by_side * Formula(e, _swapped(self.value, made, column))).sum(others)
        if node.attr != "solve":
            i, j = (Formula(e, e.positions(label, node.summed[0])) for label in (row, column))
            share = (i >= j if node.attr == "solve_lower" else i <= j).call("where", share, 0)
        return self._summed_to(node.operands[0], share, {}, (row, column))

    def _of_cholesky(self, g: Formula) -> Formula:
        """The derivative of a Cholesky factor by a symmetric matrix, as in JAX: the symmetric part of
        `inv(L') P inv(L)`, where P is the lower triangle of `L' g` with half its diagonal."""
        e, size = self.e, self.node.summed[0]
        row, column, i, j = (ref.labels[0] for ref in self.node.operands[2:])
        lower = _swapped(_swapped(self.value, i, row), j, i)  # L[row, i]
        inner = (Formula(e, lower) * Formula(e, _swapped(g.ref, i, row))).sum({row: size})
        first, second = (Formula(e, e.positions(label, size)) for label in (i, j))
        share = inner * ((first > second) + (first >= second)) / 2
        transposed = _swapped(_swapped(self.value, i, column), j, row)  # L[column, row]
        for label in (i, j):
            share = self._solved("solve_upper", transposed, share, label, row, column)
        share = (share + Formula(e, _swapped(share.ref, i, j))) / 2
        share = Formula(e, _swapped(_swapped(share.ref, i, row), j, column))
        return self._summed_to(self.node.operands[0], share, {}, (row, column))

    def _solved(self, routine: str, matrix: Ref, side: Formula, label: int, row: int, column: int) -> Formula:
        """The right side's rows lie along `label`, and so do the unknowns."""
        e, size = self.e, self.node.summed[0]
        core = [e.positions(axis, size) for axis in (row, column, label)]
        return Formula(e, e.make("lapack", (matrix, _swapped(side.ref, label, row), *core), (row, column), routine))

    def _summed_to(self, ref: Ref, share: Formula, over: dict[int, int], core: tuple[int, ...]) -> Formula:
        """An operand that is constant along a core label lacks it."""
        return share.sum(over | {label: self.node.summed[0] for label in core if label not in ref.labels})

    def _on_diagonal(self, ref: Ref, term: Formula) -> Formula:
        e, firsts = self.e, {label: ref.labels.index(label) for label in ref.labels}
        term = term.relabel(firsts)
        for axis, label in enumerate(ref.labels):
            if axis != firsts[label]:
                term *= Formula(e, e.source("eye", (firsts[label], axis), (self.node.shape[label],) * 2, None))
        return term

    def _has_pole(self, term: Formula) -> bool:
        values = (self.e.fill_value(at) for at in (_below(self.e, term.rest.node) if term.rest else ()))
        return any(sources and value is not None and not np.isfinite(value) for value, sources in values)


def _swapped(ref: Ref, a: int, b: int) -> Ref:
    return Ref(ref.node, tuple(b if label == a else a if label == b else label for label in ref.labels))
