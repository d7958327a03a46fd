"""A process that runs benchmarks on request, with one revision's code or one environment's libraries.

Requests and replies are lines of JSON on its standard input and output. A request names a method of `_Server`.
"""

import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..cluster.timing import seconds_of
from .cases import CASES
from .checkouts import check_imports
from .results import Row, Run
from .workbench import Scenario, workbench

_TURN_SECONDS = 0.05  # a quick benchmark is called for so long, since the other process has just emptied the caches
_STOP_SECONDS = 10


class Contender(NamedTuple):
    """One of the two things that are compared."""

    label: str
    python: str
    scenario: Scenario
    folder: Path  # in which it works
    variables: Mapping[str, str] = {}  # of its environment
    trees: tuple[Path, Path] | None = None  # the working tree, and the checkout that it has to import from instead
    optional: Sequence[str] = ()  # the included files that are newer than its code, and so may fail to load


class ProcessError(RuntimeError):
    """A contender's process raised an error, or ended."""


class Process:
    """A contender's process, which starts at once and waits for requests."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        # With -P, no file in the current folder is taken for a module.
        self._child = subprocess.Popen(
            [contender.python, "-P", "-m", __name__],
            cwd=contender.folder,
            env=os.environ | dict(contender.variables),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def open(self) -> dict[str, str]:
        """Registers the benchmarks, and connects. Gives the suite of each benchmark."""
        trees, optional = self.contender.trees, self.contender.optional
        return self.ask("open", self.contender.scenario._asdict(), trees and list(map(str, trees)), *optional)

    def ask(self, method: str, *arguments: Any) -> Any:
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([method, *arguments]), file=self._child.stdin, flush=True)
        if not (line := self._child.stdout.readline()):
            raise ProcessError(f"The process for {self.contender.label} ended with exit code {self._child.wait()}")
        reply = json.loads(line)
        if "error" in reply:
            raise ProcessError(f"With {self.contender.label}: {reply['error']}")
        return reply["value"]

    @property
    def has_ended(self) -> bool:
        return self._child.poll() is not None

    def close(self) -> None:
        """Ends the process. The end of its input tells it to stop its cluster."""
        try:
            self._child.communicate(timeout=_STOP_SECONDS)
        except (subprocess.TimeoutExpired, ValueError, BrokenPipeError):
            self._child.kill()
            self._child.wait()


class _Server:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def open(self, fields: dict[str, Any], trees: list[str] | None, *optional: str) -> dict[str, str]:
        scenario, self._trees = Scenario(**fields), trees
        scenario.register(optional)
        self._check_imports()
        self._bench = self._stack.enter_context(workbench(scenario))
        return {name: case.suite for name, case in CASES.items()}

    def new_run(self, names: list[str]) -> Run:
        return self._bench.new_run(any(CASES[name].source is None for name in names if name in CASES))

    def row(self, name: str) -> Row:
        row = self._bench.row(CASES[name])
        self._check_imports()
        return row

    def turn(self, name: str) -> float:
        """The seconds of the optimized side: the median of as many calls as fit in a turn."""
        case, samples = CASES[name], list[float]()
        operands, began = self._bench.operands(case), time.perf_counter()
        while time.perf_counter() - began < _TURN_SECONDS or not samples:
            with warnings.catch_warnings(action="ignore"):  # the benchmark's first run has given them
                samples.append(seconds_of(lambda: case.run(operands, True)))
        return statistics.median(samples)

    def _check_imports(self) -> None:
        if self._trees:
            check_imports(*map(Path, self._trees))


def _serve() -> None:
    # A benchmark's own prints go to the log, and it reads no request.
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with suppress(KeyboardInterrupt, BrokenPipeError), ExitStack() as stack:
        server = _Server(stack)
        for line in requests:
            method, *arguments = json.loads(line)
            try:
                reply = {"value": getattr(server, method)(*arguments)}
            except Exception as error:
                reply = {"error": str(error) or type(error).__name__}
            sys.stdout.flush()
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
