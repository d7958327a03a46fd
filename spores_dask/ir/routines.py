"""What LAPACK does to small dense matrices: the routines of the operator "lapack".

Its operands are the matrix, a right side, and the positions along each *core* label: the matrix's rows and columns,
which it sums over, then the result's one or two. So any pass may renumber the labels. All others are batches.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

LARGEST = 1024  # rows. Each slab of right sides factorizes the matrix again.


class Routine(NamedTuple):
    run: Callable[[np.ndarray, np.ndarray], np.ndarray]  # on stacks of matrices, whose right sides are columns
    stand_in: str = "times"  # of the same shape, for a corner of the data, which may be singular


ROUTINES = {
    "solve": Routine(np.linalg.solve),
    "solve_lower": Routine(lambda a, b: np.linalg.solve(np.tril(a)[..., ::-1, ::-1], b[..., ::-1, :])[..., ::-1, :]),
    "solve_upper": Routine(lambda a, b: np.linalg.solve(np.triu(a), b)),
    "times": Routine(np.matmul),
    "cholesky": Routine(lambda a, _: np.linalg.cholesky(a), "same"),
    "same": Routine(lambda a, _: a, "same"),
}


def run_routine(name: str, operands: Sequence[np.ndarray], core: Sequence[int]) -> np.ndarray:
    """Runs a LAPACK routine. Each operand has an axis for each label, and so has the result. `core` lists the core
    labels."""
    (row, column, *made), (a, b, *positions) = core, operands
    size, rank = positions[0].size, a.ndim
    others = [label for label in range(rank) if label not in core]
    # Labels that only the right side has are its columns, and share one factorization.
    shared = [label for label in others if a.shape[label] > 1]
    columns = [label for label in others if label not in shared]
    a = a.transpose(*shared, row, column, *columns, *made).astype(float, copy=False)
    a = np.broadcast_to(a.reshape(a.shape[: len(shared) + 2]), (*a.shape[: len(shared)], size, size))
    b = b.transpose(*shared, row, *columns, column, *made).astype(float, copy=False)
    widths = b.shape[len(shared) + 1 : len(others) + 1]
    b = np.broadcast_to(b.reshape(*b.shape[: len(shared) + 1], -1), (*a.shape[:-1], int(np.prod(widths))))
    result = ROUTINES[name].run(a, b)
    for axis, wanted in enumerate(positions[2:], len(shared)):
        result = result if np.array_equal(wanted.ravel(), np.arange(size)) else result.take(wanted.ravel(), axis)
    result = result.reshape(*result.shape[: len(shared) + len(made)], *widths, 1, 1)
    return result.transpose(np.argsort([*shared, *made, *columns, row, column]))
