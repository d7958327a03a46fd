"""The cost model: seconds of one thread for each way to run an operator, and the least that any plan can take."""

import math
from collections.abc import Sequence

from ..ir.functions import CHEAP, DIVISION
from ..ir.inputs import Input
from ..ir.loops import ITERATIONS, Loop
from ..ir.nodes import Node, Program, UnknownOperatorError
from .machine import Machine
from .traffic import dealt

STAGE = 15e-6  # to start a stage from Python
_LANE = 0.1  # one lane of a vector operation, in entry visits
_IN_CACHE = 0.2  # an operation on vectors in the cache, beside one on an element in memory
_UNCACHED_CELLS = 3e6  # an array of this size misses the last-level cache at nearly every read
_WEIGHTS = {"add": CHEAP, "mul": CHEAP, "sum": CHEAP, "fold": CHEAP, "copy": CHEAP, "scale": CHEAP / 4, "div": DIVISION}


def _weight(node: Node) -> float:
    """The cost of a node for each cell, in arithmetic operations."""
    if node.op == "map":
        return CHEAP if node.dtype == "bool" else node.attr.function.cost
    if node.op not in _WEIGHTS:
        raise UnknownOperatorError(node, "the cost model")
    return _WEIGHTS[node.op]


def _misses(lanes: float, cells: float) -> float:
    """The entry visits spent waiting for a row of an array that outgrows the caches."""
    return (6 + 0.4 * lanes) * min(1.0, (cells / _UNCACHED_CELLS) ** 2)


