"""Gives a size to arrays that Dask declares without one, and the original axes to those that it ravels.

What a lazy mask filters is planned as its *nominal* array, from which nothing is removed, and the mask is applied where
an axis is summed. A raveled array keeps its axes in the same way. Both are *hidden*: their own chunks are made only if
they are needed (see `exposure`).
"""

import operator
from typing import Any

import numpy as np
from dask.blockwise import Blockwise
from dask.utils import M

from ..ir.inputs import Chunks
from .filters import filter_of
from .layers import Described, FilteredAxis, Layers, UnsupportedError
from .reductions import reduced
from .roles import function_of, operands, role_of


def nominal(layers: Layers, name: str) -> Described | None:
    """A proposal, which stands only if the layer is then recognised."""
    layer, sources = layers.layers[name], sorted(layers.dependencies[name])
    if found := filter_of(layers, name):
        return _filtered(layers, name, *found)
    if layers.first_call(name)[0] is M.reshape and _is_line(layers.sizes(name)) and len(sources) == 1:
        source = layers.describe(sources[0])
        if len(source.axes) > 1 and not source.is_hidden:
            return layers.described_as(name, source.chunks)._replace(flat=_long(layers.sizes(name)))
    role = role_of(layer)
    if role == "elementwise" and _may_raise(layers, name):
        return None
    if flat := [assumed for assumed in map(layers.assumed.get, sources) if assumed and assumed.flat]:
        sizes = layers.sizes(name)
        if role in ("product", "reduction") or not _is_line(sizes) or (None in sizes) != bool(flat[0].filters):
            return None
        chunks = flat[0].flat if None in sizes else _long(sizes)
        return layers.described_as(name, flat[0].chunks)._replace(filters=flat[0].filters, flat=chunks)
    # Sizes that are in dispute, and not inherited, say that those of its sources are wrong too.
    if None not in (sizes := layers.sizes(name)) or layers.assumed.keys().isdisjoint(sources):
        return None
    found_lines = _by_indices(layers, layer) if role else _by_order(layers, name, sources)
    if len(found_lines) != len(sizes) or not all(known or line for known, line in zip(sizes, found_lines, strict=True)):
        return None
    lines = [
        FilteredAxis(known) if known else line or FilteredAxis(())
        for known, line in zip(sizes, found_lines, strict=True)
    ]
    return _of_lines(layers, name, lines) if tuple(len(line.chunks) for line in lines) == layers.grid(name) else None


def _filtered(layers: Layers, name: str, source: str, mask: str, axis: int) -> Described | None:
    whole, chooser = layers.describe(source), layers.describe(mask)
    if whole.flat or chooser.flat:
        if not (whole.flat and chooser.flat and (whole.shape, whole.filters) == (chooser.shape, chooser.filters)):
            return None
        masks = frozenset([*(whole.filters or [()])[0], layers.unchunked(mask)])
        return layers.described_as(name, whole.chunks)._replace(filters=(masks,) * len(whole.shape), flat=whole.flat)
    lines = list(map(whole.line, range(len(whole.shape))))
    if lines[axis] != chooser.line(0) or whole.shape[axis] == 1:
        return None
    if (values := layers.counted.get(layers.unchunked(mask))) is not None:
        pieces = np.split(values, np.cumsum(whole.chunks[axis])[:-1])
        lines[axis] = FilteredAxis(tuple(int(np.count_nonzero(piece)) for piece in pieces))
    else:
        lines[axis] = lines[axis]._replace(masks=lines[axis].masks | {layers.unchunked(mask)})
    return _of_lines(layers, name, lines)


def _of_lines(layers: Layers, name: str, lines: list[FilteredAxis]) -> Described:
    chunks: Chunks = tuple(line.chunks for line in lines)
    filters = tuple(line.masks for line in lines)
    return layers.described_as(name, chunks)._replace(filters=filters if any(filters) else ())


def _by_indices(layers: Layers, layer: Blockwise) -> list[FilteredAxis | None]:
    lines: dict[Any, FilteredAxis] = {}
    for source, indices in operands(layer):
        described = layers.describe(source)
        lines |= {index: described.line(axis) for axis, index in enumerate(indices) if axis in described.axes}
    return list(map(lines.get, layer.output_indices))


def _by_order(layers: Layers, name: str, sources: list[str]) -> list[FilteredAxis | None]:
    """The source's axis for each axis of unknown size, matched by order. The axes of unknown size are those of its
    source that it does not reduce, in the same order."""
    source, axes = reduced(layers, name) or (sources[0], ())
    if source not in layers.assumed or isinstance(layers.layers[name], Blockwise):
        raise UnsupportedError("chunk sizes are unknown")
    unknown = (axis for axis, sizes in enumerate(layers.sizes(source)) if not sizes and axis not in axes)
    lines = map(layers.describe(source).line, unknown)
    return [None if sizes else next(lines, None) for sizes in layers.sizes(name)]


def _may_raise(layers: Layers, name: str) -> bool:
    """Whether the layer may raise on a value that the mask removes, as a power of integers does on a negative
    exponent."""
    layer = layers.layers[name]
    is_power = any(function_of(layer) is func for func in (operator.pow, np.power)) and layer.indices[-1][1] is not None
    return is_power and layer.collection_annotations["dtype"].kind in "iu"


def _is_line(sizes: tuple[tuple[int, ...] | None, ...]) -> bool:
    return sum(chunks != (1,) for chunks in sizes) == 1


def _long(sizes: tuple[tuple[int, ...] | None, ...]) -> tuple[int, ...]:
    return max((chunks for chunks in sizes if chunks), key=sum)
