"""A data frame as a linear model's matrix: a column for each number, and one of zeros and ones for each level."""

import itertools
import re
import sys
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import pyarrow as pa
from dask.array.core import Array

from ..api.compute import compute
from ..io.arrays import as_chunk, as_sparse, asarray
from ..io.features import Feature, composed, design_matrix, level_positions
from ..io.ids import as_text
from ..solvers.runners import in_place, place
from .joins import Join
from .pairing import in_step

_KEY_CHUNK = 2**20  # rows
_GLANCE = 2**13  # rows, in which most categories show all of their levels
_CODE = re.compile(r"0\d+|\d{16,}")  # which no float would give back as it is spelled


class Frame:
    """A data frame of pandas or of Dask, as *parts* that are each a pandas frame."""

    def __init__(self, frame: Any) -> None:
        self.lazy = dask.is_dask_collection(frame)
        self.top = frame._meta if self.lazy else frame
        if not self.top.columns.is_unique:
            raise ValueError(f"X has several columns named {self.top.columns[self.top.columns.duplicated()][0]!r}")
        self.parts = in_step(frame)[0].to_delayed() if self.lazy else [frame]
        self.heights = self._each(len)

    def features(self, categorical: Collection[Any], counted: np.ndarray | None) -> list[Feature]:
        """The frame's features, with the levels that occur in the rows that count."""
        _check_named(categorical, self.top)
        names = [name for name, dtype in self.top.dtypes.items() if name in categorical or not _is_number(name, dtype)]
        found = self._each(_distinct, [names] * len(self.parts), self._split(counted)) if names else []
        levels = {name: _levels(self.top[name], [part[name] for part in found], name in categorical) for name in names}
        return [Feature(name, levels.get(name)) for name in self.top.columns.tolist()]

    def encoded(self, features: Sequence[Feature], counted: np.ndarray | None, penalized: bool) -> Array:
        """A level that the features lack is refused in a row that counts, unless a penalty gives it a coefficient."""
        if not self.lazy:
            return in_place(_encoded(self.parts[0], features, counted, penalized))
        width = sum(feature.width for feature in features)
        sparse = any(feature.levels is not None for feature in features)
        blocks = [
            da.from_delayed(
                dask.delayed(_encoded)(part, features, mask, penalized, sparse), (height, width), meta=np.empty((0, 0))
            )
            for part, height, mask in zip(self.parts, self.heights, self._split(counted), strict=True)
            if height
        ]
        X = da.concatenate(blocks)
        return as_sparse(X) if sparse else X

    def rows_named(self, key: Any, index: Any) -> Array:
        """The position in another table's index of each key in a column."""
        if not self.lazy:
            return asarray(_rows_named(self.parts[0], key, index), _KEY_CHUNK)
        meta: np.ndarray = np.empty(0, _row_dtype(index))
        sent = dask.delayed(index, traverse=False)
        blocks = [
            da.from_delayed(dask.delayed(_rows_named)(part, key, sent), (height,), meta=meta)
            for part, height in zip(self.parts, self.heights, strict=True)
            if height
        ]
        return da.concatenate(blocks)

    def _split(self, counted: np.ndarray | None) -> Sequence[np.ndarray | None]:
        return (
            [None] * len(self.parts) if counted is None else np.split(counted, np.cumsum(self.heights[:-1], dtype=int))
        )

    def _each(self, function: Any, *arguments: Sequence[Any]) -> Sequence[Any]:
        call = dask.delayed(function) if self.lazy else function
        results = list(map(call, self.parts, *arguments))
        return dask.compute(*results) if self.lazy else results


