"""A schedule as rows of a table: one for each stage."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..lift.leftovers import Leftover
from ..lower.jobs import Template
from ..plan.machine import Machine
from ..plan.schedule.choice import Once
from ..plan.schedule.layouts import Schedule
from ..plan.schedule.stages import Pipeline
from ..plan.stock import leftover_seconds
from ..runtime.program import Kernel, Stage
from .notation import PRODUCT, SUM, Text, index_name, name_of

CHECK = "a check for cancellation"
_METHODS = {
    "blas": "BLAS",
    "product": "sparse product",
    "eye": "identity",
    "table": "constant",
    "one_hot": "one entry for each index",
    "take": "a copy for each index",
    "concat": "parts side by side",
    "top": "ranking",
    "lapack": "LAPACK",
    **dict.fromkeys(("select", "recompute", "patch"), "as written, for the cells that lost their digits"),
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
    is_check: bool = False  # does it only serve the check for cancellation?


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
    rows, checks = list[StageSummary](), _checks(pipeline)
    for number, (group, tiling) in enumerate(schedule.groups, 1):
        for at, stage in group.items():
            is_check = stage.target in checks
            count = 1 + sum(row.is_check == is_check for row in rows)
            name = f"{prefix}{count}" if not is_check else f"{prefix}-check{count}"
            names[stage.target] = (called or {}).get(stage.target, name)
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
                    tiling.tasks,
                    int(tiling.moved),
                    int(tiling.memory),
                    is_check,
                )
            )
            if stage.method == "patch":  # later formulas read the sum under its own name
                names[stage.target] = names[stage.ops[-1].attr]
            elif [op.kind for op in stage.ops] == ["const"]:
                constants[stage.target] = f"{stage.ops[0].attr:g}"
    return rows


def formula_lines(stages: Sequence[StageSummary]) -> list[str]:
    """Each stage's formula and method, with one line for all that check for cancellation."""
    lines = [f"{stage.formula}  ({stage.method})" for stage in stages if not stage.is_check]
    if len(lines) < len(stages):
        lines.append(CHECK)
    return lines


def _checks(pipeline: Pipeline) -> set[int]:
    """The buffers that the results would not need if no sum were checked."""
    needed, checks = {ref.node for ref in pipeline.outputs}, set()
    for stage in (step.stage for step in reversed(pipeline.steps)):
        if stage.method == "patch":
            needed.add(stage.ops[-1].attr)
        if stage.method == "patch" or stage.target not in needed:
            checks.add(stage.target)
        else:
            needed.update(op.attr for op in stage.loads)
    return checks


def _method(stage: Stage, names: dict[int, str], compiled: bool) -> str:
    if stage.method != "loop":
        return "kernel, " * (compiled and stage.method == "take") + _METHODS[stage.method]
    if stage.key:
        return ("kernel" if compiled else "NumPy") + ", by keys"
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
        elif op.kind in ("take", "concat"):
            listed = args[::-1] if op.kind == "take" else args[:-1]
            text = Text(f"{op.kind}({', '.join(arg.text for arg in listed)})")
        elif op.kind == "lapack":
            text = Text(f"{op.attr}({', '.join(arg.text for arg in args[: 1 + (len(args) == 5)])})")
        elif op.kind in ("map", "reduce", "top", "one_hot"):
            name = (
                op.attr.name if op.kind == "map" else name_of(op.kind, op.attr[0] if op.kind == "reduce" else op.attr)
            )
            over = f"_{indices(op.attr[1])}" if op.kind == "reduce" else ""
            text = Text(f"{name}{over}({', '.join(arg.text for arg in args)})")
        else:
            text = _arithmetic(op.kind, args)
        texts.append(text if len(text.text) < 150 else text._replace(text=text.text[:100] + "..."))
    whole = (
        f"{name_of('', stage.reducer)}_{indices(stage.summed)}({texts[-1].text})" if stage.summed else texts[-1].text
    )
    return names[stage.target] + (f"[{indices(stage.labels)}]" if stage.labels else "") + f" = {whole}"


def _arithmetic(kind: str, args: list[Text]) -> Text:
    """An operator on its operands, with no more parentheses than it needs."""
    if kind == "neg":
        return Text(f"-{args[0].within(PRODUCT)}", SUM)
    left, right = args
    if kind == "add":
        return Text(f"{left.text} + {right.text}", SUM)
    if kind == "sub":
        return Text(f"{left.text} - {right.within(PRODUCT)}", SUM)
    if kind == "mul":
        return Text(f"{left.within(PRODUCT)} * {right.within(PRODUCT)}", PRODUCT)
    return Text(f"{left.within(PRODUCT)} / {right.within(PRODUCT + 1)}", PRODUCT)
