"""`function`: builds and plans an expression once, then only binds new arguments to the plan."""

from .arguments import Unchanging
from .decorator import function, steady

__all__ = ["Unchanging", "function", "steady"]
