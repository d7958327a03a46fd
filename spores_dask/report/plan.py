"""What `explain` returns."""

import html
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dask.utils import format_bytes, format_time, key_split

from ..lift.lifting import Lifting
from ..lower.parts import Part
from ..plan.machine import Machine
from ..plan.stock import stock_seconds
from .notation import Notation, letters
from .stages import CHECK, StageSummary, StepLeft, further_inputs, summarize, summarize_left

_SHOWN_ALTERNATIVES = 4
_PLACEMENTS = {
    "memory": "in memory",
    "cluster": "on the cluster",
    "tasks": "beside its tasks",
    "lazy": "not computed yet",
}
_CANCELLATION = (
    "Sums were multiplied out, so their terms may cancel. Cells that lose their digits are computed again as "
    "written. Set spores.expand to false to forbid this."
)


class Plan:
    """How some arrays would be computed. Nothing is computed to make it.

    Attributes:
        cost_before: Predicted seconds for stock Dask.
        cost_after: Predicted seconds for the plan.
        cost_left: Predicted seconds for the steps in `steps_left`, which count in neither of the above.
        cost_total: `cost_after` and `cost_left` together.
        before: The expressions as written, in linear-algebra notation.
        after: The expressions as they will run.
        stages: Each stage's formula, method, shape, density and cost.
        left_to_dask: For each layer of the graph that stays Dask's, the reason.
        steps_left: For each such layer that is an array, its shape, bytes, largest chunk and predicted seconds.
        expanded: Whether sums were multiplied out, which can cancel.
        tasks: The number of tasks that the plan adds.
        bytes_moved: Predicted traffic between workers.
        link_bytes: Predicted traffic over the busiest worker's link, which is what takes the time.
        task_bytes: Predicted peak memory of one task.
        planning_seconds: The time that planning took, by phase, when this plan was first made.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        machine: Machine,
        left: Mapping[str, str],
        results: Sequence[str],
        names: Mapping[str, str],
        lifting: Lifting | None = None,
        concerns: Sequence[str] = (),
    ) -> None:
        self._concerns, self._is_guess = concerns, bool(lifting and lifting.is_guess)
        self._machine, self._parts = machine, parts
        self._names = dict(names)
        for n, name in enumerate(results):
            self._names.setdefault(name, "result" if len(results) == 1 else f"result{n + 1}")
        unnamed = letters(list(self._names.values()))
        for name in (name for part in self._parts for name in (*part.lifted.leaves, *part.lifted.roots)):
            self._names[name] = self._names.get(name) or next(unnamed)
        self._solutions = [part.lowered for part in parts if part.lowered]
        stock = [stock_seconds(*part.lifted.stock, machine) for part in parts]
        self.cost_before: float = sum(stock, 0.0)
        after = (
            part.lowered.schedule.seconds if part.lowered else seconds
            for part, seconds in zip(parts, stock, strict=True)
        )
        self.cost_after: float = sum(after, 0.0)
        self.before: str = self._notation(after=False, relational=False)
        self.after: str = self._notation(after=True, relational=False)
        self.stages: list[StageSummary] = list(self._summaries())
        self.left_to_dask: dict[str, str] = dict(left)
        self.left_to_dask |= {name: part.reason for part in self._parts if part.reason for name in part.lifted.roots}
        steps = [step for step in (lifting.leftovers if lifting else ()) if step.made.name in left]
        self.steps_left: dict[str, StepLeft] = {step.made.name: summarize_left(step, machine) for step in steps}
        self.cost_left: float = sum((step.seconds for step in self.steps_left.values()), 0.0)
        self.cost_total: float = self.cost_after + self.cost_left
        self.expanded: bool = any(solution.expanded for solution in self._solutions)
        self.tasks: int = sum(len(solution.templates) for solution in self._solutions)
        self.bytes_moved: int = int(sum(solution.schedule.moved for solution in self._solutions))
        self.link_bytes: int = int(sum(solution.schedule.link for solution in self._solutions))
        self.task_bytes: int = int(max((solution.schedule.memory for solution in self._solutions), default=0))
        self.planning_seconds: dict[str, float] = {}
        for solution in self._solutions:
            for phase, seconds in solution.timings.items():
                self.planning_seconds[phase] = self.planning_seconds.get(phase, 0) + seconds

    def relational(self) -> str:
        """The expressions as relations: a product is a join, + a union, and Σ an aggregate."""
        forms = (("As written", False), ("Optimized", True))
        return _printable((title, self._notation(after, relational=True)) for title, after in forms)

    def graph(self) -> Any:
        """The stages as a `graphviz.Digraph`. A notebook draws it; drawing needs Graphviz's `dot` program."""
        import graphviz

        drawing = graphviz.Digraph(graph_attr={"rankdir": "BT"}, node_attr={"shape": "box", "fontname": "sans-serif"})
        stages = [stage for stage in self.stages if not stage.is_check]
        made = {stage.name for stage in stages}
        numbers = {name: str(n) for n, name in enumerate(dict.fromkeys([*made, *(n for s in stages for n in s.needs)]))}
        for name in numbers.keys() - made:
            drawing.node(numbers[name], graphviz.escape(name), shape="ellipse")
        for stage in stages:
            with drawing.subgraph(name=f"cluster_{stage.name[0]}{stage.group}") as box:
                box.attr(label=_count(stage.tasks, "task"), color="grey")
                lines = stage.formula, stage.method, f"{_size(stage)}, {format_time(stage.seconds)}"
                box.node(numbers[stage.name], graphviz.nohtml("\\n".join(map(graphviz.escape, lines))))
            drawing.edges((numbers[need], numbers[stage.name]) for need in stage.needs)
        return drawing

    def __str__(self) -> str:
        return _printable(self._sections())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        sections = (f"<h4>{html.escape(title)}</h4><pre>{html.escape(text)}</pre>" for title, text in self._sections())
        relations = f"<details><summary>As relations</summary><pre>{html.escape(self.relational())}</pre></details>"
        return f"<div>{''.join(sections)}{relations}</div>"

    def _sections(self) -> Iterator[tuple[str, str]]:
        if self._parts:
            yield (
                "Inputs",
                "\n".join(dict.fromkeys(line for part in self._parts for line in self._inputs(part))),
            )
            yield f"As written: about {self._with_left(self.cost_before)}", self.before
        if self._solutions:
            yield f"Optimized: about {self._with_left(self.cost_after)}", self.after
            if once := "\n".join(self._once_lines()):
                yield "Once, before the first iteration", once
            yield f"Stages, on {_describe(self._machine)}", "\n".join(self._stage_lines())
            yield "Choices, by predicted time and memory per task", "\n".join(self._choices())
        notes = [_CANCELLATION] * self.expanded
        notes += ["Planning used up spores.time-budget: this is the best plan so far."] * any(
            s.cut_short for s in self._solutions
        )
        notes += ["No plan fits in spores.task-memory."] * any(
            not s.schedule.fits(self._machine) for s in self._solutions
        )
        notes += ["Some sizes are not known yet, and were made up. `compute` finds them out first."] * self._is_guess
        notes += [concern for concern in self._concerns if not concern.startswith(("No plan", "Planning"))]
        if notes:
            yield "Notes", "\n".join(notes)
        yield "Left to Dask", "\n".join(dict.fromkeys(self._left_lines())) or "nothing"

    def _with_left(self, seconds: float) -> str:
        share = f", with {format_time(self.cost_left)} for what is left to Dask" * bool(self.cost_left)
        return format_time(seconds + self.cost_left) + share

    def _left_lines(self) -> Iterator[str]:
        for name, why in self.left_to_dask.items():
            line = f"{self._names.get(name) or key_split(name)}: {why}"
            if step := self.steps_left.get(name):
                sizes = f"{format_bytes(step.nbytes)} in chunks of up to {format_bytes(step.chunk_bytes)}"
                costs = f"reads {format_bytes(step.bytes_read)}; {format_time(step.seconds)}"
                line += f"\n    {_shape(step.shape)}; {sizes}; {costs}"
            yield line

    def _leaves(self, part: Part) -> list[str]:
        return [self._names[name] for name in part.lifted.leaves]

    def _notation(self, after: bool, relational: bool) -> str:
        lines = []
        for part in self._parts:
            program = part.lowered.program if after and part.lowered else part.lifted.program
            notation = Notation(program, self._leaves(part), part.lifted.scalars, relational)
            lines += notation.lines([self._names[name] for name in part.lifted.roots])
        return "\n".join(lines)

    def _summaries(self) -> Iterator[StageSummary]:
        for n, part in enumerate(self._parts):
            if part.lowered:
                solution, prefix = part.lowered, "s" if n == 0 else f"s{n + 1}."
                leaves = self._leaves(part) + further_inputs(solution.once, self._leaves(part))
                yield from summarize(solution.schedule, solution.templates, leaves, part.lifted.scalars, prefix)

    def _once_lines(self) -> Iterator[str]:
        for part in self._parts:
            if once := part.lowered and part.lowered.once:
                leaves = self._leaves(part)
                yield from (f"{leaves[slot]}', a transposed copy of {leaves[slot]}" for slot in once.transposed)
                leaves += further_inputs(once, leaves)
                named = dict(
                    zip(once.schedule.pipeline.outputs, leaves[len(leaves) - len(once.outputs) :], strict=True)
                )
                called = {ref.node: name for ref, name in named.items()}
                stages = summarize(once.schedule, part.lowered.once_templates, leaves, part.lifted.scalars, "t", called)
                yield from (stage.formula for stage in stages if not stage.is_check)

    def _inputs(self, part: Part) -> Iterator[str]:
        for name, leaf in zip(self._leaves(part), part.lifted.inputs, strict=True):
            kind = f"sparse with about {leaf.stored:,} entries" if leaf.sparse else "dense"
            placement, guessed = (
                _PLACEMENTS[leaf.placement],
                leaf.sparse and leaf.placement == "lazy" and not leaf.counted,
            )
            guess = " (so the entries are a guess: persist it first)" * guessed
            blocks = _shape(tuple(map(len, leaf.chunks)))
            yield f"{name}: {_shape(leaf.shape)} in {blocks} chunks, {kind}, {placement}{guess}"

    def _stage_lines(self) -> Iterator[str]:
        group = None
        for stage in (stage for stage in self.stages if not stage.is_check):
            if stage.group != group:
                moved = f", {format_bytes(stage.bytes_moved)} moved" * self._machine.is_cluster
                yield f"{_count(stage.tasks, 'task')} of up to {format_bytes(stage.task_bytes)}{moved}"
            group = stage.group
            yield f"  {stage.formula}"
            yield f"      {stage.method}; {_size(stage)}; {format_time(stage.seconds)}"
        if checks := [stage.seconds for stage in self.stages if stage.is_check]:
            yield f"and {CHECK}; {format_time(sum(checks))}"

    def _choices(self) -> Iterator[str]:
        for solution in self._solutions:
            if solution.alternatives[0].name.startswith("for these partitions"):
                yield "This form was chosen for its traffic and memory."
            kinds = {other.name.partition(",")[0]: other for other in solution.alternatives[::-1]}
            for n, other in enumerate(dict.fromkeys([*solution.alternatives[:_SHOWN_ALTERNATIVES], *kinds.values()])):
                costs = f"{format_time(other.seconds)}; {format_bytes(int(other.memory))}"
                if self._machine.is_cluster:
                    costs += f"; {format_bytes(int(other.moved))} moved, {format_bytes(int(other.link))} on one link"
                yield f"{'chosen:' if n == 0 else 'not:   '} {other.name}; {costs}"


def _printable(sections: Iterable[tuple[str, str]]) -> str:
    """What standard output cannot encode is spelled out, as Σ or a variable's name may have to be."""
    text = "\n".join(f"{title}\n{_indent(body)}" for title, body in sections)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = text if "Σ".encode(encoding, "ignore") else text.replace("Σ_", "sum_")
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _indent(text: str) -> str:
    return "\n".join("  " + line for line in text.splitlines())


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _shape(shape: tuple[int | None, ...]) -> str:
    return " x ".join("?" if n is None else f"{n:,}" for n in shape) or "1"


def _size(stage: StageSummary) -> str:
    return f"{_shape(stage.shape)}, density {stage.density:.2g}" if stage.shape else "scalar"


def _describe(machine: Machine) -> str:
    return f"{_count(machine.workers, 'worker')} with " * machine.is_cluster + _count(machine.threads, "thread")
