"""A program as it is written, one NumPy operation for each node, on dense arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .functions import apply, identity_of, named
from .inputs import Input
from .nodes import FLOAT, Node, Program, Ref, UnknownOperatorError
from .routines import run_routine
from .zeros import absorbing_operands, has_absent_cells, has_exact_zeros


def interpret(
    program: Program, inputs: Sequence[Input], leaves: Sequence[np.ndarray], scalars: Sequence[Any]
) -> list[np.ndarray]:
    """The outputs' values, with their nodes' own axes. An absent cell absorbs inf and NaN."""
    values, sparse, exact = dict[int, np.ndarray](), dict[int, bool](), dict[int, bool]()
    with np.errstate(all="ignore"):
        for at in program.needed:
            node = program.nodes[at]
            operands = [_spread(values[ref.node], ref, len(node.sizes)) for ref in node.operands]
            value = evaluate(node, operands, leaves, scalars)
            for n in absorbing_operands(node):
                if sparse[node.operands[n].node] or exact[node.operands[n].node]:
                    value = np.where(operands[n] == 0, value.dtype.type(0), value)
            values[at], exact[at] = value, has_exact_zeros(node, [exact[ref.node] for ref in node.operands])
            sparse[at] = not node.reduces and has_absent_cells(node, [sparse[r.node] for r in node.operands], inputs)
    return [values[ref.node] for ref in program.outputs]


def _spread(value: np.ndarray, ref: Ref, rank: int) -> np.ndarray:
    labels = sorted(set(ref.labels))
    return np.expand_dims(np.einsum(value, list(ref.labels), labels), tuple(n for n in range(rank) if n not in labels))


def evaluate(node: Node, operands: list[np.ndarray], leaves: Sequence[Any], scalars: Sequence[Any]) -> np.ndarray:
    """One node, on operands that have an axis for each of its labels."""
    if node.op == "map":
        return apply(node.attr, node.dtype, operands)
    typed = [operand.astype(node.dtype) for operand in operands]
    match node.op:
        case "leaf" | "scalar":
            value = (leaves if node.op == "leaf" else scalars)[node.attr]
        case "const":
            value = float(node.attr)
        case "eye":
            value = np.eye(node.shape[0])
        case "table":
            value = np.array(node.attr)
        case "one_hot":
            (label,) = node.new_labels
            value = operands[0] == np.arange(node.shape[label]).reshape(-1, *[1] * (len(node.shape) - 1 - label))
        case "fold":
            body = np.where(operands[1], typed[0], identity_of(node.attr, node.dtype)) if operands[1:] else typed[0]
            value = named(node.attr).reduce(body, tuple(node.over), node.dtype)
        case "top":
            value = _ranking(node, np.where(operands[1], typed[0], typed[2]) if operands[1:] else typed[0])
        case "lapack":
            value = run_routine(node.attr, operands, [ref.labels[0] for ref in node.operands[2:]])[..., 0, 0]
        case "take":
            value = np.take_along_axis(typed[1], operands[0].astype(np.int64), -1)[..., 0]
        case "concat":
            value = _concatenated(node, typed[:-1])
        case "copy":
            value = typed[0]
        case "sum":
            value = typed[0].sum(tuple(range(len(node.shape), len(node.sizes))))
        case "scale":
            value = typed[0] * node.attr.numerator
            value = value / node.attr.denominator if node.attr.denominator > 1 else value
        case "add":
            value = typed[0] + typed[1]
        case "mul":
            value = typed[0] * typed[1]
        case _:
            raise UnknownOperatorError(node, "the interpreter")
    return np.asarray(value, node.dtype)


def _concatenated(node: Node, parts: list[np.ndarray]) -> np.ndarray:
    (axis,), rank, spread = node.operands[-1].labels, len(node.shape), []
    for part, ref, length in zip(parts, node.operands, node.attr, strict=False):
        along = next((label for label in ref.labels if label >= rank), axis)
        part = part.swapaxes(axis, along).squeeze(tuple(node.over))
        spread.append(np.broadcast_to(part, (*node.shape[:axis], length, *node.shape[axis + 1 :])))
    return np.concatenate(spread, axis)


def _ranking(node: Node, lines: np.ndarray) -> np.ndarray:
    """The ranking of each line, found by sorting. The lines have axes of length 1 for the places and the parts."""
    lines = np.broadcast_to(lines, (*lines.shape[:-1], *node.summed))[..., 0, :]
    worse = lines if not node.attr.largest else -lines if node.dtype == FLOAT else ~lines
    best = np.lexsort((worse, np.isnan(lines) != node.attr.nan_wins))[..., : node.attr.places]
    ranking = np.stack([np.take_along_axis(lines, best, -1), best + 1], axis=-1)
    return np.broadcast_to(ranking[..., 0, :, :] if node.attr.places > 1 else ranking[..., 0, :], node.shape)
