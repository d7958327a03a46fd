"""Hosts on one machine: network namespaces on a bridge, each with its own temporary and cache folders."""

import os
import shutil
import signal
import subprocess
import uuid
from contextlib import ExitStack, suppress

from .launching import SSHD, make_ssh_keys, until


class UnavailableError(Exception):
    pass


def _ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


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
        environment = os.environ | self._folders(host)
        process = subprocess.Popen(
            ["ip", "netns", "exec", self.names[host], *map(str, command)],
            env=environment,
            cwd=environment["HOME"],
            **options,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def start_sshd(self, hosts, set_up="true", **environment):
        """Starts OpenSSH's server on those hosts. Returns a client's configuration, which calls them host1 and so on.

        `set_up` is a command that runs first on each, among mounts of that host alone.
        """
        if not SSHD.exists():
            raise UnavailableError("OpenSSH's `sshd` is not installed")
        key, config = make_ssh_keys(self.folder, {f"host{n}": (self.addresses[n], 22) for n in hosts})
        for n in hosts:
            variables = " ".join(f'"{name}={value}"' for name, value in (self._folders(n) | environment).items())
            options = [f"ListenAddress={self.addresses[n]}", f"HostKey={key}", f"AuthorizedKeysFile={key}.pub"]
            options += ["StrictModes=no", "PasswordAuthentication=no", "PidFile=none", f"SetEnv={variables}"]
            script = f'mount -t tmpfs none /run && mkdir -m 755 /run/sshd && {set_up} && exec "$@"'
            self.start(n, "sh", "-c", script, "sh", SSHD, "-D", "-f", os.devnull, *(f"-o{o}" for o in options))
        until(lambda: all(self.listening(n) for n in hosts))
        return config

    def listening(self, host):
        """The address and port of each TCP socket that listens on the host."""
        table = subprocess.check_output(["ip", "netns", "exec", self.names[host], "ss", "-Hltn"], text=True)
        return sorted(line.split()[3] for line in table.splitlines())

    def pids(self, host):
        return list(map(int, subprocess.check_output(["ip", "netns", "pids", self.names[host]]).split()))

    def _folders(self, host):
        home = self.folder / str(host)
        home.mkdir(exist_ok=True)
        names = "TMPDIR", "XDG_CACHE_HOME", "XDG_STATE_HOME", "HOME", "DASK_SPORES__CACHE_DIR"
        return dict.fromkeys(names, str(home))

    def _end_processes(self):
        for host in range(len(self.names)):
            for pid in self.pids(host):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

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

    def limit_sending(self, megabits):
        for name in self.names:
            rule = f"tc -n {name} qdisc add dev eth0 root tbf rate {megabits}mbit burst 256kb latency 200ms"
            subprocess.run(rule.split(), check=True)

    def delay(self, host, milliseconds):
        """Delays both directions of a host's link where the kernel has no netem, by leading it through wirefilter."""
        if not (shutil.which("vde_switch") and shutil.which("wirefilter")):
            raise UnavailableError("a delay needs vde-switch and vde-wirefilter")
        hub, socket = f"{self.names[0]}-hub", self.folder / f"switch{host}"
        _ip(f"-n {hub} link add name side{host} up type bridge")
        _ip(f"-n {hub} link set port{host} master side{host}")
        for tap, bridge in ((f"near{host}", f"side{host}"), (f"far{host}", "hub")):
            _ip(f"-n {hub} tuntap add {tap} mode tap")
            _ip(f"-n {hub} link set {tap} master {bridge} up")
        switch = "vde_switch", "--hub", "--tap", f"near{host}", "--sock", str(socket)
        for command in (switch, ("wirefilter", "-v", f"{socket}:tap://far{host}", "-d", str(milliseconds))):
            quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = self.enter_context(subprocess.Popen(["ip", "netns", "exec", hub, *command], **quiet))
            self.callback(process.kill)
            until((socket / "ctl").exists)

    def cut_off(self, host):
        subprocess.run(["ip", "-n", f"{self.names[0]}-hub", "link", "set", f"port{host}", "down"], check=True)

    def _connect(self):
        hub = f"{self.names[0]}-hub"
        for name in (hub, *self.names):
            _ip(f"netns add {name}")
            self.callback(_ip, f"netns delete {name}")
        self.callback(self._end_processes)
        _ip(f"-n {hub} link add name hub up type bridge")
        for n, (name, address) in enumerate(zip(self.names, self.addresses, strict=True)):
            _ip(f"-n {hub} link add name port{n} up master hub type veth peer name eth0 netns {name}")
            _ip(f"-n {name} address add {address}/24 dev eth0")
            _ip(f"-n {name} link set eth0 up")
            _ip(f"-n {name} link set lo up")
