"""Reads products: `@`, `dot`, `tensordot`, `einsum` and `outer`."""

from typing import Any

import numpy as np

from ..compat import dask_internals as internal
from ..ir.nodes import FLOAT, Ref
from .elementwise import arguments
from .layers import Layers, Reading, UnsupportedError, arithmetic_dtype
from .nans import strict_product
from .pushdown import Selecting
from .structure import is_diagonal


def read_product(layers: Layers, name: str) -> Reading | None:
    """A product of blocks. It means something by itself only if each summed axis is one block."""
    product = product_of_blocks(layers, name)
    if product is None:
        return None
    reading, block_axes = product
    if any(layers.describe(name).shape[axis] != 1 for axis in block_axes):
        raise UnsupportedError("it holds partial products")
    return reading


def product_of_blocks(layers: Layers, name: str) -> tuple[Reading, list[int]] | None:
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
    dtype = arithmetic_dtype(declared) or "int64"
    if "float" not in declared and any("float" in layers.describe(arg).dtype for arg, _ in args):
        raise UnsupportedError(f"it multiplies floats in {declared}")
    number = {index: n for n, index in enumerate(dict.fromkeys(output + summed))}
    labels = [[number[index] for index in indices] for _, indices in args]
    bound, same = [number[index] for index in summed], dict[int, int]()
    if any(layers.describe(arg).flat for arg, _ in args):
        labels, bound = _unraveled(layers, [arg for arg, _ in args], labels, bound)
    sizes, masks = dict[int, int](), dict[int, frozenset[str]]()
    for (arg, _), arg_labels in zip(args, labels, strict=True):
        for axis, (label, size) in enumerate(zip(arg_labels, (described := layers.describe(arg)).shape, strict=True)):
            sizes[label] = max(size, sizes.get(label, 1))
            if size > 1 and masks.setdefault(label, described.line(axis).masks) != described.line(axis).masks:
                raise UnsupportedError("it multiplies arrays that are filtered by different masks")
    # A sum along a diagonal matrix has one term, so the product is elementwise arithmetic.
    for (arg, _), arg_labels in zip(args, labels, strict=True):
        if dtype == FLOAT and is_diagonal(layers, arg) and (arg_labels[0] in bound) != (arg_labels[1] in bound):
            same.setdefault(*sorted(arg_labels, key=lambda label: label not in bound))
    sums = any(sizes[label] > 1 for label in bound if label not in same)

    block_axes = [output.index(index) for index in summed if index in output]
    # A narrow product wraps around within each block, and a boolean one saturates. Only then are the blocks added.
    cuts = {
        label: chunks
        for (arg, _), arg_labels in zip(args, labels, strict=True)
        for label, chunks in zip(arg_labels, layers.describe(arg).chunks, strict=True)
        if declared not in ("int64", "uint64") and dtype != FLOAT and label in block_axes and len(chunks) > 1
    }

    def build(expressions: Selecting, refs: list[Ref]) -> Ref:
        joined = same if expressions.ordered and not sums else {}
        factors = []
        for (arg, _), ref, arg_labels in zip(args, refs, labels, strict=True):
            for axes, chosen in expressions.kept(arg):
                ref = expressions.masked(ref, chosen, dtype) if arg_labels[axes[0]] in bound else ref
            factors.append(expressions.distinct(ref.relabel([joined.get(label, label) for label in arg_labels]), dtype))
        for label, chunks in cuts.items():
            having = [n for n, ref in enumerate(factors) if label in ref.labels] or [0]
            n = min(having, key=lambda n: expressions.is_sparse(factors[n]))
            blocks = expressions.blocks(label, ~label, chunks, expressions.is_sparse(factors[n]))
            factors[n] = expressions.mul(factors[n], blocks, dtype)
        result, pending = factors[0], [label for label in bound if label not in joined]
        for n, factor in enumerate(factors[1:], 2):
            later = {label for ref in factors[n:] for label in ref.labels}
            finished = {label: sizes[label] for label in pending if label not in later}
            if strict := strict_product(expressions, "multiply", (result, factor), declared):
                result = expressions.sum(strict, finished, dtype)
            elif expressions.ordered and not sums and dtype == FLOAT:
                result = expressions.function("multiply", (result, factor), (declared,) * 2, declared)
            else:
                result = expressions.sum(expressions.mul(result, factor, dtype), finished, dtype)
            pending = [label for label in pending if label in later]
        result = expressions.sum(result, {label: sizes[label] for label in pending}, dtype)
        result = result if dtype == FLOAT else expressions.cast(result, dtype, declared)
        return expressions.sum(result, {~label: len(chunks) for label, chunks in cuts.items()}, dtype)

    is_narrow = not arithmetic_dtype(declared)
    return Reading(tuple(arg for arg, _ in args), build, sums=sums, typed_by_dask=is_narrow, hides=True), block_axes


def _unraveled(
    layers: Layers, names: list[str], labels: list[list[int]], bound: list[int]
) -> tuple[list[list[int]], list[int]]:
    """The labels of an inner product of raveled arrays, and those that it sums."""
    first = layers.describe(names[0])
    long = {
        label
        for name, arg_labels in zip(names, labels, strict=True)
        for label, sizes in zip(arg_labels, layers.sizes(name), strict=True)
        if sizes != (1,)
    }
    alike = all(array.flat and array.shape == first.shape for array in map(layers.describe, names))
    if not alike or len(long) != 1 or not long <= {*bound} or not arithmetic_dtype(first.dtype):
        raise UnsupportedError("it is not an inner product of raveled arrays")
    fresh = [max(map(max, labels)) + 1 + axis for axis in range(len(first.shape))]
    return [fresh] * len(names), fresh
