"""A table with a target column, as the linear models are fitted to it and predict from it."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..io.features import Feature, kind_of, name_of, other_columns, read_columns
from ..io.files import Options, find_parts, open_tables
from ..io.ids import as_numpy
from ..io.tables import Table
from .options import columns, reading

_ROLES = {"target": "y", "weights": "sample_weight", "offset": "offset"}  # a flag, and the argument of `fit`
_FEW_LEVELS = 20  # more than this, and nearly one for each row, make a column an id
_TRUTHS = {"true": 1, "false": 0, "yes": 1, "no": 0}
_SHOWN = 20  # features that are printed


def for_fitting(options: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any], str]:
    """The arguments of `fit`, what the model has to remember, and how the table was understood."""
    given = {role: columns([name])[0] for role in _ROLES if (name := getattr(options, role, None))}
    tables = _tables(options.file, reading(options), isinstance(given["target"], str))
    first = tables[0]
    roles = {role: name_of(first, column) for role, column in given.items()}
    others = other_columns(first, list(roles.values()))
    chosen = list(dict.fromkeys(name_of(first, own) for own in columns(options.columns or []))) or others
    categories = {name_of(first, own) for own in columns(options.categorical or [])}
    if not chosen or {*chosen} & {*roles.values()} or categories - {*chosen}:
        raise ValueError(f"{first.name}: the features must be some of {others}, and --categorical some of the features")
    kinds = {own: str if own in categories else kind_of(first, own) for own in chosen} | dict.fromkeys(
        roles.values(), float
    )
    if options.model != "glm" or getattr(options, "family", None) == "binomial":
        kinds[roles["target"]] = kind_of(first, roles["target"])
    try:
        values = read_columns(tables, kinds)
    except ValueError as error:
        raise ValueError(f"{error}\nA column of codes that are not all numbers needs --categorical.") from None
    X = _frame({own: values[own] for own in chosen})
    levels = {name: len(own.cat.categories) for name, own in X.items() if kinds[name] is str}
    for name, count in levels.items():
        if not (options.columns or name in categories) and count > max(_FEW_LEVELS, 0.9 * len(X)):
            raise ValueError(f"The column {name!r} looks like an id, and not like a feature. Choose the `columns`.")
    arguments = {_ROLES[role]: values[column] for role, column in roles.items()}
    if not isinstance(y := arguments["y"], np.ndarray):
        arguments["y"] = (
            _truths(as_numpy(y), "A binomial target, unlike mlr's, is a share")
            if options.model == "glm"
            else as_numpy(y)
        )
    listed = [f"{own!r}" + (f" ({levels[own]:,} levels)" if own in levels else "") for own in chosen]
    listed[_SHOWN:] = [f"and {len(listed) - _SHOWN:,} more"] * (len(listed) > _SHOWN)
    how = f"{first.how}; {', '.join(f'{role} {own!r}' for role, own in roles.items())}; features {', '.join(listed)}"
    return {"X": X, **arguments}, {"offset": roles.get("offset"), "width": first.width}, how


def for_predicting(options: argparse.Namespace, features: Sequence[Feature], notes: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `predict`."""
    offset, named = notes.get("offset"), isinstance(features[0].column, str)
    kinds = {own.column: float if own.levels is None else str for own in features}
    how = reading(options)
    try:
        tables = _tables(options.file, how, named)
    except ValueError as error:
        if len(kinds) > 1 or how.delimiter or "cannot find the delimiter" not in str(error):
            raise
        tables = _tables(options.file, how._replace(delimiter="\t"), named)  # a single column has none
    if not named and tables[0].width != (width := notes.get("width", len(features))):
        raise ValueError(f"{options.file} must have the {width} columns of the table that the model was fitted to")
    truths = [own for own, kind in kinds.items() if kind is float and kind_of(tables[0], own) is str]
    values = read_columns(tables, kinds | dict.fromkeys(truths, str) | ({} if offset is None else {offset: float}))
    values |= {own: _truths(as_numpy(values[own]), f"The column {own!r} has to hold numbers") for own in truths}
    return {"X": _frame({own: values[own] for own in kinds})} | ({} if offset is None else {"offset": values[offset]})


def _frame(columns: dict[Any, Any]) -> Any:
    import pandas as pd

    return pd.DataFrame(
        {
            name: own if isinstance(own, np.ndarray) else own.to_pandas().astype("category")
            for name, own in columns.items()
        }
    )


def _truths(words: np.ndarray, usual: str) -> np.ndarray:
    distinct, places = np.unique(words, return_inverse=True)
    if odd := [own for own in distinct.tolist() if own.lower() not in _TRUTHS]:
        raise ValueError(f"{usual}, true or false, or yes or no, and not {odd[0]!r}")
    return np.array([_TRUTHS[own.lower()] for own in distinct.tolist()], float)[places]


def _tables(path: str, options: Options, named: bool) -> list[Table]:
    files, kind = find_parts(path, options)
    if kind not in ("table", "Parquet"):
        raise ValueError(f"{path} is in {kind} format, and not a table with named columns")
    header = True if named and options.header is None and len(files) == 1 else options.header
    return open_tables(path, files, kind, options._replace(header=header))
