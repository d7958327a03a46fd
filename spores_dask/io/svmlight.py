"""svmlight files: a label and `index:value` pairs on each line."""

import itertools
import numbers
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from dask.array.core import Array
from pyarrow import compute

from .pieces import LONGEST_AXIS, Parsed, Piece, Shift, empty_piece, joined
from .sources import File
from .text import BLOCK_BYTES, Span, blocks, head, spans, split_words

_NO_PAIR = "{} is not an index:value pair of numbers"
_BEYOND_LIMIT = f"it must be from 0 to the limit of {LONGEST_AXIS - 1:,}"
_NOTE = re.compile(rb"(?im)^\W{0,3}#.{0,80}\bindices (?:are )?(zero|one|0|1)[- ]based")  # as scikit-learn writes it


def read_svmlight_files(
    files: Sequence[File],
    n_features: int | None,
    chunks: Any,
    zero_based: bool | str,
    duplicates: str | None = None,
    follow_notes: bool = True,
) -> tuple[Array, np.ndarray, bool]:
    """X, y, and whether the indices were taken to start at 0.

    With `follow_notes`, `zero_based` is only for files that do not say where their indices start.
    """
    if n_features is not None and not (isinstance(n_features, numbers.Integral) and 0 < n_features <= LONGEST_AXIS):
        raise ValueError(f"n_features must be an integer from 1 to {LONGEST_AXIS:,}, not {n_features!r}")
    if zero_based not in (True, False, "auto"):
        raise ValueError(f"zero_based must be True, False or 'auto', not {zero_based!r}")
    parts = [span for file in files for span in spans(file, 0)]
    parsed = Parsed([partial(_parse, span, 0, LONGEST_AXIS - 1, _BEYOND_LIMIT) for span in parts], files)
    labels, lowest, highest = zip(*parsed.facts, strict=True)
    if not sum(map(len, labels)):
        raise ValueError(f"{files[0]} has no rows")
    noted = {file.path: _noted_start(file) if follow_notes else None for file in files}
    said = set(noted.values()) - {None}
    unsaid = [low for span, low in zip(parts, lowest, strict=True) if noted[span.file.path] is None]
    if zero_based != "auto":
        first = int(not zero_based)
    elif len(said) > 1 and unsaid:
        raise ValueError(f"{files[0]} and the other parts do not agree on where indices start. Read them one by one.")
    else:
        first = 0 if 0 in said or 0 in unsaid else 1
    firsts = [first if (start := noted[span.file.path]) is None else start for span in parts]
    width = n_features or max(1, *(high + 1 - start for high, start in zip(highest, firsts, strict=True)))
    for span, low, high, start in zip(parts, lowest, highest, firsts, strict=True):  # `_parse` raises, with the line
        if low < start:
            _parse(span, start, LONGEST_AXIS, "indices were said to start at 1. If they start at 0, give `zero_based`.")
        if high >= start + width:
            _parse(span, start, start + width - 1, f"it must be from {start} to {start + width - 1} (see n_features)")
    *tops, height = 0, *itertools.accumulate(map(len, labels))
    shifts = [Shift(top, -start) for top, start in zip(tops, firsts, strict=True)]
    ids = range(height), range(first, first + width)
    return (
        parsed.assemble((height, width), chunks, shifts, duplicates or "sum", ids),
        np.concatenate(labels),
        not first,
    )


def filled_lines(files: Sequence[File]) -> np.ndarray:
    """For each line down to a file's last row, but for comments: whether it is a row, and not blank."""
    filled = []
    for file in files:
        starts = (line.lstrip()[:1] for block in blocks(Span(file)) for line in block.lines())
        filled.append(np.trim_zeros(np.fromiter((bool(start) for start in starts if start != b"#"), bool), "b"))
    return np.concatenate(filled)


def _noted_start(file: File) -> int | None:
    """The first index, if a comment at the file's beginning gives it."""
    note = _NOTE.search(head(file).data[: 2**16].replace(b"\r", b"\n"))
    return int(note[1].lower() in (b"one", b"1")) if note else None


def _parse(span: Span, first: int, last: int, why: str) -> Piece:
    """The piece that a span of lines holds. Its facts are the labels, and the lowest and the highest index."""
    pieces, labels = [empty_piece(float)], [np.empty(0)]
    for block in blocks(span, BLOCK_BYTES // 4):  # words take many times the room of their text
        words, counts = split_words(block, "#")
        is_label = np.diff(words.lines, prepend=-1) > 0
        row_of_line = (sum(map(len, labels)) + np.cumsum(counts > 0) - 1).astype(np.int32)
        cause = "the label {} is not one number. A multilabel file is not read, and another kind needs its `format`."
        spelled = words.take(np.flatnonzero(is_label))
        labels.append(spelled.numbers(False, cause))
        long = spelled.take(np.flatnonzero(abs(labels[-1]) >= 2**53))
        cause = "the label {} has more digits than a float keeps. Give the classes shorter numbers."
        long.refuse(compute.match_substring_regex(long.texts, r"^[-+]?\d+$"), cause)
        is_query = b"q" in block.data.lower() and np.asarray(compute.starts_with(words.texts, "qid:", ignore_case=True))
        pairs = words.take(np.flatnonzero(~(is_label | is_query)))
        halves = compute.split_pattern(pairs.texts, ":")
        pairs.refuse(np.from_dlpack(halves.value_lengths()) != 2, _NO_PAIR)
        cols, values = (pairs.numbers(n == 0, _NO_PAIR, halves.values[n::2]) for n in (0, 1))
        cause = f"the feature index in {{}} is out of range: {why}"
        pairs.refuse((cols < first) | (cols > last), cause)
        pieces.append(Piece(row_of_line[pairs.lines], cols.astype(np.int32), values, None))
    whole = joined(pieces, None)
    extremes = int(whole.cols.min(initial=LONGEST_AXIS)), int(whole.cols.max(initial=-1))
    return whole._replace(facts=(np.concatenate(labels), *extremes))
