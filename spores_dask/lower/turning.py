"""Lets the stages that add into a sparse input's columns run along the rows of a transposed copy."""

import math

from ..cost.operators import Rates
from ..runtime.program import Labels, Stage
from .stages import Pipeline, Step


def turn(pipeline: Pipeline, slot: int, copy_slot: int, rates: Rates) -> Pipeline | None:
    """None if no stage gains a direction."""
    source = next((buffer for buffer, own in pipeline.leaves.items() if own == slot), None)
    copy = max(pipeline.buffers) + 1
    turning = [_adds_into_columns(step.stage, source, pipeline) for step in pipeline.steps]
    if source is None or not any(turning):
        return None
    described = pipeline.buffers[source]
    return pipeline._replace(
        steps=tuple(_turned(s, copy, rates) if turns else s for s, turns in zip(pipeline.steps, turning, strict=True)),
        buffers=pipeline.buffers | {copy: described._replace(shape=described.shape[::-1])},
        stored=pipeline.stored | {copy: pipeline.stored[source]},
        leaves=pipeline.leaves | {copy: copy_slot},
    )


def _adds_into_columns(stage: Stage, source: int | None, pipeline: Pipeline) -> bool:
    sparse = [op for op in stage.loads if pipeline.buffers[op.attr].sparse]
    if stage.method != "loop" or len(stage.drivers) != 1 or [op.attr for op in sparse] != [source]:
        return False
    by_columns = [label in stage.labels for label in stage.driver_labels] == [False, True]
    return by_columns and not pipeline.buffers[stage.target].sparse


def _turned(step: Step, copy: int, rates: Rates) -> Step:
    ops, at = list(step.stage.ops), step.stage.drivers[0]
    ops[at] = ops[at]._replace(attr=copy, labels=ops[at].labels[::-1])
    stage = step.stage._replace(ops=tuple(ops))
    change = _access_seconds(stage, step.entries, rates) - _access_seconds(step.stage, step.entries, rates)
    return Step(stage, max(step.seconds + change, step.seconds / 10), step.entries)


def _access_seconds(stage: Stage, entries: float, rates: Rates) -> float:
    """The part of a stage's cost that depends on which way it runs."""
    column = stage.driver_labels[1]

    def extent(labels: Labels) -> tuple[int, int]:
        lanes = math.prod(stage.sizes[n] for n in labels if n not in stage.driver_labels)
        return lanes, math.prod(stage.sizes[n] for n in labels)

    gathered = (op for at, op in enumerate(stage.ops) if op.kind == "load" and at not in stage.drivers)
    lanes, cells = extent(stage.labels)
    reading = sum(rates.gather(entries, *extent(op.labels)) for op in gathered if column in op.labels)
    return reading + rates.visit(entries, lanes, column in stage.labels, cells)
