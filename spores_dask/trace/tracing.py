"""Runs a function on tracers, and keeps all that is needed to answer later calls without it."""

import inspect
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from dask.array.core import Array
from dask.base import is_dask_collection
from dask.highlevelgraph import HighLevelGraph

from ..compat.dask_internals import snapshot
from ..compat.tracers import literals
from ..config import suspended
from ..exceptions import OptimizerWarning, TracingError
from ..execute.placeholders import placeholder, refuse, with_placeholders_apart, without_values
from .arguments import NUMBERS, Invocation, Unchanging, holds_arguments, is_argument, is_array, is_in_memory
from .checks import STALE_USE, guarded, is_stale
from .fingerprints import fingerprint, layers_of
from .influences import Influences
from .numpy.arrays import tracer
from .numpy.scalars import Number, as_array, is_integer, without_numbers
from .outside import Outside
from .reach import Reach, reach_of
from .recording import MOST_CELLS, Recording
from .trees import Structure, fixed_parts, flatten, mapped, unflatten

is_tracing = ContextVar("spores_tracing", default=False)
KEPT_TRACES = 32  # for each function, and as many plans for each trace
TO_DASK = {"asarray", "asanyarray"}  # Dask's, which a tracer cannot notice
AMBIGUOUS = "counts on NumPy's ways with an array that `asarray` may have made a Dask array"
TYPE_TEST = "tests an array's type in a way that no tracer can answer"


class Trace(NamedTuple):
    fixed: frozenset[int]  # the leaves whose values it holds for
    outside: list[Outside] | None  # None if the next run may differ whatever stays the same
    recording: Recording
    inputs: dict[str, int]  # the slot of each placeholder in the graph
    graph: HighLevelGraph
    structure: Structure  # of the result
    results: list[Any]  # its leaves
    executables: LRUCache  # one for each kind of data and machine
    foreign: dict[str, str]  # the layers of the Dask arrays that it found outside

    def fingerprint(self) -> str:
        names = [result.name for result in self.results if isinstance(result, Array)]
        return fingerprint(self.graph, names, self.foreign | {name: f"slot {at}" for name, at in self.inputs.items()})

    def still_holds(self) -> bool:
        return self.outside is not None and not any(watched.has_changed() for watched in self.outside)


def trace(call: Invocation, fixed: frozenset[int]) -> Trace | None:
    """Runs the function until the numbers whose values it needs are known. None if it has to run at each call."""
    numbers = {at for at, leaf in enumerate(call.leaves) if type(leaf) in NUMBERS}
    integers, as_arrays = {at for at in numbers if is_integer(type(call.leaves[at]))}, set[int]()
    in_memory = list(filter(is_in_memory, call.given))
    while True:
        influences, recording = Influences(_reach(call)), Recording(len(call.leaves))
        outside = influences.outside
        recording.has_converted = bool(outside.reach.names & TO_DASK)
        # What a run takes from an iterator cannot be put back.
        if outside.has_iterator or _asks_type(call, outside.reach):
            fixed |= numbers
        try:
            made = _run(call, fixed, as_arrays, influences, recording)
            if not recording.needed and not recording.objection():
                return made
        except Exception as error:
            influences.restore()
            lacking = error.obj if isinstance(error, AttributeError) and hasattr(Array, error.name or "") else None
            if type(lacking) is Number and lacking.sources.keys() - as_arrays:
                as_arrays.update(lacking.sources)  # as in `n.astype(float)`
            elif not recording.needed and not recording.has_branched and numbers - fixed:
                fixed |= (integers - fixed) or numbers  # a library may reject a tracer without asking for its value
            elif not recording.needed:
                is_refused = in_memory and not isinstance(error, TracingError) and _is_refusal(error)
                doubt = recording.objection() or (f"does what Dask refuses ({error})" if is_refused else "")
                if not doubt or recording.has_branched or (recording.is_for_dask() and not recording.doubt):
                    raise
                _check_as_written(doubt, recording, in_memory, outside)
                return None
        else:
            influences.restore()
            if not recording.needed:
                _check_as_written(recording.objection(), recording, in_memory, outside)
                return None
        fixed |= recording.needed


def _run(
    call: Invocation, fixed: frozenset[int], as_arrays: set[int], influences: Influences, recording: Recording
) -> Trace:
    tracers, slots = [], {}
    for at, (given, leaf) in enumerate(zip(call.given, call.leaves, strict=True)):
        if type(leaf) in NUMBERS:
            number = Number(recording, at, leaf, {at: type(leaf)})
            tracers.append(leaf if at in fixed else as_array(number) if at in as_arrays else number)
        else:
            array, kind = placeholder(leaf), np.ndarray if type(given) in (Unchanging, np.memmap) else type(given)
            tracers.append(array if isinstance(given, Array) else tracer(array, recording, kind))
            note_subclass(kind, recording)
            slots[array.name] = at
    args, kwargs = arguments = unflatten(call.structure, tracers)
    foreign = layers_of(influences.reach.objects.values())
    before, token = _contents(arguments), is_tracing.set(True)
    try:
        with suspended(), without_values(slots), influences.observing():
            results, structure = _results(call.f(*args, **kwargs))
        graphs = (result.dask for result in results if isinstance(result, Array))
        graph = guarded(without_numbers(with_placeholders_apart(HighLevelGraph.merge(*graphs))))
    finally:
        is_tracing.reset(token)
        recording.is_open = False
    if recording.has_branched:  # and the function caught the error
        refuse()
    slots |= {array.name: slot for slot, array in recording.casts.values()}
    reach, watched = influences.reach, influences.watched()
    has_changed = watched is None and influences.outside.has_changed()
    returned = Reach(fixed_parts(structure), reach.home, is_reflective=True)  # every call returns these very objects
    if _contents(arguments) != before or (has_changed and _shares_memory(reach, call.given)):
        recording.doubt = "changes an argument"
    elif _holds_tracers(returned, slots) or (has_changed and _holds_tracers(_reach(call), slots)):
        recording.doubt = "stores a traced value in an object, a global or a closure"
    elif is_stale(graph):
        recording.doubt = STALE_USE
    elif recording.assumes_numpy and recording.has_converted:
        recording.doubt = "changes an array in place that `asarray` may have made a Dask array"
    elif recording.is_ambiguous and recording.largest <= MOST_CELLS:
        recording.difference = AMBIGUOUS
    elif any(map(is_in_memory, call.given)) and asks_for_dask(reach, _parameters(call)):
        recording.difference = TYPE_TEST
    inputs = {name: slot for name, slot in slots.items() if name in graph.layers}
    watched = watched and [*watched, Outside(returned)]
    return Trace(fixed, watched, recording, inputs, graph, structure, results, LRUCache(KEPT_TRACES), foreign)


