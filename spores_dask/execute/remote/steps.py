"""`RemoteStep`: a compiled program that a solver calls on its remote arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.array.core import Array
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import GraphNode, Task, TaskRef
from dask.utils import key_split
from distributed import Future

from ...cluster.placement import Addresses, kept, worker_addresses
from ...compat.array_patches import densified
from ...compat.clusters import allowing_arrays
from ...compat.dask_internals import as_tasks, meta_of
from ...config import Settings, settings
from ...ir.sharding import Mesh, Sharding
from ...lift.layers import depth_first
from ...plan.machine import Machine, current_machine
from ...runtime.task import Portable
from .. import journal
from ..binding import SENT_JOBS
from ..constants import Traced, with_constants_computed
from ..placeholders import named_placeholder
from ..sharding import pinned_to_workers, resharded
from ..stepping import Stepper
from .arrays import RemoteArray
from .fusion import HOME, Planned, Thunk
from .recorder import Recorder


class RemoteStep:
    """A traced step, whose constants stay beside its tasks. It is planned again when workers join.

    It cuts its axes as the step that it is `like` does, so that their arrays meet without moving.
    """

    def __init__(self, recorder: Recorder, traced: Traced, like: "RemoteStep | None" = None) -> None:
        self.recorder, self._traced, self._like, self._settings = (
            recorder,
            with_constants_computed(traced),
            like,
            settings(),
        )
        self._plan: _Plan | None = None

    def __call__(self, *given: Any) -> list[RemoteArray]:
        """Records a call on remote arrays, NumPy's and numbers."""
        plan, inputs = self._current(), list[Thunk]()
        for value, sharding in zip(given, plan.inputs, strict=True):
            if not isinstance(value, RemoteArray) or not value.thunks:
                value = RemoteArray.of_numpy(self.recorder, value, sharding)
            inputs += value.shards(sharding)
        results = []
        for array, sharding in zip(self._traced.after, plan.outputs, strict=True):
            unknown = [None] * int(np.prod(list(map(len, sharding.chunks(array.shape)))))
            results.append(RemoteArray.of_calls(self.recorder, array.shape, array.dtype, sharding, None, unknown))
        self.recorder.add_call(partial(plan.connect, inputs, [thunk for array in results for thunk in array.thunks]))
        return results

    def placed(self, given: Sequence[Any]) -> list[Any]:
        """The step's arguments, with each Dask array as a remote one that lies where the step reads it."""
        if not (lazy := {at: value for at, value in enumerate(given) if isinstance(value, Array)}):
            return list(given)
        shardings, addresses = self._current().inputs, worker_addresses(self.recorder.client)
        pinned = [
            pinned_to_workers(resharded(array, shardings[at].chunks(array.shape)), shardings[at], addresses)
            for at, array in lazy.items()
        ]
        with allowing_arrays(pinned):  # they are often made from NumPy's
            held = dict(zip(lazy, kept(pinned), strict=True))
        return [
            RemoteArray.of_dask(self.recorder, held[at], shardings[at]) if at in held else value
            for at, value in enumerate(given)
        ]

    def _current(self) -> "_Plan":
        machine = current_machine(self._settings)
        if self._plan is None or machine.threads > self._plan.machine.threads:
            mesh = self._like._current().mesh if self._like else Mesh()
            self._plan = _Plan(self.recorder, self._traced, machine, self._settings, mesh)
        return self._plan


class _Template(NamedTuple):
    """The tasks of one call, with keys that stand for its inputs."""

    inputs: list[Any]  # keys
    held: dict[Any, Thunk]
    tasks: list[Planned]  # each after those that it reads
    outputs: list[Any]  # keys


