"""The choices that extraction has: what may be computed, in which storage, and by which method.

A *goal* is a value stored densely, stored sparsely, or computed inside another stage's loop over a
pattern's entries. An *option* meets a goal, given other goals. A fused operator is thus a choice of
inline goals, and needs no rule of its own. A *sampled* goal is a product of sparse matrices that is stored at a
pattern's entries only.

An addition that comes of multiplying out can cancel. It is only ever one of the *terms* at the top of a *checked*
value, which has a cancellation check, where its operands' magnitudes show what was lost. So is a sum over a squared
product whose sums were interchanged.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...ir.inputs import Input
from ...ir.loops import ITERATIONS, Loop
from ...ir.nodes import AT, FLOAT, RECIPROCAL, Node, Ref
from ...ir.sharding import Sharding
from ...runtime.products import is_matrix_product
from ..cost import Rates
from ..search.values import Form, Origin
from .exact_formulas import ExactFormulas
from .patterns import Pattern, Patterns, labels_of, relabel

LANE = -1  # an axis of an inline value that the pattern does not have
_STREAMS = 4  # times the largest input: a value of this size is never kept whole if that can be helped
_REREAD = 100  # times, which makes the first read from memory count for little
_TERM_OPERATORS = ("add", "mul", "scale")
_NEVER_INLINE = ("top", "one_hot", "lapack", "take", "concat")
_WITHOUT_BLAS = 15  # times as long: NumPy multiplies matrices of integers in plain loops
_REWRITTEN = 1.1  # a rewrite has to pay for itself


class Goal(NamedTuple):
    # dense, sparse, inline, sampled, terms; loop: the pass over a pattern, which its visits share;
    # written: a value inside the recomputing of a checked sum, which only lowering asks for
    storage: str
    value: int
    pattern: Pattern = ()
    labels: tuple[int, ...] = ()  # for each axis, the pattern's label or LANE
    is_term: bool = False  # of a dense goal: only a cancellation check reads it, so its sums may be interchanged
    sharding: Sharding | None = None  # where it is wanted, or None for anywhere; see `partitions`


class Option(NamedTuple):
    """Methods of stored goals: source, loop, blas, product, top, one_hot, take, concat, lapack, visit, checked.

    Of the others: iterated, read, compute.
    """

    method: str
    needs: tuple[Goal, ...] = ()
    seconds: float = 0.0
    form: Form | None = None
    pattern: Pattern = ()  # that a visit loops over, in the form's labels
    bias: float = 1.0

    @property
    def price(self) -> float:
        return self.seconds * self.bias


Choice = dict[Goal, Option]


def inline(ref: Ref, pattern: Pattern) -> Goal:
    """The goal of having `ref` at the pattern's entries. Both carry the same user's labels."""
    number = {label: n for n, label in enumerate(labels_of(pattern))}
    return Goal("inline", ref.node, relabel(pattern, number), tuple([number.get(n, LANE) for n in ref.labels]))


class Options:
    """Lists and prices the options of each goal."""

    def __init__(
        self, forms: dict[int, list[Form]], inputs: Sequence[Input], rates: Rates, loop: Loop | None = None
    ) -> None:
        self.inputs, self.rates, self.loop = inputs, rates, loop
        self.patterns = Patterns(forms, inputs)
        self.all_forms = {value: _usable(found, forms) for value, found in forms.items()}
        self.squaring = {value for value, found in forms.items() if any(Origin.SQUARING in f.origin for f in found)}
        self.forms = {value: _accurate(found, value in self.squaring) for value, found in self.all_forms.items()}
        self.exact_formulas = ExactFormulas(self.all_forms, inputs, rates.machine)
        self._regrouped = _regrouped(self.all_forms, self.forms)
        self._constant = _constant(self.all_forms, loop.constant) if loop else set()

    def shape(self, value: int) -> tuple[int, ...]:
        return self.all_forms[value][0].node.shape

    def reachable(self, roots: Iterable[Goal], ceiling: float) -> dict[Goal, list[Option]]:
        """The options of every goal that the roots may need, except those that cost more than `ceiling`."""
        found: dict[Goal, list[Option]] = {}
        pending = list(roots)
        while pending:
            if (goal := pending.pop()) not in found:
                make = {
                    "dense": self._dense,
                    "sparse": self._sparse,
                    "inline": self._inline,
                    "loop": self._loop,
                    "terms": self._terms,
                    "sampled": self._sampled,
                }[goal.storage]
                times = ITERATIONS if self.is_made_once(goal) else 1
                affordable = (option for option in make(goal) if option.seconds <= ceiling * times)
                found[goal] = [
                    o._replace(bias=o.bias / times) if times > 1 and self._reads_constants(o) else o for o in affordable
                ]
                pending += [need for option in found[goal] for need in option.needs]
        return found

    def is_made_once(self, goal: Goal) -> bool:
        """Whether a loop will keep the value from one iteration to the next."""
        if goal.value not in self._constant or goal.storage != "dense":
            return False
        return math.prod(self.shape(goal.value)) <= max((leaf.stored for leaf in self.inputs), default=0)

    def _reads_constants(self, option: Option) -> bool:
        return self._constant.issuperset(need.value for need in option.needs)

    def _dense(self, goal: Goal) -> Iterator[Option]:
        for form in _accurate(self.all_forms[goal.value], False) if goal.is_term else self.forms[goal.value]:
            node = form.node
            if not node.operands:
                if not self.patterns.is_sparse(goal.value):
                    yield Option("source", form=form)
            elif node.op == "top":
                yield from self._ranking(form)
            elif node.op == "lapack":
                needs, matrix = tuple([Goal("dense", ref.node) for ref in node.operands]), node.operands[0].node
                yield Option("lapack", needs, self.rates.lapack(node, math.prod(self.shape(matrix))), form)
            elif node.operator.moves:
                needs = tuple([Goal("dense", ref.node) for ref in node.operands])
                yield Option(node.op, needs, self.rates.move(node), form, bias=_bias(form))
            elif node.op == "one_hot":
                continue
            elif node.attr != AT:
                needs = tuple([Goal("dense", ref.node) for ref in node.operands])
                seconds = self.rates.dense(node, math.prod(node.sizes), self._streams(node))
                yield Option("loop", needs, seconds, form, bias=_bias(form))
                yield from self._contractions(form, sparse=False)
                if node.op in ("sum", "copy") or (node.op == "fold" and node.operands[1:]):
                    yield from self._visits(node.operands[0], form, sparse=False)
        yield from self._visits(self._whole(goal.value), None, sparse=False)
        if not goal.is_term and goal.value in self._regrouped and self.exact_formulas.is_sum(goal.value):
            formula = self.exact_formulas.of(goal.value)
            needs = (Goal("terms", goal.value), *map(self.stored, formula.leaves if formula else ()))
            yield Option("checked", needs, self.rates.cancellation_check(math.prod(self.shape(goal.value))))

    def _streams(self, node: Node) -> bool:
        """Whether the node works on a large value that is made piece by piece in the cache. A leaf that is far smaller
        than the work is read many times, and so from the cache too."""
        operands = (self.all_forms[ref.node][0].node for ref in node.operands)
        least, cells = self.exact_formulas.least_large, math.prod(node.sizes)
        return cells > _STREAMS * least and not any(
            n.op == "leaf" and n.is_large(max(least, cells / _REREAD)) for n in operands
        )

    def _ranking(self, form: Form) -> Iterator[Option]:
        node, (body, *others) = form.node, form.node.operands
        lines = node.size / 2 / node.attr.places
        if not others:
            seconds = self.rates.rank(lines * node.summed[0], 0, lines, node.attr.places)
            yield Option("top", (Goal("dense", body.node),), seconds, form)
        elif self.patterns.is_sparse(body.node) and self.patterns.is_sparse(others[0].node):
            needs = Goal("sparse", body.node), Goal("sparse", others[0].node), Goal("dense", others[1].node)
            yield Option(
                "top", needs, self.rates.rank(0, self.patterns.stored_in(body.node), lines, node.attr.places), form
            )

    def stored(self, value: int) -> Goal:
        """The plainest way to have a value in memory."""
        node = self.all_forms[value][0].node
        is_source = not node.operands or node.op == "one_hot"
        return Goal("sparse" if is_source and self.patterns.is_sparse(value) else "dense", value)

    def _terms(self, goal: Goal) -> Iterator[Option]:
        yield Option("read", (Goal("dense", goal.value),))
        if goal.value in self.squaring:
            yield Option("read", (Goal("dense", goal.value, is_term=True),))
        for form in self.all_forms[goal.value] if goal.value in self._regrouped else ():
            if form.node.op in _TERM_OPERATORS and form.node.dtype == FLOAT:
                needs = tuple([Goal("terms", ref.node) for ref in form.node.operands])
                yield Option(
                    "compute",
                    needs,
                    self.rates.dense(form.node, form.node.size, self._streams(form.node)),
                    form,
                    bias=_bias(form),
                )

    def _sparse(self, goal: Goal) -> Iterator[Option]:
        for form in self.forms[goal.value]:
            node = form.node
            if not node.operands:
                yield Option("source", seconds=self.rates.emit(node.shape[0], 1, False) * (node.op == "eye"), form=form)
                return
            if node.op == "one_hot":
                seconds = self.rates.emit(self.patterns.stored_in(goal.value), 1, False)
                yield Option("one_hot", (Goal("dense", node.operands[0].node),), seconds, form)
            if node.op == "concat":
                yield self._sparse_concat(form)
            yield from self._contractions(form, sparse=True)
            if node.op == "sum":
                yield from self._visits(node.operands[0], form, sparse=True)
            elif self.patterns.is_product(node):
                yield self._product(form, node.operands)
        yield from self._visits(self._whole(goal.value), None, sparse=True)

    def _sparse_concat(self, form: Form) -> Option:
        """The entries of a sparse part stay as they are, and those of a dense one are listed."""
        node, are_sparse = form.node, [*self.patterns.sparse_parts(form.node), False]
        pairs = list(zip(node.operands, are_sparse, strict=True))
        needs = tuple([Goal("sparse" if is_sparse else "dense", ref.node) for ref, is_sparse in pairs])
        listed = self.patterns.entries_side_by_side(node) - self._stored([ref for ref, kept in pairs if kept])
        return Option("concat", needs, self.rates.emit(listed, 5, False), form, bias=_bias(form))

    def _loop(self, goal: Goal) -> Iterator[Option]:
        needs = tuple(Goal("sparse", ref.node) for ref in goal.pattern)
        yield Option("loop", needs, self.rates.traverse(self.patterns.entries(goal.pattern), len(goal.pattern)))

    def _whole(self, value: int) -> Ref:
        return Ref(value, tuple(range(len(self.shape(value)))))

    def _visits(self, body: Ref, form: Form | None, sparse: bool) -> Iterator[Option]:
        """Loops over the entries of a pattern of `body`, which is a form's operand or the value itself."""
        shape = form.node.shape if form else self.shape(body.node)
        operands = form.node.operands if form else (body,)
        for pattern in self.patterns.of(operands[-1]):
            driving, entries = labels_of(pattern), self.patterns.entries(pattern)
            if len(pattern) > 1 and len(driving) < len(pattern[0].labels):
                continue
            lanes = math.prod(
                n for label, n in zip(body.labels, self.shape(body.node), strict=True) if label not in driving
            )
            if not sparse:
                scattered = any(label < len(shape) for label in driving[1:])
                seconds = self.rates.visit(entries, lanes, scattered, math.prod(shape))
            elif any(label < len(shape) for label in driving):
                seconds = self.rates.emit(entries, lanes, len(driving) != len(shape) or lanes > 1)
            else:
                continue
            values = [inline(ref, pattern) for ref in operands]
            needs = (*values, Goal("loop", pattern[0].node, values[0].pattern))
            yield Option("visit", needs, seconds, form, pattern, _bias(form) if form else 1.0)

    def _contractions(self, form: Form, sparse: bool) -> Iterator[Option]:
        """A sum of a product as one operation, whose form is a "dot" of the two factors."""
        node, rank = form.node, len(form.node.shape)
        for dot, is_sparse in self._dots(form):
            a, b = factors = dot.node.operands
            sizes, shared = node.sizes, set(a.labels) & set(b.labels)
            if is_sparse and not sparse and is_matrix_product(a.labels, b.labels, tuple(range(rank))):
                seconds = self.rates.scattered_product(
                    self._stored(factors), self.patterns.product_work(a, b), node.size
                )
                yield Option(
                    "product", tuple(Goal("sparse", ref.node) for ref in factors), seconds, dot, bias=_bias(dot)
                )
            if sparse:
                if is_sparse:
                    yield self._product(dot, factors)
            elif any(n >= rank for n in shared) and any(n not in shared for n in range(rank)):
                cells = node.size + sum(math.prod(self.shape(ref.node)) for ref in factors)
                batches = math.prod(sizes[n] for n in shared if n < rank) - 1
                slow = 1 if node.dtype == FLOAT else _WITHOUT_BLAS
                seconds = self.rates.blas(slow * math.prod(sizes), cells, batches)
                yield Option("blas", (Goal("dense", a.node), Goal("dense", b.node)), seconds, dot, bias=_bias(dot))

    def _dots(self, form: Form) -> Iterator[tuple[Form, bool]]:
        """Each way to see a sum as one of a product, and whether that is a product of two sparse values."""
        node = form.node
        for product in self.forms[node.operands[0].node] if node.op == "sum" else ():
            if product.node.op == "mul" and product.node.dtype == node.dtype:
                factors = sorted(
                    (ref.relabel(node.operands[0].labels) for ref in product.node.operands),
                    key=lambda ref: 0 not in ref.labels,
                )
                yield (
                    Form(node._replace(op="dot", operands=tuple(factors)), form.origin & product.origin),
                    self.patterns.is_product(product.node),
                )

    def _sampled(self, goal: Goal) -> Iterator[Option]:
        for dot, is_sparse in (pair for form in self.forms[goal.value] for pair in self._dots(form)):
            a, b = factors = dot.node.operands
            if is_sparse and is_matrix_product(a.labels, b.labels, (0, 1)):
                across = max(factors, key=lambda ref: goal.labels.index(1) in ref.labels)
                length = self.patterns.stored_in(across.node) / dot.node.shape[goal.labels.index(1)]
                seconds = self.rates.sampled_product(self._stored(factors), self.patterns.entries(goal.pattern), length)
                needs = tuple(Goal("sparse", ref.node) for ref in (*factors, *goal.pattern))
                yield Option("product", needs, seconds, dot, bias=_bias(dot))

    def _stored(self, factors: Sequence[Ref]) -> float:
        return sum(self.patterns.stored_in(ref.node) for ref in factors)

    def _product(self, form: Form, factors: tuple[Ref, ...]) -> Option:
        work = self.patterns.product_work(*factors)
        seconds = self.rates.sparse_product(self._stored(factors), work, min(work, form.node.size))
        return Option("product", tuple(Goal("sparse", ref.node) for ref in factors), seconds, form, bias=_bias(form))

    def _inline(self, goal: Goal) -> Iterator[Option]:
        value, pattern, labels = goal.value, goal.pattern, goal.labels
        if pattern == (Ref(value, labels),):
            yield Option("iterated", (Goal("sparse", value),))
            return
        shape, entries = self.shape(value), self.patterns.entries(pattern)
        lanes = math.prod(n for label, n in zip(labels, shape, strict=True) if label == LANE)
        moves = any(label > 0 for label in labels)  # otherwise it is read once for each row
        yield Option("read", (Goal("dense", value),), self.rates.gather(entries * moves, lanes, math.prod(shape)))
        if len(set(labels) - {LANE}) < min(2, len(labels_of(pattern))) or len(set(labels)) == 1 == len(labels):
            return
        if LANE not in labels and self.patterns.is_sparse(value):
            same = self.patterns.of(Ref(value, labels)) == [pattern] and len(pattern) == 1
            yield Option(
                "read",
                (Goal("sparse", value),),
                self.rates.look_up(entries, self.patterns.stored_in(value), same),
            )
            if len(pattern) == 1 and sorted(labels) == [0, 1] and pattern[0].labels == (0, 1):
                yield Option("read", (goal._replace(storage="sampled"),), self.rates.look_up(entries, entries, True))
        for form in (form for form in self.forms[value] if form.node.op not in _NEVER_INLINE):
            node = form.node
            axes = [*labels, *[LANE] * len(node.summed)]
            operands = [ref.relabel(axes) for ref in node.operands]
            if node.attr == AT:
                if pattern != (operands[0],):
                    continue
                operands = operands[1:]
            if operands:
                needs = tuple([Goal("inline", ref.node, pattern, ref.labels) for ref in operands])
                seconds = 0 if node.attr == AT else self.rates.compute(node, entries, lanes * math.prod(node.summed))
                yield Option("compute", needs, seconds, form, bias=_bias(form))


