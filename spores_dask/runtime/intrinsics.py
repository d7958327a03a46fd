"""What generated kernels are written in, beyond plain numba: raw pointers and short vectors.

A `Lanes` value is a row of a factor matrix held in vector registers. It is made of LLVM vectors whose
widths are powers of two, so that every load and store is exact and needs no mask.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_DOUBLE, _INT32 = ir.DoubleType(), ir.IntType(32)
_WIDEST = 8
_CACHE_LINE = 64


class Lanes(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        rest = [width for width in (4, 2, 1) if count % _WIDEST & width]
        self.widths = [_WIDEST] * (count // _WIDEST) + rest
        super().__init__(f"Lanes{count}")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.LiteralStructType([ir.VectorType(_DOUBLE, n) for n in lanes.widths]))


def _shuffle(builder: Any, vector: Any, positions: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT32, len(positions)), positions))


def _parts(builder: Any, value: Any, kind: Any, lanes: Lanes) -> list[Any]:
    """The vectors of a `Lanes` value, or of a float repeated in every lane."""
    if isinstance(kind, Lanes):
        return [builder.extract_value(value, n) for n in range(len(lanes.widths))]
    single = builder.insert_element(ir.Constant(ir.VectorType(_DOUBLE, 1), None), value, _INT32(0))
    return [_shuffle(builder, single, [0] * width) for width in lanes.widths]


def _addresses(builder: Any, base: Any, offset: Any, lanes: Lanes, element: Any) -> Iterator[Any]:
    at = 0
    for width in lanes.widths:
        address = builder.gep(base, [builder.add(offset, offset.type(at))])
        yield builder.bitcast(address, ir.VectorType(element, width).as_pointer())
        at += width


def _lanes_among(*kinds: Any) -> Lanes | None:
    return next((kind for kind in kinds if isinstance(kind, Lanes)), None)


def _lanewise(builder: Any, signature: Any, args: Any, combine: Callable[..., Any]) -> Any:
    lanes = _lanes_among(*signature.args)
    if lanes is None:
        return combine(*args)
    operands = [_parts(builder, value, kind, lanes) for value, kind in zip(args, signature.args, strict=True)]
    return cgutils.make_anonymous_struct(builder, [combine(*parts) for parts in zip(*operands, strict=True)])


def _define_operator(function: Any, instruction: str) -> None:
    @type_callable(function)
    def _typing(context: Any) -> Any:
        return lambda a, b: _lanes_among(a, b)

    @lower_builtin(function, Lanes, Lanes)
    @lower_builtin(function, Lanes, types.float64)
    @lower_builtin(function, types.float64, Lanes)
    def _lowering(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _lanewise(builder, signature, args, getattr(builder, instruction))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    kind = types.CPointer(dtype.instance_type)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(types.int64, dtype), lower


@intrinsic(prefer_literal=True)
def zeros(typing: Any, count: Any) -> Any:
    lanes = Lanes(count.literal_value)
    return lanes(count), lambda context, *_: ir.Constant(context.get_value_type(lanes), None)


@intrinsic(prefer_literal=True)
def load(typing: Any, base: Any, offset: Any, count: Any) -> Any:
    """`count` consecutive floats, as float64."""
    lanes, size = Lanes(count.literal_value), base.dtype.bitwidth // 8

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        element = context.get_value_type(base.dtype)
        parts = [
            builder.load(address, align=size, typ=ir.VectorType(element, width))
            for address, width in zip(_addresses(builder, args[0], args[1], lanes, element), lanes.widths, strict=True)
        ]
        if element != _DOUBLE:
            parts = [builder.fpext(part, ir.VectorType(_DOUBLE, part.type.count)) for part in parts]
        return cgutils.make_anonymous_struct(builder, parts)

    return lanes(base, types.int64, count), lower


@intrinsic
def store(typing: Any, base: Any, offset: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        addresses = _addresses(builder, args[0], args[1], lanes, _DOUBLE)
        for address, part in zip(addresses, _parts(builder, args[2], lanes, lanes), strict=True):
            builder.store(part, address, align=8)

    return types.void(base, types.int64, lanes), lower


def lanewise_intrinsic(combine: Callable[..., Any], *kinds: Any) -> Any:
    """Signature and lowering of a function of floats and `Lanes`, in any mix."""
    kinds = tuple(kind if isinstance(kind, Lanes) else types.float64 for kind in kinds)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _lanewise(builder, signature, args, lambda *parts: combine(builder, *parts))

    return (_lanes_among(*kinds) or types.float64)(*kinds), lower


# Only accumulation may be reordered or fused: elementwise results round as NumPy's do.
_ACCUMULATING = ("reassoc", "contract")


@intrinsic
def add(typing: Any, total: Any, term: Any) -> Any:
    return lanewise_intrinsic(lambda builder, t, x: builder.fadd(t, x, flags=_ACCUMULATING), total, term)


@intrinsic
def add_product(typing: Any, total: Any, a: Any, b: Any) -> Any:
    def combine(builder: Any, t: Any, x: Any, y: Any) -> Any:
        return builder.fadd(t, builder.fmul(x, y, flags=("contract",)), flags=_ACCUMULATING)

    return lanewise_intrinsic(combine, total, a, b)


@intrinsic
def unless_zero(typing: Any, guard: Any, value: Any) -> Any:
    """`value`, or 0 where `guard` is 0."""

    def combine(builder: Any, g: Any, x: Any) -> Any:
        zero = ir.Constant(g.type, None)
        return builder.select(builder.fcmp_ordered("==", g, zero), zero, x)

    return lanewise_intrinsic(combine, guard, value)


def _fold(builder: Any, terms: list[tuple[Any, ...]]) -> Any:
    """The sum of all lanes of all terms, each a vector or a product of two. Widths do not rise."""

    def halves(vector: Any) -> list[Any]:
        half = vector.type.count // 2
        return [_shuffle(builder, vector, list(range(start, start + half))) for start in (0, half)]

    total = None
    for factors in terms:
        term = builder.fmul(*factors, flags=("contract",)) if len(factors) == 2 else factors[0]
        while total is not None and total.type.count > term.type.count:
            total = builder.fadd(*halves(total), flags=("contract",))
        total = term if total is None else builder.fadd(total, term, flags=("contract",))
    assert total is not None
    while total.type.count > 1:
        total = builder.fadd(*halves(total))
    return builder.extract_element(total, _INT32(0))


@intrinsic
def lane_sum(typing: Any, lanes: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fold(builder, [(part,) for part in _parts(builder, args[0], lanes, lanes)])

    return types.float64(lanes), lower


@intrinsic
def lane_dot(typing: Any, a: Any, b: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _fold(builder, list(zip(*(_parts(builder, arg, a, a) for arg in args), strict=True)))

    return types.float64(a, b), lower


@intrinsic(prefer_literal=True)
def prefetch(typing: Any, base: Any, offset: Any, count: Any) -> Any:
    """Asks for the cache lines of `count` consecutive elements."""
    size = count.literal_value * base.dtype.bitwidth // 8

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [start.type, _INT32, _INT32, _INT32])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for byte in range(0, size, _CACHE_LINE):
            builder.call(hint, [builder.gep(start, [_INT32(byte)]), _INT32(0), _INT32(3), _INT32(1)])

    return types.void(base, types.int64, count), lower
