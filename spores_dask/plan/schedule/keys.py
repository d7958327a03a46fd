"""Sums by groups that read their keys, and never store a one-hot matrix.

A loop over the entries of such a matrix is a loop over rows, each of which adds into the place that its key names. So
it shares a kernel with any other work on those rows, and with the sums by other keys.
"""

from collections.abc import Mapping, Sequence

from ...runtime.program import Buffer, Op, Stage


def by_keys(stages: Sequence[Stage], buffers: Mapping[int, Buffer]) -> list[Stage]:
    """The stages, with each sum by groups made a keyed stage."""
    makers = {stage.target: stage for stage in stages if stage.method == "one_hot"}
    return [_keyed(stage, makers, buffers) or stage for stage in stages]


def _keyed(stage: Stage, makers: Mapping[int, Stage], buffers: Mapping[int, Buffer]) -> Stage | None:
    sparse = [op for op in stage.loads if buffers[op.attr].sparse]
    if len(stage.iterated) != 1 or len(sparse) != 1 or sparse[0].attr not in makers or buffers[stage.target].sparse:
        return None
    (matrix,), index = sparse, makers[sparse[0].attr].ops[0]
    if index.labels != (0,) or [label in stage.labels for label in matrix.labels] != [False, True]:
        return None
    ops = [index._replace(labels=matrix.labels[:1])]
    for op in stage.ops:
        if op == matrix:
            ops.append(Op("one_hot", (0,), op.labels, op.dtype))
        else:
            ops.append(op._replace(args=tuple(at + 1 for at in op.args)))
    return stage._replace(ops=tuple(ops), iterated=(), reordered=tuple(at + 1 for at in stage.reordered))
