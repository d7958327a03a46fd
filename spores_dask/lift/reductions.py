"""Reads Dask's reduction trees: sums, means, moments, extremes, products, and the best few along an axis."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from dask.blockwise import Blockwise

from ..compat import dask_internals as internal
from ..ir.functions import FUNCTIONS
from ..ir.nodes import FLOAT, RECIPROCAL, Ref, Top
from .contractions import product_of_blocks
from .layers import Layers, MeaninglessError, Reading, UnsupportedError, arithmetic_dtype
from .nans import nan_as_zero
from .pushdown import KeptPositions, Selecting
from .roles import call_of, first_task


class _Reduction(NamedTuple):
    """What a tree does. Its labels are the source's axes."""

    first: Any  # the function that is applied to the source's blocks
    keywords: dict[str, Any]  # of that function and of the last
    over: dict[int, int]
    source_dtype: str
    dtype: str
    kept: Sequence[KeptPositions] = ()  # the filters among the axes that it reduces

    @property
    def cells(self) -> int:
        return math.prod(self.over.values())

    @property
    def skips_nan(self) -> bool:
        nan_forms = internal.nansum, internal.nanprod
        return "float" in self.source_dtype and (self.first in nan_forms or "numel" in self.keywords)


def _without_nan(e: Selecting, x: Ref, tree: _Reduction, instead: int = 0) -> Ref:
    if not tree.skips_nan:
        return x
    if not instead:
        return nan_as_zero(e, x)
    return e.function(
        "where", (e.function("isnan", (x,), (FLOAT,), "bool"), e.const(instead), x), ("bool", FLOAT, FLOAT), FLOAT
    )


def _in_steps(x: Ref, tree: _Reduction, step: Callable[[Ref, Ref | None, dict[int, int]], Ref]) -> Ref:
    """The axes that no mask filters come first, so that a mask meets as little as it can."""
    filtered = {label for labels, _ in tree.kept for label in labels}
    x = step(x, None, {label: size for label, size in tree.over.items() if label not in filtered})
    for labels, chosen in tree.kept:
        x = step(x, chosen, {label: tree.over[label] for label in labels})
    return x


def _total(e: Selecting, x: Ref, tree: _Reduction, ring: str = FLOAT) -> Ref:
    return _in_steps(x, tree, lambda x, chosen, over: e.sum(e.masked(x, chosen, ring) if chosen else x, over, ring))


