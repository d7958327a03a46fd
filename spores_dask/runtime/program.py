"""The description of work that the planner hands to workers: plain, picklable tuples.

A *label* is a loop index of one stage. A *box* is a half-open range for each axis of an array. A stage's *split* is
the labels along which its work is divided. Each task has a box of those, and runs it one *slab* at a time: a part
of the box that is small enough for its temporaries to stay in the cache.
"""

import math
from typing import Any, Literal, NamedTuple

Labels = tuple[int, ...]
Range = tuple[int, int]
Box = tuple[Range, ...]

SINGLE = "float32"
LONG_SUM = 1024  # the most terms that are added up in float32
BATCH_BYTES = 64  # of a row's entries, which go through exp or log at once


class Buffer(NamedTuple):
    """An array that stages read or write. It has no axes of length 1."""

    shape: tuple[int, ...]
    dtype: str
    sparse: bool
    reducer: Any = "add"  # that of the stage which writes it


class Op(NamedTuple):
    """One operation of a stage, on the earlier operations at positions `args`.

    `attr` is the buffer of a load, the value of a const, the reducer and the labels of a reduce, the `Call` of
    a map, and for mul and div the positions in `args` whose zeros may be absent
    entries, which stay zero against inf and NaN.
    """

    kind: str  # load, const, add, sub, neg, mul, div, map, reduce; or the method of a stage that is no loop
    args: tuple[int, ...]
    labels: Labels
    dtype: str
    attr: Any = None


class Stage(NamedTuple):
    """`target[labels]` is the last of `ops`, reduced over its other labels.

    If some loads of sparse buffers are `iterated`, only their stored entries are visited. A loop with a `one_hot`
    operation is *keyed*: it visits only that operation's true cells, one in each row.
    """

    target: int
    labels: Labels
    sizes: tuple[int, ...]  # by label
    ops: tuple[Op, ...]
    iterated: tuple[int, ...] = ()
    method: str = "loop"  # one of `stages.METHODS`, or loop, or blas: a loop that is a dense matrix product
    reducer: Any = "add"  # the name of a function with an identity, or a `Top`
    cell_work: float = 0  # of a "recompute": the operations that one cell takes
    split: Labels = ()  # the labels that the pass's box restricts
    reordered: tuple[int, ...] = ()  # the positions in `ops` of the products that the user did not write
    routed: int | None = None  # the label that runs over a route's lines only

    @property
    def iterated_labels(self) -> Labels:
        return tuple(dict.fromkeys(self.ops[self.iterated[0]].labels)) if self.iterated else ()

    @property
    def key(self) -> Op | None:
        """The `one_hot` of a keyed stage. Its labels are those of the rows and of the groups."""
        return next((op for op in self.ops if op.kind == "one_hot"), None) if self.method == "loop" else None

    @property
    def cells(self) -> int:
        """The cells that a stage without an iterated operand visits."""
        if self.method in ("take", "concat"):
            return math.prod(self.sizes[label] for label in self.labels)
        return math.prod(self.sizes) // (self.sizes[key.labels[1]] if (key := self.key) else 1)

    @property
    def summed(self) -> Labels:
        visited = key.labels if (key := self.key) else self.iterated_labels
        return tuple(sorted({*self.ops[-1].labels, *visited} - set(self.labels)))

    @property
    def whole_labels(self) -> set[int]:
        """The labels that no task or slab may cut."""
        inner = {label for op in self.ops if op.kind == "reduce" for label in op.attr[1]}
        if self.method == "lapack":
            return {self.ops[at].labels[0] for at in self.ops[-1].args[2:]}
        if self.method in ("take", "concat"):
            filled = self.ops[self.ops[-1].args[-1]].labels if self.method == "concat" else ()
            return {*filled, *range(len(self.labels), len(self.sizes))}
        if key := self.key:
            return inner | {key.labels[1]}
        if self.method == "top":
            return set(self.labels[-1 - (self.reducer.places > 1) :])
        return inner | {self.labels[-1]} if self.method in ("select", "recompute") else inner

    @property
    def loads(self) -> list[Op]:
        return [op for op in self.ops if op.kind == "load"]

    def box_of(self, labels: Labels, box: Box) -> Box:
        """The part of an array indexed by `labels` that this stage touches within a pass's `box`."""
        split = self.split
        return tuple([box[split.index(label)] if label in split else (0, self.sizes[label]) for label in labels])


