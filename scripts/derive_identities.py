"""Prints the paper's table: how many of each method's hand-coded rewrites the relational rules derive."""

import sys
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.catalog.identities import IDENTITIES, build, is_derived

methods = defaultdict(list)
for entry in IDENTITIES:
    methods[entry["source"], entry["name"].partition("/")[0]].append((entry, is_derived(*build(entry)[:2])))
print(f"{'source':9} {'method':34} derived  example")
for (source, method), outcomes in methods.items():
    example, derived = outcomes[0][0], sum(found for _, found in outcomes)
    print(f"{source:9} {method:34} {derived:2} of {len(outcomes):<2} {example['lhs']} -> {example['rhs']}")
derived = sum(found for outcomes in methods.values() for _, found in outcomes)
print(f"{derived} of {len(IDENTITIES)} rewrites are derived.")
sys.exit(derived < len(IDENTITIES))
