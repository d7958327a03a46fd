"""Predict or recommend with a saved model, as CSV."""

import argparse
import codecs
import csv
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from dask.array.core import Array

from ..cluster.connections import connected
from ..io.arrays import as_rows
from ..io.atomic import check_outputs, write_atomically
from ..io.features import Feature
from ..io.files import find_parts, load
from ..io.formats import TABLES
from ..io.sources import File
from ..io.svmlight import read_svmlight_files
from .matrices import remembered
from .observations import for_predicting
from .options import add_overwrite, add_reading, add_scheduler, columns, positive, reading
from .ratings import answers

Rows = Iterable[Sequence[Any]]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_WITHOUT_IDS = {
    "npz": ("rows", "columns"),
    "zarr without ids": ("rows", "columns"),
    "svmlight": ("rows",),
}  # what a format does not even number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a file that `fit` saved")
    parser.add_argument(
        "file",
        nargs="?",
        help="rows, in svmlight format or as the table of the fit; for als, pnmf and recommender, the cells to "
        "predict; with --recommend, a recommender's new ratings",
    )
    parser.add_argument(
        "--recommend",
        "--top",
        type=positive,
        metavar="N",
        help="recommender, als and pnmf: the N best columns for each row",
    )
    parser.add_argument("--rows", "--users", nargs="+", metavar="ID", help="recommend for these rows only")
    parser.add_argument("--similar", nargs="+", metavar="ID", help="recommender: list the items that are like these")
    parser.add_argument("--allow", nargs="+", metavar="ID", help="recommender: list only these items")
    parser.add_argument("--block", nargs="+", metavar="ID", help="recommender: never list these")
    parser.add_argument(
        "--keep-seen", dest="seen", action="store_true", default=None, help="also list a row's own columns"
    )
    parser.add_argument(
        "--exclude-seen", dest="seen", action="store_false", default=None, help="the default, but for pnmf"
    )
    parser.add_argument("--out", metavar="CSV", help="default: standard output")
    add_reading(parser, "a table's row id and column id (default: as in the fit)", duplicates=None)
    add_overwrite(parser)
    add_scheduler(parser)


def run(options: argparse.Namespace) -> None:
    from .. import models

    check_outputs([options.out], [options.model, options.file], options.overwrite)
    model, recommending = models.load(options.model), bool(options.recommend or options.rows)
    factored = isinstance(model, models.ALS | models.PNMF)
    by_ids = isinstance(model, models.Recommender)
    options.duplicates = options.duplicates or (None if by_ids else "sum")
    if not by_ids and (options.similar or options.allow or options.block):
        raise ValueError(
            f"{options.model} holds {type(model).__name__}. --similar, --allow and --block need a recommender."
        )
    if options.similar and (options.file or options.rows):
        raise ValueError("--similar takes neither a file nor --users")
    if not (recommending or options.similar) and (options.allow or options.block or options.seen is not None):
        raise ValueError("--allow, --block, --keep-seen and --exclude-seen are for --recommend N")
    if recommending == bool(options.file) and not (by_ids and (recommending or options.similar)):
        raise ValueError("Give either a file to predict, or --recommend N")
    if recommending and not (factored or by_ids):
        raise ValueError(
            f"{options.model} holds {type(model).__name__}, and only Recommender, ALS and PNMF can recommend"
        )
    with connected(options.scheduler):
        if by_ids:
            rows = answers(model, options)
        elif isinstance(model, models.PCA):
            rows = _projections(model, options)
        elif recommending:
            rows = _recommendations(model, options.rows, options.recommend or 10, options.seen)
        elif factored:
            rows = _cells(model, options)
        else:
            rows = _predictions(model, options)
        heading = next(rows)  # after all checks, so that a mistake writes nothing
        with write_atomically(options.out, options.overwrite) if options.out else nullcontext() as file:
            writer = csv.writer(codecs.getwriter("utf-8")(file) if file else sys.stdout, lineterminator="\n")
            writer.writerow(map(_as_text, heading))
            writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def _predictions(model: Any, options: argparse.Namespace) -> Iterator[Sequence[Any]]:
    from ..models import L2SVM, MLR

    files, kind = find_parts(options.file, reading(options))
    if options.columns:
        raise ValueError("--columns is for als and pnmf. Other models take the features that they were fitted to.")
    features = model._features or [Feature(name, None) for name in getattr(model, "feature_names_in_", ())]
    if (notes := remembered(model)) or (features and kind in TABLES):
        data = for_predicting(options, features, notes)
        if "offset" not in data and getattr(model, "has_offset_", False):
            warnings.warn("The fit had an offset, which these predictions lack", stacklevel=1)
    elif kind in ("svmlight", "table"):
        data = {"X": _features(files, model.n_features_in_, model.get_source().zero_based, options.duplicates)}
    elif kind in TABLES:
        raise ValueError(f"{options.model} was not fitted to a table, and so knows no columns of {options.file}")
    else:
        data = {"X": load(options.file, "auto", reading(options)).matrix}
    values = {"prediction": model.predict(**data)}
    if isinstance(model, L2SVM | MLR) and model.classes_.dtype.kind == "f":
        values["prediction"] = values["prediction"].astype(int)
    if isinstance(model, MLR):
        values["probability"] = model.predict_proba(**data).max(axis=1)
    yield list(values)
    yield from zip(*(column.tolist() for column in values.values()), strict=True)


