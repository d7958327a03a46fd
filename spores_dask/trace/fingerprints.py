"""A digest of what a graph computes, which does not depend on the names that Dask and we draw at random."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from dask.base import tokenize
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from ..compat.dask_internals import Alias, declaration
from .reach import closure_of, is_installed, names_in


def digest(description: Any) -> str:
    """The digest of nested lists, text and numbers."""
    return hashlib.sha256(repr(description).encode()).hexdigest()[:32]


def fingerprint(graph: HighLevelGraph, results: Sequence[str], known: Mapping[str, str]) -> str:
    """A digest that is equal for graphs whose results come from the same tasks. A `known` layer counts as the text that
    is given."""
    describer, pending = _Describer(dict(known)), list(results)
    while pending:
        name = pending[-1]
        if name in describer.digests:
            pending.pop()
        elif missing := [need for need in graph.dependencies[name] if need not in describer.digests]:
            pending += missing
        else:
            describer.digests[name] = digest(describer.layer(graph.layers[name]))
    return digest([describer.digests[name] for name in results])


class _Describer:
    """Turns tasks into nested lists of text and numbers."""

    def __init__(self, digests: dict[str, str]) -> None:
        self.digests = digests  # of layers, by their names
        self._local: dict[Any, int] = {}  # a number for each name that the present layer gives its keys
        self._objects: dict[int, tuple[Any, str]] = {}  # each is held, so that its id stays its own

    def layer(self, layer: Any) -> Any:
        declared = [str(declaration(layer).get(fact)) for fact in ("dtype", "shape")]
        if not isinstance(layer, Blockwise):
            tasks = dict(layer)
            names = dict.fromkeys(key[0] if isinstance(key, tuple) else key for key in tasks)
            self._local = {name: number for number, name in enumerate(names)}
            return declared, self.value(tasks)
        self._local, labels = {}, dict[Any, int]()

        def numbered(indices: Any) -> Any:
            return indices and [labels.setdefault(index, len(labels)) for index in indices]

        output = numbered(layer.output_indices)
        operands = [
            (self.value(operand if indices is None else layer.io_deps.get(operand, operand)), numbered(indices))
            for operand, indices in layer.indices
        ]
        return declared, output, operands, self.value(layer.task), layer.concatenate

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return ["local", self._local[value]] if value in self._local else self.digests.get(value, value)
        if value is None or type(value) in (bool, int, float, complex, bytes):
            return value
        if isinstance(value, Task):
            return ["task", self.value((value.func, value.args, value.kwargs))]
        if isinstance(value, Alias):
            return ["key", self.value(value.target)]
        if isinstance(value, TaskRef):
            return ["key", self.value(value.key)]
        if isinstance(value, DataNode):
            return self.value(value.value)
        if isinstance(value, tuple | list):
            return [type(value).__name__, *map(self.value, value)]
        if type(value) is dict:
            return ["dict", *map(self.value, value.items())]
        if isinstance(value, partial):
            return ["partial", self.value((value.func, value.args, value.keywords))]
        if id(value) not in self._objects:
            self._objects[id(value)] = value, "itself"  # for a function that calls itself
            self._objects[id(value)] = value, digest(self._object(value))
        return self._objects[id(value)][1]

    def _object(self, value: Any) -> Any:
        """Describes an object. A user's function counts by its code and by what it reads. Dask would go by its name."""
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self.value(value.co_consts)
        if not isinstance(value, FunctionType):
            return tokenize(value)
        held = value.__defaults__, value.__kwdefaults__, [{"cell_contents": x} for x in closure_of(value)]
        if is_installed(value.__globals__.get("__name__", "")):
            return value.__module__, value.__qualname__, self.value(held)
        read = {name: value.__globals__[name] for name in names_in(value.__code__) if name in value.__globals__}
        return self.value((value.__code__, held, read))
