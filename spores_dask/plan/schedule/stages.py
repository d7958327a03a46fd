"""Writes a choice of options as stages over buffers."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.functions import Call, identity_of
from ...ir.nodes import AT, FLOAT, Node, Ref, UnknownOperatorError, mask
from ...ir.zeros import absorbing_operands
from ...runtime.program import SINGLE, Buffer, Labels, Op, Stage
from ..extract.exact_formulas import ExactFormula
from ..extract.extractor import Extraction
from ..extract.options import Choice, Goal, Option, Options
from ..extract.patterns import Pattern, relabel
from ..search.values import Form
from .cancellation import CancellationCheck, bounding, clipped, single_suspect_cells, suspect_cells
from .keys import by_keys

_SHORT = 16  # terms of a sum that is unrolled; a longer one is quicker in BLAS
_SPARSE_WEIGHT = 100  # cutting across a sparse chunk searches and copies, where a dense one is only viewed
_DEEPEST = 20  # operators that one dense stage nests: longer chains take long to compile, and gain no more


def _is_short(node: Node) -> bool:
    """Whether the node is elementwise, or a reduction that is best unrolled in its user's loop."""
    return not node.summed or (len(node.shape) > 1 and math.prod(node.summed) <= _SHORT)


class CostedStage(NamedTuple):
    """A stage, with its predicted work."""

    stage: Stage
    seconds: float  # of one thread
    entries: float  # that it visits; 0 for a dense stage


class Pipeline(NamedTuple):
    """Steps in dependency order. An output's node is a buffer, and its labels are the user's axes."""

    steps: tuple[CostedStage, ...]
    buffers: dict[int, Buffer]
    stored: dict[int, float]  # cells or entries
    leaves: dict[int, int]  # the input of each buffer that is one
    scalars: dict[int, int]
    outputs: tuple[Ref, ...]
    cancellation_checks: dict[int, CancellationCheck]  # by the buffer of a multiplied-out sum
    rounded: frozenset[int] = frozenset()  # float64 totals of float32 terms, which travel as float32

    def weight(self, buffer: int) -> float:
        """How much it matters that shards follow this buffer's chunks."""
        return self.nbytes(buffer) * (_SPARSE_WEIGHT if buffer in self.leaves and self.buffers[buffer].sparse else 1)

    def nbytes(self, buffer: int) -> float:
        described = self.buffers[buffer]
        return self.stored[buffer] * (8 + 8 * len(described.shape) if described.sparse else 8)

    def bytes_sent(self, buffer: int) -> float:
        """The bytes that a buffer takes between workers."""
        described = self.buffers[buffer]
        if described.sparse:
            return self.nbytes(buffer)
        return self.stored[buffer] * np.dtype(SINGLE if buffer in self.rounded else described.dtype).itemsize


def build_pipeline(extraction: Extraction) -> Pipeline:
    choice, roots, outputs, options, *_ = extraction
    writer = _Writer(choice, options, roots)
    for goal in choice:
        if goal.storage in ("dense", "sparse", "sampled") and goal not in writer.absorbed:
            writer.store(goal)
    results = tuple(Ref(writer.numbers[goal], ref.labels) for goal, ref in zip(roots, outputs, strict=True))
    described = writer.buffers, writer.stored, writer.leaves, writer.scalars
    stages = by_keys([step.stage for step in writer.steps], writer.buffers)
    read = {ref.node for ref in results} | {op.attr for stage in stages for op in stage.loads}
    steps = (
        step._replace(stage=stage)
        for step, stage in zip(writer.steps, stages, strict=True)
        if stage.method != "one_hot" or stage.target in read
    )
    return Pipeline(tuple(steps), *described, results, writer.cancellation_checks)


