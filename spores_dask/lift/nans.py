"""Gives NumPy's NaN to a program that looks for it.

Elsewhere an absent cell times or over anything is 0. Below a step such as `isnan` or `nanmean`, a product with absent
cells is *strict* instead: 0 * inf and 0 / 0 are NaN. The search cannot look into such a product, so it is *relaxed*
again where NaN only becomes 0, as under `nansum`. A large program may also *speculate*: all its products are relaxed,
and a task checks that no factor is inf or NaN.
"""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from dask.blockwise import Blockwise

from ..ir.functions import Call
from ..ir.nodes import FLOAT, RECIPROCAL, Node, Ref, mask
from .expressions import Expressions
from .layers import THIN, depth_first
from .roles import call_of, first_task, function_of, operands

if TYPE_CHECKING:
    from .survey import Survey

_LOOKS_FOR_NAN = re.compile(r"(^|_)nan|isnan|isfinite|^fm(ax|in)$|^(is|not)(na|null)$|_invalid$")
_COMPARES = ("eq", "ne", "equal", "not_equal")


def looked_at(survey: "Survey") -> set[str]:
    """The layers whose NaN some step looks for, and all those that they are made from."""
    looking = [name for name, layer in survey.layers.items() if _looks_for_nan(layer)]
    sources = [source for name in looking for source in survey.dependencies[name]]
    return set(depth_first(sources, lambda name: list(survey.dependencies.get(name, ()))))


def _looks_for_nan(layer: Any) -> bool:
    if not isinstance(layer, Blockwise):
        return any(map(_LOOKS_FOR_NAN.search, _names(call_of(first_task(layer))[0])))
    names = list(_names(function_of(layer)))
    if names and names[0] in _COMPARES:  # as in `x != x`
        return sum(indices is None for _, indices in layer.indices) == 0 and len(set(operands(layer))) == 1
    return any(map(_LOOKS_FOR_NAN.search, names))


def _names(function: Any) -> Iterator[str]:
    """The name of a function, and those of the functions that it was given."""
    if isinstance(function, partial):
        for part in (function.func, *function.args, *function.keywords.values()):
            yield from _names(part)
    elif callable(function):
        yield str(getattr(function, "__name__", ""))


def strict_product(e: Expressions, name: str, factors: Sequence[Ref], dtype: str) -> Ref | None:
    """The function as NumPy has it, if the program looks for NaN and an absent cell might absorb one here."""
    absorbing = Call(name, ()).function.absorbs if e.looks_for_nan and "float" in dtype else ()
    if not any(_vanishes(e, factors[n]) and _may_spoil(e, name, factors[1 - n]) for n in absorbing):
        return None
    if name == "multiply" and factors[0] == factors[1]:
        return None
    dtype = dtype if e.ordered else FLOAT
    product = e.function(name, factors, (dtype, dtype), dtype, absorbs=False)
    call = e.nodes[product.node].attr
    e.strict_calls[call] = e.ordered or e.strict_calls.get(call, False)
    return product


def _vanishes(e: Expressions, ref: Ref) -> bool:
    value, sources = e.fill_value(ref.node)
    return bool(sources) and value == 0


def _may_spoil(e: Expressions, name: str, other: Ref) -> bool:
    """Whether the function of 0 and this operand may be NaN."""
    if (constant := e.constant(other)) is not None:
        return not math.isfinite(constant) or (name == "divide" and constant == 0)
    return name == "divide" or "float" in e.nodes[other.node].dtype


def nan_as_zero(e: Expressions, x: Ref) -> Ref:
    """`where(isnan(x), 0, x)`, in the form that the search knows."""
    x = relaxed(e, x)
    return e.function(
        "where", (e.function("isnan", (x,), (FLOAT,), "bool"), e.const(0), x), ("bool", FLOAT, FLOAT), FLOAT
    )


def relaxed(e: Expressions, x: Ref) -> Ref:
    """The value with its strict products relaxed, so that it may have 0 for NaN."""
    if not e.strict_calls:
        return x
    made: dict[int, Ref] = {}
    for at in depth_first([x.node], lambda at: [e.nodes[at].operands[n].node for n in _keeping_zero(e, e.nodes[at])]):
        node, kept = e.nodes[at], _keeping_zero(e, e.nodes[at])
        made[at] = _rebuilt(e, at, [ref.on(made) if n in kept else ref for n, ref in enumerate(node.operands)])
    return x.on(made)


