"""What planning knows of a leaf's chunks, read from memory or asked of the cluster.

A lazy leaf is not computed here. `Facts` gives the few things that a plan may need to know of one.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import DataNode
from distributed import Future

from ..cluster.connections import call_on_each, client_of
from ..ir.inputs import Chunks, Input, rounded
from ..runtime.chunks import SPARSE_TYPES, is_sparse, to_coo
from ..runtime.memo import IdentityMemo
from .chunk_types import sliced_array, stock_chunk_type, stock_fill_value
from .layers import Described, Layers, UnsupportedError, is_sparse_type

GUESSED_LENGTH = 100_000  # of a chunk, along an axis of unknown size
Bounds = tuple[float, float]  # the least and the greatest value; NaN if there is one


class Facts:
    """Knows what is in memory, and computes nothing."""

    has_guessed = False

    def values(self, layers: Layers, name: str) -> np.ndarray | None:
        """The values of an array with one long axis, if they are at hand."""
        layer, described = layers.layers[name], layers.describe(name)
        if layers.dependencies[name] or not isinstance(layer, MaterializedLayer):
            return None
        blocks = [layer.mapping.get(key) for key in layers.keys(name)]
        blocks = [block.value if isinstance(block, DataNode) else block for block in blocks]
        is_at_hand = all(type(block) is np.ndarray and block.dtype == described.dtype for block in blocks)
        return np.concatenate(blocks, axis=None) if is_at_hand else None

    def chunks(self, layers: Layers, names: Sequence[str]) -> dict[str, Chunks]:
        """The chunks of those arrays whose chunk sizes can be had."""
        return {}

    def fill_value(self, layers: Layers, name: str) -> Any:
        """The fill value of a lazy sparse array's first chunk, or None if it is to be assumed."""
        return None

    def bounds(self, layers: Layers, name: str) -> Bounds | None:
        """The bounds of an array's values, if they are at hand."""
        layer = layers.layers[name]
        if (whole := sliced_array(layers, name)) is not None:
            return joined_bounds([bounds_of_chunk(whole)])
        if layers.dependencies[name] or not isinstance(layer, MaterializedLayer):
            return None
        chunks = _blocks(layer, name, layers.describe(name).chunks)
        is_at_hand = all(isinstance(chunk, np.ndarray | np.generic) or is_sparse(chunk) for chunk in chunks)
        return joined_bounds(list(map(bounds_of_chunk, chunks))) if is_at_hand else None


class Guesses(Facts):
    """Facts that are guessed, for a plan that is only looked at."""

    def values(self, layers: Layers, name: str) -> np.ndarray | None:
        """An array's values, known or guessed. A mask keeps every other position, and there are a hundred labels."""
        known, described = super().values(layers, name), layers.describe(name)
        self.has_guessed |= known is None
        kinds = 2 if described.dtype == "bool" else 100
        return known if known is not None else (np.arange(max(described.shape)) % kinds).astype(described.dtype)

    def chunks(self, layers: Layers, names: Sequence[str]) -> dict[str, Chunks]:
        self.has_guessed = True
        return {name: guessed_chunks(layers, name) for name in names}

    def bounds(self, layers: Layers, name: str) -> Bounds | None:
        return super().bounds(layers, name) or (0, 1)


def bounds_of_chunk(chunk: Any) -> Bounds:
    values = np.append(to_coo(chunk).data, getattr(chunk, "fill_value", 0)) if is_sparse(chunk) else np.asarray(chunk)
    return (float(values.min()), float(values.max())) if values.size else (math.inf, -math.inf)


def joined_bounds(parts: Sequence[Bounds]) -> Bounds:
    least, greatest = np.transpose(parts)
    return float(least.min()), float(greatest.max())


def guessed_chunks(layers: Layers, name: str) -> Chunks:
    axes = zip(layers.sizes(name), layers.grid(name), strict=True)
    return tuple(sizes or (GUESSED_LENGTH,) * blocks for sizes, blocks in axes)


