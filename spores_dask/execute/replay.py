"""A plan that was made on placeholders, bound again and again to actual arguments."""

from collections.abc import Sequence
from typing import Any

import dask
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from ..compat.dask_internals import as_tasks, make_array, meta_of, unchecked_array
from ..io.arrays import empty_meta
from .binding import name_token
from .rewriting import Rewriting


class Replay:
    def __init__(self, rewriting: Rewriting, outputs: Sequence[Array], placeholders: Sequence[str]) -> None:
        self.rewriting, self.placeholders = rewriting, placeholders
        self.outputs = [
            (result.name, array.chunks, empty_meta(array.ndim, array.dtype, result.sparse))
            if (result := rewriting.results.get(array.name))
            else (array.name, array.chunks, meta_of(array))
            for array in outputs
        ]
        self.annotations: dict[int, dict[str, Any]] = {}  # of each output's layer, once it has been bound
        old = rewriting.repaired_graph()
        made = {name: set(b.leaves) for b in rewriting.bindings for name in b.results}
        needs = _closure([name for name, _, _ in self.outputs], old.dependencies | made)
        users = {name: {user for user, needed in needs.items() if name in needed} for name in needs}
        self.varying = set(_closure([name for name in (*placeholders, *made) if name in users], users)) | made.keys()
        constant = needs.keys() - self.varying
        self.layers = {name: old.layers[name] for name in constant}
        self.dependencies = {name: needs[name] for name in constant}
        # Layers that stay Dask's are copied task by task, under new keys.
        self.copied = {
            name: (
                as_tasks(old.layers[name], {key for n in (name, *needs[name]) for key in old.layers.get(n, ())}),
                needs[name],
            )
            for name in self.varying - made.keys() - set(placeholders)
        }
        self.copied_annotations = {name: old.layers[name].annotations for name in self.copied}

    def bind(self, arguments: Sequence[tuple[str, HighLevelGraph]]) -> list[Array]:
        given = [name for name, _ in arguments]
        token = name_token(self.placeholders, [binding.token for binding in self.rewriting.bindings], given)
        names = {name: f"spores-result-{name_token(name, token)}" for name in self.varying}
        names |= dict(zip(self.placeholders, given, strict=True))
        graph = HighLevelGraph(dict(self.layers), dict(self.dependencies))
        for _, argument_graph in arguments:
            graph.layers.update(argument_graph.layers)
            graph.dependencies.update(argument_graph.dependencies)
        for binding in self.rewriting.bindings:
            leaves = [names.get(leaf, leaf) for leaf in binding.leaves]
            results = [names[name] for name in binding.results]
            binding._replace(token=name_token(binding.token, token), leaves=leaves, results=results).add_to(graph)
        self._copy_layers(graph, names, token)
        self.rewriting.warn()
        return [self._output(at, graph, names) for at in range(len(self.outputs))]

    def _output(self, at: int, graph: HighLevelGraph, names: dict[str, str]) -> Array:
        """Builds one of the result's arrays. Dask's constructor would take a quarter of each call, to work out the same
        annotations."""
        old, chunks, meta = self.outputs[at]
        name = names.get(old, old)
        culled, layer = graph.cull_layers([name]), graph.layers[name]
        if at in self.annotations and layer.collection_annotations is None and not dask.config.get("array_plugins", ()):
            layer.collection_annotations = dict(self.annotations[at])
            return unchecked_array(culled, name, chunks, meta)
        array = make_array(culled, name, chunks, meta)
        self.annotations[at] = dict(layer.collection_annotations)
        return array

    def _copy_layers(self, graph: HighLevelGraph, names: dict[str, str], token: str) -> None:
        own_keys = {key for tasks, _ in self.copied.values() for key in tasks}

        def renamed(key: Any) -> Any:
            name, *index = key if isinstance(key, tuple) else (key,)
            new = names.get(name) or (f"{name}-{token}" if key in own_keys else name)
            return (new, *index) if isinstance(key, tuple) else new

        for name, (tasks, needs) in self.copied.items():
            # An alias takes its new key only if that is among the substitutions.
            copies = (
                task.substitute({k: renamed(k) for k in (key, *task.dependencies)}, renamed(key))
                for key, task in tasks.items()
            )
            annotations = self.copied_annotations[name]
            graph.layers[names[name]] = MaterializedLayer({task.key: task for task in copies}, annotations)
            graph.dependencies[names[name]] = {names.get(need, need) for need in needs}


def _closure(starts: Sequence[str], edges: dict[str, set[str]]) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    pending = list(starts)
    while pending:
        if (name := pending.pop()) not in found:
            found[name] = edges[name]
            pending += edges[name]
    return found
