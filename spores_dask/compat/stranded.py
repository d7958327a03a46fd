"""The scheduler plugin that lets a task leave a worker that is gone.

A task that only prefers a worker runs on any other. But once it has found none at all, as when all are restarting or
paused, Dask offers it to the preferred one alone, and waits for ever.
"""

import weakref
from typing import Any

from distributed import SchedulerPlugin

_SOURCE = """
from distributed import SchedulerPlugin

class Plugin(SchedulerPlugin):
    idempotent = True

    def start(self, scheduler):
        self.tasks = scheduler.tasks

    def transition(self, key, start, finish, *args, **kwargs):
        if finish == "no-worker" and self.tasks[key].loose_restrictions:
            self.tasks[key].worker_restrictions = None
"""
_prepared: "weakref.WeakSet[Any]" = weakref.WeakSet()


class _SchedulerPlugin(SchedulerPlugin):
    """Travels as text, since the scheduler need not have this package."""

    name = "spores-dask"
    idempotent = True

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("exec(source, names) or names['Plugin']()", {"source": _SOURCE, "names": {}})


def free_stranded_tasks(client: Any) -> None:
    if client not in _prepared:
        client.register_plugin(_SchedulerPlugin())
        _prepared.add(client)
