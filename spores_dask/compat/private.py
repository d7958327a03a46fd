"""Looks up names that other libraries may drop without notice, so that a loss never stops an import."""

import pkgutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..exceptions import OptimizerWarning

losses: set[str] = set()  # of the patches that could not be made


def private(path: str, missing: list[str]) -> Any:
    """The object at "module:attribute". If it is gone, the path joins `missing`, and the result equals nothing."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        missing.append(path.replace(":", "."))
        return object()


@contextmanager
def patching(loss: str) -> Iterator[None]:
    """Guards a patch. If what it changes is gone, the library stays as it is, and a warning states the `loss`."""
    try:
        yield
    except (ImportError, AttributeError, ValueError) as error:  # the last, if a function has become a closure
        losses.add(loss)
        warnings.warn(f"{loss}: spores_dask needs a name that is gone ({error})", OptimizerWarning, stacklevel=3)
