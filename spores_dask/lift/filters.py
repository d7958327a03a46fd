"""Reads indexing by a lazy mask, and what only moves a raveled array."""

import numpy as np
from dask.blockwise import Blockwise
from dask.utils import M

from ..compat import dask_internals as internal
from ..ir.nodes import Ref
from .indices import literal
from .layers import Layers, Reading, UnsupportedError, is_rechunk
from .pushdown import Selecting
from .roles import call_of, first_task, function_of, operands
from .structure import takes_all


def filter_of(layers: Layers, name: str) -> tuple[str, str, int] | None:
    """The array that the layer filters, the mask, and the axis."""
    layer = layers.layers[name]
    if isinstance(layer, Blockwise):
        found = list(operands(layer)) if layer.task.func is internal.getitem_variadic else []
    elif len(layers.dependencies[name]) == 1 and isinstance(first_task(layer), tuple) and layers.sizes(name) == (None,):
        inner = layers.layers[layers.only_dependency(name)]  # whose blocks it only renames
        picks = isinstance(inner, Blockwise) and function_of(inner) is internal.getitem
        renames = picks and all(task == (inner.output, *key[1:]) for key, task in layer.mapping.items())
        found = list(operands(inner)) if renames else []
    else:
        return None
    if len(found) != 2 or len(found[1][1]) != 1 or layers.describe(found[1][0]).dtype != "bool":
        return None
    return found[0][0], found[1][0], found[0][1].index(found[1][1][0])


def read_filter(layers: Layers, name: str) -> Reading | None:
    if name not in layers.assumed or (found := filter_of(layers, name)) is None:
        return None
    source, mask, axis = found
    mask = layers.unchunked(mask)
    if (values := layers.counted.get(mask)) is not None:
        index = literal(np.flatnonzero(values), len(values))

        def take(expressions: Selecting, refs: list[Ref]) -> Ref:
            expressions.skipped.append(refs[0])
            return expressions.select(refs[0], {axis: (index, axis)})

        return Reading((source,), take, typed_by_dask=True, moves="gathers", hides=True)

    def hide(expressions: Selecting, refs: list[Ref]) -> Ref:
        expressions.masks[mask] = refs[1]
        return refs[0]

    return Reading((source, mask), hide, hides=True)


def read_flat(layers: Layers, name: str) -> Reading | None:
    """Recognises `ravel`, and after it other chunks or axes of length 1."""
    if name not in layers.assumed or not layers.assumed[name].flat or isinstance(layers.layers[name], Blockwise):
        return None
    source = layers.only_dependency(name)
    if not (is_rechunk(name) or layers.first_call(name)[0] is M.reshape or _keeps_blocks(layers, name, source)):
        raise UnsupportedError("it takes a part of a raveled array")
    return Reading((source,), lambda _, refs: refs[0], hides=True)


def _keeps_blocks(layers: Layers, name: str, source: str) -> bool:
    keys = zip(layers.keys(name), layers.keys(source), strict=True)
    calls = ((*call_of(layers.layers[name].mapping[new]), old) for new, old in keys)
    return layers.describe(name).flat == layers.describe(source).flat and all(
        function is internal.getitem and getattr(args[0], "key", args[0]) == old and takes_all(args[1])
        for function, args, old in calls
    )
