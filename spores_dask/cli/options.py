"""Options that several commands share."""

import argparse
import re
from collections.abc import Sequence

from ..io.files import Options
from ..io.formats import FORMATS
from ..io.pieces import DUPLICATES


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scheduler",
        default="threads",
        metavar="WHERE",
        help="threads (the default), local for a cluster on this machine, a connection file, or a scheduler's address",
    )


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", "--force", action="store_true", help="replace files that exist")


def add_reading(parser: argparse.ArgumentParser, columns_help: str, duplicates: str | None = "sum") -> None:
    group = parser.add_argument_group("reading", "needed only where a file can be read in two ways")
    group.add_argument("--columns", nargs="+", metavar="NAME", help=f"{columns_help}, by name or by position from 0")
    group.add_argument("--format", choices=FORMATS, help="csv is any delimited text")
    group.add_argument(
        "--delimiter", type=lambda text: "\t" if text in ("tab", r"\t") else text, help="such as ';' or tab"
    )
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether a table begins with names")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="a point or a comma")
    group.add_argument("--encoding", help="such as shift_jis or cp1251")
    usual = duplicates or "sum, but mean for a recommender of explicit feedback"
    group.add_argument(
        "--duplicates", choices=DUPLICATES, default=duplicates, help=f"of the same cell (default: {usual})"
    )


def reading(options: argparse.Namespace) -> Options:
    given = {name: getattr(options, name) for name in Options._fields if name in options}
    return Options(**given)._replace(columns=options.columns and columns(options.columns))


def as_flags(message: str) -> str:
    """The readers' messages name Python's arguments."""
    flags = re.sub(r"`(columns|format|delimiter|decimal|encoding|duplicates)`", r"--\1", message)
    return flags.replace("`header`", "--header or --no-header")


def columns(names: Sequence[str]) -> list[str | int]:
    """Numbers are positions."""
    return [int(name) if name.isdecimal() else name for name in names]


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
