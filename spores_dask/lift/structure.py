"""Reads operations that move or make values without arithmetic: axes, reshapes, chunks, diagonals and constants.

A `reshape` that ravels all the axes is in `nominal`.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from dask.blockwise import Blockwise
from dask.utils import M

from ..compat.dask_internals import arange, broadcast_trick, getitem
from ..ir.nodes import FLOAT, Ref, mask
from .elementwise import arguments
from .expressions import Expressions
from .indices import literal
from .layers import Described, Layers, Reading, UnsupportedError, arithmetic_dtype, is_rechunk
from .pushdown import Selecting
from .roles import call_of

_ALL = slice(None)


def read_transpose(layers: Layers, name: str) -> Reading | None:
    layer = layers.layers[name]
    keywords = layer.task.kwargs
    if layer.task.func is np.transpose and keywords.keys() == {"axes"}:
        order = keywords["axes"]
    elif layer.task.func is np.swapaxes and keywords.keys() == {"axis1", "axis2"}:
        swapped = {keywords["axis1"]: keywords["axis2"], keywords["axis2"]: keywords["axis1"]}
        order = [swapped.get(axis, axis) for axis in range(len(layer.output_indices))]
    else:
        return None
    ((source, indices),) = arguments(layer)
    if indices is None or tuple(layer.output_indices) != tuple(indices[n] for n in order):
        raise UnsupportedError("it transposes within blocks only")
    axes = [layer.output_indices.index(index) for index in indices]
    is_flat = bool(layers.describe(source).flat)
    return Reading(
        (source,), lambda _, refs: refs[0] if is_flat else refs[0].relabel(axes), hides=name in layers.assumed
    )


def read_squeeze(layers: Layers, name: str) -> Reading | None:
    if layers.layers[name].task.func is not np.squeeze or layers.describe(name).shape:
        return None
    return _same_values(layers, name)


def read_constant(layers: Layers, name: str) -> Reading | None:
    layer = layers.layers[name]
    if (value := constant_of(layer)) is None:
        return None
    if "fill_value" not in layer.task.func.keywords:
        return Reading((), lambda expressions, _: expressions.const(value))
    dtype = layers.describe(name).dtype
    return Reading((), lambda expressions, _: expressions.scalar(np.full((), value, dtype), dtype))


def constant_of(layer: Any) -> Any:
    """The value of `ones`, `zeros` or `full`, or None for any other layer."""
    function = layer.task.func if isinstance(layer, Blockwise) else None
    curried: Any = function.func if isinstance(function, partial) else None
    if function is None or not hasattr(curried, "func") or curried.func is not getattr(broadcast_trick, "func", None):
        return None
    if curried.args in ((np.ones_like,), (np.zeros_like,)):
        return int(curried.args[0] is np.ones_like)
    value = function.keywords.get("fill_value")
    return value if curried.args == (np.full_like,) and isinstance(value, int | float | np.number | np.bool_) else None


def read_unit_axes(layers: Layers, name: str) -> Reading | None:
    """Recognises indexing or reshaping that only adds or drops axes of length 1."""
    function, _ = layers.first_call(name)
    if function is M.reshape:
        return _same_values(layers, name)
    if function is not getitem or len(layers.dependencies[name]) != 1:
        return None
    source = layers.only_dependency(name)
    before, after = layers.describe(source), layers.describe(name)
    if _extents(before) != _extents(after):
        return None
    axes = list(zip(before.axes, after.axes, strict=True))
    for key, task in layers.layers[name].mapping.items():
        function, args = call_of(task)
        if function is not getitem or not takes_all(args[1]):
            return None
        if any(getattr(args[0], "key", args[0])[1 + old] != key[1 + new] for old, new in axes):
            return None
    return _same_values(layers, name)


def takes_all(index: Any) -> bool:
    """Whether the index takes every cell, given that no long axis is lost."""
    return isinstance(index, tuple) and all(
        part is None or (isinstance(part, slice | int) and part in (_ALL, 0)) for part in index
    )


def read_rechunk(layers: Layers, name: str) -> Reading | None:
    return _same_values(layers, name) if is_rechunk(name) else None


def _same_values(layers: Layers, name: str) -> Reading:
    source = layers.only_dependency(name)
    before, after = layers.describe(source), layers.describe(name)
    if _extents(before) != _extents(after):
        raise UnsupportedError("it reshapes")
    axes = dict(zip(before.axes, after.axes, strict=True))
    return Reading((source,), lambda _, refs: refs[0].relabel(axes), hides=not before.flat)


def _extents(described: Described) -> list[tuple[int, frozenset[str]]]:
    return [(described.shape[axis], described.line(axis).masks) for axis in described.axes]


def read_broadcast(layers: Layers, name: str) -> Reading | None:
    if layers.first_call(name)[0] is not np.broadcast_to:
        return None
    source, rank = layers.only_dependency(name), len(layers.describe(name).shape)
    axes = range(rank - len(layers.describe(source).shape), rank)
    return Reading((source,), lambda _, refs: refs[0].relabel(axes))


def is_diagonal(layers: Layers, name: str) -> bool:
    """Whether the array is a matrix that `diag` made of a vector."""
    if layers.first_call(name)[0] is not np.diag or len(layers.dependencies[name]) != 1:
        return False
    vector = layers.describe(layers.only_dependency(name)).shape
    return len(vector) == 1 and layers.describe(name).shape == vector * 2


def read_diagonal(layers: Layers, name: str) -> Reading | None:
    """Recognises `eye`, and `diag` and `diagonal` in both directions, for the main diagonal of a square."""
    function, args = layers.first_call(name)
    if not any(function is known for known in (np.eye, np.diag, np.diagonal)):
        return None
    shape, dtype = layers.describe(name).shape, layers.describe(name).dtype
    size = shape[0]

    def eye(expressions: Expressions) -> Ref:
        return expressions.source("eye", (0, 1), (size, size), None) if size > 1 else expressions.const(1)

    if function is np.eye and shape == (size, size) and args[2] == 0 and name.startswith("eye-"):
        return Reading((), lambda expressions, _: eye(expressions))
    if function is not np.eye and layers.dependencies[name]:
        source, ring = layers.only_dependency(name), arithmetic_dtype(dtype)
        shapes = layers.describe(source).shape, shape

        def spread(expressions: Expressions, refs: list[Ref]) -> Ref:
            if ring == FLOAT:
                return expressions.mul(eye(expressions), refs[0])
            return expressions.map(mask(dtype), (eye(expressions), refs[0]), dtype)

        if shapes == ((size,), (size, size)):
            return Reading((source,), spread)
        if shapes == ((size, size), (size,)):
            return Reading((source,), lambda e, refs: e.distinct(refs[0].relabel((0, 0)), ring or dtype))
    raise UnsupportedError("it is not the main diagonal of a square array of Dask's")


def read_range(layers: Layers, name: str) -> Reading | None:
    """Recognises `arange` of integers."""
    function, args = layers.first_call(name)
    if getattr(function, "func", None) is not arange:
        return None
    (size,), dtype, (start, _, step, *_) = layers.describe(name).shape, layers.describe(name).dtype, args
    if not all(isinstance(n, int | np.integer) for n in (start, step)):
        return None
    values = range(start, start + size * step, step)

    def build(expressions: Expressions, _: list[Ref]) -> Ref:
        table = (
            expressions.source("table", (0,), (size,), values, "int64")
            if size > 1
            else expressions.scalar(start, "int64")
        )
        return expressions.cast(table, "int64", dtype)

    return Reading((), build)


_LONGEST = 2**24  # positions of the axes that are merged or split, which are listed
_NEW = 200  # plus the axis, a label for each of the result's


def read_reshape(layers: Layers, name: str) -> Reading | None:
    if layers.first_call(name)[0] is not M.reshape:
        return None
    source = layers.only_dependency(name)
    before, after = layers.describe(source), layers.describe(name)
    groups = list(_groups(before, after))
    if all(len(old) == len(new) == 1 for old, new in groups):
        return None
    if any(len(old) + len(new) > 2 and math.prod(old.values()) > _LONGEST for old, new in groups):
        raise UnsupportedError(f"it reshapes axes with more than {_LONGEST:,} positions")

    def build(e: Selecting, refs: list[Ref]) -> Ref:
        x = refs[0]
        e.skipped.append(x)
        for old, new in groups:
            label = next(iter(old))
            if len(old) > 1:
                grid = np.indices(tuple(old.values())).reshape(len(old), -1)
                x = e.select(
                    x, {axis: (literal(index, old[axis]), label) for axis, index in zip(old, grid, strict=True)}
                )
            x = e.unflattened(x, label, {_NEW + axis: size for axis, size in new.items()})
        return Ref(x.node, tuple(label - _NEW for label in x.labels))

    return Reading((source,), build, typed_by_dask=True, moves="reshapes")


def _groups(before: Described, after: Described) -> Iterator[tuple[dict[int, int], dict[int, int]]]:
    """The shortest runs of axes that hold the same cells, each with its sizes."""
    left, right = list(before.axes), list(after.axes)
    while left:
        old, new = {left[0]: before.shape[left.pop(0)]}, dict[int, int]()
        while (cells := math.prod(old.values())) != math.prod(new.values()):
            side, axes, shape = (
                (old, left, before.shape) if cells < math.prod(new.values()) else (new, right, after.shape)
            )
            axis = axes.pop(0)
            side[axis] = shape[axis]
        yield old, new
