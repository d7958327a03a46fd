"""What importing the package changes in other libraries, besides `dask_hook`."""

from .concatenation import allow_mixed_concatenation, allow_mixed_stacking
from .empty_arrays import compile_for_entries_only
from .fill_values import keep_fill_values
from .indexing import allow_sparse_indexing, keep_assigned_layers
from .large_graphs import allow_data_in_graphs
from .private import patching
from .sparse_cache import cache_sparse_functions
from .stacked_solves import allow_stacked_solves
from .workers import prepare_every_cluster


def apply_patches() -> None:
    with patching("Dask cannot concatenate sparse and dense arrays"):
        allow_mixed_concatenation()
        allow_mixed_stacking()
    with patching("Dask cannot assign to sparse arrays, or index them by Dask arrays"):
        allow_sparse_indexing()
        keep_assigned_layers()
    with patching("Dask cannot solve stacks of systems"):
        allow_stacked_solves()
    with patching("sparse will compile its functions again in every process"):
        cache_sparse_functions()
    with patching("sparse will compile its functions for empty arrays too"):
        compile_for_entries_only()
    with patching("Dask will warn of large graphs when data comes from the client's memory"):
        allow_data_in_graphs()
    with patching("Clusters may lose the fill values of sparse chunks, and give wrong results"):
        keep_fill_values()
        prepare_every_cluster()
