"""A stage's operations on whole NumPy arrays: BLAS products, small stages, and functions that kernels lack."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..ir.functions import apply, named
from ..ir.nodes import UnknownOperatorError
from .overflow import report_flags
from .program import LONG_SUM, SINGLE, Labels, Op

Memory = Callable[[tuple[int, ...], str], np.ndarray]  # gives an array of this shape and dtype to fill
ENTRY = -1  # the label of an axis that runs over stored entries
BATCH_ELEMENTS = 2**19  # in a temporary of a loop over entries, which so stays near the cache
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "neg": np.negative, "mul": np.multiply, "div": np.divide}


class LabelledArray(NamedTuple):
    values: np.ndarray
    labels: Labels

    def spread(self, labels: Labels) -> np.ndarray:
        """A view with one axis for each of `labels`, of length 1 where this array lacks the label."""
        if labels == self.labels:
            return self.values
        ordered = self.values.transpose([self.labels.index(label) for label in labels if label in self.labels])
        return ordered[(*(slice(None) if label in self.labels else None for label in labels), ...)]


def evaluate(
    ops: tuple[Op, ...],
    keep: Labels,
    load: Callable[[int], LabelledArray],
    reducer: str = "add",
    memory: Memory = np.empty,
) -> LabelledArray:
    """The last operation, reduced over the labels that are not in `keep`. If it is a product, it goes into `memory`."""
    return _Evaluation(ops, keep, load).total(len(ops) - 1, keep.__contains__, ops[-1].dtype, reducer, memory)


class _Evaluation:
    """The values of a stage's operations. Closures that call each other would keep them until garbage is collected."""

    def __init__(self, ops: tuple[Op, ...], keep: Labels, load: Callable[[int], LabelledArray]) -> None:
        self.ops, self.keep, self.load = ops, keep, load
        self.done: dict[int, LabelledArray] = {}

    def value(self, at: int) -> LabelledArray:
        if at not in self.done:
            op = self.ops[at]
            if op.kind in ("load", "one_hot"):
                self.done[at] = self.load(at)
            elif op.kind == "reduce":
                self.done[at] = self.total(op.args[0], lambda label: label not in op.attr[1], op.dtype, op.attr[0])
            else:
                self.done[at] = _elementwise(op, [self.value(arg) for arg in op.args])
        return self.done[at]

    def total(
        self, at: int, kept: Callable[[int], bool], dtype: str, reducer: str, memory: Memory = np.empty
    ) -> LabelledArray:
        op = self.ops[at]
        if reducer != "add":
            values, labels = self.value(at)
            axes = tuple(axis for axis, label in enumerate(labels) if not kept(label))
            function: Any = named(reducer)
            return LabelledArray(np.asarray(function.reduce(values, axes, dtype)), tuple(filter(kept, labels)))
        if op.kind == "mul" and op.dtype in (dtype, SINGLE) and at not in self.done:
            left, right = map(self.value, op.args)
            if not all(map(kept, left.labels + right.labels)):
                if self.keep and self.keep[0] not in left.labels:  # so that the product's rows run along that label
                    return _contract(right, left, kept, op._replace(attr=tuple(1 - n for n in op.attr)), memory)
                return _contract(left, right, kept, op, memory)
        return _sum(self.value(at), kept, dtype)


def _elementwise(op: Op, args: list[LabelledArray]) -> LabelledArray:
    if op.kind == "const":
        return LabelledArray(np.asarray(op.attr, op.dtype), ())
    labels = _joined_labels(*[arg.labels for arg in args])
    arrays = [arg.spread(labels) for arg in args]
    if op.kind == "map":
        return LabelledArray(apply(op.attr, op.dtype, arrays), labels)
    if op.kind not in _ARITHMETIC:
        raise UnknownOperatorError(op, "the runtime")
    values = np.asarray(_ARITHMETIC[op.kind](*arrays, dtype=op.dtype, casting="unsafe"))
    if op.attr and np.isnan(values).any():
        for position in op.attr:
            values = np.where(arrays[position] == 0, 0.0, values)
    return LabelledArray(values, labels)