def is_long(stage: Stage, reducer: str, labels: Labels) -> bool:
    """Whether the reduction needs a float64 total. A product of few factors may overflow already."""
    return reducer == "multiply" or math.prod(stage.sizes[label] for label in labels) > LONG_SUM


class Slot(NamedTuple):
    """One word of a kernel's argument table, or one column of its table of sparse pieces.

    An array slot holds the address of `buffer[labels]` as `stage` sees it, with its axes in `order`.
    """

    role: str  # extent, height, read, add, staged, assign, scratch, block, batch; for pieces: aligned, emit
    stage: int
    buffer: int
    labels: Labels
    order: tuple[int, ...] = ()


class Kernel(NamedTuple):
    """Stages fused into one loop over the rows of a box, as LLVM's text."""

    source: str
    stages: tuple[Stage, ...]
    slots: tuple[Slot, ...]
    piece_slots: tuple[Slot, ...]
    flat: bool = False  # nothing depends on the row, so all of a piece's entries are run as one row
    block_entries: int = 0  # that a block of rows should have, if the kernel takes such blocks
    is_linear: bool = False  # in its iterated operand, whose entries may then be in any order, and have duplicates


class RankedProduct(NamedTuple):
    """A product of two sparse matrices, and the ranking that takes each of its rows as it is made."""

    stages: tuple[Stage, Stage]

    @property
    def row_label(self) -> int:
        """The label of the rows of the product."""
        product, ranking = self.stages
        return product.labels[ranking.loads[0].labels.index(0)]


Fused = Kernel | RankedProduct


class Pass(NamedTuple):
    """Steps that run together on each slab of a box. Only `outputs` outlive the slab."""

    steps: tuple[Stage | Fused, ...]
    outputs: frozenset[int]

    @property
    def stages(self) -> list[Stage]:
        return [stage for step in self.steps for stage in stages_of(step)]


def stages_of(step: Stage | Fused) -> tuple[Stage, ...]:
    return (step,) if isinstance(step, Stage) else step.stages


class Block(NamedTuple):
    """Where a Dask chunk lies in its buffer, and which of the chunk's axes the buffer keeps."""

    buffer: int
    box: Box
    axes: tuple[int, ...]
    fill: tuple[bytes, str] | None = None  # with its dtype: the value of the cells that the buffer leaves out
    pattern_only: bool = False


class Chunk(NamedTuple):
    """A chunk of a result: `box` of `buffer`, with axis n of the buffer along axis `axes[n]` of the chunk."""

    buffer: int
    box: Box
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    sparse: bool
    chunk_type: str = ""  # of a sparse chunk, if it is not to be COO


class Leg(NamedTuple):
    """A job's part in a routed exchange; see `routes`."""

    action: Literal["list", "index", "send", "work", "return", "add"]
    axes: tuple[tuple[int, int], ...] = ()  # buffers, each with the axis along which it is routed
    span: Range = (0, 0)  # the lines that one worker owns, or for "work" all of them
    reader: int = 0  # the number of the route that "send" serves


class Job(NamedTuple):
    """All that one Dask task does.

    Its arguments are one chunk for each of `blocks`, then one other job's result for each of `takes`. It returns
    `chunk` if there is one, and otherwise the tiles of the buffers in `keep`.
    """

    buffers: dict[int, Buffer]
    partial: frozenset[int]  # buffers whose tiles overlap, and add up
    scalars: tuple[int, ...]  # buffers that are filled from the task's scalar arguments
    blocks: tuple[Block, ...]
    takes: tuple[tuple[int, ...], ...]  # the buffers to take from each result
    passes: tuple[tuple[Pass, tuple[Box, ...]], ...]  # each with its slabs
    keep: tuple[int, ...] = ()
    combine: tuple[tuple[int, Box], ...] = ()  # regions to return as one tile each
    chunk: Chunk | None = None
    single_threaded: bool = False  # must BLAS start no threads?
    extended: bool = False  # is it to run in extended precision from the start?
    allocate: tuple[tuple[int, tuple[int, ...]], ...] = ()  # buffers for other jobs to fill, with their axis order
    leg: Leg | None = None
    rounded: tuple[int, ...] = ()  # float64 totals of float32 terms, which it returns as float32
