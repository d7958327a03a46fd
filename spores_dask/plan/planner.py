"""`plan`: searches a program's forms, and extracts the cheapest choice of each kind."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ..config import Settings
from ..ir.inputs import Input, Output
from ..ir.loops import Loop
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


class Planned(NamedTuple):
    problem: Problem
    candidates: dict[str, Extraction]  # as written, and each kind of rewrite that is cheaper than the one before
    cut_short: bool  # did the search use up its budget?
    timings: dict[str, float]  # seconds of planning, by phase


@contextmanager
def timed(timings: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    timings[phase] = timings.get(phase, 0) + time.perf_counter() - start


def plan(problem: Problem) -> Planned:
    program, inputs, outputs, machine, settings, loop = problem
    budgets = {phase: Budget(share * settings.time_budget) for phase, share in _SHARES.items()}
    search, timings = Search(program, inputs, settings), dict[str, float]()

    def cheapest(ceiling: float) -> Extraction | None:
        with timed(timings, "greedy"):
            forms, by_nonzeros = search.graph.forms(), settings.cost == "nonzeros"
            options = Options(forms, inputs, Rates(machine), loop)
            return extract(options, search.outputs, outputs, budgets["improve"], ceiling, by_nonzeros)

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
        widest = (explored and cheapest(best.price)) or best
        if widest.price * _ANY_GAIN < best.price:
            best = candidates["reordered"] = widest
        with timed(timings, "saturation"):
            may_win = best.price > settings.expand_gain * floor
            explored = settings.expand and may_win and search.expand(chosen_program(best), budgets["expand"])
        if explored and (found := cheapest(best.price)) and found.price * settings.expand_gain < best.price:
            best = widest = candidates["expanded"] = found
        seconds = min(settings.ilp_time_limit, _ILP_RUNS * best.price, settings.time_budget)
        if settings.extraction == "ilp" and seconds > _ILP_LEAST and not is_near_floor(best):
            with timed(timings, "ilp"):
                best = candidates[list(candidates)[-1]] = best.solved(seconds)
                if machine.workers > 1 and settings.cost == "partitions":
                    found = for_partitions(best, widest, Budget(seconds), seconds)
                    candidates |= {"for these partitions": found} if found else {}
    cut_short = any(budget.ran_out for budget in budgets.values())
    return Planned(problem._replace(outputs=outputs), candidates, cut_short, timings)
