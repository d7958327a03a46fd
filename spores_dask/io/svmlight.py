"""svmlight files: a label and `index:value` pairs on each line."""

import io
import itertools
import numbers
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dask.array.core import Array

from .pieces import LONGEST_AXIS, Parsed, Piece, Shift, joined
from .text import Lines, Span, blocks, fault, parse_number, spans


def read_svmlight_files(
    paths: Sequence[Path], n_features: int | None, chunks: Any, zero_based: bool | str
) -> tuple[Array, np.ndarray, bool]:
    """X, y, and whether the indices were taken to start at 0."""
    if n_features is not None and not (isinstance(n_features, numbers.Integral) and 0 < n_features <= LONGEST_AXIS):
        raise ValueError(f"n_features must be an integer from 1 to {LONGEST_AXIS:,}, not {n_features!r}")
    if zero_based not in (True, False, "auto"):
        raise ValueError(f"zero_based must be True, False or 'auto', not {zero_based!r}")
    parts = [span for path in paths for span in spans(path, 0)]
    parsed = Parsed([partial(_parse, span) for span in parts], sum(path.stat().st_size for path in paths))
    labels, lowest, highest = zip(*parsed.facts, strict=True)
    if not sum(map(len, labels)):
        raise ValueError(f"{paths[0]} has no rows")
    first = int(min(lowest) > 0 if zero_based == "auto" else not zero_based)
    last = first + (n_features or max(1, max(highest) + 1 - first)) - 1
    for span, low, high in zip(parts, lowest, highest, strict=True):
        for block in blocks(span) if low < first or high > last else ():
            _parse_lines(block, first, last)  # raises, with the line
    starts = [0, *itertools.accumulate(map(len, labels))]
    X = parsed.assemble((starts[-1], last + 1 - first), chunks, [Shift(start, -first) for start in starts[:-1]])
    return X, np.concatenate(labels), not first


def _parse(span: Span) -> Piece:
    pieces, count = [], 0
    for block in itertools.chain(blocks(span), [Lines(span.path, 0, b"")]):
        piece = _parse_quickly(block) or _parse_lines(block, 0, LONGEST_AXIS - 1)
        pieces.append(piece._replace(rows=piece.rows + count))
        count += len(piece.facts)
    whole = joined(pieces, None)
    extremes = int(whole.cols.min(initial=LONGEST_AXIS)), int(whole.cols.max(initial=-1))
    return whole._replace(facts=(np.concatenate([piece.facts for piece in pieces]), *extremes))


def _parse_quickly(block: Lines) -> Piece | None:
    from sklearn.datasets import load_svmlight_file

    data = block.data.replace(b"\r", b"\n")
    try:
        X, y = load_svmlight_file(io.BytesIO(data), zero_based=True)
    except (ValueError, OverflowError):
        return None
    rows = np.repeat(np.arange(len(y), dtype=np.int32), np.diff(X.indptr))
    return None if b"_" in data or X.shape[1] > LONGEST_AXIS else Piece(rows, X.indices.astype(np.int32), X.data, y)


def _parse_lines(block: Lines, first: int, last: int) -> Piece:
    """The slow way, which allows indices in any order, and says what is wrong."""
    labels, entries = list[float](), []
    for offset, line in block.numbered():
        if not (words := line.partition("#")[0].split()):
            continue
        if (label := parse_number(words[0], float)) is None:
            raise fault(block.path, offset, f"the label {words[0][:60]!r} is not a number")
        for word in words[1:]:
            key, _, text = word.partition(":")
            if key.lower() == "qid":
                continue
            index, value = parse_number(key, int), parse_number(text, float)
            if index is None or value is None:
                raise fault(block.path, offset, f"{word[:60]!r} is not an index:value pair of numbers")
            if not first <= index <= last:
                raise fault(
                    block.path,
                    offset,
                    f"the feature index {index} is out of range: it must be from {first} to {last} (see n_features)",
                )
            entries.append((len(labels), index, value))
        labels.append(label)
    rows, cols, values = (np.array([e[n] for e in entries], t) for n, t in enumerate((np.int32, np.int32, float)))
    return Piece(rows, cols, values, np.array(labels, float))
