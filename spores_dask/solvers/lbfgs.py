"""L-BFGS."""

from collections.abc import Iterator

import numpy as np

from .line_search import search_line
from .objectives import Objective, Point

_PAIRS = 10  # of steps and changes of the gradient, that are remembered


def lbfgs(objective: Objective, point: Point) -> Iterator[Point]:
    """The points of the iterations, until no step lowers the loss.

    The two loops run on inner products, so an iteration makes few calls. The last vector is the gradient.
    """
    vectors, products = [point.gradient] * (2 * _PAIRS + 1), np.zeros((2 * _PAIRS + 1,) * 2)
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
        if (found := search_line(objective, point, objective.combined(list(weights), vectors))) is point:
            return
        yield found
        at = pairs.pop(0) if len(pairs) == _PAIRS else min(set(range(0, 2 * _PAIRS, 2)) - set(pairs))
        vectors[at] = found.parameters - point.parameters
        vectors[at + 1] = found.gradient - point.gradient
        vectors[-1], point = found.gradient, found
        for row in (at, at + 1, -1):
            products[row] = products[:, row] = objective.dots(vectors, vectors[row])
        pairs += [at] * bool(products[at, at + 1] > 0)
