"""Options that several commands share."""

import argparse
from collections.abc import Sequence


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scheduler",
        default="threads",
        metavar="WHERE",
        help="threads (the default), local for a cluster on this machine, a scheduler's address, or a scheduler file",
    )


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", "--force", action="store_true", help="replace files that exist")


def add_columns(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument("--columns", nargs="+", metavar="NAME", help=text)


def columns(names: Sequence[str] | None) -> list[str | int] | None:
    """Numbers are positions."""
    return None if names is None else [int(name) if name.isdecimal() else name for name in names]


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
