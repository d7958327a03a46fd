"""Keeps reordered products within the range of floats.

`(A @ B) @ v` may run as `A @ (B @ v)`, and `B @ v` may overflow or underflow where no written value does. The
processor's status flags tell of that at no cost. Most underflows are harmless, so a flag only has the step's values
looked at. If those are extreme, the job runs again in *extended precision*, whose exponents reach 4,932, and so do
the jobs that read its results. If it is an earlier job whose underflow turns out to matter, that is an error.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..exceptions import AccuracyError
from ..ir.functions import Call
from .program import Box, Fused, Job, Kernel, Op, Pass, Stage
from .store import Store

EXTENDED = np.dtype(np.longdouble).name
_HUGE, _TINY = 0.3, 0.9  # powers of a dtype's largest and smallest numbers, past which a value is extreme
# The functions that the search also applies to values of its own.
_LINEAR_MAPS = ("mask", "absolute", "reciprocal", "cast", "absorbing", "maximum", "minimum", "where")
_SLAB_CELLS = 2**20

_libc = ctypes.cdll.ucrtbase if os.name == "nt" else ctypes.PyDLL(None)
_test_flags, _clear_flags = _libc.fetestexcept, _libc.feclearexcept
_ALL_FLAGS = 0x3F


def _flags_of(operation: Callable[[], float]) -> int:
    _clear_flags(_ALL_FLAGS)
    operation()
    return _test_flags(_ALL_FLAGS)


# Each kind of processor has its own bits.
_INEXACT = _flags_of(lambda: sys.float_info.max / 7)
_FLAGS = {
    "overflow": _flags_of(lambda: sys.float_info.max * 3) & ~_INEXACT,
    "underflow": _flags_of(lambda: sys.float_info.min * sys.float_info.min) & ~_INEXACT,
}


class OutOfRangeError(Exception):
    """Raised when the job has to run again in extended precision."""


class History(NamedTuple):
    """What happened in a job or in those before it. It travels with the job's result, unless nothing did."""

    underflowed: bool = False
    extended: bool = False


def report_flags() -> None:
    """Reports the flags that compiled code has raised as NumPy reports its own, before a ufunc clears them."""
    flags = _test_flags(_ALL_FLAGS)
    for kind, bits in _FLAGS.items():
        if flags & bits and isinstance(monitor := np.geterrcall(), RangeMonitor):
            monitor(kind, bits)


class RangeMonitor:
    """Follows the steps of one job. NumPy calls it for each overflow and underflow."""

    def __init__(self, earlier: History) -> None:
        self.earlier, self.underflowed = earlier, earlier.underflowed
        self._raised: set[str] = set()
        self._largest: dict[tuple[int, Box], float] = {}  # of the factors' regions, which many slabs and stages share

    def __call__(self, kind: str, _: int) -> None:
        self._raised.add(kind)

    def begin_step(self) -> None:
        self._raised.clear()
        _clear_flags(_ALL_FLAGS)

    def raise_if_flagged(self) -> None:
        """Raises if the step may have left the range of its floats, without looking at its values."""
        report_flags()
        if self._raised:
            raise OutOfRangeError

    def end_step(self, stages: list[Stage], store: Store, slab: Box) -> None:
        """Raises if a step has left the range of its floats. `stages` are those of the step that have reordered
        products."""
        report_flags()
        self.underflowed |= "underflow" in self._raised
        if not (self._raised or self.underflowed):
            return
        for stage in stages:
            has_huge_factor = any(self._is_huge(op, stage, store, slab) for op in _factors(stage))
            if has_huge_factor and self.earlier.underflowed:
                raise AccuracyError(
                    "A product was reordered, and left the range of floats in that order. Scale its factors nearer "
                    "to 1, or set spores.precision to 'extended'.",
                    precision="extended",
                )
            if has_huge_factor or self._has_lost_target(stage, store, slab):
                raise OutOfRangeError

    def _is_huge(self, load: Op, stage: Stage, store: Store, slab: Box) -> bool:
        if "float" not in load.dtype or not store.tiles[load.attr]:
            return False
        if (region := (load.attr, stage.box_of(load.labels, slab))) not in self._largest:
            self._largest[region] = max(map(_largest_finite, store.values(*region)), default=0)
        return self._largest[region] > np.finfo(stage.ops[stage.reordered[0]].dtype).max ** _HUGE

    def _has_lost_target(self, stage: Stage, store: Store, slab: Box) -> bool:
        if not store.tiles[stage.target]:  # it never leaves its kernel
            return False
        if "float" not in stage.ops[-1].dtype:  # it counts entries
            return False
        parts = store.values(stage.target, stage.box_of(stage.labels, slab))
        largest = np.max([np.abs(values).max(initial=0) for values in parts], initial=0)
        if "overflow" in self._raised and not np.isfinite(largest):
            return True
        return "underflow" in self._raised and largest < np.finfo(stage.ops[-1].dtype).tiny ** _TINY


