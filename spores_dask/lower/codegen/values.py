"""Numbers in generated code, with Python's operators, and the nested blocks in which they are computed.

A value is computed once, in the outermost block that has all its operands. It may have *lanes*: it then holds that many
numbers, such as a row of a factor matrix, in vector registers. They lie in *parts* whose widths are powers of two, so
that every load and store is exact.
"""

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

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
        """Room on the stack, which LLVM then keeps in registers where it can."""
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

    def refuse_if(self, condition: str) -> None:
        """Ends the kernel with a failure if the condition holds."""
        label = self.name()
        self.lines += [f"br i1 {condition}, label %refused, label %{label}", f"{label}:"]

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
        """The root as the function `kernel`, which takes the address of a table of words, and returns 0 or fails."""
        opening = "define i32 @kernel(ptr %table) nounwind #0 {"
        vectors = 'attributes #0 = { "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        return "\n".join([*self.head, opening, *self.lines, "ret i32 0", "refused:", "ret i32 1", "}", vectors, ""])


def innermost(*scopes: Scope) -> Scope:
    return max(scopes, key=lambda scope: scope.depth)


WIDEST = 16  # float32 in a 512-bit register; LLVM splits them again for float64, or for a narrower processor
_TYPES = {"bool": "i1", "float32": "float", "float64": "double", "pointer": "ptr"}


