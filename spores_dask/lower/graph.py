"""Binds job templates to the names of actual arrays, which makes them layers of a Dask graph."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task, TaskRef

from ..runtime.entry import run_task
from .jobs import Template
from .residency import Keys, panels


class Leaf(NamedTuple):
    name: str
    ndim: int
    axes: tuple[int, ...]  # those that are longer than 1
    resident: bool  # is it to be held in place on a cluster?

    def key(self, index: tuple[int, ...]) -> tuple[Any, ...]:
        if len(index) == self.ndim:
            return (self.name, *index)
        along = dict(zip(self.axes, index, strict=True))
        return (self.name, *(along.get(axis, 0) for axis in range(self.ndim)))


class Binding(NamedTuple):
    templates: Sequence[Template]
    token: str
    leaves: Sequence[Leaf]
    scalars: Sequence[Any]
    results: Sequence[str]
    annotations: dict[str, Any] | None

    @property
    def inner(self) -> str:
        return f"spores-stages-{self.token}"

    def add_to(self, graph: HighLevelGraph) -> None:
        """Adds one layer for each result, and one for all the jobs in between."""
        tasks: dict[str, dict[Any, Any]] = {name: {} for name in (self.inner, *self.results)}
        needs: dict[str, set[str]] = {name: set() for name in tasks}
        shares = [self._shares(template) for template in self.templates]
        held = self._hold(graph, shares)
        keys: list[Any] = []
        for at, template in enumerate(self.templates):
            layer = self.results[template.result[0]] if template.result else self.inner
            key = (layer, *template.result[1]) if template.result else (f"spores-{template.kind}-{self.token}", at)
            arguments: list[Any] = []
            for slot, chunks in shares[at].items():
                if (panel := held.get(chunks)) is not None:
                    tasks[self.inner][panel.key] = panel
                arguments += chunks if panel is None else [panel.key]
                needs[layer].add(self.leaves[slot].name if panel is None else self.inner)
            needs[layer].update([self.inner] if template.after else ())
            arguments += [keys[earlier] for earlier in template.after]
            values = tuple([self.scalars[slot] for slot in template.scalars])
            tasks[layer][key] = Task(key, run_task, template.packed, values, *map(TaskRef, arguments))
            keys.append(key)
        for name, own in tasks.items():
            if own:
                graph.layers[name] = MaterializedLayer(own, self.annotations)
                graph.dependencies[name] = needs[name] - {name}

    def _shares(self, template: Template) -> dict[int, Keys]:
        """The keys of the chunks that the job reads, for each input."""
        by_input = itertools.groupby(template.chunks, key=lambda chunk: chunk[0])
        return {slot: tuple([self.leaves[slot].key(index) for _, index in chunks]) for slot, chunks in by_input}

    def _hold(self, graph: HighLevelGraph, shares: list[dict[int, Keys]]) -> dict[Keys, Any]:
        held: dict[Keys, Any] = {}
        for slot, leaf in enumerate(self.leaves):
            if not leaf.resident:
                continue
            working = (own for own, template in zip(shares, self.templates, strict=True) if template.job.passes)
            if wanted := tuple(dict.fromkeys(own[slot] for own in working if slot in own)):
                held |= panels(graph, leaf.name, wanted)
        return held
