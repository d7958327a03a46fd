"""The search of one program: first by reordering alone, then, on request, by multiplying sums out."""

import time
from collections.abc import Sequence

from ..algebra.density import large_nodes
from ..algebra.inputs import Input
from ..algebra.ir import Program, Ref
from ..config import Settings
from .backgrounds import split_backgrounds
from .encoding import Encoding
from .regions import cut
from .saturation import Saturator
from .seeds import Seeder
from .values import ValueGraph

LEAST_NODE_LIMIT = 300


class Search:
    def __init__(self, program: Program, inputs: Sequence[Input], settings: Settings, deadline: float) -> None:
        self.program, self.inputs, self.settings, self.deadline = program, inputs, settings, deadline
        self.graph = ValueGraph()
        self.out_of_time = False
        self._values = self.graph.insert(program, written=True)
        self._saturator: Saturator | None = None

    @property
    def outputs(self) -> list[Ref]:
        return [self.graph.find(self._values[ref.node].relabel(ref.labels)) for ref in self.program.outputs]

    def reorder(self) -> bool:
        """Returns whether there was anything to explore."""
        return self._explore(self.program, self._values, expanding=False)

    def expand(self) -> bool:
        program, counterparts = split_backgrounds(self.program, self.inputs)
        values = self.graph.insert(program)
        for at, ref in counterparts.items():
            if ref.node in values:
                self.graph.merge(self._values[at], values[ref.node].relabel(ref.labels))
        return self._explore(program, values, expanding=True)

    def _explore(self, program: Program, values: dict[int, Ref], expanding: bool) -> bool:
        nodes, large = program.nodes, large_nodes(program, self.inputs)
        regions = cut(program, large, expanding)
        interiors = {root: list(regions.interior(nodes, root)) for root in regions.roots}
        if expanding:
            roots = [
                root for root in regions.roots if any(nodes[n].op == "add" and n in large for n in interiors[root])
            ]
        else:
            roots = [root for root in regions.roots if len(interiors[root]) > 1 or root in large]
        # Seeds come first: they are quick, and hold most of the gain if time runs out.
        seeder = Seeder(program, self.inputs, self.graph, values)
        for at in dict.fromkeys(at for root in roots for at in interiors[root] if at == root or nodes[at].op == "sum"):
            if self._has_time():
                seeder.seed(at, regions.atoms, expanding)
        encoding = Encoding(program, self.inputs, self.graph, values)
        busy = sum(len(interiors[root]) > 3 for root in roots)
        node_limit = max(min(LEAST_NODE_LIMIT, self.settings.node_limit), self.settings.node_limit // max(1, busy))
        ruleset = "reorder-and-expand" if expanding else "reorder"
        for root in roots:
            if self._has_time():
                self._saturator = self._saturator or Saturator(self.settings, self.deadline)
                self._saturator.saturate(encoding, root, regions.atoms, ruleset, node_limit)
        self._has_time()
        self.graph.flatten_sums()
        return bool(roots)

    def _has_time(self) -> bool:
        self.out_of_time = time.perf_counter() > self.deadline
        return not self.out_of_time