class JoinedFrame:
    """A `Join` with the methods of a `Frame`. Its matrix is an expression, in which each table is encoded once."""

    lazy = True
    top: Any

    def __init__(self, join: Join) -> None:
        import pandas as pd

        facts = _frame_of(join.facts, "The facts of a Join")
        if unknown := [key for key in join.tables if key not in facts.top.columns]:
            raise ValueError(f"The Join has a table for {unknown[0]!r}, which is not one of the facts' columns")
        self.heights, self._keys, self._tables = facts.heights, dict[Any, Array](), dict[Any, Frame | JoinedFrame]()
        if not sum(self.heights):
            raise ValueError("X needs rows, and the facts of this Join have none")
        for key, given in join.tables.items():
            table = _indexed(given.facts if isinstance(given, Join) else given, key)
            self._keys[key] = place(facts.rows_named(key, table.index))
            # A row that no key names may hold anything, so one that is named takes its place.
            is_named = self._named(key, len(table), None)
            table = table.iloc[np.where(is_named, np.arange(len(table)), is_named.argmax())]
            self._tables[key] = JoinedFrame(Join(table, given.tables)) if isinstance(given, Join) else Frame(table)
        self._facts, facts.top = facts, facts.top.drop(columns=list(join.tables))
        tops = [frame.top.iloc[:0].reset_index(drop=True) for frame in (facts, *self._tables.values())]
        self.top = pd.concat(tops, axis=1)
        if not self.top.columns.is_unique:
            name = self.top.columns[self.top.columns.duplicated()][0]
            raise ValueError(f"Several tables of the Join have a column named {name!r}. Rename or drop one.")

    def features(self, categorical: Collection[Any], counted: np.ndarray | None) -> list[Feature]:
        _check_named(categorical, self.top)
        return [
            feature
            for frame, _, counted_there in self._sources(counted)
            for feature in frame.features([name for name in categorical if name in frame.top.columns], counted_there)
        ]

    def encoded(self, features: Sequence[Feature], counted: np.ndarray | None, penalized: bool) -> Array:
        sources, parts = self._sources(counted), []
        owners = {name: n for n, (frame, *_) in enumerate(sources) for name in frame.top.columns}
        for n, run in itertools.groupby((f for f in features if f.width), lambda feature: owners[feature.column]):
            frame, key, counted_there = sources[n]
            matrix = frame.encoded(list(run), counted_there, penalized)
            parts.append(matrix if key is None else matrix[key])
        return da.concatenate(parts, axis=1)

    def _sources(self, counted: np.ndarray | None) -> list[tuple["Frame | JoinedFrame", Array | None, Any]]:
        """The facts and the tables, each with its key and with those of its rows that count."""
        tables = [
            (table, self._keys[key], None if counted is None else self._named(key, sum(table.heights), counted))
            for key, table in self._tables.items()
        ]
        return [(self._facts, None, counted), *tables]

    def _named(self, key: Any, height: int, counted: np.ndarray | None) -> np.ndarray:
        """Which rows of a table are named by the facts that count."""
        rows = self._keys[key]
        weights = None if counted is None else asarray(counted, rows.chunks)
        return compute(da.bincount(rows, weights, minlength=height))[0] > 0


def _frame_of(table: Any, subject: str) -> Frame:
    if not isinstance(frame := None if isinstance(table, Join) else as_frame(table), Frame):
        raise TypeError(f"{subject} must be a data frame, not {type(table).__name__}")
    return frame


def _indexed(table: Any, key: Any) -> Any:
    """A Join's table as a pandas frame, with its keys as the index."""
    frame = _frame_of(table, f"The table for {key!r}")
    table = table.compute() if frame.lazy else frame.top
    if key in table.columns:
        table = table.set_index(key)
    elif table.index.name is None and table.index.dtype.kind in "iu":
        raise ValueError(
            f"The table for {key!r} has no such column, and its index only numbers its rows. Rename its column of "
            f"keys to {key!r}. If the index does hold the keys, say so with `rename_axis({key!r})`."
        )
    if not table.index.is_unique:
        raise ValueError(f"The table for {key!r} has the key {table.index[table.index.duplicated()][0]} twice")
    return table


def _rows_named(part: Any, key: Any, index: Any) -> np.ndarray:
    keys = part[key]
    if keys.dtype != index.dtype and (_are_rounded(keys) or _are_rounded(index)):
        raise ValueError(
            f"The keys {key!r} are {keys.dtype} in the facts and {index.dtype} in their table, and are too large for "
            "such floats to tell apart. Read them as integers or as text in both."
        )
    rows = index.get_indexer(keys)
    if (missing := (rows < 0) | keys.isna().to_numpy()).any():
        fault = _fault(keys, missing, f"has a key that its table lacks, {keys.iloc[[missing.argmax()]].tolist()[0]!r}")
        raise ValueError(f"{fault}. Drop those rows, or add the key to the table.")
    return rows.astype(_row_dtype(index))


def _are_rounded(keys: Any) -> bool:
    """Whether some keys are floats so large that several integers would give them."""
    keys = getattr(keys.dtype, "categories", keys)
    return keys.dtype.kind == "f" and (abs(keys) >= 2.0 ** (np.finfo(f"f{keys.dtype.itemsize}").nmant + 1)).any()


def _row_dtype(index: Any) -> type:
    return np.int32 if len(index) < 2**31 else np.int64


def _check_named(categorical: Collection[Any], top: Any) -> None:
    if unknown := [name for name in categorical if name not in top.columns]:
        raise ValueError(f"categorical names {unknown[0]!r}, which is not one of X's columns")


def as_frame(X: Any) -> Frame | JoinedFrame | None:
    """X as a `Frame`, or None if it is no data frame."""
    if isinstance(X, Join):
        return JoinedFrame(X)
    if "polars" in sys.modules and isinstance(X, sys.modules["polars"].DataFrame):
        X = X.to_pandas()
    return Frame(X) if hasattr(type(X), "select_dtypes") else None


def _is_number(name: Any, dtype: Any) -> bool:
    if dtype.kind in "mMc":
        raise ValueError(f"The column {name!r} is {dtype}. Make a number of it, or name it in `categorical`.")
    return dtype.kind in "biuf"


