"""`plan`: searches a program's forms, and extracts the cheapest choice of each kind."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..config import Settings
from ..ir.inputs import Input, Output
from ..ir.loops import Loop, reading_transposed
from ..ir.nodes import Program
from .cost import Rates, floor_of
from .extract.extractor import Extraction, chosen_program, extract
from .extract.options import Options
from .extract.partitions import for_partitions
from .machine import Machine
from .search.budget import Budget
from .search.explore import Search

_ILP_RUNS, _ILP_LEAST = 10, 0.01  # the solver gets no more time than ten runs of the plan would take
_SEARCH_ABOVE = 50e-6  # if no operator takes this long, there is nothing to gain
_NEAR = 1.2  # times the floor: no search could make such a plan much faster
_ANY_GAIN = 1.001  # more than rounding in the prices
_SHARES = {"reorder": 0.35, "expand": 0.35, "improve": 0.3}  # of the budget, so that no phase starves another


class Problem(NamedTuple):
    """All that a plan depends on. It holds neither names nor the values of scalars."""

    program: Program
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    machine: Machine
    settings: Settings
    loop: Loop | None = None


class Candidate(NamedTuple):
    """A way to compute a program, for `schedule.choice` to place."""

    name: str  # "as written", or the kind of rewrite that found it
    extraction: Extraction
    transposed: tuple[int, ...] = ()  # the slots in which it reads the input's transposed copy

    @property
    def program(self) -> Program:
        """The chosen program, on the problem's own inputs."""
        return reading_transposed(chosen_program(self.extraction), self.transposed)


class Planned(NamedTuple):
    problem: Problem
    candidates: list[Candidate]  # as written, and each kind of rewrite that is cheaper than the one before
    cut_short: bool  # did the search use up its budget?
    timings: dict[str, float]  # seconds of planning, by phase


@contextmanager
def timed(timings: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timings[phase] = timings.get(phase, 0) + time.perf_counter() - start


def plan(problem: Problem) -> Planned:
    """Plans the problem as it is, and in each other orientation that its loop offers."""
    timings = dict[str, float]()
    planned = _search(problem, timings)
    for copies in _orientations(problem.loop):
        inputs = tuple(copies.get(slot, leaf) for slot, leaf in enumerate(problem.inputs))
        other = _search(problem._replace(program=reading_transposed(problem.program, copies), inputs=inputs), timings)
        candidates = [candidate._replace(transposed=tuple(copies)) for candidate in other.candidates]
        planned = planned._replace(
            candidates=[*planned.candidates, *candidates], cut_short=planned.cut_short or other.cut_short
        )
    return planned


def _orientations(loop: Loop | None) -> list[dict[int, Input]]:
    """The sets of transposed copies, by slot, that may stand in for their inputs altogether. Tasks take rows, so those
    are the copies of wide matrices: each alone, and all together."""
    tall = {slot: copy for slot, copy in (loop.transposed if loop else ()) if copy.shape[0] > copy.shape[1]}
    alone = [{slot: copy} for slot, copy in tall.items()]
    return [*alone, tall] if len(tall) > 1 else alone


def _search(problem: Problem, timings: dict[str, float]) -> Planned:
    program, inputs, outputs, machine, settings, loop = problem
    budgets = {phase: Budget(share * settings.time_budget) for phase, share in _SHARES.items()}
    search = Search(program, inputs, settings)

    def cheapest(ceiling: float) -> Extraction | None:
        with timed(timings, "greedy"):
            forms, by_nonzeros = search.graph.forms(), settings.cost == "nonzeros"
            options = Options(forms, inputs, Rates(machine), loop)
            return extract(options, search.outputs, outputs, budgets["improve"], ceiling, by_nonzeros)

    def widened(found: Extraction | None) -> Extraction | None:
        """The extraction, with wide products among its options. The check of interchanged sums cannot see through
        those."""
        if found is None or found.options.squaring or not search.widen(chosen_program(found)):
            return found
        return cheapest(found.price) or found

    def is_near_floor(found: Extraction) -> bool:
        """Whether a plan's price is near the floor. Each call also has a fixed cost. Among workers there is traffic to
        save, which these prices leave out."""
        fixed = machine.call * machine.threads
        return floor > 0 and machine.workers <= 1 and found.price + fixed <= _NEAR * (floor + fixed)

    floor = floor_of(search.program, inputs, Rates(machine), loop) if settings.cost == "partitions" else 0.0
    best = cheapest(math.inf)
    assert best is not None
    candidates = {"as written": best}
    # Whether a result is sparse follows from what was written, not from what the search finds.
    outputs = tuple(o._replace(sparse=o.sparse or sparse) for o, sparse in zip(outputs, best.sparse, strict=True))
    if any(option.seconds >= _SEARCH_ABOVE for option in best.choice.values()) and not is_near_floor(best):
        with timed(timings, "saturation"):
            explored = search.reorder(budgets["reorder"])
        widest = (explored and widened(cheapest(best.price))) or best
        if widest.price * _ANY_GAIN < best.price:
            best = candidates["reordered"] = widest
        with timed(timings, "saturation"):
            may_win = best.price > settings.expand_gain * floor
            explored = settings.expand and may_win and search.expand(chosen_program(best), budgets["expand"])
        expanded = widened(cheapest(best.price)) if explored else None
        if expanded and expanded.price * settings.expand_gain < best.price:
            best = widest = candidates["expanded"] = expanded
        seconds = min(settings.ilp_time_limit, _ILP_RUNS * best.price, settings.time_budget)
        if seconds > _ILP_LEAST and not is_near_floor(best):
            ilp_seconds = seconds if settings.extraction == "ilp" else 0
            with timed(timings, "ilp"):
                if found := widest.solved(ilp_seconds, best.price):
                    best = candidates["by the integer program"] = found
                has_room = best.price > settings.expand_gain * floor
                if expanded and expanded is not widest and has_room:
                    found = expanded.solved(ilp_seconds, best.price / settings.expand_gain)
                    if found:
                        best = widest = candidates["expanded by the integer program"] = found
                if machine.workers > 1 and settings.cost == "partitions":
                    found = for_partitions(best, widest, Budget(seconds), ilp_seconds)
                    candidates |= {"for these partitions": found} if found else {}
    cut_short = any(budget.ran_out for budget in budgets.values())
    offered = [Candidate(name, extraction) for name, extraction in candidates.items()]
    if settings.cost == "nonzeros":  # the paper's cost is the last word on the algebra
        offered = offered[-1:]
    return Planned(problem._replace(outputs=outputs), offered, cut_short, timings)
