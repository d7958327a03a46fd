"""Makes the physical choices for a pipeline, by predicted time: its layout, and what to recompute.

Recomputing gives each user of a very large dense value its own copy, which it can make piece by piece and forget.
"""

import math
from collections import Counter
from collections.abc import Hashable
from functools import cache
from typing import NamedTuple

from ...ir.sharding import grid_widths
from ..machine import Machine
from ..traffic import scheduling
from .exchanges import Site
from .groups import LAYOUTS, SPLIT_ABOVE, Group, group_steps, ties_of
from .stages import CostedStage, Pipeline
from .tiling import Tiler, Tiling, kept_by_each

_NAMES = {"grid": "in a grid", "mixed": "by rows and in a grid"}
_OTHER_LAYOUT = 1.1  # rows suit the way that chunks are stored, so another layout has to be clearly better


class Schedule(NamedTuple):
    """A pipeline's groups in order, each with its tiling. The *layout* says along which axes groups are split."""

    pipeline: Pipeline
    groups: tuple[tuple[Group, Tiling], ...]
    layout: str
    recomputes: bool
    seconds: float
    memory: float  # of the largest task
    held: float  # bytes of the largest value that is kept between tasks, results aside
    site: Site

    @property
    def moved(self) -> float:
        return sum(tiling.moved for _, tiling in self.groups)

    @property
    def link(self) -> float:
        """The bytes over the busiest link of each exchange, in all."""
        return sum(tiling.link for _, tiling in self.groups)

    @property
    def is_routed(self) -> bool:
        return any(tiling.exchange.routes for _, tiling in self.groups)

    @property
    def name(self) -> str:
        return _NAMES.get(self.layout, f"by {self.layout}") + ", recomputing" * self.recomputes

    def fits(self, machine: Machine) -> bool:
        return self.memory <= machine.task_memory and self.held <= machine.task_memory * machine.threads

    def rank(self, machine: Machine) -> tuple[float, float]:
        """The key that orders schedules, best first: first what fits in memory, then what is fast."""
        excess = max(1, self.memory / machine.task_memory, self.held / machine.task_memory / machine.threads)
        if self.site.settings.exchange == "routed" and machine.workers > 1 and not self.is_routed:
            excess *= 2  # so that it comes after those that do as the user asks
        return math.ceil(math.log2(excess)), self.seconds * (1 if self.layout == "rows" else _OTHER_LAYOUT)


def schedules(pipeline: Pipeline, site: Site, by_rows: bool = False) -> list[Schedule]:
    """The ways to run the pipeline, best first. A pipeline that was oriented to run `by_rows` tries no other layout."""
    layouts: tuple[str, ...] = (*LAYOUTS, "mixed") if site.is_loop and _widths(site) else LAYOUTS
    if not any(step.seconds > SPLIT_ABOVE for step in pipeline.steps):
        layouts = LAYOUTS[:1]
    if site.settings.exchange != "auto" and site.machine.is_cluster:
        layouts = ("grid",) if site.settings.exchange == "grid" else layouts[:2]
    if site.settings.layout != "auto":
        layouts = (site.settings.layout,)
    if by_rows:
        layouts = ("rows",) if "rows" in layouts else ()
    found = [_on_best_grid(pipeline, site, layout, False) for layout in layouts]
    if (unshared := unshare(pipeline)) is not None:
        site = site._replace(mesh=site.mesh.extended(ties_of(unshared)))
        found += [_on_best_grid(unshared, site, layout, True) for layout in layouts]
    return sorted(found, key=lambda schedule: schedule.rank(site.machine))


def _widths(site: Site) -> list[int]:
    """The widths that a grid can have on the mesh."""
    axes = site.mesh.axes
    return grid_widths(axes[0].edges, axes[-1].edges) if axes else []


def _on_best_grid(pipeline: Pipeline, site: Site, layout: str, recomputes: bool) -> Schedule:
    """The layout's schedule. A grid starts about square, and gets wider or narrower for as long as that is faster."""
    grouped, widths = group_steps(pipeline, layout), _widths(site) if layout in _NAMES else []

    @cache
    def at(n: int) -> Schedule:
        mesh = site.mesh._replace(width=widths[n]) if widths else site.mesh
        return _schedule(pipeline, grouped, site._replace(mesh=mesh), layout, recomputes)

    best, before = len(widths) // 2, None
    while widths and best != before:
        near = [n for n in (best, best - 1, best + 1) if 0 <= n < len(widths)]
        before, best = best, min(near, key=lambda n: at(n).rank(site.machine))
    return at(best)


def _schedule(pipeline: Pipeline, grouped: list[Group], site: Site, layout: str, recomputes: bool) -> Schedule:
    machine, outputs, groups = site.machine, site.outputs, []
    locations = {buffer: site.location_of_input(buffer, slot) for buffer, slot in pipeline.leaves.items()}
    kept_by, tilings = kept_by_each(pipeline, grouped), dict[Hashable, Tiling]()
    for group, buffers in zip(grouped, kept_by, strict=True):
        tiler = Tiler(pipeline, group, buffers, site, locations)
        if (likeness := tiler.likeness) not in tilings:
            tilings[likeness] = tiler.best()
        tiling = tilings[likeness]
        groups.append((group, tiling._replace(moves=tiler.exchanges.moves(tiling.edges, tiling.exchange))))
        locations = tiler.exchanges.locations_after(tiling.edges, tiling.exchange)
    results = {ref.node for ref in pipeline.outputs}
    kept = [pipeline.nbytes(b) for buffers in kept_by for b in buffers - results]
    # Groups of one task share a task. A value that is kept is written to fresh memory, and read again.
    singles = sum(tiling.tasks == 1 for _, tiling in groups)
    shared = max(0, singles - 1 - (len(groups) - singles)) * (machine.task + machine.hop)
    chunks = sum(math.prod(map(len, output.chunks)) for output in outputs)
    seconds = sum(tiling.seconds for _, tiling in groups) - shared + sum(kept) / 4 * machine.element / machine.threads
    seconds += machine.call + machine.hop + scheduling(chunks, chunks, machine)
    memory = max((tiling.memory for _, tiling in groups), default=0)
    return Schedule(pipeline, tuple(groups), layout, recomputes, seconds, memory, max(kept, default=0), site)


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