# What a lazy sparse array is taken to hold, if nothing that it is made from says better.
ASSUMED_DENSITY = 0.01
ASSUMED_CHUNK_ENTRIES = 1_000_000
_ANCESTORS = 50

_measured: IdentityMemo[Input | None] = IdentityMemo()


class CountedLayer(MaterializedLayer):
    """Tasks that read sparse chunks from storage which says how many entries each has, row by row."""

    def __init__(self, mapping: dict[Any, Any], entries: Sequence[float]) -> None:
        super().__init__(mapping)
        self.entries = tuple(entries)


def statistics(layers: Layers, name: str, facts: Facts | None = None) -> Input:
    described = layers.describe(name)
    if (known := _measure(layers, name)) is not None:
        return known
    if not (described.sparse or _concatenates_sparse(layers, name)):
        return _summary(described, None, "lazy")
    density = _inherited_density(layers, name)
    sizes = map(math.prod, itertools.product(*described.chunks))
    counts = [min(ASSUMED_DENSITY * n, ASSUMED_CHUNK_ENTRIES) if density is None else density * n for n in sizes]
    fill = facts.fill_value(layers, name) if facts else None
    leaf = _filled(_summary(described, counts, "lazy"), stock_fill_value(layers, name) if fill is None else fill)
    return leaf if (whole := sliced_array(layers, name)) is None else with_non_finite(leaf, [whole])


def with_non_finite(leaf: Input, chunks: Sequence[Any]) -> Input:
    """The leaf, with whether its NumPy or sparse chunks hold inf or NaN."""
    if "float" not in leaf.dtype:
        return leaf
    stored = [getattr(chunk, "data", None) if is_sparse(chunk) else chunk for chunk in chunks]
    stored += [np.frombuffer(leaf.fill, leaf.dtype)] if leaf.fill else []
    floats = (values for values in stored if isinstance(values, np.ndarray | np.generic) and values.dtype.kind == "f")
    spoiled = [values for values in floats if not np.isfinite(values).all()]
    return leaf._replace(
        has_inf=any(np.isinf(values).any() for values in spoiled),
        has_nan=any(np.isnan(values).any() for values in spoiled),
        is_finite=not spoiled,
    )


def _concatenates_sparse(layers: Layers, name: str) -> bool:
    """Whether the layer concatenates sparse chunks. Dask declares NumPy's chunks when it concatenates SciPy's, for
    one."""
    is_matrix = len(layers.describe(name).axes) > 1 and bool(layers.dependencies[name])
    return is_matrix and is_sparse_type(stock_chunk_type(layers, name))


def futures_of(layer: Any, name: str, chunks: tuple[tuple[int, ...], ...]) -> list[Any] | None:
    """The layer's chunks, row by row, if they are all on a cluster."""
    if not isinstance(layer, MaterializedLayer) or not isinstance(next(iter(layer.mapping.values()), None), Future):
        return None
    values = _blocks(layer, name, chunks)
    return values if all(isinstance(value, Future) for value in values) else None


def _measure(layers: Layers, name: str) -> Input | None:
    layer, described = layers.layers[name], layers.describe(name)
    if isinstance(layer, CountedLayer):
        return _summary(described, layer.entries, "lazy")._replace(counted=True)
    if layers.dependencies[name] or not isinstance(layer, MaterializedLayer):
        return None

    def measure() -> Input | None:
        if (futures := futures_of(layer, name, described.chunks)) is not None:
            return _ask_cluster(futures, described)
        chunks = _blocks(layer, name, described.chunks)
        if not all(isinstance(chunk, np.ndarray | np.generic) or is_sparse(chunk) for chunk in chunks):
            return None
        if any(map(is_sparse, chunks)):
            leaf = _surveyed(described, list(map(_surveyor(), chunks)), "memory")
        else:
            leaf = _summary(described, None, "memory")
        return with_non_finite(leaf, chunks)

    return _measured.get([layer], measure, described)


