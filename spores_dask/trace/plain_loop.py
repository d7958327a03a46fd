"""What `iterate` gives where `spores.optimize` is false: the loop as one would write it for stock Dask."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, NoReturn

import dask
from dask.array.core import Array

from ..io.arrays import asarray


class PlainLoop(Generator[tuple[Array, ...], None, None]):
    """Calls the step for every state, and persists what it gives, so that the graph does not grow."""

    def __init__(self, step: Callable[..., Any], state: Sequence[Any], args: Sequence[Any]) -> None:
        self._step, self._state, self._args = step, tuple(state), args
        self.iteration, self.notes = 0, dict[str, Any]()

    def send(self, value: None) -> tuple[Array, ...]:
        if not self._state:
            raise StopIteration
        made = self._step(*self._state, *self._args)
        self._state = dask.persist(*(made if isinstance(made, tuple | list) else (made,)), traverse=False)
        self.iteration += 1
        return tuple(map(asarray, self._state))

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> NoReturn:
        self._state = ()
        return super().throw(error, value, traceback)  # type: ignore[misc]
