"""The paper's integer program, on HiGHS: a binary for each goal and each option, and no cycles."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import scipy.sparse

from .greedy import in_order, price
from .options import Choice, Goal, Option

OPTION_LIMIT = 4_000  # larger models spend too long in presolve, which cannot be interrupted
_SCALE = 1e4  # the incumbent's cost: unscaled, costs span more orders of magnitude than HiGHS resolves
_GAP = 0.01
_CLEARLY = 0.97  # a smaller gain is below what the cost model can tell
_ROUND_SECONDS = 50e-6  # of HiGHS's work for each column, between two of its checks for an interrupt


def solve(options: dict[Goal, list[Option]], roots: Sequence[Goal], incumbent: Choice, seconds: float) -> Choice:
    """The cheapest choice found with these seconds of work, starting from the incumbent."""
    bound = price(incumbent)
    options = _prune(options, roots, incumbent, bound)
    count = sum(map(len, options.values()))
    one_round = (count + 2 * len(options)) * _ROUND_SECONDS
    if count == len(options) or count > OPTION_LIMIT or seconds < one_round or bound == 0:
        return incumbent
    model = _Model(options, roots, incumbent, bound)
    # HiGHS keeps a pool for each thread that calls it, and refuses a later solve there with another size.
    with ThreadPoolExecutor(1) as own_thread:
        chosen = own_thread.submit(model.solve, seconds).result()
    found = in_order(chosen, roots) if chosen else None
    return found if found is not None and price(found) < _CLEARLY * bound else incumbent


def _prune(
    options: dict[Goal, list[Option]], roots: Sequence[Goal], incumbent: Choice, bound: float
) -> dict[Goal, list[Option]]:
    """Drops each option that, with its dearest chain of needs, already costs more than the incumbent."""
    floor = _floors(options)

    def least(option: Option) -> float:
        return option.price + max((floor.get(need, np.inf) for need in option.needs), default=0.0)

    kept: dict[Goal, list[Option]] = {}
    pending = list(roots)
    while pending:
        if (goal := pending.pop()) not in kept:
            kept[goal] = [o for o in options.get(goal, ()) if least(o) <= bound and goal not in o.needs]
            if goal in incumbent and incumbent[goal] not in kept[goal]:
                kept[goal].append(incumbent[goal])
            pending += [need for option in kept[goal] for need in option.needs]
    return kept


def _floors(options: dict[Goal, list[Option]]) -> dict[Goal, float]:
    """The least that each goal's dearest chain can cost. Goals are settled cheapest first, so the need that an option
    waits for last is its dearest."""
    flat = [(goal, option) for goal, offered in options.items() for option in offered]
    missing, users = [len(option.needs) for _, option in flat], defaultdict(list)
    for at, (_, option) in enumerate(flat):
        for need in option.needs:
            users[need].append(at)
    heap = sorted((option.price, at) for at, (_, option) in enumerate(flat) if not option.needs)
    floor: dict[Goal, float] = {}
    while heap:
        low, at = heapq.heappop(heap)
        if (goal := flat[at][0]) not in floor:
            floor[goal] = low
            for user in users[goal]:
                missing[user] -= 1
                if not missing[user]:
                    heapq.heappush(heap, (low + flat[user][1].price, user))
    return floor


class _Model:
    """The integer program. Its columns are whether each goal is met, whether each option is taken, and each goal's
    place in the order."""

    def __init__(
        self, options: dict[Goal, list[Option]], roots: Sequence[Goal], incumbent: Choice, bound: float
    ) -> None:
        number = {goal: n for n, goal in enumerate(options)}
        self.flat = [(goal, option) for goal, offered in options.items() for option in offered]
        self.first_option, first_place = len(number), len(number) + len(self.flat)
        self.rows: list[tuple[dict[int, float], float, float]] = []
        taken, using = defaultdict(list), defaultdict(list)
        for column, (goal, option) in enumerate(self.flat, self.first_option):
            taken[number[goal]].append(column)
            for need in set(option.needs):
                using[number[goal], number[need]].append(column)
        for n in number.values():
            self.rows.append((dict.fromkeys(taken[n], 1.0) | {n: -1.0}, 0, 0))
        cycle = _components(len(number), list(using))
        lengths = np.bincount(cycle)[cycle]
        for (user, used), columns in using.items():
            self.rows.append((dict.fromkeys(columns, 1.0) | {used: -1.0}, -np.inf, 0))
            if cycle[user] == cycle[used]:  # a goal comes after what it needs
                places = {first_place + user: 1.0, first_place + used: -1.0}
                self.rows.append((dict.fromkeys(columns, -lengths[user]) | places, 1 - lengths[user], np.inf))

        self.cost, self.low, self.start = np.zeros((3, first_place + len(number)))
        self.cost[self.first_option : first_place] = [option.price * _SCALE / bound for _, option in self.flat]
        self.low[[number[root] for root in roots]] = 1
        self.high = np.concatenate([np.ones(first_place), lengths - 1.0])
        self.start[self.first_option : first_place] = [incumbent.get(goal) == option for goal, option in self.flat]
        placed: dict[int, int] = defaultdict(int)
        for n in map(number.__getitem__, incumbent):
            self.start[n], self.start[first_place + n] = 1, placed[cycle[n]]
            placed[cycle[n]] += 1
        self.binaries = first_place

    def solve(self, seconds: float) -> Choice | None:
        """The best choice that HiGHS finds, or None if HiGHS refuses the model, or ends without a feasible choice."""
        import highspy

        solver, columns = highspy.Highs(), np.arange(len(self.cost), dtype=np.int32)
        terms, low, high = zip(*self.rows, strict=True)
        starts = np.cumsum([0, *map(len, terms)], dtype=np.int32)
        indices = np.array([column for row in terms for column in row], np.int32)
        values = np.array([value for row in terms for value in row.values()], float)
        integer = np.full(self.binaries, highspy.HighsVarType.kInteger.value, np.uint8)
        rounds = itertools.count(1)
        solver.cbMipInterrupt += lambda event: event.interrupt(next(rounds) * len(columns) * _ROUND_SECONDS > seconds)
        statuses = [
            *map(solver.setOptionValue, ("output_flag", "threads", "mip_rel_gap"), (False, 1, _GAP)),
            solver.addVars(len(columns), self.low, self.high),
            solver.changeColsCost(len(columns), columns, self.cost),
            solver.changeColsIntegrality(self.binaries, columns[: self.binaries], integer),
            solver.addRows(
                len(terms), np.array(low, float), np.array(high, float), len(values), starts[:-1], indices, values
            ),
            solver.setSolution(len(columns), columns, self.start),
        ]
        if highspy.HighsStatus.kError in statuses or solver.run() == highspy.HighsStatus.kError:
            return None
        ended_well = solver.getModelStatus() in (highspy.HighsModelStatus.kOptimal, highspy.HighsModelStatus.kInterrupt)
        if not ended_well or solver.getInfo().primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            return None
        taken = solver.getSolution().col_value[self.first_option : self.binaries]
        return dict(pair for pair, value in zip(self.flat, taken, strict=True) if value > 0.5)


def _components(count: int, edges: list[tuple[int, int]]) -> np.ndarray:
    from scipy.sparse.csgraph import connected_components  # which loads scipy.linalg, in a tenth of a second

    ends = np.array(edges, int).reshape(-1, 2).T
    graph = scipy.sparse.csr_array((np.ones(len(edges)), tuple(ends)), shape=(count, count))
    return connected_components(graph, connection="strong")[1]
