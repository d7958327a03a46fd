"""Nested blocks of generated code. A value is computed once, in the outermost block that can."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple


class Scope:
    """A block's text joins its parent's when it closes, so what is hoisted meanwhile lands before it."""

    def __init__(self, header: str, parent: "Scope | None" = None) -> None:
        self.header, self.parent = header, parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.lines: list[str] = []
        self.known: dict[object, str] = {}
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count()

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def variable(self, prefix: str, expression: str) -> str:
        name = self.name(prefix)
        self.lines.append(f"{name} = {expression}")
        return name

    def constant(self, expression: str, prefix: str = "v") -> str:
        if expression not in self.known:
            self.known[expression] = self.variable(prefix, expression)
        return self.known[expression]

    def text(self) -> list[str]:
        return [self.header, *("    " + line for line in self.lines)]

    def close(self, down_to: "Scope") -> None:
        scope = self
        while scope is not down_to and scope.parent is not None:
            scope.parent.lines += scope.text()
            scope = scope.parent


class Value(NamedTuple):
    """A variable, or the position along a label. With `lanes`, it holds that many numbers at once."""

    code: str
    scope: Scope
    dtype: str = "int64"
    lanes: int = 0

    def cast(self, dtype: str) -> str:
        return self.code if dtype == self.dtype else f"{numpy_type(dtype)}({self.code})"


def numpy_type(dtype: str) -> str:
    return "np.bool_" if dtype == "bool" else f"np.{dtype}"


def pointer(address: str, dtype: str) -> str:
    """numba's pointers to booleans do not work, so those are bytes."""
    return f"pointer({address}, np.{'uint8' if dtype == 'bool' else dtype})"


def element(array: str, offset: str, dtype: str) -> str:
    return f"({array}[{offset}] != 0)" if dtype == "bool" else f"{array}[{offset}]"


def assignment(array: str, offset: str, dtype: str, value: str) -> str:
    return f"{array}[{offset}] = {f'np.uint8({value})' if dtype == 'bool' else value}"


def innermost(first: Scope, *others: Scope) -> Scope:
    return max(first, *others, key=lambda scope: scope.depth) if others else first
