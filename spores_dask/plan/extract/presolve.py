"""Prepares a table of options for the integer program: drops those that no cheapest plan has, and finds what is sure
to be needed."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from .greedy import greedy
from .options import Choice, Goal, Option

Table = dict[Goal, list[Option]]


def pruned(options: Table, roots: Sequence[Goal], incumbent: Choice, bound: float) -> Table:
    """The incumbent's options, and those that a cheapest plan below the bound may have."""
    floor = _floors(options)

    def is_affordable(goal: Goal, option: Option) -> bool:
        dearest_chain = max((floor.get(need, math.inf) for need in option.needs), default=0.0)
        return option.price + dearest_chain <= bound and goal not in option.needs

    options = _kept(options, roots, incumbent, is_affordable)
    sure = SureNeeds(options)
    return _kept(options, roots, incumbent, lambda goal, option: not _is_dominated(goal, option, sure))


def _kept(options: Table, roots: Sequence[Goal], incumbent: Choice, keeps: Callable[[Goal, Option], bool]) -> Table:
    kept: Table = {}
    pending = list(roots)
    while pending:
        if (goal := pending.pop()) not in kept:
            kept[goal] = [option for option in options.get(goal, ()) if keeps(goal, option)]
            if goal in incumbent and incumbent[goal] not in kept[goal]:
                kept[goal].append(incumbent[goal])
            pending += [need for option in kept[goal] for need in option.needs]
    return kept


def _is_dominated(goal: Goal, option: Option, sure: "SureNeeds") -> bool:
    """Whether any plan gains by trading the option for the greedy one, even if it has to make all that the greedy one
    needs, apart from what the option is sure to need too."""
    if goal not in sure.first:
        return True
    if option is sure.first[goal]:
        return False
    at_hand, saved = sure.union(option.needs), option.price
    if at_hand >> sure.numbers[goal] & 1:
        return True  # it can only be part of a cycle
    seen, pending = {goal}, [goal]
    for needed in pending:
        saved -= sure.first[needed].price
        if saved < 0:
            return False
        fresh = [
            need for need in sure.first[needed].needs if need not in seen and not at_hand >> sure.numbers[need] & 1
        ]
        seen.update(fresh)
        pending += fresh
    return True


def _floors(options: Table) -> dict[Goal, float]:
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


class SureNeeds:
    """The *sure needs* of each goal: itself, and the goals that it needs whichever options are taken.

    A set of goals is an integer with a bit for each. A goal has a higher bit than its sure needs.
    """

    def __init__(self, options: Table) -> None:
        self.first = greedy(options)
        self.goals = list(self.first)  # those that can be met, each after the needs of its greedy option
        self.numbers = {goal: number for number, goal in enumerate(self.goals)}
        self.bits = dict.fromkeys(options, (1 << len(self.goals)) - 1)
        has_changed = True
        while has_changed:
            has_changed = False
            for number, goal in enumerate(self.goals):
                common = self.bits[goal]
                for option in options[goal]:
                    common &= self.union(option.needs) | 1 << number
                has_changed |= common != self.bits[goal]
                self.bits[goal] = common

    def union(self, goals: Iterable[Goal]) -> int:
        bits = 0
        for goal in goals:
            bits |= self.bits[goal]
        return bits

    def of(self, goals: Iterable[Goal]) -> list[Goal]:
        return [self.goals[number] for number in _set_bits(self.union(goals))]

    def shared(self, offered: Sequence[Option], ignored: int) -> Iterator[tuple[Goal, tuple[int, ...]]]:
        """Each sure need of several of these options, and their positions. One that follows from another is left
        out."""
        needing = defaultdict(list)
        for at, option in enumerate(offered):
            for number in _set_bits(self.union(option.needs) & ~ignored):
                needing[number].append(at)
        implied: dict[tuple[int, ...], int] = defaultdict(int)
        for number in sorted(needing, reverse=True):
            positions = tuple(needing[number])
            if len(positions) > 1 and not implied[positions] >> number & 1:
                implied[positions] |= self.bits[self.goals[number]]
                yield self.goals[number], positions


def _set_bits(bits: int) -> Iterator[int]:
    while bits:
        yield (number := bits.bit_length() - 1)
        bits ^= 1 << number
