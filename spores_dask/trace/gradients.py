"""`grad` and `value_and_grad`: they run a loss on marked arguments, and add layers that the lifter derives."""

import functools
import numbers
import uuid
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array
from dask.core import flatten as all_keys
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task

from ..compat.array_patches import assigning
from ..compat.dask_internals import Alias, check_back_end, declaration, make_array, meta_of, redeclare, snapshot
from ..config import require_optimizer, suspended
from ..execute.placeholders import ValueNeededError, without_values
from ..io.arrays import asarray, empty_meta
from ..ir.marks import GRADIENT, VARIABLE, has_variables, unplanned
from ..lift.chunk_types import stock_chunk_type, stock_fill_value
from ..lift.layers import Layers, is_sparse_type
from ..lift.lifting import lift
from ..lift.statistics import Guesses
from ..runtime.chunks import is_sparse
from .arguments import is_array
from .checks import checked, objection_error
from .numpy.agreement import kind_of
from .numpy.arrays import Tracer
from .numpy.operations import allow_spellings, around_tables, is_labelled, is_pandas, running, standing_for
from .numpy.scalars import Number, as_array
from .numpy.substitutes import call_substituted
from .recording import Recording
from .tracing import is_tracing
from .trees import Structure, fixed_parts, flatten, mapped, paths, unflatten