def _count(e: Selecting, tree: _Reduction) -> Ref:
    """The number of the cells that the filters leave."""
    sizes = {label: tree.over[label] for labels, _ in tree.kept for label in labels}
    counts = (e.sum(chosen, {label: sizes[label] for label in labels}, "int64") for labels, chosen in tree.kept)
    return reduce(lambda a, b: e.mul(a, b, "int64"), counts, e.const(tree.cells // math.prod(sizes.values())))


def _sum(e: Selecting, x: Ref, tree: _Reduction) -> Ref:
    ring = arithmetic_dtype(tree.dtype) or "int64"  # which wraps around as a narrower sum would
    if tree.source_dtype == "bool" and e.nodes[x.node].is_algebraic and ring != FLOAT:  # see `labels`
        return e.cast(e.function("cast", (_total(e, x, tree),), (FLOAT,), ring), ring, tree.dtype)
    return e.cast(_total(e, _without_nan(e, x, tree), tree, ring), ring, tree.dtype if ring != FLOAT else FLOAT)


def _divided(e: Selecting, total: Ref, x: Ref, tree: _Reduction, less: Any = 0) -> Ref:
    """The total divided by the number of values that take part, or by NaN if `less` leaves none."""
    if tree.skips_nan:
        valid = e.function("logical_not", (e.function("isnan", (x,), (FLOAT,), "bool"),), ("bool",), "bool")
        count = e.add(_total(e, valid, tree), e.const(-Fraction(less)))
        if less:
            some = e.function("greater", (count, e.const(0)), (FLOAT, FLOAT), "bool")
            count = e.function("where", (some, count, e.scalar(math.nan, FLOAT)), ("bool", FLOAT, FLOAT), FLOAT)
        if tree.kept:
            total = _unless_none(e, total, count)
    elif tree.kept:
        count = e.function(
            "maximum", (e.add(_count(e, tree), e.const(-Fraction(less))), e.const(0)), (FLOAT,) * 2, FLOAT
        )
        total = _unless_none(e, total, count)
    elif tree.cells <= less:  # not a product with 1 / 0, which an absent total would absorb
        varies = e.function("greater", (total, e.const(0)), (FLOAT, FLOAT), "bool")
        quotients = e.scalar(math.inf, FLOAT), e.scalar(math.nan, FLOAT)
        return e.function("where", (varies, *quotients), ("bool", FLOAT, FLOAT), FLOAT)
    elif not e.ordered:
        return e.scale(1 / (tree.cells - Fraction(less)), total)
    else:
        count = e.const(tree.cells - Fraction(less))
    if e.ordered:
        return e.function("divide", (total, count), (tree.dtype,) * 2, tree.dtype)
    return e.mul(total, e.map(RECIPROCAL, (count,)))


def _unless_none(e: Selecting, total: Ref, count: Ref) -> Ref:
    """The total, or NaN if no value takes part. An absent total would absorb 1 / 0."""
    counts = e.function(
        "logical_or", (total, e.function("greater", (count, e.const(0)), (FLOAT,) * 2, "bool")), ("bool",) * 2, "bool"
    )
    return e.function("where", (counts, total, e.scalar(math.nan, FLOAT)), ("bool", FLOAT, FLOAT), FLOAT)


def _mean(e: Selecting, x: Ref, tree: _Reduction) -> Ref:
    return _divided(e, _total(e, _without_nan(e, x, tree), tree), x, tree)


def _moment(e: Selecting, x: Ref, tree: _Reduction) -> Ref:
    """A central moment, taken in two passes, so that nothing cancels."""
    ordered, e.ordered = e.ordered, False
    mean = _mean(e, x, tree)
    powers = e.power(e.add(x, e.scale(-1, mean)), tree.keywords.get("order", 2), FLOAT)
    total, e.ordered = _total(e, _without_nan(e, powers, tree), tree), ordered
    if tree.skips_nan:  # inf - inf is no value to skip
        finite = e.function("isfinite", (mean,), (FLOAT,), "bool")
        total = e.function("where", (finite, total, e.scalar(math.nan, FLOAT)), ("bool", FLOAT, FLOAT), FLOAT)
    return _divided(e, total, x, tree, tree.keywords.get("ddof", 0))


def _truth(e: Selecting, x: Ref, tree: _Reduction) -> Ref:
    """Builds `any` and `all`, as counts."""
    count = _total(e, e.cast(x, tree.source_dtype, "bool"), tree, "int64")
    least = _count(e, tree) if tree.first is internal.all_ else e.const(1)
    return e.function("greater_equal", (count, least), ("int64",) * 2, "bool")


def _fold(reducer: str, e: Selecting, x: Ref, tree: _Reduction) -> Ref:
    """Builds a product or an extreme. An extreme is one of the values as they are compared, so float32 is rounded
    first."""
    dtype = arithmetic_dtype(tree.dtype) or tree.dtype if reducer == "multiply" else tree.dtype

    def step(x: Ref, chosen: Ref | None, over: dict[int, int]) -> Ref:
        if chosen:
            x = e.function(
                "where", (chosen, x, e.scalar(_identity(reducer, dtype), dtype)), ("bool", dtype, dtype), dtype
            )
        return e.fold(reducer, [x], over, dtype)

    value = _in_steps(_without_nan(e, x, tree, instead=1), tree, step)
    if tree.kept and reducer != "multiply":
        return e.function("unless_empty", (value, _count(e, tree)), (dtype, "int64"), dtype)
    return value


def _identity(reducer: str, dtype: str) -> Any:
    identity = FUNCTIONS[reducer].identity
    assert identity is not None
    if "int" in dtype:
        return identity(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return identity(-math.inf, math.inf) if "float" in dtype else identity(False, True)


def _ranked(e: Selecting, x: Ref, tree: _Reduction, axis: int, top: Top) -> tuple[Ref, Ref]:
    """The best values along an axis, and their positions. Their places take the axis's label."""
    dtype = FLOAT if "float" in tree.source_dtype else "int64"
    if tree.source_dtype == "float32" and e.nodes[x.node].dtype == FLOAT:
        x = e.function("cast", (x,), ("float32",), "float32")
    return e.ranked(top, [x], axis, tree.over[axis], dtype)


def _best(e: Selecting, x: Ref, tree: _Reduction) -> Ref:
    ((axis, size),), k = tree.over.items(), tree.keywords["k"]
    if size == 1:
        return x if tree.first is internal.topk else e.const(0)
    values, positions = _ranked(e, x, tree, axis, Top(min(abs(k), size), largest=k > 0, nan_wins=k > 0))
    return values if tree.first is internal.topk else positions


def _position(e: Selecting, x: Ref, tree: _Reduction) -> Ref:
    """The position of an extreme. Over several axes, it is the best of each line along the last, then the best of
    those, and so on."""
    largest, skips = _POSITIONS[tree.keywords["finder"]]
    position, inside = e.const(0), 1
    for axis, size in sorted(tree.over.items(), reverse=True):
        if size > 1:
            x, best = _ranked(e, x, tree, axis, Top(1, largest, nan_wins=not skips))
            if inside > 1:
                chosen = e.function("equal", (best, e.positions(axis, size)), ("int64",) * 2, "bool")
                position = e.sum(e.mul(chosen, position, "int64"), {axis: size}, "int64")
            position, inside = e.add(position, e.scale(inside, best, "int64"), "int64"), inside * size
    return e.function("unless_all_nan", (position, x), ("int64", FLOAT), "int64") if skips else position


class _Tree(NamedTuple):
    middle: Any  # the function of the layers between the last and the first
    firsts: tuple[Any, ...]
    build: Callable[[Selecting, Ref, _Reduction], Ref]
    orders: bool = False  # is the result one of the values, or their position?


# By the function of the last layer.
_TREES = {
    np.sum: _Tree(np.sum, (np.sum, internal.nansum), _sum),
    internal.chunk_sum: _Tree(internal.chunk_sum, (internal.chunk_sum,), _sum),
    internal.mean_agg: _Tree(internal.mean_combine, (internal.mean_chunk,), _mean),
    internal.moment_agg: _Tree(internal.moment_combine, (internal.moment_chunk,), _moment),
    internal.any_: _Tree(internal.any_, (internal.any_,), _truth),
    internal.all_: _Tree(internal.all_, (internal.all_,), _truth),
    np.prod: _Tree(np.prod, (np.prod, internal.nanprod), partial(_fold, "multiply")),
    np.max: _Tree(internal.chunk_max, (internal.chunk_max,), partial(_fold, "maximum"), True),
    np.min: _Tree(internal.chunk_min, (internal.chunk_min,), partial(_fold, "minimum"), True),
    internal.nanmax: _Tree(internal.nanmax, (internal.nanmax,), partial(_fold, "fmax"), True),
    internal.nanmin: _Tree(internal.nanmin, (internal.nanmin,), partial(_fold, "fmin"), True),
    internal.topk_aggregate: _Tree(internal.topk, (internal.topk,), _best, True),
    internal.argtopk_aggregate: _Tree(internal.argtopk, (internal.argtopk,), _best, True),
    internal.arg_agg: _Tree(internal.arg_combine, (internal.arg_chunk,), _position, True),
    internal.nanarg_agg: _Tree(internal.arg_combine, (internal.arg_chunk,), _position, True),
}
# Does it find the largest, and does it skip NaN?
_POSITIONS = {
    internal.argmax: (True, False),
    internal.argmin: (False, False),
    internal.nanargmax: (True, True),
    internal.nanargmin: (False, True),
}
_KEYWORDS = {"axis", "keepdims", "dtype", "k", "ddof", "order", "sum", "numel", "implicit_complex_dtype"}
_HIGHEST_MOMENT = 8  # a higher power is not multiplied out
MOST_PLACES = 1024  # each new value is inserted in order, so a longer ranking is quicker to sort


def _last_step(layers: Layers, name: str) -> tuple[partial, _Tree] | None:
    last = _step(layers.first_call(name)[0])
    return (last, _TREES[last.func]) if last and last.func in _TREES and "axis" in last.keywords else None


def reduced(layers: Layers, name: str) -> tuple[str, tuple[int, ...]] | None:
    """The array that a layer is a reduction of, and the axes."""
    if (found := _last_step(layers, name)) is None:
        return None
    axes = tuple(found[0].keywords["axis"])
    return _source_of_tree(layers, name, found[1], axes)[0], axes


def read_reduction(layers: Layers, name: str) -> Reading | None:
    if (found := _last_step(layers, name)) is None:
        return None
    last, tree = found
    axes, described = tuple(last.keywords["axis"]), layers.describe(name)
    source, first = _source_of_tree(layers, name, tree, axes)
    if (
        tree.orders
        and "k" not in last.keywords
        and 0 in map(internal.declaration(layers.layers[source])["shape"].__getitem__, axes)
    ):
        raise MeaninglessError("zero-size array to a reduction which has no identity, such as max or argmin")
    keywords: dict[str, Any] = first.keywords | last.keywords | {"finder": next(iter(last.args), None)}
    whole = layers.describe(source)
    shape, given = whole.shape, whole.dtype
    _check(tree, keywords, given, described.dtype)
    kept = [axis for axis in range(len(shape)) if axis not in axes or len(described.shape) == len(shape)]
    places = min([abs(keywords.get("k") or 1), *(shape[axis] for axis in axes)])
    if whole.flat and tree.build is not _best and not described.axes:
        axes, kept = whole.axes, []
    elif whole.flat or described.shape != tuple(places if axis in axes else shape[axis] for axis in kept):
        raise UnsupportedError("it is one level of a reduction")
    filtered = {axis for axis, masks in enumerate(whole.filters) if masks}
    if (tree.build in (_best, _position) and filtered.intersection(axes)) or (
        filtered and last.func is internal.nanarg_agg
    ):
        raise UnsupportedError("it counts positions among those that a mask leaves")
    if places > MOST_PLACES:
        raise UnsupportedError(f"it takes more than {MOST_PLACES} values")
    inner, over = Reading((source,), lambda _, refs: refs[0], hides=True), {axis: shape[axis] for axis in axes}
    if first.func in (np.sum, internal.chunk_sum) and isinstance(layers.layers[source], Blockwise):
        product = product_of_blocks(layers, source)
        if product is not None and set(product[1]) <= set(axes):
            inner, over = product[0], {axis: size for axis, size in over.items() if axis not in product[1]}
    reduction = _Reduction(first.func, keywords, over, given, described.dtype)

    def build(expressions: Selecting, refs: list[Ref]) -> Ref:
        filters = [axis_filter for axis_filter in expressions.kept(source) if axis_filter[0][0] in over]
        result = tree.build(expressions, inner.build(expressions, refs), reduction._replace(kept=filters))
        return result.relabel({axis: n for n, axis in enumerate(kept)})

    is_plain = arithmetic_dtype(described.dtype) and (tree.build is _sum or first.func is internal.mean_chunk)
    typed = not is_plain or (tree.build is _mean and "numel" in keywords) or inner.typed_by_dask
    return Reading(inner.inputs, build, False, inner.sums or reduction.cells > 1, tree.orders, typed, hides=inner.hides)


def is_ranking(layer: Any) -> bool:
    """Whether the layer ends a ranking, or a search for a position. pydata/sparse has none, so whatever the operand,
    the chunks are NumPy's."""
    last = None if isinstance(layer, Blockwise) else _step(call_of(first_task(layer))[0])
    return last is not None and last.func in _TREES and _TREES[last.func].build in (_best, _position)


def _check(tree: _Tree, keywords: dict[str, Any], given: str, dtype: str) -> None:
    """Raises unless Dask's own steps cast as we do."""
    if tree.build in (_mean, _moment):
        fits = "float" in dtype and keywords.get("order", 2) in range(2, _HIGHEST_MOMENT + 1)
    elif tree.build in (_best, _position):
        fits = given != "uint64" and (keywords["finder"] is None or keywords["finder"] in _POSITIONS)
    else:
        fits = tree.orders or tree.build is _truth or "float" in dtype or ("float" not in given and dtype != "bool")
    if not fits:
        raise UnsupportedError(f"it reduces {given} to {dtype} in a way that is not recognised")


def _step(function: Any) -> partial | None:
    """The partial that a level of a reduction tree applies, after concatenating its blocks if it does."""
    first_step = getattr(function, "first", None)
    if isinstance(first_step, partial) and first_step.func is internal.concatenate2 and len(function.funcs) == 1:
        function = function.funcs[0]
    step = function if isinstance(function, partial) else partial(function) if callable(function) else None
    finds = step is not None and step.func in (
        internal.arg_agg,
        internal.nanarg_agg,
        internal.arg_combine,
        internal.arg_chunk,
    )
    return (
        step
        if step and (finds or not step.args) and step.keywords.keys() <= _KEYWORDS and _is_hashable(step.func)
        else None
    )


def _is_hashable(function: Any) -> bool:
    return type(function).__hash__ is not None


def _source_of_tree(layers: Layers, name: str, tree: _Tree, axes: tuple[int, ...]) -> tuple[str, partial]:
    """The array under a reduction tree, and the step that is applied to its blocks."""
    dtypes = internal.declaration(layers.layers[name])["dtype"], *[None] * tree.orders
    while len(layers.dependencies[name]) == 1:
        layer = layers.layers[name := layers.only_dependency(name)]
        is_blockwise = isinstance(layer, Blockwise)
        step = _step(layer.task.func if is_blockwise else layers.first_call(name)[0])
        if step is None or (len(dtypes) == 1 and internal.declaration(layer).get("dtype") != dtypes[0]):
            break
        if step.func is internal.arg_chunk:
            return layers.only_dependency(name), step
        if is_blockwise and step.func in tree.firsts and len(layer.task.args) == 1:
            if layer.task.kwargs != {"axis": axes, "keepdims": True}:
                break
            source = layers.only_dependency(name)
            if step.func is not internal.argtopk:
                return source, step
            if getattr(pairs := layers.layers[source], "task", None) and pairs.task.func is internal.argtopk_preprocess:
                return pairs.indices[0][0], step
        if is_blockwise or step.func is not tree.middle or step.keywords.get("axis") != axes:
            break
    raise UnsupportedError("it is not a plain reduction")
