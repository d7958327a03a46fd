"""Reads equality of labels, `z[:, None] == z`, as the product of two one-hot matrices."""

import numpy as np

from ..ir.nodes import Ref
from .elementwise import arguments, name_of_function, read_elementwise
from .facts import Facts
from .indices import literal
from .layers import Layers, Reading
from .pushdown import Selecting
from .roles import function_of
from .structure import read_unit_axes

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
