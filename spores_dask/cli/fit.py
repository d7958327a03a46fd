"""Fit a model to a file, and save it."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from ..api.compute import persist
from ..atomic import check_outputs, write_atomically
from ..cluster.connections import connected
from ..io.arrays import asarray
from ..io.files import find_parts
from ..io.formats import TABLES
from ..io.tables import is_frame
from .matrices import is_dense_table, read_labelled, remember, summary
from .observations import for_fitting
from .options import add_overwrite, add_reading, add_scheduler, add_zero_based, add_zeros, positive, reading
from .parameters import KINDS, add_parameters, model_of
from .ratings import read_entries, read_ratings

_FACTORING = ("als", "pnmf", "pca", "recommender")
_WITHOUT_LOOP = ("pca", "recommender")  # that could be resumed
_FOR_TABLES = ("weights", "offset", "trials", "failures", "categorical", "numeric", "columns", "skip_incomplete")
_MOST_FEATURES = 2**24  # of an svmlight file, unless it has more bytes
_SHOWN = 60  # rows of a GLM's summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models = parser.add_subparsers(dest="model", required=True, title="models")
    for name, (_, purpose, _) in KINDS.items():
        command = models.add_parser(name, help=purpose, description=purpose)
        matrices = (
            "triplets or a dense table in CSV or Parquet, Matrix Market, .npz, svmlight, h5ad, zarr or Cell Ranger"
        )
        formats = matrices if name in _FACTORING else "svmlight, or a CSV or Parquet table with --target"
        command.add_argument("file", help=f"{formats}; a file, a folder of parts, a glob in quotes, or a URL")
        command.add_argument("--out", required=True, metavar="PATH", help="where to save the model")
        add_overwrite(command)
        add_parameters(command, name)
        if name in _FACTORING:
            add_reading(command, "a table's row id, column id and value", rated=True)
            if name in ("als", "recommender"):
                add_zeros(command)
        else:
            add_reading(command, "a table's features (default: all other columns)")
            table = command.add_argument_group("a table's columns", "by name, or by position from 0")
            table.add_argument("--target", metavar="NAME", help="what to predict")
            table.add_argument("--weights", metavar="NAME", help="each row's weight")
            if name == "glm":
                table.add_argument("--offset", metavar="NAME", help="is added to the linear predictor, as it is")
                counts = table.add_mutually_exclusive_group()
                counts.add_argument(
                    "--trials", metavar="NAME", help="binomial: the target counts successes out of these"
                )
                counts.add_argument(
                    "--failures", metavar="NAME", help="binomial: the target counts successes beside these"
                )
            for flag, text in (("--categorical", "numbers that are codes"), ("--numeric", "codes that are quantities")):
                table.add_argument(flag, nargs="+", action="extend", metavar="NAME", help=text)
            gaps = command.add_argument_group("missing values", "an empty cell, or NA and the like")
            gaps.add_argument("--skip-incomplete", action="store_true", help="leave their rows out, and count them")
            add_zero_based(command)
            command.add_argument("--n-features", type=positive, help="default: as many as the file has")
            command.add_argument("--no-intercept", dest="fit_intercept", action="store_false", help="fit no intercept")
        if name not in _WITHOUT_LOOP:
            resuming = "a fit that was cut off goes on from there"
            command.add_argument("--checkpoint", metavar="FOLDER", default=argparse.SUPPRESS, help=resuming)
        command.set_defaults(plot=None)
        if name != "pca":
            command.add_argument("--plot", metavar="IMAGE", help="also draw the loss, as .png, .svg or .pdf")
        command.add_argument(
            "--quiet",
            dest="verbose",
            action="store_false",
            default=sys.stderr.isatty(),
            help="no progress bar, as without a terminal",
        )
        add_scheduler(command)


def run(options: argparse.Namespace) -> None:
    check_outputs([options.out, options.plot], [options.file], options.overwrite)
    if options.plot and Path(options.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{options.plot} has to end in .png, .svg or .pdf")
    model = model_of(options.model, options)
    with connected(options.scheduler):
        shape, seconds, findings = (_fit_recommender if options.model == "recommender" else _fit)(model, options)
        if "verbose" in model.get_params():
            model.set_params(verbose=False)
        model.save(options.out, options.overwrite)
    iterations = f"{model.n_iter_} iterations and " if hasattr(model, "n_iter_") else ""
    print(f"Fitted {type(model).__name__} to {shape[0]:,} x {shape[1]:,} in {iterations}{seconds:.1f} s.")
    print(f"{findings} Saved to {options.out}.")
    if options.plot:
        _plot(model, options.plot, options.overwrite)


def _fit_recommender(model: Any, options: argparse.Namespace) -> tuple[tuple[int, int], float, str]:
    data, how = read_ratings(options.file, options, model)
    print(f"Read {options.file}: {how}.\n{summary(data.matrix)}", flush=True)
    start = time.perf_counter()
    model.set_params(columns=reading(options).columns).fit(data)
    return data.matrix.shape, time.perf_counter() - start, model.choice_


def _fit(model: Any, options: argparse.Namespace) -> tuple[tuple[int, int], float, str]:
    data, source, notes, how = _read(options, model)
    if not is_frame(data["X"]):
        data["X"] = persist(asarray(data["X"]))[0]
    size = f"{len(data['X']):,} rows." if is_frame(data["X"]) else summary(data["X"])
    print(f"Read {options.file}: {how}.\n{size}", flush=True)
    start = time.perf_counter()
    model.fit(**data)
    seconds = time.perf_counter() - start
    remember(model, notes)
    model.set_source(**source)
    if options.model == "pca":
        return data["X"].shape, seconds, f"It explains {model.explained_variance_ratio_.sum():.1%} of the variance."
    if options.model == "glm" and is_frame(data["X"]):
        print(model.summary().to_string(float_format="{:.4g}".format, max_rows=_SHOWN))
    found = {"score on this data": f"{model.score(**data):.4f}"} if "y" in data else {}
    for name, word in (("alpha", "cv"), ("theta", "auto")):
        if getattr(options, name, None) == word and hasattr(model, f"{name}_"):
            found[name] = f"{getattr(model, f'{name}_'):.4g}"
    return (
        data["X"].shape,
        seconds,
        ", ".join([f"Loss {model.loss_history_[-1]:.6g}", *map(" ".join, found.items())]) + ".",
    )


def _read(options: argparse.Namespace, model: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], str]:
    """The arguments of `fit` and of `set_source`, what else to remember, and how the file was understood."""
    if options.model in _FACTORING:
        if options.model == "pca" and is_dense_table(options):
            options.format = "dense"
        loaded = read_entries(options.file, options, model)
        # AnnData's names need not differ, and those that repeat identify nothing.
        axes = zip(("row_ids", "col_ids"), loaded.triplets()[1:], strict=True)
        ids = {name: ids if len(np.unique(ids)) == len(ids) else None for name, ids in axes}
        kind = "zarr without ids" if loaded.format == "zarr" and loaded.ids() is None else loaded.format
        id_columns = options.columns[:2] if options.columns and options.format != "dense" else None
        source = {**ids, "id_columns": id_columns, "file_format": kind}
        if options.model == "pca":  # which keeps nothing of the rows
            source["row_ids"] = None
        notes = {"columns": reading(options).columns} if options.model == "pca" else {}
        return {"X": loaded.matrix}, source, notes, loaded.how
    files, kind = find_parts(options.file, reading(options))
    if options.target:
        if options.n_features or options.zero_based is not None:
            raise ValueError(
                "--n-features and --zero-based are for svmlight. Choose a table's features with --columns."
            )
        data, notes, how = for_fitting(options, model)
        return data, {"file_format": kind}, notes, how
    needs = f"{options.model} needs an svmlight file, or a table with --target."
    if kind not in ("svmlight", "table"):
        raise ValueError(f"{options.file} is in {kind} format, which has no labels. {needs}")
    if flags := [name for name in _FOR_TABLES if getattr(options, name, None)]:
        raise ValueError(f"--{flags[0].replace('_', '-')} is for a table with --target")
    try:
        X, y, zero_based = read_labelled(files, options.n_features, None, options)
    except ValueError as error:
        raise ValueError(f"{error}\n{needs}") if kind in TABLES else error from None
    if not options.n_features and X.shape[1] > max(_MOST_FEATURES, sum(file.size for file in files)):
        raise ValueError(
            f"{options.file} has indices up to {X.shape[1]:,}, nearly all unused, and each needs a coefficient. "
            f"The limit is {_MOST_FEATURES:,}, unless --n-features asks for more. Number the features without gaps."
        )
    if options.model != "glm" and abs(y).max(initial=0) >= 2**53:
        raise ValueError(f"{options.file} has labels too long for svmlight's floats to keep apart. Use a table.")
    return {"X": X, "y": y}, {"zero_based": zero_based}, {}, f"svmlight, with indices from {int(not zero_based)}"


def _plot(model: Any, path: str, overwrite: bool) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "iteration", "ylabel": "loss", "title": type(model).__name__})
    axes.plot(range(1, model.n_iter_ + 1), model.loss_history_, ".-")
    with write_atomically(path, overwrite) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower())
