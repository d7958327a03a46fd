"""`function`: builds and plans an expression once, then only binds new arguments to the plan."""

import functools
import itertools
import numbers
import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import Array
from dask.base import unpack_collections
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode

from .algebra.inputs import Input
from .api import optimize
from .compat.dask_internals import check_back_end, meta_of
from .config import Settings, settings
from .cost.machine import Machine, current_machine
from .hook import suspended
from .io.arrays import asarray
from .lift.graph import Survey
from .lift.layers import DTYPES, Layers, UnsupportedError
from .lift.placeholders import TracedInt, TracingError, depends_on_weakness, placeholder
from .lift.statistics import statistics
from .replay import Replay
from .rewrite import Rewriting
from .runtime.chunks import is_sparse

KEPT_TRACES = 32  # for each function, and as many plans for each trace
_tracing = ContextVar("spores_tracing", default=False)


class Unchanging(np.ndarray):
    """An argument that nothing will write to, and that need not be copied."""


def function(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function of arrays and scalars, so that it returns optimized lazy arrays.

    `f` runs once for each signature: the shapes, chunks and dtypes of its arrays, and the values of
    any other arguments than arrays and numbers. It sees every array and number as a Dask array, and
    may not branch on their values. An integer that it uses as an axis, an index or a count joins the
    signature, and so does a number that is compared with float32 or meets narrow integers. Variables
    that `f` takes from outside keep the values that they had when it ran.
    """
    if not callable(f):
        raise TypeError(f"function decorates a callable, but was given {type(f).__name__}")
    traced = _Traced(f)

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        return f(*args, **kwargs) if _tracing.get() else traced.call(args, kwargs)

    return call


class _Argument(NamedTuple):
    """An array or number, as one layer of a graph."""

    value: Any
    name: str
    graph: HighLevelGraph
    signature: tuple[Any, ...]


class _Trace:
    def __init__(self, outputs: list[Array], repack: Callable[[list[Array]], Any], inputs: list[Array]) -> None:
        self.outputs, self.repack, self.inputs = outputs, repack, inputs
        self.graph = HighLevelGraph.merge(*(array.dask for array in outputs))
        self.used = [at for at, array in enumerate(inputs) if array.name in self.graph.layers]
        self.replays: OrderedDict[Hashable, Replay] = OrderedDict()

    def replay(self, known: tuple[Input | None, ...], current: Settings, machine: Machine) -> Replay:
        names = [self.inputs[at].name for at in self.used]
        stats = {name: leaf for name, leaf in zip(names, known, strict=True) if leaf is not None}
        always = current._replace(dense="always")
        return Replay(
            Rewriting(self.graph, [a.name for a in self.outputs], always, machine, known=stats),
            self.outputs,
            names,
        )


class _Traced:
    def __init__(self, f: Callable[..., Any]) -> None:
        self.f = f
        self.traces: OrderedDict[Hashable, _Trace] = OrderedDict()
        self.static: set[int | str] = set()  # integer arguments whose values the function needs
        self.weak: set[int | str] = set()  # arguments whose Python numbers take on a narrow dtype
        self.lock = threading.RLock()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check_back_end()
        given: dict[int | str, Any] = {**dict(enumerate(args)), **dict(sorted(kwargs.items()))}
        if any(map(_is_worth_fusing, given.values())):
            return optimize(self.f(*args, **kwargs))[0]
        arguments: list[_Argument] = []
        signature = tuple((key, self._flatten(value, arguments, key)) for key, value in given.items())
        current = settings()
        machine = current_machine(current)
        with self.lock:
            if (trace := self.traces.get(signature)) is None:
                if (trace := self._trace(given, arguments)) is None:
                    return self.call(args, kwargs)
                _remember(self.traces, signature, trace)
            used = [arguments[at] for at in trace.used]
            key = tuple(map(_statistics, used)), current, machine
            if (replay := trace.replays.get(key)) is None:
                replay = _remember(trace.replays, key, trace.replay(*key))
        return trace.repack(replay.bind([(argument.name, argument.graph) for argument in used]))

    def _flatten(self, value: Any, arguments: list[_Argument], key: int | str) -> Hashable:
        """The value's part of the signature. Its arrays and numbers are added to `arguments`."""
        if type(value) in (tuple, list):
            return type(value), *(self._flatten(item, arguments, key) for item in value)
        if type(value) is dict:
            return dict, *((name, self._flatten(item, arguments, key)) for name, item in value.items())
        if self._is_traced(value, key):
            arguments.append(_argument(value))
            return arguments[-1].signature
        if not isinstance(value, Hashable):
            raise TypeError(
                f"argument {key!r} is a {type(value).__name__}, which is neither an array, a number nor hashable"
            )
        return type(value), value

    def _is_traced(self, value: Any, key: int | str) -> bool:
        if isinstance(value, bool) or (isinstance(value, numbers.Integral) and key in self.static):
            return False
        if type(value) in (int, float) and key in self.weak:
            return False
        return isinstance(value, Array | np.ndarray | float | int | np.number) or is_sparse(value)

    def _trace(self, given: dict[int | str, Any], arguments: list[_Argument]) -> _Trace | None:
        """None if the function turned out to need the value of a number."""
        inputs = [placeholder(argument.value) for argument in arguments]
        try:
            result = self._run(given, inputs)
        except Exception as error:
            # Dask rejects an array as an axis or a shape without asking it for an index.
            if not self._note_static(given, inputs, every=not isinstance(error, TracingError)):
                raise
            return None
        if self._note_static(given, inputs):
            return None
        outputs, repack = _unpack(result)
        weak = [type(argument.value) in (int, float) for argument in arguments]
        graph = HighLevelGraph.merge(*(array.dask for array in outputs))
        stand_ins = itertools.compress(self._by_key(given, inputs), weak)
        if narrowed := {key for key, number in stand_ins if depends_on_weakness(graph, number)}:
            self.weak |= narrowed
            return None
        if any(weak) and any(array.dtype.itemsize < 8 for array in inputs):
            # A Python number does not widen a float32 array, as its 0-d stand-in would.
            plain = [a.value if is_weak else array for a, array, is_weak in zip(arguments, inputs, weak, strict=True)]
            if len(narrow := _unpack(self._run(given, plain))[0]) == len(outputs):
                outputs = [array.astype(other.dtype) for array, other in zip(outputs, narrow, strict=True)]
        return _Trace(outputs, repack, inputs)

    def _note_static(self, given: dict[int | str, Any], inputs: list[Array], every: bool = False) -> bool:
        seen = self._by_key(given, inputs)
        needed = {key for key, array in seen if isinstance(array, TracedInt) and (array.needed or every)}
        self.static |= needed
        return bool(needed)

    def _by_key(self, given: dict[int | str, Any], inputs: list[Array]) -> list[tuple[int | str, Array]]:
        """Each input, with the argument that holds it."""
        seen: list[tuple[int | str, Array]] = []
        self._substitute(given, inputs, lambda *pair: seen.append(pair))
        return seen

    def _substitute(
        self, given: dict[int | str, Any], inputs: list[Any], see: Callable[..., Any]
    ) -> dict[int | str, Any]:
        remaining = iter(inputs)

        def swap(value: Any, key: int | str) -> Any:
            if type(value) in (tuple, list):
                return type(value)([swap(item, key) for item in value])
            if type(value) is dict:
                return {name: swap(item, key) for name, item in value.items()}
            if self._is_traced(value, key):
                value = next(remaining)
                see(key, value)
            return value

        return {key: swap(value, key) for key, value in given.items()}

    def _run(self, given: dict[int | str, Any], inputs: list[Any]) -> Any:
        swapped = self._substitute(given, inputs, lambda *_: None)
        token = _tracing.set(True)
        try:
            with suspended():
                args = [value for key, value in swapped.items() if isinstance(key, int)]
                return self.f(*args, **{key: value for key, value in swapped.items() if isinstance(key, str)})
        finally:
            _tracing.reset(token)


def _remember(cache: OrderedDict[Hashable, Any], key: Hashable, value: Any) -> Any:
    cache[key] = value
    if len(cache) > KEPT_TRACES:
        cache.popitem(last=False)
    return value


def _unpack(result: Any) -> tuple[list[Array], Callable[[list[Array]], Any]]:
    if isinstance(result, Array):
        return [result], lambda arrays: arrays[0]
    if type(result) is tuple and all(isinstance(item, Array) for item in result):
        return list(result), tuple
    found, repack = unpack_collections(result)
    if not all(isinstance(item, Array) for item in found):
        raise TypeError("a traced function may return Dask arrays and constants, but no other Dask collections")
    return found, lambda arrays: repack(arrays)[0]


def _is_worth_fusing(value: Any) -> bool:
    """A sparse or large expression, such as `X.T` or `U @ V.T`, must not be computed on its own first."""
    if type(value) in (tuple, list, dict):
        return any(map(_is_worth_fusing, value.values() if type(value) is dict else value))
    if not isinstance(value, Array) or not value.dask.dependencies.get(value.name) or value.name.startswith("spores-"):
        return False
    large = value.ndim > 1 and value.size > 1000 * max(value.shape)
    return (large or is_sparse(meta_of(value))) and value.name in Survey(value.dask, [value.name]).readings


def _argument(value: Any) -> _Argument:
    if is_sparse(value) or np.ma.isMaskedArray(value):
        value = asarray(value)
    if isinstance(value, Array):
        lazy = bool(value.dask.dependencies.get(value.name)) and not value.name.startswith("spores-")
        array = optimize(value)[0] if lazy else value
        return _Argument(array, array.name, array.dask, (array.chunks, array.dtype, type(meta_of(array))))
    # The result is lazy, and must not see later changes to the argument.
    chunk = np.asarray(value) if isinstance(value, Unchanging) else np.array(value)
    if chunk.dtype not in DTYPES and chunk.dtype.kind not in "fc":
        raise TypeError(f"an argument has dtype {chunk.dtype}, which is not numeric")
    name = f"spores-argument-{uuid.uuid4().hex if chunk.ndim else f'{chunk.dtype}-{chunk.tobytes().hex()}'}"
    key = (name, *[0] * chunk.ndim)
    graph = HighLevelGraph({name: MaterializedLayer({key: DataNode(key, chunk)})}, {name: set()})
    return _Argument(value, name, graph, (chunk.shape, chunk.dtype, type(value)))


def _statistics(argument: _Argument) -> Input | None:
    if isinstance(argument.value, Array):
        try:
            return statistics(Layers(argument.graph), argument.name)
        except UnsupportedError:
            return None
    shape, dtype, _ = argument.signature
    axes = tuple(axis for axis, n in enumerate(shape) if n != 1)
    return Input(tuple((shape[axis],) for axis in axes), axes, DTYPES.get(dtype, ""), None, "memory")
