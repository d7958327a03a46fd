"""L-BFGS."""

from collections.abc import Iterator

import numpy as np

from ..execute.remote.arrays import read
from .line_search import search_line
from .objectives import Objective, Point

_PAIRS = 10  # of steps and changes of the gradient, that are remembered


def lbfgs(objective: Objective, point: Point) -> Iterator[Point]:
    """The points of the iterations, until no step lowers the loss.

    The two loops run on inner products, so an iteration makes few calls. The last vector is the gradient.
    """
    vectors, products = [*[None] * (2 * _PAIRS), point.gradient], np.zeros((2 * _PAIRS + 1,) * 2)
    pairs, products[-1, -1] = list[int](), point.norm**2  # a step's place; its change of the gradient has the next
    while True:
        weights, shares = -np.eye(len(vectors))[-1], {}
        for at in reversed(pairs):
            shares[at] = products[at] @ weights / products[at, at + 1]
            weights[at + 1] -= shares[at]
        weights *= (
            products[pairs[-1], pairs[-1] + 1] / products[pairs[-1] + 1, pairs[-1] + 1] if pairs else 1 / point.norm
        )
        for at in pairs:
            weights[at] += shares[at] - products[at + 1] @ weights / products[at, at + 1]
        direction = weights[-1] * vectors[-1]
        for at in _places(pairs):
            direction = direction + weights[at] * vectors[at]
        if (found := search_line(objective, point, direction)) is point:
            return
        yield found
        at = pairs.pop(0) if len(pairs) == _PAIRS else min(set(range(0, 2 * _PAIRS, 2)) - set(pairs))
        vectors[at] = found.parameters - point.parameters
        vectors[at + 1] = found.gradient - point.gradient
        vectors[-1], point = found.gradient, found
        rows, columns = (at, at + 1, -1), [*_places([*pairs, at]), -1]
        dots = read(*(objective.dot(vectors[row], vectors[column]) for row in rows for column in columns))
        products[np.ix_(rows, columns)] = np.reshape(dots, (len(rows), -1))
        products[np.ix_(columns, rows)] = products[np.ix_(rows, columns)].T
        pairs += [at] * bool(products[at, at + 1] > 0)


def _places(pairs: list[int]) -> list[int]:
    return [place for at in sorted(pairs) for place in (at, at + 1)]
