"""Writes a schedule out as jobs, each of which runs directly or becomes one Dask task."""

import bisect
import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..cluster.placement import Place
from ..ir.inputs import Output
from ..ir.nodes import Top
from ..ir.sharding import Edges
from ..plan.schedule.groups import Group
from ..plan.schedule.layouts import Schedule
from ..plan.schedule.routes import Along, Routing, routed
from ..plan.schedule.tiling import Tiling
from ..plan.traffic import is_worth_picking, team_size
from ..runtime.boxes import chunk_boxes, extents, overlap, with_item
from ..runtime.program import Block, Box, Chunk, Job, Leg, Pass, Range, Stage
from ..runtime.task import Packed
from .passes import Slabber, build_pass

ChunkIndex = tuple[int, ...]
Region = tuple[int, Box]
Takes = Mapping[int, Iterable[int]]  # the buffers to take from each of some earlier jobs
_LEFT_TO_USERS = 4  # partial results, which are added sooner than another round of tasks starts
_SHARED_CELLS = 2**16, 2**28  # between which threads share one array, rather than copy its parts


class Template(NamedTuple):
    """A job, and where its arguments come from. It holds no names, so one plan serves many graphs."""

    job: Job
    kind: str  # allocate, route, tile, stages, pick, relay, combine, result
    scalars: tuple[int, ...]  # slots of the program
    chunks: tuple[tuple[int, ChunkIndex], ...]  # an input's slot, and the index of one of its chunks
    after: tuple[int, ...]  # earlier templates
    result: tuple[int, ChunkIndex] | None = None  # which output's chunk it makes
    packed: Packed | None = None
    place: Place | None = None
    # Of a job that depends only on inputs that stay, a digest of its work. Its result can be kept from run to run.
    resident: str = ""


class _Owner(NamedTuple):
    """The span of an axis that one worker holds."""

    span: Range
    place: Place | None  # if it is known


