import scipy.sparse

from spores_dask import models
from spores_dask.cluster.connections import connected

if __name__ == "__main__":
    with connected("local", 2):
        models.PNMF(2, max_iter=2, tol=0).fit(scipy.sparse.random_array((40_000, 900), density=5e-3, rng=0))
