"""The search of one program: first by reordering alone, then, on request, by multiplying sums out.

The rules run on one region after another, within limits of size, iterations and work.
"""

import itertools
from collections.abc import Sequence
from importlib.resources import files

from ...config import Settings
from ...ir.inputs import Input
from ...ir.nodes import Program, Ref
from ...ir.zeros import SPARSE_BELOW, densities
from . import egraph
from .budget import Budget
from .encoding import Encoding
from .regions import Regions, cut, squared_products, squared_small_products
from .rules.equalities import declarations
from .rules.extremes import with_factors_moved
from .rules.joins import factorized, has_joins, large_takes_as_products, offer_sparse_takes
from .rules.rewriter import Rewriter, Rewritten
from .rules.rewrites import ALWAYS, PREPARE, split_fill_values
from .rules.wide_products import offer_wide_products
from .seeds import Seeder
from .values import Origin, ValueGraph

_RELATIONS = files(__package__).joinpath("relations.egg").read_text()


def saturate(encoding: Encoding, regions: Regions, ruleset: str, settings: Settings, budget: Budget) -> None:
    """Adds what the ruleset finds to the encoding's value graph."""
    if not regions.roots or not budget.allows_more():
        return
    sampled = settings.matching == "sample"
    encoded = [encoding.encode(root, regions.atoms) for root in regions.roots]
    found, budget.left = egraph.saturate(
        _RELATIONS + declarations(sampled, ruleset, "".join(region.text for region in encoded)),
        [region.text for region in encoded],
        ruleset,
        sampled,
        int(settings.iteration_limit),
        int(settings.node_limit),
        budget.left,
    )
    budget.allows_more()
    for tables, region in zip(found, encoded, strict=False):
        encoding.decode(tables, region.values)


LEAST_NODE_LIMIT = 300  # for each region of a long program: fewer terms do not reach a product's other orders


