"""Orders a group's stages so that as many as possible share a kernel, and cuts a task into slabs."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from ..config import Settings, Tuning
from ..ir.inputs import Input
from ..plan.schedule.exchanges import Site
from ..plan.schedule.groups import Group, accesses, split_axes
from ..plan.schedule.stages import Pipeline
from ..plan.schedule.tiling import kept_buffers
from ..runtime.boxes import extents
from ..runtime.program import Box, Fused, Kernel, Pass, Range, RankedProduct, Stage
from .codegen.arrays import gathered_row
from .codegen.expressions import is_series
from .codegen.kernel import can_compile, can_stage, row_label, write_kernel

# Below these seconds of work, NumPy is quick enough that compiling would never pay.
_COMPILE_SPARSE, _COMPILE_DENSE = 120e-6, 300e-6
# In the place of spores.kernels' "auto", for a plan that will run many times: then so few entries repay a kernel.
REPEATED, _COMPILE_ENTRIES = "repeated", 2000  # benchmarks/small_calls.py
_MOST_GATHERS = 2  # stages that gather one array; more gain most from finding its row still in the cache
_LEAST_COLUMN_ENTRIES = 32  # to repay clearing and adding a second array of the columns
_MOST_ROOM = 8  # times `Tuning.slab_cells`
_BLOCKED_CELLS = 2**21  # each slab gathers the columns' operands into the cache anew, which costs more
# Long rows outgrow the cache anyway. On fewer than these BLAS is slow, and starting a slab takes as long as running it.
_LEAST_ROWS, _MOST_CELLS = 64, 2**22
_SLAB_OPERATIONS = 2e8  # about a tenth of a second: between slabs a task looks whether it is still wanted
_LEAST_COLUMNS, _GRID_ROWS = 256, 256  # of a slab that is cut both ways


def build_pass(pipeline: Pipeline, group: Group, inputs: Sequence[Input], settings: Settings) -> Pass:
    kernels, tuning = settings.kernels, settings.tuning
    block_entries = _block_entries(pipeline, group, inputs, tuning)
    if not block_entries and _has_series_by_row(list(group.values())):
        block_entries = tuning.series_entries
    kept, waiting = kept_buffers(pipeline, group), dict(group)
    steps: list[Stage | Fused] = []

    def ready() -> list[int]:
        unmade = {stage.target for stage in waiting.values()}
        return [at for at, stage in waiting.items() if not any(op.attr in unmade for op in stage.loads)]

    while waiting:
        if plain := [at for at in ready() if kernels == "never" or not can_compile(group[at], tuning)]:
            steps += map(waiting.pop, plain)
            continue
        run = {(at := ready()[0]): waiting.pop(at)}
        while joining := [n for n in ready() if _may_join(group[n], list(run.values()), pipeline, tuning)]:
            at = min(joining, key=lambda n: _starts_sweep(group[n], group[at]) and block_entries > 0)
            run[at] = waiting.pop(at)
        least = _COMPILE_SPARSE if any(pipeline.steps[at].entries for at in run) else _COMPILE_DENSE
        lone_product = len(run) == 1 and next(iter(run.values())).method == "blas"
        is_repaid = kernels == REPEATED and any(pipeline.steps[at].entries >= _COMPILE_ENTRIES for at in run)
        if not lone_product and (
            kernels == "always" or is_repaid or sum(pipeline.steps[at].seconds for at in run) > least
        ):
            needed = kept | {op.attr for stage in waiting.values() for op in stage.loads}
            staged = {
                stage.target
                for at, stage in run.items()
                if _gains_by_staging(stage, pipeline.steps[at].entries, pipeline)
            }
            entries = block_entries if any(stage.iterated for stage in run.values()) else 0
            kernel = write_kernel(tuple(run.values()), pipeline.buffers, needed, tuning, entries > 0, staged)
            steps.append(kernel._replace(block_entries=entries))
        else:
            steps += run.values()
    for stage in group.values():
        if (fused := _ranked_product(stage, group, pipeline)) and fused.stages[0].target not in kept:
            steps = [fused if step is stage else step for step in steps if step is not fused.stages[0]]
    return Pass(tuple(steps), kept)


def _ranked_product(ranking: Stage, group: Group, pipeline: Pipeline) -> RankedProduct | None:
    """The two stages fused, if the stage ranks the whole rows of a sparse product that nothing else reads."""
    if ranking.method != "top" or len(ranking.loads) > 1 or len(ranking.loads[0].labels) != 2:
        return None
    lines = ranking.loads[0]
    product = next((stage for stage in group.values() if stage.target == lines.attr), None)
    readers = sum(op.attr == lines.attr for stage in group.values() for op in stage.loads)
    if product is None or product.method != "product" or readers > 1 or 0 not in lines.labels:
        return None
    fused, same_dtype = RankedProduct((product, ranking)), lines.dtype == pipeline.buffers[ranking.target].dtype
    return fused if same_dtype and 0 not in ranking.whole_labels and {*product.split} <= {fused.row_label} else None


def _block_entries(pipeline: Pipeline, group: Group, inputs: Sequence[Input], tuning: Tuning) -> int:
    """The entries of a block of rows, or 0 if it is better to finish one row before the next than one chunk of columns.

    A block keeps the gathered rows in the cache for the next matrix row, and a single row for the next stage.
    """
    iterating = [stage for stage in group.values() if stage.iterated]
    gathers = Counter(
        b
        for stage in iterating
        for b in {b for b, labels in accesses(stage) if len(labels) > 1 and gathered_row(stage, labels, tuning)}
    )
    if not iterating or max(gathers.values(), default=0) > _MOST_GATHERS or len(iterating[0].iterated_labels) != 2:
        return 0
    slot = pipeline.leaves.get(iterating[0].ops[iterating[0].iterated[0]].attr)
    pieces = 1 if slot is None else len(inputs[slot].chunks[1])
    if slot is None or pieces < 2 or inputs[slot].stored <= tuning.row_entries * pieces * inputs[slot].shape[0]:
        return 0
    return inputs[slot].stored if gathers else tuning.block_entries


def _has_series_by_row(stages: Sequence[Stage]) -> bool:
    """Whether the stages have one number for each row, and take a costly function of it. Between two loops over that
    row's entries it would be taken alone, and the processor would wait for it."""
    if any((len(stage.iterated_labels), len(stage.sizes)) not in ((0, 1), (2, 2)) for stage in stages):
        return False
    return any(is_series(op) and bool(op.labels) for stage in stages if not stage.iterated for op in stage.ops)


