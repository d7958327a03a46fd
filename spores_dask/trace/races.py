"""`Race`: times work as it is written and as it is planned, to run the faster."""

import math

_MARGIN = 0.95  # a plan has to be clearly faster
_CLOSE = 2.5  # timings that differ by less may have been decided by chance


class Race:
    """The least seconds that each way has taken."""

    __slots__ = ("planned", "runs", "written")

    def __init__(self) -> None:
        self.written = self.planned = math.inf
        self.runs = 0

    def note(self, is_planned: bool, seconds: float) -> None:
        self.runs += 1
        if is_planned:
            self.planned = min(self.planned, seconds)
        else:
            self.written = min(self.written, seconds)

    @property
    def is_won_by_plan(self) -> bool:
        return self.planned < _MARGIN * self.written

    def is_plans_turn(self) -> bool:
        """The winner runs. If it was close, the loser gets another try ever more rarely."""
        is_close = max(self.planned, self.written) < _CLOSE * min(self.planned, self.written)
        is_retry = is_close and self.runs >= 8 and self.runs.bit_count() == 1
        return self.is_won_by_plan != is_retry
