"""Matrix Market files. The numbers are parsed by Arrow: SciPy's reader takes `1,5` and `1.5x` without a word."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pyarrow as pa
from dask.array.core import Array

from .pieces import LONGEST_AXIS, Parsed, Piece, empty_piece, joined
from .sources import File
from .text import Span, TextBlock, blocks, head, shown, spans, split_columns, split_words

_WORDS = {
    "object": ("matrix",),
    "format": ("coordinate", "array"),
    "field": ("real", "double", "integer", "unsigned-integer", "pattern"),
    "symmetry": ("general", "symmetric", "skew-symmetric", "hermitian"),
}


class Header(NamedTuple):
    dense: bool
    dtypes: list[str]  # of the numbers in a line
    mirror: int  # the factor between an entry and its image across the diagonal, or 0 if it has none
    shape: tuple[int, int]
    entries: int  # that the file lists
    body: int  # the offset of the first


def read_matrix_market(files: Sequence[File], chunks: Any, duplicates: str) -> Array:
    headers = list(map(read_header, files))
    first = headers[0]
    for file, header in zip(files, headers, strict=True):
        if header.shape != first.shape or (header.dense and len(files) > 1):
            raise ValueError(f"{file}: the parts of a folder must be in coordinate form, and of shape {first.shape}")
    if first.dense:
        return da.from_array(_read_array(files[0], first), chunks=chunks, name=False)
    parts = [(span, header) for file, header in zip(files, headers, strict=True) for span in spans(file, header.body)]
    parsed = Parsed([partial(parse, *part) for part in parts], files)
    for file, header in zip(files, headers, strict=True):
        check_count(file, header, sum(n for n, (span, _) in zip(parsed.facts, parts, strict=True) if span.file is file))
    return parsed.assemble(first.shape, chunks, duplicates=duplicates, ids=[range(1, n + 1) for n in first.shape])


def read_header(file: File) -> Header:
    top = head(file)
    (at, banner), *lines = [(n, line.strip()) for n, line in enumerate(top.lines()) if line.strip()] or [(0, b"")]
    words = banner.lower().lstrip(b"%").decode("latin-1").split()
    if len(words) != 5 or words[0] != "matrixmarket" or words[2:4] == ["array", "pattern"]:
        raise top.fault(
            at, f"expected a banner such as '%%MatrixMarket matrix array real general', not {shown(banner)}"
        )
    for word, (what, known) in zip(words[1:], _WORDS.items(), strict=True):
        if word not in known:
            raise top.fault(at, f"the {what} {word!r} is not supported, only {', '.join(known)}")
    dense, mirror = words[2] == "array", {"general": 0, "skew-symmetric": -1}.get(words[4], 1)
    at, line = next((numbered for numbered in lines if not numbered[1].startswith(b"%")), (at, b""))
    if not re.fullmatch(rb"\+?\d{1,99}(\s+\+?\d{1,99}){%d}" % (2 - dense), line):
        raise top.fault(
            at, f"expected the numbers of rows and columns{' and entries' * (not dense)}, not {shown(line)}"
        )
    m, n, *count = map(int, line.split())
    entries = count[0] if count else math.comb(m + (mirror > 0), 2) if mirror else m * n
    if max(m, n) > LONGEST_AXIS or entries > 2**40:
        raise top.fault(at, f"the size {shown(line)} is too large: at most {LONGEST_AXIS:,} a side, and 2**40 entries")
    if mirror and m != n:
        raise top.fault(at, f"a {words[4]} matrix has to be square, not {m} x {n}")
    dtypes = ["int32"] * 2 * (not dense) + ["int64" if "integer" in words[3] else "float64"] * (words[3] != "pattern")
    return Header(dense, dtypes, mirror, (m, n), entries, top.offset_of(at + 1))


def check_count(file: File, header: Header, found: int) -> None:
    if found != header.entries:
        raise ValueError(f"{file}: the header declares {header.entries} entries, but the file has {found}")


def _read_array(file: File, header: Header) -> np.ndarray:
    values = np.concatenate([_columns(block, header)[0] for block in blocks(Span(file, header.body))] or [np.empty(0)])
    check_count(file, header, len(values))
    if not header.mirror:
        return np.ascontiguousarray(values.reshape(header.shape, order="F"))
    matrix, (cols, rows) = np.zeros(header.shape, values.dtype), np.triu_indices(header.shape[0], header.mirror < 0)
    matrix[cols, rows], matrix[rows, cols] = header.mirror * values, values
    return matrix


def parse(span: Span, header: Header) -> Piece:
    """The piece that a span of lines holds. Its facts are how many entries the span lists."""
    pieces = [empty_piece([*header.dtypes, float][2])]
    for rows, cols, *value in (_columns(block, header) for block in blocks(span)):
        pieces.append(Piece(rows - 1, cols - 1, value[0] if value else np.ones(len(rows)), None))
    count = sum(len(piece.rows) for piece in pieces)
    for rows, cols, values, _ in list(pieces) if header.mirror else ():
        off = rows != cols
        pieces.append(Piece(cols[off], rows[off], header.mirror * values[off], None))
    return joined(pieces, count)


def _columns(block: TextBlock, header: Header) -> list[np.ndarray]:
    width, sizes = len(header.dtypes), () if header.dense else header.shape
    if table := split_columns(block.data, [*map(pa.type_for_alias, header.dtypes)], " "):
        columns = list(map(np.from_dlpack, table))
        if all(c.min(initial=1) >= 1 and c.max(initial=0) <= n for c, n in zip(columns, sizes, strict=False)):
            return columns
    words, counts = split_words(block._replace(data=block.data.replace(b"D", b"E").replace(b"d", b"e")), "%")  # Fortran
    for line in np.flatnonzero((counts != 0) & (counts != width))[:1]:
        raise block.fault(line, f"expected {width} numbers, found {counts[line]}: {shown(block.lines()[line])}")
    columns = []
    for n, dtype in enumerate(header.dtypes):
        column, whole = words.take(np.arange(n, len(words.texts), width)), dtype != "float64"
        values = column.numbers(whole, f"{{}} is not {'a 64-bit integer' if whole else 'a real number'}")
        for k in np.flatnonzero((values < 1) | (values > sizes[n]))[:1] if n < len(sizes) else ():
            cause = f"the {('row', 'column')[n]} index {values[k]} is out of range: it must be from 1 to {sizes[n]}"
            raise block.fault(column.lines[k], cause)
        columns.append(values.astype(dtype, copy=False))
    return columns
