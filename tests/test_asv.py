"""A short slice of the asv suites, so that they cannot rot."""

import importlib.resources
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
HOPELESS = """
from spores_dask.bench.cases import CASES
CASES["hopeless"] = CASES["als_loss"]._replace(name="hopeless", steps=10**9)
"""


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="asv needs a git checkout")
def test_the_suites_are_valid_and_a_slice_runs(tmp_path):
    config = json.loads((ROOT / "asv.conf.json").read_text())
    config |= {"repo": str(ROOT), "benchmark_dir": str(ROOT / "benchmarks")}
    (tmp_path / "asv.conf.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(HOPELESS)

    def asv(*arguments):
        environment = os.environ | {"SPORES_BENCH_SIZE": "tiny", "HOME": str(tmp_path)}
        environment |= {"SPORES_BENCH_INCLUDE": str(tmp_path / "mine.py"), "ASV_PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            [sys.executable, "-m", "asv", *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    asv("machine", "--yes")
    asv("check", "-E", "existing")
    output = asv(
        "run",
        "-E",
        "existing",
        "--quick",
        "--show-stderr",
        "--bench",
        r"time_run\('(als_loss|hopeless', 'baseline)|Problem.track_time\('rank|Billion.*\(8, 'tasks"
        r"|left_to_dask\('A @ v|time_over_plain\('npz|first_call\('(linear_kernel|held_out)|Xarray.*isel"
        r"|Derived.track_seconds\('GLM'",
    )
    assert "failed" not in output and "Derived" in output
    assert all(
        name in output for name in ("als_loss", "rank", "Billion", "A @ v", "npz", "linear_kernel", "held_out", "isel")
    )
    assert re.search(r"hopeless +n/a", output) and "asv: skipped" in output


def test_the_offline_site_loads_only_its_own_files(tmp_path):
    site = shutil.copytree(importlib.resources.files("asv") / "www", tmp_path / "html")
    script = runpy.run_path(str(ROOT / "scripts" / "offline_site.py"))
    packed = {path: b"" for _, path in script["LIBRARIES"].values()}
    script["localize"].__globals__["download"] = lambda package: packed
    script["localize"](site)
    loaded = re.findall(r'<(?:script|link)[^>]*(?:src|href)="([^"]*\.(?:js|css))"', (site / "index.html").read_text())
    assert len(loaded) > 10 and all((site / name).is_file() for name in loaded)
