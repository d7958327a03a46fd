"""Runs commands on a host with OpenSSH's `ssh`, so that the user's whole SSH configuration applies."""

import asyncio
import os
import shlex
import shutil
from asyncio.subprocess import DEVNULL, PIPE, Process
from contextlib import suppress
from typing import IO, Any, NamedTuple

# No prompt can be answered, since `ssh` runs apart from the terminal, whose signals would end it before the host.
_OPTIONS = (
    "BatchMode=yes",
    "RequestTTY=no",
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
    "ConnectTimeout=20",
    "ServerAliveInterval=10",
    "ServerAliveCountMax=3",
)
_SSH_FAILED, _NO_SUCH_COMMAND = 255, (126, 127)


class Login(NamedTuple):
    host: str  # as `ssh` takes it: a name, an address or an alias, perhaps after `user@`
    config: str | None = None

    async def start(self, command: str, stdin: int | IO[bytes] = DEVNULL) -> Process:
        return await self._ssh("--", self.host, command, stdin=stdin)

    async def run(self, command: str, interpreter: str | None = None, stdin: int | IO[bytes] = DEVNULL) -> str:
        """Runs a command to its end, and returns what it printed."""
        return await self._output(await self.start(command, stdin), interpreter)

    async def settings(self) -> dict[str, str]:
        """What the SSH configuration says of this host. Nothing is connected to."""
        lines = (await self._output(await self._ssh("-G", "--", self.host, stdin=DEVNULL), None)).splitlines()
        return {name: value for name, _, value in (line.partition(" ") for line in lines)}

    def failure(self, status: int | None, errors: str, interpreter: str | None) -> OSError:
        """Names the cause of a command's failure."""
        said = " ".join(errors.strip().splitlines()[-3:]) or f"exit status {status}"
        if status == _SSH_FAILED:
            if "Host key verification failed" in errors:
                return PermissionError(
                    f"The host key of {self.host} is not known, or has changed. "
                    f"Log in once with `ssh {self.host}`: {said}"
                )
            if "Permission denied" in errors:
                return PermissionError(f"{self.host} refuses the login, which must need no password: {said}")
            if "configuration option" in errors or "config file" in errors:
                return OSError(f"The SSH configuration cannot be used: {said}")
            return ConnectionError(f"{self.host} is unreachable: {said}")
        if interpreter and status in _NO_SUCH_COMMAND:
            return FileNotFoundError(
                f"{self.host} has no Python interpreter {interpreter}. "
                "Name one with --python. With --install, a plain Python is enough."
            )
        return OSError(f"{self.host}: {said}")

    async def _ssh(self, *arguments: str, **streams: Any) -> Process:
        if shutil.which("ssh") is None:
            raise FileNotFoundError("--hosts needs OpenSSH's `ssh`, which is not on the PATH")
        options = [f"-o{option}" for option in _OPTIONS]
        if self.config:
            options += ["-F", os.path.expanduser(self.config)]
        return await asyncio.create_subprocess_exec(
            "ssh", *options, *arguments, stdout=PIPE, stderr=PIPE, start_new_session=True, **streams
        )

    async def _output(self, process: Process, interpreter: str | None) -> str:
        try:
            output, errors = await process.communicate()
        finally:
            await hang_up(process)
        if process.returncode:
            raise self.failure(process.returncode, errors.decode(errors="replace"), interpreter)
        return output.decode(errors="replace")


async def hang_up(process: Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            process.terminate()
        with suppress(TimeoutError):  # A shared connection's master may keep the pipes open.
            await asyncio.wait_for(process.wait(), 2)


def quote_path(path: str) -> str:
    """Quotes a path for the host's shell, which expands only a leading `~/`."""
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)
