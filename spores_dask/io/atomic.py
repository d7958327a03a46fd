"""Files that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_writable(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raises now what writing would raise later."""
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file.")
    if os.path.lexists(target) and not overwrite:
        raise FileExistsError(f"{path} exists already. Choose another name, or ask to overwrite it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written: its folder is read-only")


@contextmanager
def write_atomically(path: str | os.PathLike[str], overwrite: bool) -> Iterator[BinaryIO]:
    check_writable(path, overwrite)
    draft = Path(path).with_name(f".{uuid.uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_writable(path, overwrite)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
