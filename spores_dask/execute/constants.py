"""The graph of a loop's step, and the computing of what it reads that does not depend on the state."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import DataNode
from distributed import Future

from ..cluster.connections import current_client
from ..cluster.placement import computed, is_data
from ..compat.dask_internals import declaration
from ..config import settings
from ..lift.layers import depth_first
from ..lift.lifting import Lifting
from ..lift.survey import Survey
from ..plan.machine import current_machine
from .rewriting import Rewriting


class Traced(NamedTuple):
    graph: HighLevelGraph
    before: tuple[Array, ...]  # the tracers
    after: tuple[Array, ...]
    lifter: Callable[..., Lifting] | None = None  # if the graph has been lifted before; its constants are then computed

    def state_names(self) -> dict[str, str]:
        """What a fingerprint calls the tracers."""
        return {array.name: f"state {at} {array.dtype} {array.shape}" for at, array in enumerate(self.before)}


def varying(graph: HighLevelGraph, names: Collection[str]) -> set[str]:
    """The layers that depend on these."""
    users: dict[str, list[str]] = {}
    for name, sources in graph.dependencies.items():
        for source in sources:
            users.setdefault(source, []).append(name)
    return set(depth_first(list(names), lambda name: users.get(name, [])))


def with_constants_computed(traced: Traced) -> Traced:
    """The trace with its constant arrays computed. Constant algebra stays, since a plan may have no need of its
    value."""
    if traced.lifter:
        return traced
    graph, names = traced.graph, [array.name for array in traced.after]
    changing, found = varying(graph, [array.name for array in traced.before]), set[str]()
    reasons = Survey(graph, names).reasons if len(graph.layers) <= settings().operator_limit else graph.layers

    def sources(name: str) -> list[str]:
        below = [source for source in graph.dependencies[name] if source in graph.layers]
        constant = {source for source in below if source not in changing and (source in reasons or name in reasons)}
        found.update(constant)
        return sorted(set(below) - constant)

    found.update(name for name in names if name not in changing and name in reasons)
    depth_first([name for name in names if name not in found], sources)
    return traced._replace(graph=with_computed(graph, sorted(found)))


def with_computed(graph: HighLevelGraph, names: Sequence[str]) -> HighLevelGraph:
    """The graph with data in the place of these layers."""
    on_cluster = current_client() is not None
    if not (names := [name for name in names if not is_data(graph, name, on_cluster)]):
        return graph
    current = settings()
    arrays = [name for name in names if declaration(graph.layers[name])]
    rewriting = Rewriting(graph.cull_layers(names), arrays, current, current_machine(current), keep_names=True)
    rewriting.warn()
    keys = {name: _result_keys(graph, name) for name in names}
    values = iter(computed(rewriting.new_graph().cull_layers(names), [key for group in keys.values() for key in group]))
    layers = {
        name: MaterializedLayer(
            {
                key: value if isinstance(value, Future) else DataNode(key, value)
                for key, value in zip(group, values, strict=False)
            },
            collection_annotations=graph.layers[name].collection_annotations,
        )
        for name, group in keys.items()
    }
    return HighLevelGraph({**graph.layers, **layers}, {**graph.dependencies, **{name: set() for name in names}})


def _result_keys(graph: HighLevelGraph, name: str) -> list[Any]:
    keys = list(graph.layers[name].get_output_keys())
    return [key for key in keys if (key[0] if isinstance(key, tuple) else key) == name] or keys
