"""Predict or recommend with a saved model, as CSV."""

import argparse
import codecs
import csv
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
from dask.array.core import Array

from ..atomic import check_outputs, write_atomically
from ..cluster.connections import connected
from ..io.arrays import asarray
from ..io.features import Feature
from ..io.files import find_parts, load
from ..io.formats import TABLES
from ..io.observations import dense_columns
from ..io.sources import File
from ..io.svmlight import filled_lines
from .cells import predicted_cells, predicted_pairs, recommendations, with_gaps
from .matrices import read_labelled, remembered
from .observations import LEAVE_EMPTY, OFFSET_ADVICE, for_predicting, tables_of
from .options import add_overwrite, add_reading, add_scheduler, add_zero_based, add_zeros, positive, reading
from .ratings import lists_of

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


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
    parser.add_argument("--exclude-seen", dest="seen", action="store_false", default=None, help="the default")
    parser.add_argument(
        "--positions", action="store_true", help="als and pnmf without ids: you name rows and columns by position"
    )
    offset = parser.add_mutually_exclusive_group()
    offset.add_argument("--offset", metavar="NAME", help="glm: the column of offsets (default: as in the fit)")
    offset.add_argument("--no-offset", action="store_true", help="glm: predict the rate, with an offset of 0")
    parser.add_argument(
        "--skip-incomplete", action="store_true", help="leave a prediction empty for a missing value or a new level"
    )
    add_zero_based(parser)
    add_zeros(parser)
    parser.add_argument("--out", metavar="CSV", help="default: standard output")
    add_reading(parser, "a table's row id and column id (default: as in the fit)")
    add_overwrite(parser)
    add_scheduler(parser)