class _Writer:
    def __init__(self, choice: Choice, options: Options, roots: Sequence[Goal]) -> None:
        self.choice, self.options = choice, options
        self.steps: list[CostedStage] = []
        self.numbers: dict[Goal, int] = {}
        self.buffers: dict[int, Buffer] = {}
        self.stored: dict[int, float] = {}
        self.leaves: dict[int, int] = {}
        self.scalars: dict[int, int] = {}
        self.cancellation_checks: dict[int, CancellationCheck] = {}
        self.absorbed = self._find_absorbed(roots)

    def _find_absorbed(self, roots: Sequence[Goal]) -> set[Goal]:
        """Dense elementwise values that their only user, a loop over the same cells, computes itself."""
        uses = Counter([*roots, *(need for option in self.choice.values() for need in set(option.needs))])
        absorbed: set[Goal] = set()
        depth: Counter[Goal] = Counter()
        for goal, option in self.choice.items():
            if option.method != "loop" or option.form is None:
                continue
            node = option.form.node
            for need, ref in zip(option.needs, node.operands, strict=True):
                inner = self.choice[need]
                if inner.method != "loop" or inner.form is None or uses[need] > 1 or not _is_short(inner.form.node):
                    continue
                if depth[need] < _DEEPEST and len(ref.labels) == len(node.sizes):
                    absorbed.add(need)
                    depth[goal] = max(depth[goal], depth[need] + 1)
        return absorbed

    def store(self, goal: Goal) -> None:
        option, shape = self.choice[goal], self.options.shape(goal.value)
        if option.method == "checked":
            self.numbers[goal] = self._check_cancellation(goal, option)
            return
        number = self.numbers[goal] = len(self.buffers)
        sparse, node = goal.storage != "dense", option.form.node if option.form else None
        patterns = self.options.patterns
        if goal.storage == "sampled" and node is not None:
            self.stored[number] = patterns.entries(goal.pattern)
            self.steps.append(_StageWriter(self, option, node.sizes).write_sampled(number, goal))
            self.buffers[number] = Buffer(self.options.shape(goal.pattern[0].node), node.dtype, sparse)
            return
        self.stored[number] = patterns.stored_in(goal.value) if sparse else math.prod(shape)
        if node is not None and node.op in ("leaf", "scalar"):
            (self.leaves if node.op == "leaf" else self.scalars)[number] = node.attr
            self.buffers[number] = Buffer(shape, node.dtype, sparse)
            return
        stage = _StageWriter(self, option, node.sizes if node else shape).write(number, len(shape))
        self.buffers[number] = Buffer(
            shape, node.dtype if node else stage.stage.ops[-1].dtype, sparse, stage.stage.reducer
        )
        self.steps.append(stage)

    def _check_cancellation(self, goal: Goal, option: Option) -> int:
        """The stages of a multiplied-out sum. Returns the buffer of its patched values."""
        shape, formula = self.options.shape(goal.value), self.options.exact_formulas.of(goal.value)
        labels, fine = tuple(range(len(shape))), option.seconds / 4
        terms = _StageWriter(self, Option("loop"), shape).write_terms(option.needs[0], len(self.buffers))
        is_square = self.options.exact_formulas.is_sum_of_squares(goal.value)
        total = self._add(terms._replace(stage=clipped(terms.stage)) if is_square else terms, FLOAT)
        bounds = self._bounds(terms.stage, goal)
        in_single = single_suspect_cells(terms.stage, len(self.buffers), bounds)
        self.cancellation_checks[total.attr] = CancellationCheck(
            in_single, self._operands(goal), self.options.exact_formulas.has_square(goal.value)
        )
        suspects = self._add(
            CostedStage(suspect_cells(terms.stage, len(self.buffers), bool(formula), bounds), 2 * fine, 0), FLOAT
        )
        loads = [suspects]
        if formula is not None:
            sizes = (*shape, 2)
            select = Stage(len(self.buffers), (*labels, len(shape)), sizes, (suspects, total), (), "select")
            loads = [self._add(CostedStage(select, fine, 0), FLOAT, sparse=True)]
            exact = _StageWriter(self, Option("loop"), sizes).write_exact_formula(
                goal.value, formula, loads[0], len(self.buffers)
            )
            loads.append(self._add(exact, FLOAT, sparse=True))
        patch = Stage(len(self.buffers), labels, (*shape, 2), (*loads, total), (), "patch")
        return self._add(CostedStage(patch, fine, 0), FLOAT).attr

    def _operands(self, checked: Goal) -> frozenset[int]:
        """The buffers that the sum reads as it was written, unless some stage computes their values again."""
        exact_formulas, pending, seen = self.options.exact_formulas, [checked.value], set[int]()
        while pending:
            for value in {ref.node for ref in exact_formulas.basis[pending.pop()].node.operands} - seen:
                seen.add(value)
                if value in exact_formulas.basis and exact_formulas.basis[value].node.is_large(
                    exact_formulas.least_large
                ):
                    pending.append(value)
        makers = Counter(goal.value for goal, option in self.choice.items() if option.form)
        return frozenset(n for goal, n in self.numbers.items() if goal.value in seen and makers[goal.value] <= 1)

    def _bounds(self, terms: Stage, checked: Goal) -> dict[int, int]:
        """The buffers that bound the magnitudes of a sum's terms. Interchanged sums also cancel inside a term. So its
        dense sums of sums are taken again, on magnitudes."""
        goals, steps = {n: goal for goal, n in self.numbers.items()}, {step.stage.target: step for step in self.steps}
        bounds: dict[int, int] = {}

        def is_ours(buffer: int) -> bool:
            """Whether the rewriting made this dense value. The user's own are as accurate as they are."""
            stage = steps[buffer].stage if buffer in steps else None
            if stage is None or stage.iterated or stage.method not in ("loop", "blas") or stage.reducer != "add":
                return False
            return goals[buffer].is_term or goals[buffer].value not in self.options.exact_formulas.basis

        def bound(buffer: int) -> bool:
            """Returns whether the buffer holds a sum of ours."""
            if buffer in bounds or not is_ours(buffer):
                return buffer in bounds
            step, stage = steps[buffer], steps[buffer].stage
            sums = bool(stage.summed) + sum(op.kind == "reduce" for op in stage.ops)
            reads_sums = [bound(op.attr) for op in stage.loads]
            if not any(reads_sums) and sums < 2:
                return bool(sums)
            known = bounds | (self._magnitudes(stage, bounds) if stage.method == "blas" else {})
            bounds[buffer] = self._add(step._replace(stage=bounding(stage, len(self.buffers), known)), FLOAT).attr
            return True

        if checked.value in self.options.squaring or any(goals[op.attr].is_term for op in terms.loads):
            for op in terms.loads:
                bound(op.attr)
        return bounds

    def _magnitudes(self, stage: Stage, bounds: dict[int, int]) -> dict[int, int]:
        """Stores the magnitudes of a stage's operands. BLAS needs those of its operands stored."""
        stored = {}
        for buffer in dict.fromkeys(op.attr for op in stage.loads if op.attr not in bounds):
            shape, dtype, *_ = self.buffers[buffer]
            labels = tuple(range(len(shape)))
            copy = Stage(-1, labels, shape, (Op("load", (), labels, dtype, buffer),))
            seconds = self.options.rates.cancellation_check(math.prod(shape)) / 4
            stored[buffer] = self._add(CostedStage(bounding(copy, len(self.buffers), {}), seconds, 0), FLOAT).attr
        return stored

    def _add(self, step: CostedStage, dtype: str, sparse: bool = False) -> Op:
        """Returns the load of the step's target."""
        stage = step.stage
        shape = tuple(stage.sizes[label] for label in stage.labels)
        self.buffers[stage.target], self.stored[stage.target] = (
            Buffer(shape, dtype, sparse),
            1 if sparse else math.prod(shape),
        )
        self.steps.append(step)
        return Op("load", (), stage.labels, dtype, stage.target)


