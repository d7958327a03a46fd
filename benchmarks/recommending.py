"""What a fitted `Recommender` takes to answer. `python -m benchmarks.recommending` prints it.

Given a file of ratings, it prints what tuning and an update cost beside the fits themselves.
"""

import copy
import itertools
import sys
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

from spores_dask import evaluation, read_triplets
from spores_dask.bench.data import Operands
from spores_dask.bench.peers import as_scipy
from spores_dask.cluster.connections import connected
from spores_dask.cluster.timing import seconds_of, timed_median
from spores_dask.models import Recommender, feedback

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


def print_overheads(path: str) -> None:
    """Times the second fit with the defaults, and updates of three entries, on four fifths of the ratings."""
    matrix, users, items = read_triplets(path)
    cells = as_scipy(matrix).tocoo()
    train, test = evaluation.split(
        pd.DataFrame({"user": users[cells.row], "item": items[cells.col], "value": cells.data})
    )
    model, trials, fitted = Recommender().fit(train), list[float](), feedback.fitted

    def timed_trial(*arguments: Any) -> Any:
        trials.append(seconds_of(lambda: fitted(*arguments), settle=False))
        return arguments[0]

    with mock.patch.object(feedback, "fitted", timed_trial):
        whole = seconds_of(lambda: model.fit(train))
    one, update = np.median(trials), timed_median(lambda: copy.copy(model).update(test[:3]), 20, settle=False)
    print(f"fit: {whole:.2f} s, {whole / sum(trials):.2f} times its {len(trials)} trials; NDCG {model.score(test):.4f}")
    print(f"update of three entries: {1e3 * update:.1f} ms, 1/{one / update:.0f} of a trial fit")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_overheads(sys.argv[1])
    else:
        print(*(f"{request}: {seconds:.4g} s" for request, seconds in Recommend().setup_cache().items()), sep="\n")