def _constant(forms: dict[int, list[Form]], slots: frozenset[int]) -> set[int]:
    """The values that can be made from the inputs in these slots alone."""
    found, count = set[int](), -1
    while len(found) > count:
        count = len(found)
        for value in forms.keys() - found:
            nodes = (form.node for form in forms[value] if form.node.op != "leaf" or form.node.attr in slots)
            if any(found.issuperset(ref.node for ref in node.operands) for node in nodes):
                found.add(value)
    return found


def _bias(form: Form) -> float:
    return 1.0 if form.written else _REWRITTEN


def _accurate(forms: list[Form], is_squaring: bool) -> list[Form]:
    """The forms without the additions and interchanges that can cancel. A user may also have written a sum both
    ways."""
    forms = [form for form in forms if not is_squaring or Origin.ACCURATE in form.origin or not form.node.operands]
    summed = any(form.written and form.node.op == "sum" for form in forms)
    return [f for f in forms if f.node.op != "add" or (Origin.ACCURATE in f.origin and not (summed and f.written))]


def _regrouped(forms: dict[int, list[Form]], accurate: dict[int, list[Form]]) -> set[int]:
    """The values that have such an addition, or are made of one elementwise."""
    users = defaultdict(set)
    for value, candidates in forms.items():
        for ref in (ref for form in candidates if form.node.op in _TERM_OPERATORS for ref in form.node.operands):
            users[ref.node].add(value)
    pending = [value for value, candidates in forms.items() if len(candidates) > len(accurate[value])]
    found = set(pending)
    while pending:
        pending += (fresh := users[pending.pop()] - found)
        found |= fresh
    return found


def _usable(candidates: list[Form], forms: dict[int, list[Form]]) -> list[Form]:
    """The forms that may be offered. A source needs no other form. A product with a reciprocal is a "div": x * (1 / y)
    rounds twice."""
    if sources := [form for form in candidates if not form.node.operands]:
        return sources[:1]
    return [division for form in candidates for division in _divisions(form, forms) or [form]]


def _divisions(form: Form, forms: dict[int, list[Form]]) -> list[Form]:
    if form.node.op != "mul":
        return []
    return [
        Form(
            form.node._replace(op="div", operands=(above, inverse.node.operands[0].relabel(below.labels))),
            form.origin,
        )
        for above, below in (form.node.operands, form.node.operands[::-1])
        for inverse in forms[below.node]
        if inverse.node.attr == RECIPROCAL
    ]
