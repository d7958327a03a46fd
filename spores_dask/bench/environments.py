"""A Python for each version of Dask that is to be compared."""

import importlib.util
import os
import re
import shutil
import site
import subprocess
import venv
from pathlib import Path

_VERSION = re.compile(r"[0-9]+(\.[0-9]+)+((a|b|rc|\.post|\.dev)[0-9]+)?")
_SHOWN_LINES = 3  # of another program's errors


def check_choice(choice: str) -> None:
    if not _VERSION.fullmatch(choice) and shutil.which(choice) is None:
        raise ValueError(f"{choice!r} is neither a version of Dask, such as 2026.3.0, nor a Python that can be run")


def python_for(choice: str, folder: Path) -> str:
    """The Python that is named, or else a new one in the folder, with that version of Dask."""
    check_choice(choice)
    is_version = _VERSION.fullmatch(choice)
    python = _with_dask(choice, folder) if is_version else choice
    # With -P, no file in the current folder is taken for a module.
    probe = [python, "-P", "-c", "import spores_dask.api.compute, dask; print('dask', dask.__version__)"]
    found = _output(probe, f"spores-dask cannot be imported with {'Dask ' * bool(is_version)}{choice}").split()[-2:]
    if found[:1] != ["dask"]:
        raise ValueError(f"{choice} is not a Python")
    if is_version and _release(found[1]) != _release(choice):
        raise RuntimeError(f"Dask {choice} was installed, but {found[1]} is imported. Is that one on PYTHONPATH?")
    return python


def layered(folder: Path) -> str:
    """A virtual environment that falls back on our packages, however they were installed. pip changes only its own."""
    builder = venv.EnvBuilder(symlinks=os.name != "nt", with_pip=importlib.util.find_spec("pip") is None)
    try:
        builder.create(folder)
    except subprocess.CalledProcessError:
        raise RuntimeError("Another Dask needs pip, which this Python has not and cannot set up") from None
    python = builder.ensure_directories(folder).env_exe
    purelib = _output(
        [python, "-P", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"], f"{python} failed"
    )
    folders = [*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages()]
    # `addsitedir` also follows the links of editable installs.
    lines = "".join(f"import site; site.addsitedir({path!a})\n" for path in folders)
    Path(purelib.strip(), "spores_dask_outer.pth").write_text(lines)
    return python


def _with_dask(version: str, folder: Path) -> str:
    python = layered(folder)
    install = [python, "-P", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-input"]
    _output([*install, f"dask[array]=={version}", f"distributed=={version}"], f"pip cannot install Dask {version}")
    return python


def _release(version: str) -> str:
    """A version in the form that pip compares. To pip, 2025.05 is 2025.5.0."""
    return re.sub(r"(\.0)+$", "", re.sub(r"\b0+(?=[0-9])", "", version))


def _output(command: list[str], failure: str) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = [line if len(line) < 300 else f"{line[:120]} ... {line[-120:]}" for line in done.stderr.splitlines()]
        raise RuntimeError("\n".join([f"{failure}:", *lines[-_SHOWN_LINES:]]))
    return done.stdout
