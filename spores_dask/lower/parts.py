"""A program of the graph with all that became of it, and the arrays that it gives."""

from typing import NamedTuple

from ..ir.inputs import Chunks
from ..lift.lifting import Lifted
from ..plan.planner import Problem
from .lowering import Lowered


class Part(NamedTuple):
    """Arrays that were planned together. Without jobs, they are left to Dask for the reason given."""

    lifted: Lifted
    problem: Problem
    lowered: Lowered | None
    reason: str = ""


class Result(NamedTuple):
    """The layer that replaces a root."""

    name: str
    chunks: Chunks
    sparse: bool
