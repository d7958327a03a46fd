"""Nested blocks of generated code. A value is computed once, in the outermost block that can."""

import itertools
from collections.abc import Iterator

_PLAIN = """!0 = !{!"llvm.loop.vectorize.width", i32 1}
!1 = !{!"llvm.loop.interleave.count", i32 1}
!2 = !{!"llvm.loop.unroll.disable"}"""


class Scope:
    """A function's body, or a loop's. Its text joins its parent's when it closes, so what is hoisted out of it
    meanwhile lands before it."""

    def __init__(self, parent: "Scope | None" = None) -> None:
        self.parent = parent
        self.root: Scope = parent.root if parent else self
        self.depth: int = parent.depth + 1 if parent else 0
        self.head: list[str] = []  # of the root, the declarations that the module needs
        self.lines: list[str] = []
        self.tail: list[str] = []
        self.known: dict[object, object] = {}
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count()

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def fresh(self, instruction: str) -> str:
        name = f"%{self.name()}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def once(self, instruction: str) -> str:
        """Emits an instruction only once. It has to give the same whenever it runs in this block."""
        if instruction not in self.known:
            self.known[instruction] = self.fresh(instruction)
        return str(self.known[instruction])

    def allocate(self, kind: str) -> str:
        """Room for a variable, which LLVM then keeps in a register."""
        name = f"%{self.name()}"
        self.root.lines.insert(0, f"{name} = alloca {kind}")
        return name

    def declare(self, declaration: str) -> None:
        if declaration not in self.root.head:
            self.root.head.append(declaration)

    def loop(self, start: str, stop: str, step: int | str = 1) -> tuple["Scope", str]:
        """The body of a loop within this block, and its counter."""
        body, counter, label = Scope(self), self.allocate("i64"), self.name()
        body.head = [
            f"store i64 {start}, ptr {counter}",
            f"br label %{label}.test",
            f"{label}.test:",
            f"%{label} = load i64, ptr {counter}",
            f"%{label}.more = icmp slt i64 %{label}, {stop}",
            f"br i1 %{label}.more, label %{label}.body, label %{label}.end",
            f"{label}.body:",
        ]
        body.tail = [
            f"%{label}.next = add nsw i64 %{label}, {step}",
            f"store i64 %{label}.next, ptr {counter}",
            f"br label %{label}.test",
            f"{label}.end:",
        ]
        return body, f"%{label}"

    def keep_plain(self) -> None:
        """Forbids LLVM to vectorize or unroll this loop."""
        number = 3 + next(self._numbers)
        self.declare(_PLAIN)
        self.declare(f"!{number} = distinct !{{!{number}, !0, !1, !2}}")
        self.tail[-2] += f", !llvm.loop !{number}"

    def close(self, down_to: "Scope") -> None:
        scope = self
        while scope is not down_to and scope.parent is not None:
            scope.parent.lines += [*scope.head, *scope.lines, *scope.tail]
            scope = scope.parent

    def module(self) -> str:
        """The root as the function `kernel`, which takes the address of a table of words."""
        opening = "define void @kernel(ptr %table) nounwind #0 {"
        vectors = 'attributes #0 = { "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        return "\n".join([*self.head, opening, *self.lines, "ret void", "}", vectors, ""])


def innermost(*scopes: Scope) -> Scope:
    return max(scopes, key=lambda scope: scope.depth)
