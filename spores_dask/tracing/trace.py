"""Runs a function on stand-ins, and keeps all that is needed to answer later calls without it."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from dask.array.core import Array
from dask.base import is_dask_collection
from dask.highlevelgraph import HighLevelGraph

from ..api.enabled import suspended
from ..compat.dask_internals import snapshot
from ..exceptions import TracingError
from .arguments import NUMBERS, holds_arguments, is_argument, is_array
from .eager import OVERWRITTEN, Eager, eager, unsupported
from .intercepts import intercepted
from .outside import Outside
from .placeholders import placeholder, refuse, with_placeholders_apart
from .scalars import Arithmetic, Number, as_array, is_integer, sources_of
from .trees import Constant, Structure, fixed_parts, flatten, mapped, unflatten

is_tracing = ContextVar("spores_tracing", default=False)


class Call(NamedTuple):
    f: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    structure: Structure  # of `(args, kwargs)`
    given: list[Any]  # its leaves
    leaves: list[Any]  # the same, prepared


class Trace(NamedTuple):
    fixed: frozenset[int]  # the leaves whose values it holds for
    outside: Outside
    arithmetic: Arithmetic
    inputs: dict[str, int]  # the slot of each placeholder in the graph
    graph: HighLevelGraph
    outputs: list[Array]
    structure: Structure  # of the result
    results: list[Any]  # its leaves

    def result(self, outputs: list[Array]) -> Any:
        """Arrays in memory are copied, since the caller may change them."""
        lazy = iter(outputs)
        return unflatten(self.structure, [next(lazy) if isinstance(r, Array) else r.copy() for r in self.results])


class SideEffectError(TracingError):
    """The function changes its arguments, or stores something that it made from them."""


def trace(call: Call, fixed: frozenset[int]) -> Trace:
    """Runs the function until the numbers whose values it needs are known. They are then passed as they are."""
    numbers = {at for at, leaf in enumerate(call.leaves) if type(leaf) in NUMBERS}
    integers = {at for at in numbers if is_integer(type(call.leaves[at]))}
    as_arrays: set[int] = set()
    while True:
        outside, arithmetic = _outside(call), Arithmetic(len(call.leaves))
        is_repeatable = not outside.restless  # what a run takes from an iterator cannot be put back
        fixed |= _leaves_of(call, outside.typed) & numbers if is_repeatable else numbers
        try:
            made = _run(call, fixed, as_arrays, outside, arithmetic)
            if not arithmetic.needed:
                return made
            outside.restore()
        except Exception as error:
            outside.restore()
            if isinstance(error, SideEffectError) and not is_repeatable:
                raise TracingError(*error.args) from None
            lacking = error.obj if isinstance(error, AttributeError) and hasattr(Array, error.name or "") else None
            if type(lacking) is Number and not sources_of(lacking) <= as_arrays:
                as_arrays |= sources_of(lacking)  # as in `n.astype(float)`
            elif not arithmetic.needed:
                if arithmetic.branched or isinstance(error, SideEffectError) or numbers <= fixed:
                    raise
                # A library may have rejected a stand-in without asking for its value.
                fixed |= (integers - fixed) or numbers
        fixed |= arithmetic.needed


def _run(call: Call, fixed: frozenset[int], as_arrays: set[int], outside: Outside, arithmetic: Arithmetic) -> Trace:
    stand_ins, slots = [], {}
    for at, (given, leaf) in enumerate(zip(call.given, call.leaves, strict=True)):
        if type(leaf) in NUMBERS:
            number = Number(arithmetic, at, leaf, {at: type(leaf)})
            stand_ins.append(leaf if at in fixed else as_array(number) if at in as_arrays else number)
        else:
            array, is_matrix = placeholder(leaf), isinstance(given, np.matrix | scipy.sparse.spmatrix)
            stand_ins.append(array if isinstance(given, Array) else eager(array, is_matrix=is_matrix))
            slots[array.name] = at
    args, kwargs = unflatten(call.structure, stand_ins)
    named = _named(call.f, args, kwargs)
    before = {name: _contents(value) for name, value in named.items()}
    try:
        results, structure = _results(_call(call.f, args, kwargs))
    finally:
        arithmetic.is_open = False
    slots |= {array.name: slot for slot, array in arithmetic.entries.values()}
    if arithmetic.branched:  # and the function caught the error
        refuse()
    for name, value in named.items():
        if _contents(value) != before[name]:
            raise SideEffectError(
                f"A function under spores_dask.function changes its argument {name}, by an assignment, `out=` or an "
                "operator such as `+=`, and the caller would not see that. Write `w = w + g` for `w += g`, or change "
                "a copy and return it."
            )
    if outside.has_changed():
        _check_changes(call, outside, slots)
    earlier = len(outside.lazy)
    outside.add(fixed_parts(structure))  # every call returns these very objects
    if any(_is_traced(value, slots) for value in outside.lazy[earlier:]):
        raise SideEffectError(
            "A function under spores_dask.function returns a traced value inside an object that cannot be rebuilt. "
            "Return it in a tuple, a list, a dict, a named tuple, a dataclass or a SimpleNamespace."
        )
    outputs = [result for result in results if isinstance(result, Array)]
    graph = with_placeholders_apart(HighLevelGraph.merge(*(array.dask for array in outputs)))
    if any(name.startswith(OVERWRITTEN) for name in graph.layers):
        raise TracingError(
            "A function under spores_dask.function changes an array in place, and then uses another that may share "
            "its memory, such as its transpose or a reshaped form. Make a `.copy()` first."
        )
    inputs = {name: slot for name, slot in slots.items() if name in graph.layers}
    return Trace(fixed, outside, arithmetic, inputs, graph, outputs, structure, results)


def _call(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    token = is_tracing.set(True)
    try:
        with suspended(), intercepted():
            return mapped(lambda item: list(item) if isinstance(item, Iterator) else item, f(*args, **kwargs))
    except (AttributeError, NotImplementedError) as error:
        if isinstance(error, AttributeError) and not isinstance(error.obj, Eager):
            raise
        raise unsupported(error) from error
    finally:
        is_tracing.reset(token)


def _results(result: Any) -> tuple[list[Any], Structure]:
    leaves, structure = flatten(result, lambda item: type(item) is Number or is_array(item) or is_dask_collection(item))
    if not all(type(leaf) is Number or is_array(leaf) for leaf in leaves):
        raise TypeError("a traced function may return Dask arrays and constants, but no other Dask collections")
    leaves = [as_array(leaf) if type(leaf) is Number else leaf for leaf in leaves]
    return [snapshot(leaf) if isinstance(leaf, Array) else leaf for leaf in leaves], structure


def _check_changes(call: Call, outside: Outside, slots: dict[str, int]) -> None:
    """A change to the outside is fine, and ends the trace's life, unless it involves the stand-ins."""
    if any(_is_traced(value, slots) for value in _outside(call).lazy):
        raise SideEffectError(
            "A function under spores_dask.function stores a traced value in an attribute, a global or a closure, "
            "where it would have no value. Return it instead."
        )
    arguments = [leaf for leaf in call.given if isinstance(leaf, np.ndarray)]
    if any(np.may_share_memory(changed, leaf) for changed in outside.changed_arrays() for leaf in arguments):
        raise SideEffectError("A function under spores_dask.function changes an argument under another name.")
    outside.restless = True


