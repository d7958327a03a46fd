"""Turns a solver's recorded work into one graph of few tasks.

A task costs far more than adding two shards does. So all the calls of NumPy at one place become one task, up to where
they need a value from elsewhere. Dask moves a task's result whole, so a further task picks out what goes elsewhere.
"""

import math
import operator
import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef

from ...cluster.placement import Addresses, Place, on_workers, worker_for
from ...compat.clusters import sent_on_purpose
from ...lift.layers import depth_first
from ...plan.machine import Machine
from ...runtime import fused
from ...runtime.task import Portable

HOME: Place = (0, 1)  # of whatever is not sharded
_RUN_CALLS, _PICKED = Portable(fused.run_calls), Portable(fused.picked)
_KEPT_TOGETHER = 2**21  # bytes of a task's results, above which each gets a future, and so is freed on its own


class Location(NamedTuple):
    """The task that gives a value. If that gives several, they have numbers, and take `nbytes` in all."""

    key: Any
    number: int | None = None
    nbytes: int = 0


class Planned(NamedTuple):
    """A task of a compiled program, which stays a task."""

    task: Any
    prefix: str  # of its key
    reads: Sequence[Any]  # the keys that stand for its thunk's arguments
    worker: str | None


class Thunk:
    """A value on the workers: `function(*arguments)` at a place, where an argument may be a thunk too.

    Once it has been computed, it has a future and a location, and forgets how it was made.
    """

    __slots__ = ("arguments", "function", "future", "location", "nbytes", "place")

    def __init__(
        self, function: Callable[..., Any] | Planned | None, arguments: Sequence[Any], place: Place, nbytes: int = 0
    ) -> None:
        self.function, self.arguments, self.place, self.nbytes = function, arguments, place, nbytes
        self.future: Any = None
        self.location = Location(None)

    @classmethod
    def of_future(cls, future: Any, place: Place = HOME) -> "Thunk":
        thunk = cls(None, (), place)
        thunk.hold(future, Location(future.key))
        return thunk

    def hold(self, future: Any, location: Location) -> None:
        self.function, self.arguments, self.future, self.location = None, (), future, location

    def sources(self) -> list["Thunk"]:
        return [argument for argument in self.arguments if type(argument) is Thunk]