def _blocks(layer: Any, name: str, chunks: tuple[tuple[int, ...], ...]) -> list[Any]:
    values = (layer.mapping.get(key) for key in itertools.product([name], *(range(len(c)) for c in chunks)))
    return [value.value if isinstance(value, DataNode) else value for value in values]


def _ask_cluster(futures: list[Any], described: Described) -> Input | None:
    kinds = {future.type if future.client else None for future in futures}  # None where it is not known yet
    if not any(described.sparse if kind is None else issubclass(kind, SPARSE_TYPES) for kind in kinds):
        return _summary(described, None, "cluster")
    client = client_of(futures[0])
    if client is None or client.asynchronous:
        return None  # it cannot be asked from here
    return _surveyed(described, call_on_each(client, _surveyor(), futures), "cluster")


def _surveyor() -> Callable[[Any], tuple[int, bool, Any]]:
    # A local function is pickled by value, so it also runs on a worker that lacks this package.
    def survey(chunk: Any) -> tuple[int, bool, Any]:
        """A chunk's number of stored entries, whether some row or column may have no absent cell, and its fill
        value."""
        count, fill = int(getattr(chunk, "nnz", chunk.size)), getattr(chunk, "fill_value", 0)
        if not isinstance(coords := getattr(chunk, "coords", None), np.ndarray):
            return count, True, fill
        lines = [(along, chunk.size // n) for along, n in zip(coords, chunk.shape, strict=True) if n]
        if len(lines) == len(coords) == 2 and (coords[0, 1:] >= coords[0, :-1]).all():
            (rows, width), (columns, height) = lines
            if width <= count and (rows[width - 1 :] == rows[: count - width + 1]).any():
                return count, True, fill
            # A full column is in each of a few rows, which spares most matrices the count.
            some = np.arange(0, height, -(-height // 16)).astype(np.result_type(rows, np.int32))
            runs = zip(rows.searchsorted(some), rows.searchsorted(some, "right"), strict=True)
            met, counts = np.unique(np.concatenate([columns[low:high] for low, high in runs]), return_counts=True)
            if len(suspects := met[counts >= len(some)]) <= 8:
                return count, any(np.count_nonzero(columns == column) >= height for column in suspects), fill
            lines = lines[1:]
        return count, any(0 < full <= count and np.bincount(along).max() >= full for along, full in lines), fill

    return survey


def _inherited_density(layers: Layers, name: str) -> float | None:
    """The density of the nearest sparse array in memory that the leaf is made from."""
    nearby = [name]
    for ancestor in itertools.islice(nearby, _ANCESTORS):
        nearby += [n for n in sorted(layers.dependencies.get(ancestor, ())) if n not in nearby]
        if (whole := sliced_array(layers, ancestor)) is not None:
            return _surveyor()(whole)[0] / max(1, math.prod(whole.shape))
        try:
            known = _measure(layers, ancestor)
        except UnsupportedError:
            continue
        if known is not None and known.sparse:
            return known.stored / math.prod(known.shape)
    return None


def _surveyed(described: Described, surveys: list[tuple[int, bool, Any]], placement: str) -> Input:
    counts, full, fills = zip(*surveys, strict=True)
    return _filled(_summary(described, counts, placement), fills[0])._replace(has_full_lines=any(full))


def _filled(leaf: Input, fill: Any) -> Input:
    """The input with its fill value noted. A vector is stored densely anyway."""
    return leaf._replace(fill=np.array(fill).astype(leaf.dtype).tobytes()) if fill != 0 and len(leaf.axes) > 1 else leaf


def _summary(described: Described, counts: Any, placement: str) -> Input:
    chunks = tuple(tuple(map(int, described.chunks[axis])) for axis in described.axes)
    return Input(
        chunks,
        described.axes,
        len(described.shape),
        described.dtype,
        None if counts is None else rounded(counts),
        placement,
    )
