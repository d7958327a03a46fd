"""The code of one stage's operations, for given positions along its labels."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from ...ir.functions import FUNCTIONS, code_of, identity_of
from ...ir.nodes import UnknownOperatorError
from ...runtime.program import Labels, Op, Slot
from .arrays import Arguments, LabelPositions, Pointer
from .elementary import evaluated
from .entries import has_ones
from .values import (
    WIDEST,
    Position,
    Scope,
    Value,
    Variable,
    across_lanes,
    constant,
    equal,
    innermost,
    loop,
    strips,
    where,
)

_MOST_COSTLY_LANES = 32  # the series of exp and log are written out for every part
_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
}


class StageCode:
    """Writes one stage's operations. `at_entry` gives a piece slot's array, and the current entry's place in it."""

    def __init__(
        self, arguments: Arguments, number: int, row: Scope, at_entry: Callable[[Slot], tuple[Pointer, Value]]
    ) -> None:
        self.arguments, self.number, self.row, self.at_entry = arguments, number, row, at_entry
        self.stage, self.root = arguments.stages[number], arguments.root
        self.ops = self.stage.ops
        self._done: dict[object, Value] = {}
        self.batched: dict[int, Callable[[], Value]] = {}  # operations that are known already for the row's entries

    def bind(
        self, labels: Sequence[int], at: int, positions: LabelPositions, scope: Scope, lanes: bool = True
    ) -> Scope:
        """Opens loops over the labels, within `scope`. With `lanes`, one of them may be held in vectors."""
        active = any(positions[label].lanes for label in self.ops[at].labels if label in positions)
        fitting = [label for label in labels if lanes and not active and self._fits_lanes(label, at)]
        lane = max(reversed(fitting), key=lambda label: min(self.stage.sizes[label], WIDEST), default=None)
        for label in labels:
            if label != lane:
                positions[label] = Position(loop(scope, 0, self.arguments.extent(self.number, label)))
                scope = positions[label].place.scope
        if lane is None:
            return scope
        costly = any(is_series(op) and lane in op.labels for op in self._below(at))
        most = self.arguments.tuning.most_lanes
        if (
            self.stage.sizes[lane] <= (min(most, _MOST_COSTLY_LANES) if costly else most)
            and lane not in self.stage.split
        ):
            positions[lane] = Position(self.arguments.number(0), self.stage.sizes[lane])
            return scope
        positions[lane] = strips(scope, self.arguments.extent(self.number, lane))
        return positions[lane].place.scope

    def bind_group(self, key: Op, positions: LabelPositions) -> Scope:
        """Opens a loop over the one group that the row's key names, or over none if that is out of range."""
        named = self.value(key.args[0], positions).to("int64")
        is_inside = named.to("uint64") < self.arguments.extent(self.number, key.labels[1]).to("uint64")
        once = loop(self.row, 0, is_inside.to("int64")).scope
        positions[key.labels[1]] = Position(Value(named.parts, named.dtype, once))
        return once

    def value(self, at: int, positions: LabelPositions) -> Value:
        op = self.ops[at]
        key = at, tuple(positions[label].key for label in op.labels)
        if key not in self._done:
            if at in self.batched:
                self._done[key] = self.batched[at]()
            elif op.kind == "load":
                self._done[key] = self._load(op, positions)
            elif op.kind == "one_hot":
                self._done[key] = constant(True, op.dtype, self.root)
            elif op.kind == "take":
                row = Position(self.value(op.args[0], positions).to("int64"))
                self._done[key] = self.value(op.args[1], positions | {len(self.stage.labels): row}).to(op.dtype)
            elif op.kind == "reduce":
                self._done[key] = self.total(op.args[0], op.attr[0], op.attr[1], op.dtype, positions)
            else:
                self._done[key] = self._elementwise(op, [self.value(arg, positions) for arg in op.args])
        return self._done[key]

    def total(self, at: int, reducer: str, reduced: Labels, dtype: str, positions: LabelPositions) -> Value:
        """An operation, reduced over some of its labels."""
        kept = [positions[label] for label in self.ops[at].labels if label not in reduced]
        floor = self.row if self._reads_own_results(at) else self.root
        enclosing, lanes = innermost(floor, *(p.place.scope for p in kept)), max((p.lanes for p in kept), default=0)
        places = {label: position.key for label, position in positions.items()}
        key = self._structure(at, places | {label: (f"#{n}", 0) for n, label in enumerate(reduced)}), reducer, dtype
        if key not in enclosing.known:
            inner = dict(positions)
            body = self.bind(reduced, at, inner, enclosing)
            across = max((inner[label] for label in reduced), key=lambda position: position.lanes)
            if body is enclosing:
                total = self._term(at, reducer, dtype, inner)
            else:
                running = Variable(
                    enclosing, constant(identity_of(reducer, dtype), dtype, enclosing), lanes or across.lanes
                )
                before = running.get(body)
                after = self.plus(before, at, reducer, inner)
                running.set(body, where(across.mask, after, before) if across.mask else after)
                body.close(enclosing)
                total = running.get(enclosing)
            enclosing.known[key] = (
                across_lanes(total, partial(combined, reducer, free=False)) if across.lanes else total
            )
        return enclosing.known[key]  # type: ignore[return-value]

    def plus(self, total: Value, at: int, reducer: str, positions: LabelPositions) -> Value:
        """An accumulator with an operation reduced into it."""
        return combined(reducer, total, self._term(at, reducer, total.dtype, positions))

    def _term(self, at: int, reducer: str, dtype: str, positions: LabelPositions) -> Value:
        """A term of a reduction. Only a product that is added up may be fused with that: elementwise results round as
        NumPy's do."""
        op = self.ops[at]
        if reducer == "add" and op.kind == "mul" and not op.attr and op.dtype == dtype and "float" in dtype:
            a, b = (self.value(arg, positions).to(dtype) for arg in op.args)
            return a.combined("fmul contract", b)
        return self.value(at, positions).to(dtype)

    def _load(self, op: Op, positions: LabelPositions) -> Value:
        if self.arguments.buffers[op.attr].sparse:
            values, entry = self.at_entry(Slot("aligned", self.number, op.attr, op.labels))
            return where(has_ones(self.root), 1, values.load(entry))
        array = self.arguments.read(self.number, op.attr, op.labels, positions)
        offset = self.arguments.offset(self.number, tuple(op.labels[axis] for axis in array.axes), positions)
        return array.pointer.load(offset, self.row if array.written else None)

    def _elementwise(self, op: Op, args: list[Value]) -> Value:
        if op.kind == "const":
            return constant(op.attr, op.dtype, self.root)
        if op.kind == "map":
            return evaluated(code_of(op.attr, op.dtype), *map(Value.to, args, op.attr.dtypes)).to(op.dtype)
        if op.kind not in _ARITHMETIC:
            raise UnknownOperatorError(op, "the code generator")
        value = _ARITHMETIC[op.kind](*(arg.to(op.dtype) for arg in args))  # type: ignore[operator]
        for position in op.attr or ():
            value = where(equal(args[position], 0), 0, value)
        return value

    def _below(self, at: int) -> list[Op]:
        needed = {at}
        for n in range(at, -1, -1):
            if n in needed:
                needed.update(self.ops[n].args)
        return [self.ops[n] for n in sorted(needed)]

    def _reads_own_results(self, at: int) -> bool:
        return any(op.kind == "load" and op.attr in self.arguments.written for op in self._below(at))

    def _fits_lanes(self, label: int, at: int) -> bool:
        for op in (op for op in self._below(at) if label in op.labels):
            if (op.kind == "map" and "library" in op.attr.function.code) or op.labels.count(label) > 1:
                return False
            written = self.arguments.written.get(op.attr) if op.kind == "load" else None
            if written is not None and op.labels[written.axes[-1]] != label:
                return False
        return label in self.ops[at].labels

    def identity(self, at: int) -> int:
        """A key that is the same for equal operations on the same entries."""
        labels = dict.fromkeys([*self.stage.iterated_labels, *(n for op in self._below(at) for n in op.labels)])
        return self._structure(at, {label: (f"@{n}", 0) for n, label in enumerate(labels)})

    def _structure(self, at: int, places: dict[int, tuple[str, int]]) -> int:
        """A number that is the same for equal operations, also in different stages."""
        numbers, known = dict[int, int](), self.arguments.structures
        for n, op in enumerate(self.ops[: at + 1]):
            where = tuple(places.get(label, (self.number, label)) for label in op.labels)
            what = (op.kind, op.dtype, op.attr, tuple(numbers[arg] for arg in op.args), where)
            numbers[n] = known.setdefault(what, len(known))
        return numbers[at]


def is_series(op: Op) -> bool:
    """Whether the operation is a costly function that takes whole vectors."""
    return op.kind == "map" and not op.attr.function.rounds_as_numpy and "library" not in op.attr.function.code


def combined(reducer: str, total: Value, term: Value, free: bool = True) -> Value:
    """One step of a reduction. With `free`, LLVM may add in any order."""
    if reducer == "add" and total.is_float:
        return total.combined("fadd reassoc contract" if free else "fadd contract", term)
    return evaluated(FUNCTIONS[reducer].code, total, term)