def _projections(model: Any, options: argparse.Namespace) -> Iterator[Sequence[Any]]:
    how, source = reading(options), model.get_source()
    files, kind = find_parts(options.file, how)
    if kind in TABLES:
        if source.col_ids is None:
            raise ValueError(f"{options.model} has no ids for its columns, and so cannot place those of a table")
        how = how._replace(col_ids=source.col_ids, columns=how.columns or remembered(model).get("columns"))
    if kind == "svmlight":
        zero_based = source.zero_based if source.file_format != "svmlight" else source.col_ids[0] == 0
        X = _features(files, model.n_features_in_, zero_based, options.duplicates)
        rows = np.arange(X.shape[0])
    else:
        loaded = load(options.file, "auto", how)
        X, (rows, cols) = loaded.matrix, loaded.triplets()[1:]
        if loaded.ids() is not None and source.col_ids is not None and not np.array_equal(cols, source.col_ids):
            raise ValueError(f"{options.file} does not have the columns of the fit, in their order")
    values = model.transform(X)
    yield "row", *model.get_feature_names_out()
    yield from ((row, *own) for row, own in zip(rows.tolist(), values.tolist(), strict=True))


def _features(files: list[File], known: int, zero_based: bool | None, duplicates: str) -> Array:
    """Held-out rows may name fewer features than the model knows, or more."""
    path = files[0]
    X, _, from_zero = read_svmlight_files(files, None, "auto", "auto" if zero_based is None else zero_based, duplicates)
    if zero_based is None and not from_zero and X.shape[1] != known:
        warnings.warn(
            f"The model does not record how its features were numbered, and {path} does not show it. Index 1 is taken "
            "for the first position. To settle it, call the model's set_source(zero_based=...) before saving it.",
            stacklevel=1,
        )
    if X.shape[1] < known:
        return read_svmlight_files(files, known, "auto", from_zero, duplicates)[0]
    if X.shape[1] > known:
        warnings.warn(f"{path} has {X.shape[1]:,} features. Only the model's {known:,} are used.", stacklevel=1)
    return X[:, :known]


