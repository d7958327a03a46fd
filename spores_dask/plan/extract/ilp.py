"""The paper's integer program, on HiGHS: a binary for each goal and each option, and no cycles.

Its linear relaxation comes first. That takes about as long as listing the options did, however many they are, and
usually finds the values that pay only if several users share them. Branching takes far longer, so it has a limit.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import scipy.sparse

from ..search.budget import Budget
from .greedy import greedy, improve, in_order, price
from .options import Choice, Goal
from .presolve import SureNeeds, Table, pruned

_MOST_RELAXED = 40_000  # options
_MOST_BRANCHED = 4_000  # options: larger models spend too long in presolve, which cannot be interrupted
_SCALE = 1e4  # the incumbent's cost: unscaled, costs span more orders of magnitude than HiGHS resolves
_GAP = 0.01
_CLEARLY = 0.97  # a smaller gain is below what the cost model can tell
_ROUND_SECONDS = 50e-6  # of HiGHS's work for each column, between two of its checks for an interrupt
_TRACE = 1e-4  # a smaller share of an option is within HiGHS's tolerances


def solve(options: Table, roots: Sequence[Goal], incumbent: Choice, seconds: float, bound: float = math.inf) -> Choice:
    """A choice that is clearly cheaper than the incumbent and than `bound`, or else the incumbent.

    Branching gets these seconds of work. With none, the incumbent stays.
    """
    bound = min(bound, price(incumbent))
    if not seconds or not bound:
        return incumbent
    options = pruned(options, roots, incumbent, bound)
    count = sum(map(len, options.values()))
    if count == len(options) or count > _MOST_RELAXED:
        return incumbent
    sure = SureNeeds(options)
    if sum(min(option.price for option in options[goal]) for goal in sure.of(roots)) >= _CLEARLY * bound:
        return incumbent
    model, best = _Model(options, roots, sure, bound), incumbent
    # HiGHS keeps a pool for each thread that calls it, and refuses a later solve there with another size.
    with ThreadPoolExecutor(1) as own_thread:
        least, taken = own_thread.submit(model.relax).result()
        if least >= _CLEARLY * bound:
            return incumbent
        if taken and (rounded := _rounded(options | taken, roots, Budget(seconds))):
            best = min(best, rounded, key=price)
        if least < (1 - _GAP) * price(best) and count <= _MOST_BRANCHED and seconds >= model.round_seconds:
            chosen = own_thread.submit(model.branch, best, seconds).result()
            if chosen and (found := in_order(chosen, roots)):
                best = min(best, found, key=price)
    return best if price(best) < _CLEARLY * bound else incumbent


def _rounded(options: Table, roots: Sequence[Goal], budget: Budget) -> Choice | None:
    """A choice among the options that the relaxation has left to each goal."""
    choice = greedy(options)
    return improve(choice, options, roots, budget) if all(root in choice for root in roots) else None


class _Model:
    """The integer program. Its columns are whether each goal is met, whether each option is taken, and each goal's
    place in the order."""

    def __init__(self, options: Table, roots: Sequence[Goal], sure: SureNeeds, bound: float) -> None:
        number = self.number = {goal: n for n, goal in enumerate(options)}
        self.flat = [(goal, option) for goal, offered in options.items() for option in offered]
        self.first_option, self.first_place = len(number), len(number) + len(self.flat)
        self.rows: list[tuple[dict[int, float], float, float]] = []
        taken, using = defaultdict(list), defaultdict(list)
        for column, (goal, option) in enumerate(self.flat, self.first_option):
            taken[number[goal]].append(column)
            for need in dict.fromkeys(option.needs):
                using[number[goal], number[need]].append(column)
        for n in number.values():
            self.rows.append((dict.fromkeys(taken[n], 1.0) | {n: -1.0}, 0, 0))
        self.cycle = cycle = _components(len(number), list(using))
        lengths = np.bincount(cycle)[cycle]
        for (user, used), columns in using.items():
            self.rows.append((dict.fromkeys(columns, 1.0) | {used: -1.0}, -np.inf, 0))
            if cycle[user] == cycle[used]:  # a goal comes after what it needs
                places = {self.first_place + user: 1.0, self.first_place + used: -1.0}
                self.rows.append((dict.fromkeys(columns, -lengths[user]) | places, 1 - lengths[user], np.inf))
        # Integers need none of these rows. But the relaxation would take half of each of two options that lead to one
        # dear value by different ways, and pay for half of that value.
        forced = sure.union(roots)
        for goal in sure.goals:
            for need, positions in sure.shared(options[goal], forced) if len(options[goal]) > 1 else ():
                columns = [taken[number[goal]][at] for at in positions]
                if columns != using.get((number[goal], number[need])):
                    self.rows.append((dict.fromkeys(columns, 1.0) | {number[need]: -1.0}, -np.inf, 0))

        self.unit = bound / _SCALE
        self.cost, self.low = np.zeros((2, self.first_place + len(number)))
        self.cost[self.first_option : self.first_place] = [option.price / self.unit for _, option in self.flat]
        self.low[[number[goal] for goal in sure.of(roots)]] = 1
        self.high = np.concatenate([np.ones(self.first_place), lengths - 1.0])
        self.round_seconds = len(self.cost) * _ROUND_SECONDS

    def relax(self) -> tuple[float, Table]:
        """A price that no choice is below, and the options of which the relaxation takes a share. If HiGHS does not
        solve it, those are 0 and none."""
        import highspy

        solver = highspy.Highs()
        statuses = [*self._load(solver), solver.setOptionValue("simplex_iteration_limit", len(self.cost))]
        if not _has_run(solver, statuses) or solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            return 0.0, {}
        return solver.getInfo().objective_function_value * self.unit, self._taken(solver, _TRACE)

    def branch(self, incumbent: Choice, seconds: float) -> Choice:
        """The best choice that HiGHS finds from the incumbent. It is empty if HiGHS refuses the model, or ends without
        a feasible choice."""
        import highspy

        solver, columns = highspy.Highs(), np.arange(len(self.cost), dtype=np.int32)
        integer = np.full(self.first_place, highspy.HighsVarType.kInteger.value, np.uint8)
        rounds = itertools.count(1)
        solver.cbMipInterrupt += lambda event: event.interrupt(next(rounds) * self.round_seconds > seconds)
        statuses = [
            *self._load(solver),
            solver.changeColsIntegrality(self.first_place, columns[: self.first_place], integer),
            solver.setSolution(len(columns), columns, self._columns(incumbent)),
        ]
        ended_well = highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kInterrupt
        if not _has_run(solver, statuses) or solver.getModelStatus() not in ended_well:
            return {}
        is_feasible = solver.getInfo().primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
        return {goal: option for goal, (option,) in self._taken(solver, 0.5).items()} if is_feasible else {}

    def _load(self, solver: Any) -> list[Any]:
        """Gives the solver the relaxation, and returns the status of each call."""
        terms, low, high = zip(*self.rows, strict=True)
        starts = np.cumsum([0, *map(len, terms)], dtype=np.int32)
        indices = np.array([column for row in terms for column in row], np.int32)
        values = np.array([value for row in terms for value in row.values()], float)
        return [
            *map(solver.setOptionValue, ("output_flag", "threads", "mip_rel_gap"), (False, 1, _GAP)),
            solver.addVars(len(self.cost), self.low, self.high),
            solver.changeColsCost(len(self.cost), np.arange(len(self.cost), dtype=np.int32), self.cost),
            solver.addRows(
                len(terms), np.array(low, float), np.array(high, float), len(values), starts[:-1], indices, values
            ),
        ]

    def _columns(self, choice: Choice) -> np.ndarray:
        values = np.zeros(len(self.cost))
        values[self.first_option : self.first_place] = [choice.get(goal) == option for goal, option in self.flat]
        placed: dict[int, int] = defaultdict(int)
        for n in map(self.number.__getitem__, choice):
            values[n], values[self.first_place + n] = 1, placed[self.cycle[n]]
            placed[self.cycle[n]] += 1
        return values

    def _taken(self, solver: Any, share: float) -> Table:
        """The options of which the solution has more than this share."""
        taken: Table = {}
        values = solver.getSolution().col_value[self.first_option : self.first_place]
        for (goal, option), value in zip(self.flat, values, strict=True):
            if value > share:
                taken.setdefault(goal, []).append(option)
        return taken


def _has_run(solver: Any, statuses: list[Any]) -> bool:
    """Runs the solver, unless one of the calls that set it up has failed."""
    import highspy

    return highspy.HighsStatus.kError not in statuses and solver.run() != highspy.HighsStatus.kError


def _components(count: int, edges: list[tuple[int, int]]) -> np.ndarray:
    from scipy.sparse.csgraph import connected_components  # which loads scipy.linalg, in a tenth of a second

    ends = np.array(edges, int).reshape(-1, 2).T
    graph = scipy.sparse.csr_array((np.ones(len(edges)), tuple(ends)), shape=(count, count))
    return connected_components(graph, connection="strong")[1]
