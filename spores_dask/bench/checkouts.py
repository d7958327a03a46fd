"""A revision of the user's git repository in a folder of its own, made without touching the repository."""

import filecmp
import importlib.metadata
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

_SUBMODULE = "160000 "  # how its line begins in a tree's listing
# Untracked files are copied up to these sizes, and linked beyond: a file, all files, and the entries of a folder.
_COPIED_FILE, _COPIED_BYTES, _COPIED_ENTRIES = 2**24, 2**28, 1000
_PACKAGE_DEPTH = 3  # folders above a package
_COMPILED = tuple(EXTENSION_SUFFIXES)
_NATIVE_SOURCES = (".c", ".cc", ".cpp", ".cu", ".f", ".f90", ".h", ".hpp", ".pxd", ".pyx", ".rs")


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


def has_fork_point(root: Path, commit: str) -> bool:
    """Whether the history shows where HEAD parted from the commit. That of a shallow clone may end before."""
    try:
        return bool(git(root, "merge-base", commit, "HEAD"))
    except RuntimeError:
        return False


def trailers(root: Path, since: str, key: str) -> list[str]:
    """The values of one trailer in the messages of the commits from `since` to HEAD."""
    text = git(root, "log", f"--format=%(trailers:key={key},valueonly,unfold)", f"{since}..HEAD", "--")
    return [value.strip() for value in re.split("[,\n]", text) if value.strip()]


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


def lend_untracked(root: Path, checkout: Path) -> None:
    """Puts what git does not track into the checkout, so that a benchmark finds its data there.

    Small files are copied, so that what the revision writes, such as a cache, does not reach the working tree. A module
    that the revision has in another form is not lent, since it could be imported in place of that.
    """
    checkout, budget = checkout.resolve(), _COPIED_BYTES
    modules = {_module_at(path, checkout) for path in checkout.rglob("*.py")} - {None}

    def lend(source: Path, target: Path) -> None:
        nonlocal budget
        if source.name == "__pycache__" or checkout.is_relative_to(source):
            return
        if os.path.lexists(target):
            children = source.iterdir() if source.is_dir() and target.is_dir() and not target.is_symlink() else ()
            for child in children:
                lend(child, target / child.name)
        elif _module_at(source, root) not in modules:
            target.parent.mkdir(parents=True, exist_ok=True)
            is_plain = os.access(source, os.R_OK) and not source.is_symlink() and not source.name.endswith(_COMPILED)
            if is_plain and source.is_dir() and not any(itertools.islice(source.rglob("*"), _COPIED_ENTRIES, None)):
                target.mkdir()
                for child in source.iterdir():
                    lend(child, target / child.name)
            elif is_plain and source.is_file() and (size := source.stat().st_size) <= min(_COPIED_FILE, budget):
                budget -= size
                shutil.copy2(source, target)
            else:
                target.symlink_to(source, os.path.isdir(source))

    for name in filter(None, git(root, "ls-files", "--others", "--directory", "-z").split("\0")):
        lend(root / name, checkout / name)


def _module_at(path: Path, tree: Path) -> tuple[str, ...] | None:
    """The parts of the name by which a file or a folder is imported from the tree or its `src`. None if it is not."""
    if not path.name.endswith((".py", *_COMPILED)) and not os.path.isfile(path / "__init__.py"):
        return None
    *folders, file = path.relative_to(tree).parts
    parts = folders if file == "__init__.py" else [*folders, file.partition(".")[0]]
    return tuple(parts[1:] if parts[:1] == ["src"] else parts)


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
    paths = [counterpart(path, root, checkout) for path in (root, root / "src", *inside, *given)]
    paths[2:2] = filter(None, (_folder_with(file, checkout) for file in _installed_from(root)))
    return list(dict.fromkeys(str(path) for path in paths if path.exists()))


def _installed_from(root: Path) -> Iterator[str]:
    """Yields files that mark the packages which were installed from the repository. Both revisions would else import
    the one installed copy."""
    for distribution in importlib.metadata.distributions():
        url = urlparse(json.loads(distribution.read_text("direct_url.json") or "{}").get("url", ""))
        if url.scheme == "file" and Path(url2pathname(url.path)).resolve().is_relative_to(root):
            files = sorted((file for file in distribution.files or () if file.suffix == ".py"), key=_marks_best)
            marks = {file.parts[0].removesuffix(".py"): file.as_posix() for file in reversed(files)}
            for name in (distribution.read_text("top_level.txt") or "").split():  # an editable install lists no files
                marks.setdefault(name, f"{name}/__init__.py")
            yield from (file for name, file in marks.items() if name.isidentifier() and not name.startswith("__"))


def _marks_best(file: importlib.metadata.PackagePath) -> tuple[int, bool]:
    return len(file.parts), file.name != "__init__.py"


def _folder_with(file: str, tree: Path) -> Path | None:
    """The highest folder of sources from which this relative path leads to a file."""
    for depth in range(_PACKAGE_DEPTH + 1):
        for found in sorted(tree.glob("[!.]*/" * depth + file)):
            parts = found.relative_to(tree).parts[:depth]
            if not {"build", "site-packages"} & set(parts) and not tree.joinpath(*parts, "__init__.py").exists():
                return tree.joinpath(*parts)
    return None


def check_imports(root: Path, checkout: Path, allowed: Path | None = None) -> None:
    """Raises if this process, which is to run the checkout, has imported code of the working tree: what is tracked
    there, other than in the allowed folder, or was compiled from other sources than the checkout's."""
    if checkout == root:
        return
    names = list(filter(None, git(root, "ls-files", "-z").split("\0")))
    tracked = {root / name for name in names if not (allowed and (root / name).is_relative_to(allowed))}
    for name, module in list(sys.modules.items()):
        if not isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            continue
        if (path := Path(file).resolve()) in tracked:
            raise ImportError(
                f"The module {name} came from the working tree ({file}), and not from the revision. If the revision "
                "has it, put the folder that holds its package on PYTHONPATH."
            )
        is_lent = path.is_relative_to(root) and not path.is_relative_to(checkout) and not _is_installed(path)
        if is_lent and file.endswith(_COMPILED):
            sources = [source for source in names if source.endswith(_NATIVE_SOURCES)]
            _, changed, absent = filecmp.cmpfiles(root, checkout, sources, shallow=False)
            if changed or absent:
                raise ImportError(
                    f"The module {name} was compiled in the working tree, and the revision differs in "
                    f"{[*changed, *absent][0]}. Build and run each revision, and give both runs to --compare."
                )


def _is_installed(path: Path) -> bool:
    return path.is_relative_to(Path(sys.prefix).resolve())
