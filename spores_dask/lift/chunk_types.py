"""The type of chunk that stock Dask really makes, which often is not the one that it declares.

pydata/sparse keeps an elementwise result sparse if it takes one value wherever the sparse operands are absent.
That depends on the values of the dense operands, so the function is tried on a few of them.
"""

import operator
from typing import Any, NamedTuple

import numpy as np
from dask.blockwise import Blockwise
from dask.task_spec import DataNode
from dask.utils import typename
from distributed import Future

from ..compat.dask_internals import chunk_einsum, declaration
from ..ir.marks import unplanned
from ..runtime.chunks import SPARSE_TYPES
from .elementwise import arguments
from .layers import Layers, UnsupportedError, is_sparse_type
from .reductions import is_ranking
from .roles import call_of, first_task, function_of, is_stock, operands, role_of
from .structure import constant_of

DENSE, COO = "numpy.ndarray", "sparse.COO"
_TYPICAL = np.linspace(0.2, 2.4, 12)  # stands for values that are not in memory
# How many of a function's first operands make it zero where they are absent.
_FACTORS = {id(operator.mul): 2, id(np.multiply): 2, id(operator.truediv): 1, id(np.divide): 1}


class _Made(NamedTuple):
    chunk_type: str
    values: np.ndarray  # some of a dense array's, or the fill value of a sparse one

    @property
    def sparse(self) -> bool:
        return is_sparse_type(self.chunk_type)


def stock_chunk_type(layers: Layers, name: str) -> str:
    known, pending = layers.made, [name]
    while pending:
        sources = [source for source in sorted(layers.dependencies[pending[-1]]) if _is_array(layers, source)]
        if unknown := [source for source in sources if source not in known]:
            pending += unknown
        elif (last := pending.pop()) not in known:
            known[last] = _made(layers.layers[last], {source: known[source] for source in sources})
            if not sources and (whole := sliced_array(layers, last)) is not None:
                known[last] = known[last]._replace(values=np.full(1, getattr(whole, "fill_value", 0), whole.dtype))
    return known[name].chunk_type


def stock_fill_value(layers: Layers, name: str) -> Any:
    return layers.made[name].values[0] if is_sparse_type(stock_chunk_type(layers, name)) else 0


def sliced_array(layers: Layers, name: str) -> Any:
    """The sparse array that `from_array` was given, if the layer's chunks are slices of one."""
    layer = layers.layers.get(name)
    if not isinstance(layer, Blockwise) or not is_stock(function_of(layer)):
        return None
    inline = [value for value, indices in layer.indices if indices is None]
    named = [getattr(layers.layers.get(source), "mapping", {}).get(source) for source in layers.dependencies[name]]
    values = (value.value if isinstance(value, DataNode) else value for value in (*named, *inline))
    return next((value for value in values if isinstance(value, SPARSE_TYPES)), None)


def _is_array(layers: Layers, name: str) -> bool:
    return bool(declaration(layers.layers.get(name)))


def _made(layer: Any, sources: dict[str, _Made]) -> _Made:
    role, notes = role_of(layer), declaration(layer)
    if role is None and call_of(first_task(layer))[0] is unplanned:
        return _as_declared(layer)
    if not sources or (role is None and isinstance(layer, Blockwise)):  # data, or a function that we do not know
        made, filled = _as_declared(layer), [source for source in sources.values() if source.sparse]
        return made._replace(values=filled[0].values) if made.sparse and filled else made
    if role == "elementwise":
        return _elementwise(layer, sources)
    sparse = [made for made in sources.values() if made.sparse]
    if role == "product" and layer.task.func not in (chunk_einsum, np.outer) and len(sparse) < len(sources):
        sparse = []  # a matrix product with a dense factor
    if sparse and is_ranking(layer):
        sparse = []
    if sparse and not notes["shape"]:
        return _Made(COO, _typical(layer))  # a scalar is its own fill value
    if sparse:
        return _Made(_common_type(sparse, notes), sparse[0].values)
    first, *others = sources.values()
    moved = role in (None, "transpose") and not others and first.values.dtype == notes["dtype"]
    return _Made(DENSE, first.values[: _sample_size(notes)] if moved and not _is_diagonal(layer) else _typical(layer))


def _as_declared(layer: Any) -> _Made:
    notes, chunk = declaration(layer), first_task(layer)
    chunk = chunk.value if isinstance(chunk, DataNode) else chunk
    real = chunk.type if isinstance(chunk, Future) and chunk.client else type(chunk)
    # A persisted array declares what its expression did, but there we can look.
    kind = typename(real) if real is np.ndarray or issubclass(real or object, SPARSE_TYPES) else notes["chunk_type"]
    if (constant := constant_of(layer)) is not None:
        return _Made(kind, np.full(1, constant, notes["dtype"]))
    if is_sparse_type(kind):
        return _Made(kind, np.full(1, getattr(chunk, "fill_value", 0)).astype(notes["dtype"]))
    if type(chunk) is np.ndarray and chunk.size:
        return _Made(kind, chunk.flat[np.linspace(0, chunk.size - 1, _sample_size(notes), dtype=int)])
    return _Made(kind, _typical(layer))


def _elementwise(layer: Blockwise, sources: dict[str, _Made]) -> _Made:
    notes, sparse = declaration(layer), [made for made in sources.values() if made.sparse]
    factors = [sources.get(name) for name, _ in operands(layer)][: _FACTORS.get(id(function_of(layer)), 0)]
    if len(sparse) < len(sources) and any(made and made.sparse and not made.values.any() for made in factors):
        return _Made(_common_type(sparse, notes), np.zeros(1, notes["dtype"]))  # for us, also against inf and NaN
    try:
        given = [argument if indices is None else sources[argument].values for argument, indices in arguments(layer)]
        with np.errstate(all="ignore"):
            values = np.ravel(layer.task.func(*given, **layer.task.kwargs))
    except (UnsupportedError, LookupError, TypeError, ValueError, ArithmeticError):
        return _as_declared(layer)
    if not sparse or len(fill := np.unique(values)) > 1:
        return _Made(DENSE, values)
    if sparse[0].chunk_type.startswith("scipy") and (fill.any() or len(sparse) < len(sources)):
        return _Made(DENSE, values)
    return _Made(_common_type(sparse, notes), fill)


def _common_type(sparse: list[_Made], notes: dict[str, Any]) -> str:
    if all(kind.startswith("scipy") for kind in (sparse[0].chunk_type, notes["chunk_type"])):
        return notes["chunk_type"]
    return sparse[0].chunk_type if len({made.chunk_type.rpartition(".")[2] for made in sparse}) == 1 else COO


def _is_diagonal(layer: Any) -> bool:
    return len(declaration(layer)["shape"]) == 2 and any(call_of(first_task(layer))[0] is f for f in (np.eye, np.diag))


def _sample_size(notes: dict[str, Any]) -> int:
    return 1 if all(n == 1 for n in notes["shape"]) else len(_TYPICAL)


def _typical(layer: Any) -> np.ndarray:
    notes = declaration(layer)
    values = np.zeros(1) if _is_diagonal(layer) else _TYPICAL[-_sample_size(notes) :]  # most of its blocks are zeros
    kind = notes["dtype"].kind
    return values > 1 if kind == "b" else values.astype(notes["dtype"]) if kind in "iuf" else values
