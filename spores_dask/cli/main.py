"""Parses the command line, and turns a user's mistake into a message and an exit code."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from distributed import KilledWorker

from ..exceptions import AccuracyError
from ..version import BUILD
from . import bench, cluster, evaluate, explain, fit, predict
from .options import as_flags

MISTAKE, INTERRUPTED = 2, 130
# A worker with other code than ours raises a RuntimeError.
_MISTAKES = ValueError, OSError, MemoryError, ImportError, RuntimeError, KilledWorker, AccuracyError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="spores-dask", description="Sparse machine learning on Dask, at hand-fused speed."
    )
    parser.add_argument("--version", action="version", version=f"spores-dask {BUILD}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (fit, predict, evaluate, explain, cluster, bench):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Predictions are data, and are the same bytes as with --out. The rest is for the eye.
        is_data = options.run is predict.run
        sys.stdout.reconfigure(encoding="utf-8" if is_data else None, errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"warning: {as_flags(str(message))}", file=sys.stderr
            )
            return options.run(options) or 0
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except _MISTAKES as error:
        print(f"spores-dask: error: {as_flags(str(error)) or 'out of memory'}", file=sys.stderr)
        return MISTAKE
    except KeyboardInterrupt:
        print("spores-dask: interrupted", file=sys.stderr)
        return INTERRUPTED
