"""Decides how much of a model's X is stored.

X may be an expression that is far larger than what it is made of, as a join is, or counts that were centred. Its
*parts* are the topmost arrays under it that are no larger than its largest input. They are computed once. The rest
stays algebra, which each step's plan looks into, unless the plans say that a stored X would be quicker.
"""

import copy
import itertools
import math
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import Array
from dask.blockwise import Blockwise
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from ..api.compute import compute, persist
from ..api.explanation import explain
from ..cluster.connections import current_client
from ..compat.array_patches import densified
from ..compat.dask_internals import Alias, declaration, make_array, meta_of
from ..config import overriding, settings
from ..execute.constants import with_computed
from ..execute.placeholders import named_placeholder
from ..io.arrays import as_float, cast_in_memory, empty_meta, is_in_memory
from ..ir.loops import ITERATIONS
from ..ir.zeros import SPARSE_BELOW, densities
from ..lift.layers import UnsupportedError, depth_first, is_rechunk
from ..lift.lifting import lift_roots
from ..lift.statistics import CountedLayer
from ..lift.survey import Survey
from ..plan.machine import current_machine
from ..plan.search.rules.rewriter import Rewriter
from ..plan.search.rules.rewrites import ALWAYS
from ..runtime.chunks import is_sparse
from .runners import is_lazy, place, quietly

LEAST_CELLS = 2**21  # a smaller X is stored in less time than it takes to plan both ways
_TRANSPOSES = (np.transpose, np.swapaxes)


class _Outline(NamedTuple):
    inputs: list[str]  # the parts that are no algebra
    computed: dict[str, bool]  # the others, each with whether it is sparse
    density: float  # of X


def stored_if_it_pays(X: Array, dtype: np.dtype, step: Callable[[Array], Any]) -> Array:
    """X in this dtype: persisted, or as an expression of persisted parts. `step` is typical of what will be done to it
    again and again."""
    if is_in_memory(X) and not current_client():
        return cast_in_memory(X, dtype)
    outline = _outline(X) if is_lazy(X) and X.size >= LEAST_CELLS else None
    if outline is None:
        return place(as_float(X, dtype))
    with quietly():
        X = _on_stored_parts(X, outline).astype(dtype)
        return place(X) if _pays(X, outline.density, step) else X


def made_up(chunks: Any) -> Array:
    """A dense array without values, for a typical step. An axis may be given by its length."""
    chunks = tuple(sizes if isinstance(sizes, tuple) else (sizes,) for sizes in chunks)
    return named_placeholder(f"made-up-{uuid.uuid4().hex}", chunks, np.empty((0,) * len(chunks)))


def stored_parts(X: Array) -> list[Array]:
    """The arrays that an X from `stored_if_it_pays` reads, in the order in which it first does."""
    survey = Survey(X.dask, [X.name])
    names = (name for name in survey.order if name not in survey.readings and not survey.dependencies[name])
    return [_array(X.dask, name) for name in names]


def rearranged_sources(X: Array) -> tuple[list[Array], bool]:
    """The sparse arrays whose entries get into X by indexing, transposing and concatenating alone, and whether a Dask
    array is among the indices. A plan moves their values, and may drop a zero that they store."""
    user = X.T  # as in `_outline`
    if not is_lazy(X) or len(user.dask.layers) > settings().operator_limit:
        return [], False
    survey = Survey(user.dask, [user.name])
    readings = survey.readings

    def moved(name: str) -> tuple[str, ...]:
        if name not in readings:
            return ()
        is_turned = isinstance(layer := survey.layers[name], Blockwise) and layer.task.func in _TRANSPOSES
        return readings[name].inputs if readings[name].moves or is_turned or is_rechunk(name) else ()

    names = depth_first([X.name], moved)
    sources = [name for name in names if name not in readings and name != X.name and survey.describe(name).sparse]
    has_key = any(readings[name].moves == "gathers" for name in names if name in readings)
    return [_array(X.dask, name) for name in sources], has_key


def stored_as_written(X: Array) -> Array:
    with overriding(optimize=False):
        return place(X)


