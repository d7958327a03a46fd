"""Finds the trace and the plan for a call, and binds its arguments to them."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from cachetools import LRUCache
from dask.array.core import Array

from ..api.compute import optimize
from ..compat.dask_internals import check_back_end, meta_of
from ..config import settings
from ..execute.executable import Executable
from ..execute.rewriting import Rewriting
from ..io.arrays import asarray
from ..ir.inputs import Input
from ..lower.passes import REPEATED
from ..plan.machine import current_machine
from ..runtime.chunks import is_sparse
from .arguments import (
    Invocation,
    bound,
    holds_arguments,
    is_argument,
    is_copied_once,
    is_in_memory,
    is_worth_fusing,
    prepared,
)
from .checks import changed_error
from .tracing import KEPT_TRACES, Trace, is_tracing, trace
from .trees import flatten, unflatten


def function(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function of arrays and numbers, so that it returns optimized lazy arrays.

    Their values are what `f` gives, or the call raises `TracingError`. `f` runs once for each signature: the
    shapes, chunks and dtypes of its arrays, the types of its numbers, and the values of its other arguments.
    It may not branch on the value of an array or a float. A number whose value it needs, as an axis or for
    `math.sqrt`, joins the signature. It runs again when a global, a closure or an attribute that it reads has
    changed, and at every call if it draws random numbers or reads the clock or a file. NumPy and SciPy arguments keep
    their own meaning, unless `f` does to them what only Dask can. If it does what a trace cannot repeat, such as
    changing an argument, it runs as written at every call.
    """
    if not callable(f):
        raise TypeError(f"function decorates a callable, but was given {type(f).__name__}")
    return _decorated(f, _Traced(f))


def steady(f: Callable[..., Any], subject: str) -> Callable[..., Any]:
    """Decorates as `function` does, for a caller that needs `f` to stay one function of its arguments.

    A call raises `TracingError`, which begins with `subject`, if `f` would now compute something else than before.
    """
    return _decorated(f, _Traced(f, subject))


def _decorated(f: Callable[..., Any], traced: "_Traced") -> Callable[..., Any]:
    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_tracing.get() or not settings().optimize:
            return f(*args, **kwargs)
        return traced.call(args, kwargs)

    return call


class _Traced:
    """The traces of one function.

    The lock guards the caches alone. Tracing and planning may wait for a cluster, whose tasks may call the function.
    """

    def __init__(self, f: Callable[..., Any], subject: str = "") -> None:
        self.subject, self.fingerprints = subject, dict[Hashable, str]()  # for `steady`
        self.f, self.lock = f, threading.RLock()
        self.traces: LRUCache[Hashable, Trace | None] = LRUCache(KEPT_TRACES)  # None if it runs as written
        self.fixed: LRUCache[Hashable, frozenset[int]] = LRUCache(KEPT_TRACES)  # by the structure of the arguments

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check_back_end()
        given, structure = flatten((args, kwargs), is_argument, holds_arguments)
        if any(map(is_worth_fusing, given)):
            return optimize(self.f(*args, **kwargs))[0]
        call = Invocation(self.f, args, kwargs, structure, given, list(map(prepared, given)))
        found, values = self._find(call)
        if found is None:
            leaves, structure = flatten(self.f(*args, **kwargs), _is_numeric_data)
            return optimize(unflatten(structure, list(map(asarray, leaves))))[0]
        if any(map(is_copied_once, given)) and any(map(_is_lazy_sparse, found.results)):
            # Its chunks may be views of an argument's. A change to them must not reach the results of other calls.
            values[: len(given)] = [asarray(x) if is_copied_once(x) else values[at] for at, x in enumerate(given)]
        inputs = [bound(values[slot]) for slot in found.inputs.values()]
        executable = self._executable(found, tuple([leaf for _, leaf in inputs]))
        lazy = iter(executable([argument for argument, _ in inputs]))
        # Arrays in memory are copied, since the caller may change them.
        return unflatten(found.structure, [next(lazy) if isinstance(x, Array) else x.copy() for x in found.results])

    def _find(self, call: Invocation) -> tuple[Trace | None, Any]:
        """The trace that holds for the call, and the values of its slots."""
        with self.lock:
            fixed = self.fixed.get(call.structure, frozenset())
            signature = call.signature(fixed)
            if (found := self.traces.get(signature)) is None and signature in self.traces:
                return None, None
        if found and found.still_holds() and (values := found.recording.repeat(call.leaves)) is not None:
            return found, values
        found = trace(call, fixed)
        if found and self.subject:
            now = found.fingerprint()
            if self.fingerprints.setdefault(call.signature(found.fixed), now) != now:
                raise changed_error(self.subject)
        with self.lock:
            if found:
                self.fixed[call.structure], signature = found.fixed, call.signature(found.fixed)
            self.traces[signature] = found
        return found, found and found.recording.repeat(call.leaves)

    def _executable(self, found: Trace, known: tuple[Input | None, ...]) -> Executable:
        """The trace's plan for this kind of data, and the present settings and machine."""
        key = known, (current := settings()), (machine := current_machine(current))
        with self.lock:
            executable = found.executables.get(key)
        if executable is None:
            outputs = [result for result in found.results if isinstance(result, Array)]
            stats = {name: leaf for name, leaf in zip(found.inputs, known, strict=True) if leaf is not None}
            always = current._replace(
                dense="always", kernels=REPEATED if current.kernels == "auto" else current.kernels
            )
            rewriting = Rewriting(found.graph, [array.name for array in outputs], always, machine, known=stats)
            executable = rewriting.executable(outputs, list(found.inputs))
            with self.lock:
                found.executables[key] = executable
        return executable


def _is_lazy_sparse(result: Any) -> bool:
    return isinstance(result, Array) and result.ndim > 0 and is_sparse(meta_of(result))


def _is_numeric_data(value: Any) -> bool:
    is_numpy_or_sparse = isinstance(value, np.generic) or is_in_memory(value)
    return is_numpy_or_sparse and value.dtype.kind in "biufc"
