"""`spores-dask cluster` and `connect`, as far as they need no privileges. `test_multinode.py` has separate hosts."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import urllib.error
import urllib.request
import zipfile
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import dask
import psutil
import pytest
from cryptography.hazmat.primitives import serialization
from distributed import Client, Security
from distributed.comm import connect
from distributed.versions import error_message

import spores_dask as sd
from spores_dask.cli.main import main
from spores_dask.cluster import connection_files, connections, installing, launcher
from spores_dask.cluster.connections import connected
from spores_dask.cluster.credentials import Authority, security_of
from spores_dask.cluster.ssh import Login
from spores_dask.version import BUILD, PACKAGE

from .launching import ROOT, make_ssh_keys, until


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for name in ("XDG_STATE_HOME", "XDG_CACHE_HOME", "TMPDIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@pytest.fixture
def ssh(tmp_path, closed_port):
    """A server whose alias is `here`. The alias `nowhere` is a port on which nothing listens."""
    pytest.importorskip("asyncssh")
    if shutil.which("ssh") is None:
        pytest.skip("OpenSSH's `ssh` is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listening:
        key, config = make_ssh_keys(tmp_path, {"here": listening.getsockname(), "nowhere": ("127.0.0.1", closed_port)})
        command = [sys.executable, ROOT / "tests" / "programs" / "ssh_server.py", str(listening.fileno()), key]
        with subprocess.Popen(command, pass_fds=[listening.fileno()], cwd=tmp_path) as server:
            yield SimpleNamespace(server=server, config=str(config), flags=["--ssh-config", str(config)])
            server.kill()


@contextmanager
def launched(*flags, ssh=None):
    """Yields the launcher, with what it printed and the cluster's processes. It must have ended by the block's end."""
    command = [sys.executable, "-m", "spores_dask", "cluster", "--workers", "1", "--port", "0", *map(str, flags)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command + (ssh.flags if ssh else []), start_new_session=True, **pipes) as process:
        process.members = []
        try:
            first = process.stdout.readline()
            assert first, process.stderr.read()
            process.printed = first + process.stdout.readline() + process.stdout.readline()
            process.members = psutil.Process((ssh.server if ssh else process).pid).children(recursive=True)
            yield process
            process.errors = process.communicate(timeout=120)[1]
            until(lambda: not any(map(is_alive, process.members)))
        finally:
            for member in (process, *process.members):
                with suppress(psutil.NoSuchProcess):
                    member.kill()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def listening(processes):
    pids = {process.pid for process in processes}
    return [found.laddr for found in psutil.net_connections() if found.pid in pids and found.status == "LISTEN"]


def keys_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "ssh_key")
    return [path for path in files if b"PRIVATE KEY" in path.read_bytes()]


def admits(address, credentials):
    """Does the server shake hands? This client checks nothing, so a refusal is the server's."""
    if credentials:
        context = security_of(credentials).get_connection_args("client")["ssl_context"]
    else:
        context = ssl.create_default_context()
        context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE

    async def shake_hands():
        (await connect(address, timeout=60, ssl_context=context)).abort()

    try:
        asyncio.run(shake_hands())
    except OSError as error:
        assert "Timed out trying" not in str(error)
        return False
    return True


def assert_closed(client, credentials):
    (worker,) = client.scheduler_info()["workers"].items()
    for address in (client.scheduler.address, worker[0], worker[1]["nanny"]):
        assert admits(address, credentials)
        assert not admits(address, None)
        assert not admits(address, Authority().new_credentials())


def error_of(capsys, *words):
    assert main(list(map(str, words))) == 2
    return capsys.readouterr().err


