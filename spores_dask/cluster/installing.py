"""`--install`: puts this build and this machine's versions of its dependencies on a host.

The wheels are downloaded here, for the host's platform, and sent over SSH. So a host needs no package index.
"""

import asyncio
import hashlib
import importlib.metadata
import json
import shlex
import sys
import tarfile
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..version import BUILD, PACKAGE, source_files
from .ssh import Login, hang_up, quote_path

PYTHON_VERSION = "{}.{}".format(*sys.version_info)
# These go along where this machine has them: the dashboard, and what workers may need to read files.
_OPTIONAL = ("bokeh", "anndata", "s3fs", "gcsfs", "adlfs")
_RUN_FIRST_LINE = shlex.quote("import json, sys; exec(json.loads(sys.stdin.buffer.readline()))")


class Interpreter(NamedTuple):
    path: str
    code: str | None = None  # the folder that holds this package, unless the interpreter finds it by itself


@asynccontextmanager
async def installing(
    python: str | None, log: Callable[[str], None]
) -> AsyncIterator[Callable[[Login], Coroutine[Any, Any, Interpreter]]]:
    """Yields the function that installs on one host. Hosts of one platform share their downloads."""
    downloading = asyncio.Lock()

    async def install(login: Login) -> Interpreter:
        base, host = await _describe(login, python)
        wanted = requirements(host["markers"])
        platforms = _platforms(host)
        digest = hashlib.sha256(repr((PYTHON_VERSION, platforms, wanted)).encode()).hexdigest()[:16]
        environment, build = f"environment-{digest}", f"build-{BUILD}"
        if not {environment, build} <= set(host["present"]):
            files = {f"build/spores_dask/{path.relative_to(PACKAGE).as_posix()}": path for path in source_files()}
            if environment not in host["present"]:
                log(f"Installing {len(wanted)} packages on {login.host}, which takes a few minutes the first time.")
                wheels = Path(downloads, environment)
                async with downloading:
                    if not wheels.exists():
                        await _download(wanted, platforms, wheels)
                files |= {f"wheels/{path.name}": path for path in wheels.iterdir()} | _files_of_pip()
            with _program(f"install({environment!r}, {build!r})", files) as program:
                await login.run(f"{quote_path(base)} -I -c {_RUN_FIRST_LINE}", base, program)
        return Interpreter(f"{host['root']}/{environment}/bin/python", f"{host['root']}/{build}")

    with tempfile.TemporaryDirectory(prefix="spores-dask-") as downloads:
        yield install


def requirements(markers: dict[str, str]) -> list[str]:
    """All that this package needs on a host with these environment markers, at the versions that are installed here."""
    installed = {canonicalize_name(found.name) for found in importlib.metadata.distributions() if found.name}
    pending = [Requirement(name) for name in ("spores-dask", *installed.intersection(_OPTIONAL))]
    pins: dict[str, str] = {}
    seen = set()
    while pending:
        requirement = pending.pop()
        name = canonicalize_name(requirement.name)
        if name not in installed:  # as when only the host's platform needs it
            pins[name] = f"{name}{requirement.specifier}"
            continue
        distribution = importlib.metadata.distribution(name)
        pins[name] = f"{name}=={distribution.version}"
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                for needed in map(Requirement, distribution.requires or ()):
                    if needed.marker is None or needed.marker.evaluate(markers | {"extra": extra}):
                        pending.append(needed)
    if "spores-dask" not in installed:
        raise RuntimeError("--install needs spores-dask to be installed here, so that it knows the dependencies")
    del pins["spores-dask"]
    return sorted(pins.values())


async def _describe(login: Login, python: str | None) -> tuple[str, dict[str, Any]]:
    """Returns the host's interpreter, and what `installer.describe` says under it."""
    candidates = [python] if python else [f"python{PYTHON_VERSION}", "python3"]
    for candidate in candidates:
        try:
            with _program("describe()", {}) as program:
                printed = await login.run(f"{quote_path(candidate)} -I -c {_RUN_FIRST_LINE}", candidate, program)
            break
        except FileNotFoundError:
            if candidate == candidates[-1]:
                raise
    host = json.loads(next(line for line in printed.splitlines() if line.startswith('{"python"')))
    if host["python"] != PYTHON_VERSION:
        raise RuntimeError(
            f"{candidate} on {login.host} is Python {host['python']}, but Dask needs this machine's "
            f"{PYTHON_VERSION} there. Name such an interpreter with --python."
        )
    return candidate, host


def _platforms(host: dict[str, Any]) -> list[str]:
    """The tags of the wheels that run on the host, from the best on."""
    machine, (libc, version) = host["markers"]["platform_machine"], host["libc"]
    if host["macos"]:
        return [f"macosx_{host['macos'].split('.')[0]}_0_{machine}"]  # pip adds the older ones
    tags = []
    if libc == "glibc":
        tags = [f"manylinux_2_{minor}_{machine}" for minor in range(int(version.split(".")[1]), 4, -1)]
        tags.append(f"manylinux2014_{machine}")
    elif host["markers"]["sys_platform"] == "linux":
        tags = [f"musllinux_1_{minor}_{machine}" for minor in (2, 1)]
    return [*tags, host["platform"].replace("-", "_").replace(".", "_")]


async def _download(wanted: list[str], platforms: list[str], folder: Path) -> None:
    options = ["--quiet", "--no-input", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    options += [f"--platform={tag}" for tag in platforms]
    streams: dict[str, Any] = {"stdout": asyncio.subprocess.DEVNULL, "stderr": asyncio.subprocess.PIPE}
    pip = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "pip", "download", *options, *wanted, start_new_session=True, **streams
    )
    try:
        _, errors = await pip.communicate()
    finally:
        await hang_up(pip)
    if pip.returncode:
        cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"--install could not download the wheels for {platforms[0]}: {cause}")


def _files_of_pip() -> dict[str, Path]:
    folder = Path(str(importlib.metadata.distribution("pip").locate_file("pip")))
    paths = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {f"tools/pip/{path.relative_to(folder).as_posix()}": path for path in paths}


@contextmanager
def _program(call: str, files: dict[str, Path]) -> Iterator[IO[bytes]]:
    """A host's standard input: one line with the installer and a call of it, and then an archive of the files."""
    source = (PACKAGE / "cluster" / "installer.py").read_text(encoding="utf-8")
    with tempfile.TemporaryFile() as file:
        file.write(json.dumps(f"{source}\n{call}").encode() + b"\n")
        with tarfile.open(fileobj=file, mode="w|", dereference=True) as archive:
            for name, path in files.items():
                archive.add(path, name)
            archive.addfile(tarfile.TarInfo("end"))
        file.seek(0)
        yield file