def assigned(array: Array, key: Any, value: Any) -> Array | None:
    """The array after an assignment that Dask has accepted, or None if that is to stay as it is."""
    parts = list(key) if type(key) is tuple else [key]
    if not (isinstance(value, Array) and has_variables(value.dask.layers)) or any(isinstance(p, Array) for p in parts):
        return None
    at = next((n for n, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[at : at + 1] = [slice(None)] * (array.ndim - len(parts) + (at < len(parts)))
    if len(parts) != array.ndim or any(part is None or np.ndim(part) > 1 for part in parts):
        return None
    places = [np.arange(size)[part] for size, part in zip(array.shape, parts, strict=True)]
    kept = [len(place) for place in places if place.ndim]
    if 0 in kept:
        return array
    value = da.broadcast_to(value[(0,) * (value.ndim - len(kept))], kept).astype(array.dtype)
    value, chosen = value[tuple(slice(None) if place.ndim else None for place in places)], da.ones((), dtype=bool)
    for axis, (place, size) in enumerate(zip(places, array.shape, strict=True)):
        sources = np.full(size, -1)
        sources[place] = np.arange(place.size) if place.ndim else 0
        if place.size > 1 and not np.array_equal(sources, np.arange(size)):
            value = da.take(value, np.maximum(sources, 0), axis)
        if (sources < 0).any():
            chosen = (
                chosen & da.from_array(sources >= 0, (array.chunks[axis],))[(..., *[None] * (array.ndim - 1 - axis))]
            )
    return da.where(chosen, value, array)


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar `f`, as lazy Dask arrays in the structure of its argument.

    Args:
        f: Array algebra that returns one float.
        argnums: The position of the argument, or a tuple of them, which gives a tuple of gradients. An argument is an
            array of floats or a float, or tuples, lists and dicts of them. By a sparse one, the gradient is taken at
            its stored entries.
        has_aux: `f` returns a pair of the loss and anything else, and the result is a pair of the gradient and that.
    """
    both = value_and_grad(f, argnums, has_aux)

    @functools.wraps(f)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Makes a function that gives `f`'s result and its gradient, and is otherwise as `grad`'s. Computed together, they
    share work."""
    if not callable(f):
        raise TypeError(f"A gradient is taken of a callable, not of {type(f).__name__}")
    positions = tuple(argnums) if isinstance(argnums, tuple | list) else (argnums,)
    if not positions or not all(isinstance(at, numbers.Integral) and not isinstance(at, bool) for at in positions):
        raise TypeError(f"argnums must be an integer or a tuple of integers, not {argnums!r}")

    @functools.wraps(f)
    def both(*args: Any, **kwargs: Any) -> Any:
        require_optimizer("A gradient")
        value, gradients = _derived(f, _checked(positions, len(args)), has_aux, args, kwargs)
        return value, gradients if isinstance(argnums, tuple | list) else gradients[0]

    return both


def parameters(tree: Any, called: str) -> tuple[list[Array], Structure]:
    """A tree's arrays and numbers, as Dask arrays of floats."""
    leaves, structure = leaves_of(tree)
    if strangers := [part for part in fixed_parts(structure) if part is not None and not isinstance(part, type)]:
        raise TypeError(f"Cannot differentiate by {called}: {type(strangers[0]).__name__} is no array or number")
    arrays = [
        as_array(leaf) if type(leaf) is Number else leaf.to_numpy() if is_pandas(leaf) else leaf for leaf in leaves
    ]
    arrays = [asarray(snapshot(array) if isinstance(array, Array) else array) for array in arrays]
    for array, path in zip(arrays, paths(structure), strict=True):
        if array.dtype not in (np.float32, np.float64):
            kind = "an integer or boolean" if array.dtype.kind in "biu" else "not a float32 or float64"
            raise TypeError(
                f"Cannot differentiate by {called}{path}, which is {kind} ({array.dtype}). Make it a float."
            )
        if not array.size > 0:
            raise ValueError(f"Cannot differentiate by {called}{path}, whose shape {array.shape} is empty or unknown")
    return arrays, structure


def in_place_of(given: Any, array: Array) -> Array:
    """The array as the running loss is to see it: with the meaning that NumPy, SciPy or pandas has for `given`."""
    if is_pandas(given) or is_labelled(given):
        return _tables().labelled_like(given, array)
    return standing_for(np.float64 if _is_number(given) else kind_of(given), array)


def leaves_of(tree: Any) -> tuple[list[Any], Structure]:
    return flatten(tree, lambda value: _is_number(value) or is_array(value) or is_pandas(value), shares=False)


def _is_number(value: Any) -> bool:
    return type(value) is Number or isinstance(value, numbers.Number | np.generic)


def _checked(positions: Sequence[Any], count: int) -> list[int]:
    if outside := [at for at in positions if not -count <= at < count]:
        raise TypeError(f"argnums names argument {outside[0]}, but the call has {count} positional arguments")
    if len({at % count for at in positions}) < len(positions):
        raise ValueError(f"argnums names an argument twice: {tuple(positions)}")
    return [int(at % count) for at in positions]


def _derived(f: Callable[..., Any], positions: list[int], has_aux: bool, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The result of `f` and its gradients. While `f` runs, the variables have no values, so that it cannot compute one
    and hide it from the derivative."""
    check_back_end()
    allow_spellings()
    given = {at: parameters(args[at], f"argument {at}") for at in positions}
    variables = {at: [_variable(array) for array in arrays] for at, (arrays, _) in given.items()}
    recording = Recording(0, is_derived=True, around=functools.partial(around_tables, _tables))

    def argument(at: int) -> Any:
        if at not in given:
            return mapped(_as_constant, args[at])
        return unflatten(given[at][1], list(map(in_place_of, leaves_of(args[at])[0], variables[at])))

    tokens = is_tracing.set(True), assigning.set(assigned), running.set(recording)
    try:
        with suspended(), without_values(variable.name for at in given for variable in variables[at]):
            result = call_substituted(f, *map(argument, range(len(args))), **mapped(_as_constant, kwargs))
    except Exception as error:
        if recording.objection() and isinstance(error, AttributeError):
            raise objection_error("The loss", recording.objection()) from error
        raise
    finally:
        is_tracing.reset(tokens[0])
        assigning.reset(tokens[1])
        running.reset(tokens[2])
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("With has_aux, the function has to return a pair: the loss, and anything else")
    sources = HighLevelGraph.merge(
        *(_aliased(*pair) for at in given for pair in zip(variables[at], given[at][0], strict=True))
    )
    loss = _with_values(_as_loss(result[0] if has_aux else result), sources)
    _check_layers(loss, sources)
    loss = make_array(checked(loss.dask, recording, "The loss"), loss.name, loss.chunks, meta_of(loss))
    # A higher derivative is often zero, and no cause for a warning.
    is_first = not any(name.startswith(GRADIENT) and name not in sources.layers for name in loss.dask.layers)
    gradients = {
        at: [
            _gradient(loss, variable, f"argument {at}{path}" * is_first)
            for variable, path in zip(variables[at], paths(given[at][1]), strict=True)
        ]
        for at in given
    }
    if not is_tracing.get() and (arrays := [array for leaves in gradients.values() for array in leaves]):
        lift(
            HighLevelGraph.merge(*(array.dask for array in arrays)), [array.name for array in arrays], (), {}, Guesses()
        )
    aux = (
        mapped(lambda leaf: _with_values(leaf, sources) if isinstance(leaf, Array) else leaf, result[1])
        if has_aux
        else ()
    )
    return (loss, aux) if has_aux else loss, tuple(unflatten(given[at][1], gradients[at]) for at in given)


def _tables() -> ModuleType:
    """The module `tables`, imported late. It imports pandas, which a loss without pandas' objects need not wait for."""
    from .numpy import tables

    return tables


def _as_constant(value: Any) -> Any:
    """An argument that does not vary, in a form that works with Dask arrays. SciPy and pandas would take a Dask array
    for an object, or compute it."""
    if type(value) is np.matrix:
        return in_place_of(value, asarray(np.asarray(value)))
    if is_sparse(meta_of(value) if isinstance(value, Array) else value):
        return in_place_of(value, asarray(snapshot(value) if isinstance(value, Array) else value))
    if isinstance(value, Tracer) or type(value) is Array:
        return in_place_of(value, value)
    return value


def _check_layers(loss: Array, sources: HighLevelGraph) -> None:
    for name, layer in loss.dask.layers.items():
        is_new = isinstance(layer, MaterializedLayer) and name not in sources.layers and not name.startswith(VARIABLE)
        if is_new and _holds_variable(layer.mapping):
            raise TypeError(
                "Cannot differentiate through `delayed` or `dask.optimize`, which `svd` and matrix norms use too"
            )


def _holds_variable(task: Any) -> bool:
    """Whether a task holds a variable. Dask's own optimization copies tasks, and loses what their layer depends on."""
    if isinstance(task, Task):
        return task.func is _without_value or _holds_variable(task.args)
    parts = task.values() if isinstance(task, dict) else task if isinstance(task, tuple | list) else ()
    return any(map(_holds_variable, parts))


def _without_value(name: str) -> None:
    raise ValueNeededError(
        "The loss needs the value of an argument that it is differentiated by, as `if`, `float()`, `.compute()` and "
        "functions that Dask lacks do. Write that step in array algebra, with `where` for a branch. SciPy's "
        "`logsumexp` and `softmax`, and pandas' objects, work where they are arguments, or variables of a function "
        "that the loss calls by its name. A SciPy matrix has to be an argument.",
        name,
    )


def _as_loss(value: Any) -> Array:
    if not (_is_number(value) or is_array(value)):
        hint = " To return more than the loss, pass has_aux=True." * isinstance(value, tuple | list)
        raise TypeError(f"A gradient needs a scalar loss, but the function returned {type(value).__name__}.{hint}")
    value = as_array(value) if type(value) is Number else value
    loss = snapshot(value) if isinstance(value, Array) else asarray(value)
    if loss.shape:
        raise TypeError(f"A gradient needs a scalar loss, but the function returned shape {loss.shape}. Sum it.")
    if loss.dtype.kind != "f":
        raise TypeError(f"A gradient needs a loss that is a float, but the function returned {loss.dtype}")
    return loss


def has_pattern(array: Array) -> bool:
    """Whether the array is really sparse, and filled with zero. Dask declares many a dense array as sparse."""
    redeclare(array)
    layers = Layers(array.dask)
    return (
        array.size > 1
        and is_sparse_type(stock_chunk_type(layers, array.name))
        and not stock_fill_value(layers, array.name)
    )


def _variable(array: Array) -> Array:
    meta = empty_meta(array.ndim, array.dtype, has_pattern(array))
    name = f"{VARIABLE}{uuid.uuid4().hex}"
    keys = [(name, *key[1:]) for key in all_keys(array.__dask_keys__())]
    graph = HighLevelGraph({name: {key: Task(key, _without_value, name) for key in keys}}, {name: set()})
    return make_array(graph, name, array.chunks, meta)


def _aliased(variable: Array, source: Array) -> HighLevelGraph:
    tasks = {key: Alias(key, (source.name, *key[1:])) for key in all_keys(variable.__dask_keys__())}
    layer = MaterializedLayer(tasks, None, declaration(variable.dask.layers[variable.name]))
    return HighLevelGraph.from_collections(variable.name, layer, [source])


def _with_values(array: Array, sources: HighLevelGraph) -> Array:
    graph = HighLevelGraph.merge(array.dask, sources)
    return make_array(graph, array.name, array.chunks, meta_of(array))


def _gradient(loss: Array, variable: Array, called: str) -> Array:
    name = f"{GRADIENT}{uuid.uuid4().hex}"
    keys = [(name, *key[1:]) for key in all_keys(variable.__dask_keys__())]
    layer = MaterializedLayer({key: Task(key, unplanned, loss.name, variable.name, called) for key in keys})
    graph = HighLevelGraph(
        {**loss.dask.layers, name: layer}, {**loss.dask.dependencies, name: {loss.name, variable.name}}
    )
    return make_array(graph, name, variable.chunks, meta_of(variable))
