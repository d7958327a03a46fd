"""`bind`: gives jobs the names of actual arrays. `Binding.add_to` is the one place where jobs become Dask's tasks."""

import hashlib
import itertools
import math
import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode, Task, TaskRef

from ..cluster.placement import Addresses, computed, pinned
from ..compat.clusters import sent_on_purpose
from ..ir.inputs import Input
from ..lower.jobs import Template
from ..lower.lowering import Lowered
from ..plan.machine import Machine
from ..runtime.chunks import SPARSE_TYPES
from ..runtime.interruption import follow_local_schedulers
from ..runtime.task import run_sent_task, run_task
from .residency import Shard, resident_results, resident_shards

_INLINE_CELLS = 2**17  # in all the tasks together
_WORTH_A_KEY = 2**11  # bytes of a job without a place: a smaller one travels within its task
SENT_JOBS = "spores-jobs"  # the prefix of their keys
ChunkValues = dict[tuple[int, ...], Any]  # an array's chunks, by index


class Binding(NamedTuple):
    """Jobs, with a layer's name for each input and each result."""

    templates: Sequence[Template]
    token: str
    inputs: Sequence[Input]
    leaves: Sequence[str]
    scalars: Sequence[Any]
    results: Sequence[str]
    machine: Machine
    annotations: dict[str, Any] | None
    addresses: Addresses = ()  # if jobs that run side by side are to keep to their workers
    sent: Sequence[tuple[Any, int] | None] = ()  # for each job that is on a worker, a future and its number in that

    def with_jobs_sent(self, addresses: Addresses) -> "Binding":
        """Sends the jobs to their workers, so that later tasks only name them. The jobs of a place share a future."""
        name, places, bundles = f"{SENT_JOBS}-{uuid.uuid4().hex}", {}, defaultdict[Any, list[Any]](list)
        positions: list[tuple[Any, int] | None] = []
        for at, template in enumerate(self.templates):
            assert template.packed is not None
            job = template.packed.pickled()
            if template.resident or (template.place is None and len(job) < _WORTH_A_KEY):
                positions.append(None)
                continue
            key = (name, *template.place) if template.place else (name, at)
            positions.append((key, len(bundles[key])))
            bundles[key].append(job)
            if template.place:
                places[key] = template.place
        if not bundles:
            return self._replace(sent=())
        tasks = {key: DataNode(key, tuple(jobs)) for key, jobs in bundles.items()}
        layer = MaterializedLayer(tasks, pinned(places, addresses) or None)
        sent_on_purpose(layer, sum(len(job) for jobs in bundles.values() for job in jobs))
        futures = dict(zip(tasks, computed(HighLevelGraph({name: layer}, {name: set()}), list(tasks)), strict=True))
        return self._replace(sent=[position and (futures[position[0]], position[1]) for position in positions])

    def add_to(self, graph: HighLevelGraph) -> None:
        """Adds one layer for each result, and one for all the jobs in between."""
        if not self.machine.is_cluster:
            follow_local_schedulers()
        inner = f"spores-stages-{self.token}"
        tasks: dict[str, dict[Any, Any]] = {name: {} for name in (inner, *self.results)}
        needs: dict[str, set[str]] = {name: set() for name in tasks}
        shards = [self._shards(template) for template in self.templates]
        held, at_hand = self._hold(graph, shards), self._chunks_at_hand(graph)
        keys: list[Any] = []
        residents = resident_results(graph, self.templates, self.leaves, self.addresses)
        for at, template in enumerate(self.templates):
            if (future := residents.get(at)) is not None:
                tasks[inner][future.key] = future
                keys.append(future.key)
                continue
            layer = self.results[template.result[0]] if template.result else inner
            key = (layer, *template.result[1]) if template.result else (f"spores-{template.kind}-{self.token}", at)
            arguments: list[Any] = []
            for slot, shard in shards[at].items():
                if (resident := held.get(shard)) is not None:
                    tasks[inner][resident.key] = resident
                    arguments.append(TaskRef(resident.key))
                    needs[layer].add(inner)
                elif slot in at_hand:
                    arguments += [at_hand[slot][key[1:]] for key in shard]
                else:
                    arguments += map(TaskRef, shard)
                    needs[layer].add(self.leaves[slot])
            needs[layer].update([inner] if template.after else ())
            arguments += [TaskRef(keys[earlier]) for earlier in template.after]
            values = tuple([self.scalars[slot] for slot in template.scalars])
            if self.sent and (sent := self.sent[at]):
                jobs, number = sent
                tasks[inner][jobs.key] = jobs
                needs[layer].add(inner)
                tasks[layer][key] = Task(key, run_sent_task, TaskRef(jobs.key), number, values, *arguments)
            else:
                tasks[layer][key] = Task(key, run_task, template.packed, values, *arguments)
            keys.append(key)
        places = {
            key: template.place
            for key, template in zip(keys, self.templates, strict=True)
            if self.addresses and template.place and not (residents and template.resident)
        }
        for name, layer_tasks in tasks.items():
            if layer_tasks:
                graph.layers[name] = MaterializedLayer(
                    layer_tasks, (self.annotations or {}) | pinned(places, self.addresses) or None
                )
                graph.dependencies[name] = needs[name] - {name}

    def _shards(self, template: Template) -> dict[int, Shard]:
        by_input = itertools.groupby(template.chunks, key=lambda chunk: chunk[0])
        return {slot: tuple([(self.leaves[slot], *index) for _, index in chunks]) for slot, chunks in by_input}

    def _hold(self, graph: HighLevelGraph, shards: list[dict[int, Shard]]) -> dict[Shard, Any]:
        held: dict[Shard, Any] = {}
        for slot, leaf in enumerate(self.inputs):
            if self.machine.holds_in_place(leaf):
                working = (shard for shard, template in zip(shards, self.templates, strict=True) if template.job.passes)
                if wanted := tuple(dict.fromkeys(shard[slot] for shard in working if slot in shard)):
                    held |= resident_shards(graph, self.leaves[slot], wanted)
        return held

    def _chunks_at_hand(self, graph: HighLevelGraph) -> dict[int, ChunkValues]:
        """The chunks that are passed to tasks directly, by slot. Within one process a chunk can be an argument, and
        need not be a key that Dask orders and tracks. So can a small one on a cluster, which saves a round of tasks."""
        most = _INLINE_CELLS / self.machine.threads if self.machine.is_cluster else math.inf
        in_memory = (
            slot for slot, leaf in enumerate(self.inputs) if leaf.placement == "memory" and leaf.stored <= most
        )
        return {slot: values for slot in in_memory if (values := chunk_values(graph, self.leaves[slot])) is not None}


def bind(
    lowered: Lowered,
    inputs: Sequence[Input],
    leaves: Sequence[str],
    scalars: Sequence[Any],
    names: Sequence[str | None],
    machine: Machine,
    annotations: dict[str, Any] | None = None,
) -> Binding:
    """A result whose name is None gets one that is the same for the same work."""
    token = name_token(lowered.token, leaves, scalars, names)
    results = [name or f"spores-{n}-{token}" for n, name in enumerate(names)]
    return Binding(lowered.templates, token, inputs, leaves, scalars, results, machine, annotations)


def name_token(*parts: Any) -> str:
    """A token for the names of tasks. Equal work gets equal keys, so that a cluster does it once."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def chunk_values(graph: HighLevelGraph, name: str) -> ChunkValues | None:
    """A layer's chunks, if it holds nothing but arrays in this process's memory."""
    values = {}
    for key, node in getattr(graph.layers.get(name), "mapping", {}).items():
        chunk = node.value if isinstance(node, DataNode) else node
        if type(key) is not tuple or key[0] != name or not isinstance(chunk, (np.ndarray, np.generic, *SPARSE_TYPES)):
            return None
        values[key[1:]] = chunk
    return values or None