def _keeping_zero(e: Expressions, node: Node) -> Sequence[int]:
    """The operands that, where they are 0 or NaN, make the node one of those too, or have no effect."""
    if node.op in ("mul", "scale", "copy"):
        return range(len(node.operands))
    if node.op != "map" or "float" not in node.dtype:
        return ()
    if node.attr.name in ("where", "mask"):
        return range(1, len(node.operands))
    if len(node.operands) == 1:
        return (0,) if node.attr.zero_sets and math.isnan(e.number_of(node, [math.nan]) or 0) else ()
    return node.attr.function.absorbs


def _rebuilt(e: Expressions, at: int, operands: Sequence[Ref]) -> Ref:
    """A node on other operands. A strict product becomes an ordinary one."""
    node = e.nodes[at]
    is_strict = node.op == "map" and node.attr in e.strict_calls
    if tuple(operands) == node.operands and not is_strict:
        return Ref(at, tuple(range(len(node.shape))))
    if node.op == "variable":
        return e.variable(node.attr, operands[0], dict(enumerate(node.shape)))
    if node.op != "map" or node.attr == RECIPROCAL:
        return e.like(node, operands)
    if is_strict and not e.strict_calls[node.attr] and node.attr.name == "multiply":
        return e.mul(operands[0], operands[1])
    if is_strict and not e.strict_calls[node.attr] and node.attr.name == "divide":
        return e.mul(operands[0], e.reciprocal(operands[1]))
    ordered, e.ordered = e.ordered, node.attr.exact
    rebuilt = e.function(node.attr.name, operands, node.attr.dtypes, node.dtype)
    e.ordered = ordered
    return rebuilt


def cells_of_strict_products(e: Expressions, results: Sequence[Ref]) -> int:
    needed = e.program(results).needed if e.strict_calls else ()
    return sum(e.nodes[at].size for at in needed if e.nodes[at].attr in e.strict_calls)


def speculating(e: Expressions, results: Sequence[Ref]) -> list[Ref]:
    """The results with relaxed products. They raise an `AccuracyError` if that might have hidden a NaN."""
    made, counts = dict[int, Ref](), list[Ref]()
    for at in e.program(results).needed:
        node = e.nodes[at]
        below = [ref.on(made) for ref in node.operands]
        if node.op == "map" and node.attr in e.strict_calls:
            spoilers = [_spoiler(e, node, below[1 - n]) for n in node.attr.function.absorbs if _vanishes(e, below[n])]
            if any(_has_pole(e, ref) for ref in spoilers):  # NaN is certain, and as cheap as any other fill value
                made[at] = e.function(node.attr.name, below, node.attr.dtypes, node.dtype, absorbs=False)
                continue
            counts += [count for ref in spoilers for count in _non_finite_counts(e, ref)]
        made[at] = _rebuilt(e, at, below)
    results = [ref.on(made) for ref in results]
    if not counts:
        return results
    count = reduce(lambda a, b: e.add(a, b, "int64"), dict.fromkeys(counts))
    checked = e.function("unless_non_finite", (count,), ("int64",), "bool")
    return [e.map(mask(dtype := e.nodes[ref.node].dtype), (checked, ref), dtype) for ref in results]


def _spoiler(e: Expressions, product: Node, other: Ref) -> Ref:
    """What has to be finite for the function of 0 and `other` to be 0."""
    return e.reciprocal(other) if product.attr.name == "divide" else other


def _has_pole(e: Expressions, ref: Ref) -> bool:
    value, sources = e.fill_value(ref.node)
    return (len(ref.labels) > 1 or not sources) and value is not None and not math.isfinite(value)


def _non_finite_counts(e: Expressions, ref: Ref) -> Iterator[Ref]:
    """Yields counts of the factors that are inf or NaN. A large sum or product is finite if its small operands are."""
    node = e.nodes[ref.node]
    is_large = node.size > THIN * max(node.shape, default=1)
    if is_large and node.is_algebraic:
        below = list(node.operands)
    elif is_large and node.attr == RECIPROCAL and e.nodes[node.operands[0].node].op == "mul":
        below = [e.reciprocal(factor) for factor in e.nodes[node.operands[0].node].operands]
    else:
        below, whole = [], Ref(ref.node, tuple(range(len(node.shape))))
        if "float" in node.dtype:
            finite = e.function("isfinite", (whole,), (FLOAT,), "bool")
            yield e.sum(e.function("logical_not", (finite,), ("bool",), "bool"), e.sizes([whole]), "int64")
    for operand in below:
        yield from _non_finite_counts(e, operand)
