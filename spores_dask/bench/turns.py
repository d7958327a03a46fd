"""Measures two contenders in turns, until it is decided whether the new one is slower.

Two processes that run the same code can differ by some percent for as long as they live, as their memory happens to
lie. So a slowdown counts only if a second pair of processes finds it too, or a third where those two disagree.
"""

import random
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from . import intervals
from .comparison import Change, Gate, check_alike, judge
from .contender import Contender, Process, ProcessError
from .results import VERSION, Row, Run
from .workbench import failed_row

TIME_LIMIT = 30.0  # seconds of turns for one benchmark in one pair of processes
_FIRST_LOOK, _GROWTH = 8, 1.5  # the pairs of samples after which the interval is looked at: 8, 12, 18 and so on
_LEAST_PAIRS = 4  # however long they take
_MOST_PROCESSES = 3  # for each contender


class Contest:
    """Fills `runs`, the old contender's and the new one's, so that an interrupted contest keeps what it finished."""

    def __init__(self, contenders: Sequence[Contender], gate: Gate, limit: float = TIME_LIMIT) -> None:
        self.contenders, self.gate, self.limit = contenders, gate, limit
        self.runs: list[Run] = []
        self._rows: dict[str, list[Row | None]] = {}
        self._random = random.Random(0)

    def run(self, choose: Callable[[list[dict[str, str]]], list[str]], report: Callable[[Change], None]) -> None:
        """`choose` is given each contender's benchmarks with their suites, and names those to run. `report` is given
        each final verdict."""
        with self._processes() as (processes, listed):
            names, pair = choose(listed), uuid.uuid4().hex
            runs = [process.ask("new_run", names) | {"version": VERSION, "pair": pair} for process in processes]
            check_alike(*runs)
            self.runs = runs
            for name in names:
                suites = [benchmarks.get(name) for benchmarks in listed]
                self._rows[name] = [self._measure(processes, at, name, suite) for at, suite in enumerate(suites)]
                if not self._change(name).obstacle:
                    self._take_turns(processes, name)
                if not self._needs_new_processes(name):
                    report(self._change(name))
        while doubtful := list(filter(self._needs_new_processes, names)):
            with self._processes() as (processes, _):
                for name in doubtful:
                    self._take_turns(processes, name)
                    if not self._needs_new_processes(name):
                        report(self._change(name))
        for run in self.runs:
            run["complete"] = True

    @contextmanager
    def _processes(self) -> Iterator[tuple[list[Process], list[dict[str, str]]]]:
        processes: list[Process] = []
        try:
            for contender in self.contenders:
                processes.append(Process(contender))
            yield processes, [process.open() for process in processes]
        finally:
            for process in processes:
                process.close()

    def _measure(self, processes: list[Process], at: int, name: str, suite: str | None) -> Row | None:
        if suite is None:
            return None
        _revive(processes, at)
        try:
            row = processes[at].ask("row", name)
        except ProcessError as error:
            if not processes[at].has_ended:
                raise
            row = failed_row(name, suite, error)
        self.runs[at]["rows"].append(row)
        return row

    def _change(self, name: str) -> Change:
        old, new = self._rows[name]
        return judge(name, old, new, self.gate, in_turns=True)

    def _take_turns(self, processes: list[Process], name: str) -> None:
        rows, samples = [row for row in self._rows[name] if row], (list[float](), list[float]())
        at = 0
        try:
            for at in range(2):  # this loads the operands and warms up, if the process has not measured the row
                _revive(processes, at)
                processes[at].ask("turn", name)
            deadline, look = monotonic() + self.limit, _FIRST_LOOK
            while len(samples[0]) < _LEAST_PAIRS or monotonic() < deadline:
                for at in self._random.sample(range(2), 2):
                    samples[at].append(processes[at].ask("turn", name))
                if len(samples[0]) >= look:
                    if intervals.paired(*samples).trend(self.gate.threshold("time")) != "undecided":
                        break
                    look = round(look * _GROWTH)
        except ProcessError as error:
            failed = failed_row(name, rows[at]["suite"], error)
            rows[at].clear()
            rows[at].update(failed)
            return
        for row, seconds in zip(rows, samples, strict=True):
            row.setdefault("turns", []).append(seconds)

    def _needs_new_processes(self, name: str) -> bool:
        change = self._change(name)
        if change.obstacle or set(change.regressions) - {"time"} or self.gate.accepts(name, "time"):
            return False
        assert change.before and change.after
        pairs = zip(change.before["turns"], change.after["turns"], strict=True)
        slower = [intervals.paired(*pair).trend(self.gate.threshold("time")) == "slower" for pair in pairs]
        return sum(slower) == 1 and len(slower) < _MOST_PROCESSES


def _revive(processes: list[Process], at: int) -> None:
    """Starts a process again that an earlier benchmark has brought down."""
    if processes[at].has_ended:
        processes[at].close()
        processes[at] = Process(processes[at].contender)
        processes[at].open()