def _is_traced(value: Any, slots: dict[str, int]) -> bool:
    return type(value) is Number or not slots.keys().isdisjoint(with_placeholders_apart(value.dask).layers)


def _contents(argument: Any) -> tuple[list[Any], Structure]:
    """Differs after any assignment into the argument."""
    leaves, structure = flatten(argument, lambda item: type(item) is Number or is_argument(item), holds_arguments)
    return [leaf.name if isinstance(leaf, Array) else id(leaf) for leaf in leaves], structure


def _outside(call: Call) -> Outside:
    f, args = (call.f.__func__, (call.f.__self__, *call.args)) if type(call.f) is MethodType else (call.f, call.args)
    outside, whole = Outside(f), {}
    for name, value in _named(f, args, call.kwargs).items():
        structure = flatten(value, is_argument, holds_arguments)[1]
        is_owner = type(call.f) is MethodType and value is args[0]
        whole[name] = value if is_owner or isinstance(structure, Constant) else None
        outside.add(fixed_parts(structure) if whole[name] is None else ())
    outside.add_call(f, whole)
    return outside


def _named(f: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by the names of their parameters, if there are names."""
    with suppress(TypeError):  # which the call itself will raise
        if type(f) in (FunctionType, MethodType):
            return inspect.signature(f, follow_wrapped=False).bind(*args, **kwargs).arguments
    return {f"number {at + 1}": value for at, value in enumerate(args)} | kwargs


def _leaves_of(call: Call, parameters: set[str]) -> set[int]:
    named = _named(call.f, *unflatten(call.structure, range(len(call.leaves))))
    return {named[name] for name in parameters & named.keys() if type(named[name]) is int}
