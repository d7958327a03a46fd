"""The product of two sparse arrays of any rank, as one SciPy matrix product."""

import math

import numpy as np
import scipy.sparse

from .boxes import corner, extents
from .entries import Entries, canonical, keys
from .program import Box, Labels


def sparse_product(
    left: Entries,
    left_labels: Labels,
    right: Entries,
    right_labels: Labels,
    labels: Labels,
    box: Box,
    dtype: str,
) -> Entries:
    """`left * right`, summed over all but `labels`. Both are counted from the corners of their boxes."""
    shared = [label for label in left_labels if label in right_labels]
    kept = [[label for label in side if label in labels] for side in (left_labels, right_labels)]
    left_inner, right_inner, inner_count = _number(
        *(_select(side, labels, shared) for side, labels in ((left, left_labels), (right, right_labels)))
    )
    rows, row_coords = _distinct(left, left_labels, kept[0])
    columns, column_coords = _distinct(right, right_labels, kept[1])
    a = scipy.sparse.csr_array((left.data.astype(dtype), (rows, left_inner)), (row_coords.shape[1], inner_count))
    b = scipy.sparse.csr_array(
        (right.data.astype(dtype), (right_inner, columns)), (inner_count, column_coords.shape[1])
    )
    product = a @ b
    product.sort_indices()
    product = product.tocoo()
    coords = np.empty((len(labels), product.nnz), np.int64)
    for axis, label in enumerate(labels):
        if label in kept[0]:
            coords[axis] = row_coords[kept[0].index(label)][product.row]
        else:
            coords[axis] = column_coords[kept[1].index(label)][product.col]
    return canonical(coords, product.data, box)


def identity(box: Box, dtype: str) -> Entries:
    diagonal = np.arange(max(corner(box)), min(high for _, high in box))
    return Entries(np.stack([diagonal - low for low in corner(box)]), np.ones(len(diagonal), dtype), corner(box), box)


def _select(piece: Entries, labels: Labels, wanted: list[int]) -> tuple[np.ndarray, int]:
    """A key for each entry from its positions along the wanted labels, and the number of possible keys."""
    axes = [labels.index(label) for label in wanted]
    shape = [extents(piece.box)[axis] for axis in axes]
    return keys(piece.coords[axes], shape, len(piece.data)), math.prod(shape)


def _number(left: tuple[np.ndarray, int], right: tuple[np.ndarray, int]) -> tuple[np.ndarray, np.ndarray, int]:
    """Numbers both sides' keys within a range that is no longer than the data."""
    count = len(left[0])
    if left[1] <= 4 * (count + len(right[0])):
        return left[0], right[0], left[1]
    distinct, numbers = np.unique(np.concatenate([left[0], right[0]]), return_inverse=True)
    return numbers[:count], numbers[count:], len(distinct)


def _distinct(piece: Entries, labels: Labels, wanted: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """A number for each entry's positions along the wanted labels, and the positions for each number."""
    key, possible = _select(piece, labels, wanted)
    if len(wanted) == 1 and possible <= 4 * len(key):
        return key, np.arange(possible)[None]
    _, firsts, numbers = np.unique(key, return_index=True, return_inverse=True)
    return numbers, piece.coords[[labels.index(label) for label in wanted]][:, firsts]