def write_jobs(schedule: Schedule) -> list[Template]:
    writer = _JobWriter(schedule)
    for level in _levels(schedule):
        writer.add_single([group for group, tiling in level if tiling.tasks == 1])
        for group, tiling in level:
            if tiling.tasks > 1:
                writer.add_parallel(group, tiling)
    for number, output in enumerate(schedule.site.outputs):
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
    def __init__(self, schedule: Schedule) -> None:
        self.site, pipeline, inputs = schedule.site, schedule.pipeline, schedule.site.inputs
        self.machine, self.shares_memory = self.site.machine, not self.site.machine.is_cluster
        self.allocated: dict[int, int] = {}  # the job that allocates each shared result
        self.pipeline = pipeline._replace(buffers=dict(pipeline.buffers), stored=dict(pipeline.stored))
        self.inputs, self.settings = inputs, self.site.settings
        self.extended = self.site.settings.precision == "extended"
        self.residents: dict[str, int] = {}
        self.compact: dict[Along, int] = {}  # the buffer that holds a value's lines on a route
        self.sent: dict[
            Hashable, list[list[int]]
        ] = {}  # the jobs from which each worker gets a routed or relayed value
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
            work = build_pass(self.pipeline, group, self.inputs, self.settings)
            passes.append((work, Slabber(work, group, self.pipeline, self.site).slabs(box)))
            reads += _reads(group, box)
        if groups:
            merged = {at: stage for group in groups for at, stage in group.items()}
            made = {stage.target: self._whole(stage.target) for stage in merged.values()}
            # An overflow in one of BLAS's own threads would go unseen.
            is_monitored = any(stage.reordered and stage.method == "blas" for stage in merged.values())
            self._add_stages(merged, passes, reads, made, is_monitored)

    def add_parallel(self, group: Group, tiling: Tiling) -> None:
        routing, relayed, scattered, tiled = tiling.moves
        boxes, routes, gathered, leg, running = tiling.boxes, list[int](), list[Takes](), None, group
        workers = self._by_worker([(n, len(boxes)) for n in range(len(boxes))])
        if routing:
            routes = [self._route(routing, boxes, tasks) for tasks in workers]
            gathered = self._gather(routing, routes)
            leg, running = self._working_leg(routing), routed(group, routing, self.compact)
        work = build_pass(self.pipeline, running, self.inputs, self.settings)
        slabber = Slabber(work, running, self.pipeline, self.site)
        uses_blas = any(isinstance(step, Stage) for step in work.steps)
        if self.shares_memory:
            self._gather_whole_inputs(group, tiling)
            self._allocate_results(group)
        places = tuple((tasks[0], len(boxes)) for tasks in workers)
        bundles = {buffer: self._relay(buffer, places) for buffer in relayed}
        for worker, tasks in enumerate(workers):
            for n in tasks:
                box, place = boxes[n], (n, len(boxes))
                made = {stage.target: stage.box_of(stage.labels, box) for stage in group.values()}
                reads = _reads(running, box)
                given: dict[int, Iterable[int]] = {self._tile(r, place): [r[0]] for r in reads if r[0] in tiled}
                given |= {job: [buffer] for buffer in relayed for job in bundles[buffer][worker]}
                if routing:
                    reads = [(buffer, overlap(region, self._whole(buffer)) or region) for buffer, region in reads]
                    given = {**given, **gathered[worker], routes[worker]: ()}
                self._add_stages(group, [(work, slabber.slabs(box))], reads, made, uses_blas, place, given, leg)
        routed_sums = [along for along in routing.sums if along[0] in work.outputs] if routing else []
        self._return(routed_sums, routes)
        together = defaultdict(list)
        for buffer in sorted(work.outputs - {buffer for buffer, _ in routed_sums}):
            for n, (box, jobs) in enumerate(made_as := list(self.tiles[buffer].items())):
                if buffer in scattered:
                    self._scatter(buffer, box)
                else:
                    together[tuple(jobs), (n, len(made_as))].append((buffer, box))
        for (makers, home), regions in together.items():
            self._add_up(list(makers), regions, tiling.fan_in, home)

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
        given: Takes | None = None,
        leg: Leg | None = None,
    ) -> None:
        others = (op.attr for at, step in enumerate(self.pipeline.steps) if at not in stages for op in step.stage.loads)
        keep = tuple(sorted(made.keys() & {*others, *(ref.node for ref in self.pipeline.outputs)}))
        template = self._template("stages", [read for read in reads if read[0] not in made], set(made), place, given)
        for buffer in keep:
            self.tiles[buffer][made[buffer]].append(len(self.templates))
        is_routed = {buffer for buffer, _ in leg.axes} if leg else set()
        rounded = self._rounded(self.partial.intersection(keep) - is_routed if place else ())
        at = self._add(
            template, passes=tuple(passes), keep=keep, single_threaded=single_threaded, leg=leg, rounded=rounded
        )
        self.made[at] = [(buffer, made[buffer]) for buffer in keep]

    def _add(self, template: Template, **fields: object) -> int:
        """Adds the template, with these fields in its job. Returns its number."""
        self.templates.append(template._replace(job=template.job._replace(**fields)))  # type: ignore[arg-type]
        return len(self.templates) - 1

    def _add_resident(self, template: Template, **fields: object) -> int:
        template = template._replace(job=template.job._replace(**fields))  # type: ignore[arg-type]
        earlier = [self.templates[at].resident for at in template.after]
        work = template.job, [index for _, index in template.chunks], template.place, earlier
        digest = hashlib.blake2b(repr(work).encode(), digest_size=16).hexdigest()
        if (key := f"{digest} {template.chunks} {template.after}") not in self.residents:
            self.residents[key] = self._add(template._replace(resident=digest))
        return self.residents[key]

    def _rounded(self, buffers: Iterable[int]) -> tuple[int, ...]:
        return () if self.shares_memory else tuple(sorted(self.pipeline.rounded.intersection(buffers)))

    def _worker(self, place: Place) -> int:
        """The number of the worker that runs a task, if all have as many threads."""
        return place[0] * max(1, self.machine.workers) // place[1]

    def _by_worker(self, places: Sequence[Place]) -> list[list[int]]:
        """The positions of the places, in a list for each worker."""
        return [list(run) for _, run in itertools.groupby(range(len(places)), lambda at: self._worker(places[at]))]

    def _makers_by_worker(self, jobs: Sequence[int]) -> list[tuple[Place, list[int]]]:
        places = [self.templates[job].place or (0, 1) for job in jobs]
        return [(places[run[0]], [jobs[at] for at in run]) for run in self._by_worker(places)]

    def _tile(self, region: Region, place: Place) -> int:
        """The job that holds a grid's tile of an input."""
        return self._add_resident(self._template("tile", [region], set(), place), combine=(region,))

    def _route(self, routing: Routing, boxes: Sequence[Box], tasks: Sequence[int]) -> int:
        """The job that lists the route of one worker's tasks. It names no buffer, so that programs can share it."""
        span, blocks = (boxes[tasks[0]][0][0], boxes[tasks[-1]][0][1]), {}
        for n, buffer in enumerate(routing.sources):
            found = self._blocks(buffer, with_item(self._whole(buffer), 1 - routing.axis, span))
            blocks.update({chunk: block._replace(buffer=n) for chunk, block in found})
        buffers = dict(enumerate(self.pipeline.buffers[buffer] for buffer in routing.sources))
        leg = Leg("list", tuple((n, routing.axis) for n in buffers), (0, routing.length))
        job = Job(buffers, frozenset(), (), tuple(blocks.values()), (), (), leg=leg)
        return self._add_resident(Template(job, "route", (), tuple(blocks), (), place=(tasks[0], len(boxes))))

    def _index(self, routes: Sequence[int], owner: _Owner) -> int:
        template = self._template("route", [], set(), owner.place, dict.fromkeys(routes, ()))
        return self._add_resident(template, leg=Leg("index", span=owner.span))

    def _working_leg(self, routing: Routing) -> Leg:
        matrices = ((buffer, routing.axis) for buffer in routing.matrices)
        operands = ((self.compact[along], along[1]) for along in routing.reads)
        return Leg("work", (*matrices, *operands, *routing.sums), (0, routing.length))

    def _gather(self, routing: Routing, routes: Sequence[int]) -> list[Takes]:
        """For each route, the jobs that send it its lines of the operands. Values with the same owners share those."""
        by_owners, pipeline = defaultdict(list), self.pipeline
        for along in routing.reads:
            if along not in self.compact:
                compact = self.compact[along] = max(pipeline.buffers) + 1
                pipeline.buffers[compact], pipeline.stored[compact] = (
                    pipeline.buffers[along[0]],
                    pipeline.stored[along[0]],
                )
            if (along, *routes) not in self.sent:
                by_owners[self._holders(*along)].append(along)
        for owners, values in by_owners.items():
            senders: list[list[int]] = [[] for _ in routes]
            keep = tuple(self.compact[along] for along in values)
            rounded = tuple(self.compact[along] for along in values if along[0] in pipeline.rounded)
            for owner in owners:
                reads = [(buffer, with_item(self._whole(buffer), axis, owner.span)) for buffer, axis in values]
                template = self._template("pick", reads, set(keep), owner.place, {self._index(routes, owner): ()})
                for reader, jobs in enumerate(senders):
                    leg = Leg("send", tuple(values), owner.span, reader)
                    jobs.append(self._add(template, leg=leg, keep=keep, rounded=rounded))
            self.sent |= {(along, *routes): senders for along in values}
        gathered: list[dict[int, list[int]]] = [defaultdict(list) for _ in routes]
        for along in routing.reads:
            for takes, jobs in zip(gathered, self.sent[along, *routes], strict=True):
                for job in jobs:
                    takes[job].append(self.compact[along])
        return list(gathered)

    def _relay(self, buffer: int, places: tuple[Place, ...]) -> list[list[int]]:
        """For the worker at each place, the jobs of its team that hold a value's bundles."""
        if (buffer, places) not in self.sent:
            whole, team = self._whole(buffer), team_size(len(places))
            axis, owners = max(
                ((a, self._holders(buffer, a)) for a in range(len(whole))), key=lambda pair: len(pair[1])
            )
            edges = sorted({owners[len(owners) * n // team].span[0] for n in range(team)} | {whole[axis][1]})
            regions = [(buffer, with_item(whole, axis, span)) for span in itertools.pairwise(edges)]
            teams, rounded = len(places) // team, self._rounded([buffer])
            relays = [
                [
                    self._add(self._template("relay", [region], set(), place), combine=(region,), rounded=rounded)
                    for region, place in zip(regions, places[n * team :], strict=False)
                ]
                for n in range(teams)
            ]
            self.sent[buffer, places] = [
                relays[n // team if n < team * teams else n % teams] for n in range(len(places))
            ]
        return self.sent[buffer, places]

    def _holders(self, buffer: int, axis: int) -> tuple[_Owner, ...]:
        """The owners of a buffer's lines, as it now lies."""
        if buffer not in self.pipeline.leaves:
            places = {box[axis]: self.templates[jobs[0]].place for box, jobs in self.tiles[buffer].items()}
            return self._owners(sorted(places), [places[span] for span in sorted(places)])
        slot = self.pipeline.leaves[buffer]
        spans = [(low, high) for low, high in itertools.pairwise(self.edges[slot][axis]) if low < high]
        sharding = self.site.location_of_input(buffer, slot).sharding
        if sharding is None or sharding.split != (axis,):
            return self._owners(spans, [None] * len(spans))
        return self._owners(spans, [sharding.place([low] * (axis + 1)) for low, _ in spans])

    def _owners(self, spans: Sequence[Range], places: Sequence[Place | None]) -> tuple[_Owner, ...]:
        """Consecutive spans, joined where they lie on one worker. Those without a place are taken to be dealt out."""
        runs = self._by_worker([place or (n, len(spans)) for n, place in enumerate(places)])
        return tuple(_Owner((spans[run[0]][0], spans[run[-1]][1]), places[run[0]]) for run in runs)

    def _adders(self, buffer: int, axis: int, span: Range, makers: Sequence[Place]) -> tuple[_Owner, ...]:
        """The owners of a span of a sum: those of a loop's shards, or else the workers that made it."""
        (low, high), length = span, self.pipeline.buffers[buffer].shape[axis]
        if (along := self.site.mesh.axis((buffer, axis), length)) and {low, high} <= set(along.edges):
            edges: Edges = along.edges
            inside = range(edges.index(low), edges.index(high))
            return self._owners([(edges[n], edges[n + 1]) for n in inside], [(n, len(edges) - 1) for n in inside])
        spans = itertools.pairwise(low + (high - low) * n // len(makers) for n in range(len(makers) + 1))
        return tuple(_Owner(part, place) for part, place in zip(spans, makers, strict=True) if part[0] < part[1])

    def _return(self, sums: Sequence[Along], routes: Sequence[int]) -> None:
        """Sends the partial sums on each route to the owners of their lines, who add them up."""
        if not sums:
            return
        first, axis = sums[0]
        workers = self._makers_by_worker(self.tiles[first][self._whole(first)])
        owners = self._adders(first, axis, self._whole(first)[axis], [place for place, _ in workers])
        keep = tuple(buffer for buffer, _ in sums)
        for buffer in keep:
            self.tiles[buffer].clear()
        for owner in owners:
            pieces = []
            for (place, makers), route in zip(workers, routes, strict=True):
                template = self._template("pick", [], set(keep), place, {**dict.fromkeys(makers, keep), route: ()})
                leg = Leg("return", tuple(sums), owner.span)
                pieces.append(self._add(template, leg=leg, keep=keep, rounded=self._rounded(keep)))
            given = {**dict.fromkeys(pieces, keep), self._index(routes, owner): ()}
            template = self._template("combine", [], set(keep), owner.place, given)
            total = self._add(template, leg=Leg("add", tuple(sums), owner.span), keep=keep)
            self.made[total] = [(buffer, with_item(self._whole(buffer), axis, owner.span)) for buffer, axis in sums]
            for buffer, box in self.made[total]:
                self.tiles[buffer][box] = [total]

    def _scatter(self, buffer: int, box: Box) -> None:
        """Has each owner add up its span of a region's partial sums. A worker first adds up its own."""
        workers, shape = self._makers_by_worker(self.tiles[buffer].pop(box)), self.pipeline.buffers[buffer].shape
        (axis,) = self.site.mesh.sharding(buffer, shape).split or (extents(box).index(max(extents(box))),)
        for owner in self._adders(buffer, axis, box[axis], [place for place, _ in workers]):
            region, pieces = (buffer, with_item(box, axis, owner.span)), []
            for place, makers in workers:
                template = self._template("pick", [], {buffer}, place, dict.fromkeys(makers, (buffer,)))
                pieces.append(self._add(template, combine=(region,), rounded=self._rounded([buffer])))
            template = self._template("combine", [], {buffer}, owner.place, dict.fromkeys(pieces, (buffer,)))
            total = self._add(template, combine=(region,))
            self.made[total], self.tiles[buffer][region[1]] = [region], [total]

    def _add_up(self, jobs: list[int], regions: list[Region], fan_in: int, home: Place) -> None:
        """Adds partial results in a tree, whose root is at `home`. A few are left for their users to add, which saves a
        round, unless each further one would keep a link busy for longer than that."""
        is_light = self.machine.transfer(sum(map(self._nbytes, regions))) * (len(jobs) > 2) <= self.machine.hop
        while len(jobs) > (min(_LEFT_TO_USERS, fan_in) if is_light else 1):
            batches, jobs = [jobs[n : n + fan_in] for n in range(0, len(jobs), fan_in)], []
            for batch in batches:
                for buffer, box in regions:
                    self.tiles[buffer][box] = batch
                place = None if self.shares_memory else self.templates[batch[0]].place if batches[1:] else home
                rounded = self._rounded(buffer for buffer, _ in regions)
                jobs.append(
                    self._add(self._template("combine", regions, set(), place), combine=(*regions,), rounded=rounded)
                )
        for buffer, box in regions:
            self.tiles[buffer][box] = jobs

    def _template(
        self, kind: str, reads: list[Region], made: set[int], place: Place | None = None, given: Takes | None = None
    ) -> Template:
        """A job that reads these regions. It takes the `given` buffers from just those jobs, which come last."""
        pipeline, given = self.pipeline, given or {}
        blocks: dict[tuple[int, ChunkIndex], Block] = {}
        wanted: dict[int, dict[int, Box]] = defaultdict(dict)
        settled = {buffer for buffers in given.values() for buffer in buffers}
        for buffer, box in dict.fromkeys(read for read in reads if read[0] not in settled):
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
            is_only = kind in ("result", "pick") and len(wanted) == 1 and place is None  # so Dask runs it there
            is_local = self.shares_memory or is_only or self._are_together(place, self.templates[maker].place)
            takes[maker if is_local else self._picked(maker, regions)].update(regions)
        for buffer in sorted(made & self.allocated.keys()):
            takes[self.allocated[buffer]].add(buffer)
        for maker, taken_buffers in given.items():
            takes[maker].update(taken_buffers)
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

    def _are_together(self, first: Place | None, second: Place | None) -> bool:
        """Whether two tasks run on one worker. Outside a loop, Dask places them, by their data."""
        if first is None or second is None:
            return False
        return self._worker(first) == self._worker(second) if self.site.is_loop else first == second

    def _picked(self, maker: int, wanted: dict[int, Box]) -> int:
        """A job that picks some regions from another's result. Dask moves a job's result whole. So where little of it
        is wanted elsewhere, another job picks that out."""
        regions, machine = tuple(sorted(wanted.items())), self.machine
        spared = sum(map(self._nbytes, self.made[maker])) - sum(map(self._nbytes, regions))
        if not is_worth_picking(spared, machine):
            return maker
        small = dict(piece for piece in self.made[maker] if not is_worth_picking(4 * self._nbytes(piece), machine))
        if wanted.keys() <= small.keys():  # one pick serves all their users
            wanted, regions = small, tuple(sorted(small.items()))
        if (maker, regions) not in self.picks:
            template = self._template("pick", [], set(wanted), self.templates[maker].place, {maker: wanted})
            self.picks[maker, regions] = self._add(template, combine=regions, rounded=self._rounded(wanted))
        return self.picks[maker, regions]

    def _nbytes(self, region: Region) -> float:
        buffer, box = region
        share = math.prod(extents(box)) / math.prod(self.pipeline.buffers[buffer].shape)
        return self.pipeline.bytes_sent(buffer) * share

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
