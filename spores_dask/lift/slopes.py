"""What reverse mode has to know of a factor: its range, and how to make its zeros win over inf and NaN."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cache

from ..ir.nodes import Node, Ref
from .expressions import Expressions
from .formulas import Formula
from .layers import depth_first
from .pushdown import Selecting

_NEVER_NEGATIVE = {"absolute", "fabs", "square", "sqrt", "hypot", "exp", "exp2", "special.expit", "special.softplus"}
_KEEP_SIGN = {"add", "multiply", "divide", "reciprocal", "cast", "maximum", "minimum", "fmax", "fmin", "unless_empty"}
_DEEPEST = 24  # operators between an adjoint and a sign that is looked for in it


def name_of(node: Node) -> str:
    """A map's function, or else the operator."""
    return node.attr.name if node.op == "map" else node.op


def unscaled(e: Selecting, ref: Ref) -> tuple[int, float]:
    """A node, and the number that it is multiplied by to give the value."""
    node = e.nodes[ref.node]
    factor, operand = None, ref
    if node.op == "scale" or name_of(node) == "negative":
        factor, operand = node.attr if node.op == "scale" else -1, node.operands[0]
    elif name_of(node) in ("mul", "multiply"):
        a, b = node.operands
        factor, operand = (e.constant(b), a) if e.constant(a) is None else (e.constant(a), b)
    if not factor:
        return ref.node, 1.0
    at, inner = unscaled(e, operand)
    return at, float(factor) * inner


def is_finite(e: Selecting, term: Formula) -> bool:
    """Whether the term is finite whatever the inputs hold."""

    def depends_on(node: Node) -> Sequence[Ref] | None:
        if "float" not in node.dtype or node.op == "eye":
            return ()
        if name_of(node) in ("where", "mask"):
            return node.operands[1:]
        return node.operands if node.is_algebraic else None

    return term.rest is None or _holds(e, term.rest, math.isfinite, depends_on)


def is_never_negative(e: Expressions, ref: Ref) -> bool:
    """Whether no input can make the value negative, as none can for a sum of squares."""

    def depends_on(node: Node) -> Sequence[Ref] | None:
        name, constants = name_of(node), [e.constant(operand) for operand in node.operands]
        if node.dtype == "bool" or name in _NEVER_NEGATIVE:
            return ()
        if name in ("mul", "multiply") and node.operands[0] == node.operands[1]:
            return ()
        if name in ("maximum", "fmax") and any(value is not None and value >= 0 for value in constants):
            return ()
        if name == "power":
            return () if constants[1] is not None and constants[1] % 2 == 0 else node.operands[:1]
        if name in ("where", "mask"):
            return node.operands[1:]
        if name in ("mul", "sum", "fold", "copy", *_KEEP_SIGN) or (name == "scale" and node.attr > 0):
            return node.operands
        return None

    return _holds(e, ref, lambda value: not value < 0, depends_on)


def _holds(
    e: Expressions, top: Ref, of_constant: Callable[[float], bool], depends_on: Callable[[Node], Sequence[Ref] | None]
) -> bool:
    """Whether a value has a property. `depends_on` gives the operands from which a node takes the property, or None if
    it may lack it anyway."""
    pending, seen = [top], {top.node}
    while pending:
        ref = pending.pop()
        if (value := e.constant(ref)) is not None:
            operands: Sequence[Ref] | None = () if of_constant(value) else None
        else:
            operands = depends_on(e.nodes[ref.node])
        if operands is None:
            return False
        pending += [operand for operand in operands if operand.node not in seen]
        seen.update(operand.node for operand in operands)
    return True


def absorbing(term: Formula) -> Formula:
    """The same value, whose zeros win in any product. The search cannot look into it."""
    e, rest = term.e, term.rest
    if rest is None or e.constant(rest) or name_of(e.nodes[rest.node]) == "absorbing":
        return term
    return Formula(e, Formula(e, rest).call("absorbing").rest, term.factor)


def absorbing_by_parts(term: Formula, written: Collection[int]) -> Formula:
    """The term as `absorbing` makes it, except that large algebra stays algebra, which may have to be multiplied out:
    its operands absorb.

    The large algebra and the inputs among the `written` nodes stay as they are, so that the loss still shares them.
    """
    e = term.e

    def is_large_algebra(at: int) -> bool:
        return e.nodes[at].is_algebraic and not e.is_small(at)

    def below(at: int) -> list[int]:
        return [ref.node for ref in e.nodes[at].operands] if is_large_algebra(at) and at not in written else []

    if term.rest is None or not is_large_algebra(term.rest.node):
        return absorbing(term)
    made = dict[int, Ref]()
    for at in depth_first([term.rest.node], below):
        node = e.nodes[at]
        whole = Ref(at, tuple(range(len(node.shape))))
        if below(at):
            made[at] = e.like(node, node.on(made).operands)
        elif is_large_algebra(at) or node.op == "variable" or not node.operands:
            made[at] = whole
        else:
            made[at] = absorbing(Formula(e, whole)).ref
    return Formula(e, term.rest.on(made), term.factor)


def times_sign(term: Formula, sign: Ref) -> Formula:
    """The product, in which the sign's square is 1 even at 0. So a smooth function of `abs(x)` keeps its curvature."""
    e = term.e

    @cache
    def cancelled(ref: Ref, depth: int) -> Formula | None:
        """The product, or None if the sign is a factor of no part."""
        if ref == sign:
            return Formula(e, None)
        node = e.nodes[ref.node]
        if not depth or not node.operator.elementwise:
            return None
        operands = [operand.relabel(ref.labels) for operand in node.operands]
        if node.op == "add":
            parts = [cancelled(operand, depth - 1) for operand in operands]
            a, b = (
                part or Formula(e, operand) * Formula(e, sign) for part, operand in zip(parts, operands, strict=True)
            )
            return a + b if any(parts) else None
        linear = {"mul": (0, 1), "scale": (0,), "absorbing": (0,), "unless_absorbed": (1,), "mask": (1,)}
        is_mask = name_of(node) == "where" and e.constant(operands[2]) == 0
        for n in (1,) if is_mask else linear.get(name_of(node), ()):
            if part := cancelled(operands[n], depth - 1):
                operands[n] = part.ref
                if node.op == "map":
                    return Formula(e, e.function(node.attr.name, operands, node.attr.dtypes, node.dtype))
                return Formula(e, e.like(node, operands))
        return None

    found = term.rest and cancelled(term.rest, _DEEPEST)
    return found * term.factor if found else term * Formula(e, sign)
