"""Files that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_writable(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raises now what writing would raise later."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is not a regular file")
    if os.path.lexists(path) and not overwrite:
        raise FileExistsError(f"{path} exists already. Choose another name, or ask to overwrite it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {Path(path).parent}")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written: its folder is read-only")


def check_outputs(outputs: Sequence[str | None], inputs: Sequence[str | None], overwrite: bool) -> None:
    """Even when asked to overwrite, a command keeps what it reads, and what it has just written."""
    taken = {os.path.realpath(path): "is read by this command" for path in inputs if path}
    for path in filter(None, outputs):
        if cause := taken.get(os.path.realpath(path)):
            raise ValueError(f"{path} {cause}. Choose another name.")
        check_writable(path, overwrite)
        taken[os.path.realpath(path)] = "is named for two outputs"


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
