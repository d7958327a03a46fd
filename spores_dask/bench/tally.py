"""The plans that one call of a benchmark runs, and what can be counted of them exactly."""

import threading
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from dask.array.core import Array
from dask.utils import key_split

from ..execute.rewriting import Rewriting
from ..lower.parts import Part
from ..plan.stock import stock_bytes
from ..report.plan import Plan
from ..runtime import stopwatch
from ..runtime.program import stages_of

SHOWN_PLANS = 5
_ONLY_IF_NEEDED = ("select", "recompute", "patch")  # the methods of stages that mend cancellation


class PlanRuns:
    """A plan, and how often it ran. It keeps nothing of the graph, whose chunks would then stay in memory."""

    def __init__(self, rewriting: Rewriting, left: dict[str, str], names: Mapping[str, str]) -> None:
        parts, machine, lifting = rewriting.parts, rewriting.machine, rewriting.lifting
        self.count = 0
        self.plan = Plan(parts, machine, left, rewriting.names, names, lifting, rewriting.concerns)
        stages = (
            stage
            for part in parts
            if part.lowered
            for group, _ in part.lowered.schedule.groups
            for stage in group.values()
        )
        self.marks = list(map(stopwatch.mark, stages))  # in the order of `plan.stages`
        held = (stock_bytes(part.problem.program, part.problem.inputs, machine) for part in parts)
        self.fits_stock_dask = max(held, default=0) <= machine.task_memory * machine.threads
        # For each loop over an input: whether that is sparse, and the cells that it stores.
        self.reads = [read for part in parts for read in _reads(part)]
        steps = (step for step in lifting.leftovers if step.made.name in left)
        self.reads += [(size.sparse, size.stored) for step in steps for size in step.reads]

    def outline(self) -> tuple[str, ...]:
        """The plan without its predictions, and without the tokens in the names of Dask's layers."""
        stages = (stage for stage in self.plan.stages if not stage.is_check)
        lines = [f"{stage.formula}  ({stage.method}; tasks: {stage.tasks})" for stage in stages]
        return *lines, *(f"left to Dask: {step}" for step in self.steps_left())

    def steps_left(self) -> list[str]:
        """The steps that stay Dask's, each as its name and the reason."""
        return sorted(f"{key_split(name)}: {reason}" for name, reason in self.plan.left_to_dask.items())


class Tally:
    """What `journal.recording` appends to. The operands give the inputs of a plan their names."""

    def __init__(self, operands: Mapping[str, Array]) -> None:
        self._names = {array.name: name for name, array in operands.items()}
        self._plans: dict[Hashable, PlanRuns] = {}
        self._lock = threading.Lock()

    def append(self, rewriting: Rewriting) -> None:
        # A layer that needs no other is data, and one of ours comes from a plan that is listed already.
        left = {
            name: reason
            for name, reason in rewriting.reasons.items()
            if rewriting.graph.dependencies.get(name) and not key_split(name).startswith("spores")
        }
        if not rewriting.parts and not left:
            return
        key = tuple(part.problem for part in rewriting.parts), tuple(sorted(left.values()))
        with self._lock:
            if key not in self._plans:
                self._plans[key] = PlanRuns(rewriting, left, self._names)
            self._plans[key].count += 1

    @property
    def plans(self) -> list[PlanRuns]:
        """The plans, in the order of their first runs."""
        return list(self._plans.values())

    def costliest(self) -> dict[str, PlanRuns]:
        """The plans that are worth showing, by their titles. A lone plan needs none."""
        if len(self.plans) == 1:
            return {"": self.plans[0]}
        shown = sorted(self.plans, key=lambda runs: runs.count * runs.plan.cost_total)[-SHOWN_PLANS:]
        return {f"plan {n}": runs for n, runs in enumerate(self.plans, 1) if runs in shown}

    def predicted(self, side: str) -> float:
        seconds = 0.0
        for runs in self.plans:
            planned = runs.plan.cost_after if side == "optimized" else runs.plan.cost_before
            seconds += runs.count * (planned + runs.plan.cost_left)
        return seconds

    def counts(self) -> dict[str, Any]:
        return {
            "passes": self._passes(),
            "planned_tasks": sum(runs.count * runs.plan.tasks for runs in self.plans),
            "planned_bytes": sum(runs.count * runs.plan.bytes_moved for runs in self.plans),
            "left": sorted(step for runs in self.plans for step in runs.steps_left()),
        }

    def text(self) -> str:
        texts = []
        for title, runs in self.costliest().items():
            heading = f"{title or 'the plan'}, {_how_often(runs.count)}\n" if title or runs.count > 1 else ""
            texts.append(heading.capitalize() + str(runs.plan))
        if hidden := len(self.plans) - len(texts):
            texts.append(f"Cheaper plans, not shown: {hidden}")
        return "\n\n".join(texts) or "No plan ran."

    def outline(self) -> list[str]:
        counts = Counter[tuple[str, ...]]()
        for runs in self.plans:
            counts[runs.outline()] += runs.count
        if counts.total() == 1:
            return list(*counts)
        return [line for lines, count in counts.items() for line in (f"a plan, {_how_often(count)}:", *lines)]

    def _passes(self) -> int:
        """The loops over a sparse input, or over the largest input if none is sparse."""
        reads = [(sparse, stored, runs.count) for runs in self.plans for sparse, stored in runs.reads]
        if any(sparse for sparse, _, _ in reads):
            return sum(count for sparse, _, count in reads if sparse)
        largest = max((stored for _, stored, _ in reads), default=0)
        return sum(count for _, stored, count in reads if stored == largest)


def _reads(part: Part) -> list[tuple[bool, float]]:
    """The inputs that a part's loops read. Stages that share a kernel read an input once."""
    if part.lowered is None:
        return [(leaf.sparse, leaf.stored) for leaf in part.lifted.inputs]
    pipeline, loops = part.lowered.schedule.pipeline, set()
    for work in (work for template in part.lowered.templates for work, _ in template.job.passes):
        for step in work.steps:
            stages = [stage for stage in stages_of(step) if stage.method not in _ONLY_IF_NEEDED]
            inputs = {load.attr for stage in stages for load in stage.loads if load.attr in pipeline.leaves}
            loops |= {(stages[0].target, buffer) for buffer in inputs}
    return [(pipeline.buffers[buffer].sparse, pipeline.stored[buffer]) for _, buffer in loops]


def _how_often(count: int) -> str:
    return "run once" if count == 1 else f"run {count:,} times"