class Search:
    """Collects equal forms of a program's values in `graph`."""

    def __init__(self, program: Program, inputs: Sequence[Input], settings: Settings) -> None:
        program = Rewriter(program, inputs, every_source=True).run(*ALWAYS.values()).program
        self.program, self.inputs, self.settings = program, inputs, settings
        self.graph = ValueGraph()
        self._values = self.graph.insert(program, Origin.WRITTEN | Origin.ACCURATE)
        offer_sparse_takes(self.graph, program, inputs, self._values)

    @property
    def outputs(self) -> list[Ref]:
        return [self.graph.find(ref.on(self._values)) for ref in self.program.outputs]

    def reorder(self, budget: Budget) -> bool:
        """Returns whether there was anything to explore."""
        known = len(self.graph.nodes)
        if moved := with_factors_moved(self.program, self.inputs):
            self._prepare(moved.program, self._offer(moved, self._values))
        has_regions = has_joins(self.program) and self._reorder(*self._factorize(self.program, self._values), budget)
        has_regions |= self._reorder(self.program, self._values, budget)
        self.graph.flatten_sums()
        self.graph.accept_all()
        return has_regions or len(self.graph.nodes) > known

    def _reorder(self, program: Program, values: dict[int, Ref], budget: Budget) -> bool:
        program, values = self._prepare(program, values)
        large = program.large(self.inputs)
        squares = squared_products(program, large, densities(program, self.inputs))
        regions = cut(program, large, squares | squared_small_products(program, large))
        roots = [
            root for root in regions.roots if root in large or len(list(regions.interior(program.nodes, root))) > 1
        ]
        self._seed(program, values, regions._replace(roots=roots), expanding=False)
        self._saturate(program, values, regions._replace(roots=roots), "reorder-and-factor", budget)
        return bool(roots)

    def expand(self, basis: Program, budget: Budget) -> bool:
        """Multiplies out the large sums of the *basis*: the best plan that only reorders, and so cannot cancel."""
        if has_joins(basis):
            basis, values = self._factorize(basis, self.graph.insert(basis, Origin.ACCURATE))
            rewritten = large_takes_as_products(basis, self.inputs)
            basis = rewritten.program
            self._offer(rewritten, values)
        values = self.graph.insert(basis, Origin.BASIS | Origin.ACCURATE)
        for at in self._sums_of_sums(basis)[1]:
            self.graph.mark(basis.nodes[at].on(values), Origin.SQUARING)
        known = len(self.graph.nodes)
        program, values = self._prepare(basis, values)
        found = len(self.graph.nodes) > known  # reordering may have made a sum that visits the entries only
        innermost, outermost = (split_fill_values(program, self.inputs, outer) for outer in (False, True))
        for rewritten in (innermost, outermost)[: 1 + (innermost.program != outermost.program)]:
            regions, squaring = self._sums_of_sums(rewritten.program)
            if regions.roots:
                offered, found = self._offer(rewritten, values), True
                for at in squaring:
                    self.graph.mark(rewritten.program.nodes[at].on(offered), Origin.SQUARING)
                self._seed(rewritten.program, offered, regions, expanding=True)
                if rewritten is innermost:
                    self._saturate(rewritten.program, offered, regions, "reorder-and-expand", budget)
        if found:
            self.graph.flatten_sums()
        return found

    def widen(self, program: Program) -> bool:
        """Merges the products of a plan that share a matrix. Returns whether there are any."""
        return offer_wide_products(self.graph, program, self.inputs)

    def _prepare(self, program: Program, values: dict[int, Ref]) -> tuple[Program, dict[int, Ref]]:
        rewritten = Rewriter(program, self.inputs).run(*PREPARE.values())
        return rewritten.program, self._offer(rewritten, values)

    def _factorize(self, program: Program, values: dict[int, Ref]) -> tuple[Program, dict[int, Ref]]:
        """Offers the forms that the laws of joins give. Returns the program that builds the least, and its values."""
        rewritten, equal = factorized(program, self.inputs)
        every = rewritten.program._replace(outputs=(*rewritten.program.outputs, *itertools.chain(*equal)))
        new = self._offer(rewritten._replace(program=every), values)
        for a, b in equal:
            self.graph.merge(a.on(new), b.on(new))
        offer_sparse_takes(self.graph, every, self.inputs, new)
        return rewritten.program, new

    def _offer(self, rewritten: Rewritten, old: dict[int, Ref]) -> dict[int, Ref]:
        """Adds a program's nodes as forms of the values that they stand for. Returns their values."""
        new = self.graph.insert(rewritten.program, Origin.ACCURATE, without=rewritten.cancelling)
        for at, ref in rewritten.counterparts.items():
            if ref.node in new:
                self.graph.merge(old[at], ref.on(new))
        return new

    def _sums_of_sums(self, program: Program) -> tuple[Regions, list[int]]:
        """The sums over a large addition or a squared product, and the latter by themselves. Small values stay whole:
        multiplying them out would gain little. So does a sum of sparse arrays, unless one is a diagonal."""
        nodes, large, density = program.nodes, program.large(self.inputs), densities(program, self.inputs)

        def stays_whole(at: int) -> bool:
            if at not in large:
                return bool(nodes[at].operands)
            diagonals = (density[ref.node] * max(nodes[at].shape) <= 1 for ref in nodes[at].operands)
            return nodes[at].op == "add" and density[at] < SPARSE_BELOW and not any(diagonals)

        regions = cut(program, large, set(filter(stays_whole, range(len(nodes)))))
        sums = {at: None for root in regions.roots for at in regions.interior(nodes, root) if nodes[at].op == "sum"}
        squares = squared_products(program, large, density)
        squaring = [at for at in sums if not squares.isdisjoint(regions.interior(nodes, at))]
        roots = [at for at in sums if at in squaring or any(nodes[n].op == "add" for n in regions.interior(nodes, at))]
        return regions._replace(roots=roots), squaring

    def _seed(self, program: Program, values: dict[int, Ref], regions: Regions, expanding: bool) -> None:
        """Adds the seeds of each region. Seeds are quick, and hold most of the gain. So they are made whatever the
        budget."""
        seeder, nodes = Seeder(program, self.inputs, self.graph, values), program.nodes
        inside = (
            at for root in regions.roots for at in regions.interior(nodes, root) if at == root or nodes[at].op == "sum"
        )
        for at in dict.fromkeys(inside) if self.settings.seeds else ():
            seeder.seed(at, regions.atoms, expanding)

    def _saturate(
        self, program: Program, values: dict[int, Ref], regions: Regions, ruleset: str, budget: Budget
    ) -> None:
        limit = self.settings.node_limit
        busy = sum(len(list(regions.interior(program.nodes, root))) > 3 for root in regions.roots)
        shared = self.settings._replace(node_limit=max(min(LEAST_NODE_LIMIT, limit), limit // max(1, busy)))
        saturate(Encoding(program, self.inputs, self.graph, values), regions, ruleset, shared, budget)