def widths(lanes: int) -> list[int]:
    """The widths of the parts. A scalar has one part, of width 0."""
    return [WIDEST] * (lanes // WIDEST) + [width for width in (8, 4, 2, 1) if lanes & width] or [0]


def type_of(dtype: str, width: int = 0) -> str:
    scalar = _TYPES.get(dtype) or f"i{np.dtype(dtype).itemsize * 8}"
    return f"<{width} x {scalar}>" if width else scalar


def suffix_of(dtype: str, width: int) -> str:
    """The suffix of the name of one of LLVM's own functions."""
    return f"v{width}" * bool(width) + (dtype.replace("loat", "") if "float" in dtype else type_of(dtype))


class Value:
    def __init__(self, parts: list[str], dtype: str, scope: Scope, lanes: int = 0) -> None:
        self.parts, self.dtype, self.scope, self.lanes = parts, dtype, scope, lanes

    @property
    def code(self) -> str:
        """The code of a scalar."""
        return self.parts[0]

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def like(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else constant(other, self.dtype, self.scope)

    def spread(self, lanes: int) -> "Value":
        """A scalar in every lane."""
        if self.lanes == lanes:
            return self
        scalar, parts = f"{type_of(self.dtype)} {self.code}", []
        for width in widths(lanes):
            kind = type_of(self.dtype, width)
            if self.code.startswith("%"):
                first = self.scope.once(f"insertelement {kind} poison, {scalar}, i32 0")
                parts.append(
                    self.scope.once(f"shufflevector {kind} {first}, {kind} poison, <{width} x i32> zeroinitializer")
                )
            else:
                parts.append(f"splat ({scalar})")
        return Value(parts, self.dtype, self.scope, lanes)

    def to(self, dtype: str) -> "Value":
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return not_equal(self, 0)
        grows = self.dtype == "bool" or np.dtype(dtype).itemsize - np.dtype(self.dtype).itemsize
        if "float" in dtype:
            name = ("fpext" if grows > 0 else "fptrunc") if self.is_float else "sitofp" if self.signed else "uitofp"
        elif self.is_float:  # only ever of a whole constant
            name = "fptosi"
        else:
            name = "bitcast" if not grows else "trunc" if grows < 0 else "sext" if self.signed else "zext"
        return self.converted(name, dtype)

    def converted(self, instruction: str, dtype: str) -> "Value":
        return lanewise(lambda n, a: f"{instruction} {type_of(self.dtype, n)} {a} to {type_of(dtype, n)}", dtype, self)

    @property
    def signed(self) -> bool:
        return self.dtype.startswith("int")

    def combined(self, instruction: str, other: Any, dtype: str = "") -> "Value":
        return lanewise(
            lambda n, a, b: f"{instruction} {type_of(self.dtype, n)} {a}, {b}",
            dtype or self.dtype,
            self,
            self.like(other),
        )

    def _compared(self, relation: str, other: Any) -> "Value":
        return self.combined(
            ("fcmp o" if self.is_float else "icmp s" if self.signed else "icmp u") + relation, other, "bool"
        )

    def __add__(self, other: Any) -> "Value":
        return self.combined("fadd" if self.is_float else "or" if self.dtype == "bool" else "add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.combined("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.combined("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.combined("fdiv", other)

    def __rsub__(self, other: Any) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return (
            lanewise(lambda n, a: f"fneg {type_of(self.dtype, n)} {a}", self.dtype, self) if self.is_float else 0 - self
        )

    def __and__(self, other: Any) -> "Value":
        return self.combined("and", other)

    def __or__(self, other: Any) -> "Value":
        return self.combined("or", other)

    def __xor__(self, other: Any) -> "Value":
        return self.combined("xor", other)

    def __lt__(self, other: Any) -> "Value":
        return self._compared("lt", other)

    def __le__(self, other: Any) -> "Value":
        return self._compared("le", other)

    def __gt__(self, other: Any) -> "Value":
        return self._compared("gt", other)

    def __ge__(self, other: Any) -> "Value":
        return self._compared("ge", other)

    __radd__, __rmul__ = __add__, __mul__


class Shifted(Value):
    """An index plus a shift that changes less often. They stay apart, so that the shift can move into an address."""

    def __init__(self, index: Value, shift: Value) -> None:
        whole = index + shift
        super().__init__(whole.parts, whole.dtype, whole.scope)
        self.index, self.shift = index, shift

    def __add__(self, other: Any) -> Value:
        if isinstance(other, Shifted):
            return Shifted(self.index + other.index, self.shift + other.shift)
        if self.like(other).scope.depth < self.index.scope.depth:
            return Shifted(self.index, self.shift + other)
        return Shifted(self.index + other, self.shift)

    def __mul__(self, other: Any) -> Value:
        return Shifted(self.index * other, self.shift * other)

    __radd__, __rmul__ = __add__, __mul__


def constant(number: Any, dtype: str, scope: Scope) -> Value:
    if "float" in dtype:
        text = "0x" + struct.pack(">d", np.dtype(dtype).type(number)).hex().upper()
    else:
        text = str(bool(number)).lower() if dtype == "bool" else str(int(number))
    return Value([text], dtype, scope.root)


def lanewise(instruction: Callable[..., str], dtype: str, *operands: Value) -> Value:
    """One instruction for each part, given its width and the operands' parts."""
    scope, lanes = innermost(*(value.scope for value in operands)), max(value.lanes for value in operands)
    rows = zip(widths(lanes), *(value.spread(lanes).parts for value in operands), strict=True)
    return Value([scope.once(instruction(*row)) for row in rows], dtype, scope, lanes)


def equal(a: Value, b: Any) -> Value:
    return a.combined("fcmp oeq" if a.is_float else "icmp eq", b, "bool")


def not_equal(a: Value, b: Any) -> Value:
    return a.combined("fcmp une" if a.is_float else "icmp ne", b, "bool")


def where(condition: Value, yes: Any, no: Any) -> Value:
    typed = yes if isinstance(yes, Value) else no if isinstance(no, Value) else constant(0, "float64", condition.scope)

    def select(n: int, c: str, a: str, b: str) -> str:
        return f"select {type_of('bool', n)} {c}, {type_of(typed.dtype, n)} {a}, {type_of(typed.dtype, n)} {b}"

    return lanewise(select, typed.dtype, condition.to("bool"), typed.like(yes), typed.like(no))


def least(a: Value, b: Any) -> Value:
    return where(a < b, a, b)


def builtin(name: str, first: Value, *others: Any) -> Value:
    """A function that LLVM has instructions for."""

    def call(n: int, *parts: str) -> str:
        kind, function = type_of(first.dtype, n), f"@llvm.{name}.{suffix_of(first.dtype, n)}"
        first.scope.declare(f"declare {kind} {function}({', '.join([kind] * len(parts))})")
        return f"call {kind} {function}({', '.join(f'{kind} {part}' for part in parts)})"

    return lanewise(call, first.dtype, first, *map(first.like, others))


def library(name: str, first: Value, *others: Value) -> Value:
    """A function of the C library, on scalars."""
    first.scope.declare(f"declare double @{name}({', '.join(['double'] * (1 + len(others)))}) nounwind memory(none)")
    arguments = (value.to("float64") for value in (first, *others))
    called = lanewise(
        lambda _, *operands: f"call double @{name}({', '.join(f'double {a}' for a in operands)})", "float64", *arguments
    )
    return called.to(first.dtype)


def across_lanes(value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes as one scalar: the parts are combined, and halved whenever the next is narrower."""

    def halved(vector: Value) -> Value:
        half, kind = vector.lanes // 2, type_of(vector.dtype, vector.lanes)
        picks = (", ".join(f"i32 {n}" for n in range(start, start + half)) for start in (0, half))
        parts = (f"shufflevector {kind} {vector.code}, {kind} poison, <{half} x i32> <{pick}>" for pick in picks)
        return combine(*(Value([vector.scope.once(part)], vector.dtype, vector.scope, half) for part in parts))  # type: ignore[call-arg]

    total, *rest = (
        Value([part], value.dtype, value.scope, n) for part, n in zip(value.parts, widths(value.lanes), strict=True)
    )
    for part in rest:
        while total.lanes > part.lanes:
            total = halved(total)
        total = combine(total, part)
    while total.lanes > 1:
        total = halved(total)
    return Value(
        [total.scope.once(f"extractelement {type_of(total.dtype, 1)} {total.code}, i32 0")], total.dtype, total.scope
    )


class Position(NamedTuple):
    """Where the code is along a label. With lanes, it is at that many consecutive places."""

    place: Value
    lanes: int = 0
    mask: Value | None = None  # of the lanes that count
    is_inside: bool = False  # the other lanes lie within the label's extent too, and were in the strip before

    @property
    def key(self) -> tuple[str, int]:
        return self.place.code, self.lanes


def loop(scope: Scope, start: Any, stop: Value, step: int | str = 1) -> Value:
    """The counter of a new loop, whose body is the counter's scope."""
    body, counter = scope.loop(stop.like(start).code, stop.code, step)
    return Value([counter], "int64", body)


def strips(scope: Scope, stop: Value) -> Position:
    """A loop that takes a vector of places at a time. Where the extent is known to allow it, the last strip overlaps
    the one before, since masked stores are slow on many processors."""
    index = loop(scope, 0, stop, WIDEST)
    offsets = Value(["<" + ", ".join(f"i32 {n}" for n in range(WIDEST)) + ">"], "int32", scope.root, WIDEST)
    if not (stop.code.isdigit() and int(stop.code) >= WIDEST):
        return Position(index, WIDEST, offsets < (stop - index).to("int32"))
    if int(stop.code) % WIDEST == 0:
        return Position(index, WIDEST)
    first = least(index, int(stop.code) - WIDEST)
    return Position(first, WIDEST, offsets >= (index - first).to("int32"), is_inside=True)


class Variable:
    def __init__(self, scope: Scope, first: Value, lanes: int) -> None:
        self.dtype, self.lanes = first.dtype, lanes
        self.places = [(type_of(first.dtype, n), scope.allocate(type_of(first.dtype, n))) for n in widths(lanes)]
        self.set(scope, first)

    def get(self, scope: Scope) -> Value:
        return Value(
            [scope.fresh(f"load {kind}, ptr {place}") for kind, place in self.places], self.dtype, scope, self.lanes
        )

    def set(self, scope: Scope, value: Value) -> None:
        parts = value.spread(self.lanes).parts
        scope.lines += [
            f"store {kind} {part}, ptr {place}" for (kind, place), part in zip(self.places, parts, strict=True)
        ]
