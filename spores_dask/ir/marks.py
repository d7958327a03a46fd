"""The two kinds of layer that `grad` adds to a graph.

A *variable* is an argument under a name of its own. A *gradient* depends on a loss and a variable. It has no tasks that
could compute it: the lifter derives its formula.
"""

from collections.abc import Iterable
from typing import NoReturn

VARIABLE, GRADIENT = "spores_variable-", "spores_gradient-"


def has_variables(layers: Iterable[object]) -> bool:
    return any(isinstance(name, str) and name.startswith(VARIABLE) for name in layers)


def unplanned(*_: str) -> NoReturn:
    """A gradient's task. Its arguments are the names of the loss and the variable, and what the user calls that."""
    raise RuntimeError(
        "A gradient reached Dask without a plan. Pass it through spores_dask.optimize before `to_delayed`, "
        "`delayed` or `optimize_graph=False`. Otherwise spores_dask.explain says why it was not planned."
    )
