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
import scipy.sparse
from dask.array.core import Array

from ..cluster import connected
from ..io.arrays import as_rows
from ..io.atomic import check_outputs, write_atomically
from ..io.files import find_parts, read_matrix, read_svmlight, read_triplets
from .options import add_columns, add_overwrite, add_scheduler, columns, positive

Rows = Iterable[Sequence[Any]]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a file that `fit` saved")
    parser.add_argument("file", nargs="?", help="rows in svmlight format; for als and pnmf, the cells to predict")
    parser.add_argument(
        "--recommend",
        "--top",
        type=positive,
        metavar="N",
        help="als and pnmf: the N best columns for each row",
    )
    parser.add_argument("--rows", "--users", nargs="+", metavar="ID", help="recommend for these rows only")
    parser.add_argument("--out", metavar="CSV", help="default: standard output")
    add_columns(parser, "a table's row id and column id (default: as in the fit)")
    add_overwrite(parser)
    add_scheduler(parser)


def run(options: argparse.Namespace) -> None:
    from ..models import load

    check_outputs([options.out], [options.model, options.file], options.overwrite)
    model, recommending = load(options.model), bool(options.recommend or options.rows)
    if recommending == bool(options.file):
        raise ValueError("Give either a file to predict, or --recommend N")
    if recommending and not hasattr(model, "row_factors_"):
        raise ValueError(f"{options.model} holds {type(model).__name__}, and only ALS and PNMF can recommend")
    with connected(options.scheduler):
        if recommending:
            rows = _recommendations(model, options.rows, options.recommend or 10)
        elif hasattr(model, "row_factors_"):
            rows = _cells(model, options.file, options.columns)
        else:
            rows = _predictions(model, options.file)
        heading = next(rows)  # after all checks, so that a mistake writes nothing
        with write_atomically(options.out, options.overwrite) if options.out else nullcontext() as file:
            writer = csv.writer(codecs.getwriter("utf-8")(file) if file else sys.stdout, lineterminator="\n")
            writer.writerow(map(_as_text, heading))
            writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def _predictions(model: Any, path: str) -> Iterator[Sequence[Any]]:
    if find_parts(path)[1] in ("Matrix Market", "npz"):
        X = read_matrix(path)
    else:
        X = _features(path, model.n_features_in_, getattr(model, "zero_based_", "auto"))
    values = {"prediction": model.predict(X)}
    if hasattr(model, "classes_") and model.classes_.dtype.kind == "f":
        values["prediction"] = values["prediction"].astype(int)
    if hasattr(model, "predict_proba"):
        values["probability"] = model.predict_proba(X).max(axis=1)
    yield list(values)
    yield from zip(*(column.tolist() for column in values.values()), strict=True)


def _features(path: str, known: int, zero_based: bool | str) -> Array:
    """Held-out rows may name fewer features than the model knows, or more."""
    X = read_svmlight(path, zero_based=zero_based)[0]
    if X.shape[1] < known:
        return read_svmlight(path, known, zero_based=zero_based)[0]
    if X.shape[1] > known:
        warnings.warn(f"{path} has {X.shape[1]:,} features. Only the model's {known:,} are used.", stacklevel=1)
    return X[:, :known]


def _ids(model: Any) -> tuple[np.ndarray, np.ndarray]:
    rows, cols = np.arange(len(model.row_factors_)), np.arange(len(model.col_factors_))
    return getattr(model, "row_ids_", rows), getattr(model, "col_ids_", cols)


def _positions(known: np.ndarray, wanted: Iterable[Any]) -> np.ndarray:
    """-1 for an id that is not known."""
    position = {str(own): n for n, own in enumerate(known.tolist())}
    return np.array([position.get(str(own), -1) for own in wanted], int)


def _factors(factors: np.ndarray, known: np.ndarray, wanted: np.ndarray, noun: str) -> np.ndarray:
    positions = _positions(known, wanted)
    if len(unknown := wanted[positions < 0]):
        message = (
            f"The model does not know {len(unknown):,} of the {len(wanted):,} {noun} ids, such as {str(unknown[0])!r}"
        )
        if len(unknown) == len(wanted):
            raise ValueError(message)
        warnings.warn(f"{message}. They are predicted as {noun}s without observations.", stacklevel=1)
    return factors[positions] * (positions >= 0)[:, None]


def _cells(model: Any, path: str, named: Sequence[str] | None) -> Iterator[Sequence[Any]]:
    from ..models.factors import cell_values

    U, V, (row_ids, col_ids) = model.row_factors_, model.col_factors_, _ids(model)
    if find_parts(path)[1] in ("table", "Parquet"):
        X, own_rows, own_cols = read_triplets(path, columns=columns(named or getattr(model, "id_columns_", None)))
        U, V = _factors(U, row_ids, own_rows, "row"), _factors(V, col_ids, own_cols, "column")
        row_ids, col_ids = own_rows, own_cols
    elif (X := read_matrix(path)).shape != (len(U), len(V)):
        raise ValueError(f"{path} has shape {X.shape}, but the model was fitted to {(len(U), len(V))}")
    rows, cols = as_rows(X).tocoo().coords
    values = cell_values(U[rows], V[cols], model._unobserved_value)
    yield "row", "column", "prediction"
    yield from zip(row_ids[rows].tolist(), col_ids[cols].tolist(), values.tolist(), strict=True)


def _recommendations(model: Any, wanted: list[str] | None, count: int) -> Iterator[Sequence[Any]]:
    from ..models.factors import top_unseen

    U, V, (row_ids, col_ids) = model.row_factors_, model.col_factors_, _ids(model)
    rows = np.arange(len(U)) if wanted is None else _positions(row_ids, wanted)
    if wanted and (rows < 0).any():
        raise ValueError(f"The model knows no row with the id {wanted[rows.argmin()]!r}")
    seen = getattr(model, "seen_", scipy.sparse.csr_array((len(U), len(V))))
    yield "row", "rank", "column", "score"
    for row, cols, scores in zip(row_ids[rows].tolist(), *top_unseen(U, V, seen, rows, count), strict=True):
        best = zip(col_ids[cols[cols >= 0]].tolist(), scores.tolist(), strict=False)
        yield from ((row, rank, column, score) for rank, (column, score) in enumerate(best, 1))