def run(options: argparse.Namespace) -> None:
    from .. import models

    check_outputs([options.out], [options.model, options.file], options.overwrite)
    model, recommending = models.load(options.model), bool(options.recommend or options.rows)
    factored = isinstance(model, models.ALS | models.PNMF)
    by_ids = isinstance(model, models.Recommender)
    if (options.offset or options.no_offset) and not isinstance(model, models.GLM):
        raise ValueError(f"{options.model} holds {type(model).__name__}, and only a GLM has an offset")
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
            rows = (lists_of if recommending or options.similar else predicted_pairs)(model, options)
        elif isinstance(model, models.PCA):
            rows = _projections(model, options)
        elif recommending:
            rows = recommendations(model, options)
        elif factored:
            rows = predicted_cells(model, options)
        else:
            rows = _predictions(model, options)
        heading = next(rows)  # after all checks, so that a mistake writes nothing
        with write_atomically(options.out, options.overwrite) if options.out else nullcontext() as file:
            writer = csv.writer(codecs.getwriter("utf-8")(file) if file else sys.stdout, lineterminator="\n")
            writer.writerow(map(_as_text, heading))
            writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: Any) -> Any:
    """A cell, quoted if it could be taken for a formula. A spreadsheet would run text that begins as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def _predictions(model: Any, options: argparse.Namespace) -> Iterator[Sequence[Any]]:
    from ..models import L2SVM, MLR

    files, kind = find_parts(options.file, reading(options))
    if options.columns:
        raise ValueError("--columns is for als and pnmf. Other models take the features that they were fitted to.")
    features = model._features or [Feature(name, None) for name in getattr(model, "feature_names_in_", ())]
    usable = None
    if features and kind in TABLES:
        data, usable = for_predicting(options, model, features, remembered(model))
    elif any(feature.levels is not None for feature in features) or remembered(model):
        raise ValueError(f"{options.file} is in {kind} format, and the model was fitted to a table with named columns")
    elif kind in ("svmlight", "table"):
        data = {"X": _features(files, model.n_features_in_, model.get_source().zero_based, options)}
        usable = filled_lines(files)
    elif kind in TABLES:
        raise ValueError(f"{options.model} was not fitted to a table, and so knows no columns of {options.file}")
    else:
        data = {"X": load(options.file, "auto", reading(options)).matrix}
    if options.no_offset:
        data["offset"] = 0
    elif "offset" not in data and (options.offset or getattr(model, "has_offset_", False)):
        advice = OFFSET_ADVICE if features and kind in TABLES else "Ask for the rate with --no-offset."
        raise ValueError(f"The model needs an offset, and has none from {options.file}. {advice}")
    values = {"prediction": model.predict(**data)}
    if isinstance(model, L2SVM | MLR) and model.classes_.dtype.kind == "f":
        values["prediction"] = values["prediction"].astype(int)
    if isinstance(model, MLR):
        values["probability"] = model.predict_proba(**data).max(axis=1)
    yield list(values)
    lines = (column.tolist() if usable is None else with_gaps(column, usable) for column in values.values())
    yield from zip(*lines, strict=True)


def _projections(model: Any, options: argparse.Namespace) -> Iterator[Sequence[Any]]:
    how, source = reading(options), model.get_source()
    files, kind = find_parts(options.file, how)
    names = source.col_ids if source.file_format == "dense table" else getattr(model, "feature_names_in_", None)
    if names is not None and kind in TABLES:
        yield from _dense_projections(model, names.tolist(), options)
        return
    if kind in TABLES:
        if source.col_ids is None:
            raise ValueError(f"{options.model} has no ids for its columns, and so cannot place those of a table")
        how = how._replace(col_ids=source.col_ids, columns=how.columns or remembered(model).get("columns"))
    if kind == "svmlight":
        zero_based = source.zero_based if source.file_format != "svmlight" else source.col_ids[0] == 0
        X = _features(files, model.n_features_in_, zero_based, options)
        usable = filled_lines(files)
        rows = np.arange(len(usable))
    else:
        loaded = load(options.file, "auto", how)
        X, (rows, cols) = loaded.matrix, loaded.triplets()[1:]
        usable = np.ones(len(rows), bool)
        if loaded.ids() is not None and source.col_ids is not None and not np.array_equal(cols, source.col_ids):
            raise ValueError(f"{options.file} does not have the columns of the fit, in their order")
    values = model.transform(X)
    yield "row", *model.get_feature_names_out()
    yield from zip(rows.tolist(), *(with_gaps(scores, usable) for scores in values.T), strict=True)


def _dense_projections(model: Any, names: list[Any], options: argparse.Namespace) -> Iterator[Sequence[Any]]:
    tables = tables_of(options.file, reading(options), isinstance(names[0], str), blanks=True)[0]
    whole, chosen, label = dense_columns(tables, names)
    usable = whole.complete(None if options.skip_incomplete else LEAVE_EMPTY, anywhere=tables[0].width > 1)
    if not usable.any():
        raise ValueError(f"Each row of {options.file} has a missing value")
    values = model.transform(asarray(np.column_stack([whole.columns[column][usable] for column in chosen])))
    rows = range(whole.height) if label is None else whole.columns[label].to_pylist()
    yield "row", *model.get_feature_names_out()
    yield from zip(rows, *(with_gaps(scores, usable) for scores in values.T), strict=True)


def _features(files: list[File], known: int, fitted: bool | None, options: argparse.Namespace) -> Array:
    """The features of svmlight files, as many as the model knows. Held-out rows may name fewer features than the model
    knows, or more. `fitted` is the fit's `zero_based`."""
    path, (X, _, from_zero) = files[0], read_labelled(files, None, fitted, options)
    is_guessed = fitted is None and options.zero_based is None and not from_zero and X.shape[1] != known
    if is_guessed and read_labelled(files, None, True, options)[0].shape != X.shape:  # or else the file says it
        raise ValueError(
            f"The model does not record whether its features count from 0, and {path} does not show it. "
            "Give --zero-based or --no-zero-based."
        )
    if X.shape[1] < known:
        return read_labelled(files, known, from_zero, options)[0]
    if X.shape[1] > known:
        warnings.warn(f"{path} has {X.shape[1]:,} features. Only the model's {known:,} are used.", stacklevel=1)
    return X[:, :known]
