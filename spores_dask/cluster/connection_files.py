"""Connection files: a cluster's address and a client's credentials, for the owner alone.

A launcher also notes the path of its file in the user's state folder, which is how the last cluster is found.
"""

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs
import psutil

from ..atomic import write_atomically
from .credentials import Credentials

FORMAT, VERSION = "spores-dask connection", 1
_MAX_BYTES = 2**24  # Dask's scheduler files list their workers


class Connection(NamedTuple):
    address: str
    credentials: Credentials | None = None
    launcher: tuple[str, int] | None = None  # its machine and process id; None in one of Dask's scheduler files

    def has_ended(self) -> bool:
        """Whether the launcher is known to be gone. One that is killed leaves its file behind."""
        if self.launcher is None:
            return False
        machine, pid = self.launcher
        if machine != socket.gethostname():
            return False
        try:
            return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.Error:  # it is another user's, and hidden from us, or has just gone
            return not psutil.pid_exists(pid)


def read(path: Path) -> Connection:
    """Reads a connection file, or one of Dask's scheduler files."""
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(_MAX_BYTES))
        if not isinstance(fields["address"], str):
            raise TypeError
        if fields.get("format") != FORMAT:
            return Connection(fields["address"])
        if fields["version"] <= VERSION:
            credentials = Credentials(**fields["tls"]) if fields["tls"] else None
            if not all(isinstance(field, str) for field in credentials or ()):
                raise TypeError
            return Connection(fields["address"], credentials, (fields["machine"], int(fields["pid"])))
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no connection file {path}. It exists only while its cluster runs.") from None
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is not a scheduler file or a connection file") from None
    raise ValueError(f"{path} has format version {fields['version']}, newer than {VERSION}. Upgrade spores-dask.")


def last_path() -> Path:
    """The connection file of the user's last cluster that still runs."""
    for _, path in _noted():
        with suppress(OSError, ValueError):
            if not read(path).has_ended():
                return path
    raise ConnectionError(
        "No cluster of yours is running. Start one with `spores-dask cluster`, or give the path of a connection file."
    )


def choose_path(given: str | None) -> Path:
    """Returns where a new cluster's file goes, and raises now what writing it would raise later."""
    _remove_leftovers()
    if given is None:
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        return _folder() / f"{time.time_ns()}.json"
    path = Path(given).expanduser().absolute()
    _check_free(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise PermissionError(f"{path} cannot be written: its folder is read-only")
    return path


@contextmanager
def published(path: Path, address: str, credentials: Credentials | None) -> Iterator[None]:
    """Writes the connection file, and removes it at the end."""
    connection = Connection(address, credentials, (socket.gethostname(), os.getpid()))
    fields = {"format": FORMAT, "version": VERSION, "address": address, "machine": socket.gethostname()}
    fields |= {"pid": os.getpid(), "tls": credentials._asdict() if credentials else None}
    _check_free(path)
    _write_privately(path, json.dumps(fields, indent=1).encode())
    with ExitStack() as stack:
        stack.callback(_remove_if, path, connection)
        with suppress(OSError):  # Without a home folder, clients name the file.
            note = _folder() / f"{time.time_ns()}.path"
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _write_privately(note, os.fsencode(path))
            stack.callback(note.unlink, missing_ok=True)
        yield


def _folder() -> Path:
    return platformdirs.user_state_path("spores-dask") / "clusters"


def _noted() -> Iterator[tuple[Path, Path]]:
    """Each note and the path in it, from the newest on."""
    for note in sorted(_folder().glob("*.path"), reverse=True):
        with suppress(FileNotFoundError):
            yield note, Path(os.fsdecode(note.read_bytes()))


def _remove_leftovers() -> None:
    for note, path in _noted():
        with suppress(OSError, ValueError):
            if read(path).has_ended():
                path.unlink()
                note.unlink()


def _remove_if(path: Path, connection: Connection) -> None:
    with suppress(FileNotFoundError, ValueError):
        if read(path) == connection:
            path.unlink()


def _check_free(path: Path) -> None:
    """Raises if the path is taken. Only an empty file, or the file of a cluster that has ended, may be replaced."""
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    connection = None
    if path.is_file():
        with suppress(ValueError):
            connection = read(path)
    if connection is None or connection.launcher is None:
        raise FileExistsError(f"{path} exists already, and is not a connection file. Choose another name.")
    if not connection.has_ended():
        machine, pid = connection.launcher
        raise FileExistsError(
            f"{path} belongs to a cluster that may still run (process {pid} on {machine}). "
            "Stop that cluster, remove the file, or choose another name."
        )


def _write_privately(path: Path, content: bytes) -> None:
    with write_atomically(path, overwrite=True, private=True) as file:
        file.write(content)
