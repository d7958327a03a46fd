"""The cancellation check of a multiplied-out sum: stages that find the cells that lost their digits, and patch them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...ir.functions import Call
from ...ir.nodes import FLOAT
from ...runtime.cancellation import LOST_BELOW, SINGLE_LOST_BELOW
from ...runtime.program import SINGLE, Labels, Op, Stage

# A cell of a large result can also be below LOST_BELOW by chance. Where it cannot be recomputed to find out, the
# bound is lowered until a false alarm comes about once in 100,000 calls, but not past four digits.
_FALSE_ALARMS, _SURELY_LOST = 1e-5, 1e-12


class CancellationCheck(NamedTuple):
    """What `precision` needs to know of a multiplied-out sum."""

    single_suspects: Stage  # in the place of `suspect_cells`'s, if the sum is float32
    operands: frozenset[int]  # buffers that may be rounded, since every term then sees the same values
    has_square: bool  # its small cells are then no matter of chance, and may be the ones that count


def clipped(terms: Stage) -> Stage:
    """The stage clipped at zero, for a sum of squares, which must not round below it."""
    last = len(terms.ops) - 1
    clip = Op("map", (last, last + 1), terms.ops[last].labels, FLOAT, Call("maximum", (FLOAT, FLOAT)))
    return terms._replace(ops=(*terms.ops, Op("const", (), (), FLOAT, 0.0), clip))


def suspect_cells(terms: Stage, target: int, recomputable: bool, bounds: Mapping[int, int]) -> Stage:
    """The sum of the terms' magnitudes in each cell that is too small beside it, or not finite. The others have 0."""
    chance = min(LOST_BELOW, max(_SURELY_LOST, _FALSE_ALARMS / math.prod(terms.sizes)))
    return _suspect_cells(terms, target, LOST_BELOW if recomputable else chance, bounds)


def single_suspect_cells(terms: Stage, target: int, bounds: Mapping[int, int]) -> Stage:
    """The check of a float32 sum. Many of its cells are too small by chance, so `runtime.cancellation` compares them
    with their neighbours."""
    stage = _suspect_cells(terms, target, SINGLE_LOST_BELOW, bounds)
    return stage._replace(ops=tuple(map(in_single, stage.ops)))


def _suspect_cells(terms: Stage, target: int, share: float, bounds: Mapping[int, int]) -> Stage:
    ops = _Ops()
    magnitude = ops.magnitude(terms.ops, len(terms.ops) - 1, bounds)
    least = ops.emit("mul", (magnitude, ops.emit("const", (), share)), ())
    size = ops.call("absolute", ops.emit("load", (), terms.target, labels=terms.labels), dtype=FLOAT)
    zero = ops.emit("const", (), 0.0)
    is_sound = ops.call("greater_equal", ops.emit("sub", (size, least)), zero)  # not if a term is inf or NaN
    ops.emit("map", (is_sound, zero, magnitude), Call("where", ("bool", FLOAT, FLOAT)))
    return terms._replace(target=target, ops=tuple(ops), reordered=())


def in_single(op: Op) -> Op:
    """The operation with float32 wherever it has float64."""
    if op.kind == "map":
        op = op._replace(
            attr=op.attr._replace(dtypes=tuple(SINGLE if dtype == FLOAT else dtype for dtype in op.attr.dtypes))
        )
    return op._replace(dtype=SINGLE) if op.dtype == FLOAT else op


def bounding(stage: Stage, target: int, bounds: Mapping[int, int]) -> Stage:
    """The same sums of products, on magnitudes. `bounds` has the buffers of those that are already stored."""
    ops = _Ops()
    ops.magnitude(stage.ops, len(stage.ops) - 1, bounds)
    return stage._replace(target=target, ops=tuple(ops), reordered=())


class _Ops(list[Op]):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Op, int] = {}

    def add(self, op: Op) -> int:
        if op not in self._known:
            self._known[op] = len(self)
            self.append(op)
        return self._known[op]

    def emit(self, kind: str, args: tuple[int, ...], attr: Any = None, dtype: str = FLOAT, labels: Labels = ()) -> int:
        labels = tuple(dict.fromkeys([*labels, *(label for arg in args for label in self[arg].labels)]))
        return self.add(Op(kind, args, labels, dtype, attr))

    def call(self, name: str, *args: int, dtype: str = "bool", given: str = FLOAT) -> int:
        return self.emit("map", args, Call(name, (given,) * len(args)), dtype)

    def copy_of(self, ops: Sequence[Op], at: int) -> int:
        return self.add(ops[at]._replace(args=tuple(self.copy_of(ops, arg) for arg in ops[at].args)))

    def magnitude(self, ops: Sequence[Op], at: int, bounds: Mapping[int, int]) -> int:
        op = ops[at]
        if op.kind == "load" and op.attr in bounds:
            return self.add(op._replace(attr=bounds[op.attr]))
        if op.kind == "neg":
            return self.magnitude(ops, op.args[0], bounds)
        adds = op.kind in ("add", "sub") or (op.kind == "reduce" and op.attr[0] == "add")
        if op.dtype != FLOAT or not (adds or op.kind in ("mul", "div")):
            return self.call("absolute", self.copy_of(ops, at), dtype=FLOAT)
        args = [self.magnitude(ops, arg, bounds) for arg in (op.args[:1] if op.kind == "div" else op.args)]
        args += [self.call("absolute", self.copy_of(ops, op.args[1]), dtype=FLOAT)] if op.kind == "div" else []
        return self.add(op._replace(kind="add" if op.kind == "sub" else op.kind, args=tuple(args)))
