"""Files that appear whole or not at all.

A write prepares its result in a hidden *draft* folder beside the target, and holds a lock in there. The system frees
the lock when a process dies, which tells an abandoned draft from one that is being written.

At a URL the draft is a hidden file that is moved into place. There are no locks, so a killed write leaves it behind.
"""

import glob
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import locket

_DRAFT = re.compile(r"\.spores-[0-9a-f]{32}\.part")
StorageOptions = dict[str, Any] | None  # for fsspec


def locate(path: str | os.PathLike[str], storage_options: StorageOptions = None) -> tuple[Any, str]:
    """The fsspec file system of a URL, and the path within it. For a local path or `file://`, None and the path."""
    if "://" not in (name := os.fsdecode(path)):
        if storage_options:
            raise ValueError(f"storage_options are for a URL, and {name} is a local path")
        return None, name
    import fsspec

    fs, inner = fsspec.url_to_fs(name, **storage_options or {})
    fs.invalidate_cache()
    return None if "file" in _protocols(fs) else fs, inner


def _protocols(fs: Any) -> Sequence[str]:
    return [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol


def check_writable(path: str | os.PathLike[str], overwrite: bool, storage_options: StorageOptions = None) -> None:
    """Raises now what writing would raise later."""
    fs, inner = locate(path, storage_options)
    if fs is not None:
        if "http" in _protocols(fs):
            raise PermissionError(f"{path} cannot be written: a web address can only be read")
        if fs.isdir(inner):
            raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
        _check_free(path, fs.exists(inner), overwrite)
        return
    path = inner
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file")
    _check_place(path, target, os.path.lexists(path), overwrite)
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written: its folder is read-only")


def _check_free(path: str | os.PathLike[str], taken: bool, overwrite: bool) -> None:
    if taken and not overwrite:
        raise FileExistsError(f"{path} exists already. Choose another name, or ask to overwrite it.")


def _check_place(path: str | os.PathLike[str], target: Path, taken: bool, overwrite: bool) -> None:
    _check_free(path, taken, overwrite)
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {Path(path).parent}")


def check_outputs(outputs: Sequence[str | None], inputs: Sequence[str | None], overwrite: bool) -> None:
    """Raises if a command may not write its outputs. Even when asked to overwrite, a command keeps what it reads, and
    what it has just written."""
    inputs = [path and _spelled_plainly(path) for path in inputs]
    taken = {os.path.realpath(path): "is read by this command" for path in inputs if path}
    for path in map(_spelled_plainly, filter(None, outputs)):
        if cause := taken.get(os.path.realpath(path)) or _among_parts(path, inputs):
            raise ValueError(f"{path} {cause}. Choose another name.")
        check_writable(path, overwrite)
        taken[os.path.realpath(path)] = "is named for two outputs"


def _spelled_plainly(path: str) -> str:
    return locate(path)[1] if str(path).startswith(("file://", "local://")) else path


def _among_parts(path: str, inputs: Sequence[str | None]) -> str | None:
    """Why the path may not be written, if it is a file in a folder, or a match of a glob, that is read."""
    fs, inner = locate(path)
    if fs is not None:
        matches = (path.startswith(f"{given.rstrip('/')}/") or fnmatch(path, given) for given in filter(None, inputs))
        return "is read by this command" if any(matches) and fs.exists(inner) else None
    if not os.path.exists(path):
        return None
    roots = [root for given in filter(None, inputs) for root in (given, *glob.glob(given, recursive=True))]
    inside = any(Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)) for root in roots)
    return "is read by this command" if inside else None


@contextmanager
def write_atomically(
    path: str | os.PathLike[str], overwrite: bool, private: bool = False, storage_options: StorageOptions = None
) -> Iterator[BinaryIO]:
    """Yields a new file. One that it replaces keeps its permissions and the links to it, unless the new one is
    `private`: only its owner can read that, and it is never written through a link."""
    fs, inner = locate(path, storage_options)
    if fs is not None and private:
        raise PermissionError(f"{path} cannot be kept from other users at a URL. Choose a local path.")
    check_writable(path, overwrite, storage_options)
    if fs is not None:
        with _draft_beside(fs, inner) as file:
            yield file
            check_writable(path, overwrite, storage_options)
        return
    path = inner
    target = Path(os.path.abspath(path) if private else os.path.realpath(path))
    _clear_abandoned(target.parent)
    with _draft_in(target.parent) as draft:
        with open(draft / "new", "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as file:
            if private and os.name == "posix" and os.fstat(file.fileno()).st_mode & 0o077:
                raise PermissionError(f"{path} cannot be kept from other users on its file system. Choose another.")
            if target.exists() and not private:
                shutil.copymode(target, draft / "new")
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_writable(path, overwrite)
        (draft / "new").replace(target)


@contextmanager
def _draft_beside(fs: Any, target: str) -> Iterator[BinaryIO]:
    """A new file on an fsspec file system, which takes the target's place unless the block raises."""
    draft = posixpath.join(posixpath.dirname(target), f".spores-{uuid.uuid4().hex}.part")
    try:
        with fs.open(draft, "wb") as file:
            yield file
        _move(fs, draft, target)
    except BaseException:
        with suppress(Exception):  # the first error says more
            fs.rm_file(draft)
        raise


def _move(fs: Any, source: str, target: str) -> None:
    if glob.has_magic(source + target):  # fsspec's `mv` takes such a name for a pattern
        with suppress(NotImplementedError):  # a file system that cannot copy has a `mv` of its own
            fs.cp_file(source, target)
            fs.rm_file(source)
            return
    fs.mv(source, target)


@contextmanager
def write_folder_atomically(path: str | os.PathLike[str], overwrite: bool, markers: Sequence[str]) -> Iterator[Any]:
    """Yields the new folder, and one for scratch. Only a folder that has one of the marker files is ever replaced."""
    target = Path(os.path.realpath(os.path.expanduser(path)))

    def check() -> None:
        _check_place(path, target, target.exists(), overwrite)
        if target.exists() and not any((target / marker).exists() for marker in markers):
            raise FileExistsError(f"{path} is not a stored matrix, and is not replaced. Choose another name.")

    _clear_abandoned(target.parent)
    check()
    with _draft_in(target.parent) as draft:
        (draft / "new").mkdir()
        yield draft / "new", draft
        check()
        if target.exists():
            shutil.copymode(target, draft / "new")
            (draft / "old").mkdir()
            target.rename(draft / "old" / target.name)
        (draft / "new").rename(target)


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    """A new draft, which is locked until it is removed."""
    while True:
        draft = folder / f".spores-{uuid.uuid4().hex}.part"
        draft.mkdir(mode=0o700)
        with ExitStack() as stack:
            with suppress(OSError):  # on a file system without locks, nobody can take the draft for abandoned either
                stack.enter_context(locket.lock_file(str(draft / "lock")))
            if not draft.exists():  # another write cleared it before it was locked
                continue
            stack.callback(_remove, draft)
            yield draft
            return


def _clear_abandoned(folder: Path) -> None:
    for draft in folder.glob(".spores-*.part"):
        if _DRAFT.fullmatch(draft.name) and not draft.is_symlink():
            with suppress(locket.LockError, OSError), locket.lock_file(str(draft / "lock"), timeout=0):
                _remove(draft)


def _remove(draft: Path) -> None:
    """Removes a draft. A folder that it moved aside, and did not get to replace, is put back first."""
    if (draft / "new").exists():
        for old in draft.glob("old/*"):
            if not (draft.parent / old.name).exists():
                old.rename(draft.parent / old.name)
    shutil.rmtree(draft, ignore_errors=True)
