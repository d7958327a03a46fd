"""Turns to float32 the operations that only float32 results need, under `spores.precision = "input"`.

The search knows one kind of float, so precision is settled here, in two passes. From the results down, each value
learns whether its users need float64. From the inputs up, an operation is narrowed if they do not, and float32 but no
float64 array goes into it. A long sum has float32 terms and a float64 total.
"""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum

from ...ir.functions import Call
from ...ir.inputs import Output
from ...ir.nodes import FLOAT
from ...runtime.program import SINGLE, Buffer, Op, Stage, is_long
from ..cost import STAGE
from .cancellation import in_single
from .stages import CostedStage, Pipeline

_EXTREMES = ("maximum", "minimum", "fmax", "fmin")
_ROUNDED_CELLS = 2**16  # a smaller result is rounded as its chunks are made
_TRAVELLING_CELLS = 2**12  # a smaller total travels with all its digits


class _Source(IntEnum):
    """The widest float array that goes into a value. Without any it may be a count, which has to stay exact."""

    NONE = 0
    SINGLE = 1
    DOUBLE = 2


def narrowed(pipeline: Pipeline, outputs: Sequence[Output]) -> Pipeline:
    if _compares_extremes(pipeline):
        return pipeline
    buffers, steps, sources = dict(pipeline.buffers), list[CostedStage](), _sources(pipeline)
    in_double, single_suspects = _in_double(pipeline, outputs, sources), dict[int, Stage]()
    for step in pipeline.steps:
        stage, target = step.stage, step.stage.target
        pairs = zip(in_double[target], sources[target], strict=True)
        narrow = [pair == (False, _Source.SINGLE) and stage.method in ("loop", "blas") for pair in pairs]
        if narrow[-1] and (check := pipeline.cancellation_checks.get(target)):
            single_suspects[check.single_suspects.target] = check.single_suspects
        if target in single_suspects:
            stage, narrow = single_suspects[target], [True] * len(single_suspects[target].ops)
        stage = _retyped(stage, narrow, buffers)
        is_short = narrow[-1] and not is_long(stage, stage.reducer, stage.summed)
        if is_short or (stage.method == "patch" and stage.ops[-1].dtype == SINGLE):
            buffers[target] = buffers[target]._replace(dtype=SINGLE)
        steps.append(step._replace(stage=stage))
    rounded = frozenset(step.stage.target for step in steps if _is_rounded_to_travel(step.stage, buffers))
    return _with_rounded_results(pipeline._replace(steps=tuple(steps), buffers=buffers, rounded=rounded), outputs)


def _is_rounded_to_travel(stage: Stage, buffers: Mapping[int, Buffer]) -> bool:
    """Whether the stage makes a large float64 total that has only float32's digits."""
    shape, dtype, sparse, reducer = buffers[stage.target]
    is_total = (stage.ops[-1].dtype, dtype, reducer, sparse) == (SINGLE, FLOAT, "add", False)
    return is_total and math.prod(shape) > _TRAVELLING_CELLS


def _compares_extremes(pipeline: Pipeline) -> bool:
    """Whether the plan compares values with their extreme. A plan may add up a sum twice, in different orders. Only
    from float64 do both round to its own `max`."""
    extremes = set[int]()
    for stage, _, _ in pipeline.steps:
        from_extreme: list[bool] = []
        for op in stage.ops:
            below = op.attr in extremes if op.kind == "load" else any(from_extreme[n] for n in op.args)
            if below and op.kind == "map" and op.attr.function.jumps:
                return True
            from_extreme.append(op.attr[0] in _EXTREMES if op.kind == "reduce" else below)
        if stage.reducer in _EXTREMES if stage.summed else from_extreme[-1]:
            extremes.add(stage.target)
    return False


def _sources(pipeline: Pipeline) -> dict[int, list[_Source]]:
    """The source of each operation of each stage, by the stage's target."""
    doubles = (
        leaf for leaf in pipeline.leaves if pipeline.buffers[leaf].dtype == FLOAT and pipeline.buffers[leaf].shape
    )
    found = {leaf: [_Source.DOUBLE] for leaf in doubles}
    for stage, _, _ in pipeline.steps:
        sources = found[stage.target] = []
        for op in stage.ops:
            below = found.get(op.attr, [])[-1:] if op.kind == "load" else [sources[n] for n in op.args]
            widest = max(below, default=_Source.NONE) if op.dtype.startswith("float") else _Source.NONE
            sources.append(_Source.SINGLE if op.dtype == SINGLE and op.labels else widest)
    return found


