"""The workers that a plan will run on, and the few constants of the cost model."""

from functools import cache
from typing import Any, NamedTuple

import dask
from dask.system import CPU_COUNT
from dask.utils import parse_bytes
from distributed.system import memory_limit

from ..cluster.connections import any_client
from ..cluster.placement import workers_of
from ..config import Settings
from ..ir.inputs import Input

_WORTH_HOLDING = 50_000  # entries; fewer move between workers in less time than a task takes to start


class Machine(NamedTuple):
    """The machine that a plan is priced for. Times are in seconds. `spores.machine` overrides any field; `calibrate`
    measures them."""

    workers: int = 0  # processes of a cluster; 0 for threads in this process
    threads: int = 1  # in all
    task_memory: float = 2**30  # bytes that one task may hold
    call: float = 0.4e-3  # to submit a graph and get its result
    task: float = 0.1e-3  # to schedule one task
    hop: float = 0.05e-3  # from the end of a task to the start of one that waits for it
    edge: float = 0.0  # the share of `task` that each dependency adds
    byte: float = 0.0  # to move a byte over one worker's link
    entry: float = 0.8e-9  # to visit a stored entry
    element: float = 0.7e-9  # one arithmetic operation on a dense element in memory
    multiply_add: float = 0.06e-9  # in BLAS

    @property
    def is_cluster(self) -> bool:
        return self.workers > 0

    @property
    def loop_placement(self) -> str:
        return "tasks" if self.is_cluster else "memory"

    @property
    def remote_share(self) -> float:
        """The share of a value that lies on other workers than the one that reads it."""
        return 1 - 1 / self.workers if self.is_cluster else 0

    def transfer(self, nbytes: float) -> float:
        """The seconds for moving bytes over one link."""
        return nbytes * self.byte

    def holds_in_place(self, leaf: Input) -> bool:
        """Whether each task's shard of this input is kept on its worker. That may take a second copy of it."""
        fits = 24 * leaf.stored < self.task_memory * self.threads / 2
        is_worth_it = (leaf.sparse or leaf.of_facts) and leaf.stored > _WORTH_HOLDING
        return self.workers > 1 and leaf.placement == "cluster" and is_worth_it and fits


_CLUSTER = Machine(call=12e-3, task=1.2e-3, hop=4e-3, edge=0.03, byte=2e-9)


def current_machine(settings: Settings, scheduler: Any = None, num_workers: int | None = None) -> Machine:
    client = any_client(scheduler)
    if client is not None:
        machine = _describe_cluster(client)
    else:
        serial = (scheduler or dask.config.get("scheduler", None)) in (
            "sync",
            "synchronous",
            "single-threaded",
        )
        threads = 1 if serial else num_workers or dask.config.get("num_workers", None) or CPU_COUNT
        machine = Machine(threads=threads, task_memory=_share(_own_memory(), threads))
    if settings.task_memory is not None:
        machine = machine._replace(task_memory=parse_bytes(settings.task_memory))
    return _override(machine, dask.config.get("spores.machine", None) or {})


_own_memory = cache(memory_limit)  # the machine's, or less in a container


def _share(memory: float, threads: int) -> float:
    """The memory that one task may use. Half of a process's memory is left for the data that it keeps between tasks."""
    return memory / 2 / threads


def _describe_cluster(client: Any) -> Machine:
    # An adaptive cluster may have no workers yet.
    workers = list(workers_of(client).values()) or [{"nthreads": CPU_COUNT, "memory_limit": None}]
    return _CLUSTER._replace(
        workers=len(workers),
        threads=sum(worker["nthreads"] for worker in workers),
        task_memory=min(_share(worker["memory_limit"] or _own_memory(), worker["nthreads"]) for worker in workers),
    )


def _override(machine: Machine, given: dict[str, Any]) -> Machine:
    fields = {key.replace("-", "_"): value for key, value in given.items()}
    for key, value in fields.items():
        if key not in Machine._fields:
            raise ValueError(f"spores.machine has no field {key!r}. Its fields are: {', '.join(Machine._fields)}")
        if not isinstance(value, int | float) or value < (1 if key == "threads" else 0):
            raise ValueError(f"spores.machine.{key} must be a positive number, not {value!r}")
    if fields.get("workers") and not machine.is_cluster:
        machine = _CLUSTER._replace(threads=fields["workers"], task_memory=machine.task_memory)
    return machine._replace(**fields)
