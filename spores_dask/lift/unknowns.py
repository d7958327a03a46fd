"""Decides which arrays are planned as nominal ones, and which sizes are worth finding out first."""

import math
from collections.abc import Mapping
from contextlib import suppress

from ..ir.inputs import Chunks
from .exposure import has_sparse_mask
from .facts import Facts, guessed_chunks
from .filters import filter_of
from .layers import Layers, Reading, UnsupportedError, depth_first
from .nominal import nominal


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
