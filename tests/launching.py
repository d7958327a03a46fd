"""What the tests of `spores-dask cluster` share."""

import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
SSHD = Path("/usr/sbin/sshd")


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def make_ssh_keys(folder, aliases):
    """Returns one key for the user and the hosts alike, and a configuration with each alias's address and port."""
    key, config, known = folder / "ssh_key", folder / "ssh_config", folder / "known_hosts"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    known.write_text(f"test {key.with_suffix('.pub').read_text()}")
    hosts = "".join(f"Host {alias}\n HostName {host}\n Port {port}\n" for alias, (host, port) in aliases.items())
    shared = f" IdentityFile {key}\n IdentityAgent none\n UserKnownHostsFile {known}\n HostKeyAlias test\n"
    config.write_text(f"{hosts}Host *\n{shared}")
    return key, config
