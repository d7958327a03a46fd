"""Hosts on one machine: network namespaces on a bridge, each with its own temporary and cache folders."""

import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack


class UnavailableError(Exception):
    pass


class Hosts(ExitStack):
    def __init__(self, count, folder):
        super().__init__()
        self.folder, prefix = folder, f"spores-{uuid.uuid4().hex[:8]}"
        self.names = [f"{prefix}-{n}" for n in range(count)]
        self.addresses = [f"10.77.0.{n + 1}" for n in range(count)]

    def __enter__(self):
        if shutil.which("ip") is None:
            raise UnavailableError("iproute2's `ip` is not installed")
        try:
            self._connect()
        except subprocess.CalledProcessError as error:
            self.close()
            raise UnavailableError(f"network namespaces cannot be made here: {error.stderr.strip()}") from None
        return self

    def start(self, host, *command, **options):
        home = self.folder / str(host)
        home.mkdir(exist_ok=True)
        environment = os.environ | dict.fromkeys(
            ("TMPDIR", "XDG_CACHE_HOME", "HOME", "DASK_SPORES__CACHE_DIR"), str(home)
        )
        process = subprocess.Popen(
            ["ip", "netns", "exec", self.names[host], *command], env=environment, cwd=home, **options
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def shape(self, delay_ms, megabits):
        """Slows what every host receives, as far as this kernel can. Returns whether there is a delay, and a limit."""
        limit = f"tbf rate {megabits}mbit burst 256kb latency 200ms"
        for rule in (f"netem delay {delay_ms}ms rate {megabits}mbit limit 100000", limit):
            commands = [f"tc -n {self.names[0]}-hub qdisc add dev port{n} root {rule}" for n in range(len(self.names))]
            if shutil.which("tc") and all(
                not subprocess.run(c.split(), capture_output=True).returncode for c in commands
            ):
                return rule is not limit, True
        return False, False

    def cut_off(self, host):
        subprocess.run(["ip", "-n", f"{self.names[0]}-hub", "link", "set", f"port{host}", "down"], check=True)

    def _connect(self):
        def ip(command):
            subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)

        hub = f"{self.names[0]}-hub"
        for name in (hub, *self.names):
            ip(f"netns add {name}")
            self.callback(ip, f"netns delete {name}")
        ip(f"-n {hub} link add name hub up type bridge")
        for n, (name, address) in enumerate(zip(self.names, self.addresses, strict=True)):
            ip(f"-n {hub} link add name port{n} up master hub type veth peer name eth0 netns {name}")
            ip(f"-n {name} address add {address}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
