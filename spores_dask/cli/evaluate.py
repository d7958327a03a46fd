"""Measure a recommender on held-out entries, beside popularity and biases."""

import argparse
from typing import Any

from ..cluster.connections import connected
from ..io.arrays import asarray
from ..io.columns import choose
from ..io.files import find_parts, open_tables
from ..io.formats import TABLES
from ..io.observations import read_columns
from ..io.triplets import Triplets
from .matrices import summary
from .options import add_reading, add_scheduler, add_zeros, columns, positive, reading
from .parameters import KINDS, add_parameters, model_of
from .ratings import read_ratings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", help="users, items and perhaps values. It is split, and a recommender fitted to one part."
    )
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--by", choices=("entry", "user", "time"), help="how to split (default: entry)")
    given.add_argument("--test", metavar="FILE", help="the held-out entries; the first file is then fitted whole")
    given.add_argument("--model", metavar="PATH", help="a saved recommender; the file then has the held-out entries")
    parser.add_argument("--test-size", type=float, default=0.2, help="the share to hold out (default: 0.2)")
    parser.add_argument("--time", metavar="NAME", help="the column of times, for --by time")
    parser.add_argument("-k", type=positive, default=10, help="the length of the lists (default: 10)")
    add_parameters(parser.add_argument_group("the recommender"), "recommender")
    add_reading(parser, "a table's user, item and value", rated=True)
    add_zeros(parser)
    add_scheduler(parser)


def run(options: argparse.Namespace) -> None:
    from .. import evaluation

    if options.time and options.by != "time":
        raise ValueError("--time is for --by time")
    model = _saved(options) if options.model else model_of("recommender", options)
    with connected(options.scheduler):
        data, how = read_ratings(options.file, options, model)
        print(f"Read {options.file}: {how}.\n{summary(data.matrix)}", flush=True)
        if options.model:
            train, test = Triplets(asarray(model._all_ratings()), model.user_ids_, model.item_ids_), data
        elif options.test:
            train, test = data, read_ratings(options.test, options, model)[0]
        elif options.by == "time":
            train, test = _by_time(options, model)
        else:
            seed = getattr(options, "random_state", 0)
            train, test = evaluation.split(data, options.test_size, options.by or "entry", random_state=seed)
        if not options.model:
            print(model.fit(train).choice_)
        print(evaluation.compare(model, train, test, options.k).to_string(float_format="{:.4f}".format, na_rep="-"))


def _saved(options: argparse.Namespace) -> Any:
    from .. import models

    if not isinstance(model := models.load(options.model), models.Recommender):
        raise ValueError(f"{options.model} holds {type(model).__name__}, and --model needs a recommender")
    for flag in KINDS["recommender"].flags:
        if (name := flag.names.split()[0])[2:].replace("-", "_") in options:
            raise ValueError(f"{name} has no effect on a saved model")
    return model


def _by_time(options: argparse.Namespace, model: Any) -> list[Triplets]:
    import pandas as pd

    from ..evaluation.frame_splits import time_column
    from ..evaluation.splits import split
    from ..models.interactions import as_triplets

    how = reading(options)._replace(duplicates=None)
    files, kind = find_parts(options.file, how)
    if kind not in TABLES:
        raise ValueError(f"{options.file} is in {kind} format, which has no times")
    tables = open_tables(options.file, files, kind, how, gaps=True)
    first = tables[0]
    places = [*choose(first, how.columns), time_column(first, options.time and columns([options.time])[0])]
    names = [*("user", "item", "value")[: len(places) - 1], "time"]
    keys = [first.names[n] if first.names else n for n in places]
    if len(set(keys)) < len(keys):
        raise ValueError("The time cannot also be an id or the value. Give --columns.")
    read = read_columns(tables, {key: float if name == "value" else str for key, name in zip(keys, names, strict=True)})
    columns_read = read.take(read.complete("Each entry needs one.")).columns.values()
    frame = pd.DataFrame(
        {
            name: values if name == "value" else values.to_pandas()
            for name, values in zip(names, columns_read, strict=True)
        }
    )
    parts = split(frame, options.test_size, "time")
    return [as_triplets(part, names[:-1], options.duplicates or model._duplicates)[0] for part in parts]
