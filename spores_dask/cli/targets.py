"""A table's target column, as the labels or the numbers that a model is fitted to."""

import re
from typing import Any

import numpy as np

from ..io.features import Column, composed
from ..io.observations import Observations, spellings
from ..io.tables import Table

_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_WHOLE = re.compile(r"([-+]?(?:0|[1-9]\d{0,17}))(?:[.,]0+|)")
_FRACTION = re.compile(r"(?i)[-+]?\d*[.,]\d+(e[-+]?\d+)?")
_FEW_CLASSES = 20


def _spelled(read: Observations, column: Column) -> tuple[list[str], np.ndarray]:
    """The column's distinct texts, and the position of each row's among them."""
    encoded = read.columns[column].dictionary_encode()
    return list(map(composed, encoded.dictionary.to_pylist())), encoded.indices.to_numpy()


def labels(read: Observations, column: Column, as_spelled: bool) -> np.ndarray:
    """The class of each row. Classes are integers only if each of them is one, and else stay as the file spells
    them."""
    texts, places = _spelled(read, column)
    matches = list(filter(None, map(_WHOLE.fullmatch, texts)))
    advice = f"To keep each spelling as a class, give --categorical {column}."
    if not as_spelled and len(matches) == len(texts):
        numbers = np.array([int(match[1]) for match in matches])
        is_first = np.isin(np.arange(len(texts)), np.unique(numbers, return_index=True)[1])
        read.refuse(~is_first[places], column, f"has {{}}, and the same number in another spelling. {advice}")
        return numbers[places]
    if not as_spelled and sum(map(bool, map(_FRACTION.fullmatch, texts))) > min(_FEW_CLASSES, max(2, read.height / 2)):
        raise ValueError(f"The column {column!r} looks like a quantity, which `spores-dask fit glm` predicts. {advice}")
    return np.array(texts)[places]


def are_truths(table: Table, n: int) -> bool:
    """Whether the column at a position begins with true and false, or yes and no."""
    return any(text.lower() in _TRUTHS for text in spellings(table, n))


def truths(read: Observations, column: Column) -> np.ndarray:
    """A column as numbers: 1 for true or yes, and 0 for false or no."""
    texts, places = _spelled(read, column)
    values = np.array([_TRUTHS.get(text.lower(), np.nan) for text in texts])[places]
    read.refuse(np.isnan(values), column, "has {}, but has to hold numbers, or true and false, or yes and no.")
    return values


def outcomes(read: Observations, column: Column) -> tuple[np.ndarray, str]:
    """A binomial target of two words as ones and zeros, and the word that counts 1: yes, or the later when sorted."""
    texts, places = _spelled(read, column)
    if all(text.lower() in _TRUTHS for text in texts):
        return truths(read, column), next((text for text in texts if _TRUTHS[text.lower()]), "true")
    words = np.array(texts)[places]
    first, *others = dict.fromkeys(texts)
    if not others:
        raise ValueError(f"The column {column!r} has only {first!r}, and a binomial target needs two words")
    cause = f"has {{}} after {first!r} and {others[0]!r}. A binomial target has two words, and `spores-dask fit mlr`"
    read.refuse((words != first) & (words != others[0]), column, f"{cause} takes more.")
    success = max(first, others[0])
    return (words == success).astype(float), success


def counts(read: Observations, roles: dict[str, Column]) -> np.ndarray:
    """The successes and the failures of a binomial target, as two columns."""
    successes = read.columns[roles["target"]]
    for column in (roles[role] for role in ("target", "trials", "failures") if role in roles):
        read.refuse(read.columns[column] < 0, column, "has {}, but a count cannot be negative.")
    failures = read.columns[roles["trials"]] - successes if "trials" in roles else read.columns[roles["failures"]]
    read.refuse(failures < 0, roles["target"], "has {}, which is more than the row's trials.")
    return np.column_stack([successes, failures])


def check_range(read: Observations, roles: dict[str, Column], model: Any) -> None:
    """Names the line of a value that the GLM's family cannot have."""
    y, power = read.columns[roles["target"]], model._loss().power
    if power is None:
        advice = "For counts, give --trials NAME or --failures NAME. For two codes, give --categorical"
        outside, allowed = (y < 0) | (y > 1), f"between 0 and 1. {advice} {roles['target']}"
    elif power >= 2:
        outside, allowed = y <= 0, "positive"
    else:
        outside, allowed = (y < 0) & (power > 0), "non-negative"
    if "weights" in roles:
        outside &= read.columns[roles["weights"]] > 0
    read.refuse(outside, roles["target"], f"has {{}}, but a {model.family} target must be {allowed}.")
