"""Leaves that the user's graph does not have. `execute.derived` writes their tasks."""

import hashlib
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..ir.inputs import Chunks, Input, rounded
from .indices import Index, as_array
from .layers import Described


class Taken(NamedTuple):
    """Positions of `source` along some axes, which are tied if there are several (see `runtime.selection`)."""

    source: str
    source_chunks: Chunks
    axes: tuple[int, ...]
    indices: tuple[Index, ...]
    chunks: tuple[int, ...]  # along the first of the axes
    in_memory: bool  # is the source?


class IndexArray(NamedTuple):
    """An index as one chunk of int64."""

    of: Index
    blocks: int  # of its layer, if it has one


class Copied(NamedTuple):
    """Blocks that tasks inside the layer `source` make: the value or the mask of an assignment."""

    source: str
    blocks: Mapping[
        tuple[int, ...], tuple[Any, tuple[int, ...] | None]
    ]  # each one's key, and the axes that a value lacks
    chunks: Chunks


class Exposed(NamedTuple):
    """The user's own layer, made by filtering (see `exposure`)."""

    sources: tuple[str, ...]  # the nominal array, and its masks
    axes: tuple[int, ...]  # of the masks, unless it is flat
    chunks: Chunks  # of the nominal array
    flat: tuple[int, ...]
    keys: tuple[tuple[Any, ...], ...]
    shape: tuple[int, ...]  # of a flat chunk, with -1 for its long axis


Derived = Taken | IndexArray | Copied | Exposed


def sources_of(derived: Derived | None) -> list[str]:
    return [derived.source, *map(index_name, derived.indices)] if isinstance(derived, Taken) else []


def name_of(kind: str, *parts: Any) -> str:
    return f"spores-{kind}-{hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()}"


def index_name(index: Index) -> str:
    return name_of("index", index.token)


def dense(chunks: Chunks, dtype: str) -> tuple[Described, Input]:
    described = Described(tuple(map(sum, chunks)), chunks, dtype, False, "numpy.ndarray")
    return described, Input(tuple(chunks[a] for a in described.axes), described.axes, len(chunks), dtype, None, "lazy")


def taken(name: str, source: Described, leaf: Input, picks: dict[int, Index]) -> tuple[Taken, Described, Input]:
    """An input that is selected from another. Its entries are guessed from the source's density, so that every index of
    one length shares a plan."""
    (axis, index), *tied = picks.items()
    along = _chunks_along(source.chunks[axis], index, bool(tied))
    chunks = tuple(along if n == axis else (1,) if n in picks else sizes for n, sizes in enumerate(source.chunks))
    described, made = dense(chunks, source.dtype)
    if leaf.sparse and made.axes and (leaf.fill is None or len(made.axes) > 1):
        density = leaf.stored / math.prod(leaf.shape)
        entries = rounded([density * math.prod(block) for block in itertools.product(*made.chunks)])
        full = leaf.has_full_lines or index.length < index.size  # fewer positions may all have an entry
        made = made._replace(entries=entries, fill=leaf.fill, has_full_lines=full)
    made = made._replace(has_inf=leaf.has_inf, has_nan=leaf.has_nan, is_finite=leaf.is_finite)
    derived = Taken(name, source.chunks, tuple(picks), tuple(picks.values()), along, leaf.placement == "memory")
    return derived, described._replace(sparse=made.sparse), made


def _chunks_along(source: tuple[int, ...], index: Index, is_tied: bool) -> tuple[int, ...]:
    if isinstance(index.positions, range) and not is_tied:  # each comes from one chunk of the source
        ends = as_array(index.positions[:: 1 if index.positions.step > 0 else -1]).searchsorted(
            [0, *itertools.accumulate(source)]
        )
        sizes = tuple(int(high - low) for low, high in itertools.pairwise(ends) if high > low)
        return sizes if index.positions.step > 0 else sizes[::-1]
    count = min(len(source), -(-index.length // max(source)))
    return tuple(index.length * (n + 1) // count - index.length * n // count for n in range(count))
