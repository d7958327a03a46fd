"""Takes the stages that give the same in every iteration out of a loop."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..ir.inputs import Input, Output, rounded
from ..ir.loops import Loop
from ..ir.nodes import Ref
from .stages import Pipeline

_UNFINISHED = ("top", "select", "recompute")  # only the stages after them can read what they make


class Hoisted(NamedTuple):
    once: Pipeline
    outputs: tuple[Output, ...]  # of that
    body: Pipeline
    inputs: tuple[Input, ...]  # the same, as further inputs of the body


def hoist(pipeline: Pipeline, inputs: Sequence[Input], loop: Loop, placement: str) -> Hoisted:
    """A value that is larger than any input is made piece by piece in each iteration, and never kept."""
    constant = {*pipeline.scalars, *(buffer for buffer, slot in pipeline.leaves.items() if slot in loop.constant)}
    most, keepable = max((leaf.stored for leaf in inputs), default=0), set()
    for stage, _, _ in pipeline.steps:
        if constant.issuperset(op.attr for op in stage.loads):
            constant.add(stage.target)
            if stage.loads and stage.method not in _UNFINISHED and pipeline.stored[stage.target] <= most:
                keepable.add(stage.target)
    body, read = _needed_for(pipeline, pipeline.outputs, keepable)
    kept = sorted(read & keepable)
    refs = [Ref(buffer, tuple(range(len(pipeline.buffers[buffer].shape)))) for buffer in kept]
    outputs, further = [], []
    for buffer in kept:
        shape, dtype, sparse, _ = pipeline.buffers[buffer]
        count = math.prod(map(len, chunks := loop.chunks(shape, sparse)))
        entries = rounded([pipeline.stored[buffer] / count] * count) if sparse else None
        outputs.append(Output(chunks, dtype, sparse))
        further.append(Input(chunks, tuple(range(len(shape))), len(shape), dtype, entries, placement))
    body = body._replace(leaves=body.leaves | {buffer: slot for slot, buffer in enumerate(kept, len(inputs))})
    return Hoisted(_needed_for(pipeline, refs, ())[0], tuple(outputs), body, tuple(further))


def _needed_for(pipeline: Pipeline, outputs: Sequence[Ref], given: Collection[int]) -> tuple[Pipeline, set[int]]:
    """The steps that make the outputs from the `given` buffers, and all the buffers that they touch."""
    needed, steps = {ref.node for ref in outputs}, []
    for step in reversed(pipeline.steps):
        if step.stage.target in needed and step.stage.target not in given:
            needed.update(op.attr for op in step.stage.loads)
            steps.append(step)
    return pipeline._replace(steps=tuple(steps[::-1]), outputs=tuple(outputs)), needed
