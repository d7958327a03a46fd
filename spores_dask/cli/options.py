"""Options that several commands share."""

import argparse
import re
from collections.abc import Sequence

from ..io.files import ReadOptions
from ..io.formats import FORMATS
from ..io.pieces import DUPLICATES

_PHRASES = {
    "Give the `columns` by name": "Give the columns by name",  # to whichever flag named them
    "give exclude_seen=False": "give --keep-seen",
    "or use Recommender": "or use `spores-dask fit recommender`",
}
_FLAGS = {"sample_weight": "weights", "alpha_W": "alpha-w", "alpha_H": "alpha-h"}  # where the names differ
_JOINED = "max_iter|n_components|n_features|l1_ratio|bias_reg|zero_based|test_size|random_state|" + "|".join(_FLAGS)
_TUNED = "alpha|reg|tol|power|theta|family|link|feedback|penalty|init|dtype|biases|categorical"
_ARGUMENTS = (
    f"{_JOINED}|{_TUNED}|columns|format|delimiter|header|comments|decimal|encoding|keep_na|duplicates|time|overwrite"
)
_VALUE = r"""'[^']*'|"[^"]*"|\w+(?:\.\d+)?"""
_CHOICE = r"""['"]\w+['"]"""
_AFTER_A_VERB = r"(?<=[Rr]aise\ )|(?<=[Ll]ower\ )|(?<=[Gg]ive\ )|(?<=_iter\ or\ )"
_ADVICE = re.compile(
    rf"""(?<![\w/.=-])(?:
        '[^'\n]*'  # a user's text
        | `(?P<given>{_ARGUMENTS})`(?:\ as\ (?P<choice>{_CHOICE}(?:(?:,|\ or)\ {_CHOICE})*|True|False))?
        | `?(?P<set>{_ARGUMENTS})=(?P<value>{_VALUE})(?![\w/]|\.\w)`?
        | (?P<named>{_JOINED}|(?:{_TUNED})(?=\ must\ )|(?:{_AFTER_A_VERB})(?:{_TUNED}))(?![\w/:]|\.\w)
    )""",
    re.VERBOSE,
)


def add_scheduler(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scheduler",
        default="threads",
        metavar="WHERE",
        help="threads (the default), local for a cluster on this machine, a connection file, or a scheduler's address",
    )


def add_overwrite(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--overwrite", "--force", action="store_true", help="replace files that exist")


def add_reading(parser: argparse.ArgumentParser, columns_help: str, rated: bool = False) -> None:
    group = parser.add_argument_group("reading", "needed only where a file can be read in two ways")
    group.add_argument("--columns", nargs="+", metavar="NAME", help=f"{columns_help}, by name or by position from 0")
    group.add_argument("--format", choices=FORMATS, help="csv is any delimited text")
    group.add_argument(
        "--delimiter", type=lambda text: "\t" if text in ("tab", r"\t") else text, help="such as ';' or tab"
    )
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether a table begins with names")
    group.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="a point or a comma")
    group.add_argument("--encoding", help="such as shift_jis or cp1251")
    group.add_argument(
        "--comments", action=argparse.BooleanOptionalAction, help="whether lines such as '# 1' are comments"
    )
    group.add_argument("--keep-na", action="store_true", help="in a column of text, NA and the like are ids or levels")
    usual = "sum, but ratings are " + ("averaged for explicit feedback" if rated else "refused")
    group.add_argument("--duplicates", choices=DUPLICATES, help=f"of the same cell (default: {usual})")


def add_zeros(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--zeros", choices=("rated", "unrated"), help="for explicit feedback, what the zeros of a dense file are"
    )


def add_zero_based(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--zero-based", action=argparse.BooleanOptionalAction, help="whether svmlight's indices count from 0"
    )


def reading(options: argparse.Namespace) -> ReadOptions:
    given = {name: getattr(options, name) for name in ReadOptions._fields if name in options}
    return ReadOptions(**given)._replace(columns=options.columns and columns(options.columns))


def as_flags(message: str) -> str:
    """The message with flags in place of Python's arguments. Users' text in it stays as it is."""
    message = re.sub(r"say that (?:there is|it has) (a|no) `(header|comments)`", _as_switch, message)
    for phrase, replacement in _PHRASES.items():
        message = message.replace(phrase, replacement)
    return _ADVICE.sub(_as_flag, message)


def _as_switch(match: re.Match[str]) -> str:
    return f"give --{'no-' * (match[1] == 'no')}{match[2]}"


def _as_flag(match: re.Match[str]) -> str:
    name = match["given"] or match["set"] or match["named"]
    if not name:
        return match[0]
    value = re.sub("['\"]", "", match["choice"] or match["value"] or "")
    flag = _FLAGS.get(name, name.replace("_", "-"))
    if value in ("True", "False"):
        return f"--{'no-' * (value == 'False')}{flag}"
    if not value and name in ("header", "comments", "zero_based"):
        return f"--{flag} or --no-{flag}"
    return f"--{flag} {value}".strip()


def columns(names: Sequence[str]) -> list[str | int]:
    """The columns that the names mean. Numbers are positions, unless they are in quotes."""
    return [int(name) if name.isdecimal() else re.sub(r"^'(\d+)'$", r"\1", name) for name in names]


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
