"""Gives each user of a very large dense value its own copy, which it can make piece by piece and forget."""

from collections import Counter

from .stages import CostedStage, Pipeline

_MOST_COPIES = 200


def unshare(pipeline: Pipeline) -> Pipeline | None:
    """The pipeline with those copies, or None if no very large dense value is shared."""
    biggest = max((pipeline.stored[buffer] for buffer in pipeline.leaves), default=0)
    large = {
        step.stage.target: step
        for step in pipeline.steps
        if pipeline.stored[step.stage.target] > 4 * biggest and not pipeline.buffers[step.stage.target].sparse
    }
    results = {ref.node for ref in pipeline.outputs}
    uses = Counter(op.attr for step in pipeline.steps for op in step.stage.loads)
    if not any(uses[buffer] + (buffer in results) > 1 for buffer in large):
        return None
    steps: list[CostedStage] = []
    buffers, stored = dict(pipeline.buffers), dict(pipeline.stored)

    def copy(step: CostedStage, target: int, copies: dict[object, int], view: tuple[object, ...]) -> None:
        """`copies` holds those that serve one user. A value that is read two ways round has two."""
        ops = list(step.stage.ops)
        for at, op in enumerate(ops):
            if op.kind != "load" or op.attr not in large or len(buffers) > len(pipeline.buffers) + _MOST_COPIES:
                continue
            seen = tuple(view[n] if n < len(view) else (target, n) for n in op.labels)
            if (op.attr, seen) not in copies:
                fresh = copies[op.attr, seen] = max(buffers) + 1
                buffers[fresh], stored[fresh] = buffers[op.attr], stored[op.attr]
                copy(large[op.attr], fresh, copies, seen)
            ops[at] = op._replace(attr=copies[op.attr, seen])
        steps.append(step._replace(stage=step.stage._replace(target=target, ops=tuple(ops))))

    for step in pipeline.steps:
        if step.stage.target not in large or step.stage.target in results:
            copy(step, step.stage.target, {}, ())
    if len(buffers) > len(pipeline.buffers) + _MOST_COPIES:
        return None
    return pipeline._replace(steps=tuple(steps), buffers=buffers, stored=stored)
