"""The function that Dask calls for each of our tasks, in a form that any worker can unpickle.

A worker that lacks this package, or has other code, must say so in the task's own error. It could
not if unpickling the task already failed. So across processes the function travels by value and the
job as bytes.
"""

import pickle
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import cloudpickle

from ..version import BUILD
from .jobs import run_job
from .program import Job


class Packed:
    """A job that is pickled once, however often it is sent, and that arrives as bytes."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._bytes: bytes | None = None

    def pickled(self) -> bytes:
        self._bytes = self._bytes or pickle.dumps(self.job)
        return self._bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self.pickled(),)


@lru_cache(maxsize=512)
def _unpack(packed: bytes) -> Job:
    return pickle.loads(packed)


def run(job: Packed | bytes, *arguments: Any) -> Any:
    return run_job(job.job if isinstance(job, Packed) else _unpack(job), *arguments)


def run_sent(jobs: Sequence[Packed | bytes], number: int, *arguments: Any) -> Any:
    """Runs one of the jobs that a worker already holds."""
    return run(jobs[number], *arguments)


def _by_value(build: str, module: str, name: str) -> Callable[..., Any]:
    def spores_task(*arguments: Any, **keywords: Any) -> Any:
        import importlib

        try:
            version = importlib.import_module("spores_dask.version")
        except ImportError as error:
            message = f"spores_dask is not installed on this worker ({error}). Install spores-dask {build} there."
            raise RuntimeError(message) from None
        installed = getattr(version, "BUILD", version.VERSION)  # Before 0.3.0 there was no digest.
        if installed != build:
            raise RuntimeError(
                f"This worker has spores_dask {installed}, but the client has {build}. They must run the same code. "
                "Start the cluster again after a change; `spores-dask cluster --install` puts this build on its hosts."
            )
        return getattr(importlib.import_module(module), name)(*arguments, **keywords)

    return spores_task


class Portable:
    """A function of ours that a scheduler or worker can unpickle without this package."""

    __name__ = "spores_task"

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._pickled = cloudpickle.dumps(_by_value(BUILD, function.__module__, function.__name__))

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


run_task, run_sent_task = Portable(run), Portable(run_sent)
