"""A table with a target column, as the linear models are fitted to it and predict from it."""

import argparse
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..io.columns import positions
from ..io.features import Column, Feature, composed, level_positions
from ..io.files import ReadOptions, find_parts, open_tables
from ..io.observations import (
    MISSING_WORDS,
    Observations,
    holds_numbers,
    names_of,
    other_columns,
    read_columns,
    spellings,
    without_words,
)
from ..io.tables import Table
from . import targets
from .options import columns, reading

_ROLES = ("target", "trials", "failures", "weights", "offset")  # the flags that name a column
_FEW_LEVELS = 20  # more than this, and nearly one for each row, make a column an id
_MOST_FEATURES = 10_000  # of a table. Each costs a data frame about a millisecond.
_PADDED = re.compile(r"0\d+")
_CATEGORIES = "Mend the cell, or if the column holds categories, give --categorical {}."
_SHOWN = 20  # features that are printed
OFFSET_ADVICE = "Name the column of offsets with --offset NAME, or ask for the rate with --no-offset."
LEAVE_EMPTY = "To leave the predictions of such rows empty, give --skip-incomplete."


def for_fitting(options: argparse.Namespace, model: Any) -> tuple[dict[str, Any], dict[str, Any], str]:
    """The arguments of `fit`, what the model has to remember, and how the table was understood."""
    tables, is_text = tables_of(options.file, reading(options), not options.target.isdecimal())
    first = tables[0]
    if first.width > _MOST_FEATURES and not options.columns:
        raise ValueError(
            f"{first.name} has {first.width:,} columns, and the limit is {_MOST_FEATURES:,}. Choose some with "
            "--columns, or save the table in svmlight format."
        )
    roles = {role: _named(first, [name])[0] for role in _ROLES if (name := getattr(options, role, None))}
    if len({*roles.values()}) < len(roles):
        raise ValueError(f"{' and '.join(f'--{role}' for role in roles)} must each name another column")
    chosen = _named(first, options.columns) or other_columns(first, list(roles.values()))
    if not chosen or {*chosen} & {*roles.values()}:
        raise ValueError(f"{first.name} needs some features besides {list(roles.values())}")
    categories, numbers = _named(first, options.categorical), _named(first, options.numeric)
    target, is_binomial = roles["target"], getattr(model, "family", None) == "binomial"
    is_counts = "trials" in roles or "failures" in roles
    if is_counts and not is_binomial:
        raise ValueError("--trials and --failures are for --family binomial")
    may_be_text = options.model != "glm" or (is_binomial and not is_counts)
    if {*categories} - {*chosen, *[target] * may_be_text} or {*numbers} - ({*chosen} - {*categories}):
        raise ValueError("--categorical and --numeric must name features, and not the same ones")

    kinds = _kinds(first, chosen, categories, numbers) | dict.fromkeys(roles.values(), float)
    if may_be_text and (options.model != "glm" or target in categories or not _holds_numbers(first, target)):
        kinds[target] = str
    whole = read_columns(tables, kinds, {name: _CATEGORIES.format(name) for name in [*chosen, *[target] * may_be_text]})
    words = MISSING_WORDS if is_text and not options.keep_na else ()
    read = _complete(whole, {column: words for column in kinds if kinds[column] is str}, options)

    X = _frame(read, chosen)
    levels = {name: len(X[name].cat.categories) for name in chosen if kinds[name] is str}
    for name, count in levels.items():
        if not (options.columns or name in categories) and count > max(_FEW_LEVELS, 0.9 * len(X)):
            raise ValueError(
                f"The column {name!r} has {count:,} different texts, such as {X[name][0][:60]!r}, as an id or a date "
                f"has. Choose the features with --columns, or give --categorical {name}."
            )
    y, meaning = _target(read, roles, model, target in categories)
    arguments = {"X": X, "y": y}
    if "weights" in roles:
        arguments["sample_weight"] = weights = read.columns[roles["weights"]]
        read.refuse(weights < 0, roles["weights"], "has {}, but a weight cannot be negative.")
    if "offset" in roles:
        arguments["offset"] = read.columns[roles["offset"]]

    listed = [f"{name!r}" + (f" ({levels[name]:,} levels)" if name in levels else "") for name in chosen]
    listed[_SHOWN:] = [f"and {len(listed) - _SHOWN:,} more"] * (len(listed) > _SHOWN)
    named = ", ".join(f"{role} {name!r}{meaning * (role == 'target')}" for role, name in roles.items())
    how = f"{first.how}; {named}; features {', '.join(listed)}"
    if left_out := whole.height - read.height:
        how += f".\nLeft out {left_out:,} of {whole.height:,} rows, which have missing values"
    return arguments, {"offset": roles.get("offset"), "width": first.width}, how


def _named(table: Table, given: Sequence[str] | None) -> list[Column]:
    """The columns that a flag names. A number beyond the last position can only be a name."""
    header = table.names or []
    wanted = [
        str(name) if isinstance(name, int) and name >= table.width and str(name) in header else name
        for name in columns([unicodedata.normalize("NFC", name) for name in dict.fromkeys(given or ())])
    ]
    known = {*range(table.width), *map(str.lower, header)}
    if lacking := [name for name in wanted if (name.lower() if isinstance(name, str) else name) not in known]:
        listed = f"{header[:_SHOWN]}{' and more' * (len(header) > _SHOWN)}" if header else f"0 to {table.width - 1}"
        raise ValueError(f"{table.name} has no column {lacking[0]!r}. It has {listed}.")
    return names_of(table, wanted)


def _holds_numbers(table: Table, column: Column) -> bool:
    return holds_numbers(table, positions(table, [column])[0])


