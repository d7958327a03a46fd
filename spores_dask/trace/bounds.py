"""The bounds of a function's arguments, for the few plans that rest on signs (`lift.signs`)."""

import math
import sys
from collections.abc import Sequence

from ..execute.executable import Argument
from ..lift.layers import Layers
from ..lift.statistics import Bounds, Facts, bounds_of_chunk, joined_bounds

_STEPS = (-math.inf, -sys.float_info.max, -1, 0, 1, sys.float_info.max, math.inf)
Asked = dict[int, Bounds | None]  # the bounds that planning has asked for, by the argument's position


class ArgumentFacts(Facts):
    """Answers for the placeholders of these names from one call's arguments, and notes the answers."""

    def __init__(self, names: Sequence[str], arguments: Sequence[Argument]) -> None:
        self.names, self.arguments = names, arguments
        self.asked: Asked = {}

    def bounds(self, layers: Layers, name: str) -> Bounds | None:
        if name not in self.names:
            return super().bounds(layers, name)
        at = self.names.index(name)
        self.asked[at] = _coarse_bounds(self.arguments[at])
        return self.asked[at]


def still_hold(asked: Asked, arguments: Sequence[Argument]) -> bool:
    """Whether another call's arguments give the same answers."""
    return all(_coarse_bounds(arguments[at]) == bounds for at, bounds in asked.items())


def _coarse_bounds(argument: Argument) -> Bounds | None:
    """The bounds, widened so that most calls have the same. None if there is a NaN, or the values are not at hand."""
    if not argument.chunks:
        return None
    least, greatest = joined_bounds(list(map(bounds_of_chunk, argument.chunks.values())))
    if math.isnan(least):
        return None
    return max(step for step in _STEPS if step <= least), min(step for step in _STEPS if step >= greatest)
