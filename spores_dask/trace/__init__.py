"""`function`, `iterate` and `grad`: they run a user's function on tracers, and plan what it builds."""

from .arguments import Unchanging
from .decorator import function, steady

__all__ = ["Unchanging", "function", "steady"]
