"""Binds job templates to the names of actual arrays, which makes them layers of a Dask graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dask.highlevelgraph import MaterializedLayer
from dask.task_spec import Task, TaskRef

from ..runtime.entry import run_task
from .jobs import Template


class Leaf(NamedTuple):
    name: str
    ndim: int
    axes: tuple[int, ...]  # those that are longer than 1

    def key(self, index: tuple[int, ...]) -> tuple[Any, ...]:
        if len(index) == self.ndim:
            return (self.name, *index)
        along = dict(zip(self.axes, index, strict=True))
        return (self.name, *(along.get(axis, 0) for axis in range(self.ndim)))


class Bound(NamedTuple):
    layers: dict[str, MaterializedLayer]
    dependencies: dict[str, set[str]]


def bind(
    templates: Sequence[Template],
    token: str,
    leaves: Sequence[Leaf],
    scalars: Sequence[Any],
    results: Sequence[str],
    annotations: dict[str, Any] | None = None,
) -> Bound:
    """One layer for each result, and one for all the jobs in between."""
    inner = f"spores-stages-{token}"
    tasks: dict[str, dict[Any, Task]] = {name: {} for name in (inner, *results)}
    dependencies: dict[str, set[str]] = {name: set() for name in tasks}
    keys: list[Any] = []
    for at, template in enumerate(templates):
        layer = results[template.result[0]] if template.result else inner
        key = (layer, *template.result[1]) if template.result else (f"spores-{template.kind}-{token}", at)
        needs = [leaves[slot].key(index) for slot, index in template.chunks]
        dependencies[layer].update(need[0] for need in needs)
        if template.after and template.result:
            dependencies[layer].add(inner)
        needs += [keys[earlier] for earlier in template.after]
        values = tuple([scalars[slot] for slot in template.scalars])
        tasks[layer][key] = Task(key, run_task, template.packed, values, *map(TaskRef, needs))
        keys.append(key)
    if not tasks[inner]:
        del tasks[inner], dependencies[inner]
    return Bound({name: MaterializedLayer(own, annotations) for name, own in tasks.items()}, dependencies)
