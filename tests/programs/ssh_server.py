"""An SSH server that needs no privileges, on the listening socket that it inherits. It passes on no signal."""

import asyncio
import os
import socket
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress

import asyncssh


async def copy(source, sink):
    with suppress(OSError, asyncssh.Error):
        while data := await source.read(2**16):
            sink.write(data)
            await sink.drain()


async def run_command(session):
    environment = os.environ | {"SSH_CONNECTION": "127.0.0.1 1 127.0.0.1 22"}
    command = f"echo a login script prints this; {session.command}"
    child = await asyncio.create_subprocess_shell(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment)
    feeding = asyncio.create_task(copy(session.stdin, child.stdin))
    feeding.add_done_callback(lambda _: child.stdin.close())
    copies = [
        asyncio.create_task(copy(*ends)) for ends in ((child.stdout, session.stdout), (child.stderr, session.stderr))
    ]
    await copies[0]
    child._transport.get_pipe_transport(1).close()  # as OpenSSH does when the connection drops
    await copies[1]
    session.exit(await child.wait())


async def main(descriptor, key):
    await asyncssh.listen(
        sock=socket.socket(fileno=int(descriptor)),
        server_host_keys=[key],
        authorized_client_keys=f"{key}.pub",
        process_factory=run_command,
        encoding=None,
    )
    await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))
