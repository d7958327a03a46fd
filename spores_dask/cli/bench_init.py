"""`spores-dask bench --init`: writes what asv needs to track benchmarks over the current repository's commits."""

import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ..atomic import check_writable, write_atomically
from ..bench.checkouts import import_paths, root_of
from ..bench.tracking import NOT_GATED, check_series_names
from ..bench.workbench import Scenario, included, select

_PLUGIN = ".spores_dask.bench.asv_plugin"
_SUITES = '''"""asv's series of this repository's benchmarks. `spores-dask bench --init` wrote this file."""

from pathlib import Path

from spores_dask.bench.tracking import Scenario, suites

SCENARIO = Scenario({fields})

globals().update(suites(Path(__file__).parent, SCENARIO, names={names!r}))
'''
_NEXT = """Wrote {files}. asv comes with the extra `bench` of spores-dask. Next:
  asv machine --yes
  asv run                     # the last commit; or a range, such as main~10..main
  asv publish && asv preview
  asv continuous main HEAD
  asv find main~10..main {name}.track_time"""


def run(scenario: Scenario, names: Sequence[str], overwrite: bool) -> None:
    if not scenario.include:
        raise ValueError("--init needs the file of your benchmarks. Give --include FILE.")
    root = root_of(Path())
    sys.path[:0] = import_paths(root, root)
    scenario.register()
    if not (cases := select(names) if names else included()):
        raise ValueError(f"{', '.join(scenario.include)} adds no benchmark. Decorate a function with `benchmark_on`.")
    check_series_names(cases)
    for path in scenario.include:
        if not Path(path).resolve().is_relative_to(root):
            raise ValueError(f"{path} is not in the repository {root}, so that has no history of it")
    # Paths within the repository are written so that they hold in every clone.
    scenario = scenario._replace(
        include=[Path(os.path.relpath(Path(path).resolve())).as_posix() for path in scenario.include]
    )
    if scenario.data and os.path.isabs(scenario.data) and Path(scenario.data).is_relative_to(root):
        scenario = scenario._replace(data=os.path.relpath(scenario.data))
    fields = (
        f"{name}={value!r}" for name, value in scenario._asdict().items() if value != Scenario._field_defaults[name]
    )
    files = {
        "asv.conf.json": json.dumps(_configuration(root), indent=4) + "\n",
        "asv_benchmarks/__init__.py": _SUITES.format(fields=", ".join(fields), names=list(names)),
    }
    if os.path.isfile("asv.conf.json") and _PLUGIN in Path("asv.conf.json").read_text(errors="replace"):
        del files["asv.conf.json"]  # no option changes it, and it may have the user's own settings
    for name in filter(os.path.lexists, files):
        check_writable(name, overwrite)
    if not os.path.lexists(".asv/.gitignore"):
        files[".asv/.gitignore"] = "env/\nhtml/\n"
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        with write_atomically(name, overwrite) as file:
            file.write(text.encode())
    print(_NEXT.format(files=", ".join(files), name=re.sub(r"\W", "_", cases[0].name)))


def _configuration(root: Path) -> dict[str, object]:
    return {
        "version": 1,
        "project": re.sub(r"[^\w.-]", "_", root.name),
        "project_url": "#",
        "repo": Path(os.path.relpath(root)).as_posix(),
        "branches": ["HEAD"],
        "plugins": [_PLUGIN],
        "environment_type": "checkout",
        "launch_method": "forkserver" if hasattr(os, "fork") else "spawn",
        "benchmark_dir": "asv_benchmarks",
        "env_dir": ".asv/env",
        "results_dir": ".asv/results",
        "html_dir": ".asv/html",
        "default_benchmark_timeout": 1800,
        "regressions_first_commits": {NOT_GATED: None},
    }
