"""A revision of the user's git repository in a folder of its own, made without touching the repository."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_SUBMODULE = "160000 "  # how its line begins in a tree's listing


def git(folder: Path, *arguments: str, **variables: str) -> str:
    if shutil.which("git") is None:
        raise RuntimeError("git is not installed")
    command = ["git", "--no-optional-locks", *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"git {arguments[0]} failed: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def root_of(folder: Path) -> Path:
    return Path(git(folder, "rev-parse", "--show-toplevel")).resolve()


def commit_of(root: Path, revision: str) -> str:
    try:
        return git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    except RuntimeError:
        raise ValueError(f"{revision!r} is not a commit of {root}. A shallow clone has to fetch it first.") from None


def current_commit() -> str | None:
    """The commit of the current folder, with "+changes" if tracked files differ from it. None outside a repository."""
    try:
        changed = git(Path(), "status", "--porcelain", "--untracked-files=no")
        return git(Path(), "rev-parse", "HEAD") + ("+changes" if changed else "")
    except RuntimeError:
        return None


def trailers(root: Path, since: str, key: str) -> list[str]:
    """The values of one trailer in the messages of the commits from `since` to HEAD."""
    text = git(root, "log", f"--format=%(trailers:key={key},valueonly,unfold)", f"{since}..HEAD", "--")
    return text.replace(",", " ").split()


def check_out(root: Path, commit: str, checkout: Path) -> None:
    checkout.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        index = os.path.join(scratch, "index")
        git(root, "read-tree", commit, GIT_INDEX_FILE=index)
        git(root, "checkout-index", "--all", f"--prefix={checkout}/", GIT_INDEX_FILE=index)
    for line in git(root, "ls-tree", "-r", "-z", commit).split("\0"):
        about, _, name = line.partition("\t")
        if about.startswith(_SUBMODULE) and (root / name / ".git").exists():
            check_out(root / name, about.split()[-1], checkout / name)


def link_untracked(root: Path, checkout: Path) -> None:
    """Links what git does not track into the checkout, so that a benchmark finds its data there."""
    for name in filter(None, git(root, "ls-files", "--others", "--directory", "-z").split("\0")):
        _link(root / name, checkout / name, checkout.resolve())


def _link(source: Path, target: Path, checkout: Path) -> None:
    if source.name == "__pycache__" or checkout.is_relative_to(source):
        return
    if not os.path.lexists(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(source, source.is_dir())
    elif source.is_dir() and target.is_dir() and not target.is_symlink():
        for child in source.iterdir():
            _link(child, target / child.name, checkout)


def counterpart(path: str | Path, root: Path, checkout: Path) -> Path:
    """The place in the checkout of a path in the working tree. Any other path stays as it is."""
    path = Path(path).resolve()
    return checkout / path.relative_to(root) if path.is_relative_to(root) else path


def borrowed(file: str | Path, root: Path, checkout: Path) -> Path:
    """The checkout's version of a file of benchmarks. A revision that has none gets the working tree's."""
    if not os.path.isfile(file):
        raise FileNotFoundError(f"There is no file {file}")
    target = counterpart(file, root, checkout)
    if target.is_symlink() and not target.resolve().is_relative_to(checkout.resolve()):
        target.unlink()  # through a link, it would import the modules of the working tree
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    return target


def import_paths(root: Path, checkout: Path) -> list[str]:
    """A PYTHONPATH with which the checkout's packages come before any that are installed."""
    given = [Path(path).resolve() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    inside = [path for path in map(Path, filter(None, sys.path)) if path.resolve().is_relative_to(root)]
    # An editable install points into the working tree. So does a virtual environment there, which is shared.
    inside = [path for path in inside if not _is_installed(path.resolve())]
    paths = (counterpart(path, root, checkout) for path in (root, root / "src", *inside, *given))
    return list(dict.fromkeys(str(path) for path in paths if path.exists()))


def check_imports(root: Path, checkout: Path, allowed: Path | None = None) -> None:
    """Raises if this process, which is to run the checkout, has imported tracked code of the working tree, other than
    from the allowed folder."""
    tracked = {root / name for name in git(root, "ls-files", "-z").split("\0")}
    if allowed:
        tracked = {path for path in tracked if not path.is_relative_to(allowed)}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and checkout != root and Path(file).resolve() in tracked:
            raise ImportError(
                f"The module {name} came from the working tree ({file}), and not from the revision. If the revision "
                "has it, put the folder that holds its package on PYTHONPATH."
            )


def _is_installed(path: Path) -> bool:
    return path.is_relative_to(Path(sys.prefix).resolve())
