"""What the stand-ins note during one run of a function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask.array.core import Array


class Slot(int):
    """A position among a call's values: first its arguments, then the result of each step of arithmetic."""


@dataclass
class Recording:
    arguments: int
    steps: list[tuple[Callable[..., Any], list[Any], type]] = field(default_factory=list)  # with operands, and a type
    casts: dict[tuple[Slot, Any], tuple[Slot, Array]] = field(default_factory=dict)  # of a slot to a dtype
    needed: set[int] = field(default_factory=set)  # the arguments whose values were read in any other way
    has_branched: bool = False  # on a float
    is_open: bool = True
    doubt: str = ""  # what the function does that a trace cannot repeat
    assumes_numpy: bool = False  # was there a write that means something else for a Dask array?
    largest: float = 0  # cells of a dense array that the plain function would build in memory

    def repeat(self, arguments: Sequence[Any]) -> list[Any] | None:
        """The value of each slot. None if the function may go another way: a step raises, or gives another type."""
        values = list(arguments)
        for function, operands, kind in self.steps:
            try:
                values.append(function(*[values[item] if type(item) is Slot else item for item in operands]))
            except Exception:
                return None
            if type(values[-1]) is not kind:
                return None
        return values