def test_a_cluster_here_admits_only_its_owner_and_leaves_nothing_after_ctrl_c(tmp_path, capsys):
    with launched() as cluster:
        path = connection_files.last_path()
        assert str(path) in cluster.printed and not path.stat().st_mode & 0o077
        assert keys_in(tmp_path) == [path]
        connection = connection_files.read(path)
        with sd.connect() as client:
            assert client.submit(abs, -3).result() == 3
            assert_closed(client, connection.credentials)
        with connected(str(path)) as client:
            assert client.scheduler.address == connection.address
        assert "connection file" in error_of(capsys, "explain", "X.sum()", "X=9x9", "--scheduler", connection.address)

        dashboard = re.search(r"(http://127.0.0.1:\d+)(/\w+/)status", cluster.printed)
        sockets = listening([cluster, *cluster.members])
        assert [place.ip for place in sockets] == ["127.0.0.1"] * (4 if dashboard else 3)
        if dashboard:
            get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            for page in ("status", "info/main/workers.html"):
                assert get(dashboard[1] + dashboard[2] + page).status == 200
            for page in ("/", "/status", "/sitemap.json", "/info/main/logs.html"):
                with pytest.raises(urllib.error.HTTPError, match="404"):
                    get(dashboard[1] + page)

        assert "may still run" in error_of(capsys, "cluster", "--connection-file", path)
        os.killpg(cluster.pid, signal.SIGINT)
    assert cluster.returncode == 0 and "KeyboardInterrupt" not in cluster.errors
    assert keys_in(tmp_path) == []
    with pytest.raises(ConnectionError, match="No cluster of yours"):
        sd.connect()


def test_the_cluster_of_scheduler_local_is_closed_too():
    with connected("local", 1) as client:
        given = client.security.get_tls_config_for_role("client")
        assert_closed(client, connection_files.Credentials(given["ca_file"], given["cert"], given["key"]))
        assert not client.scheduler_info()["services"]


def test_a_single_host_gets_workers_takes_a_sites_files_and_ends_on_sighup(tmp_path, ssh):
    files = [tmp_path / name for name in ("ca.pem", "cert.pem", "key.pem")]
    for file, text in zip(files, Authority().new_credentials(), strict=True):
        file.write_text(text)
    path = tmp_path / "it's here.json"
    with launched("--hosts", "here", "--tls", *files, "--connection-file", path, ssh=ssh) as cluster:
        security = Security(tls_ca_file=str(files[0]), tls_client_cert=str(files[1]), tls_client_key=str(files[2]))
        with Client(connection_files.read(path).address, security=security) as client:
            assert client.submit(abs, -3).result() == 3
        sd.connect().close()
        assert keys_in(tmp_path) == [files[2]]
        cluster.send_signal(signal.SIGHUP)
    assert (cluster.returncode, cluster.errors) == (0, "")
    assert not path.exists() and not os.listdir(tmp_path / "TMPDIR")


def test_hosts_end_when_the_connection_is_lost(tmp_path, ssh):
    with launched("--hosts", "here", "here", ssh=ssh) as cluster:
        with sd.connect() as client:
            assert_closed(client, connection_files.read(connection_files.last_path()).credentials)
        for member in cluster.members:
            assert "PRIVATE" not in repr([member.cmdline(), member.environ()])
        ssh.server.kill()
    assert cluster.returncode == 2 and "The connection to the scheduler on here is lost" in cluster.errors
    assert keys_in(tmp_path) == [] and not os.listdir(tmp_path / "TMPDIR")


def test_insecure_admits_a_bare_client_runs_the_manuals_fit_and_ends_on_two_signals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ratings.csv").write_text("user,item,rating\n" + "".join(f"{n % 23},{n % 17},{n % 5}\n" for n in range(200)))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "clusters.md").read_text(), re.DOTALL)
    with launched("--insecure") as cluster:
        exec(next(block for block in blocks if "sd.connect(" in block), {})
        assert sd.models.load("als.model").row_factors_.shape == (23, 10)
        with Client(re.search(r"tcp://[\d.:]+", cluster.printed)[0]) as client:
            assert client.submit(abs, -3).result() == 3
        cluster.terminate()
        os.killpg(cluster.pid, signal.SIGHUP)
    assert cluster.returncode == 0 and "anyone" in cluster.errors and "Traceback" not in cluster.errors


