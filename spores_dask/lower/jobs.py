"""Writes a schedule out as jobs, each of which runs directly or becomes one Dask task."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..cluster.placement import Place
from ..config import Settings
from ..ir.inputs import Input, Output
from ..ir.nodes import Top
from ..plan.machine import Machine
from ..runtime.boxes import chunk_boxes, extents, overlap
from ..runtime.program import Block, Box, Chunk, Job, Pass, Stage
from ..runtime.task import Packed
from .groups import Group
from .passes import Slabber, build_pass
from .schedule import Schedule
from .tiling import Tiling

ChunkIndex = tuple[int, ...]
Region = tuple[int, Box]
_WORTH_A_PICK = 2**20  # bytes that need not move
_LEFT_TO_USERS = 4  # partial results, which are added sooner than another round of tasks starts
_SHARED_CELLS = 2**16, 2**28  # between which threads share one array, rather than copy its parts


class Template(NamedTuple):
    """A job, and where its arguments come from. It holds no names, so one plan serves many graphs."""

    job: Job
    kind: str  # allocate, stages, pick, combine, result
    scalars: tuple[int, ...]  # slots of the program
    chunks: tuple[tuple[int, ChunkIndex], ...]  # an input's slot, and the index of one of its chunks
    after: tuple[int, ...]  # earlier templates
    result: tuple[int, ChunkIndex] | None = None  # which output's chunk it makes
    packed: Packed | None = None
    place: Place | None = None


def write_jobs(
    schedule: Schedule, inputs: Sequence[Input], outputs: Sequence[Output], settings: Settings, machine: Machine
) -> list[Template]:
    writer = _JobWriter(schedule, inputs, settings, machine)
    for level in _levels(schedule):
        writer.add_single([group for group, tiling in level if tiling.tasks == 1])
        for group, tiling in level:
            if tiling.tasks > 1:
                writer.add_parallel(group, tiling)
    for number, output in enumerate(outputs):
        writer.add_result(number, output)
    return writer.finish()


def _levels(schedule: Schedule) -> list[list[tuple[Group, Tiling]]]:
    """Groups by how many rounds of tasks come before them. Groups of one task share their round's."""
    made: dict[int, tuple[int, bool]] = {}
    levels = defaultdict(list)
    for group, tiling in schedule.groups:
        single = tiling.tasks == 1
        below = [made[op.attr] for stage in group.values() for op in stage.loads if op.attr in made]
        level = max((level + (not (single and alone)) for level, alone in below), default=0)
        made.update({stage.target: (level, single) for stage in group.values()})
        levels[level].append((group, tiling))
    return [levels[level] for level in sorted(levels)]


