"""Reads indexing, and its opposites: `concatenate`, `stack` and `block`.

Equality of labels, `z[:, None] == z`, selects too. It is read as the product of two one-hot matrices.
"""

import itertools
from collections.abc import Mapping

import numpy as np
from dask.highlevelgraph import MaterializedLayer

from ..compat import dask_internals as internal
from ..ir.functions import Call
from ..ir.nodes import Ref
from .chunk_types import stock_chunk_type
from .elementwise import arguments, name_of_function, read_elementwise
from .indices import lazy, literal
from .layers import Described, Layers, Reading, UnsupportedError, is_sparse_type
from .positions import Cells, Follower, whole
from .pushdown import Selecting
from .roles import function_of
from .statistics import Facts
from .structure import read_unit_axes

_DROPPED = 100  # plus the axis, a label for each one that an integer picks


def read_indexing(layers: Layers, name: str) -> Reading | None:
    layer = layers.layers[name]
    if not isinstance(layer, MaterializedLayer) or not layers.dependencies[name]:
        return None
    described, follower = layers.describe(name), Follower(layer.mapping, lambda source: layers.describe(source).chunks)
    grid = itertools.product(*(range(len(sizes)) for sizes in described.chunks))
    blocks = {index: follower.cells(layer.mapping.get((name, *index))) for index in grid}
    axis, runs = _runs(blocks)
    pieces = []
    for run in runs:
        run_blocks = {
            (*at[:axis], at[axis] - run.start, *at[axis + 1 :]): blocks[at] for at in blocks if run and at[axis] in run
        }
        chunks = [
            sizes[run.start : run.stop] if run and n == axis else sizes for n, sizes in enumerate(described.chunks)
        ]
        pieces.append(whole(run_blocks or blocks, chunks))
    if any(layers.describe(cells.source).dtype != described.dtype for cells in pieces):
        raise UnsupportedError("it declares another dtype than its input has")

    hides = all(_keeps_filters(described, layers.describe(cells.source), cells) for cells in pieces)

    def build(expressions: Selecting, refs: list[Ref]) -> Ref:
        values = [_select(expressions, ref, cells) for ref, cells in zip(refs, pieces, strict=True)]
        if len(values) == 1:
            return values[0]
        edges = [0, *itertools.accumulate(described.chunks[axis])]
        places = (literal(range(edges[run.start], edges[run.stop]), edges[-1]) for run in runs)
        return expressions.concatenate(axis, list(zip(places, values, strict=True)), described.dtype)

    sources = tuple(cells.source for cells in pieces)
    # Dask's own `vindex` raises on sparse chunks.
    gathers = name.startswith("vindex-") and is_sparse_type(stock_chunk_type(layers, sources[0]))
    moves = "gathers" if gathers else "takes"
    if len(pieces) > 1:
        moves = "adjoins" if described.shape[axis] < max(described.shape) else "concatenates"
    return Reading(sources, build, typed_by_dask=True, moves=moves, hides=hides)


def _keeps_filters(result: Described, source: Described, cells: Cells) -> bool:
    """Whether each filtered axis is taken whole."""
    taken = {
        axis: result.line(n)
        for n, line in enumerate(cells.lines)
        for axis, indices in line.items()
        if len(line) == 1 and isinstance(indices, range) and indices == range(source.shape[axis])
    }
    filtered = [axis for axis, masks in enumerate(source.filters) if masks]
    is_whole = all(taken.get(axis) == source.line(axis) for axis in filtered)
    return is_whole and not (source.flat or result.flat) and len(filtered) == sum(map(bool, result.filters))


def _runs(blocks: Mapping[tuple[int, ...], Cells]) -> tuple[int, list[range]]:
    """The axis along which arrays are concatenated, and the blocks of each. For one array, that is an empty range."""
    first = next(iter(blocks.values())).source
    if (other := next((index for index, cells in blocks.items() if cells.source != first), None)) is None:
        return 0, [range(0)]
    axis = next(n for n, at in enumerate(other) if at)
    sources = {index[axis]: cells.source for index, cells in blocks.items()}
    runs = (list(run) for _, run in itertools.groupby(sources, sources.get))
    return axis, [range(run[0], run[-1] + 1) for run in runs]


def _select(expressions: Selecting, ref: Ref, cells: Cells) -> Ref:
    shape = expressions.layers.describe(cells.source).shape
    lines = [*enumerate(cells.lines), *((_DROPPED + axis, {axis: indices}) for axis, indices in cells.fixed.items())]
    picks = {axis: (literal(indices, shape[axis]), label) for label, line in lines for axis, indices in line.items()}
    expressions.skipped.append(ref)
    return expressions.select(ref, picks)


def read_gather(layers: Layers, name: str) -> Reading | None:
    """Recognises indexing by a Dask array of integers. Its last layer picks among what each chunk offered."""
    layer = layers.layers[name]
    if not any(func is internal.gather_aggregate for func in (layer.task.func, *getattr(layer.task.func, "args", ()))):
        return None
    (index, _), (offers, _) = arguments(layer)
    source, axis = arguments(layers.layers[offers])[0][0], layer.task.kwargs["axis"]
    positions = lazy(index, layers.describe(index).shape[0], layers.describe(source).shape[axis])

    def build(expressions: Selecting, refs: list[Ref]) -> Ref:
        expressions.skipped.append(refs[0])
        if refs[1:]:
            check = Call("position", (layers.describe(index).dtype, "int64"))
            expressions.keys[positions] = expressions.map(check, (refs[1], expressions.const(positions.size)), "int64")
        return expressions.select(refs[0], {axis: (positions, axis)})

    if positions.length > positions.size > 1:  # the keys of a join are read where they lie, as any other input is
        return Reading((source, index), build, typed_by_dask=True, moves="gathers")
    return Reading((source,), build, typed_by_dask=True, moves="gathers", needs=(index,))


_KIND = -1


def read_equality(facts: Facts, layers: Layers, name: str) -> Reading | None:
    layer = layers.layers[name]
    if (function := name_of_function(function_of(layer))) not in ("equal", "not_equal"):
        return None
    result, args = layers.describe(name), [arg for arg, indices in arguments(layer) if indices is not None]
    sides = list(map(layers.describe, args))
    if result.is_thin or result.is_hidden or len(result.axes) != 2 or [len(side.axes) for side in sides] != [1, 1]:
        return None
    read_elementwise(layers, name)  # which raises unless the blocks line up
    first, second = [facts.values(layers, _vector(layers, arg)) for arg in args]
    if first is None or second is None or np.result_type(first, second).kind == "f" != first.dtype.kind:
        return None
    kinds, codes = np.unique(np.concatenate([first, second]), return_inverse=True, equal_nan=False)
    count = 1 << len(kinds).bit_length()  # so that similar labels share a plan
    indices = [literal(part, count) for part in np.split(codes, [len(first)])]
    axes = [side.axes[0] + len(result.shape) - len(side.shape) for side in sides]

    def build(e: Selecting, _: list[Ref]) -> Ref:
        a, b = (e.one_hot(e.values_of(index, axis), _KIND, count) for index, axis in zip(indices, axes, strict=True))
        same = e.sum(e.mul(a, b), {_KIND: count})
        return same if function == "equal" else e.add(e.const(1), e.scale(-1, same))

    return Reading((), build, typed_by_dask=True)


def _vector(layers: Layers, name: str) -> str:
    """The array without the axes of length 1 that were added to it, whose values may be in memory."""
    while name.startswith(("getitem-", "reshape-")) and (reading := read_unit_axes(layers, name)):
        name = reading.inputs[0]
    return layers.unchunked(name)
