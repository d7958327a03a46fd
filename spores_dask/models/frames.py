"""A data frame as a linear model's matrix: a column for each number, and one of zeros and ones for each level."""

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

from ..io.arrays import as_chunk, as_sparse, asarray
from ..io.features import Feature, composed, design_matrix, level_positions
from ..io.ids import as_text
from .pairing import in_step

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
        if unknown := [name for name in categorical if name not in self.top.columns]:
            raise ValueError(f"categorical names {unknown[0]!r}, which is not one of X's columns")
        names = [name for name, dtype in self.top.dtypes.items() if name in categorical or not _is_number(name, dtype)]
        found = self._each(_distinct, [names] * len(self.parts), self._split(counted)) if names else []
        levels = {name: _levels(self.top[name], [part[name] for part in found], name in categorical) for name in names}
        return [Feature(name, levels.get(name)) for name in self.top.columns.tolist()]

    def encoded(self, features: Sequence[Feature], counted: np.ndarray | None, penalized: bool) -> Array:
        """A level that the features lack is refused in a row that counts, unless a penalty gives it a coefficient."""
        if not self.lazy:
            return asarray(_encoded(self.parts[0], features, counted, penalized))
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

    def _split(self, counted: np.ndarray | None) -> Sequence[np.ndarray | None]:
        return (
            [None] * len(self.parts) if counted is None else np.split(counted, np.cumsum(self.heights[:-1], dtype=int))
        )

    def _each(self, function: Any, *arguments: Sequence[Any]) -> Sequence[Any]:
        call = dask.delayed(function) if self.lazy else function
        results = list(map(call, self.parts, *arguments))
        return dask.compute(*results) if self.lazy else results


def as_frame(X: Any) -> Frame | None:
    """X as a `Frame`, or None if it is no data frame."""
    if "polars" in sys.modules and isinstance(X, sys.modules["polars"].DataFrame):
        X = X.to_pandas()
    return Frame(X) if hasattr(type(X), "select_dtypes") else None


def _is_number(name: Any, dtype: Any) -> bool:
    if dtype.kind in "mMc":
        raise ValueError(f"The column {name!r} is {dtype}. Make a number of it, or name it in `categorical`.")
    return dtype.kind in "biuf"


def _distinct(part: Any, names: list[Any], counted: np.ndarray | None) -> dict[Any, Any]:
    return {name: (part[name] if counted is None else part[name][counted]).dropna().drop_duplicates() for name in names}


def _levels(declared: Any, parts: list[Any], named: bool) -> list[str] | None:
    """A column's levels, in the order of a category's own levels, or else sorted. None if the column holds numbers
    after all."""
    import pandas as pd

    values = pd.concat([part.astype(object) for part in parts]).drop_duplicates()
    if is_category := isinstance(declared.dtype, pd.CategoricalDtype):
        orders = {tuple(part.cat.categories) for part in parts}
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
    if (missing := series.isna()).any():
        raise ValueError(f"{_fault(series, missing, 'has missing values')}. Drop those rows, or give them a level.")
    codes, distinct = series.factorize()
    if len({isinstance(value, str) for value in distinct}) > 1:
        raise ValueError(f"The column {series.name!r} mixes text with other values")
    return as_text(pa.array(list(map(str, distinct)), pa.string())).take(codes)


def _numbers(series: Any) -> np.ndarray:
    try:
        values = series.to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The column {series.name!r} has to hold numbers: {error}") from None
    if not (finite := np.isfinite(values)).all():
        raise ValueError(f"Input X contains NaN or infinity. {_fault(series, ~finite, 'has such a value')}.")
    return values


def _positions(series: Any, levels: list[str], counted: np.ndarray | None, penalized: bool) -> np.ndarray:
    found = level_positions(levels, texts := _texts(series))
    if (unseen := found < 0 if counted is None else (found < 0) & counted).any():
        fault = _fault(series, unseen, f"has a level that the fit did not see, {texts[unseen.argmax()].as_py()!r}")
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
