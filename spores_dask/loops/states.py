"""`iterate`, and what it does when workers come and go."""

import numbers
import os
from collections.abc import Callable, Generator, Sequence
from typing import Any, NoReturn

import numpy as np
from dask.array.core import Array

from ..cluster.connections import any_client, current_client
from ..cluster.placement import Homes, homes_of, kept, recount
from ..compat.dask_internals import check_back_end, meta_of
from ..compat.dask_internals import snapshot as copy_of
from ..compat.indexing import densified
from ..config import settings
from ..cost.machine import Machine, current_machine
from ..io.arrays import asarray
from ..report.plan import Plan
from ..runtime.chunks import is_sparse
from ..runtime.keeping import LostStateError
from ..runtime.memo import IdentityMemo
from ..tracing.arguments import is_array
from ..tracing.trees import mapped
from .checkpoints import Checkpoint, Saved, witness
from .snapshots import snapshot
from .stepping import Stepper
from .tracing import Traced, as_state, sized, trace, varying, with_constants_computed

State = tuple[Array, ...]
SNAPSHOT_EVERY = 25  # iterations. Each moves the state once, and a lost worker costs no more iterations than these.
_MOST_RETRACES, _MOST_LOSSES = 3, 3
_twins: IdentityMemo[State] = IdentityMemo()


def iterate(
    step: Callable[..., Any],
    state: Sequence[Any],
    args: Sequence[Any] = (),
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 10,
) -> "States":
    """A generator of the successive states `step(*state, *args)`, without end.

    `step` is traced and planned once, on Dask arrays. What does not depend on the state is computed once. Each state is
    a tuple of Dask arrays that are held where the next step needs them.

    Args:
        step: Returns the next state, with the same shapes.
        state: The first one: a tuple of arrays and numbers.
        args: Further arguments, which stay the same. Arrays among them are given as Dask arrays.
        checkpoint: A folder. The loop goes on from the state that is saved there, and saves its own.
        checkpoint_every: The iterations from one checkpoint to the next.
    """
    check_back_end()
    if not callable(step):
        raise TypeError(f"iterate needs a callable step, but was given {type(step).__name__}")
    for name, value in (("state", state), ("args", args)):
        if not isinstance(value, tuple | list):
            raise TypeError(f"{name} must be a tuple, such as `(x,)`, not {type(value).__name__}")
    if not state:
        raise ValueError("state must hold at least one array")
    if not isinstance(checkpoint_every, numbers.Integral) or checkpoint_every < 1:
        raise ValueError(f"checkpoint_every must be an integer, 1 or more, not {checkpoint_every!r}")
    if any_client() is not current_client():
        raise RuntimeError("iterate waits for each state, so it cannot run on an asynchronous client")
    start = tuple(as_state(value, at) for at, value in enumerate(state))
    given = mapped(lambda own: sized(asarray(own)) if is_array(own) else own, tuple(args))
    file: Any = checkpoint  # the models bring one that knows their parameters
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        file = Checkpoint(checkpoint, {f"args[{at}]": own for at, own in enumerate(args)}, witness(start))
    return States(step, start, given, file, checkpoint_every)


def _narrows(old: np.dtype, new: np.dtype) -> bool:
    return new.kind in "biu" and old != new and np.can_cast(new, old)


