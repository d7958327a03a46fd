"""Fit a model to a file, and save it."""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

from ..cluster.connections import connected
from ..io.arrays import asarray
from ..io.atomic import check_outputs, write_atomically
from ..io.files import find_parts, load
from ..io.formats import TABLES
from ..io.svmlight import read_svmlight_files
from .matrices import ids_of, remember, summary
from .observations import for_fitting
from .options import add_overwrite, add_reading, add_scheduler, positive, reading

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
    for name, (purpose, own) in _MODELS.items():
        command = models.add_parser(name, help=purpose, description=purpose)
        matrices = "triplets in CSV or Parquet, Matrix Market, .npz, svmlight, h5ad, zarr or Cell Ranger"
        formats = matrices if name in _FACTORING else "svmlight, or a CSV or Parquet table with --target"
        command.add_argument("file", help=f"{formats}; a file, a folder of parts, a glob in quotes, or a URL")
        command.add_argument("--out", required=True, metavar="PATH", help="where to save the model")
        add_overwrite(command)
        for flags, kind, text in own + _LOOP:
            command.add_argument(*flags, type=kind, help=text, default=argparse.SUPPRESS)
        if name in _FACTORING:
            add_reading(command, "a table's row id, column id and value")
        else:
            add_reading(command, "a table's features (default: all other columns)")
            table = command.add_argument_group("a table's columns", "by name, or by position from 0")
            table.add_argument("--target", metavar="NAME", help="what to predict")
            table.add_argument("--weights", metavar="NAME", help="each row's weight")
            if name == "glm":
                table.add_argument("--offset", metavar="NAME", help="is added to the linear predictor, as it is")
            table.add_argument("--categorical", nargs="+", metavar="NAME", help="numbers that are codes of categories")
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
        data, source, notes, how = _read(options)
        data["X"] = asarray(data["X"]).persist()
        print(f"Read {options.file}: {how}.\n{summary(data['X'], options.duplicates)}", flush=True)
        start = time.perf_counter()
        model.fit(**data)
        seconds = time.perf_counter() - start
        score = f", score on this data {model.score(**data):.4f}" if "y" in data else ""
        remember(model, notes)
        model.set_source(**source).set_params(verbose=False).save(options.out, options.overwrite)
    m, n = data["X"].shape
    print(f"Fitted {type(model).__name__} to {m:,} x {n:,} in {model.n_iter_} iterations and {seconds:.1f} s.")
    print(f"Loss {model.loss_history_[-1]:.6g}{score}. Saved to {options.out}.")
    if options.plot:
        _plot(model, options.plot, options.overwrite)


def _read(options: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], str]:
    """The arguments of `fit` and of `set_source`, what else to remember, and how the file was understood."""
    if options.model in _FACTORING:
        loaded = load(options.file, "auto", reading(options))
        ids = dict(zip(("row_ids", "col_ids"), ids_of(loaded), strict=True))
        kind = "zarr without ids" if loaded.format == "zarr" and loaded.ids() is None else loaded.format
        source = {**ids, "id_columns": options.columns and options.columns[:2], "file_format": kind}
        return {"X": loaded.matrix}, source, {}, loaded.how
    files, kind = find_parts(options.file, reading(options))
    if options.target:
        if options.n_features:
            raise ValueError("--n-features is for svmlight. Choose a table's features with --columns.")
        data, notes, how = for_fitting(options)
        return data, {"file_format": kind}, notes, how
    needs = f"{options.model} needs an svmlight file, or a table with --target."
    if kind not in ("svmlight", "table"):
        raise ValueError(f"{options.file} is in {kind} format, which has no labels. {needs}")
    if any(getattr(options, name, None) for name in ("weights", "offset", "categorical", "columns")):
        raise ValueError("--weights, --offset, --categorical and --columns are for a table with --target")
    try:
        X, y, zero_based = read_svmlight_files(files, options.n_features, "auto", "auto", options.duplicates)
    except ValueError as error:
        raise ValueError(f"{error}\n{needs}") if kind in TABLES else error from None
    return {"X": X, "y": y}, {"zero_based": zero_based}, {}, f"svmlight, with indices from {int(not zero_based)}"


def _plot(model: Any, path: str, overwrite: bool) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "iteration", "ylabel": "loss", "title": type(model).__name__})
    axes.plot(range(1, model.n_iter_ + 1), model.loss_history_, ".-")
    with write_atomically(path, overwrite) as file:
        figure.savefig(file, format=Path(path).suffix[1:].lower())
