"""Replaces the recognised parts of a Dask graph with planned tasks, and leaves the rest as it is."""

import hashlib
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes, format_time

from .algebra.inputs import Input, Output
from .compat.dask_internals import fuse_annotations
from .config import Settings
from .cost.machine import Machine
from .cost.stock import stock_task_seconds
from .exceptions import OptimizerWarning
from .lift.chunk_types import stock_chunk_type
from .lift.graph import Lifted, Survey
from .lift.layers import UnsupportedError, is_sparse_type
from .lift.repairs import layers_to_repair, repaired
from .lower.graph import Binding, Leaf
from .planner import Problem, Solution, solve

# All-dense work stays Dask's unless it is long enough to plan for, and predicted to get clearly faster.
_DENSE_SECONDS, _DENSE_GAIN = 5e-3, 1.3
_COSTLY_SECONDS = 1.0  # a plan that was cut short, and is still quicker than this, is not worth a warning
_GATHERED_CELLS = 2**23  # a larger result comes from a cluster in chunks
_FILLED_CELLS = 2**23  # a larger sparse result with a fill value is not made dense


class Part(NamedTuple):
    """Arrays that were planned together. With a reason, they were then left to Dask."""

    lifted: Lifted
    problem: Problem
    solution: Solution | None
    reason: str | None


class Result(NamedTuple):
    name: str
    chunks: tuple[tuple[int, ...], ...]
    sparse: bool


