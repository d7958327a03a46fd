"""The scenario of the long suites, which asv can only be given as environment variables."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from spores_dask.bench.cases import CASES
from spores_dask.bench.data import Operands
from spores_dask.bench.tracking import digest, suffix, with_environment
from spores_dask.bench.workbench import Scenario

_USUAL = Scenario(size="quick", repeats=3)
SCENARIO = with_environment(_USUAL).anchored(Path(__file__).parents[1])
_ENDING = suffix(with_environment(_USUAL), _USUAL)
SIZE, TARGET, REPEATS = SCENARIO.dimensions, SCENARIO.scheduler, 3
Suite = TypeVar("Suite", bound=Callable[..., Any])

SCENARIO.register()


def operands(for_stock: bool = True) -> Operands:
    return SCENARIO.operands(for_stock) if SCENARIO.data else Operands.generate(SIZE)


def names(*suites: str) -> list[str]:
    return [name for name, case in CASES.items() if case.suite in suites]


def follows_scenario(suite: Suite) -> Suite:
    """Marks a class or a function whose series depend on the size, the rank, the data or the scheduler. With others
    than the usual ones they get other names and versions, and so a history of their own."""
    if not _ENDING:
        return suite
    prefix = f"{suite.__module__.rpartition('.')[2]}.{suite.__name__}"
    if not inspect.isclass(suite):
        return _renamed(suite, prefix)
    for name, method in inspect.getmembers(suite, inspect.isfunction):
        if name.startswith(("time_", "track_")):
            setattr(suite, name, _renamed(method, f"{prefix}.{name}"))
    return suite


def _renamed(function: Callable[..., Any], name: str) -> Any:
    def measure(*arguments: Any) -> Any:
        return function(*arguments)

    source, data = inspect.getsource(function), Path(SCENARIO.data or "")
    version = digest(getattr(function, "version", source), _ENDING, data.stat().st_size if data.is_file() else None)
    vars(measure).update(vars(function), benchmark_name=name + _ENDING, version=version, pretty_source=source)
    return measure
