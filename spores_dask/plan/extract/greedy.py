"""A first choice, cheapest goal first, and its improvement one switch at a time."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..search.budget import Budget
from .options import Choice, Goal, Option

_GOAL_SECONDS = 1.5e-6  # to order and price one goal of a trial
_ROUNDING = 1e-9


def greedy(options: dict[Goal, list[Option]]) -> Choice:
    """An option for each goal that can be met. A goal is settled after all that it needs, so there are
    no cycles, and a value that it needs twice is counted once."""
    number = {goal: n for n, goal in enumerate(options)}
    flat = [(number[goal], goal, option) for goal, offered in options.items() for option in offered]
    needs = [{number[need] for need in option.needs} for _, _, option in flat]
    missing, users = list(map(len, needs)), defaultdict(list)
    for at, needed in enumerate(needs):
        for need in needed:
            users[need].append(at)
    heap = [(flat[at][2].price, at) for at, count in enumerate(missing) if not count]
    heapq.heapify(heap)
    bills: dict[int, dict[int, float]] = {}
    choice: Choice = {}

    def bill(at: int) -> dict[int, float]:
        merged = {flat[at][0]: flat[at][2].price}
        for need in needs[at]:
            merged.update(bills[need])
        return merged

    while heap:
        at = heapq.heappop(heap)[1]
        owner, goal, option = flat[at]
        if owner in bills:
            continue
        bills[owner], choice[goal] = bill(at), option
        for user in users[owner]:
            missing[user] -= 1
            if not missing[user] and flat[user][0] not in bills:
                heapq.heappush(heap, (sum(bill(user).values()), user))
    return choice


def in_order(choice: Choice, roots: Sequence[Goal]) -> Choice | None:
    """The part of the choice that the roots use, each goal after its needs. None if it has a cycle."""
    done: Choice = {}
    path: set[Goal] = set()
    stack = list(reversed(roots))
    while stack:
        goal = stack[-1]
        if goal in done:
            stack.pop()
        elif goal in path:
            path.remove(stack.pop())
            done[goal] = choice[goal]
        else:
            path.add(goal)
            needs = choice[goal].needs
            if not path.isdisjoint(needs):
                return None
            stack += needs
    return done


def price(used: Choice) -> float:
    return sum(option.price for option in used.values())


def improve(choice: Choice, options: dict[Goal, list[Option]], roots: Sequence[Goal], budget: Budget) -> Choice:
    """Switches one goal at a time while the whole plan gets cheaper. That finds sharing between outputs."""
    choice = dict(choice)
    used = in_order(choice, roots)
    assert used is not None
    best, uses, improved = price(used), _uses(used, roots), True
    while improved:
        improved = False
        for goal in list(used):
            if not budget.allows_more():
                return used
            for option in options.get(goal, ()) if goal in used else ():
                before = choice[goal]
                if option == before or option.price >= best or not all(need in choice for need in option.needs):
                    continue
                if _change(choice, uses, before, option, budget) >= -best * _ROUNDING:
                    continue
                choice[goal] = option
                trial = in_order(choice, roots)
                budget.spend(len(used) * _GOAL_SECONDS)
                if trial is not None and (cost := price(trial)) < best * (1 - _ROUNDING):
                    used, best, uses, improved = trial, cost, _uses(trial, roots), True
                else:
                    choice[goal] = before
    return used


def _uses(used: Choice, roots: Sequence[Goal]) -> Counter[Goal]:
    return Counter([*roots, *(need for option in used.values() for need in option.needs)])


def _change(choice: Choice, uses: Counter[Goal], old: Option, new: Option, budget: Budget) -> float:
    """The change in the plan's price, if a switch makes no cycle. Only the goals that come or go are visited, so a
    switch takes no longer in a long program."""
    change, counts = new.price - old.price, dict[Goal, int]()
    for step, pending in ((1, list(new.needs)), (-1, list(old.needs))):
        for goal in pending:
            before = counts.get(goal, uses[goal])
            counts[goal] = before + step
            if not (before and counts[goal]):
                change += step * choice[goal].price
                pending += choice[goal].needs
        budget.spend(len(pending) * _GOAL_SECONDS)
    return change
