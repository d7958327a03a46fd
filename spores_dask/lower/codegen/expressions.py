"""The code of one stage's operations, for given positions along its labels."""

from collections.abc import Callable, Sequence

from ...ir.functions import code_of
from ...ir.nodes import FLOAT, UnknownOperatorError
from ...runtime.program import Labels, Op, Slot
from .arrays import Arguments, Positions
from .scopes import Scope, Value, element, innermost, numpy_type

MOST_LANES = 256  # those that outgrow the registers go to the stack; still more take too long to compile
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


class Expressions:
    """`at_entry` gives the pointer to a piece slot, in the loop over entries."""

    def __init__(self, arguments: Arguments, number: int, row: Scope, at_entry: Callable[[Slot], Value]) -> None:
        self.arguments, self.number, self.row, self.at_entry = arguments, number, row, at_entry
        self.stage, self.root = arguments.stages[number], arguments.root
        self.ops = self.stage.ops
        self._done: dict[tuple[int, tuple[Value, ...]], Value] = {}
        self.batched: dict[int, str] = {}  # operations that are known already for the row's entries, in these arrays

    def bind(self, labels: Sequence[int], at: int, positions: Positions, scope: Scope, lanes: bool) -> Scope:
        """Opens loops over the labels, within `scope`. With `lanes`, one may be held in vectors instead."""
        active = any(positions[label].lanes for label in self.ops[at].labels if label in positions)
        lane = next((n for n in reversed(labels) if lanes and not active and self._fits_lanes(n, at)), None)
        for label in labels:
            if label == lane:
                positions[label] = Value("0", self.root, lanes=self.stage.sizes[label])
            else:
                index = scope.name("k")
                scope = Scope(f"for {index} in range({self.arguments.extent(self.number, label)}):", scope)
                positions[label] = Value(index, scope)
        return scope

    def value(self, at: int, positions: Positions) -> Value:
        op = self.ops[at]
        key = at, tuple(positions[label] for label in op.labels)
        if key not in self._done:
            if at in self.batched:
                entry = positions[self.stage.driver_labels[-1]].scope
                self._done[key] = Value(entry.constant(f"{self.batched[at]}[e + shift]"), entry, FLOAT)
            elif op.kind == "load":
                self._done[key] = self._load(op, positions)
            elif op.kind == "sum":
                self._done[key] = self.total(op.args[0], op.attr, op.dtype, positions)
            else:
                self._done[key] = self._elementwise(op, [self.value(arg, positions) for arg in op.args])
        return self._done[key]

    def total(self, at: int, summed: Labels, dtype: str, positions: Positions) -> Value:
        """An operation's sum over some of its labels."""
        kept = [positions[label] for label in self.ops[at].labels if label not in summed]
        floor = self.row if self._reads_own_results(at) else self.root
        home, lanes = innermost(floor, *(p.scope for p in kept)), max((p.lanes for p in kept), default=0)
        key = self._structure(at, positions | {n: Value(f"#{s}", home) for s, n in enumerate(summed)}), dtype
        if key in home.known:
            return Value(home.known[key], home, dtype, lanes)
        inner = dict(positions)
        loop = self.bind(summed, at, inner, home, lanes=dtype == FLOAT)
        across = max(inner[label].lanes for label in summed)
        if loop is home:
            name = home.constant(self._across_lanes(at, inner))
        else:
            name = home.variable("s", zero(dtype, lanes or across))
            loop.lines.append(f"{name} = {self.plus(name, at, dtype, inner)}")
            loop.close(home)
            name = home.constant(f"lane_sum({name})") if across else name
        home.known[key] = name
        return Value(name, home, dtype, lanes)

    def plus(self, total: str, at: int, dtype: str, positions: Positions) -> str:
        """An accumulator with an operation added to it."""
        op = self.ops[at]
        if op.kind == "mul" and not op.attr and op.dtype == dtype == FLOAT:
            a, b = (self.value(arg, positions).cast(FLOAT) for arg in op.args)
            return f"add_product({total}, {a}, {b})"
        return add(total, self.value(at, positions).cast(dtype), dtype)

    def _across_lanes(self, at: int, positions: Positions) -> str:
        op = self.ops[at]
        if op.kind == "mul" and not op.attr:
            a, b = (self.value(arg, positions) for arg in op.args)
            if a.lanes and b.lanes:
                return f"lane_dot({a.code}, {b.code})"
        return f"lane_sum({self.value(at, positions).code})"

    def _load(self, op: Op, positions: Positions) -> Value:
        if self.arguments.buffers[op.attr].sparse:
            values = self.at_entry(Slot("aligned", self.number, op.attr, op.labels))
            return Value(values.scope.constant(element(values.code, "e", op.dtype)), values.scope, op.dtype)
        array = self.arguments.read(self.number, op.attr, op.labels, positions)
        offset = self.arguments.offset(self.number, tuple(op.labels[axis] for axis in array.axes), positions)
        scope = innermost(offset.scope, self.row if array.written else self.root)
        if lanes := max((positions[label].lanes for label in op.labels), default=0):
            return Value(scope.constant(f"load({array.pointer}, {offset.code}, {lanes})"), scope, FLOAT, lanes)
        return Value(scope.constant(element(array.pointer, offset.code, op.dtype)), scope, op.dtype)

    def _elementwise(self, op: Op, args: list[Value]) -> Value:
        scope, lanes = (
            innermost(self.root, *(arg.scope for arg in args)),
            max((a.lanes for a in args), default=0),
        )
        if op.kind == "const":
            code = f"{numpy_type(op.dtype)}({op.attr!r})"
        elif lanes and (function := on_lanes(op)):
            code = function.format(args[0].code)
        elif op.kind == "map":
            dtypes = op.attr.dtypes
            typed = [scope.constant(a.cast(d)) if a.dtype != d else a.code for a, d in zip(args, dtypes, strict=True)]
            code = f"{numpy_type(op.dtype)}({code_of(op.attr, op.dtype).format(*typed)})"
        elif op.kind == "neg":
            code = f"{numpy_type(op.dtype)}(-1) * {args[0].cast(op.dtype)}"
        elif op.kind not in _SIGNS:
            raise UnknownOperatorError(op, "the code generator")
        else:
            code = f"{args[0].cast(op.dtype)} {_SIGNS[op.kind]} {args[1].cast(op.dtype)}"
            for position in op.attr or ():
                code = f"unless_zero({args[position].cast(FLOAT)}, {code})"
        return Value(scope.constant(code), scope, op.dtype, lanes)

    def _below(self, at: int) -> list[Op]:
        needed = {at}
        for n in range(at, -1, -1):
            if n in needed:
                needed.update(self.ops[n].args)
        return [self.ops[n] for n in sorted(needed)]

    def _reads_own_results(self, at: int) -> bool:
        return any(op.kind == "load" and op.attr in self.arguments.written for op in self._below(at))

    def _fits_lanes(self, label: int, at: int) -> bool:
        if self.stage.sizes[label] > MOST_LANES or label in self.stage.split:
            return False
        for op in self._below(at):
            if label not in op.labels:
                continue
            if (
                (op.kind == "map" and not on_lanes(op))
                or not op.dtype.startswith("float")
                or op.labels.count(label) > 1
            ):
                return False
            own = self.arguments.written.get(op.attr) if op.kind == "load" else None
            if own is not None and op.labels[own.axes[-1]] != label:
                return False
        return label in self.ops[at].labels

    def identity(self, at: int) -> int:
        """The same for equal operations on the same entries."""
        labels = dict.fromkeys([*self.stage.driver_labels, *(n for op in self._below(at) for n in op.labels)])
        return self._structure(at, {label: Value(f"@{n}", self.root) for n, label in enumerate(labels)})

    def _structure(self, at: int, positions: Positions) -> int:
        """A number that is the same for equal operations, also in different stages."""
        numbers, known = dict[int, int](), self.arguments.structures
        for n, op in enumerate(self.ops[: at + 1]):
            where = tuple(
                (positions[label].code, positions[label].lanes) if label in positions else (self.number, label)
                for label in op.labels
            )
            what = (op.kind, op.dtype, op.attr, tuple(numbers[arg] for arg in op.args), where)
            numbers[n] = known.setdefault(what, len(known))
        return numbers[at]


def on_lanes(op: Op) -> str:
    """The source of a function that takes a whole vector, if it has one."""
    return op.attr.function.on_lanes if op.kind == "map" and {op.dtype, *op.attr.dtypes} == {FLOAT} else ""


def zero(dtype: str, lanes: int) -> str:
    return f"zeros({lanes})" if lanes else f"{numpy_type(dtype)}(0)"


def add(total: str, term: str, dtype: str) -> str:
    return f"add({total}, {term})" if dtype == FLOAT else f"{numpy_type(dtype)}({total} + {term})"
