"""The comparisons of `spores-dask bench`: with a revision, between two versions of Dask, and of two saved runs."""

import argparse
import os
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..atomic import check_outputs, write_atomically
from ..bench import checkouts
from ..bench.cases import BUILT_IN
from ..bench.comparison import Change, Gate, compare
from ..bench.contender import Contender
from ..bench.environments import check_choice, python_for
from ..bench.results import Run, load_run
from ..bench.summaries import as_markdown, as_text, change_line
from ..bench.turns import Contest
from ..bench.workbench import Scenario

_AGES = ("old", "new")
_TRAILER = "Bench-Accept"


def saved_runs(options: argparse.Namespace, prefix: str | None) -> int:
    gate = Gate.parse(options.threshold, options.accept)
    check_outputs([prefix and f"{prefix}.md"], options.compare, options.overwrite)
    old, new = map(load_run, options.compare)
    changes = compare(old, new, gate)
    if not any(change.before and change.after for change in changes) and (new["complete"] or not old["rows"]):
        raise ValueError("The runs have no benchmark in common")
    for change in (change for change in changes if "data" in change.regressions):
        raise ValueError(
            f"The runs are not alike, and cannot be compared: in {change.name}, {change.findings[0].text}. "
            f"To compare the other benchmarks, give --accept {change.name}:data"
        )
    return _conclude(old, new, changes, prefix)


def against(options: argparse.Namespace, scenario: Scenario, names: Sequence[str], prefix: str | None) -> int:
    here, root = Path.cwd().resolve(), checkouts.root_of(Path())
    commit = checkouts.commit_of(root, options.against)
    trailers, ahead = checkouts.trailers(root, commit, _TRAILER), 0
    if checkouts.has_fork_point(root, commit):
        ahead = int(checkouts.git(root, "rev-list", "--count", f"HEAD..{commit}", "--"))
    elif trailers:
        raise ValueError(
            f"This clone's history does not show which {_TRAILER} trailers are newer than {options.against}. "
            "Fetch more of it, with `git fetch --unshallow`."
        )
    gate = Gate.parse(options.threshold, [*options.accept, *trailers])._replace(is_strict=True)
    _check_outputs(prefix, scenario, options.overwrite)
    scenario = scenario.anchored(here)

    def contender(label: str, tree: Path, optional: Sequence[str] = ()) -> Contender:
        files = [str(checkouts.borrowed(file, root, tree)) for file in scenario.include]
        (folder := checkouts.counterpart(here, root, tree)).mkdir(parents=True, exist_ok=True)
        # Python would else leave its compiled files in the working tree.
        variables = {"PYTHONPATH": os.pathsep.join(checkouts.import_paths(root, tree)), "PYTHONDONTWRITEBYTECODE": "1"}
        its_scenario = scenario._replace(include=files)
        return Contender(label, sys.executable, its_scenario, folder, variables, (root, tree), optional)

    with tempfile.TemporaryDirectory(prefix="spores-dask-") as scratch:
        checkout = Path(scratch, root.name).resolve()
        checkouts.check_out(root, commit, checkout)
        files = (checkouts.counterpart(file, root, checkout) for file in scenario.include)
        newer = [str(file) for file in files if not file.exists()]
        checkouts.lend_untracked(root, checkout)
        contenders = [contender(options.against, checkout, newer), contender("the working tree", root)]
        choose = partial(_chosen, names, bool(scenario.include))
        return _hold(Contest(contenders, gate, options.time_limit), choose, prefix, {"commit": commit, "ahead": ahead})


def two_dasks(options: argparse.Namespace, scenario: Scenario, names: Sequence[str], prefix: str) -> int:
    if scenario.target == "a cluster":
        raise ValueError("--dask needs --scheduler threads or local, because a running cluster has one version of Dask")
    for choice in options.dask:
        check_choice(choice)
    gate = Gate.parse(options.threshold, options.accept)
    _check_outputs(prefix, scenario, options.overwrite)
    with tempfile.TemporaryDirectory(prefix="spores-dask-") as scratch:
        contenders = []
        for age, choice in zip(_AGES, options.dask, strict=True):
            print(f"Setting up {choice}", file=sys.stderr)
            contenders.append(Contender(choice, python_for(choice, Path(scratch, age)), scenario, Path.cwd()))
        return _hold(Contest(contenders, gate, options.time_limit), partial(_chosen, names, False), prefix)


def _chosen(names: Sequence[str], only_own: bool, listed: list[dict[str, str]]) -> list[str]:
    """The benchmarks to run, of those that either contender has. Those of both come first, or the memory that the
    others leave in one process would count against them."""
    old, new = listed
    suites = {name: suite for name, suite in new.items() if name in old} | old | new
    known = dict.fromkeys([*suites, *suites.values()])
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"There is no benchmark {unknown[0]!r} to compare. There are: {', '.join(known)}")
    if names:
        return [name for name, suite in suites.items() if name in names or suite in names]
    if not (chosen := [name for name, suite in suites.items() if not (only_own and suite in BUILT_IN)]):
        raise ValueError("The included files add no benchmark. Decorate a function with `benchmark_on`.")
    return chosen


def _hold(contest: Contest, choose: Any, prefix: str | None, of_old: Run | None = None) -> int:
    """Holds the contest, and saves what it finishes. `of_old` has what the old run's process cannot know."""
    try:
        contest.run(choose, lambda change: print(change_line(change), file=sys.stderr))
    except BaseException:
        if prefix and (contest.runs or os.path.exists(f"{prefix}.md")):  # an earlier summary would pass for this one's
            _save_summary("### Benchmarks: The comparison did not finish.\n", prefix)
        raise
    finally:
        if contest.runs and of_old:
            contest.runs[0] |= of_old
        if contest.runs and prefix:
            from ..bench.report import save_with_page

            for age, run in zip(_AGES, contest.runs, strict=True):
                save_with_page(run, f"{prefix}-{age}")
    old, new = contest.runs
    status = _conclude(old, new, compare(old, new, contest.gate), prefix)
    if prefix:
        print(f"Saved {', '.join(_run_files(prefix))}")
    return status


def _conclude(old: Run, new: Run, changes: Sequence[Change], prefix: str | None) -> int:
    print(as_text(old, new, changes))
    if prefix:
        _save_summary(as_markdown(old, new, changes), prefix)
        print(f"Saved {prefix}.md")
    return int(any(change.regressions for change in changes))


def _save_summary(text: str, prefix: str) -> None:
    with write_atomically(f"{prefix}.md", overwrite=True) as file:
        file.write(text.encode())


def _run_files(prefix: str) -> list[str]:
    return [f"{prefix}-{age}{suffix}" for age in _AGES for suffix in (".json", ".html")]


def _check_outputs(prefix: str | None, scenario: Scenario, overwrite: bool) -> None:
    if prefix:
        check_outputs([f"{prefix}.md", *_run_files(prefix)], [scenario.data, *scenario.include], overwrite)
