"""What is measured: textbook expressions and whole fits. To add one, decorate a function of the operands."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import dask
import dask.array as da
from dask.array.core import Array

from ..api.compute import compute
from ..api.enabled import enabled
from ..config import suspended
from ..exceptions import PoorFitWarning
from ..io.arrays import asarray
from .data import Operands, Size
from .own import Loader, OperandSource

EPS, REG = 1e-8, 0.1
Benchmark = TypeVar("Benchmark", bound=Callable[..., Any])


class Case(NamedTuple):
    name: str
    suite: str
    run: Callable[[Any, bool], list[Any]]  # gives the computed results, with the optimizer on or off
    expression: Callable[[Any], Any]  # its own function, or a fit's typical step
    tolerance: float = 1e-8
    fit: Callable[[Operands], tuple[Any, tuple[Any, ...]]] | None = None  # a fit's estimator, and its arguments
    source: OperandSource | None = None  # of its own operands, if it does not take the shared ones


CASES: dict[str, Case] = {}
_registered: list[str] = []  # every name, as often as it was given


def benchmark(expression: Benchmark, suite: str = "custom", *, name: str | None = None) -> Benchmark:
    """Registers a callable, which takes the shared operands or no argument. Whatever it returns is computed."""
    _register(expression, suite, name)
    return expression


def benchmark_on(
    operands: Loader, *, small: Loader | None = None, tolerance: float = 1e-8, name: str | None = None
) -> Callable[[Benchmark], Benchmark]:
    """Registers a benchmark as `benchmark` does, for a callable that takes operands of its own.

    Args:
        operands: Returns them in a dict, whose keys become attributes. It is called where the benchmark runs, and is
            not timed. Arrays become persisted Dask arrays, Dask's data frames are persisted, and other values stay as
            they are.
        small: Returns small operands for the checks, if the first rows and columns of the others will not do.
        tolerance: The largest difference between the sides, over the largest value.
        name: The benchmark's name, if it is not to have the callable's.
    """
    if not callable(operands) or not (small is None or callable(small)):
        raise TypeError("benchmark_on takes a function that returns the operands, so that they load only when needed")
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 0 and less than 1, not {tolerance!r}")

    def register(expression: Benchmark) -> Benchmark:
        case = _register(expression, "custom", name)
        CASES[case.name] = case._replace(source=OperandSource(operands, small), tolerance=tolerance)
        return expression

    return register


def _register(function: Callable[..., Any], suite: str, name: str | None) -> Case:
    if not callable(function):
        raise TypeError(f"A benchmark has to be callable, and this {type(function).__name__} is not")
    named = getattr(function, "func", function)  # which a `functools.partial` wraps
    name = name or str(getattr(named, "__name__", type(named).__name__))
    takes_operands = _takes_an_argument(function)

    def expression(operands: Any) -> Any:
        return function(operands) if takes_operands else function()

    def run(operands: Any, optimize: bool) -> list[Any]:
        if optimize:
            with enabled():
                return list(compute(*arrays_of(expression, operands)))
        with dask.config.set({"spores.optimize": False}), suspended():
            return list(dask.compute(*arrays_of(expression, operands)))

    _registered.append(name)
    CASES[name] = Case(name, suite, run, expression, source=None if takes_operands else OperandSource(dict))
    return CASES[name]


@contextmanager
def distinct_names() -> Iterator[None]:
    """Raises if the block registers a name twice, since only the last of those benchmarks would run."""
    start = len(_registered)
    yield
    if repeated := [name for name, count in Counter(_registered[start:]).items() if count > 1]:
        raise ValueError(f"Several benchmarks are called {repeated[0]!r}. Give each its own name, with `name=`.")


def _takes_an_argument(function: Callable[..., Any]) -> bool:
    """Whether a call needs an argument, or takes any number of them."""
    return any(
        parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD
        for parameter in inspect.signature(function).parameters.values()
    )


def arrays_of(expression: Callable[[Any], Any], operands: Any) -> tuple[Array, ...]:
    result = expression(operands)
    if isinstance(result, Iterator):  # Dask would run through it, and the states of `iterate` never end
        raise TypeError("An iterator cannot be compared. Return the items of it that the benchmark is to compute.")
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


def _fit(name: str, typical: Callable[[Operands], Array], **parameters: Any) -> None:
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

    CASES[name] = Case(name, "fits", run, typical, 1e-5, fit)


def _implicit_gradient(d: Operands) -> Array:
    return ((1 + d.X) * (d.U @ d.V.T - (d.X > 0))) @ d.V + REG * d.U


_fit("ALS", als_masked_gradient, tol=0)
_fit("PNMF", pnmf_update, tol=0)
_fit("GLM", glm_hessian_product, tol=0, family="poisson", alpha=1e-4)
_fit("L2SVM", glm_hessian_product, tol=0)
_fit("MLR", mlr_hessian_product, tol=0)
# A search for reg and alpha would be a dozen such fits. In float32 the sides would differ by more than the tolerance.
_fit("Recommender", _implicit_gradient, reg=10.0, alpha=10.0, dtype="float64")
_fit("PCA", centred_power_step)  # it runs until it converges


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


BUILT_IN = tuple(dict.fromkeys(case.suite for case in CASES.values()))  # the suites of this file
