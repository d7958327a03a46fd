"""The way from a graph to tasks: lift, plan, lower, bind. What is not recognised stays as it is."""

import math
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

from cachetools import LRUCache, cached
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.utils import format_bytes, format_time

from ..compat.dask_internals import meta_of
from ..config import Settings
from ..exceptions import OptimizerWarning
from ..io.arrays import empty_meta
from ..ir.inputs import Input, Output
from ..lift.derived import IndexArray
from ..lift.layers import MeaninglessError, UnsupportedError
from ..lift.lifting import Lifted, Lifting, lift
from ..lift.statistics import Facts
from ..lower.lowering import Lowered, lower
from ..lower.parts import Part, Result
from ..plan.machine import Machine
from ..plan.planner import Problem, plan
from ..plan.schedule.choice import choose
from ..plan.stock import stock_seconds, stock_task_seconds
from ..report.cliffs import cliffs
from .binding import Binding, bind
from .derived import add_derived
from .executable import Declared, Executable
from .plan_cache import kept_or_made
from .repairs import layers_to_repair, repaired

CACHED_PLANS = 256
# All-dense work stays Dask's unless it is long enough to plan for, and predicted to get clearly faster.
_DENSE_SECONDS, _DENSE_GAIN = 5e-3, 1.3
_COSTLY_SECONDS = 1.0  # a plan that was cut short, and is still quicker than this, is not worth a warning
# A program speculates if its strict products and its exact plan are this large, and the other plan is so much faster.
_SPECULATE_CELLS, _SPECULATE_OPERATIONS, _SPECULATE_GAIN = 2**25, 3e8, 3
_GATHERED_CELLS = 2**23  # a larger result comes from a cluster in chunks


@cached(LRUCache(CACHED_PLANS), lock=threading.Lock(), info=True)
def solve(problem: Problem) -> Lowered:
    return kept_or_made(problem, lambda posed: lower(choose(plan(posed))))


@cached(LRUCache(CACHED_PLANS), lock=threading.Lock())
def _price(problem: Problem) -> float:
    """The seconds of the best plan on one thread. A hopeless plan would take long to lower."""
    return min(candidate.extraction.price for candidate in plan(problem).candidates)


