"""Reads sums, means and products: `@`, `dot`, `tensordot`, `einsum` and `outer`."""

import math
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
from dask.blockwise import Blockwise

from ..compat import dask_internals as internal
from ..ir.nodes import FLOAT, Ref
from .elementwise import arguments
from .expressions import Expressions
from .layers import Layers, Reading, UnsupportedError, arithmetic_dtype

# The function of a reduction tree's last layer -> those of its middle layers and of its first.
_TREES = {
    np.sum: (np.sum, (np.sum, internal.nansum)),
    internal.chunk_sum: (internal.chunk_sum, (internal.chunk_sum,)),
    internal.mean_agg: (internal.mean_combine, (internal.mean_chunk,)),
}


def read_product(layers: Layers, name: str) -> Reading | None:
    """A product of blocks. It means something by itself only if each summed axis is one block."""
    product = _product(layers, name)
    if product is None:
        return None
    reading, block_axes = product
    if any(layers.describe(name).shape[axis] != 1 for axis in block_axes):
        raise UnsupportedError("it holds partial products")
    return reading


def read_reduction(layers: Layers, name: str) -> Reading | None:
    last = _reducer(layers.first_call(name)[0])
    if last is None or not any(last.func is known for known in _TREES) or "axis" not in last.keywords:
        return None
    axes, described = tuple(last.keywords["axis"]), layers.describe(name)
    source, first = _source_of_tree(layers, name, last.func, axes)
    shape, dtype = layers.describe(source).shape, arithmetic_dtype(described.dtype)
    mean = last.func is internal.mean_agg
    if dtype is None or (dtype != FLOAT and (mean or not np.can_cast(layers.describe(source).dtype, dtype))):
        raise UnsupportedError(f"it sums in {described.dtype}")
    kept = [axis for axis in range(len(shape)) if axis not in axes or len(described.shape) == len(shape)]
    if described.shape != tuple(1 if axis in axes else shape[axis] for axis in kept):
        raise UnsupportedError("it is one level of a reduction")
    product = _product(layers, source) if isinstance(layers.layers[source], Blockwise) else None
    if product is not None and first in (np.sum, internal.chunk_sum) and set(product[1]) <= set(axes):
        inner, over = product[0], {axis: shape[axis] for axis in axes if axis not in product[1]}
    else:
        inner, over = Reading((source,), lambda _, refs: refs[0]), {axis: shape[axis] for axis in axes}

    def build(expressions: Expressions, refs: list[Ref]) -> Ref:
        terms = inner.build(expressions, refs)
        if first is internal.nansum:
            missing = expressions.function("isnan", (terms,), (FLOAT,), "bool")
            choices = missing, expressions.const(0), terms
            terms = expressions.function("where", choices, ("bool", dtype, dtype), dtype)
        total = expressions.sum(terms, over, dtype).relabel({axis: n for n, axis in enumerate(kept)})
        if mean and expressions.ordered:
            operands = total, expressions.const(math.prod(over.values()))
            return expressions.function("divide", operands, (described.dtype,) * 2, described.dtype)
        return expressions.scale(Fraction(1, math.prod(over.values())), total) if mean else total

    sums = inner.sums or any(size > 1 for size in over.values())
    return Reading(inner.inputs, build, sums=sums)


def _reducer(function: Any) -> partial | None:
    """The partial that a level of a reduction tree applies, after joining its blocks if it does."""
    joined = getattr(function, "first", None)
    if isinstance(joined, partial) and joined.func is internal.concatenate2 and len(function.funcs) == 1:
        function = function.funcs[0]
    plain = isinstance(function, partial) and not function.args
    return function if plain and function.keywords.keys() <= {"axis", "keepdims", "dtype"} else None


def _source_of_tree(layers: Layers, name: str, last: Any, axes: tuple[int, ...]) -> tuple[str, Any]:
    """The array under a reduction tree, and the function that is applied to its blocks."""
    middle, firsts = _TREES[last]
    dtype = layers.describe(name).dtype
    while True:
        name = layers.only_dependency(name)
        layer = layers.layers[name]
        if layers.describe(name).dtype != dtype:
            break
        if isinstance(layer, Blockwise):
            step, keywords = _reducer(layer.task.func), layer.task.kwargs
            if step is None or not any(step.func is first for first in firsts):
                break
            if keywords != {"axis": axes, "keepdims": True} or len(layer.task.args) != 1:
                break
            return layers.only_dependency(name), step.func
        level = _reducer(layers.first_call(name)[0])
        if level is None or level.func is not middle or level.keywords.get("axis") != axes:
            break
    raise UnsupportedError("it is not a plain sum or mean")


def _product(layers: Layers, name: str) -> tuple[Reading, list[int]] | None:
    """The whole product, and the layer's axes that count the blocks of summed indices."""
    layer = layers.layers[name]
    function, keywords, output = layer.task.func, layer.task.kwargs, list(layer.output_indices)
    if not any(function is known for known in (internal.matmul, internal.tensordot, internal.chunk_einsum, np.outer)):
        return None
    args: list[Any] = arguments(layer)
    if function is internal.matmul:
        summed = [output[-2]]
    elif function is internal.tensordot:
        summed = [args[0][1][axis] for axis in keywords["axes"][0]]
    elif function is internal.chunk_einsum:
        summed = output[len(output) - keywords["ncontract_inds"] :]
    elif not keywords and [indices for _, indices in args] == [(index,) for index in output]:
        summed = []
    else:
        return None
    declared = layers.describe(name).dtype
    dtype = arithmetic_dtype(declared)
    if dtype is None or not all(np.can_cast(layers.describe(arg).dtype, dtype) for arg, _ in args):
        raise UnsupportedError(f"it multiplies in {declared}")
    number = {index: n for n, index in enumerate(dict.fromkeys(output + summed))}
    labels = [[number[index] for index in indices] for _, indices in args]
    sizes: dict[int, int] = {}
    for (arg, _), own in zip(args, labels, strict=True):
        for label, size in zip(own, layers.describe(arg).shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 1))
    sums = any(sizes[number[index]] > 1 for index in summed)

    def build(expressions: Expressions, refs: list[Ref]) -> Ref:
        factors = [expressions.distinct(ref.relabel(own), dtype) for ref, own in zip(refs, labels, strict=True)]
        result, pending = factors[0], [number[index] for index in summed]
        for n, factor in enumerate(factors[1:], 2):
            later = {label for ref in factors[n:] for label in ref.labels}
            finished = {label: sizes[label] for label in pending if label not in later}
            if expressions.ordered and not sums and dtype == FLOAT:
                result = expressions.function("multiply", (result, factor), (declared,) * 2, declared)
            else:
                result = expressions.sum(expressions.mul(result, factor, dtype), finished, dtype)
            pending = [label for label in pending if label in later]
        return expressions.sum(result, {label: sizes[label] for label in pending}, dtype)

    return Reading(tuple(arg for arg, _ in args), build, sums=sums), [output.index(i) for i in summed if i in output]
