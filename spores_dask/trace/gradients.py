"""`grad` and `value_and_grad`: they run a loss on marked arguments, and add layers that the lifter derives."""

import functools
import math
import numbers
import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.core import flatten as all_keys
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task

from ..compat.array_patches import assigning
from ..compat.dask_internals import Alias, check_back_end, declaration, make_array, meta_of, redeclare, snapshot
from ..config import require_optimizer, suspended
from ..exceptions import TracingError
from ..execute.placeholders import CAUGHT, ValueNeededError, without_values
from ..io.arrays import asarray, empty_meta
from ..ir.marks import GRADIENT, VARIABLE, unplanned
from ..lift.chunk_types import stock_chunk_type, stock_fill_value
from ..lift.layers import Layers, is_sparse_type
from ..lift.lifting import lift
from ..lift.statistics import Guesses
from ..runtime.chunks import is_sparse
from . import hooks, tables
from .arguments import is_array
from .assignments import assigned
from .checks import guarded
from .decorator import home_of
from .forcing import NEEDS_VALUE, handed
from .keys import Slot
from .lazy import Lazy, applied, is_remote, lazy_for, lazy_of, node_of, real, waiting_for
from .operations import Operation
from .programs import Programs, as_dask
from .specs import ARRAY_KINDS, Spec, in_usual_form, placeholder_for, spec, spec_of
from .tape import Cell, Node, Tape, current_tape, paused, pending
from .trees import Structure, fixed_parts, flatten, mapped, paths, unflatten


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


def parameters(tree: Any, called: str) -> tuple[list[Any], Structure]:
    """A tree's arrays and numbers, as arrays of floats."""
    leaves, structure = leaves_of(tree)
    if strangers := [part for part in fixed_parts(structure) if part is not None and not isinstance(part, type)]:
        raise TypeError(f"Cannot differentiate by {called}: {type(strangers[0]).__name__} is no array or number")
    arrays = list(map(_as_array, leaves))
    for array, path in zip(arrays, paths(structure), strict=True):
        if array.dtype not in (np.float32, np.float64):
            kind = "an integer or boolean" if array.dtype.kind in "biu" else "not a float32 or float64"
            raise TypeError(
                f"Cannot differentiate by {called}{path}, which is {kind} ({array.dtype}). Make it a float."
            )
        if not math.prod(array.shape) > 0:
            raise ValueError(f"Cannot differentiate by {called}{path}, whose shape {array.shape} is empty or unknown")
    return arrays, structure


def _as_array(leaf: Any) -> Any:
    if tables.is_table(leaf):
        return leaf.to_numpy()
    if type(leaf) is Lazy or spec_of(leaf := in_usual_form(leaf)):
        return leaf
    return np.asarray(leaf)[()] if isinstance(leaf, numbers.Number) else asarray(leaf)


def in_place_of(given: Any, array: Any, has_its_values: bool = False) -> Any:
    """A lazy or a Dask array as the running loss is to see it, with the meaning that its library has for `given`."""
    tape, like = current_tape(), _as_array(given)
    assert tape is not None
    kind = like._cell.spec.kind if type(like) is Lazy else spec_of(like).kind if spec_of(like) else Array  # type: ignore[union-attr]
    if kind is Array:
        return applied(asarray, (array,))
    kind = array.dtype.type if issubclass(kind, np.generic) else kind
    known = spec(kind, array.shape, array.dtype, "C", None)
    made = lazy_of(Cell(tape, known, node_of(tape, array), given if has_its_values else None))
    return tables.Labelled(made, given.axes) if tables.is_table(given) else made


def leaves_of(tree: Any) -> tuple[list[Any], Structure]:
    return flatten(tree, lambda x: type(x) is Lazy or _is_number(x) or is_array(x) or tables.is_table(x))


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number | np.generic)