def _ids(model: Any) -> tuple[np.ndarray, np.ndarray]:
    """Those of the rows and of the columns. Where the model has none, positions stand in, with a warning."""
    source, ids, unnamed = model.get_source(), [], []
    axes = {"rows": (source.row_ids, model.row_factors_), "columns": (source.col_ids, model.col_factors_)}
    for noun, (own, factors) in axes.items():
        ids.append(np.arange(len(factors)) if own is None else own)
        if own is None or noun in _WITHOUT_IDS.get(source.file_format, ()):
            unnamed.append(noun)
    if unnamed:
        warnings.warn(
            f"The model has no ids for its {' and '.join(unnamed)}, so they are positions from 0, both where you name "
            "them and in the output. To use ids, run `spores-dask fit` on a table, or in Python call the model's "
            "set_source(row_ids, col_ids) before saving it.",
            stacklevel=1,
        )
    return ids[0], ids[1]


def _positions(known: np.ndarray, wanted: Iterable[Any]) -> np.ndarray:
    """-1 for an id that is not known."""
    position = {str(own): n for n, own in enumerate(known.tolist())}
    return np.array([position.get(str(own), -1) for own in wanted], int)


def _checked_positions(known: np.ndarray, wanted: np.ndarray, noun: str) -> np.ndarray:
    """The positions of the ids, with a word on those that have none."""
    positions = _positions(known, wanted)
    if len(unknown := wanted[positions < 0]):
        message = (
            f"The model does not know {len(unknown):,} of the {len(wanted):,} {noun} ids, such as {str(unknown[0])!r}"
        )
        if len(unknown) == len(wanted):
            raise ValueError(message)
        warnings.warn(f"{message}. They are predicted as {noun}s without observations.", stacklevel=1)
    return positions


def _cells(model: Any, options: argparse.Namespace) -> Iterator[Sequence[Any]]:
    row_ids, col_ids = _ids(model)
    row_at, col_at = np.arange(len(row_ids)), np.arange(len(col_ids))
    path, how, fitted = options.file, reading(options), model.get_source().id_columns
    if fitted is not None and not how.columns and find_parts(path, how)[1] in TABLES:
        how = how._replace(columns=columns(fitted.tolist()))
    loaded = load(path, "auto", how)
    X, (own_rows, own_cols) = loaded.matrix, loaded.triplets()[1:]
    if loaded.ids() is not None:
        row_at, col_at = _checked_positions(row_ids, own_rows, "row"), _checked_positions(col_ids, own_cols, "column")
        row_ids, col_ids = own_rows, own_cols
    elif X.shape != (shape := (len(row_ids), len(col_ids))):
        raise ValueError(f"{path} has shape {X.shape}, but the model was fitted to {shape}")
    elif not (np.array_equal(own_rows, row_ids) and np.array_equal(own_cols, col_ids)):
        warnings.warn(
            f"{path} does not number its rows and columns as the model does. They are matched by position, and the "
            "output names them as the model does.",
            stacklevel=1,
        )
    rows, cols = as_rows(X).tocoo().coords
    values = model.predict_cells(row_at[rows], col_at[cols])
    yield "row", "column", "prediction"
    yield from zip(row_ids[rows].tolist(), col_ids[cols].tolist(), values.tolist(), strict=True)


def _recommendations(
    model: Any, wanted: list[str] | None, count: int, keep_seen: bool | None
) -> Iterator[Sequence[Any]]:
    row_ids, col_ids = _ids(model)
    rows = np.arange(len(row_ids)) if wanted is None else _positions(row_ids, wanted)
    if wanted and (rows < 0).any():
        raise ValueError(f"The model knows no row with the id {wanted[rows.argmin()]!r}")
    found = model.recommend(rows, count, return_scores=True, exclude_seen=None if keep_seen is None else not keep_seen)
    yield "row", "rank", "column", "score"
    for row, cols, scores in zip(row_ids[rows].tolist(), *found, strict=True):
        best = zip(col_ids[cols[cols >= 0]].tolist(), scores.tolist(), strict=False)
        yield from ((row, rank, column, score) for rank, (column, score) in enumerate(best, 1))
