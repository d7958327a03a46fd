"""Gives a size to arrays that Dask declares without one, and the original axes to those that it ravels.

What a lazy mask filters is planned as its *nominal* array, from which nothing is removed, and the mask is applied where
an axis is summed. A raveled array keeps its axes in the same way. Both are *hidden*. If their own chunks are needed,
the nominal array and its masks are computed, and then filtered. Other unknown sizes are found out first.
"""

import math
import operator
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from dask.blockwise import Blockwise
from dask.utils import M

from ..ir.inputs import Chunks, Output
from ..ir.nodes import Ref
from .chunk_types import COO, DENSE, stock_chunk_type
from .derived import Exposed, name_of
from .filters import filter_of
from .layers import Described, FilteredAxis, Layers, Reading, UnsupportedError, depth_first, is_sparse_type
from .pushdown import Selecting
from .reductions import reduced
from .roles import function_of, operands, role_of
from .statistics import Facts, guessed_chunks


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


class Unknowns:
    """The survey alternates `assume` and `revise`, until nothing changes."""

    def __init__(self, layers: Layers, facts: Facts, order: list[str]) -> None:
        self.layers, self.facts, self.order = layers, facts, order
        self._plain: set[str] = set()  # taken as Dask declares them
        self._sized: dict[str, Chunks] | None = None  # until it is decided, they are guessed

    def assume(self) -> None:
        layers = self.layers
        layers.forget()
        for name in self.order:
            with suppress(UnsupportedError):
                if name not in self._plain and (found := nominal(layers, name)):
                    layers.assumed[name] = found
            with suppress(UnsupportedError):
                if name in layers.assumed or None not in layers.sizes(name):
                    continue
                if chunks := guessed_chunks(layers, name) if self._sized is None else self._sized.get(name):
                    layers.assumed[name] = layers.described_as(name, chunks)
                    layers.unread.add(name)

    def revise(self, visited: list[str], readings: Mapping[str, Reading], wanted: set[str]) -> bool:
        layers = self.layers
        if unread := {name for name in visited if name in layers.assumed} - readings.keys() - layers.unread:
            self._plain |= unread
            return True
        if self._sized is None and layers.unread:
            read = sorted(layers.unread.intersection(name for reading in readings.values() for name in reading.inputs))
            grows = any(self._grows(name, reading) for name, reading in readings.items() if name in layers.assumed)
            self._sized = self.facts.chunks(layers, read) if grows else {}
            return True
        return any(self._avoids(name, readings) for name in visited if name in wanted and layers.is_hidden(name))

    def _grows(self, name: str, reading: Reading) -> bool:
        """Whether the layer grows its inputs into something large. Otherwise Dask does well enough without reading the
        data twice."""
        result, sources = self.layers.describe(name), map(self.layers.describe, reading.inputs)
        return not result.is_thin and any(math.prod(source.shape) < math.prod(result.shape) for source in sources)

    def _avoids(self, name: str, readings: Mapping[str, Reading]) -> bool:
        """Takes a better way to make a hidden array than by filtering its nominal one, and says whether there is
        one."""
        layers, described = self.layers, self.layers.describe(name)
        source = readings[name].inputs[0]
        is_idle = filter_of(layers, name) and not (source in readings and readings[source].inputs)
        if has_sparse_mask(layers, name) or (described.filters and described.is_thin and not is_idle):
            return False
        masks = [] if described.flat or is_idle else sorted(set[str]().union(*described.filters))
        found = {mask: self.facts.values(layers, mask) for mask in masks if not layers.is_hidden(mask)}
        if found and all(values is not None and values.sum() > 1 for values in found.values()):
            layers.counted |= {mask: values for mask, values in found.items() if values is not None}
        else:
            self._plain.update(depth_first([name], lambda user: list(filter(layers.is_hidden, readings[user].inputs))))
        return True


def has_sparse_mask(layers: Layers, name: str) -> bool:
    """Whether the array is a mask of cells that keeps only entries of a sparse array."""
    described = layers.describe(name)
    masks = described.filters[0] if described.flat and described.filters else ()
    return any(is_sparse_type(stock_chunk_type(layers, mask)) and not layers.made[mask].values.any() for mask in masks)


def expose(e: Selecting, name: str, ref: Ref, wanted: Output) -> tuple[Exposed, dict[str, tuple[Ref, Output]]]:
    """How to filter, and the results that this needs. `wanted` has the type of the chunks."""
    described, kept = e.layers.describe(name), e.kept(name)
    if described.flat:
        is_sparse = has_sparse_mask(e.layers, name)
        wanted = wanted._replace(sparse=is_sparse, chunk_type=COO if is_sparse else DENSE)
        ref = e.masked(ref, kept[0][1], described.dtype)
        masks = [(kept[0][1], wanted._replace(dtype="bool"))]
    else:
        wanted = wanted if wanted.chunk_type else wanted._replace(sparse=False, chunk_type=DENSE)
        masks = [
            (chosen.relabel({axis: 0}), Output((described.chunks[axis],), "bool", False, DENSE))
            for (axis,), chosen in kept
        ]
    results = {name_of("nominal", name, n, result[1]): result for n, result in enumerate([(ref, wanted), *masks])}
    axes = tuple(labels[0] for labels, _ in kept)
    shape = tuple(1 if sizes == (1,) else -1 for sizes in e.layers.sizes(name))
    return Exposed(tuple(results), axes, described.chunks, described.flat, e.layers.keys(name), shape), results
