"""`lift`: the recognised parts of a graph as programs."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from dask.highlevelgraph import HighLevelGraph

from ..compat.dask_internals import fuse_annotations
from ..ir.inputs import Input, Output
from ..ir.loops import Loop
from ..ir.marks import GRADIENT
from ..ir.nodes import Program, Ref
from .chunk_types import stock_chunk_type
from .derived import Derived, sources_of
from .layers import depth_first, is_sparse_type
from .leftovers import ArraySize, Leftover, leftovers, size_of
from .nans import cells_of_strict_products, looked_at, relaxed, speculating
from .nominal import expose
from .non_finite import keeping_non_finite
from .pushdown import Selecting
from .signs import marking_signs
from .statistics import Facts, statistics
from .survey import Survey

_FILLED_CELLS = 2**23  # a larger sparse result with a fill value is not made dense
_Use = tuple[str, bool]  # a layer, and whether its elementwise arithmetic keeps its written order


class Lifted(NamedTuple):
    """A program, and what its slots stand for in the graph. Its *leaves* are the layers that it reads, and its
    *roots* those that it replaces."""

    program: Program
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    scalars: tuple[Any, ...]
    leaves: tuple[str, ...]
    roots: tuple[str, ...]
    fixed: frozenset[str]  # the roots that have to keep their keys and their type of chunk
    annotations: dict[str, Any] | None
    fill_values: tuple[Any, ...]  # of each root, if stock Dask would make it sparse
    derived: dict[str, Derived]  # the leaves that the graph does not have, and the arrays that those need
    stock: tuple[Program, tuple[Input, ...]]  # all that stock Dask computes, which is more if it is selected from
    has_gradient: bool = False  # then stock Dask cannot run it
    loop: Loop | None = None
    strict_cells: int = 0  # of its products that keep NumPy's NaN at absent cells


class Lifting(NamedTuple):
    parts: list[Lifted]  # in order: between two of them there are layers that stay Dask's
    reasons: dict[str, str]  # why each such layer does
    leftovers: Sequence[Leftover] = ()  # their sizes
    results: Sequence[ArraySize] = ()
    is_guess: bool = False  # were sizes made up, for a plan that is only looked at?


def lift(
    graph: HighLevelGraph,
    names: Sequence[str],
    kept: Collection[str],
    known: Mapping[str, Input],
    facts: Facts | None = None,
    steps_aside: bool = False,
    speculates: bool = False,
) -> Lifting:
    """The arrays in `kept` keep their keys. `known` overrides the statistics of some leaves. `nans` says what it
    is to speculate."""
    survey = Survey(graph, names, facts, steps_aside)
    while True:
        fixed = {*kept, *survey.needed_whole(), *(name for name, reading in survey.readings.items() if reading.moves)}
        parts, reused = list[Lifted](), set[str]()
        for roots in survey.phases():
            parts.append(lift_roots(survey, roots, fixed, reused, known, speculates=speculates))
            reused.update(name for name in roots if name in fixed and _is_thin(survey, name))
            reused -= survey.differentiated
        filled = {
            name: fill
            for part in parts
            for name, fill in zip(part.roots, part.fill_values, strict=True)
            if fill and name not in survey.differentiated and math.prod(survey.describe(name).shape) > _FILLED_CELLS
        }
        if not filled:
            results = list(filter(None, (size_of(survey, name) for name in names)))
            return Lifting(parts, survey.reasons, list(leftovers(survey)), results, survey.facts.has_guessed)
        reason = "it is a sparse array filled with {}, which pydata/sparse stores well"
        survey.leave({name: reason.format(fill) for name, fill in filled.items()})


def lift_roots(
    survey: Survey,
    roots: Sequence[str],
    fixed: Collection[str] = (),
    reused: Collection[str] = (),
    known: Mapping[str, Input] | None = None,
    rational: bool = False,
    speculates: bool = False,
) -> Lifted:
    """Lifts the roots into one program. The arrays in `reused` exist anyway, and are read as leaves."""
    readings = {name: reading for name, reading in survey.readings.items() if name not in reused}
    expressions, refs = Selecting(survey, rational), dict[_Use, Ref]()

    def use(name: str, ordered: bool) -> _Use:
        reading = readings.get(name)
        return name, bool(reading and reading.inputs and (ordered or reading.jumps) and not rational)

    def inputs(user: _Use) -> list[_Use]:
        reading = readings.get(user[0])
        if reading is None:
            return []
        return [
            use(source, source in compared if reading.picks else user[1] and not reading.sums)
            for source in reading.inputs
        ]

    # An array that is compared has the same digits for whoever else reads it whole.
    compared, strict = survey.compared(), set() if rational else looked_at(survey)
    tops = [use(name, name in compared) for name in roots]
    for usage in depth_first(tops, inputs):
        name, expressions.ordered = usage
        expressions.looks_for_nan = name in strict
        if name in readings:
            refs[usage] = readings[name].build(expressions, [refs[source] for source in inputs(usage)])
        else:
            refs[usage] = expressions.read(
                name, survey.describe(name), _input(survey, name, (known or {}).get(name), rational)
            )
    annotated = [notes for name, _ in refs if name in readings and (notes := survey.layers[name].annotations)]
    results, exposed = dict[str, tuple[Ref, Any]](), dict[str, Derived]()
    for name, top in zip(roots, tops, strict=True):
        output: Any = None if rational else _output(survey, name, name in fixed)
        if name in strict and output.sparse is None and len(refs[top].labels) > 1:
            output = output._replace(sparse=expressions.is_sparse(relaxed(expressions, refs[top])) or None)
        if survey.is_hidden(name):
            exposed[name], nominal = expose(expressions, name, refs[top], output)
            results, fixed = results | nominal, {*fixed, *nominal}
        else:
            results[name] = refs[top], output
    written = [ref for ref, _ in results.values()]
    strict_cells = cells_of_strict_products(expressions, written)
    if strict_cells and speculates:
        written = speculating(expressions, written)
    if has_non_finite := any(leaf.has_inf or leaf.has_nan for leaf in expressions.inputs):
        written = keeping_non_finite(expressions, written)
    if not rational:
        written = marking_signs(expressions, written, survey.facts)
    whole = expressions.program([*written, *expressions.skipped])
    if is_marked := any(node.op == "variable" for node in whole.nodes):
        whole = whole.without_variables()
    program, stock = whole._replace(outputs=whole.outputs[: len(results)]), (whole, tuple(expressions.inputs))
    everything = program, range(len(expressions.inputs)), range(len(expressions.scalars))
    has_unused = expressions.skipped or is_marked or expressions.strict_calls or has_non_finite
    program, slots, scalars = program.pruned() if has_unused and not rational else everything
    leaves = [expressions.leaves[slot] for slot in slots]
    needed = depth_first(leaves, lambda name: sources_of(expressions.derived.get(name)))
    return Lifted(
        program,
        _with_facts_marked([expressions.inputs[slot] for slot in slots], program),
        tuple([output for _, output in results.values() if not rational]),
        tuple([expressions.scalars[slot] for slot in scalars]),
        tuple(leaves),
        tuple(results),
        frozenset(results).intersection(fixed),
        fuse_annotations(*annotated) if annotated else None,
        tuple(
            [expressions.pydata_fill_value(ref.node) if name in roots else None for name, (ref, _) in results.items()]
        ),
        {name: expressions.derived[name] for name in needed if name in expressions.derived} | exposed,
        stock,
        any(name.startswith(GRADIENT) for name, _ in refs if name in readings),
        strict_cells=strict_cells,
    )


def _with_facts_marked(inputs: Sequence[Input], program: Program) -> tuple[Input, ...]:
    keys = ((program.nodes[node.operands[0].node], node) for node in program.nodes if node.op == "take")
    lengths = {key.size for key, take in keys if key.size > take.summed[0]}

    def is_of_facts(leaf: Input) -> bool:
        return leaf.placement == "cluster" and any(sum(rows) in lengths and len(rows) > 1 for rows in leaf.chunks[:1])

    return tuple([leaf._replace(of_facts=True) if is_of_facts(leaf) else leaf for leaf in inputs])


def _input(survey: Survey, name: str, known: Input | None, shape_only: bool) -> Input:
    described = survey.describe(name)
    chunks = tuple([described.chunks[axis] for axis in described.axes])
    if shape_only:
        return Input(chunks, described.axes, len(described.shape), described.dtype, None, "lazy")
    survey.check_blocks(name)
    # The chunks differ if they were changed after the array's layer was made.
    return known if known and known.chunks == chunks else statistics(survey, name, survey.facts)


def _output(survey: Survey, name: str, fixed: bool) -> Output:
    survey.check_blocks(name)
    described = survey.describe(name)
    if name.startswith(GRADIENT) and not fixed:
        return Output(described.chunks, described.dtype, described.sparse)
    typed = name in survey.typed_by_dask
    kind = stock_chunk_type(survey, name) if fixed or typed else ""
    sparse = is_sparse_type(kind) and bool(described.shape or typed)
    return Output(described.chunks, described.dtype, sparse if fixed or sparse else None, kind if fixed else "")


def _is_thin(survey: Survey, name: str) -> bool:
    """Whether the array is dense and thin, and so cheaper to read again than to fuse."""
    return not survey.describe(name).sparse and survey.describe(name).is_thin and not survey.is_hidden(name)
