"""Runs the rules on one region after another, within node, iteration and time limits."""

import time
from importlib.resources import files
from typing import Any

from ..config import Settings
from . import rules
from .encoding import Encoding

_TERMS = ("Scale", "Join", "Union", "Agg", "At", "Rename")
_ANALYSIS_ROUNDS = 40
_SAMPLED_TERMS = 100  # about how many terms take part in an iteration of match sampling


class Saturator:
    """Owns an egglog e-graph, which only the thread that made it may use."""

    def __init__(self, settings: Settings, deadline: float) -> None:
        from egglog.bindings import EGraph

        self.settings, self.deadline = settings, deadline
        self._sampled = settings.matching == "sample"
        self._row_limit = 10 * settings.node_limit + 5000  # of all tables: folding can grow the e-graph too
        self._egraph = EGraph()
        self._run(files(__package__).joinpath("relations.egg").read_text() + rules.declarations(self._sampled))

    def saturate(self, encoding: Encoding, root: int, atoms: set[int], ruleset: str | None, node_limit: int) -> None:
        """Adds what the ruleset finds to the encoding's value graph. With None, only folds constants."""
        self._run("(push)" + encoding.encode(root, atoms))
        self._analyse()
        quiet = 0
        for iteration in range(self.settings.iteration_limit if ruleset else 0):
            sizes = dict(self._run("(print-size)")[0].sizes)
            terms = sum(sizes[name] for name in _TERMS)
            if terms > node_limit or time.perf_counter() > self.deadline:
                break
            period = 1 + terms // _SAMPLED_TERMS if self._sampled else 1
            if self._sampled:
                self._run(f"(set (period) {period}) (set (turn) {iteration % period}) (run tagging {_ANALYSIS_ROUNDS})")
            quiet = 0 if self._run(f"(run {ruleset} 1)")[0].report.updated else quiet + 1
            if quiet >= period:
                break
            self._analyse()
        encoding.decode(self._egraph)
        self._run("(pop)")

    def _analyse(self) -> None:
        self._run(f"(run analysis {_ANALYSIS_ROUNDS} :until (<= {self._row_limit} (get-size!)))")

    def _run(self, text: str) -> Any:
        try:
            return self._egraph.run_program(*self._egraph.parse_program(text))
        except BaseException as error:
            if type(error).__name__ == "PanicException":  # Rust's, which `except Exception` misses
                raise RuntimeError(f"egglog failed: {error}") from error
            raise
