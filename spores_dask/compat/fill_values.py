"""The patch that keeps a COO chunk's fill value when distributed sends or spills it.

Its own serializer drops that value, so `X + 1`, and any scalar sum or maximum of a sparse array, would silently
arrive as zeros. Such a chunk is pickled instead, which needs nothing of the receiver.

Workers run this file from its text, even if they lack this package. So it imports nothing of ours.
"""

import sys
from functools import cache
from typing import Any

from distributed.protocol import dask_serialize


class _DeclinedError(NotImplementedError, TypeError):
    """Makes distributed fall back on pickle: in messages by the first base, and within graphs by the second."""


@cache
def _unless_filled(stock: Any) -> Any:
    def serialize(chunk: Any) -> Any:
        if chunk.dtype.hasobject or any(chunk.dtype.type(chunk.fill_value).tobytes()):  # -0.0 is a value too
            raise _DeclinedError
        return stock(chunk)

    return serialize


def keep_fill_values() -> None:
    # A serializer that is merely registered would be overwritten when distributed loads its own, at first use.
    stock = dask_serialize.dispatch
    if hasattr(stock, "keeps_fill_values"):
        return

    def dispatch(kind: type) -> Any:
        is_coo = issubclass(kind, getattr(sys.modules.get("sparse"), "COO", ()))
        return _unless_filled(stock(kind)) if is_coo else stock(kind)

    dispatch.keeps_fill_values = True  # type: ignore[attr-defined]
    dask_serialize.dispatch = dispatch
