"""Plans again where a plan finds, as it runs, that it cannot be right for its values."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..config import overriding, settings
from ..exceptions import AccuracyError

Result = TypeVar("Result")


def with_remedies(run: Callable[[], Result], remedies: dict[str, Any]) -> Result:
    """Runs under the options in `remedies`, and again whenever an `AccuracyError` names further ones.

    Those are added to the dict. A loop keeps it, so that it does not meet the same error in each iteration.
    """
    while True:
        with overriding(**remedies):
            try:
                return run()
            except AccuracyError as error:
                if error.remedy.items() <= settings()._asdict().items():
                    raise
                error.__traceback__ = None  # a client keeps the error, and through it would keep the run's futures
                remedies.update(error.remedy)
