"""Reads the layers that `grad` adds, and finds those between them."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from dask.blockwise import Blockwise

from ..compat.dask_internals import declaration
from ..exceptions import OptimizerWarning
from ..ir.marks import GRADIENT, VARIABLE, has_variables, unplanned
from ..ir.nodes import Ref
from .derivatives import DerivativeError, adjoint_of, applied, guarded
from .elementwise import arguments, name_of_function
from .layers import Layers, Reading, UnsupportedError, depth_first
from .pushdown import Selecting
from .roles import function_of, is_stock
from .slopes import unscaled

if TYPE_CHECKING:
    from .survey import Survey

# Whether `x <comparison> c` treats c as it does larger numbers, or smaller ones.
_SIDES = {"greater_equal": 1, "less": 1, "greater": -1, "less_equal": -1}


def read_variable(layers: Layers, name: str) -> Reading | None:
    if not (name.startswith(VARIABLE) and layers.dependencies[name]):
        return None
    described = layers.describe(name)
    sizes = {axis: described.shape[axis] for axis in described.axes}
    return Reading((layers.only_dependency(name),), lambda e, refs: e.variable(name, refs[0], sizes))


def read_gradient(layers: Layers, name: str) -> Reading | None:
    function, args = layers.first_call(name)
    if function is not unplanned:
        return None
    (loss, variable, called), described = args, layers.describe(name)
    compared = _compared_with_numbers(layers, loss, variable)

    def build(e: Selecting, refs: list[Ref]) -> Ref:
        e.ordered = False
        if (adjoint := adjoint_of(e, refs[0], variable, _sides(e, refs[2:], compared.values()))) is None:
            if called:
                message = (
                    f"The gradient by {called} is zero: the loss does not read it, or only through steps that jump."
                )
                warnings.warn(message, OptimizerWarning, stacklevel=1)
            return e.const(0)
        adjoint = guarded(e, adjoint, e.stored(e.nodes[refs[1].node].operands[0])) if described.sparse else adjoint
        gradient = e.cast(applied(e, adjoint).ref, layers.describe(loss).dtype, described.dtype)
        return gradient.relabel(described.axes)

    return Reading((loss, variable, *compared), build, sums=True)


def _compared_with_numbers(layers: Layers, loss: str, variable: str) -> dict[str, set[tuple[float, int]]]:
    """The varying arrays that the loss compares with numbers, each with those and the side to which it puts a tie."""

    def sources(name: str) -> list[str]:
        return sorted(source for source in layers.dependencies.get(name, ()) if source in layers.layers)

    found, varying = defaultdict(set), {variable}
    for name in depth_first([loss], sources):
        if not varying.intersection(sources(name)):
            continue
        varying.add(name)
        layer = layers.layers[name]
        if isinstance(layer, Blockwise) and (side := _SIDES.get(name_of_function(function_of(layer)) or "")):
            with suppress(UnsupportedError):
                first, second = arguments(layer)
                for (array, indices), (number, _), direction in ((first, second, 1), (second, first, -1)):
                    is_number = issubclass(type(number), int | float | np.integer | np.floating)
                    if indices is not None and is_number and not layers.describe(array).is_hidden:
                        found[array].add((float(number), side * direction))
    return found


def _sides(e: Selecting, refs: list[Ref], sides: Iterable[set[tuple[float, int]]]) -> dict[tuple[int, float], int]:
    """The side that the loss takes at a tie, by node and value. Comparisons that disagree give 0."""
    found = defaultdict[tuple[int, float], set[int]](set)
    for ref, of_array in zip(refs, sides, strict=True):
        at, factor = unscaled(e, ref)
        for number, side in of_array:
            found[at, number / factor].add(side if factor > 0 else -side)
    return {at: sum(of_node) for at, of_node in found.items()}


def differentiated(survey: "Survey") -> set[str]:
    """The gradients, and the layers that they are derived through. Each has to be read in its gradient's program."""
    found = set[str]()
    for name in survey.order if has_variables(survey.layers) else ():
        if name.startswith(GRADIENT) and survey.first_call(name)[0] is unplanned:
            loss, variable, _ = survey.first_call(name)[1]
            varying = {variable}
            for layer in depth_first([loss], survey.read_from):
                dtype = declaration(survey.layers[layer]).get("dtype")
                if varying.intersection(survey.read_from(layer)) and (dtype is None or dtype.kind not in "biu"):
                    varying.add(layer)
            found |= {name, *varying}
    return found


def check_differentiable(survey: "Survey") -> None:
    """Names the first step that stays Dask's."""
    for name in filter(survey.differentiated.__contains__, survey.order):
        if name in survey.reasons:
            raise DerivativeError(f"Cannot differentiate {_called(survey, name)}: {survey.reasons[name]}.")
        if survey.differentiated.intersection(survey.readings[name].needs):
            raise DerivativeError(
                "Cannot differentiate an assignment at positions that a Dask array gives. Use `where` or `concatenate`."
            )


def _called(layers: Layers, name: str) -> str:
    layer, step = layers.layers[name], f"the step `{name.rpartition('-')[0] or name}`"
    is_users = isinstance(layer, Blockwise) and not is_stock(function_of(layer))
    return f"{step} (a function under `map_blocks` or the like)" if is_users else step
