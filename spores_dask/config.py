"""Every option, as `dask.config` keys under `spores.`. docs/configuration.md describes them."""

import copy
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, NamedTuple

import dask
from dask.utils import parse_bytes

from .exceptions import NeedsOptimizerError

IMPORTED_AT = time.time()  # a source file that is newer may not be the code that runs


class Tuning(NamedTuple):
    """The lanes, blocking and prefetching of kernels. They change times, and results only by rounding."""

    most_lanes: int = 512  # of a row that is held in vectors; still more take too long to compile
    matrix_bytes: int = 2**14  # of a matrix by which a kernel multiplies each row; a larger one is left to BLAS
    block_entries: int = 2**15  # of a block of rows, which stay in the cache for the next sweep
    series_entries: int = 2**12  # of a block of rows whose exps and logs are taken a vector at a time
    row_entries: int = 6  # of a row in one chunk, to repay starting that row again in each chunk of a block
    slab_cells: int = 2**18  # in a slab's temporaries, so that they stay in the cache
    cached_cells: int = 2**16  # of an array that stays in the second-level cache, and so is not prefetched
    gather_ahead: int = 24  # entries, by which a gathered row is asked for early: the last-level cache's latency
    gather_cells: int = 256  # of that row; the hardware follows the rest
    stream_ahead: int = 384  # entries, by which a sparse matrix's own arrays are asked for early


class Settings(NamedTuple):
    """The options in force. Hashable, because a plan is only valid under the settings that made it."""

    optimize: bool = True
    strict: bool = False
    expand: bool = True
    speculate: bool = True
    expand_gain: float = 3.0
    seeds: bool = True
    matching: str = "all"
    extraction: str = "ilp"
    node_limit: int = 2500
    iteration_limit: int = 24
    time_budget: float = 3.0
    ilp_time_limit: float = 0.1
    operator_limit: int = 2000
    kernels: str = "auto"
    layout: str = "auto"
    dense: str = "auto"
    cost: str = "partitions"
    check: bool = False
    task_memory: int | str | None = None
    precision: str = "double"
    exchange: str = "auto"
    tuning: Tuning = Tuning()


_CHOICES = {
    "matching": ("all", "sample"),
    "extraction": ("ilp", "greedy"),
    "dense": ("auto", "always"),
    "layout": ("auto", "rows", "columns", "grid", "mixed"),
    "exchange": ("auto", "whole", "routed", "grid"),
    "cost": ("partitions", "nonzeros"),
    "kernels": ("auto", "always", "never"),
    "precision": ("double", "input", "extended"),
}
_OTHER_KEYS: dict[str, Any] = {"enabled": False, "cache_dir": None, "plan_cache": "100 MB", "machine": {}}
_DEFAULTS: dict[str, Any] = Settings()._asdict() | {"tuning": {}} | _OTHER_KEYS
is_suspended = ContextVar("spores_suspended", default=False)
_overrides: ContextVar[Mapping[str, Any]] = ContextVar("spores_overrides", default=MappingProxyType({}))
_checked: tuple[Any, Settings] = None, Settings()  # the configuration that was last checked, and its options

dask.config.update_defaults({"spores": {key.replace("_", "-"): value for key, value in _DEFAULTS.items()}})


def settings() -> Settings:
    """The current options, checked. Every call of a traced function asks, so they are checked again only if changed."""
    global _checked
    (known, current), config = _checked, dask.config.get("spores", {})
    if config != known:
        config = copy.deepcopy(config)
        given = {key.replace("-", "_"): value for key, value in config.items()}
        for key, value in given.items():
            _check(key, value)
        given["tuning"] = _tuning(given.get("tuning") or {})
        current = Settings(**{key: value for key, value in given.items() if key not in _OTHER_KEYS})
        _checked = config, current
    return current._replace(**overrides) if (overrides := _overrides.get()) else current


@contextmanager
def overriding(**options: Any) -> Iterator[None]:
    """Sets options for this thread alone, whereas Dask's configuration is shared by all."""
    token = _overrides.set({**_overrides.get(), **options})
    try:
        yield
    finally:
        _overrides.reset(token)


@contextmanager
def suspended() -> Iterator[None]:
    """Uses stock Dask in this thread, whatever is enabled."""
    token = is_suspended.set(True)
    try:
        yield
    finally:
        is_suspended.reset(token)


def require_optimizer(subject: str) -> None:
    """Refuses what has no counterpart on stock Dask, if the optimizer is off."""
    if not settings().optimize:
        raise NeedsOptimizerError(f"{subject} needs the optimizer")


def input_precision(wanted: bool) -> AbstractContextManager[None]:
    return overriding(precision="input") if wanted else overriding()


def keeps_plans_on_disk() -> bool:
    return _bytes(dask.config.get("spores.plan-cache", _DEFAULTS["plan_cache"])) > 0


def cache_bytes() -> int:
    """The bound of the cache folder. Machine code is kept also where plans are not."""
    return _bytes(dask.config.get("spores.plan-cache", None)) or _bytes(_DEFAULTS["plan_cache"])


def _bytes(size: Any) -> int:
    with suppress(AttributeError, ValueError, OverflowError):
        if size is not True and (count := parse_bytes(size or 0)) >= 0:
            return count
    raise ValueError(f"spores.plan-cache must be a size such as '100 MB', or 0, not {size!r}")


def _tuning(given: Any) -> Tuning:
    if not isinstance(given, Mapping):
        raise ValueError(f"spores.tuning must be a mapping, not {given!r}")
    fields = {key.replace("-", "_"): value for key, value in given.items()}
    for key, value in fields.items():
        if key not in Tuning._fields:
            raise ValueError(f"spores.tuning has no field {key!r}. Its fields are: {', '.join(Tuning._fields)}")
        if type(value) is not int or value < 0:
            raise ValueError(f"spores.tuning.{key} must be a whole number, 0 or more, not {value!r}")
    return Tuning(**fields)


def _check(key: str, value: Any) -> None:
    name = "spores." + key.replace("_", "-")
    if key not in _DEFAULTS:
        known = ", ".join(sorted(k.replace("_", "-") for k in _DEFAULTS))
        raise ValueError(f"{name} is not an option. The options are: {known}")
    if key in _CHOICES and value not in _CHOICES[key]:
        raise ValueError(f"{name} must be one of {', '.join(_CHOICES[key])}, not {value!r}")
    default = _DEFAULTS[key]
    if type(default) is bool and value not in (True, False):
        raise ValueError(f"{name} must be true or false, not {value!r}")
    if type(default) in (int, float) and not (isinstance(value, int | float) and value >= 0):
        raise ValueError(f"{name} must be a number, 0 or more, not {value!r}")
    if key == "machine" and not isinstance(value, Mapping | None):
        raise ValueError(f"{name} must be a mapping such as calibrate() returns, not {value!r}")
    if key == "cache_dir" and not isinstance(value, str | os.PathLike | None):
        raise ValueError(f"{name} must be a path, not {value!r}")
    if key == "plan_cache":
        _bytes(value)
