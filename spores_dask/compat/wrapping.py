"""Wraps another library's function in place.

Binding its name to a wrapper would not do. Code that imported the function before us would keep the old one, so that
results would depend on the order of imports. And pickle refuses a function that its name no longer leads to.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any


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
