"""A loop's step with its arguments: traces it, and notices when that trace no longer stands for it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph

from ..api.compute import optimize
from ..compat.dask_internals import meta_of, redeclare, snapshot
from ..config import suspended
from ..exceptions import TracingError
from ..execute.constants import Traced, varying
from ..execute.placeholders import placeholder, with_placeholders_apart, without_values
from ..io.arrays import asarray
from ..runtime.chunks import is_sparse
from .arguments import is_array, is_in_memory
from .checks import changed_error, checked, objection_error, runs_users_code
from .contents import contents_of
from .fingerprints import fingerprint, layers_of
from .influences import Influences
from .numpy.agreement import kind_of, leaves
from .numpy.arrays import Tracer, tracer
from .outside import Outside
from .reach import Reach, reach_of
from .recording import Recording
from .tracing import AMBIGUOUS, TO_DASK, TYPE_TEST, asks_for_dask, is_tracing, note_subclass
from .trees import mapped

_SUBJECT = "The step of spores_dask.iterate"
_MATRICES = np.matrix, scipy.sparse.spmatrix  # for which `*` is a matrix product


class _DaskStateError(Exception):
    """Raised when the step has to be traced again, with more of its state as Dask arrays."""


class LoopStep:
    """The function `f` of a loop, with its first `state` and its further `args` as the user gave them."""

    def __init__(self, f: Callable[..., Any], state: Sequence[Any], args: Sequence[Any]) -> None:
        self.f, self._args = f, args
        self._kinds = [Array if isinstance(item, Array) else _kind(item) for item in state]  # in the plain loop
        self._in_memory = list(filter(is_in_memory, leaves(tuple(args))))
        self._copies = {id(value): asarray(value) for value in self._in_memory}
        lazy = [value for value in leaves(tuple(args)) if isinstance(value, Array)]
        self._sized = {array.name: snapshot(sized(asarray(array))) for array in lazy}  # by the name that each had
        self._arrays = Outside(Reach(self._in_memory, ""))
        self._influences: Influences | None = None  # of the last run
        self._watched: list[Outside] = []
        self._is_run_fresh = False  # may the last run stand for the next iteration, if nothing has changed?
        self._is_repeatable = False  # may it stand for every one?
        self._state: Sequence[Array] = ()
        self._fingerprint = ""

    def arguments(self) -> tuple[Any, ...]:
        """The arguments, with Dask arrays for all arrays."""
        return mapped(self._as_dask, tuple(self._args))

    def trace(self, state: Sequence[Array]) -> Traced:
        """The trace for the first iteration. What an earlier one did is undone."""
        while True:
            if self._influences:
                if self._influences.outside.has_iterator:
                    raise changed_error(_SUBJECT)
                self._influences.restore()
            try:
                traced, self._fingerprint = self._run(state)
            except _DaskStateError:
                continue
            self._state, self._is_run_fresh = state, True
            self._watch()
            return traced

    def check(self) -> None:
        """Raises unless the trace is what the step would compute now. It is called before each iteration."""
        if self._arrays.has_changed():  # which may only be SciPy, as it sorts indices
            copies = [self._copies[id(value)] for value in self._in_memory]
            if contents_of(copies) != contents_of(list(map(asarray, self._in_memory))):
                raise changed_error(_SUBJECT)
            self._arrays = Outside(Reach(self._in_memory, ""))
        may_stand, self._is_run_fresh = self._is_repeatable or self._is_run_fresh, False
        if may_stand and not any(outside.has_changed() for outside in self._watched):
            return
        self._is_repeatable = False
        if self._run(self._state)[1] != self._fingerprint:
            raise changed_error(_SUBJECT)
        self._watch()

    def _watch(self) -> None:
        assert self._influences is not None
        watched = self._influences.watched()
        self._is_repeatable, self._watched = watched is not None, watched or [Outside(self._reach())]

    def _reach(self) -> Reach:
        return reach_of(self.f, [self._args], ignored=self._in_memory)

    def _as_dask(self, value: Any) -> Any:
        if isinstance(value, Array):
            return self._sized[value.name] if value.name in self._sized else sized(asarray(value))
        if not is_array(value):
            return value
        return self._copies[id(value)] if id(value) in self._copies else asarray(value)

    def _run(self, state: Sequence[Array]) -> tuple[Traced, str]:
        """The trace and its fingerprint."""
        influences = self._influences = Influences(reach := self._reach())
        recording = Recording(0, has_converted=bool(reach.names & TO_DASK))
        outer = layers_of([*reach.objects.values(), *self._copies.values(), *self._sized.values()])

        def as_tracer(array: Array, kind: type) -> Array:
            if kind is Array or influences.is_ours:
                return snapshot(array)
            note_subclass(kind, recording)
            return tracer(array, recording, kind)

        def argument(value: Any) -> Any:
            if not is_array(value):
                return value
            return as_tracer(self._as_dask(value), Array if isinstance(value, Array) else _kind(value))

        before = tuple(map(placeholder, state))
        given = [as_tracer(array, _promoted(kind, array)) for array, kind in zip(before, self._kinds, strict=True)]
        arguments = mapped(argument, tuple(self._args))
        unchanged, token = _identities(arguments), is_tracing.set(True)
        try:
            with suspended(), without_values(array.name for array in before), influences.observing():
                made = self.f(*given, *arguments)
        except Exception as error:
            if recording.objection() and not isinstance(error, TracingError):
                raise objection_error(_SUBJECT, recording.objection()) from error
            raise
        finally:
            is_tracing.reset(token)
        made = made if isinstance(made, tuple | list) else (made,)
        after = _next_state(state, made)
        if _identities(arguments) != unchanged:
            recording.doubt = "changes an argument"
        if recording.is_ambiguous:
            recording.difference = AMBIGUOUS
        if any(isinstance(value, Tracer) for value in (*given, *leaves(arguments))) and asks_for_dask(reach, {}):
            recording.difference = TYPE_TEST
        if recording.objection():
            self._give_as_dask([type(item) is Array for item in made])
        recording.doubt = recording.doubt or _later_difference(before, given, made, leaves(arguments))
        graph = with_placeholders_apart(HighLevelGraph.merge(*(array.dask for array in (*after, *before))))
        graph = checked(graph, recording, _SUBJECT)
        if influences.is_ours:
            return Traced(graph, before, after), ""
        if influences.may_draw():
            constant = graph.layers.keys() - outer.keys() - varying(graph, [array.name for array in before])
            if any(runs_users_code(graph.layers[name]) for name in constant):
                raise TracingError(
                    f"{_SUBJECT} may draw random numbers in a task that does not depend on the state, and would run "
                    "only once. Make that array outside the step."
                )
        traced = Traced(graph, before, after)
        return traced, fingerprint(graph, [array.name for array in after], outer | traced.state_names())

    def _give_as_dask(self, is_lazy: Sequence[bool]) -> None:
        """An item that meets a Dask array is one from the second iteration on, also in the plain loop."""
        pairs = zip(self._kinds, is_lazy, strict=True)
        kinds = [Array if lazy and not issubclass(kind, _MATRICES) else kind for kind, lazy in pairs]
        if kinds != self._kinds and not self._fingerprint:
            self._kinds = kinds
            raise _DaskStateError


def _kind(value: Any) -> type:
    if not is_array(value):
        return np.generic
    return np.ndarray if type(value) is np.memmap else type(value)


def _promoted(kind: type, array: Array) -> type:
    """The type of an item that started as `kind`, now that the loop holds it as this array."""
    if kind is np.generic:
        return array.dtype.type
    if kind is Array or issubclass(kind, np.ndarray) or is_sparse(meta_of(array)):
        return kind
    return np.matrix if issubclass(kind, _MATRICES) else np.ndarray


def _identities(arguments: Any) -> list[Any]:
    """What differs after any assignment into the arguments."""
    return [value.name if isinstance(value, Array) else id(value) for value in leaves(arguments)]


def _next_state(state: Sequence[Array], made: Sequence[Any]) -> tuple[Array, ...]:
    if len(made) != len(state):
        raise ValueError(f"The step has to return the next state, of {len(state)} arrays, but returned {len(made)}")
    after = tuple(snapshot(item) if isinstance(item, Array) else as_state(item, at) for at, item in enumerate(made))
    for at, (old, new) in enumerate(zip(state, after, strict=True)):
        if old.shape != new.shape:
            raise ValueError(f"The step turns item {at} of the state from shape {old.shape} into {new.shape}")
        redeclare(new)
    return after


def _later_difference(
    before: Sequence[Array], given: Sequence[Array], made: Sequence[Any], arguments: Sequence[Any]
) -> str:
    """Why the plain step would go another way on the state that it returns than on the first, if so."""
    for at, (source, old, new) in enumerate(zip(before, given, made, strict=True)):
        if not (isinstance(old, Tracer) and isinstance(new, Tracer)):
            continue
        if kind_of(new) is not Array and issubclass(kind_of(old), _MATRICES) != issubclass(kind_of(new), _MATRICES):
            return f"turns item {at} of the state from {kind_of(old).__name__} into {kind_of(new).__name__}"
        others = [*made[:at], *made[at + 1 :], *arguments]
        if old.name != source.name and any(id(other) in new.sharers for other in others):
            return f"changes item {at} of the state in place, and returns it in the memory of another array"
    return ""


def as_state(value: Any, at: int) -> Array:
    if not (is_array(value) or isinstance(value, int | float | complex | np.number | np.bool_)):
        raise TypeError(f"A state is a tuple of arrays and numbers, but its item {at} is {type(value).__name__}")
    return optimize(sized(asarray(value)))[0]


def sized(array: Array) -> Array:
    return snapshot(array).compute_chunk_sizes() if np.isnan(array.shape).any() else array
