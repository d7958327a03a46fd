"""Elementwise functions by name, on NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

# Functions that are not ufuncs. A "cast" is done by the conversion to the result's dtype.
_OWN: dict[str, Callable[..., Any]] = {
    "where": np.where,
    "cast": lambda x: x,
    "round": lambda x, decimals: np.round(x, decimals.item()),
    "mask": lambda pattern, x: np.where(pattern != 0, x, x.dtype.type(0)),
    "nonnegative": lambda x: np.maximum(x, 0.0),
}


def function_named(name: str) -> Callable[..., Any]:
    """One of our own functions, a NumPy ufunc such as "log", or SciPy's, such as "special.expit"."""
    if name.startswith("special."):
        import scipy.special

        return getattr(scipy.special, name.removeprefix("special."))
    return _OWN.get(name) or getattr(np, name)


def apply(name: str, dtypes: tuple[str, ...], dtype: str, args: list[Any]) -> np.ndarray:
    """The function at the dtypes that NumPy would have chosen."""
    typed = [np.asarray(arg, arg_dtype) for arg, arg_dtype in zip(args, dtypes, strict=True)]
    return np.asarray(function_named(name)(*typed), dtype)
