"""The stages that follow a multiplied-out sum: they find the cells that lost their digits, and mend them."""

import math
from typing import Any

from ..ir.functions import Call
from ..ir.nodes import FLOAT
from ..runtime.program import Labels, Op, Stage

# A cell below this share of its terms has kept fewer than nine digits, less what long sums round away.
LOST_BELOW = 1e-7
# A cell of a large result can also be that small by chance. Where it cannot be recomputed to find out, the
# bound is lowered until a false alarm comes about once in 100,000 calls, but not past four digits.
_FALSE_ALARMS, _SURELY_LOST = 1e-5, 1e-12


def clipped(terms: Stage) -> Stage:
    """For a sum of squares, which must not round below zero."""
    last = len(terms.ops) - 1
    clip = Op("map", (last, last + 1), terms.ops[last].labels, FLOAT, Call("maximum", (FLOAT, FLOAT)))
    return terms._replace(ops=(*terms.ops, Op("const", (), (), FLOAT, 0.0), clip))


def doubting(terms: Stage, target: int, recomputable: bool) -> Stage:
    """Is each cell of the sum of terms too small beside the sum of their magnitudes, or not finite?"""
    ops: list[Op] = []

    def emit(kind: str, args: tuple[int, ...], attr: Any = None, dtype: str = FLOAT, labels: Labels = ()) -> int:
        labels = tuple(dict.fromkeys([*labels, *(label for arg in args for label in ops[arg].labels)]))
        ops.append(Op(kind, args, labels, dtype, attr))
        return len(ops) - 1

    def call(name: str, *args: int, dtype: str = "bool", given: str = FLOAT) -> int:
        return emit("map", args, Call(name, (given,) * len(args)), dtype)

    sizes: list[int] = []  # the magnitude of each operation
    for op in terms.ops:
        args = tuple(sizes[arg] for arg in op.args)
        if not args:
            sizes.append(call("absolute", emit(op.kind, (), op.attr, op.dtype, op.labels), dtype=FLOAT))
        elif len(args) == 1:
            sizes.append(args[0])
        else:
            sizes.append(emit("add" if op.kind == "sub" else op.kind, args, op.attr))
    chance = min(LOST_BELOW, max(_SURELY_LOST, _FALSE_ALARMS / math.prod(terms.sizes)))
    least = emit("mul", (sizes[-1], emit("const", (), LOST_BELOW if recomputable else chance)), ())
    size = call("absolute", emit("load", (), terms.target, labels=terms.labels), dtype=FLOAT)
    margin = emit("sub", (size, least))  # NaN if a term has overflowed
    doubt = call("logical_not", call("greater_equal", margin, emit("const", (), 0.0)), given="bool")
    if not recomputable:  # an inf or NaN among the terms most likely comes from the data
        call("logical_and", doubt, call("isfinite", least), given="bool")
    return terms._replace(target=target, ops=tuple(ops))
