"""Predict or recommend with a saved model, as CSV."""

import argparse
import codecs
import csv
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import scipy.sparse

from ..cluster import connected
from ..io.arrays import as_rows
from ..io.atomic import check_writable, write_atomically
from ..io.files import find_parts, read_matrix, read_svmlight, read_triplets
from .options import add_scheduler, positive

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
    parser.add_argument("--overwrite", "--force", action="store_true", help="replace the file if it exists")
    add_scheduler(parser)


def run(options: argparse.Namespace) -> None:
    from ..models import load

    if options.out:
        check_writable(options.out, options.overwrite)
    model, recommending = load(options.model), bool(options.recommend or options.rows)
    if recommending == bool(options.file):
        raise ValueError("Give either a file to predict, or --recommend N")
    if recommending and not hasattr(model, "row_factors_"):
        raise ValueError(f"{options.model} holds {type(model).__name__}, and only ALS and PNMF can recommend")
    with connected(options.scheduler):
        if recommending:
            rows = _recommendations(model, options.rows, options.recommend or 10)
        else:
            rows = (_cells if hasattr(model, "row_factors_") else _predictions)(model, options.file)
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
        X = read_svmlight(path, model.n_features_in_, zero_based=getattr(model, "zero_based_", "auto"))[0]
    columns = {"prediction": model.predict(X)}
    if hasattr(model, "classes_") and model.classes_.dtype.kind == "f":
        columns["prediction"] = columns["prediction"].astype(int)
    if hasattr(model, "predict_proba"):
        columns["probability"] = model.predict_proba(X).max(axis=1)
    yield list(columns)
    yield from zip(*(column.tolist() for column in columns.values()), strict=True)


def _factors(model: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Those of the rows and of the columns, and then the ids of each."""
    U, V = model.row_factors_, model.col_factors_ if hasattr(model, "col_factors_") else model.components_.T
    return U, V, getattr(model, "row_ids_", np.arange(len(U))), getattr(model, "col_ids_", np.arange(len(V)))


def _positions(known: np.ndarray, wanted: Iterable[Any], noun: str) -> np.ndarray:
    position = {str(own): n for n, own in enumerate(known.tolist())}
    try:
        return np.array([position[str(own)] for own in wanted], int)
    except KeyError as error:
        raise ValueError(f"The model knows no {noun} with the id {error}") from None


def _cells(model: Any, path: str) -> Iterator[Sequence[Any]]:
    U, V, row_ids, col_ids = _factors(model)
    if find_parts(path)[1] in ("table", "Parquet"):
        X, own_rows, own_cols = read_triplets(path)
        rows, cols = as_rows(X).tocoo().coords
        rows, cols = _positions(row_ids, own_rows, "row")[rows], _positions(col_ids, own_cols, "column")[cols]
    else:
        if (X := read_matrix(path)).shape != (len(U), len(V)):
            raise ValueError(f"{path} has shape {X.shape}, but the model was fitted to {(len(U), len(V))}")
        rows, cols = as_rows(X).tocoo().coords
    values = model.predict(rows, cols) if hasattr(model, "predict") else np.einsum("ek,ek->e", U[rows], V[cols])
    yield "row", "column", "prediction"
    yield from zip(row_ids[rows].tolist(), col_ids[cols].tolist(), values.tolist(), strict=True)


def _recommendations(model: Any, wanted: list[str] | None, count: int) -> Iterator[Sequence[Any]]:
    from ..models.ranking import top_unseen

    U, V, row_ids, col_ids = _factors(model)
    rows = np.arange(len(U)) if wanted is None else _positions(row_ids, wanted, "row")
    seen = getattr(model, "seen_", scipy.sparse.csr_array((len(U), len(V))))
    yield "row", "rank", "column", "score"
    for row, columns, scores in zip(row_ids[rows].tolist(), *top_unseen(U, V, seen, rows, count), strict=True):
        best = zip(col_ids[columns[columns >= 0]].tolist(), scores.tolist(), strict=False)
        yield from ((row, rank, column, score) for rank, (column, score) in enumerate(best, 1))