class Fusion:
    """The graph that computes some thunks. `locations` says where each of them will be.

    Those in `apart` get a task's result to themselves.
    """

    def __init__(self, wanted: Iterable[Thunk], apart: Iterable[Thunk], addresses: Addresses, machine: Machine) -> None:
        # The bytes that all other workers can fetch in less time than a task takes to pick out what they want.
        self._small_bytes = (
            (machine.task + machine.hop) / seconds if (seconds := machine.transfer(machine.workers - 1)) else math.inf
        )
        self._addresses, self._token, self._nbytes = addresses, uuid.uuid4().hex[:16], 0
        self._names: dict[str, str] = {}
        self._tasks: dict[Any, Any] = {}
        self._workers: dict[Any, str] = {}
        self._located: dict[Thunk, Location] = {}
        # The key of each pick, by the task that it reads and the value's number, or None for the small values.
        self._picks: dict[tuple[Any, int | None], Any] = {}
        self._small: dict[Any, set[int]] = defaultdict(set)  # the numbers that such a pick takes
        alone = dict.fromkeys(apart)
        roots = [*dict.fromkeys(wanted), *alone]
        thunks = depth_first(roots, Thunk.sources)
        groups = self._grouped(thunks)
        results = self._locate(thunks, groups, roots)
        for thunk in thunks:
            if isinstance(thunk.function, Planned):
                self._add_planned(thunk, thunk.function)
        for group, given in zip(groups, results, strict=True):
            self._add_group(group, given)
        self.locations = {
            thunk: self._alone(thunk) if thunk in alone or found.nbytes > _KEPT_TOGETHER else found
            for thunk in roots
            for found in [self._located[thunk]]
        }
        for source, numbers in self._small.items():
            key = self._picks[source, None]
            self._tasks[key] = Task(key, _PICKED, tuple(numbers), TaskRef(source))

    def graph(self) -> HighLevelGraph:
        layer = MaterializedLayer(self._tasks, on_workers(self._workers) or None)
        sent_on_purpose(layer, self._nbytes)
        return HighLevelGraph({self._token: layer}, {self._token: set()})

    def _grouped(self, thunks: Sequence[Thunk]) -> list[list[Thunk]]:
        """The calls of NumPy, by their place and their round. A value from another task starts a new round."""
        groups, lanes, rounds = defaultdict(list), dict[Thunk, int | None](), dict[Thunk, int]()
        for thunk in thunks:
            if thunk.future is None:
                lane = lanes[thunk] = self._lane(thunk)
                sources = [source for source in thunk.sources() if source in rounds]
                rounds[thunk] = max((rounds[x] + (lane is None or lanes[x] != lane) for x in sources), default=0)
                if lane is not None:
                    groups[lane, rounds[thunk]].append(thunk)
        return list(groups.values())

    def _lane(self, thunk: Thunk) -> int | None:
        """The number of a call's thread. What is not sharded has its own, so that no shard's work delays a sum."""
        if isinstance(thunk.function, Planned):
            return None
        number, count = thunk.place
        return -1 if thunk.place == HOME else number * len(self._addresses) // count

    def _locate(self, thunks: Sequence[Thunk], groups: list[list[Thunk]], roots: list[Thunk]) -> list[list[Thunk]]:
        """Gives a location to each value that leaves its task. Returns those of each group."""
        group_of = {thunk: n for n, group in enumerate(groups) for thunk in group}
        leaving = set(roots)
        for thunk in thunks:
            leaving.update(source for source in thunk.sources() if group_of.get(source) != group_of.get(thunk))
            if thunk.future is not None:
                self._located[thunk], self._tasks[thunk.future.key] = thunk.location, thunk.future
            elif isinstance(thunk.function, Planned):
                self._located[thunk] = Location(self._new_key(thunk.function.prefix, thunk.function.worker))
        results = [[thunk for thunk in group if thunk in leaving] for group in groups]
        for given in results:
            key, nbytes = self._new_key("spores-algebra", self._worker(given[0])), sum(thunk.nbytes for thunk in given)
            for number, thunk in enumerate(given):
                self._located[thunk] = Location(key, number, nbytes) if len(given) > 1 else Location(key)
        return results

    def _add_planned(self, thunk: Thunk, planned: Planned) -> None:
        key, renamed = self._located[thunk].key, dict[Any, Any]()
        for read, source in zip(planned.reads, thunk.arguments, strict=True):
            found, number, _ = self._seen_from(source, planned.worker)
            renamed[read] = found if number is None else Task(None, operator.getitem, TaskRef(found), number)
        self._tasks[key] = planned.task.substitute(renamed | {planned.task.key: key}, key)

    def _add_group(self, group: list[Thunk], results: list[Thunk]) -> None:
        members, worker = set(group), self._worker(group[0])
        outside = {n: self._seen_from(n, worker) for thunk in group for n in thunk.sources() if n not in members}
        inputs = {key: at for at, key in enumerate(dict.fromkeys(found.key for found in outside.values()))}
        given = [value for thunk in group for value in thunk.arguments if type(value) is not Thunk]
        constants = {id(value): value for value in (*given, *(found.number for found in outside.values()))}
        positions = {identity: at for at, identity in enumerate(constants, len(inputs))}
        first, calls = len(inputs) + len(constants), list[Any]()
        for thunk, (key, number, _) in outside.items():
            if number is None:
                positions[id(thunk)] = inputs[key]
            else:
                positions[id(thunk)] = first + len(calls)
                calls.append((operator.getitem, (inputs[key], positions[id(number)])))
        for thunk in group:
            positions[id(thunk)] = first + len(calls)
            calls.append((thunk.function, tuple([positions[id(value)] for value in thunk.arguments])))
        work = fused.Calls(list(constants.values()), calls, [positions[id(thunk)] for thunk in results])
        key, packed = self._located[results[0]].key, pickle.dumps(tuple(work))
        self._tasks[key] = Task(key, _RUN_CALLS, packed, *map(TaskRef, inputs))
        self._nbytes += len(packed)

    def _seen_from(self, thunk: Thunk, worker: str | None) -> Location:
        """Where a task on that worker finds the value, without fetching much else."""
        found = self._located[thunk]
        if found.number is None or found.nbytes <= self._small_bytes or self._worker(thunk) == worker:
            return found
        if thunk.nbytes > self._small_bytes:
            return self._alone(thunk)
        if (found.key, None) not in self._picks:
            self._picks[found.key, None] = self._new_key("spores-pick", self._worker(thunk))
        self._small[found.key].add(found.number)
        return Location(self._picks[found.key, None], found.number)

    def _alone(self, thunk: Thunk) -> Location:
        source, number, _ = self._located[thunk]
        if number is None:
            return Location(source)
        if (source, number) not in self._picks:
            key = self._picks[source, number] = self._new_key("spores-pick", self._worker(thunk))
            self._tasks[key] = Task(key, operator.getitem, TaskRef(source), number)
        return Location(self._picks[source, number])

    def _worker(self, thunk: Thunk) -> str | None:
        return worker_for(thunk.place, self._addresses) if self._addresses else None

    def _new_key(self, prefix: str, worker: str | None) -> tuple[str, int]:
        key = self._names.setdefault(prefix, f"{prefix}-{self._token}"), len(self._tasks)
        self._tasks[key] = None  # until its task is made
        if worker is not None:
            self._workers[key] = worker
        return key
