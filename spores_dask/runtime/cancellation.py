"""Warns when the terms of a sum that was multiplied out cancel nearly to nothing."""

import sys
import warnings

LOST_BELOW = 1e-11  # of the largest term: at most five digits of the result are left


class CancellationWarning(UserWarning):
    """Multiplying a difference out cost the result most of its digits."""


def check_cancellation(result: float, largest: float) -> None:
    if not abs(result) < LOST_BELOW * largest:
        return
    message = (
        f"Cancellation: terms of up to {largest:.3g} add up to {result:.3g}, so the result has few correct digits "
        "or none. Set spores.expand to false to compute it as written."
    )
    # On a worker, distributed's own `warn` also tells the client.
    getattr(sys.modules.get("distributed"), "warn", warnings.warn)(message, CancellationWarning, stacklevel=2)
