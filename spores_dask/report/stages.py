"""A schedule as rows of a table: one for each stage."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..lift.leftovers import Leftover
from ..lower.jobs import Template
from ..lower.lowering import Once
from ..lower.schedule import Schedule
from ..plan.machine import Machine
from ..plan.stock import leftover_seconds
from ..runtime.program import Kernel, Stage
from .notation import Text, index_name, name_of

_METHODS = {
    "blas": "BLAS",
    "product": "sparse product",
    "eye": "identity",
    "table": "constant",
    "one_hot": "one entry for each index",
    "top": "ranking",
    "lapack": "LAPACK",
    "select": "lists the cells that lost their digits",
    "recompute": "as written, for the listed cells only",
    "patch": "with lost digits mended",
}


class StageSummary(NamedTuple):
    """One stage of a plan. Stages of one `group` run in the same tasks, and share those tasks' figures."""

    name: str
    formula: str
    method: str
    shape: tuple[int, ...]
    density: float
    seconds: float  # on one thread
    needs: tuple[str, ...]
    group: int
    tasks: int
    bytes_moved: int
    task_bytes: int


class StepLeft(NamedTuple):
    """A step that stays Dask's. Its seconds are those of one pass over what it reads and makes."""

    shape: tuple[int | None, ...]  # None where it is unknown, which counts as 1
    nbytes: int
    chunk_bytes: int
    bytes_read: int
    seconds: float


def summarize_left(step: Leftover, machine: Machine) -> StepLeft:
    made, read = step.made, sum(size.nbytes for size in step.reads)
    return StepLeft(made.shape, int(made.nbytes), int(made.chunk_bytes), int(read), leftover_seconds(step, machine))


def further_inputs(once: Once | None, leaves: Sequence[str]) -> list[str]:
    """Names for what a loop makes before its first iteration."""
    if once is None:
        return []
    return [f"{leaves[slot]}'" for slot in once.transposed] + [f"c{n + 1}" for n in range(len(once.outputs))]


def summarize(
    schedule: Schedule,
    templates: Sequence[Template],
    leaves: Sequence[str],
    scalars: Sequence[object],
    prefix: str,
    called: Mapping[int, str] | None = None,
) -> list[StageSummary]:
    pipeline = schedule.pipeline
    names = {buffer: leaves[slot] for buffer, slot in pipeline.leaves.items()}
    constants = {buffer: f"{scalars[slot]:g}" for buffer, slot in pipeline.scalars.items()}
    compiled = {
        stage.target
        for template in templates
        for work, _ in template.job.passes
        for step in work.steps
        if isinstance(step, Kernel)
        for stage in step.stages
    }
    rows: list[StageSummary] = []
    for number, (group, sharding) in enumerate(schedule.groups, 1):
        for at, stage in group.items():
            names[stage.target] = (called or {}).get(stage.target, f"{prefix}{len(rows) + 1}")
            shape = pipeline.buffers[stage.target].shape
            rows.append(
                StageSummary(
                    names[stage.target],
                    _formula(stage, names | constants),
                    _method(stage, names, stage.target in compiled),
                    shape,
                    min(1.0, pipeline.stored[stage.target] / math.prod(shape)),
                    pipeline.steps[at].seconds,
                    tuple(dict.fromkeys(names[op.attr] for op in stage.loads if op.attr in names)),
                    number,
                    sharding.tasks,
                    int(sharding.moved),
                    int(sharding.memory),
                )
            )
    return rows


def _method(stage: Stage, names: dict[int, str], compiled: bool) -> str:
    if stage.method != "loop":
        return _METHODS[stage.method]
    patterns = " or ".join(names[stage.ops[at].attr] for at in stage.iterated)
    return ("kernel" if compiled else "NumPy") + (f" on entries of {patterns}" if patterns else ", dense")


def _formula(stage: Stage, names: dict[int, str]) -> str:
    def indices(labels: Sequence[int]) -> str:
        return "".join(map(index_name, labels))

    texts: list[Text] = []
    for op in stage.ops:
        args = [texts[arg] for arg in op.args]
        if op.kind in ("load", "eye"):
            text = Text(names.get(op.attr, "I") + (f"[{indices(op.labels)}]" if op.labels else ""))
        elif op.kind == "const":
            text = Text(f"{op.attr:g}")
        elif op.kind == "table":
            text = Text(str(op.attr))
        elif op.kind == "lapack":
            text = Text(f"{op.attr}({', '.join(arg.text for arg in args[: 1 + (len(args) == 5)])})")
        elif op.kind in ("map", "reduce", "top", "one_hot"):
            name = (
                op.attr.name if op.kind == "map" else name_of(op.kind, op.attr[0] if op.kind == "reduce" else op.attr)
            )
            over = f"_{indices(op.attr[1])}" if op.kind == "reduce" else ""
            text = Text(f"{name}{over}({', '.join(arg.text for arg in args)})")
        else:
            sign = {"add": " + ", "sub": " - ", "mul": " ", "div": " / ", "neg": ""}[op.kind]
            text = Text("-" * (op.kind == "neg") + sign.join(arg.within(1) for arg in args), binding=0)
        texts.append(text if len(text.text) < 150 else text._replace(text=text.text[:100] + "..."))
    whole = (
        f"{name_of('', stage.reducer)}_{indices(stage.summed)}({texts[-1].text})" if stage.summed else texts[-1].text
    )
    return names[stage.target] + (f"[{indices(stage.labels)}]" if stage.labels else "") + f" = {whole}"
