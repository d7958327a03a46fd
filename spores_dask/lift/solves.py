"""Reads `solve`, `solve_triangular`, `inv` and `cholesky` of small matrices, one at a time or in stacks."""

import numpy as np
from dask.blockwise import Blockwise

from ..ir.nodes import Ref
from ..ir.routines import LARGEST
from .elementwise import arguments
from .expressions import Expressions
from .layers import Layers, Reading, UnsupportedError
from .reductions import reduced
from .roles import call_of

_ROW, _COLUMN = -1, -2
_STACKED = {id(np.linalg.solve): "solve", id(np.linalg.inv): "inv", id(np.linalg.cholesky): "cholesky"}


def read_solve(layers: Layers, name: str) -> Reading | None:
    """Recognises a solve or a Cholesky factor. Dask solves by two substitutions. Its `lu` pivots within blocks only, so
    it is passed over."""
    if name.startswith("cholesky-"):
        reading = _reading(layers, name, "cholesky", (layers.only_dependency(name),))
        axes = (1, 0) if name.startswith("cholesky-upper-") else (0, 1)
        return reading._replace(build=lambda e, refs: reading.build(e, refs).relabel(axes))
    if (last := _substitution(layers, name)) is None:
        return None
    routine, upper, middle = last
    if upper.startswith("lu-u-") and (first := _substitution(layers, middle)) and routine == "solve_upper":
        factors = (upper.replace("lu-u-", f"lu-{part}-") for part in "lp")
        if first[:2] == ("solve_lower", next(factors)) and (side := _unpermuted(layers, first[2], next(factors))):
            return _reading(layers, name, "solve", (layers.only_dependency(upper), side))
    return _reading(layers, name, routine, (upper, middle))


def read_stacked(layers: Layers, name: str) -> Reading | None:
    """Recognises NumPy's own function on blocks that hold whole matrices."""
    layer = layers.layers[name]
    if (routine := _STACKED.get(id(layer.task.func))) is None or layer.task.kwargs:
        return None
    args, result = arguments(layer), layers.describe(name)
    if any(indices is None or len(indices) < 2 for _, indices in args):
        return None
    for n, (arg, indices) in enumerate(args):
        chunks = layers.describe(arg).chunks
        lined_up = indices == tuple(layer.output_indices[-len(chunks) :]) and all(
            sizes in ((1,), made) for sizes, made in zip(chunks[-3::-1], result.chunks[-3::-1], strict=False)
        )
        is_last = n == len(args) - 1
        if not lined_up or max(map(len, chunks[-2:])) > 1 or (is_last and chunks[-2:] != result.chunks[-2:]):
            raise UnsupportedError("its blocks are not stacks of whole matrices")
    return _reading(layers, name, routine, tuple(arg for arg, _ in args))


def _substitution(layers: Layers, name: str) -> tuple[str, str, str] | None:
    """The routine, the triangle and the right side."""
    if not name.startswith("solve-triangular-") or isinstance(layers.layers[name], Blockwise):
        return None
    function, (triangle, side) = layers.first_call(name)  # of a block that waits for no other, if it is the lower
    is_lower = function.__name__ == "_solve_triangular_lower"
    if not is_lower:
        keys = layers.keys(name)
        triangle, side = call_of(layers.layers[name].mapping[keys[-1]])[1] if len(keys) > 1 else (triangle, side)
    return ("solve_lower" if is_lower else "solve_upper"), triangle[0], side[0]


def _unpermuted(layers: Layers, name: str, permutation: str) -> str | None:
    """The name of b in `p.T.dot(b)`."""
    layer = layers.layers[(reduced(layers, name) or (name,))[0]]
    if not isinstance(layer, Blockwise) or not layer.output.startswith("tensordot-"):
        return None
    (left, rows), (right, columns) = arguments(layer)
    left = layers.unchunked(left)
    is_transposed = left.startswith("transpose-") and layers.dependencies[left] == {permutation}
    return right if is_transposed and rows and columns and rows[1] == columns[0] else None


def _reading(layers: Layers, name: str, routine: str, inputs: tuple[str, ...]) -> Reading:
    shape, (matrix, *sides) = layers.describe(name).shape, (layers.describe(source).shape for source in inputs)
    size, rank = matrix[-1], len(shape)
    if not 1 < size == matrix[-2] <= LARGEST or "float" not in layers.describe(name).dtype:
        raise UnsupportedError(f"it is not a square matrix of floats, with 2 to {LARGEST:,} rows")
    first = max(0, rank - 2)  # the result's axis that the unknowns lie along

    def build(e: Expressions, refs: list[Ref]) -> Ref:
        a = refs[0].relabel([*range(rank - len(matrix), rank - 2), _ROW, _COLUMN])
        made = [first]
        if routine == "cholesky":
            b, made = e.const(0), [first, first + 1]
        elif routine == "inv":
            b = e.source("eye", (_ROW, first + 1), (size, size), None)
        else:
            b = refs[1].relabel([_ROW if n == first else n for n in range(rank - len(sides[0]), rank)])
        core = [e.positions(label, size) for label in (_ROW, _COLUMN, *made)]
        return e.make("lapack", (a, b, *core), (_ROW, _COLUMN), "solve" if routine == "inv" else routine)

    return Reading(inputs, build, sums=True)
