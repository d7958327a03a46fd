"""A binomial target that is not given as shares: two columns of counts, or two words."""

import re
from typing import Any

import numpy as np
import pandas as pd
from dask.array.core import Array

from ..api.compute import compute

_TRIALS = re.compile(r"n|((n|num|total)[_ .]?)?(trials|attempts|total)")


def count_columns(y: Any) -> list[Any]:
    """The successes and the failures, or nothing unless y has two columns."""
    if hasattr(type(y), "iloc") and y.ndim == 2:
        if len(y.columns) != 2:
            return []
        _check_names(*y.columns)
        return [y.iloc[:, [n]][name] for n, name in enumerate(y.columns)]
    if hasattr(type(y), "to_dask_array"):
        return []
    if len(names := getattr(y, "columns", ())) == 2:
        _check_names(*names)
    counts = y if isinstance(y, Array) else np.asarray(y)
    return [counts[:, 0], counts[:, 1]] if counts.shape[1:] == (2,) else []


def _check_names(first: Any, second: Any) -> None:
    """Raises if the names say that the columns are not the successes and then the failures."""
    names = [str(name).lower() for name in (first, second)]
    if _TRIALS.fullmatch(names[0]) or _TRIALS.fullmatch(names[1]) or ("fail" in names[0] and "succe" in names[1]):
        raise ValueError(
            f"The two columns of y count the successes and then the failures, but are named {first!r} and {second!r}. "
            "Give `np.column_stack([successes, failures])`, where the failures are the trials less the successes."
        )


def shares_and_trials(successes: Any, failures: Any) -> tuple[Any, Any]:
    if min(compute(successes.min(), failures.min())) < 0:
        raise ValueError("The two columns of y count the successes and the failures, and so cannot be negative")
    trials = successes + failures
    return successes / np.where(trials > 0, trials, 1), trials


def two_words(y: Any, weights: Any) -> np.ndarray | None:
    """The failure and the success, in a category's order or else sorted. None if y holds numbers."""
    if (labels := _labels(y)) is None:
        return None
    counted = labels[_has_weight(labels, weights)].dropna()
    if not all(isinstance(word, str) for word in counted.unique()):
        raise ValueError("y mixes text with other values")
    words = counted.drop_duplicates().sort_values().tolist()
    if len(words) != 2:
        raise ValueError(f"A binomial y of text needs two different words, but has {len(words):,}: {words[:5]}")
    return np.array(words)


def as_numbers(y: Any, words: np.ndarray | None, weights: Any) -> Any:
    """y with 0 and 1 for the two words, and NaN for a missing one."""
    if (labels := _labels(y)) is None:
        return y
    numbers = pd.Index([] if words is None else words.tolist(), object).get_indexer(labels.astype(object))
    if len(unknown := labels[(numbers < 0) & labels.notna() & _has_weight(labels, weights)]):
        known = "numbers" if words is None else words.tolist()
        raise ValueError(f"y has {unknown.iloc[0]!r}, and the fit had {known}")
    return np.where(numbers < 0, np.nan, numbers)


def _labels(y: Any) -> pd.Series | None:
    """y as a series, unless it holds only numbers."""
    if y is None or getattr(getattr(y, "dtype", None), "kind", "O") in "biuf":
        return None
    (y,) = compute(y) if isinstance(y, Array) else (y,)
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    labels = pd.Series(y if isinstance(y, pd.Series | pd.Categorical) else np.asarray(y, object).ravel())
    distinct = labels.dropna().drop_duplicates().astype(object)
    return None if pd.to_numeric(distinct, errors="coerce").notna().all() else labels


def _has_weight(labels: pd.Series, weights: Any) -> np.ndarray:
    if len(labels) != len(weights):
        raise ValueError(f"Inconsistent numbers of samples: X has {len(weights):,} rows, but y has {len(labels):,}")
    return compute(weights > 0)[0]
