"""`explain`, `check` and `equivalent`: questions about expressions."""

import inspect
from collections.abc import Mapping
from typing import Any

import dask.array as da
from dask.array.core import Array
from dask.base import unpack_collections
from dask.highlevelgraph import HighLevelGraph

from ..config import settings
from ..ir.polynomial import TooLargeError, same_value
from ..lift.lifting import Lifted, lift_roots
from ..lift.statistics import Guesses
from ..lift.survey import Survey
from ..report.plan import Plan
from .checking import Check, check_rewriting
from .compute import compute, rewriting_of
from .facts import Computed


def explain(*arrays: Any, names: Mapping[str, Array] | None = None) -> Plan:
    """The plan for computing the arrays together.

    Arrays are called by the keys of `names`, or else by the names of the caller's variables.
    """
    found = [collection for collection in unpack_collections(*arrays)[0] if isinstance(collection, Array)]
    if not found:
        given = ", ".join(type(argument).__name__ for argument in arrays) or "nothing"
        raise TypeError(f"explain needs at least one Dask array, but was given {given}")
    if names is None:
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        names = {**caller.f_globals, **caller.f_locals} if caller else {}
    called = {value.name: key for key, value in names.items() if type(value) is Array and not key.startswith("_")}
    rewriting, results = rewriting_of(found, {}, facts=Guesses()), [array.name for array in found]
    left = {
        name: why
        for name, why in rewriting.reasons.items()
        if rewriting.graph.dependencies.get(name) or name in results
    }
    return Plan(rewriting.parts, rewriting.machine, left, results, called, rewriting.lifting, rewriting.concerns)


def check(*arrays: Array) -> Check:
    """Computes the arrays on a small corner of their inputs, both optimized and as written in NumPy."""
    if not arrays or not all(isinstance(array, Array) for array in arrays):
        raise TypeError("check takes one or more Dask arrays")
    return check_rewriting(rewriting_of(arrays, {}, facts=Computed(compute)))


def equivalent(a: Any, b: Any) -> bool:
    """Whether two expressions are equal, over the real numbers, for all values of the arrays that they start from.

    Decided by their canonical forms, and never by sampling. Other elementwise functions than sums,
    products and whole powers are compared by name and by their canonical arguments. Raises a
    ValueError if an expression has more than 5,000 terms when multiplied out.
    """
    arrays = [_as_expression(value) for value in (a, b)]
    if arrays[0].shape != arrays[1].shape:
        return False
    if arrays[0].name == arrays[1].name or not arrays[0].size:
        return True
    try:
        return same_value(lift_exactly(*arrays).program)
    except TooLargeError as error:
        raise ValueError(f"The expression is too large to decide equivalence: {error}") from None


def lift_exactly(*arrays: Array) -> Lifted:
    """The arrays as one program whose scalars are rational constants."""
    graph, names = HighLevelGraph.merge(*(array.dask for array in arrays)), [array.name for array in arrays]
    if len(graph.layers) > (limit := settings().operator_limit):
        raise TooLargeError(f"its graph has more than {limit:,} layers (spores.operator-limit)")
    survey = Survey(graph, names)
    for name in names:
        if name not in survey.readings:
            try:
                survey.describe(name)
            except Exception as reason:
                raise ValueError(f"Cannot decide equivalence: {reason}") from None
    return lift_roots(survey, names, rational=True)


def _as_expression(value: Any) -> Array:
    if isinstance(value, Array):
        return value
    if isinstance(value, int | float):
        return da.full((), value)
    raise TypeError(f"equivalent compares Dask arrays, but was given {type(value).__name__}")