def test_each_failure_to_start_is_named(tmp_path, ssh, capsys, monkeypatch):
    def failure(*flags):
        return error_of(capsys, "cluster", *ssh.flags, *flags)

    assert "nowhere is unreachable" in failure("--hosts", "nowhere")
    assert "here has no Python interpreter /no/python; true" in failure(
        "--hosts", "here", "--python", "/no/python; true"
    )
    bare = tmp_path / "bare"
    bare.write_text(f'#!/bin/sh\nexec {sys.executable} -I -S "$@"\n')
    bare.chmod(0o700)
    assert re.search("No module named.*--install", failure("--hosts", "here", "--python", bare))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} of 127.0.0.1 is in use" in failure("--hosts", "here", "--port", port)
        command = [sys.executable, "-m", "spores_dask", "cluster", "--port", str(port)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == 2 and re.fullmatch(f".*port {port} of 127.0.0.1 is in use.*\n", done.stderr)
    monkeypatch.setattr(launcher, "BUILD", "0.3.0+other")
    assert f"here has spores_dask {BUILD}, but this machine has 0.3.0+other" in failure("--hosts", "here")
    (tmp_path / "known_hosts").write_text("")
    assert "host key of here is not known" in failure("--hosts", "here")


def test_mistakes_are_refused_before_anything_starts(tmp_path, capsys):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert "is not a connection file" in error_of(capsys, "cluster", "--connection-file", notes)
    assert "no folder" in error_of(capsys, "cluster", "--connection-file", tmp_path / "no" / "file")
    assert "needs --hosts" in error_of(capsys, "cluster", "--install")
    assert "not a file that can be read" in error_of(capsys, "cluster", "--tls", notes, notes, tmp_path / "absent")
    assert "PEM files" in error_of(capsys, "cluster", "--tls", notes, notes, notes)
    assert notes.read_text() == "mine"
    with pytest.raises(ValueError, match="not a scheduler file or a connection file"):
        sd.connect(notes)
    with pytest.raises(FileNotFoundError, match="only while its cluster runs"):
        sd.connect(tmp_path / "absent")


def test_credentials_that_cannot_be_used_are_named_before_connecting(tmp_path, capsys, closed_port):
    whole, address = Authority().new_credentials(), f"tls://127.0.0.1:{closed_port}"
    cases = [(whole._replace(**{name: text[:100]}), "undamaged PEM") for name, text in whole._asdict().items()]
    cases.append((whole._replace(key=None), "not a scheduler file or a connection file"))
    cases.append((whole._replace(authority=str(tmp_path / "moved.pem")), "moved.pem, which is not a file"))
    for credentials, message in cases:
        path = tmp_path / "cluster.json"
        with (
            connection_files.published(path, address, credentials),
            pytest.raises((ValueError, OSError), match=message),
        ):
            sd.connect(path)
        path.unlink(missing_ok=True)
    with pytest.raises(ValueError, match="is an address"):
        sd.connect(address)
    key = serialization.load_pem_private_key(whole.key.encode(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"word")
    )
    files = [tmp_path / name for name in whole._fields]
    for file, text in zip(files, whole._replace(key=key.decode()), strict=True):
        file.write_text(text)
    assert "needs a passphrase" in error_of(capsys, "cluster", "--tls", *files)


def test_a_killed_launcher_has_ended_before_its_parent_waits_for_it():
    with subprocess.Popen(["sleep", "60"]) as process:
        connection = connection_files.Connection("", None, (socket.gethostname(), process.pid))
        assert not connection.has_ended()
        process.kill()
        until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_ZOMBIE)
        assert connection.has_ended()


def test_the_last_cluster_is_one_that_runs_and_a_killed_launchers_file_is_removed(tmp_path):
    ended = subprocess.Popen(["true"])
    ended.wait()
    with ExitStack() as stack:
        paths = [connection_files.choose_path(given) for given in (None, str(tmp_path / "a"), None)]
        for path in paths:
            stack.enter_context(connection_files.published(path, "tls://127.0.0.1:1", None))
        assert connection_files.last_path() == paths[2]
        paths[2].write_text(json.dumps(json.loads(paths[2].read_text()) | {"pid": ended.pid}))
        assert connection_files.last_path() == paths[1]
        with pytest.raises(ConnectionError, match="has ended"):
            sd.connect(paths[2])
        connection_files.choose_path(None)
        assert [path.exists() for path in paths] == [True, True, False]


