import scipy.sparse
from distributed import Client

from spores_dask import models


def beat_all_the_time(dask_worker):
    async def beat():
        while dask_worker.status.name == "running":
            await dask_worker.heartbeat()

    dask_worker.loop.add_callback(beat)


if __name__ == "__main__":
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        client.run(beat_all_the_time)  # so that one is under way when the cluster closes
        models.PNMF(2, max_iter=2, tol=0).fit(scipy.sparse.random_array((40_000, 900), density=5e-3, rng=0))
