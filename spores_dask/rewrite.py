"""Replaces the recognised parts of a Dask graph with planned tasks, and leaves the rest as it is."""

import hashlib
import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes

from .algebra.inputs import Output
from .config import Settings
from .cost.machine import Machine
from .cost.stock import stock_seconds
from .dask_internals import fuse_annotations
from .lift.graph import Lifted, Survey
from .lower.graph import Leaf, bind
from .planner import Problem, Solution, solve

# All-dense work stays Dask's unless it is long enough to plan for, and predicted to get clearly faster.
_DENSE_SECONDS, _DENSE_GAIN = 5e-3, 1.5
_GATHERED_CELLS = 2**23  # a larger result comes to the client in chunks


class OptimizerWarning(UserWarning):
    """The planner failed, or found no plan that fits in memory."""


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
    """`names` are the arrays that are wanted. With `keep_names` their keys and chunk types stay as they
    are. With `gathered` they are about to be brought together, so their chunks do not matter."""

    def __init__(
        self,
        graph: HighLevelGraph,
        names: Sequence[str],
        settings: Settings,
        machine: Machine,
        keep_names: bool = False,
        gathered: bool = False,
    ) -> None:
        self.settings, self.machine, self.gathered = settings, machine, gathered
        self.graph = graph
        self.parts: list[Part] = []
        self.results: dict[str, Result] = {}
        self.reasons: dict[str, str] = {}
        if len(graph.layers) > settings.operator_limit:
            reason = f"its graph has {len(graph.layers):,} layers, and spores.operator-limit is {settings.operator_limit:,}"
            self.reasons = dict.fromkeys(names, reason)
            return
        layers, dependencies = dict(graph.layers), dict(graph.dependencies)
        try:
            self._rewrite(names, keep_names, layers, dependencies)
        except Exception as error:
            if settings.strict:
                raise
            reason = f"the planner failed ({type(error).__name__}: {error})"
            warnings.warn(f"spores_dask left the graph to Dask: {reason}", OptimizerWarning, stacklevel=4)
            self.parts, self.results, self.reasons = [], {}, dict.fromkeys(names, reason)
        if self.results:
            self.graph = HighLevelGraph(layers, dependencies)

    def _rewrite(self, names: Sequence[str], keep_names: bool, layers: dict[str, Any], dependencies: dict[str, Any]) -> None:
        survey = self.survey = Survey(self.graph, names)
        self.reasons = survey.reasons
        phases = survey.phases()
        # What Dask's own layers read has to keep its keys. So has all that a later part might, if it stays Dask's.
        fixed = {need for name in survey.reasons for need in survey.dependencies.get(name, ())}
        fixed.update(names if keep_names else (), *phases[:-1])
        computed: list[str] = []
        for roots in phases:
            part = self._plan(survey, survey.lift(roots, computed), fixed)
            self.parts.append(part)
            computed += roots
            if part.reason is None and part.solution is not None:
                self._replace(survey, part, part.solution, fixed, layers, dependencies)

    def _plan(self, survey: Survey, lifted: Lifted, fixed: Collection[str]) -> Part:
        dense = not any(leaf.sparse for leaf in lifted.inputs)
        outputs = tuple(self._output(survey, name, name in fixed, dense) for name in lifted.roots)
        problem = Problem(lifted.program, lifted.inputs, outputs, self.machine, self.settings)
        optional = dense and self.settings.dense == "auto"
        if optional and stock_seconds(lifted.program, lifted.inputs, self.machine) - self.machine.call < _DENSE_SECONDS:
            return Part(lifted, problem, None, "it is dense, and too small to gain")
        try:
            solution = solve(problem)
        except RecursionError:
            return Part(lifted, problem, None, "it nests more deeply than Python's recursion limit allows")
        if optional and solution.schedule.seconds * _DENSE_GAIN > solution.stock_seconds:
            return Part(lifted, problem, solution, "it is dense, and no plan is clearly faster")
        return Part(lifted, problem, solution, None)

    def _output(self, survey: Survey, name: str, fixed: bool, dense: bool) -> Output:
        described = survey.describe(name)
        if fixed:
            return Output(described.chunks, described.dtype, described.sparse)
        whole = self.gathered and not (self.machine.is_cluster and math.prod(described.shape) > _GATHERED_CELLS)
        chunks = tuple((n,) for n in described.shape) if whole else described.chunks
        return Output(chunks, described.dtype, False if dense else None)

    def _replace(
        self, survey: Survey, part: Part, solution: Solution, fixed: Collection[str], layers: dict[str, Any], dependencies: dict[str, Any]
    ) -> None:
        lifted = part.lifted
        token = name_token(solution.token, lifted.leaves, lifted.scalars, [name for name in lifted.roots if name in fixed])
        names = [name if name in fixed else f"spores-{n}-{token}" for n, name in enumerate(lifted.roots)]
        leaves = [
            Leaf(name, len(survey.describe(name).shape), leaf.axes)
            for name, leaf in zip(lifted.leaves, lifted.inputs, strict=True)
        ]
        annotated = [notes for name in lifted.layers if (notes := survey.layers[name].annotations)]
        bound = bind(solution.templates, token, leaves, lifted.scalars, names, fuse_annotations(*annotated) if annotated else None)
        warn_of_memory(solution, self.machine)
        layers.update(bound.layers)
        dependencies.update(bound.dependencies)
        for old, new, output, sparse in zip(lifted.roots, names, part.problem.outputs, solution.sparse_outputs, strict=True):
            bound.layers[new].collection_annotations = dict(survey.layers[old].collection_annotations) if old == new else None
            self.results[old] = Result(new, output.chunks, sparse)


def name_token(*parts: Any) -> str:
    """Equal work gets equal keys, so that a cluster does it once."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def warn_of_memory(solution: Solution, machine: Machine) -> None:
    schedule = solution.schedule
    if not schedule.fits(machine):
        warnings.warn(
            f"No plan fits in memory: the best holds {format_bytes(int(max(schedule.memory, schedule.held)))} at once, "
            f"and a task may have {format_bytes(int(machine.task_memory))} (spores.task-memory). Smaller chunks may help.",
            OptimizerWarning,
            stacklevel=6,
        )
