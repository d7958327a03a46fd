"""Lets a long task end soon after its result stops being wanted, as after Ctrl-C or another task's error."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dask.callbacks import Callback
from distributed import Reschedule
from distributed.utils import thread_state

# Dask's thread pool runs each task in a copy of the caller's context.
_abandoned: ContextVar[tuple[threading.Event, ...]] = ContextVar("spores_abandoned", default=())


def _start(_: Any) -> None:
    _abandoned.set((*_abandoned.get(), threading.Event()))


def _finish(_: Any, __: Any, errored: bool) -> None:
    *outer, event = _abandoned.get()
    _abandoned.set(tuple(outer))
    if errored:
        event.set()


_CALLBACK = Callback(start=_start, finish=_finish)


def follow_local_schedulers() -> None:
    """Lets tasks on this process's threads learn, from now on, when the call that started them has ended."""
    _CALLBACK.register()


def has_other_callbacks() -> bool:
    """Whether Dask's local schedulers have callbacks besides ours, such as a progress bar."""
    return any(callback[0] is not _start for callback in Callback.active)


@contextmanager
def abandoned_by(event: threading.Event) -> Iterator[None]:
    """A context whose jobs stop once the event is set, also on threads that run in a copy of it."""
    token = _abandoned.set((*_abandoned.get(), event))
    try:
        yield
    finally:
        _abandoned.reset(token)


def stop_if_unwanted() -> None:
    if any(event.is_set() for event in _abandoned.get()):
        raise CancelledError("The task's result is no longer wanted.")
    if _is_cancelled_on_worker():
        raise Reschedule  # which is no failure, should the same key be wanted again at this moment


def _is_cancelled_on_worker() -> bool:
    state = getattr(thread_state, "execution_state", None)
    if not state:
        return False
    task = state["worker"].state.tasks.get(getattr(thread_state, "key", None))
    return task is not None and task.state == "cancelled"
