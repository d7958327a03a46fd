"""Finds the trace and the plan for a call, and binds its arguments to them."""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

from cachetools import LRUCache
from dask.array.core import Array

from ..api.compute import optimize
from ..api.rewriting import Rewriting
from ..compat.dask_internals import check_back_end
from ..config import Settings, settings
from ..cost.machine import Machine, current_machine
from ..ir.inputs import Input
from .arguments import bound, description, holds_arguments, is_argument, is_array, is_worth_fusing, prepared
from .replay import Replay
from .trace import Call, SideEffectError, Trace, is_tracing, trace
from .trees import flatten, value_key

KEPT_TRACES = 32  # for each function, and as many plans for each trace


def function(f: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function of arrays and numbers, so that it returns optimized lazy arrays.

    Their values are what `f` gives, or the call raises `TracingError`. `f` runs once for each signature: the
    shapes, chunks and dtypes of its arrays, the types of its numbers, and the values of its other arguments.
    It sees every array as a Dask array, and may not branch on the value of an array or a float. A number whose
    value it needs, as an axis or for `math.sqrt`, joins the signature. It runs again when a global, a closure
    or an attribute that it reads has changed. Draws from `dask.array.random`, the clock and files are frozen.
    """
    if not callable(f):
        raise TypeError(f"function decorates a callable, but was given {type(f).__name__}")
    traced = _Traced(f)

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        return f(*args, **kwargs) if is_tracing.get() else traced.call(args, kwargs)

    return call


class _Plans:
    """A trace, with a plan for each kind of data and machine that it has met."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.replays: LRUCache[Hashable, Replay] = LRUCache(KEPT_TRACES)

    def replay(self, known: tuple[Input | None, ...], current: Settings, machine: Machine) -> Replay:
        if (replay := self.replays.get((known, current, machine))) is not None:
            return replay
        names, outputs = list(self.trace.inputs), self.trace.outputs
        stats = {name: leaf for name, leaf in zip(names, known, strict=True) if leaf is not None}
        always = current._replace(dense="always")
        rewriting = Rewriting(self.trace.graph, [array.name for array in outputs], always, machine, known=stats)
        return self.replays.setdefault((known, current, machine), Replay(rewriting, outputs, names))


class _Traced:
    def __init__(self, f: Callable[..., Any]) -> None:
        self.f = f
        self.plans: LRUCache[Hashable, _Plans | None] = LRUCache(KEPT_TRACES)  # None if the function runs at each call
        self.fixed: LRUCache[Hashable, frozenset[int]] = LRUCache(KEPT_TRACES)  # by the structure of the arguments
        self.lock = threading.RLock()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        check_back_end()
        given, structure = flatten((args, kwargs), is_argument, holds_arguments)
        if not any(map(is_worth_fusing, given)):
            call = Call(self.f, args, kwargs, structure, given, list(map(prepared, given)))
            current = settings()
            machine = current_machine(current)
            with self.lock:
                if (found := self._find(call)) is not None:
                    plans, values = found
                    inputs = [bound(values[slot]) for slot in plans.trace.inputs.values()]
                    replay = plans.replay(tuple([own.statistics for own in inputs]), current, machine)
            if found is not None:
                return plans.trace.result(replay.bind([(own.name, own.graph) for own in inputs]))
        return optimize(self.f(*args, **kwargs))[0]

    def _find(self, call: Call) -> tuple[_Plans, Any] | None:
        """The plans that hold for the call and the values of their slots, or None if it cannot be traced."""
        fixed = self.fixed.get(call.structure, frozenset())
        signature = _signature(call, fixed)
        if (plans := self.plans.get(signature)) is None:
            if signature in self.plans:
                return None
        elif (
            not plans.trace.outside.has_changed() and (values := plans.trace.arithmetic.repeat(call.leaves)) is not None
        ):
            return plans, values
        try:
            plans = _Plans(trace(call, fixed))
        except SideEffectError:
            # On Dask arrays the plain function is lazy too. On others it could build a huge matrix.
            if any(is_array(leaf) and not isinstance(leaf, Array) for leaf in call.given):
                raise
            self.plans[signature] = None
            return None
        self.fixed[call.structure] = plans.trace.fixed
        self.plans[_signature(call, plans.trace.fixed)] = plans
        return plans, plans.trace.arithmetic.repeat(call.leaves)


def _signature(call: Call, fixed: frozenset[int]) -> Hashable:
    values = tuple([(at, value_key(call.leaves[at])) for at in sorted(fixed)])
    return call.structure, tuple(map(type, call.given)), tuple(map(description, call.leaves)), values
