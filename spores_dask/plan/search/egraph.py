"""Runs rules in egglog, from text to plain tables. It imports nothing of ours, and so also runs as a script."""

import importlib
import os
import pickle
import subprocess
import sys
from functools import cache
from importlib.machinery import ExtensionFileLoader, PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

Tables = dict[str, list[tuple[Any, ...]]]  # for each constructor, rows of its arguments and then its class

# The columns of each constructor: an integer, a rational, or a class.
_COLUMNS = {
    "Nil": "", "Cons": "ic", "Rel": "ic", "Const": "r", "Delta": "ii", "Scale": "rc", "Join": "cc", "Union": "cc",
    "At": "cc", "Agg": "ic", "Map1": "ic", "Map2": "icc",
}  # fmt: skip
_TERMS = ("Scale", "Join", "Union", "Agg", "At", "Rename")
_ANALYSIS_ROUNDS = 40
_SAMPLED_TERMS = 100  # about how many terms take part in an iteration of match sampling
_ITERATION_SECONDS, _TERM_SECONDS, _ROW_SECONDS = 1e-3, 5e-6, 100e-6  # a row is also decoded and priced

_EXTENSION = "egglog.bindings"

_has_lost_threads = False


@cache
def _bindings() -> Any:
    """egglog's extension by itself. The Python package around it takes 0.3 s to import, and we use none of that."""
    package = None if "egglog" in sys.modules else find_spec("egglog")
    spec = package and PathFinder.find_spec(_EXTENSION, package.submodule_search_locations)
    if not (spec and isinstance(spec.loader, ExtensionFileLoader)):
        return importlib.import_module(_EXTENSION)
    spec.loader.exec_module(module := module_from_spec(spec))
    sys.modules.pop(_EXTENSION, None)  # or a later import of the package would not bind it
    return module


def _note_fork() -> None:
    global _has_lost_threads
    _has_lost_threads = "egglog" in sys.modules or _bindings.cache_info().currsize > 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def saturate(*arguments: Any) -> tuple[list[Tables], float]:
    """Saturates an e-graph with `_saturate`. egglog's threads do not survive a fork, so a forked child asks a new
    process."""
    if not _has_lost_threads:
        return _saturate(*arguments)
    done = subprocess.run([sys.executable, "-P", __file__], input=pickle.dumps(arguments), capture_output=True)
    if done.returncode:
        raise RuntimeError(f"egglog failed: {done.stderr.decode(errors='replace')}")
    return pickle.loads(done.stdout)


def _saturate(
    declarations: str, regions: list[str], ruleset: str, sampled: bool, iterations: int, nodes: int, seconds: float
) -> tuple[list[Tables], float]:
    """The e-graph of each region that the seconds of work reach, and the seconds that are left. A region that is
    repeated is saturated once."""
    egraph, found, known = _bindings().EGraph(), [], dict[str, Tables]()
    _run(egraph, declarations)
    for region in regions:
        if seconds <= 0:
            break
        if region not in known:
            known[region], seconds = _grown(egraph, region, ruleset, sampled, iterations, nodes, seconds)
        found.append(known[region])
        seconds -= sum(len(found[-1].get(name, ())) for name in _TERMS) * _ROW_SECONDS
    return found, seconds


def _grown(
    egraph: Any, region: str, ruleset: str, sampled: bool, iterations: int, nodes: int, seconds: float
) -> tuple[Tables, float]:
    # Folding can grow the e-graph too, so the rows of all tables have a limit.
    analyse = f"(run analysis {_ANALYSIS_ROUNDS} :until (<= {10 * nodes + 5000} (get-size!)))"
    _run(egraph, "(push)" + region + analyse)
    quiet = 0
    for iteration in range(iterations):
        sizes = dict(_run(egraph, "(print-size)")[0].sizes)
        terms = sum(sizes[name] for name in _TERMS)
        if terms > nodes or seconds <= terms * _ROW_SECONDS:
            break
        seconds -= _ITERATION_SECONDS + terms * _TERM_SECONDS
        period = 1 + terms // _SAMPLED_TERMS if sampled else 1
        if sampled:
            turn = f"(set (period) {period}) (set (turn) {iteration % period})"
            _run(egraph, f"{turn} (run tagging {_ANALYSIS_ROUNDS})")
        quiet = 0 if _run(egraph, f"(run {ruleset} 1)")[0].report.updated else quiet + 1
        if quiet >= period:
            break
        _run(egraph, analyse)
    tables = _tables(egraph)
    _run(egraph, "(pop)")
    return tables, seconds


def _tables(egraph: Any) -> Tables:
    classes: dict[Any, int] = {}
    read = {"i": egraph.value_to_i64, "r": egraph.value_to_bigrat, "c": lambda c: classes.setdefault(c, len(classes))}
    functions = egraph.freeze().functions
    return {
        name: [
            tuple([read[kind](value) for kind, value in zip(columns + "c", (*row.inputs, row.output), strict=True)])
            for row in functions[name].rows
        ]
        for name, columns in _COLUMNS.items()
    }


def _run(egraph: Any, text: str) -> Any:
    try:
        return egraph.run_program(*egraph.parse_program(text))
    except BaseException as error:
        if type(error).__name__ == "PanicException":  # Rust's, which `except Exception` misses
            raise RuntimeError(f"egglog failed: {error}") from error
        raise


if __name__ == "__main__":
    pickle.dump(_saturate(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
