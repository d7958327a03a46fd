"""Plans one program: search, extraction and lowering, with a cache keyed by structure."""

import hashlib
import math
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from .algebra.inputs import Input, Output
from .algebra.ir import Program
from .config import Settings
from .cost.machine import Machine
from .cost.operators import Rates
from .cost.stock import stock_seconds
from .extract.chosen import chosen_program
from .extract.extractor import Extraction, extract
from .lower.jobs import Template, write_jobs
from .lower.schedule import Schedule, schedules
from .search.budget import Budget
from .search.explore import Search

CACHED_PLANS = 256
_ILP_RUNS, _ILP_LEAST = 10, 0.01  # the solver gets no more time than ten runs of the plan would take
_SEARCH_ABOVE = 50e-6  # if no operator takes this long, there is nothing to gain
_SHARES = {"reorder": 0.35, "expand": 0.35, "improve": 0.3}  # of the budget, so that no phase starves another


class Problem(NamedTuple):
    """All that a plan depends on. It holds neither names nor the values of scalars."""

    program: Program
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    machine: Machine
    settings: Settings


class Alternative(NamedTuple):
    name: str
    seconds: float
    memory: float


class Solution(NamedTuple):
    program: Program  # as it will run
    schedule: Schedule
    templates: tuple[Template, ...]
    token: str
    stock_seconds: float
    alternatives: tuple[Alternative, ...]  # the chosen one first
    expanded: bool
    cut_short: bool  # did the search use up its budget?
    timings: dict[str, float]  # seconds of planning, by phase

    @property
    def sparse_outputs(self) -> list[bool]:
        sparse = {t.result[0]: t.job.chunk.sparse for t in self.templates if t.result and t.job.chunk}
        return [sparse[number] for number in sorted(sparse)]


_cache: OrderedDict[Problem, Solution] = OrderedDict()
_lock = threading.Lock()


def solve(problem: Problem) -> Solution:
    with _lock:
        if (known := _cache.get(problem)) is not None:
            _cache.move_to_end(problem)
            return known
    solution = _Planner(problem).solve()
    with _lock:
        _cache[problem] = solution
        while len(_cache) > CACHED_PLANS:
            _cache.popitem(last=False)
    return solution


def clear_cache() -> None:
    with _lock:
        _cache.clear()


class _Planner:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.settings = problem, problem.settings
        self.budgets = {phase: Budget(share * self.settings.time_budget) for phase, share in _SHARES.items()}
        self.search = Search(problem.program, problem.inputs, self.settings)
        self.outputs = problem.outputs
        self.timings: dict[str, float] = defaultdict(float)

    def solve(self) -> Solution:
        problem, settings = self.problem, self.settings
        candidates = self._candidates()
        with self._phase("lowering"):
            options = [
                (name, schedule)
                for name, extraction in candidates.items()
                for schedule in schedules(
                    extraction.pipeline(), problem.inputs, problem.outputs, problem.machine, settings.layout
                )
            ]
            if settings.cost == "nonzeros":
                options = [option for option in options if option[0] == options[-1][0]]
            options.sort(key=lambda option: option[1].rank(problem.machine))
            name, schedule = options[0]
            templates = tuple(
                write_jobs(
                    schedule,
                    problem.inputs,
                    problem.outputs,
                    settings.kernels,
                    not problem.machine.is_cluster,
                )
            )
        return Solution(
            chosen_program(candidates[name]),
            schedule,
            templates,
            hashlib.sha256(
                repr((problem[:3], settings.kernels, problem.machine.is_cluster, _outline(schedule))).encode()
            ).hexdigest(),
            stock_seconds(problem.program, problem.inputs, problem.machine),
            tuple(Alternative(f"{name}, {other.name}", other.seconds, other.memory) for name, other in options),
            any(option.method == "watched" for option in candidates[name].choice.values()),
            any(budget.ran_out for budget in self.budgets.values()),
            dict(self.timings),
        )

    def _candidates(self) -> dict[str, Extraction]:
        """The expression as written, and each kind of rewrite that is cheaper than the one before."""
        best = self._extract(math.inf)
        assert best is not None
        candidates = {"as written": best}
        # Whether a result is sparse follows from what was written, not from what the search finds.
        self.outputs = tuple(
            o._replace(sparse=root.storage == "sparse") for o, root in zip(self.outputs, best.roots, strict=True)
        )
        if all(option.seconds < _SEARCH_ABOVE for option in best.choice.values()):
            return candidates
        with self._phase("saturation"):
            explored = self.search.reorder(self.budgets["reorder"])
        if explored and (found := self._extract(best.price)) and found.price * 1.001 < best.price:
            best = candidates["reordered"] = found
        with self._phase("saturation"):
            explored = self.settings.expand and self.search.expand(chosen_program(best), self.budgets["expand"])
        if explored and (found := self._extract(best.price)) and found.price * self.settings.expand_gain < best.price:
            best = candidates["expanded"] = found
        name = list(candidates)[-1]
        seconds = min(self.settings.ilp_time_limit, _ILP_RUNS * best.price, self.settings.time_budget)
        if self.settings.extraction == "ilp" and seconds > _ILP_LEAST:
            with self._phase("ilp"):
                candidates[name] = best.solved(seconds)
        return candidates

    def _extract(self, ceiling: float) -> Extraction | None:
        problem = self.problem
        with self._phase("greedy"):
            rates, forms = Rates(problem.machine), self.search.graph.forms()
            by_nonzeros = self.settings.cost == "nonzeros"
            return extract(
                forms,
                self.search.outputs,
                problem.inputs,
                self.outputs,
                rates,
                self.budgets["improve"],
                ceiling,
                by_nonzeros,
            )

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timings[name] += time.perf_counter() - start


def _outline(schedule: Schedule) -> object:
    """What decides the tasks."""
    return [(group, cut.edges, cut.fan_in) for group, cut in schedule.groups], schedule.pipeline.outputs
