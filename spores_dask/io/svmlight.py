"""svmlight files: a label and `index:value` pairs on each line."""

import itertools
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.array.core import Array
from pyarrow import compute

from .pieces import LONGEST_AXIS, Parsed, Piece, Shift, empty_piece, joined
from .sources import File
from .text import BLOCK_BYTES, Span, blocks, spans
from .words import split_words

_NO_PAIR = "{} is not an index:value pair of numbers"


def read_svmlight_files(
    files: Sequence[File], n_features: int | None, chunks: Any, zero_based: bool | str, duplicates: str = "sum"
) -> tuple[Array, np.ndarray, bool]:
    """X, y, and whether the indices were taken to start at 0."""
    if n_features is not None and not (isinstance(n_features, numbers.Integral) and 0 < n_features <= LONGEST_AXIS):
        raise ValueError(f"n_features must be an integer from 1 to {LONGEST_AXIS:,}, not {n_features!r}")
    if zero_based not in (True, False, "auto"):
        raise ValueError(f"zero_based must be True, False or 'auto', not {zero_based!r}")
    parts = [span for file in files for span in spans(file, 0)]
    parsed = Parsed([partial(_parse, span, 0, LONGEST_AXIS - 1) for span in parts], files)
    labels, lowest, highest = zip(*parsed.facts, strict=True)
    if not sum(map(len, labels)):
        raise ValueError(f"{files[0]} has no rows")
    first = int(min(lowest) > 0 if zero_based == "auto" else not zero_based)
    last = first + (n_features or max(1, max(highest) + 1 - first)) - 1
    for span, low, high in zip(parts, lowest, highest, strict=True):
        if low < first or high > last:
            _parse(span, first, last)  # raises, with the line
    *starts, height = 0, *itertools.accumulate(map(len, labels))
    shifts, ids = [Shift(start, -first) for start in starts], (range(height), range(first, last + 1))
    return (
        parsed.assemble((height, last + 1 - first), chunks, shifts, duplicates, ids),
        np.concatenate(labels),
        not first,
    )


def _parse(span: Span, first: int, last: int) -> Piece:
    """Its facts are the labels, and the lowest and the highest index."""
    pieces, labels = [empty_piece(float)], [np.empty(0)]
    for block in blocks(span, BLOCK_BYTES // 4):  # words take many times the room of their text
        words, counts = split_words(block, "#")
        is_label = np.diff(words.lines, prepend=-1) > 0
        row_of_line = (sum(map(len, labels)) + np.cumsum(counts > 0) - 1).astype(np.int32)
        cause = "the label {} is not one number. A multilabel file is not read, and another kind needs its `format`."
        labels.append(words.take(np.flatnonzero(is_label)).numbers(False, cause))
        is_query = b"q" in block.data.lower() and np.asarray(compute.starts_with(words.texts, "qid:", ignore_case=True))
        pairs = words.take(np.flatnonzero(~(is_label | is_query)))
        halves = compute.split_pattern(pairs.texts, ":")
        pairs.refuse(np.from_dlpack(halves.value_lengths()) != 2, _NO_PAIR)
        cols, values = (pairs.numbers(n == 0, _NO_PAIR, halves.values[n::2]) for n in (0, 1))
        cause = f"the feature index in {{}} is out of range: it must be from {first} to {last} (see n_features)"
        pairs.refuse((cols < first) | (cols > last), cause)
        pieces.append(Piece(row_of_line[pairs.lines], cols.astype(np.int32), values, None))
    whole = joined(pieces, None)
    extremes = int(whole.cols.min(initial=LONGEST_AXIS)), int(whole.cols.max(initial=-1))
    return whole._replace(facts=(np.concatenate(labels), *extremes))
