"""Matrix Market files. The numbers are parsed by Arrow: SciPy's reader takes `1,5` and `1.5x` without a word."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array.core import Array

from .arrow import parse_columns
from .pieces import LONGEST_AXIS, Parsed, Piece, joined
from .text import Lines, Span, blocks, fault, first_lines, parse_number, spans

BANNER = "%matrixmarket"
_WORDS = (
    ("object", ("matrix",)),
    ("format", ("coordinate", "array")),
    ("field", ("real", "double", "integer", "unsigned-integer", "pattern")),
    ("symmetry", ("general", "symmetric", "skew-symmetric", "hermitian")),
)


class Header(NamedTuple):
    dense: bool
    field: str
    symmetry: str
    shape: tuple[int, int]
    entries: int  # that the file lists
    body: int | None  # the offset of its first entry

    @property
    def kinds(self) -> list[Any]:
        value = [] if self.field == "pattern" else [int if "integer" in self.field else float]
        return value if self.dense else [int, int, *value]


def read_matrix_market(paths: Sequence[Path], chunks: Any) -> Array:
    headers = {path: _read_header(path) for path in paths}
    first = headers[paths[0]]
    for path, header in headers.items():
        if header.shape != first.shape or (header.dense and len(paths) > 1):
            raise ValueError(
                f"{path}: the parts of a folder must be in coordinate form, and all of shape {first.shape}"
            )
    if first.dense:
        return da.from_array(_read_array(paths[0], first), chunks=chunks, name=False)
    parts = [
        (span, h) for path, h in headers.items() for span in (spans(path, h.body) if h.body else [Span(path, 0, 0)])
    ]
    parsed = Parsed([partial(_parse, *part) for part in parts], sum(path.stat().st_size for path in paths))
    for path, header in headers.items():
        _check_count(
            path,
            header,
            sum(n for n, (span, _) in zip(parsed.facts, parts, strict=True) if span.path == path),
        )
    return parsed.assemble(first.shape, chunks)


def _read_header(path: Path) -> Header:
    lines = first_lines(path)
    offset, line = next(lines, (0, ""))
    words = line.lower().split()
    if not words or words[0].lstrip("%") != BANNER[1:] or len(words) != 5:
        raise fault(
            path,
            offset,
            f"expected a banner such as '%%MatrixMarket matrix coordinate real general', found {line[:60]!r}",
        )
    for word, (what, known) in zip(words[1:], _WORDS, strict=True):
        if word not in known:
            raise fault(path, offset, f"the {what} {word!r} is not supported, only {', '.join(known)}")
    dense, field, symmetry = words[2] == "array", words[3], words[4]
    if dense and field == "pattern":
        raise fault(path, offset, "a pattern has to be in coordinate form")
    lines = ((offset, line) for offset, line in lines if not line.lstrip().startswith("%"))
    offset, line = next(lines, (offset, ""))
    sizes = [parse_number(word, int) for word in line.split()]
    if len(sizes) != 3 - dense or any(size is None or size < 0 for size in sizes):
        raise fault(
            path,
            offset,
            f"expected the numbers of rows{' and columns' if dense else ', columns and entries'}, found {line[:60]!r}",
        )
    m, n = shape = sizes[0], sizes[1]
    if max(shape) > LONGEST_AXIS or (dense and m * n > 2**40) or (not dense and sizes[2] > 2**40):
        raise fault(
            path,
            offset,
            f"the size {line.strip()!r} is too large: at most {LONGEST_AXIS:,} rows or columns, and 2**40 entries",
        )
    if symmetry != "general" and m != n:
        raise fault(path, offset, f"a {symmetry} matrix has to be square, not {m} x {n}")
    listed = m * n if symmetry == "general" else math.comb(m + (symmetry != "skew-symmetric"), 2)
    return Header(dense, field, symmetry, shape, listed if dense else sizes[2], next(lines, (None,))[0])


def _check_count(path: Path, header: Header, found: int) -> None:
    if found != header.entries:
        raise ValueError(f"{path}: the header declares {header.entries} entries, but the file has {found}")


def _read_array(path: Path, header: Header) -> np.ndarray:
    parts = [_columns(block, header)[0] for block in (blocks(Span(path, header.body)) if header.body else ())]
    values = np.concatenate(parts or [np.empty(0)])
    _check_count(path, header, len(values))
    if header.symmetry == "general":
        return np.ascontiguousarray(values.reshape(header.shape, order="F"))
    skew, matrix = header.symmetry == "skew-symmetric", np.zeros(header.shape, values.dtype)
    cols, rows = np.triu_indices(header.shape[0], skew)
    matrix[cols, rows], matrix[rows, cols] = -values if skew else values, values
    return matrix


def _parse(span: Span, header: Header) -> Piece:
    pieces = []
    for block in itertools.chain(blocks(span), [Lines(span.path, 0, b"")]):
        rows, cols, *value = _columns(block, header)
        pieces.append(Piece(rows - 1, cols - 1, value[0] if value else np.ones(len(rows)), None))
    count = sum(len(piece.rows) for piece in pieces)
    for rows, cols, values, _ in list(pieces) if header.symmetry != "general" else ():
        off = rows != cols
        pieces.append(
            Piece(
                cols[off],
                rows[off],
                -values[off] if header.symmetry == "skew-symmetric" else values[off],
                None,
            )
        )
    return joined(pieces, count)


def _columns(block: Lines, header: Header) -> list[np.ndarray]:
    dtypes = ["int32" if n < 2 and not header.dense else np.dtype(kind).name for n, kind in enumerate(header.kinds)]
    table = parse_columns(block.data, dtypes, " ")
    if table is None:
        table = parse_columns(b"\n".join(b" ".join(line.split()) for line in block.data.splitlines()), dtypes, " ")
    if table is not None:
        columns = list(map(np.from_dlpack, table))  # to_numpy would import pandas, which takes 0.2 s
        if header.dense or all(
            c.min(initial=1) >= 1 and c.max(initial=0) <= n for c, n in zip(columns, header.shape, strict=False)
        ):
            return columns
    rows = [_parse_line(block.path, *line, header) for line in block.numbered() if not line[1].lstrip().startswith("%")]
    return [np.array([row[n] for row in rows], dtype) for n, dtype in enumerate(dtypes)]


def _parse_line(path: Path, offset: int, line: str, header: Header) -> list[Any]:
    """The slow way, which allows comments and Fortran's exponents, and says what is wrong."""
    words = line.partition("%")[0].split()
    if len(words) != len(header.kinds):
        raise fault(path, offset, f"expected {len(header.kinds)} numbers, found {len(words)}: {line[:60]!r}")
    numbers = []
    for n, (word, kind) in enumerate(zip(words, header.kinds, strict=True)):
        number = parse_number(word, kind)
        number = parse_number(word.lower().replace("d", "e"), float) if number is None else number
        if number is None or (kind is int and not (abs(number) < 2**63 and number == int(number))):
            raise fault(path, offset, f"{word[:60]!r} is not {'a 64-bit integer' if kind is int else 'a real number'}")
        if n < 2 and not header.dense and not 1 <= number <= header.shape[n]:
            raise fault(
                path,
                offset,
                f"the {('row', 'column')[n]} index {word} is out of range: it must be from 1 to {header.shape[n]}",
            )
        numbers.append(kind(number))
    return numbers