def _kinds(table: Table, chosen: list[Column], categories: list[Column], numbers: list[Column]) -> dict[Column, type]:
    """The type of each feature: float or str. One whose numbers could be codes needs a flag."""
    kinds: dict[Column, type] = {}
    for column, n in zip(chosen, positions(table, chosen), strict=True):
        kinds[column] = float if column in numbers or (column not in categories and holds_numbers(table, n)) else str
        if kinds[column] is float and column not in numbers:
            texts = spellings(table, n)
            if doubtful := sorted(texts if n in table.texts else filter(_PADDED.fullmatch, texts)):
                raise ValueError(
                    f"{table.name}: the column {column!r} has text such as {doubtful[0]!r}, which could be a code or a "
                    f"quantity. Give --categorical {column} or --numeric {column}."
                )
    return kinds


def _with_gaps(read: Observations, words: dict[Column, Sequence[str]]) -> Observations:
    """Makes missing values of some words in each column."""
    gaps = {column: without_words(read.columns[column], missing) for column, missing in words.items()}
    return read._replace(columns=read.columns | gaps)


def _complete(whole: Observations, words: dict[Column, Sequence[str]], options: argparse.Namespace) -> Observations:
    """The rows that a fit uses."""
    read, advice = _with_gaps(whole, words), "To leave such rows out, give --skip-incomplete."
    if any(read.columns[column].null_count > whole.columns[column].null_count for column in words):
        advice += " If NA and the like are levels, give --keep-na."
    if not (complete := read.complete(None if options.skip_incomplete else advice)).any():
        emptiest = max(read.columns, key=lambda column: read.missing(column).sum())
        raise ValueError(f"No row of {options.file} is complete. The column {emptiest!r} lacks the most values.")
    return read.take(complete)


def _target(read: Observations, roles: dict[str, Column], model: Any, as_spelled: bool) -> tuple[np.ndarray, str]:
    """The y of the fit, and in words what was made of the column."""
    column = roles["target"]
    if not hasattr(model, "family"):
        y = targets.labels(read, column, as_spelled)
        return y, f" ({len(np.unique(y)):,} classes)"
    if not isinstance(read.columns[column], np.ndarray):
        y, success = targets.outcomes(read, column)
        return y, f" (the chance of {success!r})"
    if "trials" in roles or "failures" in roles:
        return targets.counts(read, roles), ""
    targets.check_range(read, roles, model)
    return read.columns[column], ""


def for_predicting(
    options: argparse.Namespace, model: Any, features: Sequence[Feature], notes: dict[str, Any]
) -> tuple[dict[str, Any], np.ndarray]:
    """The arguments of `predict`, and which of the table's rows they have."""
    named = isinstance(features[0].column, str)
    tables, is_text = tables_of(options.file, reading(options), named, blanks=True)
    first, names = tables[0], [feature.column for feature in features]
    if not named and first.width != (width := notes.get("width", len(features))):
        raise ValueError(f"{options.file} must have the {width} columns of the table that the model was fitted to")
    header = {name.lower() for name in first.names or ()}
    if named and (lacking := [name for name in names if str(name).lower() not in header]):
        raise ValueError(f"{options.file} lacks the columns {lacking[:_SHOWN]}, which the fit had")
    offset = None if options.no_offset else options.offset or notes.get("offset")
    if isinstance(offset, str) and offset.lower() not in header:
        raise ValueError(f"{options.file} has no column {offset!r} for the offset. {OFFSET_ADVICE}")

    places = dict(zip(names, positions(first, names), strict=True))
    truths = [name for name, levels, _ in features if levels is None and targets.are_truths(first, places[name])]
    kinds = {name: float if levels is None and name not in truths else str for name, levels, _ in features}
    read = read_columns(tables, kinds | ({} if offset is None else {offset: float}))
    words: dict[Column, Sequence[str]] = {
        name: [word for word in MISSING_WORDS if is_text and word not in (levels or ())]
        for name, levels, _ in features
        if kinds[name] is str
    }
    read = _with_gaps(read, words)
    usable = read.complete(None if options.skip_incomplete else LEAVE_EMPTY, anywhere=first.width > 1)
    for name, levels, _ in () if model._is_penalized else features:
        if levels is not None:
            known = level_positions(levels, read.columns[name].fill_null("")) >= 0
            if not options.skip_incomplete:
                read.refuse(usable & ~known, name, f"has {{}}, which the fit did not see. {LEAVE_EMPTY}")
            usable &= known
    if not usable.any():
        raise ValueError(f"Each row of {options.file} has a missing value, or a level that the fit did not see")
    read = read.take(usable)
    read = read._replace(columns=read.columns | {name: targets.truths(read, name) for name in truths})
    X = _frame(read, names).set_axis(np.flatnonzero(usable))
    return {"X": X} | ({} if offset is None else {"offset": read.columns[offset]}), usable


def _frame(read: Observations, names: Sequence[Column]) -> Any:
    import pandas as pd

    def series(values: Any) -> Any:
        if isinstance(values, np.ndarray):
            return values
        encoded = values.dictionary_encode()
        return pd.Categorical(list(map(composed, encoded.dictionary.to_pylist()))).take(encoded.indices.to_numpy())

    return pd.DataFrame({name: series(read.columns[name]) for name in names})


def tables_of(path: str, options: ReadOptions, named: bool = False, blanks: bool = False) -> tuple[list[Table], bool]:
    """The tables, opened with gaps, and whether they are text. With `blanks`, blank lines are rows."""
    files, kind = find_parts(path, options)
    if kind not in ("table", "Parquet"):
        raise ValueError(f"{path} is in {kind} format, and not a table with named columns")
    return open_tables(
        path, files, kind, options, gaps=True, named=named and len(files) == 1, blanks=blanks
    ), kind == "table"