class _StageWriter:
    def __init__(self, writer: _Writer, option: Option, sizes: tuple[int, ...]) -> None:
        self.writer, self.option, self.patterns = writer, option, writer.options.patterns
        self.sizes, self.seconds = list(sizes), option.seconds
        self.ops: list[Op] = []
        self.reordered: tuple[int, ...] = ()
        self._written: dict[tuple[Goal, Labels], int] = {}

    def write(self, target: int, rank: int) -> CostedStage:
        option, labels = self.option, tuple(range(rank))
        form, method, iterated = option.form, option.method, []
        node = form.node if form else Node("copy", (Ref(-1, labels),), ())
        if method == "visit":
            iterated = [self._load(Goal("sparse", ref.node), ref.labels) for ref in option.pattern]
            self.seconds += self.writer.choice[option.needs[-1]].seconds
        args = [self._operand(need, ref.labels) for need, ref in zip(option.needs, node.operands, strict=False)]
        if node.op == "const":
            self._emit("const", (), (), FLOAT, float(node.attr))
        elif node.op in ("eye", "table", "top", "one_hot", "lapack", "take", "concat"):
            method = node.op
            self._emit(node.op, args, labels, node.dtype, node.attr)
        elif form is None:
            self._finish(args[0], self.ops[args[0]].dtype)
        else:
            self._finish(self._apply(form, args, node.operands), node.dtype)
        method = "loop" if method in ("visit", "source") else method
        reducer = node.attr if node.op in ("fold", "top") else "add"
        stage = Stage(target, labels, tuple(self.sizes), tuple(self.ops), tuple(iterated), method, reducer)
        stage = stage._replace(reordered=self.reordered)
        if method == "top" and len(args) > 1:
            return CostedStage(stage, self.seconds, self.patterns.stored_in(node.operands[0].node))
        return CostedStage(stage, self.seconds, self.patterns.entries(option.pattern) if iterated else 0)

    def write_sampled(self, target: int, goal: Goal) -> CostedStage:
        """The stage of a sampled product. Its target has the axes of the mask, which comes first among its loads."""
        (*factors, pattern), labels = self.option.needs, (goal.labels.index(0), goal.labels.index(1))
        assert self.option.form is not None
        node = self.option.form.node
        for need, axes in zip((pattern, *factors), (labels, *(ref.labels for ref in node.operands)), strict=True):
            self._emit(
                "load", (), axes, self.writer.buffers[self.writer.numbers[need]].dtype, self.writer.numbers[need]
            )
        self._emit("mul", (1, 2), (0, 1, 2), node.dtype, ())
        stage = Stage(
            target,
            labels,
            node.sizes,
            tuple(self.ops),
            (),
            "product",
            reordered=() if self.option.form.written else (3,),
        )
        return CostedStage(stage, self.seconds, self.patterns.entries(goal.pattern))

    def write_terms(self, goal: Goal, target: int) -> CostedStage:
        labels = tuple(range(len(self.sizes)))
        self._finish(self._operand(goal, labels), FLOAT)
        return CostedStage(
            Stage(target, labels, tuple(self.sizes), tuple(self.ops), reordered=self.reordered), self.seconds, 0
        )

    def write_exact_formula(self, value: int, formula: ExactFormula, cells: Op, target: int) -> CostedStage:
        """The sum as it was written, for the listed cells. It is sharded as a light pass over its inputs would be."""
        self.ops.append(cells)

        def written(ref: Ref) -> int:
            if (form := formula.forms.get(ref.node)) is None:
                return self._load(self.writer.options.stored(ref.node), ref.labels)
            if (key := (Goal("written", ref.node), ref.labels)) not in self._written:
                self._written[key] = self._compute(form, ref.labels, lambda _, operand: written(operand))
            return self._written[key]

        top = formula.forms[value].node
        labels = (*cells.labels[:-1], *self._fresh(top.summed))
        self._finish(written(top.operands[0].relabel(labels)), FLOAT)
        stage = Stage(
            target, cells.labels, tuple(self.sizes), tuple(self.ops), (), "recompute", cell_work=formula.cell_work
        )
        largest = max(stage.loads, key=lambda op: self.writer.stored[op.attr]).attr
        stored = self.writer.stored[largest]
        return CostedStage(stage, self.writer.options.rates.skip(stored), stored * self.writer.buffers[largest].sparse)

    def _fresh(self, sizes: tuple[int, ...]) -> Labels:
        self.sizes += sizes
        return tuple(range(len(self.sizes) - len(sizes), len(self.sizes)))

    def _finish(self, last: int, dtype: str) -> None:
        """Ends a stage with a cast, if it needs one. A stage's value is its last operation, and has the dtype in which
        it is added up."""
        op = self.ops[last]
        if op.dtype != dtype or last != len(self.ops) - 1:
            self._emit("map", (last,), op.labels, dtype, Call("cast", (op.dtype,)))

    def _emit(self, kind: str, args: Sequence[int], labels: Labels, dtype: str, attr: Any = None) -> int:
        self.ops.append(Op(kind, tuple(args), labels, dtype, attr))
        return len(self.ops) - 1

    def _load(self, goal: Goal, labels: Labels) -> int:
        if goal.storage == "sampled":
            labels = tuple(labels[goal.labels.index(axis)] for axis in (0, 1))
        if (goal, labels) not in self._written:
            buffer = self.writer.numbers[goal]
            self._written[goal, labels] = self._emit("load", (), labels, self.writer.buffers[buffer].dtype, buffer)
        return self._written[goal, labels]

    def _operand(self, goal: Goal, labels: Labels) -> int:
        if goal.storage not in ("inline", "terms") and goal not in self.writer.absorbed:
            return self._load(goal, labels)
        if (goal, labels) not in self._written:
            option = self.writer.choice[goal]
            self.seconds += option.seconds
            form, needs = option.form, option.needs
            self._written[goal, labels] = (
                self._compute(form, labels, lambda n, ref: self._operand(needs[n], ref.labels))
                if form
                else self._load(needs[0], labels)
            )
        return self._written[goal, labels]

    def _compute(self, form: Form, labels: Labels, operand: Callable[[int, Ref], int]) -> int:
        node = form.node
        summed = self._fresh(node.summed)
        operands = [ref.relabel(labels + summed) for ref in node.operands[node.attr == AT :]]
        args = [operand(n, ref) for n, ref in enumerate(operands)]
        value = args[0] if node.attr == AT else self._apply(form, args, operands)
        if not summed:
            return value
        kept = tuple(label for label in dict.fromkeys(self.ops[value].labels) if label not in summed)
        return self._emit("reduce", (value,), kept, node.dtype, (node.attr or "add", summed))

    def _apply(self, form: Form, args: list[int], operands: Sequence[Ref]) -> int:
        """The form's operator, without its reduction."""
        node, dtype = form.node, form.node.dtype
        labels = tuple(dict.fromkeys(label for arg in args for label in self.ops[arg].labels))
        match node.op:
            case "copy" | "sum" | "fold":
                if len(args) == 1:
                    return args[0]
                identity = self._emit("const", (), (), dtype, identity_of(node.attr, dtype))
                return self._emit(
                    "map", (args[1], args[0], identity), labels, dtype, Call("where", ("bool", dtype, dtype))
                )
            case "scale":
                return self._scale(node, args[0], labels)
            case "map":
                value = self._emit("map", args, labels, dtype, node.attr)
                for n in absorbing_operands(node) if node.attr.function.symbol and "float" in dtype else ():
                    if self._may_be_absent(operands[n], form):
                        value = self._emit("map", (args[n], value), labels, dtype, mask(dtype))
                return value
            case "add":
                for a, b in (args, args[::-1]):
                    if self.ops[b].kind == "neg" and self.ops[b].dtype == dtype:
                        return self._emit("sub", (a, *self.ops[b].args), labels, dtype)
                return self._emit("add", args, labels, dtype)
            case "mul" | "dot" | "div":
                factors = operands[:1] if node.op == "div" else operands
                guards = tuple(n for n, ref in enumerate(factors) if dtype == FLOAT and self._may_be_absent(ref, form))
                if dtype == FLOAT and not form.written:
                    self.reordered += (len(self.ops),)
                return self._emit("div" if node.op == "div" else "mul", args, labels, dtype, guards)
        raise UnknownOperatorError(node, "lowering")

    def _scale(self, node: Node, arg: int, labels: Labels) -> int:
        factor = node.attr
        if factor == -1:
            return self._emit("neg", (arg,), labels, node.dtype)
        divides = abs(factor.numerator) == 1 and factor.denominator > 1  # as a mean does
        value = 1 / factor if divides else factor
        constant = self._emit("const", (), (), node.dtype, float(value) if node.dtype == FLOAT else int(value))
        return self._emit("div" if divides else "mul", (arg, constant), labels, node.dtype, ())

    def _may_be_absent(self, ref: Ref, form: Form) -> bool:
        """Whether a zero of this factor may be an absent entry, which stays zero against inf and NaN."""
        if ref.node in self.patterns.with_exact_zeros:
            return True
        if not self.patterns.is_sparse(ref.node):
            return ref.node in (self.patterns.with_absent_cells if form.written else self.patterns.with_empty_sums)
        visited: Pattern = relabel(self.option.pattern, range(len(self.sizes)))
        return len(visited) != 1 or self.patterns.of(ref) != [visited]