class Rewriting:
    """The plan for the arrays called `names`.

    With `keep_names`, their keys and chunk types stay as they are. With `gathered`, they are about to be
    brought together, so their chunks do not matter. `known` overrides the statistics of some leaves, and
    `adapt` changes the programs before they are planned. A `lifter` takes the place of `lift` on this graph.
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
        facts: Facts | None = None,
        adapt: Callable[[Lifting], Lifting] = lambda lifting: lifting,
        lifter: Callable[..., Lifting] | None = None,
    ) -> None:
        self.graph, self.settings, self.machine, self.gathered = graph, settings, machine, gathered
        self.names = names
        try:
            if not settings.optimize:
                raise UnsupportedError("spores.optimize is false")
            if (count := len(graph.layers)) > (limit := settings.operator_limit):
                raise UnsupportedError(f"its graph has {count:,} layers, and spores.operator-limit is {limit:,}")
            kept, steps_aside = names if keep_names else (), settings.dense == "auto"
            lifter = lifter or partial(lift, graph, names, kept, known or {}, facts, steps_aside)
            self.lifting = adapt(self._lifted(lifter))
            self.parts = list(map(self._solve, self.lifting.parts))
        except UnsupportedError as limit:
            self.parts, self.lifting = [], Lifting([], dict.fromkeys(names, str(limit)))
        except Exception as error:
            if settings.strict or isinstance(error, MeaninglessError):
                raise
            reason = f"the planner failed ({type(error).__name__}: {error})"
            warnings.warn(f"spores_dask left the graph to Dask: {reason}", OptimizerWarning, stacklevel=5)
            self.parts, self.lifting = [], Lifting([], dict.fromkeys(names, reason))
        self.reasons = self.lifting.reasons
        self.bindings: list[Binding] = []
        self.results: dict[str, Result] = {}
        for lifted, problem, lowered, _ in self.parts:
            if lowered is not None:
                keys = [name if name in lifted.fixed else None for name in lifted.roots]
                binding = bind(lowered, lifted.inputs, lifted.leaves, lifted.scalars, keys, machine, lifted.annotations)
                chunks = (output.chunks for output in problem.outputs)
                self.results.update(
                    zip(lifted.roots, map(Result, binding.results, chunks, lowered.sparse_outputs), strict=True)
                )
                self.bindings.append(binding)

    @cached_property
    def repairs(self) -> list[str]:
        return layers_to_repair(self.graph, self.results)

    @property
    def replaced(self) -> set[str]:
        derived = (name for part in self.parts if part.lowered for name in part.lifted.derived)
        return {*self.results, *self.repairs, *derived}

    def executable(self, outputs: Sequence[Array], parameters: Sequence[str] = ()) -> Executable:
        """The plan as a function of the layers called `parameters`."""
        declared = tuple(map(self.declared, outputs))
        return Executable(
            tuple(self.bindings), self.repaired_graph(), tuple(parameters), declared, tuple(self.concerns), self
        )

    def declared(self, array: Array) -> Declared:
        """What the plan gives in the place of the array."""
        if (result := self.results.get(array.name)) is None:
            return Declared(array.name, array.chunks, meta_of(array))
        return Declared(result.name, result.chunks, empty_meta(array.ndim, array.dtype, result.sparse))

    def repaired_graph(self, source: HighLevelGraph | None = None) -> HighLevelGraph:
        """The graph, or another with the same steps, with the repairs and the leaves that lifting added."""
        source, repairs = (
            (self.graph, self.repairs) if source is None else (source, layers_to_repair(source, self.results))
        )
        layers = {**source.layers, **{name: repaired(source, name) for name in repairs}}
        graph = HighLevelGraph(layers, dict(source.dependencies))
        for part in self.parts:
            add_derived(graph, part.lifted.derived if part.lowered else {})
        return graph

    def new_graph(self) -> HighLevelGraph:
        """The graph with the planned layers in it. Layers that nothing needs any more are still there."""
        graph = self.repaired_graph()
        for binding in self.bindings:
            binding.add_to(graph)
        return graph

    def warn(self) -> None:
        for concern in self.concerns:
            warnings.warn(concern, OptimizerWarning, stacklevel=4)

    @cached_property
    def concerns(self) -> list[str]:
        found = list(cliffs(self.lifting, self.parts, self.machine, self.lifting.results if self.gathered else ()))
        for lowered in (part.lowered for part in self.parts if part.lowered):
            schedule = lowered.schedule
            if lowered.cut_short and schedule.seconds > max(_COSTLY_SECONDS, self.settings.time_budget):
                found.append(
                    "Planning used up spores.time-budget, and the best plan so far is predicted to take "
                    f"{format_time(schedule.seconds)}. A larger budget may find a faster one."
                )
            if not schedule.fits(self.machine):
                found.append(
                    f"No plan fits in memory: the best holds {format_bytes(int(max(schedule.memory, schedule.held)))} "
                    f"at once, and a task may have {format_bytes(int(self.machine.task_memory))} "
                    "(spores.task-memory). Smaller chunks may help."
                )
        return found

    def _lifted(self, lift_graph: Callable[..., Lifting]) -> Lifting:
        """Speculates where NumPy's NaN would take long to follow, and a plan that only checks for it is far faster."""
        exact = lift_graph()
        if not self.settings.speculate or sum(part.strict_cells for part in exact.parts) < _SPECULATE_CELLS:
            return exact
        if (seconds := self._seconds(exact)) < _SPECULATE_OPERATIONS * self.machine.element:
            return exact
        speculative = lift_graph(speculates=True)
        return speculative if _SPECULATE_GAIN * self._seconds(speculative) < seconds else exact

    def _seconds(self, lifting: Lifting) -> float:
        return sum(_price(self._problem(lifted)) for lifted in lifting.parts)

    def _problem(self, lifted: Lifted) -> Problem:
        dense = not any(leaf.sparse for leaf in lifted.stock[1])
        outputs = tuple([self._as_wanted(output, dense) for output in lifted.outputs])
        return Problem(lifted.program, lifted.inputs, outputs, self.machine, self.settings, lifted.loop)

    def _solve(self, lifted: Lifted) -> Part:
        problem, dense = self._problem(lifted), not any(leaf.sparse for leaf in lifted.stock[1])
        # Dask's own gather answers an index that is out of range with some other item.
        gathers = any(isinstance(index, IndexArray) and index.of.layer for index in lifted.derived.values())
        gathers |= any(node.op == "map" and node.attr.name == "position" for node in lifted.program.nodes)
        optional = dense and self.settings.dense == "auto" and not (gathers or lifted.has_gradient)
        if optional and stock_task_seconds(*lifted.stock, self.machine) < _DENSE_SECONDS:
            return Part(lifted, problem, None, "it is dense, and too small to gain")
        try:
            lowered = solve(problem)
        except RecursionError:
            return Part(lifted, problem, None, "it nests more deeply than Python's recursion limit allows")
        if optional and lowered.schedule.seconds * _DENSE_GAIN > stock_seconds(*lifted.stock, self.machine):
            return Part(lifted, problem, None, "it is dense, and no plan is clearly faster")
        return Part(lifted, problem, lowered)

    def _as_wanted(self, output: Output, dense: bool) -> Output:
        if output.chunk_type:
            return output
        shape = tuple(map(sum, output.chunks))
        whole = self.gathered and not (self.machine.is_cluster and math.prod(shape) > _GATHERED_CELLS)
        sparse = False if dense and output.sparse is None else output.sparse
        return Output(tuple((n,) for n in shape) if whole else output.chunks, output.dtype, sparse)
