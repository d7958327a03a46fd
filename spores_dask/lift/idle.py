"""Finds the recognised layers on which a plan would gain nothing."""

import operator
from typing import TYPE_CHECKING

from ..compat.dask_internals import declaration
from .chunk_types import stock_chunk_type
from .layers import is_sparse_type
from .roles import function_of, role_of

if TYPE_CHECKING:
    from .survey import Survey


def idle_moves(survey: "Survey") -> dict[str, str]:
    """The moves that no algebra lies under or above, since Dask only renames or slices chunks."""
    moves = {name: reading for name, reading in survey.readings.items() if reading.moves not in ("", "gathers")}
    wanted, idle = survey.wanted() if moves else set(), dict[str, str]()
    for name, reading in moves.items():
        computed = [source for source in reading.inputs if source in survey.readings and survey.readings[source].inputs]
        described = survey.describe(name)
        if reading.moves == "takes":
            gains = name not in wanted or bool(computed)
        elif reading.moves == "adjoins":
            gains = name not in wanted and bool(computed)
        elif reading.moves in ("concatenates", "reshapes"):
            gains = name not in wanted and not all(survey.describe(source).is_thin for source in computed)
        else:  # Dask cannot assign to sparse chunks
            is_sparse = described.sparse or is_sparse_type(stock_chunk_type(survey, name))
            gains = is_sparse or (bool(computed) and not described.is_thin)
        idle |= {} if gains or survey.is_hidden(name) else {name: "it only moves values that exist anyway"}
    return idle


def idle_maps(survey: "Survey") -> dict[str, str]:
    """The maps that are best left to Dask: those from SciPy's chunks to SciPy's chunks by what SciPy does in one pass,
    and transposes of GCXS."""
    kinds = (declaration(layer).get("chunk_type", "") for layer in survey.layers.values())
    if not any(kind.startswith("scipy.") or kind.endswith("GCXS") for kind in kinds):
        return {}
    simple, idle = set[str](), {}
    for name in survey.order:
        reading = survey.readings.get(name)
        if (reading is None or (_is_simple(survey, name) and simple.issuperset(reading.inputs))) and _is_scipy(
            survey, name
        ):
            simple.add(name)
    for name in survey.wanted().intersection(survey.readings):
        if name in simple or _transposes_gcxs(survey, name):
            idle[name] = "its chunks' own library does it in one pass, and converting them would cost more"
    return idle


def _is_simple(survey: "Survey", name: str) -> bool:
    reading, layer = survey.readings[name], survey.layers[name]
    if not reading.inputs or survey.is_hidden(name) or survey.describe(name).axes != (0, 1):
        return False
    if role_of(layer) == "elementwise" and len(reading.inputs) > 1:
        alike = len({survey.describe(source).shape for source in reading.inputs}) == 1
        return alike and function_of(layer) in (operator.add, operator.sub)
    return reading.moves == "takes" or role_of(layer) in ("elementwise", "transpose")


def _transposes_gcxs(survey: "Survey", name: str) -> bool:
    if role_of(survey.layers[name]) != "transpose" or (source := survey.readings[name].inputs[0]) in survey.readings:
        return False
    return stock_chunk_type(survey, source).endswith("GCXS")


def _is_scipy(survey: "Survey", name: str) -> bool:
    return bool(declaration(survey.layers[name])) and stock_chunk_type(survey, name).startswith("scipy.")
