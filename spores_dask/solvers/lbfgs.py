"""L-BFGS."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .cg import quotient
from .line_search import search_line
from .objectives import Objective, Point

_PAIRS = 10  # of steps and changes of the gradient, that are remembered


class Memory:
    """The last steps, and the changes of the gradient along them, which stand in for the inverse of the Hessian.

    Nothing here branches on a value, so on a cluster a step and its trial take one graph. The inner products of each
    loop are independent of each other, so they take one exchange.
    """

    def __init__(self, most: int, scale: float = 1.0, vectors: Sequence[Any] = ()) -> None:
        """The vectors are steps and changes in turn, as `arrays` has them after the scale."""
        self._most, self._order = most, list[int]()  # the pairs' places, from the oldest
        self._steps: Any = []  # by their places. In this process they are the rows of one array.
        self._changes: Any = []
        self._products: list[Any] = [None] * most  # for each change, with the steps up to its own
        self._inverses: list[Any] = [None] * most  # of each pair's own product, or 0 if it is not positive
        self._scale: Any = scale
        for step, change in zip(vectors[::2], vectors[1::2], strict=True):
            self._keep(step, change)

    def step(self, gradient: Any, precondition: Callable[[Any], Any]) -> Any:
        order, products = self._order, self._products
        if not order:
            return precondition(gradient) * -self._scale
        steps, changes = self._steps[: len(order)], self._changes[: len(order)]
        shares, inverses = _dots(steps, gradient), self._inverses
        for n, at in reversed(list(enumerate(order))):
            shares[at] = (shares[at] - sum(shares[i] * products[i][at] for i in order[n + 1 :])) * inverses[at]
        step = precondition(_added(gradient, [-share for share in shares], changes)) * -self._scale
        weights = _dots(changes, step)
        for n, at in enumerate(order):
            weights[at] = (
                -shares[at] - (weights[at] + sum(weights[i] * products[at][i] for i in order[:n])) * inverses[at]
            )
        return _added(step, weights, steps)

    def with_pair(self, step: Any, change: Any, size: Callable[[Any], Any]) -> "Memory":
        """The next memory. In this process it takes over this one's arrays. `size` is a vector's square in the
        preconditioner's metric.

        Where the loss is nearly quadratic, the step is first made conjugate to the last one. That does what an exact
        line search would have done, without its trials.
        """
        if self._order:
            last = self._order[-1]
            old, own = self._products[last][last], np.vdot(step, change)
            a, b = np.vdot(step, self._changes[last]), np.vdot(self._steps[last], change)
            a, b = a * self._inverses[last], b * self._inverses[last]
            is_quadratic = (a * b > 0) & ((a - b) ** 2 * old < 0.1 * own) & (a * b * old < 0.999 * own)
            step, change = (
                -a * is_quadratic * self._steps[last] + step,
                -b * is_quadratic * self._changes[last] + change,
            )
        result = Memory(self._most)
        result._order, result._products, result._inverses = self._order[:], self._products[:], self._inverses[:]
        result._steps, result._changes = self._steps[:], self._changes[:]  # a list's copy, or an array's view
        curvature = result._keep(step, change)
        result._scale = np.where(curvature > 0, quotient(curvature, size(change)), self._scale)
        return result

    @property
    def arrays(self) -> list[np.ndarray]:
        pairs = [np.asarray(vectors[at]) for at in self._order for vectors in (self._steps, self._changes)]
        return [np.reshape(np.asarray(self._scale), 1), *pairs]

    def _keep(self, step: Any, change: Any) -> Any:
        if not self._order:
            self._steps, self._changes = (
                np.empty((self._most, *step.shape)) if isinstance(step, np.ndarray) else [None] * self._most
                for _ in range(2)
            )
        self._order.append(at := self._order.pop(0) if len(self._order) == self._most else len(self._order))
        self._steps[at], self._changes[at] = step, change
        self._products[at] = _dots(self._steps[: len(self._order)], change)
        self._inverses[at] = quotient(1.0, self._products[at][at])
        return self._products[at][at]


def _dots(vectors: Any, other: Any) -> list[Any]:
    if isinstance(vectors, np.ndarray):
        return (vectors.reshape(len(vectors), -1) @ other.ravel()).tolist()
    return [np.vdot(vector, other) for vector in vectors]


def _added(total: Any, weights: list[Any], vectors: Any) -> Any:
    """The total plus the weighted vectors."""
    if isinstance(vectors, np.ndarray):
        found = np.dot(weights, vectors.reshape(len(vectors), -1)).reshape(total.shape)
        return np.add(found, total, out=found)
    return sum((weight * vector for weight, vector in zip(weights, vectors, strict=True)), total)


def lbfgs(objective: Objective, point: Point) -> Iterator[Point]:
    """The points of the iterations, until no step lowers the loss."""
    memory, is_curved = Memory(_PAIRS, 1 / point.norm), False
    while (found := search_line(objective, point, memory.step(point.gradient, lambda vector: vector))) is not point:
        yield found
        step, change = found.parameters - point.parameters, found.gradient - point.gradient
        if is_curved := is_curved or bool(np.vdot(step, change) > 0):
            memory = memory.with_pair(step, change, lambda vector: np.vdot(vector, vector))
        else:  # nothing tells a step's length yet
            memory = Memory(_PAIRS, 1 / found.norm)
        point = found
