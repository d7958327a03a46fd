"""The means of patching other libraries.

Names that a library may drop without notice are looked up so that a loss never stops an import.

A function is wrapped in place. Binding its name to a wrapper would not do. Code that imported the function before us
would keep the old one, so that results would depend on the order of imports. And pickle refuses a function that its
name no longer leads to.
"""

import functools
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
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


def wrap_in_place(function: Any, wrapper: Callable[..., Any], **names: Any) -> None:
    """Makes `function` call `wrapper(stock, *args, **kwargs)`, where `stock` does what the function did until now.

    `stock` alone sees the given `names` in the place of its module's.
    """
    namespace = function.__globals__ | names if names else function.__globals__
    stock = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__)
    stock.__kwdefaults__ = function.__kwdefaults__
    stock.__annotations__ = function.__annotations__
    vars(stock).update(vars(function))
    function.__code__ = _forward.__code__
    function.__defaults__, function.__kwdefaults__ = None, {"_spores_call": functools.partial(wrapper, stock)}
    function.__wrapped__ = stock  # where `inspect` finds the signature and the source


def _forward(*args: Any, _spores_call: Any, **kwargs: Any) -> Any:
    return _spores_call(*args, **kwargs)