class _JobWriter:
    def __init__(self, schedule: Schedule, inputs: Sequence[Input], settings: Settings, machine: Machine) -> None:
        self.machine, self.shares_memory = machine, not machine.is_cluster
        self.allocated: dict[int, int] = {}  # the job that allocates each shared result
        self.pipeline, self.inputs, self.kernels = schedule.pipeline, inputs, settings.kernels
        self.extended = settings.precision == "extended"
        self.templates: list[Template] = []
        self.made: dict[int, list[Region]] = defaultdict(list)  # by each job of stages
        self.picks: dict[tuple[int, tuple[Region, ...]], int] = {}
        self.tiles: dict[int, dict[Box, list[int]]] = defaultdict(lambda: defaultdict(list))
        self.edges = [[[0, *itertools.accumulate(chunks)] for chunks in leaf.chunks] for leaf in inputs]
        stages = [stage for group, _ in schedule.groups for stage in group.values()]
        self.partial = frozenset(
            stage.target for stage in stages if not {*stage.split, *stage.iterated_labels} <= set(stage.labels)
        )

    def add_single(self, groups: list[Group]) -> None:
        passes, reads = [], []
        for group in groups:
            first = next(iter(group.values()))
            box = tuple((0, first.sizes[label]) for label in first.split)
            work = build_pass(self.pipeline, group, self.inputs, self.kernels)
            passes.append((work, Slabber(work, group, self.pipeline, self.inputs, self.machine).slabs(box)))
            reads += _reads(group, box)
        if groups:
            merged = {at: stage for group in groups for at, stage in group.items()}
            made = {stage.target: self._whole(stage.target) for stage in merged.values()}
            # An overflow in one of BLAS's own threads would go unseen.
            is_monitored = any(stage.reordered and stage.method == "blas" for stage in merged.values())
            self._add_stages(merged, passes, reads, made, is_monitored)

    def add_parallel(self, group: Group, tiling: Tiling) -> None:
        work = build_pass(self.pipeline, group, self.inputs, self.kernels)
        slabber = Slabber(work, group, self.pipeline, self.inputs, self.machine)
        uses_blas = any(isinstance(step, Stage) for step in work.steps)
        if self.shares_memory:
            self._gather_whole_inputs(group, tiling)
            self._allocate_results(group)
        for n, box in enumerate(tiling.boxes):
            made = {stage.target: stage.box_of(stage.labels, box) for stage in group.values()}
            self._add_stages(
                group, [(work, slabber.slabs(box))], _reads(group, box), made, uses_blas, (n, tiling.tasks)
            )
        together = defaultdict(list)
        for buffer in sorted(work.outputs):
            for box, jobs in self.tiles[buffer].items():
                together[tuple(jobs)].append((buffer, box))
        for makers, regions in together.items():
            self._add_up(list(makers), regions, tiling.fan_in)

    def add_result(self, number: int, output: Output) -> None:
        ref = self.pipeline.outputs[number]
        sparse = self.pipeline.buffers[ref.node].sparse or bool(output.sparse)
        indices = itertools.product(*(range(len(chunks)) for chunks in output.chunks))
        for index, place in zip(indices, chunk_boxes(output.chunks), strict=True):
            box, shape = tuple(place[axis] for axis in ref.labels), tuple(high - low for low, high in place)
            chunk = Chunk(ref.node, box, ref.labels, shape, output.dtype, sparse, output.chunk_type)
            template = self._template("result", [(ref.node, box)], set())
            self.templates.append(template._replace(job=template.job._replace(chunk=chunk), result=(number, index)))

    def finish(self) -> list[Template]:
        """A job whose only user just cuts one result from it makes that result itself."""
        users = defaultdict(list)
        for at, template in enumerate(self.templates):
            for earlier in template.after:
                users[earlier].append(at)
        gone = set()
        for earlier, (at, *others) in users.items():
            source, last = self.templates[earlier], self.templates[at]
            if not others and last.kind == "result" and last.after == (earlier,):
                self.templates[at] = source._replace(job=source.job._replace(chunk=last.job.chunk), result=last.result)
                gone.add(earlier)
        kept = [at for at in range(len(self.templates)) if at not in gone]
        number = {at: n for n, at in enumerate(kept)}
        finished = (self.templates[at] for at in kept)
        return [t._replace(after=tuple(number[n] for n in t.after), packed=Packed(t.job)) for t in finished]

    def _gather_whole_inputs(self, group: Group, tiling: Tiling) -> None:
        """An input that every task reads whole is put together once."""
        for buffer, box in dict.fromkeys(_reads(group, tiling.boxes[0])):
            leaf = self.inputs[self.pipeline.leaves[buffer]] if buffer in self.pipeline.leaves else None
            if leaf is None or leaf.sparse or box != self._whole(buffer) or self.tiles[buffer] or tiling.tasks <= 2:
                continue
            if leaf.stored > _SHARED_CELLS[0] and max(map(len, leaf.chunks)) > 1:
                template = self._template("combine", [(buffer, box)], set())
                self.tiles[buffer][box] = [len(self.templates)]
                self.templates.append(template._replace(job=template.job._replace(combine=((buffer, box),))))

    def _allocate_results(self, group: Group) -> None:
        made = {stage.target for stage in group.values() if stage.target not in self.partial}
        orders = {
            ref.node: tuple(sorted(range(len(ref.labels)), key=ref.labels.__getitem__))
            for ref in self.pipeline.outputs
            if ref.node in made
            and not self.pipeline.buffers[ref.node].sparse
            and _SHARED_CELLS[0] < self.pipeline.stored[ref.node] < _SHARED_CELLS[1]
        }
        if orders:
            template = self._template("allocate", [], set(orders))
            self.allocated |= dict.fromkeys(orders, len(self.templates))
            self.templates.append(template._replace(job=template.job._replace(allocate=tuple(orders.items()))))

    def _whole(self, buffer: int) -> Box:
        return tuple((0, n) for n in self.pipeline.buffers[buffer].shape)

    def _add_stages(
        self,
        stages: Group,
        passes: list[tuple[Pass, tuple[Box, ...]]],
        reads: list[Region],
        made: dict[int, Box],
        single_threaded: bool = False,
        place: Place | None = None,
    ) -> None:
        others = (op.attr for at, step in enumerate(self.pipeline.steps) if at not in stages for op in step.stage.loads)
        keep = tuple(sorted(made.keys() & {*others, *(ref.node for ref in self.pipeline.outputs)}))
        template = self._template("stages", [read for read in reads if read[0] not in made], set(made), place)
        for buffer in keep:
            self.made[len(self.templates)].append((buffer, made[buffer]))
            self.tiles[buffer][made[buffer]].append(len(self.templates))
        self.templates.append(
            template._replace(
                job=template.job._replace(passes=tuple(passes), keep=keep, single_threaded=single_threaded)
            )
        )

    def _add_up(self, jobs: list[int], regions: list[Region], fan_in: int) -> None:
        """Adds partial results in a tree. A few are left for their users to add, which saves a round."""
        while len(jobs) > min(_LEFT_TO_USERS, fan_in):
            batches, jobs = [jobs[n : n + fan_in] for n in range(0, len(jobs), fan_in)], []
            for batch in batches:
                for buffer, box in regions:
                    self.tiles[buffer][box] = batch
                template = self._template("combine", regions, set())
                jobs.append(len(self.templates))
                self.templates.append(template._replace(job=template.job._replace(combine=tuple(regions))))
        for buffer, box in regions:
            self.tiles[buffer][box] = jobs

    def _template(self, kind: str, reads: list[Region], made: set[int], place: Place | None = None) -> Template:
        pipeline = self.pipeline
        blocks: dict[tuple[int, ChunkIndex], Block] = {}
        wanted: dict[int, dict[int, Box]] = defaultdict(dict)
        for buffer, box in dict.fromkeys(reads):
            if buffer in pipeline.leaves and not self.tiles[buffer]:
                blocks.update(self._blocks(buffer, box))
            for tile, jobs in self.tiles[buffer].items():
                for maker in jobs if (part := overlap(tile, box)) is not None else ():
                    is_whole = wanted[maker].get(buffer, part) != part or isinstance(
                        pipeline.buffers[buffer].reducer, Top
                    )
                    wanted[maker][buffer] = tile if is_whole or part is None else part
        takes: dict[int, set[int]] = defaultdict(set)
        for maker, regions in wanted.items():
            follows = (kind == "result" and len(wanted) == 1) or (place and place == self.templates[maker].place)
            takes[maker if self.shares_memory or follows else self._picked(maker, regions)].update(regions)
        for buffer in sorted(made & self.allocated.keys()):
            takes[self.allocated[buffer]].add(buffer)
        blocks = dict(sorted(blocks.items()))
        used = sorted(made | {buffer for buffer, _ in reads})
        scalars = tuple(buffer for buffer in used if buffer in pipeline.scalars)
        buffers, taken = (
            {n: pipeline.buffers[n] for n in used},
            tuple(tuple(sorted(wanted)) for wanted in takes.values()),
        )
        job = Job(
            buffers, self.partial.intersection(used), scalars, tuple(blocks.values()), taken, (), extended=self.extended
        )
        slots = tuple(pipeline.scalars[buffer] for buffer in scalars)
        return Template(job, kind, slots, tuple(blocks), tuple(takes), place=place)

    def _picked(self, maker: int, wanted: dict[int, Box]) -> int:
        """A job that picks some regions from another's result. Dask moves a job's result whole. So where little of it
        is wanted elsewhere, another job picks that out."""
        regions = tuple(sorted(wanted.items()))
        if sum(map(self._nbytes, self.made[maker])) - sum(map(self._nbytes, regions)) < _WORTH_A_PICK:
            return maker
        small = dict(piece for piece in self.made[maker] if self._nbytes(piece) < _WORTH_A_PICK / 4)
        if wanted.keys() <= small.keys():  # one pick serves all their users
            wanted, regions = small, tuple(sorted(small.items()))
        if (maker, regions) not in self.picks:
            buffers = {buffer: self.pipeline.buffers[buffer] for buffer in wanted}
            job = Job(buffers, self.partial.intersection(wanted), (), (), (tuple(wanted),), (), combine=regions)
            self.picks[maker, regions] = len(self.templates)
            self.templates.append(Template(job, "pick", (), (), (maker,)))
        return self.picks[maker, regions]

    def _nbytes(self, region: Region) -> float:
        buffer, box = region
        return self.pipeline.nbytes(buffer) * math.prod(extents(box)) / math.prod(self.pipeline.buffers[buffer].shape)

    def _blocks(self, buffer: int, box: Box) -> Iterable[tuple[tuple[int, ChunkIndex], Block]]:
        slot = self.pipeline.leaves[buffer]
        edges, leaf = self.edges[slot], self.inputs[slot]
        fill = (leaf.fill, self.inputs[slot - leaf.pattern_only].dtype) if leaf.fill else None
        along = [
            [
                n
                for n in range(bisect.bisect_right(bounds, low) - 1, bisect.bisect_left(bounds, high))
                if bounds[n] < bounds[n + 1]
            ]
            for bounds, (low, high) in zip(edges, box, strict=True)
        ]
        for index in itertools.product(*along):
            place = tuple((bounds[n], bounds[n + 1]) for bounds, n in zip(edges, index, strict=True))
            yield (slot, leaf.chunk_index(index)), Block(buffer, place, leaf.axes, fill, leaf.pattern_only)


def _reads(group: Group, box: Box) -> list[Region]:
    return [(op.attr, stage.box_of(op.labels, box)) for stage in group.values() for op in stage.loads]