class _Plan:
    """A step on one mesh. Its tasks change with the workers' addresses, but its arrays keep their shardings."""

    def __init__(self, recorder: Recorder, traced: Traced, machine: Machine, options: Settings, like: Mesh) -> None:
        self._recorder, self._traced, self.machine, self._settings = recorder, traced, machine, options
        self._remedies, self._stepper = dict(recorder.remedies), self._planned(like)
        self._addresses: Addresses | None = None
        self._template: _Template | None = None
        self.mesh = self._stepper.mesh
        self.inputs, self.outputs = self._stepper.shardings(traced.before), self._stepper.result_shardings()

    def __del__(self) -> None:
        """Releases the stepper's arrays, which its cycle would hold until the next collection."""
        if hasattr(self, "_stepper"):
            self._stepper.release()

    def _settled(self, addresses: Addresses) -> Stepper:
        if self._remedies != self._recorder.remedies:
            self._stepper.release()
            self._remedies, self._addresses = dict(self._recorder.remedies), None
            self._stepper = self._planned(self.mesh)
        if addresses != self._addresses:
            self._stepper.settle(addresses)
            self._addresses, self._template = addresses, None
        return self._stepper

    def connect(self, inputs: Sequence[Thunk], outputs: Sequence[Thunk], addresses: Addresses) -> None:
        """Says how one call's outputs are made from its inputs."""
        stepper = self._settled(addresses)
        if (template := self._template) is None:
            template = self._template = _template(stepper, self._traced, self.inputs, self.outputs)
        else:
            journal.note(stepper.rewriting)  # as making the template did for the first call
        thunks = template.held | dict(zip(template.inputs, inputs, strict=True))
        for planned in template.tasks:
            thunks[planned.task.key] = Thunk(planned, [thunks[key] for key in planned.reads], HOME)
        for key, output in zip(template.outputs, outputs, strict=True):
            last = thunks[key]
            if isinstance(last.function, Planned) and _only_assembles(last.function, template):
                task = last.function.task
                output.function = task.func.function
                output.arguments = [thunks[given.key] if type(given) is TaskRef else given for given in task.args]
            else:
                output.function, output.arguments = np.asarray, [last]

    def _planned(self, like: Mesh) -> Stepper:
        options = self._settings._replace(**self._recorder.remedies)
        return Stepper(self._traced, self._traced.before, self.machine, options, like, feeds_back=False)


def _only_assembles(planned: Planned, template: _Template) -> bool:
    """Whether a task only makes a chunk of what others computed, and so may run within the task that reads that."""
    task = planned.task
    is_plain = type(task) is Task and isinstance(task.func, Portable) and not task.kwargs
    if not is_plain or any(isinstance(given, GraphNode) for given in task.args):
        return False
    return all(key not in template.held or key_split(key) == SENT_JOBS for key in planned.reads)


def _template(stepper: Stepper, traced: Traced, inputs: Sequence[Sharding], outputs: Sequence[Sharding]) -> _Template:
    given = [
        named_placeholder(f"given-{array.name}", sharding.chunks(array.shape), meta_of(array))
        for array, sharding in zip(traced.before, inputs, strict=True)
    ]
    pairs = zip(stepper.results(given), outputs, strict=True)
    results = [resharded(densified(array), sharding.chunks(array.shape)) for array, sharding in pairs]
    graph = HighLevelGraph.merge(*(array.dask for array in results))
    keys, tasks, workers, held = set(graph), dict[Any, Any](), dict[Any, Any](), dict[Any, Thunk]()
    for layer in graph.layers.values():
        held |= {key: Thunk.of_future(value) for key, value in layer.items() if isinstance(value, Future)}
        tasks |= as_tasks(layer, keys)
        if callable(worker_of := (layer.annotations or {}).get("workers")):
            workers |= {key: worker_of(key) for key in layer}
    read, made = ([key for array in arrays for key in flatten(array.__dask_keys__())] for arrays in (given, results))
    known = {*read, *held}
    needed = depth_first(made, lambda key: [] if key in known else list(tasks[key].dependencies))
    planned = [
        Planned(tasks[key], key_split(key), tuple(tasks[key].dependencies), workers.get(key))
        for key in needed
        if key not in known
    ]
    return _Template(read, held, planned, made)