def test_the_digest_follows_the_code_and_not_its_place(tmp_path):
    def build():
        names = {"__file__": str(copy / "version.py")}
        exec((copy / "version.py").read_text(), names)
        return names["BUILD"]

    copy = shutil.copytree(PACKAGE, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    (copy / ".#config.py").symlink_to("an editor's lock")
    assert build() == BUILD
    with (copy / "runtime" / "task.py").open("a") as file:
        file.write("pass\n")
    assert build() != BUILD


def test_install_pins_this_machines_versions_of_all_that_is_needed():
    pins = installing.requirements({})
    assert {f"{name}=={version(name)}" for name in ("distributed", "numba", "tornado", "msgpack")} <= set(pins)
    assert not [pin for pin in pins if pin.startswith(("pytest", "spores"))]


def test_install_gives_a_plain_python_this_build_and_the_pinned_wheels_once(tmp_path, ssh, monkeypatch):
    for number in ("1.0", "2.0"):
        with zipfile.ZipFile(tmp_path / f"tiny-{number}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("tiny.py", f"NUMBER = {number}")
            wheel.writestr(f"tiny-{number}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: tiny\nVersion: {number}")
            wheel.writestr(f"tiny-{number}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
            wheel.writestr(f"tiny-{number}.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(installing, "requirements", lambda markers: ["tiny==1.0"])
    said = []

    async def install():
        async with installing.installing(os.path.realpath(sys.executable), said.append) as install_on:
            return await install_on(Login("here", ssh.config))

    interpreter = asyncio.run(install())
    assert asyncio.run(install()) == interpreter and len(said) == 1
    code = "import runpy, sys, tiny; print(tiny.NUMBER, runpy.run_path(sys.argv[1])['BUILD'])"
    command = [interpreter.path, "-I", "-c", code, Path(interpreter.code, "spores_dask", "version.py")]
    assert subprocess.check_output(command, text=True).split() == ["1.0", BUILD]


@pytest.mark.parametrize(
    ("head", "seen_by_worker", "expected"),
    [("192.0.2.1", "192.0.2.9", "192.0.2.1"), ("::1", "192.0.2.9", "192.0.2.9"), ("::1", "127.0.0.1", "::1")],
)
def test_the_scheduler_listens_where_the_workers_can_reach_it(head, seen_by_worker, expected):
    hosts = SimpleNamespace(greeting={"address": head}), SimpleNamespace(greeting={"launcher": seen_by_worker})
    assert launcher._scheduler_ip(hosts[0], hosts[1:]) == expected


@pytest.mark.parametrize(
    ("theirs", "is_ignored"),
    [
        ({"python": "3.11.2.final.0"}, True),
        ({"python": "3.12.7.final.0"}, False),
        ({"python": "3.11.2", "dask": "2"}, False),
    ],
)
def test_only_another_release_of_the_same_python_brings_no_warning(theirs, is_ignored):
    local = {"packages": {"python": "3.11.7.final.0", "dask": "1"}}
    hosts = {"packages": local["packages"] | theirs}
    warning = error_message(hosts, {"worker": hosts}, local)["warning"]
    assert warning and bool(re.match(connections._SAME_PYTHON, warning)) == is_ignored


def test_a_client_reaches_a_host_behind_nat_as_ssh_does():
    private, public = "tls://192.0.2.1:8786", {"hostname": "198.51.100.1"}
    assert launcher._address_from_here(private, public) == "tls://198.51.100.1:8786"
    assert launcher._address_from_here(private, public | {"proxyjump": "gate"}) == private


def test_a_failed_connection_leaves_dasks_scheduler_as_it_was(closed_port):
    errors = []  # which keep the clients from being collected
    for _ in range(2):
        with (
            pytest.raises(ConnectionError, match="needs a certificate") as error,
            connected(f"tls://127.0.0.1:{closed_port}"),
        ):
            pass
        errors.append(error)
        assert dask.config.get("scheduler", None) is None
