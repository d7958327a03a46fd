"""What asv needs to track benchmarks over a repository's commits. `asv.conf.json` names this module in `plugins`.

It adds a type of environment, and changes which series run when `--bench` is not given.
"""

import functools
import os
import re
import sys
import sysconfig
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from asv import util
from asv.benchmarks import Benchmarks
from asv.commands.continuous import Continuous
from asv.commands.run import Run
from asv.environment import Environment, EnvironmentUnavailable

from .checkouts import import_paths, lend_untracked, root_of
from .environments import layered
from .tracking import CHECKOUT, DISCOVERED, NOT_GATED

_COMMAND = uuid.uuid4().hex  # tells this command of asv from earlier ones


class CheckoutEnvironment(Environment):
    """Runs a commit from its checkout, with the packages of the Python that runs asv. So the repository need not be a
    package, and nothing is downloaded. What `matrix` or the build commands install goes into a layer on top."""

    tool_name = "checkout"
    matches_python_fallback = False

    def __init__(self, conf: Any, python: str, requirements: dict[str, str], tagged_env_vars: Any) -> None:
        if python != "{}.{}".format(*sys.version_info):
            raise EnvironmentUnavailable(f"A checkout runs on the Python that runs asv, which is not {python}")
        self._requirements = requirements  # which the base class reads
        super().__init__(conf, python, requirements, tagged_env_vars)
        self._root = root_of(Path(conf.repo))
        self._build_command = conf.build_command or []
        self._install_command = conf.install_command or []
        self._uninstall_command = conf.uninstall_command or []

    def _setup(self) -> None:
        layered(Path(self._path))
        wanted = [f"{name}=={version}" if version else name for name, version in self._requirements.items()]
        if wanted:
            self.run(["-m", "pip", "install", *(name.removeprefix("pip+") for name in wanted)])

    def checkout_project(self, repo: Any, commit_hash: str) -> None:
        super().checkout_project(repo, commit_hash)
        lend_untracked(self._root, Path(self._build_root))

    def _get_install_checksum(self) -> list[Any]:
        """Keeps asv from reusing an earlier command's checkout, whose copies of untracked files may be out of date."""
        return [*super()._get_install_checksum(), _COMMAND]

    def run(self, args: list[str], **kwargs: Any) -> Any:
        variables = dict(kwargs.pop("env", os.environ)) | {CHECKOUT: self._build_root}
        paths = import_paths(self._root, Path(self._build_root).resolve())
        paths += filter(None, variables.pop("ASV_PYTHONPATH", "").split(os.pathsep))
        # asv takes PYTHONPATH away from its processes.
        packages = sysconfig.get_path("purelib", "venv", {"base": self._path})
        Path(packages, "spores_dask_checkout.pth").write_text(f"import sys; sys.path[:0] = {paths!a}\n")
        return self.run_executable("python", args, env=variables, **kwargs)


@functools.cache
def setup() -> None:
    """asv calls this when it loads the plugin."""
    Run.run = _leaving_out(Run.run, [])
    Continuous.run = _leaving_out(Continuous.run, [NOT_GATED])
    Benchmarks.discover = _announcing(Benchmarks.discover)
    Benchmarks.save = _save_list


def long_series(conf: Any) -> list[str]:
    """Patterns for the series that run only when asked for. The configuration's `long_benchmarks` names benchmarks, and
    with `long_modules` all series count that the suites' modules define by hand."""
    names = [f"(work_of_)?{name}" for name in getattr(conf, "long_benchmarks", [])]
    if getattr(conf, "long_modules", False):
        names += [re.escape(path.stem) for path in Path(conf.benchmark_dir).glob("*.py")]
    return [rf"{name}\." for name in names]


def _leaving_out(run: Callable[..., Any], patterns: list[str]) -> Any:
    """Without `--bench`, a command leaves out the series that match a pattern, and the long ones."""

    def selective(conf: Any, *arguments: Any, **options: Any) -> Any:
        if not options.get("bench") and (left_out := [*patterns, *long_series(conf)]):
            options["bench"] = [f"^(?!{'|'.join(left_out)})"]
        return run(conf, *arguments, **options)

    return staticmethod(selective)


def _announcing(discover: Callable[..., Any]) -> Any:
    """asv discovers the series on one commit, and runs them on many. This tells the runs which versions it found."""

    def announced(*arguments: Any, **options: Any) -> Any:
        os.environ.pop(DISCOVERED, None)
        found = discover(*arguments, **options)
        os.environ[DISCOVERED] = " ".join({series["version"] for series in found.values()})
        return found

    return staticmethod(announced)


def _save_list(self: Any) -> None:
    """Lists for the site the series that run now or were listed before. asv would list all that it has discovered: some
    that have never run, and none of another size."""
    listed = {}
    with suppress(util.UserError):
        listed = dict(Benchmarks.load(self._conf))
    listed |= self or self._all_benchmarks
    util.write_json(self.get_benchmark_file_path(self._conf.results_dir), listed, self.api_version)
