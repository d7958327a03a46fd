"""Fit a model to a file, and save it."""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

from ..cluster.connections import connected
from ..io.atomic import check_outputs, write_atomically
from ..io.files import find_parts
from ..io.svmlight import read_svmlight_files
from .matrices import TABLES, read_with_ids
from .options import add_columns, add_overwrite, add_scheduler, positive

_RANK = ("--n-components", "--rank"), positive, "the rank (default: 10)"
_SEED = ("--random-state", "--seed"), int, "seeds the first factors"
_C = ("--C", "-C"), float, "the weight of the loss against the penalty (default: 1)"
_MODELS: dict[str, tuple[str, list[tuple[tuple[str, ...], Any, str]]]] = {
    "als": (
        "factor ratings, by alternating least squares",
        [
            _RANK,
            (("--feedback",), str, "explicit for ratings (the default), or implicit for counts"),
            (("--alpha",), float, "the confidence that one count adds (default: 1)"),
            (("--reg",), float, "the weight of the L2 penalty (default: 0.3)"),
            (("--penalty",), str, "plain, weighted, or auto (the default)"),
            _SEED,
        ],
    ),
    "pnmf": ("factor counts into non-negative parts", [_RANK, _SEED]),
    "glm": (
        "a generalized linear model",
        [
            (
                ("--family",),
                str,
                "gaussian (the default), binomial, poisson, gamma, inverse_gaussian or tweedie",
            ),
            (("--link",), str, "identity, log, sqrt, inverse, inverse_squared, logit, probit or cloglog"),
            (("--alpha",), float, "the weight of the L2 penalty (default: 0)"),
            (("--power",), float, "of the tweedie family (default: 1.5)"),
        ],
    ),
    "l2svm": ("a linear support vector machine", [_C]),
    "mlr": ("multinomial logistic regression", [_C]),
}
_LOOP = [
    (("--max-iter",), positive, "the most iterations"),
    (("--tol",), float, "the share of the loss at which to stop; 0 runs every iteration"),
]
_FACTORING = ("als", "pnmf")
_DEPENDENT = ("alpha", "feedback", "implicit"), ("power", "family", "tweedie")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models = parser.add_subparsers(dest="model", required=True, title="models")
    for name, (summary, own) in _MODELS.items():
        command = models.add_parser(name, help=summary, description=summary)
        formats = "Matrix Market, .npz, svmlight, or CSV, TSV or Parquet triplets" if name in _FACTORING else "svmlight"
        command.add_argument("file", help=f"{formats}; a file or a folder of parts")
        command.add_argument("--out", required=True, metavar="PATH", help="where to save the model")
        add_overwrite(command)
        for flags, kind, text in own + _LOOP:
            command.add_argument(*flags, type=kind, help=text, default=argparse.SUPPRESS)
        if name in _FACTORING:
            add_columns(command, "a table's row id, column id and value, by name or by position from 0")
        else:
            command.add_argument("--n-features", type=positive, help="default: as many as the file has")
            command.add_argument("--no-intercept", dest="fit_intercept", action="store_false", help="fit no intercept")
        command.add_argument(
            "--checkpoint",
            metavar="FOLDER",
            default=argparse.SUPPRESS,
            help="a fit that was cut off goes on from there",
        )
        command.add_argument("--plot", metavar="IMAGE", help="also draw the loss, as .png, .svg or .pdf")
        command.add_argument("--quiet", dest="verbose", action="store_false", help="no progress bar")
        add_scheduler(command)


def run(options: argparse.Namespace) -> None:
    from .. import models

    check_outputs([options.out, options.plot], [options.file], options.overwrite)
    if options.plot and Path(options.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"{options.plot} has to end in .png, .svg or .pdf")
    model = getattr(models, options.model.upper())()
    model.set_params(**{key: value for key, value in vars(options).items() if key in model.get_params()})
    for option, other, needed in _DEPENDENT:
        if option in options and model.get_params().get(other, needed) != needed:
            warnings.warn(f"--{option} has no effect without --{other} {needed}", stacklevel=1)
    with connected(options.scheduler):
        data, source = _read(options)
        start = time.perf_counter()
        model.fit(*data)
        seconds = time.perf_counter() - start
        score = f", score on this data {model.score(*data):.4f}" if len(data) == 2 else ""
        model.set_source(**source).set_params(verbose=False).save(options.out, options.overwrite)
    m, n = data[0].shape
    print(f"Fitted {type(model).__name__} to {m:,} x {n:,} in {model.n_iter_} iterations and {seconds:.1f} s.")
    print(f"Loss {model.loss_history_[-1]:.6g}{score}. Saved to {options.out}.")
    if options.plot:
        _plot(model, options.plot, options.overwrite)


def _read(options: argparse.Namespace) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of `fit`, and those of `set_source`."""
    paths, kind = find_parts(options.file)
    if options.model not in _FACTORING:
        if kind not in ("svmlight", "table"):
            raise ValueError(
                f"{options.file} is in {kind} format, which has no labels. {options.model} needs an svmlight file."
            )
        X, y, zero_based = read_svmlight_files(paths, options.n_features, "auto", "auto")
        return (X, y), {"zero_based": zero_based}
    if options.columns and kind not in TABLES:
        raise ValueError(f"--columns is for tables, and {options.file} is in {kind} format")
    X, row_ids, col_ids, _ = read_with_ids(options.file, options.columns)
    id_columns = options.columns and options.columns[:2]
    return (X,), {"row_ids": row_ids, "col_ids": col_ids, "id_columns": id_columns, "file_format": kind}


def _plot(model: Any, path: str, overwrite: bool) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "iteration", "ylabel": "loss", "title": type(model).__name__})
    axes.plot(range(1, model.n_iter_ + 1), model.loss_history_, ".-")
    with write_atomically(path, overwrite) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower())
