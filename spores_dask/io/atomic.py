"""Files that appear whole or not at all."""

import glob
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


def check_writable(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raises now what writing would raise later."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file")
    _check_place(path, target, os.path.lexists(path), overwrite)
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written: its folder is read-only")


def _check_place(path: str | os.PathLike[str], target: Path, taken: bool, overwrite: bool) -> None:
    if taken and not overwrite:
        raise FileExistsError(f"{path} exists already. Choose another name, or ask to overwrite it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {Path(path).parent}")


def check_outputs(outputs: Sequence[str | None], inputs: Sequence[str | None], overwrite: bool) -> None:
    """Even when asked to overwrite, a command keeps what it reads, and what it has just written."""
    taken = {os.path.realpath(path): "is read by this command" for path in inputs if path}
    for path in filter(None, outputs):
        if cause := taken.get(os.path.realpath(path)) or _among_parts(path, inputs):
            raise ValueError(f"{path} {cause}. Choose another name.")
        check_writable(path, overwrite)
        taken[os.path.realpath(path)] = "is named for two outputs"


def _among_parts(path: str, inputs: Sequence[str | None]) -> str | None:
    """Is it a file in a folder, or a match of a glob, that is read?"""
    if not os.path.exists(path):
        return None
    roots = [own for given in filter(None, inputs) for own in (given, *glob.glob(given, recursive=True))]
    inside = any(Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)) for root in roots)
    return "is read by this command" if inside else None


@contextmanager
def write_atomically(path: str | os.PathLike[str], overwrite: bool) -> Iterator[BinaryIO]:
    """A file that is replaced keeps its permissions, and the links to it."""
    check_writable(path, overwrite)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_writable(path, overwrite)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def write_folder_atomically(path: str | os.PathLike[str], overwrite: bool, markers: Sequence[str]) -> Iterator[Any]:
    """Yields the new folder, and one for scratch. Only a folder that has one of the marker files is ever replaced."""
    target = Path(os.path.realpath(os.path.expanduser(path)))

    def check() -> None:
        _check_place(path, target, target.exists(), overwrite)
        if target.exists() and not any((target / marker).exists() for marker in markers):
            raise FileExistsError(f"{path} is not a stored matrix, and is not replaced. Choose another name.")

    check()
    work = target.with_name(f".{uuid.uuid4().hex}.part")
    draft, old = work / "new", work / "old"
    work.mkdir()
    try:
        draft.mkdir()
        yield draft, work
        check()
        if target.exists():
            shutil.copymode(target, draft)
            target.rename(old)
        draft.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(work, ignore_errors=True)
