"""A short slice of the asv suites, so that they cannot rot.

asv starts a process for every figure, and several that import every suite. So it runs one suite here, and the others
run through its runner in this process. A new suite costs only its import, and any row that it adds to `SLICE`.
"""

import importlib.resources
import itertools
import json
import math
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import dask
import pytest
from asv_runner.discovery import disc_benchmarks

from benchmarks import environment, libraries
from spores_dask.bench.data import SIZES

ROOT = Path(__file__).parents[1]
MINE = """
import numpy as np
from spores_dask.bench import benchmark_on
from spores_dask.bench.cases import CASES

@benchmark_on(lambda: {"A": np.ones((40, 30))})
def mine(d):
    return (d.A.T @ d.A).sum()

CASES["hopeless"] = CASES["mine"]._replace(name="hopeless", steps=10**9)
"""
SLICE = {
    "workloads.Expressions.time_run": [("als_loss", "baseline"), ("als_loss", "optimized")],
    "scaling.Problem.track_time": [("rank", factor) for factor in (0.25, 1, 4)],
    "cost_model.BillionEntries.track_predicted": [(8, "tasks")],
    "cost_model.BillionSweep.track_predicted": [(8, "tasks")],
    "dense.Dense.track_left_to_dask": [("A @ v",)],
    "readers.Readers.track_time_over_plain": [("npz",)],
    "textbook.Textbook.track_first_call": [("linear_kernel_ridge",)],
    "selections.Tutorials.track_first_call": [("held_out_pairs",)],
    "libraries.Xarray.track_time": [(next(text for text in libraries.XARRAY if "isel" in text),)],
    "gradients.Derived.track_seconds": [("GLM",)],
}


@pytest.fixture(scope="module")
def series():
    return {benchmark.name: benchmark for benchmark in disc_benchmarks(str(ROOT / "benchmarks"))}


def test_every_series_takes_the_arguments_that_asv_gives_it(series):
    assert [name for name, benchmark in series.items() if not benchmark.check(str(ROOT / "benchmarks"))] == []


def figure(benchmark, parameters):
    benchmark.set_param_idx(list(itertools.product(*benchmark.params)).index(tuple(map(repr, parameters))))
    assert not benchmark.do_setup(), "it was skipped"
    try:
        found = benchmark.do_run()
    finally:
        benchmark.do_teardown()
    return found["samples"][0] if isinstance(found, dict) else found


@pytest.mark.parametrize("name", SLICE)
def test_a_slice_gives_figures(series, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(environment, "SIZE", SIZES["tiny"])
    with dask.config.set({"spores.dense": "auto"}):
        series[name].set_cache(series[name].do_setup_cache())
        figures = [figure(series[name], parameters) for parameters in SLICE[name]]
    assert all(0 <= value < math.inf for value in figures)


def test_each_specialist_has_its_ratio(series):
    rows = {"GLM": {"ours": 2.0, "ours, tuned": 1.0, "sklearn": 10.0, "glum": 6.0}, "ALS": {"ours": 1.0}}

    def tracked(name, parameter):
        (benchmark := series[f"specialists.AgainstSpecialists.track_{name}"]).set_cache(rows)
        return figure(benchmark, [parameter])

    assert [tracked("peer_over_ours", f"GLM, {library}") for library in ("sklearn", "glum")] == [5, 3]
    assert [tracked(f"fastest_peer_over_ours{how}", "GLM") for how in ("", "_tuned")] == [3, 6]
    assert math.isnan(tracked("peer_over_ours", "ALS, implicit"))


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="asv needs a git checkout")
def test_asv_times_a_users_benchmark_and_skips_a_hopeless_baseline(tmp_path):
    (tmp_path / "benchmarks").mkdir()
    for name in ("__init__.py", "environment.py", "workloads.py"):
        shutil.copy(ROOT / "benchmarks" / name, tmp_path / "benchmarks")
    config = json.loads((ROOT / "asv.conf.json").read_text()) | {"repo": str(ROOT)}
    (tmp_path / "asv.conf.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text(MINE)

    def asv(*arguments):
        env = {"HOME": str(tmp_path), "SPORES_BENCH_INCLUDE": str(tmp_path / "mine.py"), "ASV_PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "asv", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    asv("machine", "--yes")
    chosen = r"time_run\('(mine|hopeless', 'baseline)"
    output = asv("run", "-E", "existing", "--quick", "--show-stderr", "--bench", chosen)
    assert "failed" not in output and re.search(r"mine +\d\S+s +\d\S+s", output), output
    assert re.search(r"hopeless +n/a", output) and "asv: skipped" in output


def test_the_offline_site_loads_only_its_own_files(tmp_path):
    site = shutil.copytree(importlib.resources.files("asv") / "www", tmp_path / "html")
    script = runpy.run_path(str(ROOT / "scripts" / "offline_site.py"))
    packed = {path: b"" for _, path in script["LIBRARIES"].values()}
    script["localize"].__globals__["download"] = lambda package: packed
    script["localize"](site)
    loaded = re.findall(r'<(?:script|link)[^>]*(?:src|href)="([^"]*\.(?:js|css))"', (site / "index.html").read_text())
    assert len(loaded) > 10 and all((site / name).is_file() for name in loaded)