def _distinct(part: Any, names: list[Any], counted: np.ndarray | None) -> dict[Any, Any]:
    columns = (part[name] if counted is None else part[name][counted] for name in names)
    return {x.name: type(x)(_unique(x), dtype=x.dtype, name=x.name).dropna() for x in columns}


def _unique(series: Any) -> Any:
    """A category's codes are small numbers, and need no hashing."""
    if series.dtype != "category":
        return series.unique()
    return series.array.from_codes(np.flatnonzero(_occurring(series)[:-1]), dtype=series.dtype)


def _occurring(series: Any) -> np.ndarray:
    """Which of a category's levels occur, and last whether a value is missing."""
    codes, found = series.array.codes, np.zeros(len(series.dtype.categories) + 1, bool)
    found.put(codes[:_GLANCE], True)
    if not found[:-1].all():
        found.put(codes, True)
    found[-1] = codes.min(initial=0) < 0
    return found


def _levels(declared: Any, parts: list[Any], named: bool) -> list[str] | None:
    """A column's levels, in the order of a category's own levels, or else sorted. None if the column holds numbers
    after all."""
    import pandas as pd

    values = pd.concat([part.astype(object) for part in parts]).drop_duplicates()
    if is_category := isinstance(declared.dtype, pd.CategoricalDtype):
        orders = {tuple(part.cat.categories.tolist()) for part in parts}
        if len(orders) == 1:
            levels = pd.Series(orders.pop(), dtype=object, name=declared.name)
            return list(dict.fromkeys(map(composed, _texts(levels[levels.isin(values)]).to_pylist())))
    texts = [value for value in values if isinstance(value, str)]
    if not (named or is_category) and pd.to_numeric(values, errors="coerce").notna().all():
        if not texts:
            return None
        if len(texts) < len(values) or not any(map(_CODE.fullmatch, texts)):
            raise ValueError(
                f"The column {declared.name!r} is text that holds numbers, such as {texts[0]!r}. Give it a numeric "
                "dtype if they are quantities, or the dtype 'category' if they are codes."
            )
    _texts(values)  # which refuses what cannot be sorted
    return sorted(set(map(composed, texts))) if texts else _texts(values.sort_values()).to_pylist()


def _fault(series: Any, wrong: Any, cause: str) -> str:
    return f"The column {series.name!r} {cause}, first in the row with the index {series.index[np.argmax(wrong)]}"


def _texts(series: Any) -> Any:
    codes, texts = _factorized(series)
    return texts.take(codes)


def _factorized(series: Any) -> tuple[np.ndarray, Any]:
    """Each row's position among the distinct values, and those as Arrow's texts."""
    if series.dtype == "category" and not (occurs := _occurring(series))[-1]:
        codes, distinct = series.array.codes, series.dtype.categories[occurs[:-1]]
        if len(distinct) < len(series.dtype.categories):
            codes = (np.cumsum(occurs) - 1).take(codes)
    else:
        codes, distinct = series.factorize()
    if (missing := codes < 0).any():
        raise ValueError(f"{_fault(series, missing, 'has missing values')}. Drop those rows, or give them a level.")
    distinct = list(distinct)
    if len({isinstance(value, str) for value in distinct}) > 1:
        raise ValueError(f"The column {series.name!r} mixes text with other values")
    return codes, as_text(pa.array(list(map(str, distinct)), pa.string()))


def _numbers(series: Any) -> np.ndarray:
    try:
        values = series.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The column {series.name!r} has to hold numbers: {error}") from None
    if not (finite := np.isfinite(values)).all():
        raise ValueError(f"Input X contains NaN or infinity. {_fault(series, ~finite, 'has such a value')}.")
    return values


def _positions(series: Any, levels: list[str], counted: np.ndarray | None, penalized: bool) -> np.ndarray:
    codes, texts = _factorized(series)
    found = level_positions(levels, texts).take(codes)
    if (unseen := found < 0 if counted is None else (found < 0) & counted).any():
        level = texts[codes[unseen.argmax()]].as_py()
        fault = _fault(series, unseen, f"has a level that the fit did not see, {level!r}")
        if not penalized:
            raise ValueError(f"{fault}. It has no coefficient. Leave those rows out, or fit with `alpha` above 0.")
        warnings.warn(f"{fault}. The penalty gives it the coefficient 0, in {unseen.sum():,} rows.", stacklevel=1)
    return found


def _encoded(
    part: Any, features: Sequence[Feature], counted: np.ndarray | None, penalized: bool, for_chunk: bool = False
) -> Any:
    columns = [
        _numbers(part[column]) if levels is None else _positions(part[column], levels, counted, penalized)
        for column, levels, _ in features
    ]
    matrix = design_matrix(features, columns)
    return as_chunk(matrix) if for_chunk else matrix
