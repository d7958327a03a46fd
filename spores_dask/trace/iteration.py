"""`iterate`, and what it does when workers come and go."""

import numbers
import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError
from typing import Any, NoReturn, cast

import numpy as np
from cachetools import LRUCache
from dask.array.core import Array
from dask.highlevelgraph import MaterializedLayer
from distributed import futures_of

from ..cluster.connections import any_client, current_client
from ..cluster.placement import Addresses, is_data, kept, of_layer, recount, worker_addresses
from ..compat.array_patches import densified
from ..compat.clusters import allowing_arrays
from ..compat.dask_internals import check_back_end, declaration, meta_of
from ..compat.dask_internals import snapshot as copy_of
from ..config import require_optimizer, settings
from ..exceptions import AccuracyError
from ..execute.constants import Traced, varying, with_constants_computed
from ..execute.snapshots import snapshot
from ..execute.stepping import Stepper
from ..io.arrays import asarray
from ..plan.machine import Machine, current_machine
from ..report.plan import Plan
from ..runtime.chunks import is_sparse, to_numpy
from ..runtime.keeping import LostStateError
from ..runtime.memo import IdentityMemo
from .checkpoints import Checkpoint, FitCheckpoint, Saved, is_same, sketch
from .contents import contents_of
from .fingerprints import digest, fingerprint
from .lazy import real
from .plain_loop import PlainLoop
from .steps import KEPT_VARIANTS, LoopStep, Variant, as_state
from .tape import paused

State = tuple[Array, ...]
SNAPSHOT_EVERY = 25  # iterations. Each moves the state once, and a lost worker costs no more iterations than these.
_MOST_RETRACES, _MOST_LOSSES = 3, 3
_replicas: IdentityMemo[State] = IdentityMemo()


