"""Runs the rules on one region after another, within limits of size, iterations and work."""

from importlib.resources import files

from ...config import Settings
from . import egraph
from .budget import Budget
from .encoding import Encoding
from .regions import Regions
from .rules.equalities import declarations

_RELATIONS = files(__package__).joinpath("relations.egg").read_text()


def saturate(encoding: Encoding, regions: Regions, ruleset: str, settings: Settings, budget: Budget) -> None:
    """Adds what the ruleset finds to the encoding's value graph."""
    if not regions.roots or not budget.allows_more():
        return
    sampled = settings.matching == "sample"
    encoded = [encoding.encode(root, regions.atoms) for root in regions.roots]
    found, budget.left = egraph.saturate(
        _RELATIONS + declarations(sampled),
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
