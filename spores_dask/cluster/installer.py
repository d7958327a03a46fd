"""The part of `--install` that runs on a host. It travels as text, and uses only the standard library.

An environment has the dependencies, and a build is a copy of this package. Each lies in a folder that is named for
its contents, so a change of our code sends only that code.
"""

from __future__ import annotations

import fcntl
import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spores-dask" / "installed"


def describe() -> None:
    facts = {
        "python": "{}.{}".format(*sys.version_info),
        "platform": sysconfig.get_platform(),
        "libc": platform.libc_ver(),
        "macos": platform.mac_ver()[0],
        "markers": {
            "os_name": os.name,
            "sys_platform": sys.platform,
            "platform_system": platform.system(),
            "platform_machine": platform.machine(),
            "python_full_version": platform.python_version(),
        },
        "root": str(ROOT),
        "present": [folder.name for folder in ROOT.glob("*") if _is_complete(folder)],
    }
    print("\n" + json.dumps(facts))


def install(environment: str, build: str) -> None:
    """Reads an archive of the build, and of pip and the wheels if the environment is missing."""
    ROOT.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT, prefix=".") as name:
        unpacked = Path(name)
        _unpack(unpacked)
        with open(ROOT / ".lock", "w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # Hosts may share a home folder.
            if not _is_complete(ROOT / environment):
                _make_environment(ROOT / environment, unpacked)
            if not _is_complete(ROOT / build):
                shutil.rmtree(ROOT / build, ignore_errors=True)
                (unpacked / "build" / "complete").touch()
                (unpacked / "build").rename(ROOT / build)


def _is_complete(folder: Path) -> bool:
    """Whether an installation is finished and still usable. An environment's interpreter is a link, which breaks if the
    host's Python is removed."""
    return (folder / "complete").exists() and (not (folder / "bin").exists() or (folder / "bin" / "python").exists())


def _unpack(folder: Path) -> None:
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as archive:
        for member in archive:
            content = archive.extractfile(member)
            if content is not None:
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                with open(folder / member.name, "wb") as file:
                    shutil.copyfileobj(content, file)
    if not (folder / "end").exists():
        sys.exit("The archive was cut short")


def _make_environment(folder: Path, unpacked: Path) -> None:
    import venv

    # Without the launcher's pip this would need `ensurepip`, which Debian packages apart.
    venv.create(folder, clear=True, symlinks=True)
    options = ["--isolated", "install", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
    pip = [str(folder / "bin" / "python"), str(unpacked / "tools" / "pip"), *options]
    wheels = map(str, unpacked.glob("wheels/*.whl"))
    environment = {**os.environ, "PIP_CONFIG_FILE": os.devnull, "PYTHONPATH": str(unpacked / "tools")}
    done = subprocess.run([*pip, *wheels], env=environment, capture_output=True, text=True)
    if done.returncode:
        shutil.rmtree(folder)
        sys.exit(done.stderr)
    (folder / "complete").touch()
