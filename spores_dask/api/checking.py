"""The checking mode: an expression on a small corner of its data, optimized and as written."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from ..exceptions import OptimizerWarning
from ..execute.binding import bind
from ..execute.rewriting import Rewriting, solve
from ..io.arrays import sparse_or_dense, to_coo
from ..ir.functions import Call
from ..ir.inputs import Input, Output
from ..ir.interpreter import interpret
from ..ir.nodes import Builder, Node, Program, Ref, parts_of
from ..ir.routines import ROUTINES
from ..lower.parts import Part
from ..plan.machine import Machine
from ..plan.planner import Problem
from ..runtime.chunks import is_sparse

CORNER = 32  # positions along each axis
# So slow that the corner is rewritten, cut and compiled as the whole would be.
_SLOW = Machine(threads=2, entry=1e-4, element=1e-4, multiply_add=1e-4)
_TOLERANCES = {"float32": 1e-4, "float64": 1e-8}


class Check(NamedTuple):
    """The result of `check`, which is true if all arrays agree. `errors` has each planned array's largest difference,
    relative to its largest value."""

    agrees: bool
    errors: tuple[float, ...]

    def __bool__(self) -> bool:
        return self.agrees

    def __str__(self) -> str:
        if not self.errors:
            return "Nothing is optimized, so there is nothing to check."
        verdict = "agree" if self.agrees else "DIFFER"
        return (
            f"On a corner, the optimized and written results {verdict}, by {max(self.errors):.1e} of the largest value."
        )


def check_rewriting(rewriting: Rewriting) -> Check:
    graph = rewriting.new_graph()
    results = [r for part in rewriting.parts if part.lowered for r in _compare(part, _corners(graph, part))]
    return Check(
        all(error <= _TOLERANCES.get(dtype, 0) for error, dtype in results),
        tuple(error for error, _ in results),
    )


def check_if_asked(rewriting: Rewriting) -> None:
    if rewriting.settings.check and not (result := check_rewriting(rewriting)):
        warnings.warn(str(result), OptimizerWarning, stacklevel=5)


def _corners(graph: HighLevelGraph, part: Part) -> list[np.ndarray]:
    """A corner of the first chunk of each input, with the same positions along axes of the same size. They are those of
    the first stored entries, since a corner of a sparse matrix is usually empty."""
    inputs = part.lifted.inputs
    keys = [
        (name, *leaf.chunk_index(tuple(next(n for n, size in enumerate(sizes) if size) for sizes in leaf.chunks)))
        for name, leaf in zip(part.lifted.leaves, inputs, strict=True)
    ]
    get = dask.base.get_scheduler() or dask.threaded.get
    chunks = get(dict(graph.cull(set(keys))), keys) if keys else []
    chunks = [to_coo(chunk) if is_sparse(chunk) else np.asarray(chunk) for chunk in chunks]
    reach: dict[int, int] = {}
    stored: dict[int, list[int]] = {}
    for chunk, leaf in zip(chunks, inputs, strict=True):
        for axis, size in zip(leaf.axes, leaf.shape, strict=True):
            reach[size] = min(reach.get(size, size), chunk.shape[axis])
            stored.setdefault(size, []).extend(
                chunk.coords[axis, :: max(1, chunk.nnz // CORNER)].tolist() if is_sparse(chunk) else ()
            )
    # Where the first chunk is too short, its positions are taken again.
    distinct = {n: list(dict.fromkeys(p for p in (*stored[n], *range(CORNER)) if p < reach[n])) for n in reach}
    picked = {n: np.resize(sorted(indices[:CORNER]), min(n, CORNER)) for n, indices in distinct.items()}
    corners: list[np.ndarray] = []
    for chunk, leaf in zip(chunks, inputs, strict=True):
        for axis, size in zip(leaf.axes, leaf.shape, strict=True):
            chunk = chunk[(slice(None),) * axis + (picked[size],)]
        values = (chunk.todense() if is_sparse(chunk) else chunk).reshape(_shrunk(leaf.shape))
        if leaf.fill:
            has_entry = values != np.frombuffer(leaf.fill, inputs[len(corners) - leaf.pattern_only].dtype)[0]
            values = has_entry if leaf.pattern_only else np.where(has_entry, values, values.dtype.type(0))
        corners.append(values != 0 if leaf.pattern_only else values)
    return corners


def _shrunk(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(min(n, CORNER) for n in shape)


def _on_corner(node: Node) -> Node:
    if node.op == "table":
        node = node._replace(attr=node.attr[:CORNER])
    elif node.op == "lapack":
        node = node._replace(attr=ROUTINES[node.attr].stand_in)
    elif node.op == "top":
        node = node._replace(attr=node.attr._replace(places=min(node.attr.places, CORNER)))
    elif node.op == "map" and node.attr.name in ("unless_all_nan", "unless_empty"):  # a corner may be, by itself
        node = node._replace(attr=Call("maximum", node.attr.dtypes[:1] * 2), operands=node.operands[:1] * 2)
    return node._replace(shape=_shrunk(node.shape), summed=_shrunk(node.summed))


def _corner_program(program: Program) -> Program:
    """The program on the corner. Keys wrap around, and the parts of a concatenation share its positions."""
    builder, new = Builder(), dict[int, Ref]()
    for at, node in enumerate(map(_on_corner, program.nodes)):
        node = node.on(new)
        if node.op == "take":
            wrap = Call("remainder", ("int64",) * 2)
            index = builder.map(wrap, (node.operands[0], builder.const(node.summed[0])), "int64")
            new[at] = builder.like(node, (index, node.operands[1]))
        elif node.op == "concat":
            label, parts = parts_of(node)
            owners = [n for place in range(CORNER) for n, length in enumerate(node.attr) if place < length][:CORNER]
            lengths = Counter(sorted(owners))
            cut = [builder.slice(parts[n], label, range(length), node.dtype) for n, length in lengths.items()]
            new[at] = builder.concat(label, cut, list(lengths.values()), node.dtype)
        else:
            new[at] = builder.like(node, node.operands)
    outputs = (Ref(new[ref.node].node, tuple(range(len(new[ref.node].labels)))) for ref in program.outputs)
    return Program(tuple(builder.nodes), tuple(outputs), frozenset(new[at].node for at in program.vanishing))


def _compare(part: Part, corners: Sequence[np.ndarray]) -> list[tuple[float, str]]:
    lifted = part.lifted
    program = _corner_program(lifted.program)
    nodes = program.nodes
    inputs = tuple(
        Input(
            tuple((n,) for n in c.shape),
            tuple(range(c.ndim)),
            c.ndim,
            leaf.dtype,
            (max(1, leaf.stored * c.size // math.prod(leaf.shape)),) if leaf.sparse else None,
            "memory",
        )
        for leaf, c in zip(lifted.inputs, corners, strict=True)
    )
    outputs = tuple(
        Output(tuple((n,) for n in nodes[ref.node].shape), out.dtype, False)
        for ref, out in zip(program.outputs, part.problem.outputs, strict=True)
    )
    settings = part.problem.settings._replace(expand=bool(part.lowered and part.lowered.expanded), expand_gain=1.0)
    lowered, names = (
        solve(Problem(program, inputs, outputs, _SLOW, settings)),
        [f"corner-{n}" for n in range(len(inputs))],
    )
    data = {
        name: {(name, *[0] * c.ndim): sparse_or_dense(c, i.sparse)}
        for name, c, i in zip(names, corners, inputs, strict=True)
    }
    graph = HighLevelGraph(data, {name: set() for name in names})
    binding = bind(lowered, inputs, names, lifted.scalars, [None] * len(outputs), _SLOW)
    binding.add_to(graph)
    tasks = {key: task for layer in graph.layers.values() for key, task in layer.items()}
    values = dask.get(
        tasks, [(name, *[0] * len(out.chunks)) for name, out in zip(binding.results, outputs, strict=True)]
    )
    expected = interpret(program, inputs, corners, lifted.scalars)
    return [
        (relative_error(v, e.astype(out.dtype)), out.dtype) for v, e, out in zip(values, expected, outputs, strict=True)
    ]


def relative_error(value: Any, expected: Any) -> float:
    """The largest difference, over the largest finite expected value. Equal infinities and NaNs do not differ."""
    value, expected = np.asarray(value, float), np.asarray(expected, float)
    if value.shape != expected.shape:
        return math.inf
    with np.errstate(all="ignore"):
        same = (value == expected) | (np.isnan(value) & np.isnan(expected))
        difference = np.nan_to_num(np.abs(value - expected)[~same], nan=math.inf, posinf=math.inf).max(initial=0)
    return float(difference / (np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1))
