"""What a fitted `Recommender` takes to answer. `python -m benchmarks.recommending` prints it."""

import itertools

import numpy as np

from spores_dask.bench.data import Operands
from spores_dask.bench.peers import as_scipy
from spores_dask.cluster.connections import connected
from spores_dask.cluster.timing import timed_median
from spores_dask.models import Recommender

from . import environment

PLACES, REQUESTS, CHECKED_USERS = 10, 200, 20


@environment.follows_scenario
class Recommend:
    params, param_names, unit = (["one user", "all users"],), ("request",), "seconds"

    def setup_cache(self) -> dict[str, float]:
        with connected(environment.TARGET):
            return timed(environment.operands(for_stock=False))

    def track_seconds(self, seconds: dict[str, float], request: str) -> float:
        return seconds[request]


def timed(operands: Operands) -> dict[str, float]:
    """Medians of warm calls. Some users' lists are first held against NumPy's."""
    model = Recommender(n_components=operands.rank, reg=10.0, alpha=10.0, max_iter=operands.iterations).fit(operands.X)
    seen, everyone = as_scipy(operands.X), model.recommend(n=PLACES)
    users = np.random.default_rng(0).permutation(np.flatnonzero(np.diff(seen.indptr)))
    for user in users[:CHECKED_USERS]:
        scores = model.item_factors_ @ model.user_factors_[user] + model.item_biases_
        best = np.sort(np.delete(scores, seen[user].indices))[::-1][:PLACES]
        for listed in (everyone[everyone["user"] == user], model.recommend(user, PLACES)):
            if not np.allclose(scores[listed["item"]], best):
                raise AssertionError(f"The items that are listed for user {user} are not the best")
    asking = itertools.cycle(users)
    return {
        "one user": timed_median(lambda: model.recommend(next(asking), PLACES), REQUESTS, settle=False),
        "all users": timed_median(lambda: model.recommend(n=PLACES), environment.REPEATS),
    }


if __name__ == "__main__":
    print(*(f"{request}: {seconds:.4g} s" for request, seconds in Recommend().setup_cache().items()), sep="\n")
