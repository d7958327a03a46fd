"""What the tracers note during one run of a function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask.array.core import Array

MOST_CELLS = 2**27  # a gigabyte: NumPy is not left to build a larger array that no argument is as large as


class ValueSlot(int):
    """A position among a call's values: first its arguments, then the result of each step of arithmetic."""


@dataclass
class Recording:
    arguments: int
    steps: list[tuple[Callable[..., Any], list[Any], type]] = field(default_factory=list)  # with operands, and a type
    casts: dict[tuple[ValueSlot, Any], tuple[ValueSlot, Array]] = field(default_factory=dict)  # of a slot to a dtype
    needed: set[int] = field(default_factory=set)  # the arguments whose values were read in any other way
    has_branched: bool = False  # on a float
    is_open: bool = True
    doubt: str = ""  # what the function does that a trace cannot repeat
    difference: str = ""  # what it does that may mean something else to Dask than to NumPy or SciPy
    needs_dask: bool = False  # does it do to an array in memory what only Dask can?
    has_converted: bool = False  # may `asarray` have run? It hands a tracer back, where there would be a Dask array.
    is_ambiguous: bool = False  # was NumPy's answer given after that, where Dask's may be another?
    assumes_numpy: bool = False  # was there a write that means something else for a Dask array?
    is_derived: bool = False  # is it for `grad`? A task of NumPy's would have no derivative.
    around: Callable[..., Any] | None = None  # for `grad`: is given each operation, and the function that applies one
    largest: float = 0  # cells of a dense array that the plain function would build in memory

    def is_for_dask(self) -> bool:
        """Whether the plain function fails on arrays in memory. Then it was written for Dask's, and has their
        meaning."""
        return self.needs_dask and not self.has_converted

    def objection(self) -> str:
        """Why the trace cannot stand for the function, if so."""
        return self.doubt or ("" if self.is_for_dask() else self.difference)

    def repeat(self, arguments: Sequence[Any]) -> list[Any] | None:
        """The value of each slot. None if the function may go another way: a step raises, or gives another type."""
        values = list(arguments)
        for function, operands, kind in self.steps:
            try:
                values.append(function(*[values[item] if type(item) is ValueSlot else item for item in operands]))
            except Exception:
                return None
            if type(values[-1]) is not kind:
                return None
        return values
