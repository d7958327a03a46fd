"""Runs many small calls of NumPy as one task. They are a solver's algebra on one shard of its vectors."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Calls(NamedTuple):
    """The work of one task. A *position* counts its inputs, then its constants, and then the calls' results."""

    constants: Sequence[Any]
    calls: Sequence[tuple[Callable[..., Any], Sequence[int]]]  # each function, with the positions of its arguments
    results: Sequence[int]  # positions


def run_calls(packed: bytes, *inputs: Any) -> Any:
    """The only result, or else a dict of the results by their number. A value is dropped after its last use."""
    constants, calls, results = pickle.loads(packed)
    values = [*inputs, *constants]
    last_use = {position: n for n, (_, positions) in enumerate(calls) for position in positions}
    last_use |= dict.fromkeys(results, len(calls))
    with np.errstate(all="ignore"):  # a solver may try a step that it then rejects
        for n, (function, positions) in enumerate(calls):
            values.append(function(*[values[position] for position in positions]))
            for position in positions:
                if last_use[position] == n:
                    values[position] = None
    if len(results) == 1:
        return values[results[0]]
    return {number: values[position] for number, position in enumerate(results)}


def picked(numbers: Sequence[int], results: dict[int, Any]) -> dict[int, Any]:
    return {number: results[number] for number in numbers}


def together(*values: Any) -> tuple[Any, ...]:
    return values


def joined(axis: int, *pieces: np.ndarray) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)


def reduced(reduction: Callable[..., Any], *partial_results: Any) -> Any:
    return reduction(partial_results, axis=0)
