"""Seeded operands, made chunk by chunk where they will be used, or around a user's matrix."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array, normalize_chunks
from distributed import futures_of

from ..api.compute import persist
from ..cluster.connections import current_client
from ..cluster.placement import wait_for
from ..compat.dask_internals import make_array, meta_of
from ..io.arrays import as_rows, asarray, empty_meta
from ..io.files import read_matrix
from ..runtime.chunks import coo, is_sparse

_SKEW = 1.5  # a position is a uniform number to this power, so the first rows and columns are popular
_STOCK_CHUNK = 4000  # stock Dask makes chunks dense, and these then take 128 MB


class Size(NamedTuple):
    rows: int
    cols: int
    entries: int
    chunks: tuple[int, int]
    rank: int = 20


SIZES = {
    "tiny": Size(2_000, 1_000, 40_000, (1_000, 1_000)),
    "brief": Size(6_000, 2_000, 100_000, (3_000, 1_000)),
    "small": Size(12_000, 4_000, 400_000, (3_000, 2_000)),
    "quick": Size(40_000, 10_000, 2_000_000, (5_000, 5_000)),
    "standard": Size(100_000, 20_000, 10_000_000, (10_000, 5_000)),
}


class Operands:
    """The operands of the benchmarks. X is sparse. U, P and w have X's rows, V and v its columns, and `counts` and
    `labels` follow a planted linear model. All but those two are persisted Dask arrays."""

    iterations = 3  # of a fit

    def __init__(self, X: Array, rank: int) -> None:
        self.X, self.rank, random = X, rank, da.random.default_rng(0)
        (m, n), (rows, cols) = X.shape, X.chunks
        factors = [
            random.random((size, rank), chunks=(height, rank)) for size, height in ((m, rows), (m, rows), (n, cols))
        ]
        vectors = random.random(m, chunks=(rows,)), random.random(n, chunks=(cols,))
        self.U, self.P, self.V, self.w, self.v = settled(*factors, *vectors)

    @classmethod
    def generate(cls, size: Size) -> "Operands":
        chunks = normalize_chunks(size.chunks, size[:2])
        X = da.map_blocks(_block, size, chunks=chunks, meta=np.empty((0, 0)))
        return cls(settled(make_array(X.dask, X.name, chunks, empty_meta(2, float, True)))[0], size.rank)

    @classmethod
    def read(cls, path: Any, rank: int = 20, for_stock: bool = True, **reading: Any) -> "Operands":
        X = read_matrix(path, **reading).astype(float)
        return cls(settled(X.rechunk(_STOCK_CHUNK) if for_stock else X)[0], min(rank, *X.shape))

    @cached_property
    def features(self) -> Array:
        """X with rows of unit length."""
        return settled(self.X / da.sqrt((self.X**2).sum(axis=1, keepdims=True) + 1e-12))[0]

    @cached_property
    def scores(self) -> np.ndarray:
        return settled(self.features @ np.random.default_rng(1).normal(size=(self.X.shape[1], 5)))[0].compute()

    @property
    def counts(self) -> np.ndarray:
        return np.random.default_rng(2).poisson(np.exp(self.scores[:, 0] / 2)).astype(float)

    def labels(self, classes: int) -> np.ndarray:
        return (2 * self.scores + np.random.default_rng(3).gumbel(size=self.scores.shape))[:, :classes].argmax(axis=1)

    def corner(self, most: int) -> "Operands":
        return Operands(corner_of(self.X, most), self.rank)


def corner_of(array: Array, most: int) -> Array:
    """The first cells along each axis. They are halved where the array is cut, so that they too span workers."""
    if not array.ndim:
        return array
    blocks = array.blocks[tuple(slice(np.searchsorted(np.cumsum(sizes), most) + 1) for sizes in array.chunks)]
    first = (slice(most),) * array.ndim
    cells = as_rows(blocks)[first] if array.ndim == 2 and is_sparse(meta_of(array)) else blocks[first].compute()
    chunks = tuple(math.ceil(n / min(count, 2)) or 1 for n, count in zip(cells.shape, array.numblocks, strict=True))
    return settled(asarray(cells, chunks))[0]


def settled(*arrays: Array) -> tuple[Array, ...]:
    """The arrays, persisted and finished."""
    arrays = persist(*arrays)
    if current_client() is not None:
        wait_for(futures_of(arrays))
    return arrays


def _block(size: Size, block_info: Any = None) -> Any:
    place = block_info[None]["array-location"]
    rng = np.random.default_rng([edge for bounds in place for edge in bounds])
    spans = [(np.array(bounds) / n) ** (1 / _SKEW) for bounds, n in zip(place, size[:2], strict=True)]
    count = rng.poisson(size.entries * math.prod(high - low for low, high in spans))
    shape = tuple(high - low for low, high in place)
    coords = tuple(
        np.clip(n * rng.uniform(span[0], span[1], count) ** _SKEW - low, 0, high - low - 1).astype(np.int32)
        for span, n, (low, high) in zip(spans, size[:2], place, strict=True)
    )
    entries = scipy.sparse.coo_array((np.ones(count), coords), shape).tocsr().tocoo()
    return coo(np.stack(entries.coords), rng.integers(1, 6, entries.nnz).astype(float), shape)