@lru_cache(maxsize=1024)
def _joined_labels(*operands: Labels) -> Labels:
    """The operands' labels, first those of the widest."""
    return tuple(dict.fromkeys(label for labels in sorted(operands, key=len, reverse=True) for label in labels))


def _sum(array: LabelledArray, kept: Callable[[int], bool], dtype: str) -> LabelledArray:
    if all(map(kept, array.labels)):
        return array
    axes = tuple(axis for axis, label in enumerate(array.labels) if not kept(label))
    labels = tuple(filter(kept, array.labels))
    if dtype == SINGLE and math.prod(array.values.shape[axis] for axis in axes) > LONG_SUM:
        dtype = "float64"
    if array.values.ndim == 2 and len(axes) == 1 and array.values.dtype == dtype and "float" in dtype:
        # BLAS is several times faster than NumPy's reduction along or across short rows.
        ones = np.ones(array.values.shape[axes[0]], dtype)
        return LabelledArray(array.values @ ones if axes[0] else ones @ array.values, labels)
    return LabelledArray(np.asarray(array.values.sum(axes, dtype)), labels)


def _contract(
    left: LabelledArray, right: LabelledArray, kept: Callable[[int], bool], op: Op, memory: Memory
) -> LabelledArray:
    """The sum of a product, without the product."""
    shared = [label for label in left.labels if label in right.labels]
    a, b = (_sum(side, lambda label: kept(label) or label in shared, op.dtype) for side in (left, right))
    batch, inner = tuple(filter(kept, shared)), tuple(label for label in shared if not kept(label))
    rows, columns = (tuple(label for label in side.labels if label not in shared) for side in (a, b))
    size = dict(zip(a.labels + b.labels, a.values.shape + b.values.shape, strict=True))

    def stacked(side: LabelledArray, *groups: Labels) -> np.ndarray:
        values = side.spread(sum(groups, ())).astype(op.dtype, copy=False)
        return values.reshape([math.prod(size[label] for label in group) for group in groups])

    x, y = stacked(a, batch, rows, inner), stacked(b, batch, inner, columns)
    if op.dtype == SINGLE and x.shape[2] > LONG_SUM:
        product = _long_product(x, y)
    else:
        out = memory((*x.shape[:2], y.shape[2]), op.dtype)
        product = np.einsum("bik,bkj->bij", x, y, out=out) if batch and not rows + columns else np.matmul(x, y, out=out)
        report_flags()  # which `einsum` does not
    if op.attr and np.isnan(product).any():
        product = _product_of_entries(x, y, op)
    labels = batch + rows + columns
    return LabelledArray(product.reshape([size[label] for label in labels]), labels)


def _long_product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`x @ y` in float32, for runs of the inner axis whose products are added up in float64."""
    (batches, rows, inner), columns = x.shape, y.shape[2]
    end, step = inner - inner % LONG_SUM, LONG_SUM * max(1, BATCH_ELEMENTS // (batches * rows * columns))
    total = (x[:, :, end:] @ y[:, end:]).astype(np.float64)
    for start in range(0, end, step):
        runs = slice(start, min(end, start + step))
        left = x[:, :, runs].reshape(batches, rows, -1, LONG_SUM).transpose(2, 0, 1, 3)
        products = left @ y[:, runs].reshape(batches, -1, LONG_SUM, columns).transpose(1, 0, 2, 3)
        total += products[0] if len(products) == 1 else products.sum(axis=0, dtype=np.float64)
    return total


def _product_of_entries(x: np.ndarray, y: np.ndarray, op: Op) -> np.ndarray:
    """`x @ y` where an absent entry times inf is 0, which BLAS does not know."""
    hostile = ~(np.isfinite(x).all(axis=(0, 1)) & np.isfinite(y).all(axis=(0, 2)))
    product = x[:, :, ~hostile] @ y[:, ~hostile]
    for k in np.flatnonzero(hostile):
        product += _elementwise(op, [LabelledArray(x[:, :, k], (0, 1)), LabelledArray(y[:, k], (0, 2))]).spread(
            (0, 1, 2)
        )
    return product