def _factors(stage: Stage) -> Iterator[Op]:
    """The loads that reach a reordered product by arithmetic alone."""
    reached = set(stage.reordered)
    for at, op in reversed(list(enumerate(stage.ops))):
        if at in reached and op.kind == "load":
            yield op
        elif at in reached and (op.kind != "map" or op.attr.name in _LINEAR_MAPS):
            reached.update(op.args)


def _largest_finite(values: np.ndarray) -> float:
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))  # which takes no memory
    return largest if np.isfinite(largest) else np.abs(values).max(initial=0, where=np.isfinite(values))


def in_extended_precision(job: Job) -> Job:
    """The same job without kernels, with its sums and products in extended precision."""
    if np.finfo(EXTENDED).maxexp == np.finfo(float).maxexp:
        raise AccuracyError(
            "A product was reordered, and left the range of floats in that order. This platform has no wider "
            "floats, so scale its factors nearer to 1."
        )
    passes = tuple(_extended_pass(work, slabs) for work, slabs in job.passes)
    kept = {*job.scalars, *(block.buffer for block in job.blocks)}
    kept.update(stage.target for work, _ in passes for stage in work.stages if not is_extensible(stage))
    buffers = {
        number: buffer._replace(dtype=EXTENDED)
        if "float" in buffer.dtype and number not in kept and isinstance(buffer.reducer, str)
        else buffer
        for number, buffer in job.buffers.items()
    }
    return job._replace(buffers=buffers, passes=passes)


def is_extensible(stage: Stage) -> bool:
    return stage.method in ("loop", "blas", "take", "concat")


def _extended_pass(work: Pass, slabs: tuple[Box, ...]) -> tuple[Pass, tuple[Box, ...]]:
    steps: list[Stage | Fused] = []
    for step in work.steps:
        for part in step.stages if isinstance(step, Kernel) else [step]:
            if isinstance(part, Stage) and is_extensible(part):
                part = part._replace(ops=_extended_ops(part), reordered=())
            steps.append(part)
    if not slabs[0]:
        return work._replace(steps=tuple(steps)), slabs
    # The values that a kernel had in registers are now stored, so the slabs are cut finer.
    dense = (stage for stage in work.stages if is_extensible(stage) and not stage.iterated)
    row_cells = max((stage.cells // stage.sizes[stage.split[0]] for stage in dense), default=1)
    rows = max(1, _SLAB_CELLS // row_cells)
    finer = (
        ((low, min(low + rows, last)), *rest) for (first, last), *rest in slabs for low in range(first, last, rows)
    )
    return work._replace(steps=tuple(steps)), tuple(finer)


def _extended_ops(stage: Stage) -> tuple[Op, ...]:
    """A loop reduces in the dtype of its last operation, so one that ends in a load gets a cast."""
    ops, last = tuple(map(_extended_op, stage.ops)), stage.ops[-1]
    if stage.method == "loop" and last.kind == "load" and "float" in last.dtype:
        return *ops, Op("map", (len(ops) - 1,), tuple(dict.fromkeys(last.labels)), EXTENDED, Call("cast", (EXTENDED,)))
    return ops


def _extended_op(op: Op) -> Op:
    if "float" not in op.dtype or op.kind == "load":
        return op
    if op.kind != "map":
        return op._replace(dtype=EXTENDED)
    if op.attr.name not in _LINEAR_MAPS or op.attr.dtypes[-1] != op.dtype:
        return op
    return op._replace(dtype=EXTENDED, attr=op.attr._replace(dtypes=(EXTENDED,) * len(op.args)))
