"""The best k values along an axis, with their positions: `argmax`, `topk` and their kin.

A *ranking* has two more axes than the lines that it ranks: k places, best first, unless k is 1, and then a value
and its position plus 1. So a ranking of zeros is empty. Of equal values the first is the better.
"""

import math

import numpy as np
import scipy.sparse

from ..compat.machine_code import jit
from ..ir.nodes import Top
from .entries import keys

_RUN = 64  # values that are compared with the last place at once, in vectors


def rank_dense(lines: np.ndarray, first: int, top: Top) -> np.ndarray:
    """Ranks dense lines along the last axis, which begins at position `first`."""
    ranking = np.zeros((math.prod(lines.shape[:-1]), top.places, 2), lines.dtype)
    rank_lines(np.ascontiguousarray(lines).reshape(len(ranking), -1), first, ranking, top.largest, top.nan_wins)
    return ranking


def rank_sparse(
    coords: list[np.ndarray], values: np.ndarray, shape: tuple[int, ...], fill_value: np.ndarray, first: int, top: Top
) -> np.ndarray:
    """Ranks lines of entries, and a fill value with a value for each line or one for each position."""
    count, length = math.prod(shape[:-1]), shape[-1]
    lines = scipy.sparse.csr_array((values, (keys(coords[:-1], shape[:-1], len(values)), coords[-1])), (count, length))
    order = np.arange(length)
    if fill_value.shape[-1] > 1:
        line = fill_value.ravel()
        worse = line if not top.largest else -line if line.dtype.kind == "f" else ~line
        order = np.lexsort((worse, np.isnan(line) != top.nan_wins))
    fill_values = np.broadcast_to(fill_value, (*shape[:-1], 1) if fill_value.shape[-1] == 1 else fill_value.shape)
    ranking = np.zeros((count, top.places, 2), values.dtype)
    arguments = lines.indptr.astype(np.int64), lines.indices.astype(np.int64), lines.data, fill_values.flatten(), order
    _rank_sparse(*arguments, fill_value.shape[-1] > 1, first, ranking, top.largest, top.nan_wins)
    return ranking


def merged(a: np.ndarray, b: np.ndarray, top: Top) -> np.ndarray:
    """Merges two rankings of the same lines, over different positions."""
    both = np.array(a, order="C")
    _merge(
        both.reshape(-1, top.places, 2), np.ascontiguousarray(b).reshape(-1, top.places, 2), top.largest, top.nan_wins
    )
    return both


@jit
def insert(places: np.ndarray, value: float, position: int, largest: bool, nan_wins: bool) -> None:
    at = len(places)
    while at > 0:
        other, taken = places[at - 1, 0], places[at - 1, 1]
        if (value != value) != (other != other):
            better = (value != value) == nan_wins
        elif value != value or value == other:
            better = position + 1 < taken
        else:
            better = (value > other) == largest
        if taken and not better:
            break
        at -= 1
        if at + 1 < len(places):
            places[at + 1, 0], places[at + 1, 1] = other, taken
    if at < len(places):
        places[at, 0], places[at, 1] = value, position + 1


@jit
def rank_lines(lines: np.ndarray, first: int, ranking: np.ndarray, largest: bool, nan_wins: bool) -> None:
    length, run = np.uint64(lines.shape[1]), np.uint64(_RUN)  # unsigned, so that numba does not wrap indices around
    for n in range(len(lines)):
        line, places = lines[n], ranking[n]
        for at in range(min(len(line), len(places))):
            insert(places, line[at], first + at, largest, nan_wins)
        start, last = np.uint64(len(places)), places[-1, 0]
        while start < length:
            end, beaten = min(start + run, length), 0
            if end - start == run and largest:
                for at in range(_RUN):
                    beaten += line[start + np.uint64(at)] <= last
            elif end - start == run:
                for at in range(_RUN):
                    beaten += line[start + np.uint64(at)] >= last
            while beaten < _RUN and start < end:
                if not (line[start] <= last if largest else line[start] >= last):
                    insert(places, line[start], first + np.int64(start), largest, nan_wins)
                    last = places[-1, 0]
                start += np.uint64(1)
            start = end


@jit
def _rank_sparse(
    starts: np.ndarray,
    positions: np.ndarray,
    values: np.ndarray,
    fill_values: np.ndarray,
    order: np.ndarray,
    by_position: bool,
    first: int,
    ranking: np.ndarray,
    largest: bool,
    nan_wins: bool,
) -> None:
    stored_in = np.full(len(order), -1)
    for n in range(len(ranking)):
        places, wanted = ranking[n], ranking.shape[1]
        for at in range(starts[n], starts[n + 1]):
            stored_in[positions[at]] = n
            insert(places, values[at], first + positions[at], largest, nan_wins)
        for position in order:
            if stored_in[position] != n:
                insert(places, fill_values[position if by_position else n], first + position, largest, nan_wins)
                wanted -= 1
                if not wanted:
                    break


@jit
def _merge(ranking: np.ndarray, other: np.ndarray, largest: bool, nan_wins: bool) -> None:
    for n in range(len(ranking)):
        for at in range(other.shape[1]):
            if other[n, at, 1]:
                insert(ranking[n], other[n, at, 0], int(other[n, at, 1]) - 1, largest, nan_wins)
