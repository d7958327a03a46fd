"""A table with a target column, as the linear models are fitted to it and predict from it."""

import argparse
from typing import Any

from ..io.features import Feature, as_vector, design_matrix, feature_of, kind_of, name_of, other_columns, read_columns
from ..io.files import Options, find_parts, open_tables
from ..io.tables import Table
from .options import columns, reading

_ROLES = {"target": "y", "weights": "sample_weight", "offset": "offset"}  # a flag, and the argument of `fit`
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
    if options.model != "glm":
        kinds[roles["target"]] = kind_of(first, roles["target"])
    try:
        values = read_columns(tables, kinds)
    except ValueError as error:
        raise ValueError(f"{error}\nA column of codes that are not all numbers needs --categorical.") from None
    # Without a penalty, all of a category's levels and an intercept would have no one best fit.
    skip_first = options.model == "glm" and options.fit_intercept
    features = [feature_of(own, values[own], skip_first, bool(options.columns) or own in categories) for own in chosen]
    arguments = {_ROLES[role]: as_vector(values[column]) for role, column in roles.items()}
    listed = [f"{own.column!r}" + (f" ({len(own.levels):,} levels)" if own.levels else "") for own in features]
    listed[_SHOWN:] = [f"and {len(listed) - _SHOWN:,} more"] * (len(listed) > _SHOWN)
    how = f"{first.how}; {', '.join(f'{role} {own!r}' for role, own in roles.items())}; features {', '.join(listed)}"
    notes = {"features": features, "offset": roles.get("offset"), "width": first.width}
    return {"X": design_matrix(features, values), **arguments}, notes, how


def for_predicting(options: argparse.Namespace, notes: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `predict`."""
    features, offset = [Feature(*own) for own in notes["features"]], notes.get("offset")
    named = isinstance(features[0].column, str)
    tables = _tables(options.file, reading(options), named)
    if not named and tables[0].width != notes["width"]:
        raise ValueError(
            f"{options.file} must have the {notes['width']} columns of the table that the model was fitted to"
        )
    kinds = {own.column: float if own.levels is None else str for own in features}
    values = read_columns(tables, kinds | ({} if offset is None else {offset: float}))
    return {"X": design_matrix(features, values)} | ({} if offset is None else {"offset": values[offset]})


def _tables(path: str, options: Options, named: bool) -> list[Table]:
    files, kind = find_parts(path, options)
    if kind not in ("table", "Parquet"):
        raise ValueError(f"{path} is in {kind} format, and not a table with named columns")
    header = True if named and options.header is None and len(files) == 1 else options.header
    return open_tables(path, files, kind, options._replace(header=header))