def _gains_by_staging(stage: Stage, entries: float, pipeline: Pipeline) -> bool:
    return (
        can_stage(stage, pipeline.buffers) and entries > _LEAST_COLUMN_ENTRIES * stage.sizes[stage.iterated_labels[1]]
    )


def _starts_sweep(stage: Stage, last: Stage) -> bool:
    return bool(stage.iterated) != bool(last.iterated)


def _may_join(stage: Stage, run: list[Stage], pipeline: Pipeline, tuning: Tuning) -> bool:
    if not can_compile(stage, tuning) or any(member.split[:1] != (row_label(member),) for member in (stage, run[0])):
        return False
    unfinished = {member.target for member in run if pipeline.buffers[member.target].sparse}
    patterns = {_pattern(member) for member in (stage, *run) if member.iterated}
    return len(patterns) <= 1 and not any(op.attr in unfinished for op in stage.loads)


def _pattern(stage: Stage) -> tuple[object, ...]:
    loads = [stage.ops[at] for at in stage.iterated]
    return tuple((op.attr, tuple(map(stage.iterated_labels.index, op.labels))) for op in loads)


class Slabber:
    """Slabs end where the largest input's chunks do, so that reading one copies nothing."""

    def __init__(self, work: Pass, group: Group, pipeline: Pipeline, site: Site) -> None:
        inputs, machine, tuning = site.inputs, site.machine, site.settings.tuning
        self.edges: Sequence[int] = ()
        self.column_edges: Sequence[int] = ()
        largest = 0.0
        for stage in group.values():
            for buffer, labels in accesses(stage) if stage.split else ():
                axis, *further = split_axes(stage, labels)
                if buffer in pipeline.leaves and axis is not None:
                    leaf = inputs[pipeline.leaves[buffer]]
                    if (weight := pipeline.weight(buffer)) > largest:
                        self.edges, largest = list(itertools.accumulate(leaf.chunks[axis])), weight
                        across = [leaf.chunks[n] for n in further if n is not None and not leaf.sparse]
                        self.column_edges = list(itertools.accumulate(across[0])) if across else ()
        self.cells = sum(self._temporary_cells(step, work, pipeline) for step in work.steps)
        first = next(iter(group.values()))
        operations = sum(pipeline.steps[at].seconds for at in group) / machine.element
        self.operations = operations / math.prod(first.sizes[label] for label in first.split)  # for a cell of the box
        blocked = any(isinstance(step, Kernel) and step.block_entries > tuning.block_entries for step in work.steps)
        # Of many steps, only the last few have their temporaries in use, and Python starts each in every slab.
        self.room = _BLOCKED_CELLS if blocked else tuning.slab_cells * min(max(1, len(work.steps) // 2), _MOST_ROOM)

    def slabs(self, box: Box) -> tuple[Box, ...]:
        if not box:
            return ((),)
        columns: list[Box] = [()]
        if len(box) > 1:
            widest = max(_LEAST_COLUMNS, self.room / self.cells / _GRID_ROWS) if self.cells else box[1][1]
            columns = [(pair,) for pair in _ranges(box[1], self.column_edges, int(widest))]
        width = max(math.prod(extents(column)) for column in columns)
        per_row = self.cells * width
        rows = max(self.room / per_row, min(_LEAST_ROWS, _MOST_CELLS / per_row)) if per_row else box[0][1]
        if rows * width * self.operations > _SLAB_OPERATIONS:
            rows = _SLAB_OPERATIONS / width / self.operations
        return tuple((pair, *rest) for pair in _ranges(box[0], self.edges, max(1, int(rows))) for rest in columns)

    @staticmethod
    def _temporary_cells(step: Stage | Fused, work: Pass, pipeline: Pipeline) -> float:
        """The temporary cells that a step needs for each cell of the pass's box."""
        if isinstance(step, RankedProduct):
            return 0
        stages = step.stages if isinstance(step, Kernel) else (step,)
        temporaries = {stage.target for stage in stages} - work.outputs
        if isinstance(step, Kernel):
            temporaries &= {slot.buffer for slot in step.slots if slot.role in ("add", "assign")}
        cells = 0.0
        for stage in stages:
            box = math.prod(stage.sizes[label] for label in stage.split)
            # A sparse value that a product makes may be far larger than any input.
            if stage.target in temporaries and (stage.method == "product" or not pipeline.buffers[stage.target].sparse):
                cells += pipeline.stored[stage.target] / box
            if stage is step and stage.method == "loop" and not stage.iterated:
                cells += stage.cells / box
        return cells


def _ranges(whole: Range, edges: Sequence[int], most: int) -> list[Range]:
    """Ranges of at most this length, which cross no edge."""
    inside = sorted({*whole, *(edge for edge in edges if whole[0] < edge < whole[1])})
    return [pair for low, high in itertools.pairwise(inside) for pair in _even(low, high, most)]


def _even(low: int, high: int, most: int) -> list[Range]:
    count = math.ceil((high - low) / most)
    return list(itertools.pairwise(low + (high - low) * n // count for n in range(count + 1)))
