"""The private names of the package that the models need, beside those of `io` and `solvers`.

A model that a user writes cannot have these, so each one marks a gap in the public functions. Keep the list short.
"""

from ..atomic import StorageOptions, write_atomically
from ..cluster.connections import current_client
from ..compat.array_patches import densified
from ..ir.nodes import Top
from ..lift.reductions import MOST_PLACES
from ..runtime.chunks import coo, is_sparse, to_coo
from ..runtime.ones import unchanging_values
from ..runtime.task import Portable
from ..runtime.threads import single_threaded_blas
from ..runtime.top import rank_dense
from ..trace.checkpoints import FitCheckpoint

__all__ = [
    "MOST_PLACES",
    "FitCheckpoint",
    "Portable",
    "StorageOptions",
    "Top",
    "coo",
    "current_client",
    "densified",
    "is_sparse",
    "rank_dense",
    "single_threaded_blas",
    "to_coo",
    "unchanging_values",
    "write_atomically",
]
