"""Finds the true chunks of arrays whose layers declare others.

Dask notes an array's chunks on its layer when it makes the array, and does not when it changes them later:
after a boolean index, in `compute_chunk_sizes`, `bincount`, `topk` and `to_dask_array`, or when a user does.
But what is then built on that array is declared with the true chunks, and so bears witness to them.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from dask.blockwise import Blockwise

from ..compat.dask_internals import argtopk_aggregate, chunk_einsum, declaration, getitem_variadic, topk_aggregate
from .roles import call_of, first_task, last_step, module_of, operands, role_of

Sizes = tuple[int, ...] | None  # of the chunks along an axis; None if they are not known
LayerAxis = tuple[str, int]  # a layer, and one of its array's axes


def corrected_chunks(layers: Mapping[str, Any]) -> dict[LayerAxis, Sizes]:
    """The axes whose declared chunks are wrong or cannot be relied on."""
    corrected: dict[LayerAxis, Sizes] = {
        axis: None for name, layer in layers.items() for axis in _doubtful(name, layer)
    }
    witnessed: set[LayerAxis] = set()
    witnesses = [(name, layer) for name, layer in layers.items() if role_of(layer)]
    declared = {
        (name, axis): sizes
        for name, layer in layers.items()
        for axis, sizes in enumerate(declaration(layer).get("chunks", ()))
        if not math.isnan(sum(sizes))
    }

    def claim(axis: LayerAxis) -> Sizes:
        return corrected[axis] if axis in corrected else declared.get(axis)

    while True:
        changed, disputed = False, []
        for name, layer in witnesses:
            for index, axes in _axes_by_index(layer).items():
                made = claim((name, layer.output_indices.index(index))) if index in layer.output_indices else None
                claims = [claim(axis) for axis in axes]
                if all(claimed == made for claimed in claims):
                    continue
                for axis, sizes in _testimony(layer, made, dict(zip(axes, claims, strict=True))):
                    if sizes is None:
                        disputed.append(axis)
                    elif axis not in witnessed or corrected[axis] not in (sizes, None):
                        corrected[axis], changed = None if axis in witnessed else sizes, True
                        witnessed.add(axis)
        if not changed:
            return corrected | dict.fromkeys(disputed)


def _doubtful(name: str, layer: Any) -> Iterator[LayerAxis]:
    """The axes that Dask resizes as soon as it has declared them."""
    if isinstance(layer, Blockwise):
        if layer.task.func is getitem_variadic:
            masks = list(operands(layer))[1:]
            yield from ((name, layer.output_indices.index(index)) for _, indices in masks for index in indices)
    elif "-aggregate-" in str(name):  # a reduction may have an `output_size`, though no plain one does
        function = last_step(call_of(first_task(layer))[0])
        keywords = getattr(function, "keywords", {})
        if keywords.get("keepdims") and not module_of(function).startswith(("numpy", "dask.array.reductions")):
            yield from ((name, axis) for axis in keywords.get("axis", ()))


def ranked_as(
    layers: Mapping[str, Any], dependencies: Mapping[str, Any], name: str, chunks: tuple[Any, ...]
) -> tuple[tuple[Any, ...], Any, str]:
    """An array's chunks, dtype and type of chunk. The last layer of `topk` and `argtopk` declares one place, and has
    as many as were asked for, or as there are values. The latter's also declares the dtype of the values, and the
    tuples that its earlier steps pass on."""
    layer, notes = layers[name], declaration(layers[name])
    step: Any = last_step(call_of(first_task(layer))[0]) if not isinstance(layer, Blockwise) else None
    if getattr(step, "func", None) not in (topk_aggregate, argtopk_aggregate):
        return chunks, notes["dtype"], notes["chunk_type"]
    while not isinstance(layers[name], Blockwise) and len(dependencies[name]) == 1:
        (name,) = dependencies[name]
    (axis,), places = step.keywords["axis"], abs(step.keywords["k"])
    if ranked := declaration(layers[name]):
        places = min(places, ranked["shape"][axis])  # which keeps `places` if the length is NaN
    chunks = (*chunks[:axis], (places,), *chunks[axis + 1 :])
    if step.func is topk_aggregate:
        return chunks, notes["dtype"], notes["chunk_type"]
    return chunks, np.dtype(np.intp), "numpy.ndarray"


def _axes_by_index(layer: Blockwise) -> dict[Any, list[LayerAxis]]:
    axes: dict[Any, list[LayerAxis]] = {}
    for name, indices in dict.fromkeys(operands(layer)):
        for axis, index in enumerate(indices):
            axes.setdefault(index, []).append((name, axis))
    return axes


def _testimony(layer: Blockwise, made: Sizes, claims: dict[LayerAxis, Sizes]) -> Iterator[tuple[LayerAxis, Sizes]]:
    """The axes that share one index and must have other sizes than they claim. `made` is the result's."""
    role = role_of(layer)
    if role == "transpose" and layer.output_indices == layer.indices[0][1]:  # only within blocks
        return
    if role == "product" and (made is None or _are_ones(made)):  # summed over, so only the operands can tell
        stated = {sizes for sizes in claims.values() if sizes is not None and not _are_ones(sizes)}
        if len(stated) > 1:
            yield from ((axis, None) for axis in claims)
        made = stated.pop() if len(stated) == 1 else None
    if made is None:
        return
    broadcasts = role == "elementwise" or layer.task.func is chunk_einsum
    for axis, sizes in claims.items():
        if sizes == made or (sizes is not None and (_are_ones(sizes) or _are_ones(made))):
            continue  # `map_blocks` may broadcast or reduce within each block
        blocks = layer.numblocks[axis[0]][axis[1]]
        if blocks == 1 < len(made):
            yield axis, (1,)
        elif blocks == len(made) and not (broadcasts and blocks == 1 and len(claims) > 1 and made != (1,)):
            yield axis, made  # but a single block that meets another may have its size, or size 1


def _are_ones(sizes: tuple[int, ...]) -> bool:
    return max(sizes) == 1