def note_subclass(kind: type, recording: Recording) -> None:
    """A subclass of NumPy's array that we do not know may give any operation another meaning."""
    if issubclass(kind, np.ndarray) and kind not in (np.ndarray, np.matrix, np.ma.MaskedArray):
        recording.difference = f"is given a {kind.__name__}, which may differ from a NumPy array"


def _check_as_written(doubt: str, recording: Recording, in_memory: list[Any], outside: Outside) -> None:
    """Warns or raises before a function runs as written. On Dask arrays the plain function is lazy too. On others it
    computes at once, and could exhaust memory."""
    cause = f"A function under spores_dask.function {doubt}, which a trace cannot repeat."
    if outside.has_iterator:
        raise TracingError(f"{cause} Nor can it be run again, since it reads an iterator.")
    most = max([MOST_CELLS, *(leaf.size for leaf in in_memory if isinstance(leaf, np.ndarray))])
    if recording.largest > most and (recording.doubt or not recording.has_converted):
        raise TracingError(f"{cause} As written, it would build a dense array of {recording.largest:,} cells.")
    if in_memory:
        warnings.warn(f"{cause} It runs as written at every call.", OptimizerWarning, stacklevel=6)


def _is_refusal(error: Exception) -> bool:
    """Whether Dask may have refused what NumPy and SciPy can do."""
    return isinstance(error, TypeError | AttributeError | NotImplementedError) or "dask" in str(error).lower()


def _results(result: Any) -> tuple[list[Any], Structure]:
    result = mapped(lambda item: list(item) if isinstance(item, Iterator) else item, result)
    leaves, structure = flatten(result, lambda item: type(item) is Number or is_array(item) or is_dask_collection(item))
    if not all(type(leaf) is Number or is_array(leaf) for leaf in leaves):
        raise TypeError("a traced function may return Dask arrays and constants, but no other Dask collections")
    leaves = [as_array(leaf) if type(leaf) is Number else leaf for leaf in leaves]
    return [snapshot(leaf) if isinstance(leaf, Array) else leaf for leaf in leaves], structure


def _reach(call: Invocation) -> Reach:
    return reach_of(call.f, fixed_parts(call.structure))


def _asks_type(call: Invocation, reach: Reach) -> bool:
    """Whether a number may be passed to `type`, which no tracer can deceive."""
    given = _parameters(call)
    return any(type(given[name]) in NUMBERS if name in given else name != "self" for name in reach.typed)


def _parameters(call: Invocation) -> dict[str, Any]:
    try:
        return dict(inspect.signature(call.f).bind(*call.args, **call.kwargs).arguments)
    except (TypeError, ValueError):  # there is no signature, or the call itself will raise
        return {}


def asks_for_dask(reach: Reach, given: dict[str, Any]) -> bool:
    """Whether the code may use `type(x)` or `isinstance(x, da.Array)`, which never ask `x`. `given` has its
    parameters."""
    names_array = "isinstance" in reach.names and ("Array" in reach.names or id(Array) in reach.objects)
    is_typed = any(is_array(given[name]) if name in given else name != "self" for name in reach.typed)
    return names_array or is_typed or "is_dask_collection" in reach.names


def _holds_tracers(reach: Reach, slots: dict[str, int]) -> bool:
    graphs = [with_placeholders_apart(value.dask) for value in reach.objects.values() if isinstance(value, Array)]
    values = [
        *reach.objects.values(),
        *(x for graph in graphs for layer in graph.layers.values() for x in literals(layer)),
    ]
    return Number in map(type, values) or any(slots.keys() & graph.layers.keys() for graph in graphs)


def _shares_memory(reach: Reach, given: list[Any]) -> bool:
    arrays = [
        [value for value in values if isinstance(value, np.ndarray)] for values in (reach.objects.values(), given)
    ]
    return any(np.may_share_memory(a, b) for a in arrays[0] for b in arrays[1])


def _contents(arguments: Any) -> tuple[list[Any], Structure]:
    """Differs after any assignment into the arguments."""
    leaves, structure = flatten(arguments, lambda item: type(item) is Number or is_argument(item), holds_arguments)
    return [leaf.name if isinstance(leaf, Array) else id(leaf) for leaf in leaves], structure
