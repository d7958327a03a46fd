"""A recommender's files, and its lists as rows of CSV."""

import argparse
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..io.arrays import as_entries
from ..io.files import Loaded, find_parts, load
from ..io.formats import TABLES
from ..io.triplets import Triplets
from .matrices import count_entries
from .options import reading

_WITH_REPEATS = (*TABLES, "Matrix Market", "svmlight", "npz")


def read_entries(path: str, options: argparse.Namespace, model: Any) -> Loaded:
    """Reads a recommender's entries from a file. Unless a flag says otherwise, repeats are averaged for explicit
    feedback, and else left to the reader."""
    how = reading(options)
    kind = find_parts(path, how)[1]
    if kind in TABLES:
        how = how._replace(columns=how.columns or getattr(model, "columns", None))
    is_explicit, is_dense = getattr(model, "feedback", None) == "explicit", how.format == "dense"
    if kind in _WITH_REPEATS and not (how.duplicates or is_dense):
        how = how._replace(duplicates="mean" if is_explicit else getattr(model, "_duplicates", None))
    loaded = load(path, "auto", how)
    zeros = getattr(options, "zeros", None)
    if not (is_explicit and loaded.is_dense):
        return loaded
    if zeros is None:
        _refuse_zeros(path, loaded)
    return loaded._replace(matrix=as_entries(loaded.matrix, with_zeros=zeros == "rated"))


def _refuse_zeros(path: str, loaded: Loaded) -> None:
    if (count := math.prod(loaded.matrix.shape) - count_entries(as_entries(loaded.matrix, with_zeros=False))) > 0:
        raise ValueError(
            f"{path} has a number for each cell, and a 0 in {count:,} of them, which could be a rating or the lack of "
            "one. Give --zeros rated or --zeros unrated."
        )


def read_ratings(path: str, options: argparse.Namespace, model: Any) -> tuple[Triplets, str]:
    """A recommender's entries, and how the file was understood."""
    loaded = read_entries(path, options, model)
    model._check_rated(loaded.has_values)
    return loaded.triplets(), loaded.how


def lists_of(model: Any, options: argparse.Namespace) -> Iterator[Sequence[Any]]:
    count, limits = options.recommend or 10, {"allow": options.allow, "block": options.block}
    if options.similar:
        found = model.similar_items(options.similar, count, **limits)
    else:
        ratings = read_ratings(options.file, options, model)[0] if options.file else None
        found = model.recommend(options.rows, count, ratings=ratings, keep_seen=options.seen is True, **limits)
    yield tuple(found.columns)
    yield from zip(*(column.tolist() for _, column in found.items()), strict=True)