def _outline(X: Array) -> _Outline | None:
    """The parts of X, or None if it is its own part."""
    user = X.T  # a concatenation that nothing reads is left to Dask
    if len(user.dask.layers) > settings().operator_limit:
        return None
    survey = Survey(user.dask, [user.name])
    readings = survey.readings

    def operands(name: str) -> list[str]:
        return [source for source in readings[name].inputs if source in readings]

    if X.name not in readings or any(map(survey.is_hidden, names := depth_first([X.name], operands))):
        return None
    try:
        lifted = lift_roots(survey, names)
    except UnsupportedError:
        return None
    program = Rewriter(lifted.program, lifted.inputs, every_source=True).run(*ALWAYS.values()).program
    shares = densities(program, lifted.inputs)
    density = {name: shares[ref.node] for name, ref in zip(names, program.outputs, strict=True)}
    stored: dict[str, float] = {name: leaf.stored for name, leaf in zip(lifted.leaves, lifted.inputs, strict=True)}
    largest = max(stored.values(), default=0)
    for name in names:
        stored[name] = (1 if density[name] >= SPARSE_BELOW else density[name]) * math.prod(survey.describe(name).shape)

    def is_part(name: str) -> bool:
        """A copy that is larger than its sources is no part, since plans may move work to those."""
        if name not in readings:
            return True
        sources = readings[name].inputs
        grows = bool(readings[name].moves) and all(stored[name] > stored.get(source, math.inf) for source in sources)
        return bool(sources) and not grows and stored[name] <= largest * (1 + 1e-9)

    if is_part(X.name):
        return None
    parts = filter(is_part, depth_first([X.name], lambda name: () if is_part(name) else survey.read_from(name)))
    outline = _Outline([], {}, density[X.name])
    for name in parts:
        if name in density:
            outline.computed[name] = density[name] < SPARSE_BELOW
        else:
            outline.inputs.append(name)
    return outline


def _on_stored_parts(X: Array, outline: _Outline) -> Array:
    graph = with_computed(X.dask, outline.inputs)
    parts = dict(zip(outline.computed, persist(*(_array(graph, name) for name in outline.computed)), strict=True))
    for name, part in parts.items():
        if is_sparse(meta_of(part)) and not outline.computed[name]:  # as stock Dask would have made it
            parts[name] = place(densified(part))
    # A plan knows signs only from how a value is made, and needs them to take the root of an outer product.
    vectors = {name: part for name, part in parts.items() if part.dtype.kind == "f" and part.size in (1, *part.shape)}
    (least,) = compute({name: vector.min() for name, vector in vectors.items()})
    parts |= {name: abs(vector) for name, vector in vectors.items() if least[name] > 0}
    return make_array(_replaced(graph, parts).cull_layers([X.name]), X.name, X.chunks, meta_of(X))


def _array(graph: HighLevelGraph, name: str) -> Array:
    """The array of a layer, which Dask then declares anew."""
    graph, notes = graph.cull_layers([name]), declaration(graph.layers[name])
    graph.layers[name] = copy.copy(graph.layers[name])
    graph.layers[name].collection_annotations = dict(notes)
    meta = empty_meta(len(notes["shape"]), notes["dtype"], not notes["chunk_type"].startswith("numpy."))
    return make_array(graph, name, notes["chunks"], meta)


def _replaced(graph: HighLevelGraph, parts: Mapping[str, Array]) -> HighLevelGraph:
    graph = HighLevelGraph.merge(graph, *(part.dask for part in parts.values()))
    for name, part in parts.items():
        if part.name != name:
            aliases = {(name, *key[1:]): Alias((name, *key[1:]), key) for key in flatten(part.__dask_keys__())}
            graph.layers[name] = MaterializedLayer(aliases, None, dict(declaration(graph.layers[part.name])))
            graph.dependencies[name] = {part.name}
    return graph


def _pays(X: Array, density: float, step: Callable[[Array], Any]) -> bool:
    """Whether a stored X fits in memory, and saves more in a fit's steps than it takes to make."""
    machine, is_dense = current_machine(settings()), density >= SPARSE_BELOW
    nbytes = X.nbytes if is_dense else density * X.size * (X.itemsize + 8)
    if nbytes > machine.task_memory * machine.threads / 2:
        return False
    stored = named_placeholder(f"stored-{X.name}", X.chunks, empty_meta(2, X.dtype, not is_dense))
    if not is_dense:
        entries = [density * math.prod(block) for block in itertools.product(*X.chunks)]
        layer = stored.dask.layers[stored.name]
        stored.dask.layers[stored.name] = counted = CountedLayer(layer.mapping, entries)
        counted.collection_annotations = layer.collection_annotations
    with overriding(dense="always"):
        as_it_is, once_stored = (explain(step(x), names={}).cost_total for x in (X, stored))
        return once_stored < as_it_is and explain(X, names={}).cost_total < ITERATIONS * (as_it_is - once_stored)
