"""What planning may need to know of an array that is not computed yet."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import DataNode

from ..ir.inputs import Chunks
from .layers import Layers

GUESSED_LENGTH = 100_000  # of a chunk, along an axis of unknown size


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

    def pydata_fill_value(self, layers: Layers, name: str) -> Any:
        """The fill value of a lazy sparse array's first chunk, or None if it is to be assumed."""
        return None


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


def guessed_chunks(layers: Layers, name: str) -> Chunks:
    axes = zip(layers.sizes(name), layers.grid(name), strict=True)
    return tuple(sizes or (GUESSED_LENGTH,) * blocks for sizes, blocks in axes)