class Rates:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def dense(self, node: Node, cells: float, streams: bool = False) -> float:
        """An elementwise operator or a reduction, over dense cells in memory, or with `streams` in the cache."""
        weight = _weight(node)
        operations = _IN_CACHE * weight if streams else 0.5 if node.summed else 0.5 + weight / 2
        return STAGE + cells * self.machine.element * operations

    def rank(self, cells: float, entries: float, lines: float, places: int) -> float:
        """The seconds for finding the best few of each line, among dense cells or entries."""
        return (
            3 * STAGE
            + 0.5 * cells * self.machine.element
            + (25 * entries + 20 * lines * places**1.5) * self.machine.entry
        )

    def lapack(self, node: Node, matrix_cells: float) -> float:
        """The seconds for factorizing each matrix, and substituting each right side."""
        rows = node.summed[0]
        steps = (matrix_cells / 3 + node.size) * rows
        return (
            5 * STAGE + 4 * steps * self.machine.multiply_add + 12 * (matrix_cells + node.size) * self.machine.element
        )

    def move(self, node: Node) -> float:
        """The seconds for a dense `take` or `concat`, which copy a run of cells for each position or part."""
        if node.op == "concat":
            runs = len(node.attr) * node.size / sum(node.attr)
            return STAGE * len(node.attr) + (node.size + 4 * runs) * self.machine.element
        runs = math.prod(node.shape[label] for label in node.operands[0].labels)
        lanes = node.size / runs
        waiting = runs * _misses(lanes, lanes * node.summed[0]) * self.machine.entry
        if lanes > max(runs, node.summed[0]):  # columns of a tall table, which lies row by row
            runs = 4 * lanes
        return STAGE + (node.size + runs) * self.machine.element + waiting

    def cancellation_check(self, cells: float) -> float:
        """The seconds for comparing each cell of a sum with its terms."""
        return 4 * STAGE + cells * self.machine.element

    def skip(self, stored: float) -> float:
        """A stage that is handed this many cells or entries, and seldom reads them."""
        return STAGE + 0.25 * stored * self.machine.entry

    def blas(self, multiply_adds: float, cells: float, batches: float) -> float:
        return STAGE + multiply_adds * self.machine.multiply_add + (0.5 * cells + 60 * batches) * self.machine.element

    def traverse(self, entries: float, patterns: int) -> float:
        """A loop over the entries of a sparse array, or of the union of several."""
        return 2 * STAGE + entries * (0.7 if patterns == 1 else 45) * self.machine.entry

    def visit(self, entries: float, lanes: float, scattered: bool, cells: float) -> float:
        """The seconds for adding `lanes` numbers for each entry of a loop into `cells` dense cells."""
        adding = (0.7 + 2 * _LANE * lanes + 2 * _misses(lanes, cells)) if scattered else _LANE * lanes
        copies = self.machine.threads if scattered else 1  # each thread scatters into its own, and they are added
        return STAGE + entries * (0.3 + adding) * self.machine.entry + cells * copies * self.machine.element

    def emit(self, entries: float, lanes: float, sorts: bool) -> float:
        """The seconds for storing `lanes` numbers for each entry of a loop as a sparse array."""
        return 2 * STAGE + entries * lanes * (100 if sorts else 2) * self.machine.entry

    def sparse_product(self, stored: float, multiply_adds: float, entries: float) -> float:
        return 20 * STAGE + (40 * stored + 6 * multiply_adds + 60 * entries) * self.machine.entry

    def scattered_product(self, stored: float, multiply_adds: float, cells: float) -> float:
        """The seconds for a product of two sparse matrices, into dense rows."""
        return 5 * STAGE + (8 * stored + 1.5 * multiply_adds) * self.machine.entry + 0.5 * cells * self.machine.element

    def sampled_product(self, stored: float, entries: float, row_length: float) -> float:
        return 5 * STAGE + (8 * stored + entries * (10 + 3 * row_length)) * self.machine.entry

    def transpose(self, copy: Input) -> float:
        """The seconds for making a transposed copy, on all threads. Each task deals a piece to every other."""
        machine = self.machine
        dealing = dealt(16 * copy.stored, min(machine.threads, count := len(copy.chunks[0])), count, machine)
        return copy.stored * 25 * machine.entry / machine.threads + machine.call + dealing.seconds(machine)

    def compute(self, node: Node, entries: float, lanes: float) -> float:
        """An operator at each entry of a loop."""
        vectorized = lanes > 1 and (node.op != "map" or "library" not in node.attr.function.code)
        each = _LANE * lanes + (0.6 if node.summed else 0) if vectorized else lanes / 3
        return entries * _weight(node) * each * self.machine.entry

    def gather(self, entries: float, lanes: float, cells: float) -> float:
        """The seconds for reading a dense array at each entry of a loop."""
        return entries * (0.3 + _LANE * lanes + _misses(lanes, cells)) * self.machine.entry

    def look_up(self, entries: float, stored: float, same_pattern: bool) -> float:
        """The seconds for reading a sparse array at each entry of a loop."""
        return STAGE + (entries if same_pattern else 25 * entries + 25 * stored) * self.machine.entry


def floor_of(program: Program, inputs: Sequence[Input], rates: Rates, loop: Loop | None) -> float:
    nodes = [program.nodes[at] for at in program.needed]
    if any(node.op in ("eye", "copy") for node in nodes):
        return 0.0  # a plan may read only a diagonal
    operands = (program.nodes[ref.node] for node in nodes for ref in node.operands)
    read = {node.attr: inputs[node.attr] for node in operands if node.op == "leaf"}

    def visiting(entries: int) -> float:
        return rates.traverse(entries, 1) + rates.visit(entries, 0, False, 0)

    def summing(cells: int) -> float:
        return rates.dense(Node("sum", (), (), (cells,)), cells)

    def share(slot: int) -> float:
        return 1 / ITERATIONS if loop and slot in loop.constant else 1

    # Beside a pattern, a dense input may be read at its entries only. And one operator reads several at once.
    if any(leaf.sparse for leaf in read.values()) or any(node.op == "one_hot" for node in nodes):
        matrices = {slot: leaf for slot, leaf in read.items() if leaf.sparse and len(leaf.shape) > 1}
        return sum((visiting(leaf.stored) - visiting(0)) * share(slot) for slot, leaf in matrices.items())
    return max(((summing(leaf.stored) - summing(0)) * share(slot) for slot, leaf in read.items()), default=0.0)
