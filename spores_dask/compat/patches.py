"""What importing the package changes in other libraries, besides `dask_hook`.

No patch changes a value that they give without it, unless that value is wrong.
"""

from .array_patches import allow_mixed_concatenation, allow_mixed_stacking, allow_sparse_indexing, allow_stacked_solves
from .fill_values import keep_fill_values
from .patching import losses, patching
from .sparse_cache import await_sparse_arrays
from .workers import prepare_every_cluster

_FILL_VALUES_LOST = "Clusters lose the fill values of sparse chunks, so spores_dask cannot run on one"


def apply_patches() -> None:
    with patching("Dask cannot concatenate sparse and dense arrays"):
        allow_mixed_concatenation()
        allow_mixed_stacking()
    with patching("Dask cannot assign to sparse arrays, or index them by Dask arrays"):
        allow_sparse_indexing()
    with patching("Dask cannot solve stacks of systems"):
        allow_stacked_solves()
    with patching("pydata/sparse will compile for seconds in each process"):
        await_sparse_arrays()
    with patching(_FILL_VALUES_LOST):
        keep_fill_values()
        prepare_every_cluster()


def check_clusters_keep_fill_values() -> None:
    if _FILL_VALUES_LOST in losses:
        raise RuntimeError(f"{_FILL_VALUES_LOST}. Use a newer spores-dask, or an older distributed.")
