"""`function`, `iterate` and `grad`: they run a user's function on lazy arrays, and plan what it has put off.

`lazy` has the arrays and `hooks` brings them the calls of other libraries. `operations` finds what a call gives, and
`tape` holds it. `forcing` computes what is needed, by the plans that `programs` keeps.
"""

from .decorator import function
from .specs import Unchanging

__all__ = ["Unchanging", "function"]
