"""The sizes of the steps that stay Dask's."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..compat.dask_internals import declaration
from .chunk_types import stock_chunk_type
from .layers import UnsupportedError, is_sparse_type
from .statistics import statistics
from .structure import constant_of
from .survey import Survey

_ENTRY_BYTES = 24


class ArraySize(NamedTuple):
    """The size of an array's real chunks. An unknown length counts as 1."""

    name: str
    shape: tuple[int | None, ...]
    sparse: bool
    stored: float  # cells or entries
    nbytes: float
    chunk_bytes: float  # of the largest
    chunks: int


class Leftover(NamedTuple):
    made: ArraySize
    reads: tuple[ArraySize, ...]
    planned: tuple[ArraySize, ...]  # those of them that the algebra would not have had to make


def leftovers(survey: Survey) -> Iterator[Leftover]:
    """Yields the layers of a graph, with their sizes. Inputs are among them, and read nothing. Constants take no
    memory."""
    sizes: dict[str, ArraySize | None] = {}

    def size(name: str) -> ArraySize | None:
        if name not in sizes:
            sizes[name] = size_of(survey, name)
        return sizes[name]

    for name in survey.order:
        if name in survey.reasons and (made := size(name)):
            reads = tuple(filter(None, map(size, sorted(survey.dependencies[name]))))
            planned = tuple(
                read for read in reads if read.name in survey.readings and survey.readings[read.name].inputs
            )
            yield Leftover(made, reads, planned)


def size_of(survey: Survey, name: str) -> ArraySize | None:
    notes = declaration(layer := survey.layers.get(name))
    if not notes or constant_of(layer) is not None or name.startswith(("broadcast_to-", "empty_like-")):
        return None
    shape = tuple(None if math.isnan(n) else int(n) for n in notes["shape"])
    cells = math.prod(1 if n is None else n for n in shape)
    chunk = math.prod(1 if n is None else max(sizes) for n, sizes in zip(shape, notes["chunks"], strict=True))
    sparse = is_sparse_type(stock_chunk_type(survey, name)) or _declared_sparse(survey, name)
    density = _density(survey, name) if sparse else 1.0
    each = density * (_ENTRY_BYTES if sparse else np.dtype(notes["dtype"]).itemsize)
    return ArraySize(name, shape, sparse, cells * density, cells * each, chunk * each, math.prod(survey.grid(name)))


def _declared_sparse(survey: Survey, name: str) -> bool:
    """Whether a layer of data declares sparse chunks. An expression often declares what it does not make."""
    return name not in survey.readings and is_sparse_type(declaration(survey.layers[name])["chunk_type"])


def _density(survey: Survey, name: str) -> float:
    try:
        survey.check_blocks(name)
        leaf = statistics(survey, name)
    except UnsupportedError:
        return 0.0
    return leaf.stored / math.prod(leaf.shape) if leaf.sparse else 0.0
