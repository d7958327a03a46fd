"""A recommender's files, and its answers as rows of CSV."""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

from ..io.arrays import as_rows
from ..io.files import find_parts, load
from ..io.formats import TABLES
from ..io.triplets import Triplets
from .options import reading


def read_ratings(path: str, options: argparse.Namespace, model: Any, to_predict: bool = False) -> tuple[Triplets, str]:
    """And how the file was understood. Repeats are treated as the model would, unless a flag says otherwise."""
    how = reading(options)._replace(duplicates="sum")
    kind = find_parts(path, how)[1]
    if kind in TABLES:
        how = how._replace(columns=how.columns or model.columns, duplicates=options.duplicates or model._duplicates)
    loaded = load(path, "auto", how._replace(duplicates=options.duplicates or how.duplicates))
    if not to_predict:
        model._check_rated(loaded.has_values)
    return loaded.triplets(), loaded.how


def answers(model: Any, options: argparse.Namespace) -> Iterator[Sequence[Any]]:
    count, lists = options.recommend or 10, {"allow": options.allow, "block": options.block}
    if options.similar:
        found = model.similar_items(options.similar, count, **lists)
    elif options.recommend or options.rows:
        ratings = read_ratings(options.file, options, model)[0] if options.file else None
        found = model.recommend(options.rows, count, ratings=ratings, keep_seen=options.seen is True, **lists)
    else:
        matrix, users, items = read_ratings(options.file, options, model, to_predict=True)[0]
        rows, cols = as_rows(matrix).tocoo().coords
        values = model.predict(users[rows], items[cols])
        yield "user", "item", "prediction"
        yield from zip(users[rows].tolist(), items[cols].tolist(), values.tolist(), strict=True)
        return
    yield tuple(found.columns)
    yield from zip(*(own.tolist() for _, own in found.items()), strict=True)
