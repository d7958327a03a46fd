"""How much work planning may do."""


class Budget:
    """A limit on the search. Work is counted in the seconds that it takes an idle core, and never read off a clock. So
    a busy machine takes longer, and makes the same plan."""

    def __init__(self, seconds: float) -> None:
        self.left = seconds
        self.ran_out = False  # was any work left undone?

    def spend(self, seconds: float) -> None:
        self.left -= seconds

    def allows_more(self) -> bool:
        self.ran_out |= self.left <= 0
        return self.left > 0