def _checked(positions: Sequence[Any], count: int) -> list[int]:
    if outside := [at for at in positions if not -count <= at < count]:
        raise TypeError(f"argnums names argument {outside[0]}, but the call has {count} positional arguments")
    if len({at % count for at in positions}) < len(positions):
        raise ValueError(f"argnums names an argument twice: {tuple(positions)}")
    return [int(at % count) for at in positions]


def _derived(f: Callable[..., Any], positions: list[int], has_aux: bool, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The result of `f` and its gradients: lazy arrays within a traced function, and otherwise Dask arrays."""
    check_back_end()
    hooks.install()
    outer = current_tape()
    tape = outer or Tape(Programs(), home_of(f), on_dask=True)
    with nullcontext() if outer else tape.run():
        given = {at: parameters(args[at], f"argument {at}") for at in positions}
        variables = {at: [_variable_node(tape, array) for array in arrays] for at, (arrays, _) in given.items()}
        nodes = [node for at in given for node in variables[at]]
        called = [f"argument {at}{path}" for at in given for path in paths(given[at][1])]

        def argument(at: int) -> Any:
            if at not in given:
                return mapped(functools.partial(_as_constant, tape), args[at])
            lazies = (waiting_for(tape, node) for node in variables[at])
            return unflatten(given[at][1], list(map(in_place_of, leaves_of(args[at])[0], lazies)))

        def run() -> tuple[Any, Any]:
            result = f(*map(argument, range(len(args))), **mapped(functools.partial(_as_constant, tape), kwargs))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("With has_aux, the function has to return a pair: the loss, and anything else")
            loss, aux = (_as_loss(result[0]), result[1]) if has_aux else (_as_loss(result), ())
            if outer and all(node.array is None for node in nodes):
                return _on_tape(tape, loss, nodes, called), aux
            return _on_dask(tape, loss, nodes, called, aux, outer is not None)

        (loss, *gradients), aux = _with_variables(tape, nodes, run)
    found = iter(gradients)
    trees = tuple(unflatten(given[at][1], [next(found) for _ in variables[at]]) for at in given)
    return (loss, aux) if has_aux else loss, trees


def _with_variables(tape: Tape, nodes: list[Node], run: Callable[[], Any]) -> Any:
    """Runs a loss, during which its variables have no values."""
    names = [f"{VARIABLE}{os.urandom(16).hex()}" for _ in nodes]
    before, token = (tape.on_dask, tape.least_cells, tape.variables), assigning.set(assigned)
    tape.on_dask, tape.least_cells, tape.has_broken_gradient = True, 0, False
    tape.variables = tape.variables | {
        x: functools.partial(_variable, name) for x, name in zip(nodes, names, strict=True)
    }
    try:
        with suspended(), without_values(names):
            found = run()
    except ValueError as error:  # which NumPy makes of any error, where a cell of its own array is assigned to
        if isinstance(error.__cause__, TracingError):
            raise error.__cause__ from None
        raise
    finally:
        tape.on_dask, tape.least_cells, tape.variables = before
        assigning.reset(token)
    if tape.has_broken_gradient:
        raise TracingError(CAUGHT)
    return found


def _on_tape(tape: Tape, loss: Lazy, variables: list[Node], called: list[str]) -> list[Any]:
    """The loss and its gradients, as operations that are put off like any other."""
    node = loss._cell.node
    pairs = zip(variables, called, strict=True)
    return [loss, *(waiting_for(tape, pending(_deriving(node.spec, x.spec, name), [node, x])) for x, name in pairs)]


def _on_dask(tape: Tape, lazy: Lazy, nodes: list[Node], called: list[str], aux: Any, is_nested: bool) -> Any:
    """The loss and its gradients, and `aux`, from Dask arrays."""
    variables = [handed(Cell(tape, node.spec, node)) for node in nodes]
    with paused():
        pairs = zip(variables, nodes, strict=True)
        sources = HighLevelGraph.merge(*(_aliased(x, asarray(as_dask(node.operands[0]))) for x, node in pairs))
        loss = _with_values(handed(lazy._cell), sources)
        _check_layers(loss, sources)
        loss = make_array(guarded(loss.dask), loss.name, loss.chunks, meta_of(loss))
        gradients = [_gradient(loss, _with_values(x, sources), name) for x, name in zip(variables, called, strict=True)]
        if gradients and not is_nested:
            graph = HighLevelGraph.merge(*(array.dask for array in gradients))
            lift(graph, [array.name for array in gradients], (), {}, Guesses())

    def with_values(leaf: Any) -> Any:
        leaf = leaf.values if type(leaf) is tables.Labelled else leaf
        if type(leaf) is Lazy:
            leaf = handed(leaf._cell) if is_remote(leaf) else leaf if is_nested else real(leaf)
        if type(leaf) is not Array:
            return leaf
        return lazy_for(tape, _with_values(leaf, sources)) if is_nested else _with_values(leaf, sources)

    return [lazy_for(tape, array) if is_nested else array for array in (loss, *gradients)], mapped(with_values, aux)


def _variable_node(tape: Tape, array: Any) -> Node:
    source = node_of(tape, array)
    assert source is not None
    return pending(_marking(source.spec), [source])


@functools.lru_cache(maxsize=1024)
def _marking(source: Spec) -> Operation:
    """The operation that makes an array a variable."""
    result = spec_of(_marked(placeholder_for(source)))
    return Operation(_marked, None, (Slot(0),), {}, (source,), result, _marked)


@functools.lru_cache(maxsize=1024)
def _deriving(loss: Spec, variable: Spec, called: str) -> Operation:
    return Operation(_gradient, called, (Slot(0), Slot(1), called), {}, (loss, variable), variable, _gradient)


def _marked(source: Array) -> Array:
    with paused():
        source = asarray(snapshot(source))
    variable = _variable(f"{VARIABLE}{uuid.uuid4().hex}", source)
    return _with_values(variable, _aliased(variable, source))


def _as_constant(tape: Tape, value: Any) -> Any:
    """An argument that does not vary. Positions stay NumPy's, which lets a plan count on them."""
    if type(value) is Lazy or not is_array(value) or (type(value) is np.ndarray and value.dtype.kind != "f"):
        return value
    value = in_usual_form(value)
    if is_sparse(meta_of(value) if type(value) is Array else value) and type(value) not in ARRAY_KINDS - {Array}:
        value = asarray(snapshot(value) if type(value) is Array else value)
    tape.expose(value)
    return lazy_for(tape, value)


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
    raise ValueNeededError(NEEDS_VALUE, name)


def _as_loss(value: Any) -> Any:
    value = value.values if type(value) is tables.Labelled else value
    if not (type(value) is Lazy or _is_number(value) or is_array(value)):
        hint = " To return more than the loss, pass has_aux=True." * isinstance(value, tuple | list)
        raise TypeError(f"A gradient needs a scalar loss, but the function returned {type(value).__name__}.{hint}")
    loss = applied(asarray, (value if type(value) is Lazy else asarray(value),))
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


def _variable(name: str, array: Array) -> Array:
    """An array like this one, without values."""
    array = asarray(array)
    meta = empty_meta(array.ndim, array.dtype, has_pattern(array))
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
    # A higher derivative is often zero, and no cause for a warning.
    if any(name.startswith(GRADIENT) and name not in variable.dask.layers for name in loss.dask.layers):
        called = ""
    name, graph = f"{GRADIENT}{uuid.uuid4().hex}", HighLevelGraph.merge(variable.dask, loss.dask)
    keys = [(name, *key[1:]) for key in all_keys(variable.__dask_keys__())]
    layer = MaterializedLayer({key: Task(key, unplanned, loss.name, variable.name, called) for key in keys})
    graph = HighLevelGraph({**graph.layers, name: layer}, {**graph.dependencies, name: {loss.name, variable.name}})
    return make_array(graph, name, variable.chunks, meta_of(variable))