class States(Generator[State, None, None]):
    """What `iterate` returns.

    Attributes:
        iteration: The number of the last state that it gave. Before the first, 0 or that of the checkpoint.
        notes: A dict of JSON values, which is saved with each checkpoint and restored from it.
    """

    def __init__(
        self, step: Callable[..., Any], start: State, args: Any, checkpoint: Checkpoint | None, every: int
    ) -> None:
        self._step, self._args, self._checkpoint, self._every = step, args, checkpoint, every
        self._start, self._client, self.iteration, self.notes = start, current_client(), 0, dict[str, Any]()
        self._resumed = checkpoint.read([own.shape for own in start]) if checkpoint else None
        if self._resumed:
            self.iteration, self.notes = self._resumed.iteration, self._resumed.notes
            self._start = tuple(map(asarray, self._resumed.state))
        self._first = self.iteration
        self._traced, self._stepper = self._planned()
        self._state: State = ()
        self._twins: State = ()
        self._homes: Homes | None = None  # until the loop has settled
        self._is_closed = False

    def explain(self) -> Plan:
        """The plan of one iteration."""
        code = getattr(self._step, "__code__", None)
        pairs = zip(
            code.co_varnames[: code.co_argcount] if code else (), (*self._traced.before, *self._args), strict=False
        )
        names = {array.name: name for name, array in pairs if isinstance(array, Array)}
        olds = zip(self._traced.before, self._traced.after, strict=True)
        return self._stepper.plan(
            {new.name: f"next {names[old.name]}" for old, new in olds if old.name in names} | names
        )

    def send(self, value: None) -> State:
        if self._is_closed:
            raise StopIteration
        if value is not None:
            raise TypeError("The states of iterate take no value. Start another loop from the changed state.")
        if current_client() is not self._client:
            raise RuntimeError("The default client has changed since iterate was called, and its states are elsewhere")
        state = self._surviving_losses()
        if self._checkpoint and self._resumed:
            self._checkpoint.check(self._resumed, witness(state))
            self._resumed = None
        elif self._checkpoint and self.iteration and not self.iteration % self._every:
            self._checkpoint.write(Saved(self.iteration, list(self._state), witness(state), self.notes))
        self._state, self.iteration = state, self.iteration + 1
        for array in state:
            _twins.get([array.dask.layers[array.name]], lambda: self._twins)
        return tuple(map(copy_of, state))

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> NoReturn:
        self._is_closed, self._state, self._twins, self._start = True, (), (), ()
        self._stepper.release()
        return super().throw(error, value, traceback)  # type: ignore[misc]

    def __del__(self) -> None:
        """The stepper is in a cycle, so the workers would hold its arrays until the next collection."""
        if hasattr(self, "_stepper"):
            self._stepper.release()

    def _planned(self) -> tuple[Traced, Stepper]:
        """A state that the step promotes, from integers to floats or from sparse to dense, starts so."""
        for _ in range(_MOST_RETRACES + 2 * len(self._start)):
            traced = trace(self._step, self._start, self._args)
            pairs = list(zip(self._start, traced.after, strict=True))
            if narrowed := [at for at, (old, new) in enumerate(pairs) if _narrows(old.dtype, new.dtype)]:
                self._narrow(traced, narrowed[0])
                continue
            if any(old.dtype != new.dtype for old, new in pairs):
                self._start = tuple(old.astype(np.result_type(old.dtype, new.dtype)) for old, new in pairs)
                if any(old.dtype != new.dtype for (old, _), new in zip(pairs, self._start, strict=True)):
                    continue
                traced = traced._replace(after=tuple(new.astype(old.dtype) for old, new in pairs))
                traced = traced._replace(graph=traced.graph.merge(*(own.dask for own in traced.after), traced.graph))
            traced = with_constants_computed(traced)
            stepper = Stepper(traced, self._start, self._machine(), settings())
            if not any(
                filled := [is_sparse(meta_of(own)) and stepper.is_dense(n) for n, own in enumerate(self._start)]
            ):
                return traced, stepper
            self._start = tuple(
                densified(own) if fills else own for own, fills in zip(self._start, filled, strict=True)
            )
        raise TypeError("The step changes the dtypes of its state again and again")

    def _narrow(self, traced: Traced, at: int) -> None:
        """An item that the step does not read only holds a place."""
        old, new = self._start[at], traced.after[at].dtype
        if varying(traced.graph, [traced.before[at].name]).intersection(own.name for own in traced.after):
            raise TypeError(f"The step turns item {at} of the state from {old.dtype} into {new}. Start it as {new}.")
        self._start = (*self._start[:at], old.astype(new), *self._start[at + 1 :])

    def _machine(self) -> Machine:
        return current_machine(settings())

    def _surviving_losses(self) -> State:
        """Dask itself makes up for one lost worker. After more, the loop goes back to its checkpoint, or its start."""
        for _ in range(_MOST_LOSSES):
            try:
                return self._advanced()
            except LostStateError as error:
                error.__traceback__ = None  # the client keeps the error, and through it would keep every array
                recount(self._client)
                self._homes, self._state = None, ()
        return self._advanced()

    def _advanced(self) -> State:
        homes = homes_of(self._client)
        if homes != self._homes:
            self._settle(homes)
        elif not self.iteration % SNAPSHOT_EVERY:
            self._state = self._snapshot(self._state)
        return self._stepper.advance(self._state)

    def _settle(self, homes: Homes) -> None:
        """With fewer workers the tasks stay the same, and so does every digit."""
        if (machine := self._machine()).threads > self._stepper.machine.threads:
            self._stepper = Stepper(self._traced, self._start, machine, self._stepper.settings)
        self._stepper.settle(homes)
        self._homes, state, reached = homes, self._state, self.iteration
        if not state:
            state, reached = self._start, self._first
            if (
                self._checkpoint
                and self.iteration > reached
                and (saved := self._checkpoint.read([own.shape for own in state]))
            ):
                state, reached = tuple(map(asarray, saved.state)), saved.iteration
        state = self._stepper.placed(state)
        for count in range(reached, self.iteration):
            state = self._stepper.advance(state if (count + 1) % SNAPSHOT_EVERY else self._snapshot(state))
        self._state = self._snapshot(state) if self.iteration else state

    def _snapshot(self, state: State) -> State:
        if not self._homes:
            return state
        try:
            self._twins = snapshot(state, self._stepper.loop, self._homes)
        except LostStateError as error:  # a worker has just gone, and Dask is still making its chunks again
            error.__traceback__ = None
            self._twins = snapshot(kept(state), self._stepper.loop, self._homes)
        return self._twins[: len(state)]