def _in_double(
    pipeline: Pipeline, outputs: Sequence[Output], sources: Mapping[int, list[_Source]]
) -> dict[int, list[bool]]:
    """Whether each operation's users need it in float64, by its stage's target."""
    wanted = {ref.node for ref, output in zip(pipeline.outputs, outputs, strict=True) if output.dtype != SINGLE}
    totals = {check.single_suspects.target: total for total, check in pipeline.cancellation_checks.items()}
    terms, found = set[int](), dict[int, list[bool]]()
    for stage, _, _ in reversed(pipeline.steps):
        if (total := totals.get(stage.target)) is not None:
            # A cell of a matrix can be judged by its row and its column. Elsewhere float32 has no digits to spare.
            is_judged = len(stage.labels) > 1 and not pipeline.cancellation_checks[total].has_square
            if total in wanted | terms or not is_judged or sources[total][-1] != _Source.SINGLE:
                terms |= _terms(pipeline, stage.target, pipeline.cancellation_checks[total].operands)
            found[stage.target] = [True] * len(stage.ops)
            continue
        needs = [False] * (len(stage.ops) - 1) + [stage.target in wanted]
        for at, op in reversed(list(enumerate(stage.ops))):
            if op.kind == "load" and needs[at]:
                wanted.add(op.attr)
            for n, arg in enumerate(op.args):
                needs[arg] |= _needs_double(op, n, needs[at])
        found[stage.target] = [need or stage.target in terms for need in needs]
    return found


def _terms(pipeline: Pipeline, suspects: int, operands: frozenset[int]) -> set[int]:
    """The buffers that may cancel in a multiplied-out sum: those between it and its operands."""
    for stops in (operands, frozenset[int]()):
        found = {suspects}
        for stage, _, _ in reversed(pipeline.steps):
            if stage.target in found and stage.target not in stops:
                found.update(op.attr for op in stage.loads)
        # A term that reads another input has gone round an operand, and would not see its rounding.
        if found.intersection(pipeline.leaves) <= stops:
            break
    sums = {step.stage.target for step in pipeline.steps if step.stage.summed}  # each may be a term as well
    return found - (stops - sums)


def _needs_double(op: Op, operand: int, is_double: bool) -> bool:
    if op.kind != "map":
        return is_double or not op.dtype.startswith("float")
    if op.attr.dtypes[operand] == SINGLE:
        return False
    return is_double or not _is_real(op) or op.attr.dtypes[operand] != FLOAT


def _is_real(op: Op) -> bool:
    """Whether the function may be taken in either precision. That of a cast or a jump is the user's own choice."""
    gives_real = op.dtype == FLOAT or (op.dtype == SINGLE and op.attr.name == "mask")
    return gives_real and not (op.attr.exact or op.attr.function.jumps)


def _retyped(stage: Stage, narrow: Sequence[bool], buffers: Mapping[int, Buffer]) -> Stage:
    ops = []
    for op, narrows in zip(stage.ops, narrow, strict=True):
        stays = (op.kind == "map" and not _is_real(op)) or (op.kind == "reduce" and is_long(stage, *op.attr))
        if op.kind == "load":
            ops.append(op._replace(dtype=buffers[op.attr].dtype))
        else:
            ops.append(in_single(op) if narrows and not stays else op)
    if ops[-1].dtype != stage.ops[-1].dtype and not narrow[-1] and stage.method == "loop":
        ops.append(_cast(ops, FLOAT))  # a stage adds up in the dtype of its last operation
    return stage._replace(ops=tuple(ops))


def _cast(ops: Sequence[Op], dtype: str) -> Op:
    return Op("map", (len(ops) - 1,), ops[-1].labels, dtype, Call("cast", (ops[-1].dtype,)))


def _with_rounded_results(pipeline: Pipeline, outputs: Sequence[Output]) -> Pipeline:
    """A large total that one task finishes is rounded there, while it is in the cache."""
    steps, buffers, stored, results = list(pipeline.steps), dict(pipeline.buffers), dict(pipeline.stored), []
    makers = {step.stage.target: step.stage for step in pipeline.steps}
    for ref, output in zip(pipeline.outputs, outputs, strict=True):
        total, maker = buffers[ref.node], makers.get(ref.node)
        by_rows = maker is not None and set(maker.iterated_labels[:1]) <= set(maker.labels)
        is_large = not total.sparse and stored[ref.node] > _ROUNDED_CELLS
        if (output.dtype, total.dtype) == (SINGLE, FLOAT) and by_rows and is_large:
            target, labels = max(buffers) + 1, tuple(range(len(total.shape)))
            load = Op("load", (), labels, FLOAT, ref.node)
            buffers[target], stored[target] = Buffer(total.shape, SINGLE, False), stored[ref.node]
            steps.append(CostedStage(Stage(target, labels, total.shape, (load, _cast([load], SINGLE))), STAGE, 0))
            ref = ref._replace(node=target)
        results.append(ref)
    return pipeline._replace(steps=tuple(steps), buffers=buffers, stored=stored, outputs=tuple(results))
