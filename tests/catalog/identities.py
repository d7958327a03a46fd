"""Rewrites of SystemML, SystemDS and XLA, the paper's examples, and near-misses that are not equal."""

import json
from pathlib import Path

import dask.array as da
import numpy as np
import sparse

import spores_dask as sd
from spores_dask.api.explanation import lift_exactly
from spores_dask.config import Settings
from spores_dask.ir.nodes import Program
from spores_dask.plan.search.budget import Budget
from spores_dask.plan.search.encoding import Encoding
from spores_dask.plan.search.explore import saturate
from spores_dask.plan.search.regions import roots_of
from spores_dask.plan.search.values import Origin, ValueGraph

SIZES = {"m": 7, "n": 5, "k": 3, "l": 4}
IDENTITIES, NON_IDENTITIES = (
    json.loads((Path(__file__).parent / f"{name}.json").read_text()) for name in ("identities", "non_identities")
)


def build(entry):
    """Both sides as Dask arrays, and the left side's value by NumPy."""
    rng, values, arrays = np.random.default_rng(0), dict(SIZES), dict(SIZES)
    for name, axes in entry["shapes"].items():
        shape = tuple(SIZES.get(axis, axis) for axis in axes)
        values[name] = np.asarray(rng.random(shape) + 0.5)
        if name in entry["zero"]:
            values[name], arrays[name] = np.zeros(shape), da.zeros(shape, chunks=3)
        elif name in entry["sparse"]:
            values[name] *= rng.random(shape) < 0.4
            arrays[name] = sd.asarray(sparse.COO.from_numpy(values[name]), chunks=3)
        else:
            arrays[name] = da.from_array(values[name], chunks=3)
    left, right = (da.asarray(eval(entry[side], {"np": da, **arrays})) for side in ("lhs", "rhs"))
    return left, right, eval(entry["lhs"], {"np": np, **values})


def is_derived(left, right):
    """Do the production rules, run on the left side alone, reach the right side?

    The right side only has its constants folded. Neither seeds nor the canonical form take part.
    """
    lifted = lift_exactly(left, right)
    graph, ends = ValueGraph(), []
    for output, settings in zip(lifted.program.outputs, (Settings(), Settings(iteration_limit=0)), strict=True):
        side = Program(lifted.program.nodes, (output,))
        values = graph.insert(side, Origin.WRITTEN)
        regions = roots_of(side, {at for at in values if not side.nodes[at].is_algebraic})
        saturate(Encoding(side, lifted.inputs, graph, values), regions, "reorder-and-expand", settings, Budget(60))
        ends.append(values[output.node].relabel(output.labels))
    graph.flatten_sums()
    return graph.find(ends[0]) == graph.find(ends[1])