class Rewriting:
    """The plan for the arrays called `names`.

    With `keep_names`, their keys and chunk types stay as they are. With `gathered`, they are about to be
    brought together, so their chunks do not matter. `known` overrides the statistics of some leaves.
    """

    def __init__(
        self,
        graph: HighLevelGraph,
        names: Sequence[str],
        settings: Settings,
        machine: Machine,
        keep_names: bool = False,
        gathered: bool = False,
        known: Mapping[str, Input] | None = None,
    ) -> None:
        self.graph, self.settings, self.machine, self.gathered = graph, settings, machine, gathered
        self.parts: list[Part] = []
        self.bindings: list[Binding] = []
        self.results: dict[str, Result] = {}
        self.reasons: dict[str, str] = {}
        if (count := len(graph.layers)) > settings.operator_limit:
            self._give_up(
                names, f"its graph has {count:,} layers, and spores.operator-limit is {settings.operator_limit:,}"
            )
            return
        try:
            self._plan_all(Survey(graph, names, known), names if keep_names else ())
        except UnsupportedError as limit:
            self._give_up(names, str(limit))
        except Exception as error:
            if settings.strict:
                raise
            reason = f"the planner failed ({type(error).__name__}: {error})"
            warnings.warn(f"spores_dask left the graph to Dask: {reason}", OptimizerWarning, stacklevel=5)
            self._give_up(names, reason)

    def _give_up(self, names: Sequence[str], reason: str) -> None:
        self.parts, self.bindings, self.results = [], [], {}
        self.reasons = dict.fromkeys(names, reason)

    @cached_property
    def repairs(self) -> list[str]:
        return layers_to_repair(self.graph, self.results)

    @property
    def replaced(self) -> set[str]:
        return {*self.results, *self.repairs}

    def repaired_graph(self) -> HighLevelGraph:
        layers = {**self.graph.layers, **{name: repaired(self.graph, name) for name in self.repairs}}
        return HighLevelGraph(layers, dict(self.graph.dependencies))

    def new_graph(self) -> HighLevelGraph:
        """The graph with the planned layers in it. Layers that nothing needs any more are still there."""
        graph = self.repaired_graph()
        for binding in self.bindings:
            binding.add_to(graph)
        self.warn_of_memory()
        return graph

    def warn_of_memory(self) -> None:
        for solution in (part.solution for part in self.parts if part.solution and not part.reason):
            schedule = solution.schedule
            if solution.cut_short and schedule.seconds > max(_COSTLY_SECONDS, self.settings.time_budget):
                warnings.warn(
                    f"Planning used up spores.time-budget, and the best plan so far is predicted to take "
                    f"{format_time(schedule.seconds)}. A larger budget may find a faster one.",
                    OptimizerWarning,
                    stacklevel=5,
                )
            if not schedule.fits(self.machine):
                needed, allowed = (
                    format_bytes(int(n)) for n in (max(schedule.memory, schedule.held), self.machine.task_memory)
                )
                message = f"No plan fits in memory: the best holds {needed} at once, and a task may have {allowed}"
                warnings.warn(
                    f"{message} (spores.task-memory). Smaller chunks may help.",
                    OptimizerWarning,
                    stacklevel=5,
                )

    def _plan_all(self, survey: Survey, kept: Sequence[str]) -> None:
        self.reasons, phases = survey.reasons, survey.phases()
        self.parts, self.bindings, self.results = [], [], {}
        # What Dask's own layers read has to keep its keys and its chunk type.
        fixed = {*kept, *(need for name in survey.reasons for need in survey.dependencies.get(name, ()))}
        computed: list[str] = []
        for roots in phases:
            lifted = survey.lift(roots, computed)
            for name, background in zip(roots, lifted.backgrounds, strict=True):
                if background and math.prod(survey.describe(name).shape) > _FILLED_CELLS:
                    survey.leave(
                        name,
                        f"it is a sparse array filled with {background}, which pydata/sparse stores well",
                    )
                    return self._plan_all(survey, kept)
            part = self._plan(survey, lifted, fixed)
            self.parts.append(part)
            computed += [name for name in roots if name in fixed]
            if part.reason is None and part.solution is not None:
                self._bind(survey, part, part.solution, fixed)

    def _plan(self, survey: Survey, lifted: Lifted, fixed: Collection[str]) -> Part:
        dense = not any(leaf.sparse for leaf in lifted.inputs)
        outputs = tuple(self._output(survey, name, name in fixed, dense) for name in lifted.roots)
        problem = Problem(lifted.program, lifted.inputs, outputs, self.machine, self.settings)
        optional = dense and self.settings.dense == "auto"
        if optional and stock_task_seconds(lifted.program, lifted.inputs, self.machine) < _DENSE_SECONDS:
            return Part(lifted, problem, None, "it is dense, and too small to gain")
        try:
            solution = solve(problem)
        except RecursionError:
            return Part(lifted, problem, None, "it nests more deeply than Python's recursion limit allows")
        if optional and solution.schedule.seconds * _DENSE_GAIN > solution.stock_seconds:
            return Part(lifted, problem, solution, "it is dense, and no plan is clearly faster")
        return Part(lifted, problem, solution, None)

    def _output(self, survey: Survey, name: str, fixed: bool, dense: bool) -> Output:
        survey.check_blocks(name)
        described = survey.describe(name)
        if fixed:
            kind = stock_chunk_type(survey, name)
            return Output(described.chunks, described.dtype, is_sparse_type(kind) and bool(described.shape), kind)
        whole = self.gathered and not (self.machine.is_cluster and math.prod(described.shape) > _GATHERED_CELLS)
        chunks = tuple((n,) for n in described.shape) if whole else described.chunks
        return Output(chunks, described.dtype, False if dense else None)

    def _bind(self, survey: Survey, part: Part, solution: Solution, fixed: Collection[str]) -> None:
        lifted = part.lifted
        token = name_token(solution.token, lifted.leaves, lifted.scalars, [n for n in lifted.roots if n in fixed])
        names = [name if name in fixed else f"spores-{n}-{token}" for n, name in enumerate(lifted.roots)]
        leaves = [
            Leaf(name, len(survey.describe(name).shape), leaf.axes, self.machine.holds_in_place(leaf))
            for name, leaf in zip(lifted.leaves, lifted.inputs, strict=True)
        ]
        annotated = [notes for name in lifted.layers if (notes := survey.layers[name].annotations)]
        annotations = fuse_annotations(*annotated) if annotated else None
        self.bindings.append(Binding(solution.templates, token, leaves, lifted.scalars, names, annotations))
        for old, new, output, sparse in zip(
            lifted.roots, names, part.problem.outputs, solution.sparse_outputs, strict=True
        ):
            self.results[old] = Result(new, output.chunks, sparse)


def name_token(*parts: Any) -> str:
    """Equal work gets equal keys, so that a cluster does it once."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
