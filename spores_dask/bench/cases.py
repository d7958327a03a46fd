"""What is measured: textbook expressions and whole fits. To add one, decorate a function of the operands."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import dask
import dask.array as da
from dask.array.core import Array

from ..api.compute import compute
from ..config import suspended
from ..exceptions import PoorFitWarning
from ..io.arrays import asarray
from .data import Operands, Size
from .own import Loader, OperandSource

EPS, REG = 1e-8, 0.1


class Case(NamedTuple):
    name: str
    suite: str
    run: Callable[[Any, bool], list[Any]]  # gives the values to compare, with the optimizer on or off
    expression: Callable[[Any], Any]  # its own, or that of a fit's typical step
    steps: int = 1  # about how many such expressions it computes
    tolerance: float = 1e-8
    fit: Callable[[Operands], tuple[Any, tuple[Any, ...]]] | None = None  # a fit's estimator, and its arguments
    source: OperandSource | None = None  # of its own operands, if it does not take the shared ones


CASES: dict[str, Case] = {}


def benchmark(expression: Callable[[Operands], Any], suite: str = "custom") -> Callable[[Operands], Any]:
    """Registers a function that takes the operands and returns a Dask array, or a tuple of them."""

    def run(operands: Operands, optimize: bool) -> list[Any]:
        with suspended():
            return list((compute if optimize else dask.compute)(*arrays_of(expression, operands)))

    CASES[expression.__name__] = Case(expression.__name__, suite, run, expression)
    return expression


def benchmark_on(
    operands: Loader, *, small: Loader | None = None, tolerance: float = 1e-8
) -> Callable[[Callable[[Any], Any]], Callable[[Any], Any]]:
    """Registers a benchmark as `benchmark` does, for a function that takes operands of its own.

    Args:
        operands: Returns them in a dict, whose keys become attributes. It is called where the benchmark runs, and is
            not timed. Arrays become persisted Dask arrays, and other values stay as they are.
        small: Returns small operands for the checks, if the first rows and columns of the others will not do.
        tolerance: The largest difference between the sides, over the largest value.
    """
    if not callable(operands) or not (small is None or callable(small)):
        raise TypeError("benchmark_on takes a function that returns the operands, so that they load only when needed")
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 0 and less than 1, not {tolerance!r}")

    def register(expression: Callable[[Any], Any]) -> Callable[[Any], Any]:
        name = benchmark(expression).__name__
        CASES[name] = CASES[name]._replace(source=OperandSource(operands, small), tolerance=tolerance)
        return expression

    return register


def arrays_of(expression: Callable[[Any], Any], operands: Any) -> tuple[Array, ...]:
    result = expression(operands)
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def _expression(function: Callable[[Operands], Array]) -> Callable[[Operands], Array]:
    return benchmark(function, "expressions")


@_expression
def als_loss(d: Operands) -> Array:
    return ((d.X - d.U @ d.V.T) ** 2).sum()


@_expression
def als_gradient(d: Operands) -> Array:
    return (d.U @ d.V.T - d.X) @ d.V


@_expression
def als_masked_gradient(d: Operands) -> Array:
    return ((d.X != 0) * (d.U @ d.V.T - d.X)) @ d.V + REG * d.U


@_expression
def pnmf_update(d: Operands) -> Array:
    return d.U * ((d.X / (d.U @ d.V.T + EPS)) @ d.V) / d.V.sum(axis=0)


@_expression
def pnmf_objective(d: Operands) -> Array:
    WH = d.U @ d.V.T
    # The 1 keeps the logarithm positive: stock Dask fails on chunks whose zeros differ in sign.
    return WH.sum() - (d.X * da.log(WH + 1)).sum()


@_expression
def glm_hessian_product(d: Operands) -> Array:
    return d.X.T @ (d.w * (d.X @ d.v)) + REG * d.v


@_expression
def glm_hessian_first(d: Operands) -> Array:
    return (d.X.T * d.w) @ d.X @ d.v + REG * d.v


@_expression
def mlr_hessian_product(d: Operands) -> Array:
    Q = d.P * (d.X @ d.V)
    return d.X.T @ (Q - d.P * Q.sum(axis=1, keepdims=True))


@_expression
def centred_power_step(d: Operands) -> Array:
    C = d.X - d.X.mean(axis=0)
    return C.T @ (C @ d.V)


def outcome(model: Any, data: tuple[Any, ...]) -> list[Any]:
    """What is compared of a fit: the loss after each iteration, or PCA's singular values."""
    with warnings.catch_warnings():
        for category in (RuntimeWarning, PoorFitWarning):  # a few iterations are not meant to fit well
            warnings.simplefilter("ignore", category)
        model.fit(*data)
    return [model.singular_values_ if hasattr(model, "singular_values_") else model.loss_history_]


def _fit(name: str, typical: Callable[[Operands], Array], steps: int, **parameters: Any) -> None:
    def fit(d: Operands) -> tuple[Any, tuple[Any, ...]]:
        from .. import models

        model = getattr(models, name)(**parameters)
        shared = {"n_components": min(d.rank, *d.X.shape), "max_iter": d.iterations, "random_state": 0}
        model.set_params(**{key: value for key, value in shared.items() if key in model.get_params()})
        if name in ("GLM", "L2SVM", "MLR"):
            return model, (d.features, d.counts if name == "GLM" else d.labels(2 if name == "L2SVM" else 5))
        return model, (asarray(d.X) if name == "Recommender" else d.X,)  # it refuses the third answer's NumPy array

    def run(d: Operands, optimize: bool) -> list[Any]:
        model, data = fit(d)
        return outcome(model.set_params(optimize=optimize), data)

    CASES[name] = Case(name, "fits", run, typical, steps * Operands.iterations, 1e-5, fit)


def _implicit_gradient(d: Operands) -> Array:
    return ((1 + d.X) * (d.U @ d.V.T - (d.X > 0))) @ d.V + REG * d.U


_fit("ALS", als_masked_gradient, 9, tol=0)
_fit("PNMF", pnmf_update, 3, tol=0)
_fit("GLM", glm_hessian_product, 10, tol=0, family="poisson", alpha=1e-4)
_fit("L2SVM", glm_hessian_product, 10, tol=0)
_fit("MLR", mlr_hessian_product, 10, tol=0)
_fit("Recommender", _implicit_gradient, 9, reg=10.0, alpha=10.0)  # a search for these would be a dozen such fits
_fit("PCA", centred_power_step, 20)  # it runs until it converges


def _large_operands() -> dict[str, Any]:
    """Operands whose steps pay for several workers, whatever the size of the shared ones."""
    operands = Operands.generate(Size(200_000, 20_000, 4_000_000, (25_000, 20_000)))
    return {name: getattr(operands, name) for name in ("X", "U", "V", "w", "v")}


def _at_scale(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    name = benchmark_on(_large_operands)(function).__name__
    CASES[name] = CASES[name]._replace(suite="cluster")
    return function


@_at_scale
def als_at_scale(d: Operands) -> tuple[Array, Array]:
    errors = (d.X != 0) * (d.U @ d.V.T - d.X)
    return errors.T @ d.U + REG * d.V, (errors**2).sum()


@_at_scale
def pnmf_at_scale(d: Operands) -> Array:
    return d.V * ((d.X / (d.U @ d.V.T + EPS)).T @ d.U) / d.U.sum(axis=0)


@_at_scale
def glm_at_scale(d: Operands) -> Array:
    return glm_hessian_product(d)