@paused()
def iterate(
    step: Callable[..., Any],
    state: Sequence[Any],
    args: Sequence[Any] = (),
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int = 10,
) -> "States":
    """A generator of the successive states `step(*state, *args)`, without end.

    `step` runs for each iteration, the first time in this call, and is planned once. What depends neither on the state
    nor on anything that changes is computed once. Each state is a tuple of Dask arrays that are held where the next
    step needs them. They have the plain loop's values.

    Args:
        step: Returns the next state, with the same shapes.
        state: The first one: a tuple of arrays and numbers.
        args: Further arguments.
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
    if checkpoint is not None:
        require_optimizer("A checkpoint")
    if not settings().optimize:
        return cast(States, PlainLoop(step, state, args))
    state, args = tuple(map(real, state)), tuple(map(real, args))
    start = tuple(as_state(value, at) for at, value in enumerate(state))
    file: Any = checkpoint  # the models bring one that knows their parameters
    if checkpoint is not None and not isinstance(checkpoint, Checkpoint):
        file = Checkpoint(checkpoint, {f"args[{at}]": arg for at, arg in enumerate(args)})
    return States(LoopStep(step, state, args), start, file, checkpoint_every)


def _narrows(old: np.dtype, new: np.dtype) -> bool:
    return new.kind in "biu" and old != new and np.can_cast(new, old)


def _as_given(array: Array) -> Array:
    """A number, such as a loss, comes to the client, so that the caller can read it whatever befalls the workers."""
    futures = [] if array.ndim else futures_of(array)
    return asarray(to_numpy(futures[0].result())) if len(futures) == 1 else copy_of(array)


class States(Generator[State, None, None]):
    """What `iterate` returns.

    Attributes:
        iteration: The number of the last state that it gave. Before the first, 0 or that of the checkpoint.
        notes: A dict of JSON values, which is saved with each checkpoint and restored from it.
    """

    def __init__(self, step: LoopStep, start: State, checkpoint: Checkpoint | None, every: int) -> None:
        self._step, self._checkpoint, self._every = step, checkpoint, every
        self._start, self._client, self.iteration, self.notes = start, current_client(), 0, dict[str, Any]()
        self._written: Traced  # the trace before its constants were computed
        self._count, self._has_run, self._has_varied = len(start), True, False  # the items of a state; the step's runs
        self._idle: LRUCache[Variant | None, Any] = LRUCache(KEPT_VARIANTS)  # the plans of the step's other variants
        self._traced, self._stepper = self._planned()
        self._state: State = ()
        self._replicas: State = ()
        self._addresses: Addresses | None = None  # until the loop has settled
        self._is_closed = False
        self._resumed: Saved | None = None  # until the iteration after it has been compared
        if checkpoint:
            self._resume(checkpoint)

    def explain(self) -> Plan:
        """The plan of one iteration."""
        code = getattr(self._step.f, "__code__", None)
        pairs = zip(
            code.co_varnames[: code.co_argcount] if code else (),
            (*self._traced.before[: self._count], *self._step.arguments()),
            strict=False,
        )
        names = {array.name: name for name, array in pairs if isinstance(array, Array)}
        olds = zip(self._traced.before, self._traced.after, strict=True)
        return self._stepper.plan(
            {new.name: f"next {names[old.name]}" for old, new in olds if old.name in names} | names
        )

    @paused()
    def send(self, value: None) -> State:
        if self._is_closed:
            raise StopIteration
        if value is not None:
            raise TypeError("The states of iterate take no value. Start another loop from the changed state.")
        if current_client() is not self._client:
            raise RuntimeError("The default client has changed since iterate was called, and its states are elsewhere")
        self._follow()
        state, given = self._surviving_losses()
        self._state, self.iteration = state, self.iteration + 1
        for array in state:
            _replicas.get([array.dask.layers[array.name]], lambda: self._replicas)
        return given

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> NoReturn:
        self._is_closed, self._state, self._replicas, self._start = True, (), (), ()
        self._stepper.release()
        self._idle.clear()
        return super().throw(error, value, traceback)  # type: ignore[misc]

    def __del__(self) -> None:
        """Releases the stepper's arrays. The stepper is in a cycle, so the workers would hold its arrays until the next
        collection."""
        if hasattr(self, "_stepper"):
            self._stepper.release()

    def _follow(self) -> None:
        """Runs the step for the next iteration, and gives the loop its inputs, or another plan."""
        has_run, self._has_run, variant = self._has_run, False, self._step.variant
        if has_run or self._step.is_ours:
            return
        state = (self._state or self._start)[: self._count]
        if self._step.follow(state):
            if self._step.changed:
                self._state = self._stepper.placed(self._with_inputs(self._state or self._start))
            return
        self._idle[variant] = self._written, self._traced, self._stepper, self._addresses
        self._has_varied, self._start = True, (*state, *self._step.inputs())
        if self._step.variant in self._idle:
            self._written, self._traced, self._stepper, self._addresses = self._idle.pop(self._step.variant)
        else:
            (self._traced, self._stepper), self._addresses = self._planned(), None
        self._state = self._start if self._addresses is None else self._stepper.placed(self._start)

    def _with_inputs(self, state: State) -> State:
        pairs = enumerate(zip(state[self._count :], self._step.inputs(), strict=True))
        return *state[: self._count], *(new if at in self._step.changed else old for at, (old, new) in pairs)

    def _planned(self) -> tuple[Traced, Stepper]:
        """A state that the step promotes, from integers to floats or from sparse to dense, starts so."""
        for _ in range(_MOST_RETRACES + 2 * len(self._start)):
            traced = self._step.trace(self._start)
            pairs = list(zip(self._start, traced.after, strict=True))
            if narrowed := [at for at, (old, new) in enumerate(pairs) if _narrows(old.dtype, new.dtype)]:
                self._narrow(traced, narrowed[0])
                continue
            if any(old.dtype != new.dtype for old, new in pairs):
                self._start = tuple(old.astype(np.result_type(old.dtype, new.dtype)) for old, new in pairs)
                if any(old.dtype != new.dtype for (old, _), new in zip(pairs, self._start, strict=True)):
                    continue
                traced = traced._replace(after=tuple(new.astype(old.dtype) for old, new in pairs), lifter=None)
                traced = traced._replace(
                    graph=traced.graph.merge(*(array.dask for array in traced.after), traced.graph)
                )
            self._written, traced = traced, with_constants_computed(traced)
            stepper = Stepper(traced, self._start, self._machine(), settings())
            if not any(
                filled := [is_sparse(meta_of(array)) and stepper.is_dense(n) for n, array in enumerate(self._start)]
            ):
                return traced, stepper
            self._start = tuple(
                densified(array) if fills else array for array, fills in zip(self._start, filled, strict=True)
            )
        raise TypeError("The step changes the dtypes of its state again and again")

    def _narrow(self, traced: Traced, at: int) -> None:
        """An item that the step does not read only holds a place."""
        old, new = self._start[at], traced.after[at].dtype
        if varying(traced.graph, [traced.before[at].name]).intersection(array.name for array in traced.after):
            raise TypeError(f"The step turns item {at} of the state from {old.dtype} into {new}. Start it as {new}.")
        self._start = (*self._start[:at], old.astype(new), *self._start[at + 1 :])

    def _resume(self, checkpoint: Checkpoint) -> None:
        if not isinstance(checkpoint, FitCheckpoint):
            checkpoint.contents, checkpoint.step = self._identity()
        if not (saved := checkpoint.read([array.shape for array in self._start])):
            return
        self._state, self.iteration, self.notes = self._restored(saved), saved.iteration, saved.notes
        self._has_run = False
        if saved.is_certain:
            self._resumed = saved._replace(state=[])
            return
        # An older format or another release of Dask may be why. Only the way from the start can tell.
        checkpoint.check(saved, sketch(self._advanced()))
        expected, state = sketch(self._state), self._stepper.placed(self._start)
        self._state = self._snapshot(self._repeated(state, 0))
        if not is_same(expected, sketch(self._state)):
            raise checkpoint.foreign(f"{saved.iteration} iterations of this one lead to another state")

    def _identity(self) -> tuple[dict[str, str], str]:
        """Digests of the first state and of the data among the arguments, and one of the step with all it reads."""
        graph, on_cluster = self._traced.graph, self._client is not None
        data = []
        for name, layer in graph.layers.items():
            if (facts := declaration(layer)) and is_data(graph, name, on_cluster):
                meta = np.empty((0,) * len(facts["shape"]), facts["dtype"])
                if meta.dtype.kind in "biufc" and not np.isnan(facts["shape"]).any():
                    data.append(of_layer(MaterializedLayer(layer.mapping), name, facts["chunks"], meta))
        known = dict(zip((array.name for array in data), contents_of(data), strict=True))
        with allowing_arrays(self._start):
            contents = {"the first state": digest(contents_of(self._start))}
        for at, value in enumerate(self._step.arguments()):
            if isinstance(value, Array) and value.name in known:
                contents[f"args[{at}]"] = known[value.name]
        results = [array.name for array in self._traced.after]
        return contents, fingerprint(graph, results, known | self._traced.state_names())

    def _restored(self, saved: Saved) -> State:
        """The saved state, as dense and with the dtypes that the step was planned for."""
        state = []
        for array, like in zip(map(asarray, saved.state), self._start, strict=True):
            fills = is_sparse(meta_of(array)) and not is_sparse(meta_of(like))
            state.append((densified(array) if fills else array).astype(like.dtype, copy=False))
        return tuple(state)

    def _machine(self) -> Machine:
        return current_machine(settings())

    def _surviving_losses(self) -> tuple[State, State]:
        """Advances the loop, and starts again after a loss of workers. Dask itself makes up for one lost worker. After
        more, the loop goes back to its checkpoint, or its start."""
        for _ in range(_MOST_LOSSES):
            try:
                return self._advanced_and_saved()
            except LostStateError as error:
                error.__traceback__ = None  # the client keeps the error, and through it would keep every array
                recount(self._client)
                self._addresses, self._state = None, ()
            except CancelledError:
                if self._client is None or self._client.status != "running":
                    raise
                self._after_restart()
        return self._advanced_and_saved()

    def _advanced_and_saved(self) -> tuple[State, State]:
        """The next state, and what the caller gets for it. Each read of a state may find the workers gone."""
        state = self._advanced()
        items = state[: self._count]
        if self._checkpoint and self._resumed:
            self._checkpoint.check(self._resumed, sketch(items))
            self._resumed = None
        elif self._checkpoint and self.iteration and not self.iteration % self._every:
            self._checkpoint.write(Saved(self.iteration, list(self._state[: self._count]), sketch(items), self.notes))
        return state, tuple(map(_as_given, items))

    def _after_restart(self) -> None:
        """Makes again what the cluster held. The data that the user had persisted cannot be."""
        recount(self._client)
        self._addresses, self._state, self._replicas = None, (), ()
        is_saved = self._checkpoint is not None and self._checkpoint.is_as_left()
        needed = [*self._written.after, *(() if is_saved else self._start)]
        if any(future.cancelled() for future in futures_of(needed)):
            advice = "run it again: it goes on from its checkpoint" if is_saved else "run it again from the start"
            raise RuntimeError(
                "The loop cannot go on: the cluster was restarted, or its work was cancelled, and the persisted "
                f"arrays that the loop reads are gone. Load them again, and {advice}."
            ) from None
        self._traced = with_constants_computed(self._written)
        self._stepper = Stepper(self._traced, self._start, self._machine(), self._stepper.settings)

    def _advanced(self) -> State:
        """The next state. A plan that cannot be right for these values gives way to one with the error's remedy."""
        while True:
            try:
                return self._stepped()
            except AccuracyError as error:
                if (remedied := self._stepper.settings._replace(**error.remedy)) == self._stepper.settings:
                    raise
                error.__traceback__ = None  # as in `with_remedies`
            self._stepper.release()
            self._stepper, self._addresses = Stepper(self._traced, self._start, self._stepper.machine, remedied), None

    def _stepped(self) -> State:
        addresses = worker_addresses(self._client)
        if addresses != self._addresses:
            self._settle(addresses)
        elif not self.iteration % SNAPSHOT_EVERY:
            self._state = self._snapshot(self._state)
        return self._stepper.advance(self._state)

    def _settle(self, addresses: Addresses) -> None:
        """Puts the loop on these workers. With fewer workers the tasks stay the same, and so does every digit."""
        if (machine := self._machine()).threads > self._stepper.machine.threads:
            self._stepper = Stepper(self._traced, self._start, machine, self._stepper.settings)
        self._stepper.settle(addresses)
        self._addresses, state, reached = addresses, self._state, self.iteration
        if not state and self._has_varied:
            raise RuntimeError(
                "The loop cannot go on: its state was lost with the workers, and its step has changed between "
                "iterations, so that they cannot be repeated. Start it again from a state that you have saved."
            )
        if not state:
            state, reached = self._start, 0
            shapes = [array.shape for array in state]
            if self._checkpoint and self._checkpoint.is_as_left() and (saved := self._checkpoint.read(shapes)):
                state, reached = self._restored(saved), saved.iteration
        state = self._repeated(self._stepper.placed(state), reached)
        self._state = self._snapshot(state) if self.iteration else state

    def _repeated(self, state: State, reached: int) -> State:
        """The present state, from that of the iteration `reached`."""
        for count in range(reached, self.iteration):
            state = self._stepper.advance(state if (count + 1) % SNAPSHOT_EVERY else self._snapshot(state))
        return state

    def _snapshot(self, state: State) -> State:
        if not self._addresses:
            return state
        try:
            self._replicas = snapshot(state, self._stepper.shardings(state), self._addresses)
        except LostStateError as error:  # a worker has just gone, and Dask is still making its chunks again
            error.__traceback__ = None
            self._replicas = snapshot(kept(state), self._stepper.shardings(state), self._addresses)
        return self._replicas[: len(state)]
