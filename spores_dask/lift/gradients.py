"""Reads the layers that `grad` adds, and finds those between them."""

import warnings
from typing import TYPE_CHECKING

from dask.blockwise import Blockwise

from ..compat.dask_internals import declaration
from ..exceptions import OptimizerWarning
from ..ir.marks import GRADIENT, VARIABLE, has_variables, unplanned
from ..ir.nodes import Ref
from .derivatives import DerivativeError, adjoint_of, applied, guarded
from .layers import Layers, Reading, depth_first
from .pushdown import Selecting
from .roles import function_of, is_stock

if TYPE_CHECKING:
    from .survey import Survey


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

    def build(e: Selecting, refs: list[Ref]) -> Ref:
        e.ordered = False
        if (adjoint := adjoint_of(e, refs[0], variable)) is None:
            if called:
                message = (
                    f"The gradient by {called} is zero: the loss does not read it, or only through steps that jump."
                )
                warnings.warn(message, OptimizerWarning, stacklevel=1)
            return e.const(0)
        adjoint = guarded(e, adjoint, e.stored(e.nodes[refs[1].node].operands[0])) if described.sparse else adjoint
        gradient = e.cast(applied(e, adjoint).ref, layers.describe(loss).dtype, described.dtype)
        return gradient.relabel(described.axes)

    return Reading((loss, variable), build, sums=True)


def differentiated(survey: "Survey") -> set[str]:
    """The gradients, and the layers that they are derived through. Each has to be read in its gradient's program."""
    found = set[str]()
    for name in survey.order if has_variables(survey.layers) else ():
        if name.startswith(GRADIENT) and survey.first_call(name)[0] is unplanned:
            loss, variable, _ = survey.first_call(name)[1]
            varying = {variable}
            for own in depth_first([loss], survey.read_from):
                dtype = declaration(survey.layers[own]).get("dtype")
                if varying.intersection(survey.read_from(own)) and (dtype is None or dtype.kind not in "biu"):
                    varying.add(own)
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
