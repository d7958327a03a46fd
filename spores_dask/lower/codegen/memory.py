"""Loads and stores in generated code. Nothing is checked: `runtime.kernels` settles every extent."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .scopes import Scope, innermost
from .values import Position, Shifted, Value, suffix_of, type_of, widths

_CACHE_LINE = 64


class Pointer(NamedTuple):
    address: Value
    dtype: str

    @classmethod
    def at(cls, word: Value, dtype: str) -> "Pointer":
        return cls(word.converted("inttoptr", "pointer"), dtype)

    def load(self, at: Position | Value, scope: Scope | None = None, changes: bool = False) -> Value:
        """Loads a value, in `scope` or further in. With `changes`, the same load may give something else each time."""
        at = Position(at) if isinstance(at, Value) else at
        masked = [at.mask.scope] if at.mask else []
        scope = innermost(self.address.scope, at.place.scope, scope or at.place.scope, *masked)
        emit, parts = scope.fresh if changes else scope.once, []
        for kind, suffix, address, mask in self._parts(at):
            if mask:
                function = f"{kind} @llvm.masked.load.{suffix}.p0"
                scope.declare(f"declare {function}(ptr, i32, {mask.rpartition(' ')[0]}, {kind})")
                parts.append(emit(f"call {function}(ptr {address}, i32 1, {mask}, {kind} zeroinitializer)"))
            else:
                parts.append(emit(f"load {kind}, ptr {address}, align 1"))
        return Value(parts, self._stored, scope, at.lanes).to(self.dtype)

    def store(self, at: Position | Value, scope: Scope, value: Value) -> None:
        at = Position(at) if isinstance(at, Value) else at
        parts = value.to(self.dtype).to(self._stored).spread(at.lanes).parts
        for (kind, suffix, address, mask), part in zip(self._parts(at), parts, strict=True):
            if mask:
                function = f"void @llvm.masked.store.{suffix}.p0"
                scope.declare(f"declare {function}({kind}, ptr, i32, {mask.rpartition(' ')[0]})")
                scope.lines.append(f"call {function}({kind} {part}, ptr {address}, i32 1, {mask})")
            else:
                scope.lines.append(f"store {kind} {part}, ptr {address}, align 1")

    def prefetch(self, at: Value, scope: Scope, count: int) -> None:
        """Asks for the cache lines of `count` consecutive elements."""
        scope.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        for step in range(0, count, _CACHE_LINE // np.dtype(self.dtype).itemsize):
            scope.lines.append(f"call void @llvm.prefetch.p0(ptr {self._element(at, step)}, i32 0, i32 3, i32 1)")

    def moved(self, elements: Value) -> "Pointer":
        scope = innermost(self.address.scope, elements.scope)
        return self._replace(address=Value([self._element(elements, 0)], "pointer", scope))

    @property
    def _stored(self) -> str:
        return "uint8" if self.dtype == "bool" else self.dtype

    def _element(self, index: Value, further: int) -> str:
        if isinstance(index, Shifted):
            return self.moved(index.shift)._element(index.index, further)
        scope, kind = innermost(self.address.scope, index.scope), type_of(self._stored)
        first = scope.once(f"getelementptr {kind}, ptr {self.address.code}, i64 {index.code}")
        return scope.once(f"getelementptr {kind}, ptr {first}, i64 {further}") if further else first

    def _parts(self, at: Position) -> Iterator[tuple[str, str, str, str]]:
        """Each part's type, the suffix of LLVM's functions for it, its address, and its mask if it has one."""
        part_widths = widths(at.lanes)
        for n, (width, start) in enumerate(zip(part_widths, itertools.accumulate([0, *part_widths]), strict=False)):
            mask = f"{type_of('bool', width)} {at.mask.parts[n]}" if at.mask else ""
            yield type_of(self._stored, width), suffix_of(self._stored, width), self._element(at.place, start), mask
