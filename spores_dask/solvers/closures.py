"""A step that is compiled together with the expression that its X is."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cachetools import LRUCache
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph

from ..config import settings
from ..execute.executable import Executable
from ..execute.placeholders import placeholder
from ..execute.rewriting import Rewriting
from ..lower.passes import REPEATED
from ..plan.machine import current_machine
from ..trace.arguments import bound

_KEPT_STEPS = 32


class Closures:
    """The compiled steps of one fit. They hold the parts of X, and so must not outlive it."""

    def __init__(self) -> None:
        self._compiled: LRUCache[Any, tuple[Executable, bool]] = LRUCache(_KEPT_STEPS)

    def call(self, step: Callable[..., Any], X: Array, arguments: Sequence[Any]) -> Any:
        """`step(X, *arguments)` as planned arrays. What is no array among the arguments is part of the program."""
        given = [bound(value) for value in arguments if _is_array(value)]
        current = settings()
        machine, known = current_machine(current), [value.statistics for value in given]
        key = step, X.name, current, machine, *known, *(None if _is_array(value) else value for value in arguments)
        if key not in self._compiled:
            tracers = [placeholder(value) if _is_array(value) else value for value in arguments]
            parameters = [tracer.name for tracer in tracers if isinstance(tracer, Array)]
            results = step(X, *tracers)
            outputs = results if isinstance(results, tuple) else (results,)
            rewriting = Rewriting(
                HighLevelGraph.merge(*(array.dask for array in outputs)),
                [array.name for array in outputs],
                current._replace(dense="always", kernels=REPEATED if current.kernels == "auto" else current.kernels),
                machine,
                known={name: leaf for name, leaf in zip(parameters, known, strict=True) if leaf},
            )
            self._compiled[key] = rewriting.executable(outputs, parameters), isinstance(results, tuple)
        executable, is_tuple = self._compiled[key]
        made = executable([value.argument for value in given])
        return tuple(made) if is_tuple else made[0]


def _is_array(value: Any) -> bool:
    return isinstance(value, Array | np.ndarray)
