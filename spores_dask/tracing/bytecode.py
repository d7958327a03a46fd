"""Which variables a function's code uses, and which of their attributes.

A pattern that is not recognised counts as a use of the whole variable, so a new Python can cost time but no answer.
"""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

COLLECTS = "+"  # starts the last name of a path, if that is called as in `log.append(...)`, with no use of the result
_COLLECTING = {"append", "extend", "add"}
_ATTRIBUTE_READS = ("LOAD_ATTR", "LOAD_METHOD")
_NO_USE = ("EXTENDED_ARG", "PUSH_NULL", "NOP")


class Use(NamedTuple):
    """`config.model.rate` is the name "config" and the path ("model", "rate"). What it leads to is used whole."""

    scope: str  # "global", "variable" (a local, or one of a closure), or "import"
    name: str
    path: tuple[str, ...]
    asks_type: bool = False  # is it the argument of `type`?


@lru_cache(maxsize=1024)
def uses(code: CodeType) -> frozenset[Use]:
    """Those of nested code too. Not `count += 1`, which cannot change a result on its own."""
    found = set(_own_uses(code))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found |= {use for use in uses(inner) if use.scope != "variable" or use.name in inner.co_freevars}
    if "__class__" in code.co_freevars and code.co_argcount:  # `super()` takes the first argument unseen
        found.add(Use("variable", code.co_varnames[0], ()))
    return frozenset(found)


def _own_uses(code: CodeType) -> Iterator[Use]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _NO_USE]
    counters = {
        _start(step)
        for before, step in pairwise(steps)
        if step.argrepr == "+=" and before.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(before.argval) is int
    } - {None}
    for at, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            yield from (Use("import", step.argval, (name,)) for name in code.co_names)
        if (scope := _scope(step.opname)) is None:
            continue
        if "FAST" in step.opname and step.argval in code.co_cellvars + code.co_freevars:
            continue  # the cell is handed to nested code, whose own uses count
        *firsts, name = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # two instructions in one
        yield from (Use(scope, first, ()) for first in firsts)
        end = at + 1
        while steps[end].opname in _ATTRIBUTE_READS:
            end += 1
        end += steps[end].opname in ("STORE_ATTR", "DELETE_ATTR")
        path = tuple(own.argval for own in steps[at + 1 : end])
        if path and path[-1] in _COLLECTING and _is_discarded(steps, end - 1):
            path = (*path[:-1], COLLECTS + path[-1])
        if _start(step) not in counters:
            yield Use(scope, name, path, at > 0 and steps[at - 1].argval == "type" and not path)


def _scope(operation: str) -> str | None:
    if operation.endswith(("_GLOBAL", "_GLOBALS", "_NAME")) and operation != "IMPORT_NAME":
        return "global"
    return "variable" if "LOAD_FAST" in operation or operation.endswith("_DEREF") else None


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    """Where its expression or statement starts in the source."""
    place = step.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def _is_discarded(steps: list[dis.Instruction], at: int) -> bool:
    """Is the method that is loaded here called as a statement of its own?"""
    start = _start(steps[at])
    calls = (n for n in range(at, len(steps)) if steps[n].opname == "CALL" and _start(steps[n]) == start)
    return start is not None and (call := next(calls, None)) is not None and steps[call + 1].opname == "POP_TOP"
