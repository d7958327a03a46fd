"""Reads indexing, and its opposites: `concatenate`, `stack` and `block`."""

import itertools
from collections.abc import Mapping

from dask.highlevelgraph import MaterializedLayer

from ..compat import dask_internals as internal
from ..ir.nodes import Ref
from .chunk_types import stock_chunk_type
from .elementwise import arguments
from .indices import lazy, literal
from .layers import Described, Layers, Reading, UnsupportedError, is_sparse_type
from .positions import Cells, Follower, whole
from .pushdown import Selecting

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
    moves = "concatenates" if len(pieces) > 1 else "gathers" if gathers else "takes"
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
    return expressions.take(ref, picks)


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
        return expressions.take(refs[0], {axis: (positions, axis)})

    return Reading((source,), build, typed_by_dask=True, moves="gathers", needs=(index,))
