"""A hidden array whose own chunks are needed is computed as its nominal array and its masks, and then filtered."""

from ..ir.inputs import Output
from ..ir.nodes import Ref
from .chunk_types import COO, DENSE, stock_chunk_type
from .derived import Exposed, name_of
from .layers import Layers, is_sparse_type
from .pushdown import Selecting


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
