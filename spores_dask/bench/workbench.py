"""A scheduler with operands on it, on which benchmarks are measured. The command and asv both work through one."""

import datetime
import os
import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from ..cluster.connections import connected, current_client
from ..config import settings
from ..io.files import ReadOptions, find_parts
from ..plan.machine import current_machine
from ..version import BUILD
from .cases import BUILT_IN, CASES, Case, distinct_names
from .checkouts import current_commit
from .checksums import checksums
from .data import SIZES, Operands, Size
from .own import OperandSource, describe, include
from .results import Row, Run
from .runner import BASELINE_SECONDS, measure

_LIBRARIES = ("dask", "distributed", "sparse", "numba", "numpy")


class Scenario(NamedTuple):
    """What is measured, and where. It passes to other processes as JSON."""

    include: Sequence[str] = ()  # the files that add benchmarks
    size: str = "small"
    rank: int = 20
    data: str | None = None
    reading: Mapping[str, Any] = {}  # the `ReadOptions` for the data
    scheduler: str = "threads"
    repeats: int | None = None
    baseline_limit: float = BASELINE_SECONDS
    peers: bool = False

    @property
    def dimensions(self) -> Size:
        return SIZES[self.size]._replace(rank=self.rank)

    @property
    def target(self) -> str:
        return self.scheduler if self.scheduler in ("threads", "local") else "a cluster"

    def check(self) -> None:
        if self.size not in SIZES:
            raise ValueError(f"The size must be one of {', '.join(SIZES)}, not {self.size!r}")
        if self.data:
            find_parts(self.data, ReadOptions(**self.reading))

    def register(self, optional: Sequence[str] = ()) -> None:
        """Runs the files that add benchmarks. An optional one may fail."""
        with distinct_names():
            for path in {os.path.realpath(path): path for path in self.include}.values():
                try:
                    include(path)
                except ValueError as error:
                    if path not in optional:
                        raise
                    print(f"warning: {error}", file=sys.stderr)

    def operands(self, for_stock: bool = True) -> Operands:
        """The shared operands, on the current scheduler."""
        if self.data:
            return Operands.read(self.data, self.rank, for_stock, **self.reading)
        return Operands.generate(self.dimensions)

    def anchored(self, folder: Path) -> "Scenario":
        """The same with absolute paths, for a process that works in another folder."""

        def absolute(path: str) -> str:
            return path if "://" in path else str(folder / os.path.expanduser(path))

        is_file = self.target == "a cluster" and Path(absolute(self.scheduler)).is_file()
        return self._replace(
            include=[str(folder / path) for path in self.include],
            data=self.data and absolute(self.data),
            scheduler=absolute(self.scheduler) if is_file else self.scheduler,
        )


def select(names: Sequence[str], others: Sequence[str] = ()) -> list[Case]:
    """The benchmarks that have one of the names, or whose suite has. Raises for a name that is not known."""
    known = dict.fromkeys([*CASES, *(case.suite for case in CASES.values()), *others])
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"There is no benchmark {unknown[0]!r}. There are: {', '.join(known)}")
    return [case for case in CASES.values() if case.name in names or case.suite in names]


def included() -> list[Case]:
    """The benchmarks that a user's files have added."""
    return [case for case in CASES.values() if case.suite not in BUILT_IN]


class Workbench:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self._loaded: tuple[OperandSource, Any] | None = None  # benchmarks in a row may share their operands
        self._data: dict[OperandSource | None, dict[str, Any]] = {}

    @cached_property
    def shared(self) -> Operands:
        return self.scenario.operands()

    def operands(self, case: Case) -> Any:
        if case.source is None:
            return self.shared
        if self._loaded is None or self._loaded[0] != case.source:
            self._loaded = None  # first, so that two sets are never in memory
            self._loaded = case.source, case.source.operands()
        return self._loaded[1]

    def data_of(self, case: Case) -> dict[str, Any]:
        """The fields of a row that tell its operands from others."""
        if case.source not in self._data:
            operands = self.operands(case)
            if case.source:
                self._data[case.source] = {"operands": describe(operands), "checksums": checksums(vars(operands))}
            else:
                sums = checksums({"X": operands.X}) | {"the rank": str(operands.rank)}
                self._data[None] = {"operands": None, "checksums": sums}
        return self._data[case.source]

    def conditions(self) -> dict[str, Any]:
        """The fields of a run that tell its machine from others."""
        machine, client = current_machine(settings()), current_client()
        processors = set(client.run(_processor()).values()) if client else {_processor()()}
        return {
            "target": self.scenario.target,
            "processor": ", ".join(sorted(processors)),
            "workers": machine.workers,
            "threads": machine.threads,
        }

    def new_run(self, with_shared: bool) -> Run:
        """A run that has no results yet."""
        data, scenario = "own operands", self.scenario
        if with_shared:
            name = Path(scenario.data).name if scenario.data else scenario.size
            data = f"{name}, {' x '.join(map(str, self.shared.X.shape))}"
        return {
            "date": datetime.datetime.now().replace(microsecond=0).isoformat(),
            "commit": current_commit(),
            "data": data,
            **self.conditions(),
            "versions": {"spores-dask": BUILD} | {name: version(name) for name in _LIBRARIES},
            "complete": False,
            "rows": [],
            "scaling": [],
        }

    def row(self, case: Case) -> Row:
        scenario = self.scenario
        try:
            data = self.data_of(case)
            return measure(case, self.operands(case), scenario.repeats, scenario.baseline_limit, scenario.peers) | data
        except Exception as error:  # one benchmark must not cost the others
            return failed_row(case.name, case.suite, error)


@contextmanager
def workbench(scenario: Scenario) -> Iterator[Workbench]:
    with connected(scenario.scheduler):
        yield Workbench(scenario)


def failed_row(name: str, suite: str, error: Exception) -> Row:
    cause = " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    return {"name": name, "suite": suite, "failed": " ".join(cause.split())}


def _processor() -> Callable[[], str]:
    def model() -> str:  # a local function travels by value, and so leaves nothing on a user's workers
        info = Path("/proc/cpuinfo")
        lines = info.read_text().splitlines() if info.exists() else []
        names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
        return next(names, platform.processor() or platform.machine())

    return model
