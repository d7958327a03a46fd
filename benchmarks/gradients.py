"""Derived gradients beside those written by hand. `python -m benchmarks.gradients` prints them as a table."""

from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

import spores_dask as sd
from spores_dask.api.checking import relative_error
from spores_dask.bench.data import settled
from spores_dask.cluster.connections import connected
from spores_dask.cluster.timing import timed_in_turns
from spores_dask.runtime.chunks import to_numpy

from . import environment


def _softmax(X: Any, V: Any) -> tuple[Any, Any, Any]:
    scores = X @ V
    shifted = scores - scores.max(axis=1, keepdims=True)
    odds = da.exp(shifted)
    return shifted, odds, odds.sum(axis=1, keepdims=True)


def _cross_entropy(V: Any, X: Any, U: Any, P: Any, *_: Any) -> Any:
    shifted, _odds, total = _softmax(X, V)
    return da.log(total).sum() - (P * shifted).sum()


def _softmax_gradient(V: Any, X: Any, U: Any, P: Any, *_: Any) -> Any:
    _shifted, odds, total = _softmax(X, V)
    return X.T @ (odds / total - P)


def _poisson(v: Any, X: Any, w: Any) -> Any:
    scores = X @ v
    return (da.exp(scores) - w * scores).sum()


# Each pair takes V, X, U, P, w and v. P's rows add up to 1.
PAIRS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "ALS": (
        lambda V, X, U, *_: sd.grad(lambda U: ((X - U @ V.T) ** 2).sum() / 2)(U),
        lambda V, X, U, *_: (U @ V.T - X) @ V,
    ),
    "masked ALS": (
        lambda V, X, U, *_: sd.grad(lambda U: (((X != 0) * (X - U @ V.T) ** 2).sum() + 0.1 * (U**2).sum()) / 2)(U),
        lambda V, X, U, *_: ((X != 0) * (U @ V.T - X)) @ V + 0.1 * U,
    ),
    "PNMF": (
        lambda V, X, U, *_: sd.grad(lambda U: (U @ V.T).sum() - (X * da.log(U @ V.T + 1e-8)).sum())(U),
        lambda V, X, U, *_: V.sum(axis=0) - (X / (U @ V.T + 1e-8)) @ V,
    ),
    "GLM": (
        lambda V, X, U, P, w, v: sd.grad(_poisson)(v, X, w),
        lambda V, X, U, P, w, v: X.T @ (da.exp(X @ v) - w),
    ),
    "GLM Hessian product": (
        lambda V, X, U, P, w, v: sd.grad(lambda at: sd.grad(_poisson)(at, X, w) @ v)(v),
        lambda V, X, U, P, w, v: X.T @ (da.exp(X @ v) * (X @ v)),
    ),
    "MLR": (sd.grad(_cross_entropy), _softmax_gradient),
}


@environment.follows_scenario
class Derived:
    params, param_names = (list(PAIRS),), ("loss",)

    def setup_cache(self) -> dict[str, dict[str, float]]:
        with connected(environment.TARGET):
            d = environment.operands(for_stock=False)
            small = 1 / np.sqrt(d.X.shape[1]) / 100  # so that no score overflows
            V, P, v = settled(d.V * small, d.P / d.P.sum(axis=1, keepdims=True), d.v * small)
            return {name: _seconds(*pair, (V, d.X, d.U, P, d.w, v)) for name, pair in PAIRS.items()}

    def track_seconds(self, seconds: Any, name: str) -> float:
        return seconds[name]["derived"]

    def track_over_by_hand(self, seconds: Any, name: str) -> float:
        return seconds[name]["derived"] / seconds[name]["by hand"]

    track_seconds.unit, track_over_by_hand.unit = "seconds", "times"  # type: ignore[attr-defined]


def _seconds(derived: Callable[..., Any], by_hand: Callable[..., Any], arrays: tuple[Any, ...]) -> dict[str, float]:
    def call(f: Callable[..., Any]) -> Callable[[], Any]:
        traced = sd.function(f)
        return lambda: to_numpy(sd.compute(traced(*arrays))[0])

    calls = {"derived": call(derived), "by hand": call(by_hand)}
    if relative_error(calls["derived"](), calls["by hand"]()) > 1e-8:
        raise AssertionError("the derived gradient differs from the one written by hand")
    return timed_in_turns(calls, 15)


if __name__ == "__main__":
    for name, row in Derived().setup_cache().items():
        print(f"{name:20} {1e3 * row['derived']:7.1f} ms, {row['derived'] / row['by hand']:.2f} of the time by hand")
