"""Keeps a COO chunk's fill value when it leaves a worker.

distributed's own serializer drops it, so `X + 1`, and any scalar sum of a sparse array, would silently
arrive as zeros. Such a chunk is pickled instead, which needs nothing of the receiver.
"""

import sys
from functools import cache
from typing import Any

import sparse


def keep_fill_values() -> None:
    if "distributed" in sys.modules:
        _register()


@cache
def _register() -> None:
    from distributed.protocol import dask_serialize

    stock = dask_serialize.dispatch(sparse.COO)

    def serialize(chunk: Any) -> Any:
        if chunk.fill_value != 0:
            raise NotImplementedError  # which makes distributed try its next serializer
        return stock(chunk)

    dask_serialize.register(sparse.COO, serialize)
